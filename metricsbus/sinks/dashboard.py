"""A ready-made W&B workspace for DPO or GRPO runs. Its charts come from the metrics' declarations."""

import re
from collections import defaultdict
from typing import Any

from metricsbus.measures import timing
from metricsbus.measures.declared import Metric, all_metrics
from metricsbus.observations.offline import Pairs
from metricsbus.observations.online import PolicyUpdate, Rollouts
from metricsbus.observations.timing import Timing
from metricsbus.recording.sketch import SKETCHED
from metricsbus.sinks.optional import require
from metricsbus.sinks.wandb import STEP_AXIS
from metricsbus.text import keys

#: What is observed in each kind of run.
OBSERVED: dict[str, tuple[type, ...]] = {"dpo": (Pairs, Timing), "grpo": (Rollouts, PolicyUpdate, Timing)}
#: Other sections come between these, in the order of their declarations.
_FIRST = ("Preference", "Reward", "Completions", "Policy")
_LAST = ("Slices", "Distributions", "Samples", Metric.chart)
#: Keys that no formula declares, with the patterns that match them.
_UNDECLARED = {"grad_norm": "grad_norm", "learning_rate": "learning_rate", "nonfinite/*": "nonfinite/.+"}


def build_workspace(target: str, kind: str) -> Any:
    """The workspace, validated but not saved. This needs no network."""
    if not re.fullmatch(r"[^/\s]+/[^/\\#?%:]*[^/\\#?%:\s]", target):
        raise ValueError(f"the target is ENTITY/PROJECT, such as my-team/my-project; got {target!r}.")
    if kind not in OBSERVED:
        raise ValueError(f"the kind of dashboard is {' or '.join(OBSERVED)}; got {kind!r}.")
    workspaces = require("wandb_workspaces.workspaces", "A W&B dashboard")
    panels = require("wandb_workspaces.reports.v2", "A W&B dashboard")

    metrics = _metrics_of(kind)
    sections = {
        name: [
            panels.LinePlot(title=title, x=STEP_AXIS, metric_regex=_in_any_split(held))
            for title, held in charts.items()
        ]
        for name, charts in _charts(metrics).items()
    }
    sections["Distributions"] = [
        panels.LinePlot(title=one.key, x=STEP_AXIS, y=[f"{'eval' if one.only_in == 'eval' else 'train'}/{one.key}"])
        for one in metrics
        if one.reduction in SKETCHED and "{}" not in one.key
    ]
    sections["Samples"] = [
        panel
        for split in ("train", "eval")
        for panel in (
            panels.WeavePanelSummaryTable(table_name=f"samples/{split}"),
            panels.MediaBrowser(title=f"Token view: {split}", media_keys=[f"tokens/{split}"], num_columns=1),
        )
    ]
    order = [name for name in (*_FIRST, *sections) if name in sections and name not in _LAST]
    order = [*dict.fromkeys(order), *(name for name in _LAST if name in sections)]
    entity, project = target.split("/")
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=f"metricsbus {kind.upper()}",
        sections=[workspaces.Section(name=name, panels=sections[name], is_open=name != Metric.chart) for name in order],
        settings=workspaces.WorkspaceSettings(x_axis=STEP_AXIS),
        # Named eval sets and users' own keys are not known here, so W&B adds their panels.
        auto_generate_panels=True,
    )


def save_workspace(target: str, kind: str) -> str:
    """Save the workspace as a new view of ``ENTITY/PROJECT``, and return its URL."""
    return str(build_workspace(target, kind).save().url)


def _metrics_of(kind: str) -> list[Metric]:
    return [
        one
        for one in (*all_metrics(), *timing.METRICS)
        if not one.key.startswith(keys.HIDDEN) and any(issubclass(seen, one.of) for seen in OBSERVED[kind])
    ]


def _charts(metrics: list[Metric]) -> dict[str, dict[str, list[str]]]:
    """By section and title, the patterns of the keys that each line chart draws."""
    charts: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for one in metrics:
        section, _, title = one.chart.partition(": ")
        name, pattern = one.key.replace("{}", "*"), "[^/]+".join(map(re.escape, one.key.split("{}")))
        if one.reduction == "histogram":
            charts[section][title or f"{name}/p*"].append(f"{pattern}/p[0-9]+")
        elif one.reduction not in SKETCHED:
            charts[section][title or name].append(pattern)
        if one.sliced and one.reduction == "mean" and one.of is not Timing and section != Metric.chart:
            charts["Slices"][f"{name}/by_*"].append(f"{pattern}/by_.+")
    for title, pattern in _UNDECLARED.items():
        charts["Optimisation"][title].append(pattern)
    return charts


def _in_any_split(patterns: list[str]) -> str:
    """Matches these keys in training and in every eval set, but not their standard errors or slices."""
    return f"^(train/|eval/([^/]+_)?)({'|'.join(dict.fromkeys(patterns))})$"
