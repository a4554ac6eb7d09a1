"""A ready-made W&B workspace for DPO or GRPO runs."""

import re
from typing import Any

from metricsbus.sinks.optional import require
from metricsbus.sinks.wandb import STEP_AXIS

_HEALTH = {
    "Optimisation": ["loss", "grad_norm", "learning_rate", "nonfinite/*"],
    "Throughput": ["throughput/tokens_per_second", "throughput/padding_share", "throughput/token_imbalance"],
}
#: For each section, its charts. A chart is the keys that it draws, in which * stands for any text.
CHARTS = {
    "dpo": {
        "Preference": ["rewards/accuracies", "rewards/margins", "rewards/chosen rewards/rejected", "pairs/margin/p*"],
        "Policy": [
            "logps/chosen logps/rejected",
            "pairs/chosen_below_reference",
            "pairs/margin_length_correlation",
            "entropy",
            "mean_token_accuracy",
        ],
        "Slices": ["rewards/accuracies/by_*", "rewards/margins/by_*"],
        **_HEALTH,
    },
    "grpo": {
        "Reward": ["reward", "rewards/*/mean", "pass_at_*", "groups/*", "reward_std", "frac_reward_zero_std"],
        "Completions": [
            "completions/mean_length",
            "completions/mean_length_right completions/mean_length_wrong",
            "completions/clipped_ratio",
        ],
        "Policy": ["kl", "entropy", "clip_ratio/region_mean", "sampler/kl", "sampler/ess"],
        "Slices": ["reward/by_*", "completions/mean_length/by_*"],
        **_HEALTH,
    },
}
HISTOGRAMS = {"dpo": ["pairs/margin"], "grpo": ["hist/reward", "hist/advantage", "hist/length"]}


def build_workspace(target: str, kind: str) -> Any:
    """The workspace, validated but not saved. This needs no network."""
    if not re.fullmatch(r"[^/\s]+/[^/\\#?%:]*[^/\\#?%:\s]", target):
        raise ValueError(f"the target is ENTITY/PROJECT, such as my-team/my-project; got {target!r}.")
    if kind not in CHARTS:
        raise ValueError(f"the kind of dashboard is {' or '.join(CHARTS)}; got {kind!r}.")
    workspaces = require("wandb_workspaces.workspaces", "A W&B dashboard")
    panels = require("wandb_workspaces.reports.v2", "A W&B dashboard")

    sections = {
        name: [panels.LinePlot(title=", ".join(c.split()), x=STEP_AXIS, metric_regex=_pattern(c)) for c in charts]
        for name, charts in CHARTS[kind].items()
    }
    sections["Distributions"] = [
        panels.LinePlot(title=key, x=STEP_AXIS, y=[f"train/{key}"]) for key in HISTOGRAMS[kind]
    ]
    sections["Samples"] = [
        panel
        for split in ("train", "eval")
        for panel in (
            panels.WeavePanelSummaryTable(table_name=f"samples/{split}"),
            panels.MediaBrowser(title=f"Token view: {split}", media_keys=[f"tokens/{split}"], num_columns=1),
        )
    ]
    entity, project = target.split("/")
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=f"metricsbus {kind.upper()}",
        sections=[workspaces.Section(name=name, panels=held, is_open=True) for name, held in sections.items()],
        settings=workspaces.WorkspaceSettings(x_axis=STEP_AXIS),
        # Named eval sets and users' own keys are not known here, so W&B adds their panels.
        auto_generate_panels=True,
    )


def save_workspace(target: str, kind: str) -> str:
    """Save the workspace as a new view of ``ENTITY/PROJECT``, and return its URL."""
    return str(build_workspace(target, kind).save().url)


def _pattern(chart: str) -> str:
    """Matches the chart's keys in training and in every eval set, but not their standard errors or slices."""
    keys = (key.replace("by_*", "by_.+").replace("nonfinite/*", "nonfinite/.+") for key in chart.split())
    return f"^(train/|eval/([^/]+_)?)({'|'.join(keys).replace('*', '[^/]+')})$"
