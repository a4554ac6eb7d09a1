"""Two runs, two steps of one, or two settings with their seeds, as the page compares them."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from metricsbus.analysis.compare import compare
from metricsbus.analysis.compare.choices import default_metric, in_all, metrics_of
from metricsbus.reader import Run
from metricsbus.text.content import cut
from metricsbus.viewer.rescored import shared_ids
from metricsbus.viewer.run_data import RunData
from metricsbus.viewer.wording import for_page

#: The flipped prompts that are sent each way, unless the page asks for more.
FLIPPED = 10
_SHOWN_CHARACTERS = 4_000

#: One run, or the seeds of one setting.
Side = Sequence[RunData]


def choices(a: Side, b: Side) -> dict[str, Any]:
    """The ``splits`` that all of the runs have, the default first; their ``metrics``; and the default ``metric``."""
    tables = [run.examples_table() for run in (*a, *b)]
    splits = in_all([table.describe()["splits"] for table in tables])
    defaults = {default_metric(table.source) for table in tables}
    are_same_completions = len(tables) == 2 and shared_ids(*tables) is not None

    def rank(split: str) -> tuple[bool, bool, bool, str]:
        has_no_start = a == b and len(_steps(a[0], split)) == 1
        # Models are judged on an eval set, but a new reward on what it would have taught.
        return has_no_start, (split == "train") != are_same_completions, not split.startswith("eval"), split

    return {
        "splits": sorted(splits, key=rank),
        "metrics": in_all([list(metrics_of(table.source)) for table in tables]),
        "metric": defaults.pop() if len(defaults) == 1 else None,
        "areSameCompletions": are_same_completions,
    }


def comparison(
    a: Side,
    b: Side,
    split: str | None,
    metric: str | None = None,
    steps: tuple[int | None, int | None] = (None, None),
    limit: int = FLIPPED,
) -> dict[str, Any]:
    """The result of ``compare``, or else the ``reason`` that there is none and the steps that were tried."""
    step_a, step_b = steps
    if a == b and step_a is None and split is not None:
        step_a = _early_step(a[0], split)
    given_a, given_b = [(Run(run.folder), step_a) for run in a], [(Run(run.folder), step_b) for run in b]
    try:
        result = compare(given_a, given_b, split=split, metric=metric, limit=limit)
    except ValueError as error:
        return {"reason": for_page(str(error)), "a": {"step": step_a}, "b": {"step": step_b}}
    for flipped in result["flipped"]:
        for holder, name in ((flipped, "prompt"), (flipped["a"], "answer"), (flipped["b"], "answer")):
            holder[name] = holder[name] and cut(holder[name], _SHOWN_CHARACTERS)
    for name, side in (("a", a), ("b", b)):
        _add_owners([flipped[name] for flipped in result["flipped"]], side)
        result[name].pop("differ_in")  # a warning names them, and their values may be paths
    result["config"] = [{name: _without_path(value) for name, value in row.items()} for row in result["config"]]
    return result


def _add_owners(answers: Sequence[dict[str, Any]], side: Side) -> None:
    """Gives each answer the place in ``side`` of the run that it is from."""
    ids = [answer["example_id"] for answer in answers]
    owners = {row["id"]: place for place, run in enumerate(side[1:], 1) for row in run.examples_table().rows(ids)}
    for answer in answers:
        answer["owner"] = owners.get(answer["example_id"], 0)


def _without_path(setting: Any) -> Any:
    """A report gets passed on, and paths are private."""
    if isinstance(setting, list):
        return list(map(_without_path, setting))
    if isinstance(setting, str) and (path := PurePath(setting)).is_absolute():
        return "/".join(["...", *path.parts[1:][-2:]])
    return setting


def _steps(run: RunData, split: str) -> list[int]:
    return [row["step"] for row in run.examples_table().steps if row["split"] == split]


def _early_step(run: RunData, split: str) -> int | None:
    """What a run's end is compared with: its first evaluation, or else the middle of its training."""
    steps = _steps(run, split)
    return steps[(len(steps) - 1) // 2 if split == "train" else 0] if steps else None
