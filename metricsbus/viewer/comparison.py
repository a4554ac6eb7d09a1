"""Two runs, or two steps of one, as the page compares them."""

from pathlib import PurePath
from typing import Any

from metricsbus.analysis.compare import compare
from metricsbus.reader import Run
from metricsbus.text.content import cut
from metricsbus.viewer.run_data import RunData

#: The flipped prompts that are sent each way, unless the page asks for more.
FLIPPED = 10
_SHOWN_CHARACTERS = 4_000


def comparison(
    a: RunData,
    b: RunData,
    step_a: int | None = None,
    step_b: int | None = None,
    split: str | None = None,
    limit: int = FLIPPED,
) -> dict[str, Any]:
    """The result of ``compare``, or else the ``reason`` that there is none."""
    if a is b and step_a is None:
        split, step_a = _early(a, split)
    try:
        result = compare((Run(a.folder), step_a), (Run(b.folder), step_b), split=split, limit=limit)
    except ValueError as error:
        return {"reason": str(error)}
    for flipped in result["flipped"]:
        for holder, name in ((flipped, "prompt"), (flipped["a"], "answer"), (flipped["b"], "answer")):
            holder[name] = holder[name] and cut(holder[name], _SHOWN_CHARACTERS)
    result["config"] = [{name: _without_path(value) for name, value in row.items()} for row in result["config"]]
    return result


def _without_path(setting: Any) -> Any:
    """A report gets passed on, and paths are private."""
    if isinstance(setting, str) and (path := PurePath(setting)).is_absolute():
        return "/".join(["...", *path.parts[1:][-2:]])
    return setting


def _early(run: RunData, split: str | None) -> tuple[str | None, int | None]:
    """What a run's end is compared with: its first evaluation, or else the middle of its training."""
    table = run.table("examples").describe()
    split = split or min(table["splits"], key=lambda name: (not name.startswith("eval"), name == "train"), default=None)
    steps = [row["step"] for row in table["steps"] if row["split"] == split]
    return split, steps[(len(steps) - 1) // 2 if split == "train" else 0] if steps else None
