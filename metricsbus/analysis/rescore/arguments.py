"""What a reward function is given, and what the store lacks of that."""

import copy
import inspect
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from metricsbus.analysis.rescore.dataset import Dataset
from metricsbus.analysis.rescore.reading import column_values, read_cells
from metricsbus.analysis.rescore.rewards import GivenReward
from metricsbus.analysis.rescore.rollouts import StoredRollouts
from metricsbus.analysis.text import counted, excerpt
from metricsbus.reader import Examples
from metricsbus.store.structure import value_of
from metricsbus.text.redaction import REDACTED

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class TokenIds(Sequence[int]):
    """Stands in for a completion's token ids. A run stores only their number, which is enough for a length penalty."""

    def __init__(self, length: int | None) -> None:
        self._length = length

    def __len__(self) -> int:
        if self._length is None:
            raise LookupError("the run stores neither token ids nor their number")
        return self._length

    def __getitem__(self, index: Any) -> NoReturn:
        raise LookupError("the run stores no token ids, only their number")


class Arguments:
    """Reads the arguments of the ``rewards`` that are functions."""

    def __init__(self, examples: Examples, rewards: Sequence[GivenReward], dataset: Dataset | None) -> None:
        self._examples, self._dataset = examples, dataset
        self._functions = [reward for reward in rewards if reward.function is not None]
        self._named = list(dict.fromkeys(name for reward in self._functions for name in reward.facts.columns))
        columns = examples.columns
        #: The cell of each column. An import cannot tell a dataset's columns from others, so those named count too.
        self._cells = {name: name for name in self._named if name in columns and not examples.ours(name)}
        for cell in sorted(columns, key=len):
            if columns[cell].role == "dataset":
                self._cells[cell.removeprefix("dataset/")] = cell
        args = examples.run.config.get("args") or {}
        is_finished = examples.run.ending.state == "finished"
        max_steps = args["max_steps"] if args.get("max_steps", -1) > 0 else is_finished and examples.run.ending.step
        self._state = {"max_steps": max_steps} if max_steps else {}

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self._cells, *(self._dataset.columns if self._dataset else ())]))

    @property
    def supplied(self) -> list[str]:
        """The columns that the functions name and the user's dataset has."""
        return [name for name in self._named if self._dataset and name in self._dataset.columns]

    @property
    def kept(self) -> list[str]:
        """Those that the new run stores. A run's own ``redact`` is not at hand, so with one that is none of them."""
        return [] if self._examples.run.config.get("redacts") else self.supplied

    def scorable(self, rollouts: StoredRollouts) -> tuple[StoredRollouts, list[str]]:
        """The groups that have all that the functions need, and sentences on the rest. Raises if there are none."""
        if not self._functions:
            return rollouts, []
        self._require_parameters()
        if not rollouts["has_text"].any():
            raise ValueError(
                f"{self._examples.run.name} kept no text of these completions, so no function can score them. Stored "
                'rewards can still be given other weights. To keep text, train with MetricsBus(keep="text").'
            )
        lacks = {"whose text was not kept": ~rollouts["has_text"]}
        if self._dataset is not None and any(name not in self._cells for name in self.supplied):
            prompts = rollouts.table["prompt_id"].to_pylist()
            lacks["whose prompt is not in the dataset"] = np.array([one not in self._dataset for one in prompts])
        if self._dataset is not None and (ambiguous := self._dataset.ambiguous(self.supplied)):
            rows = zip(*(rollouts.table[name].to_pylist() for name in ("prompt_id", "dataset_row")), strict=True)
            unclear = [prompt in ambiguous and row not in ambiguous[prompt] for prompt, row in rows]
            lacks["whose prompt is in several rows of the dataset, which differ"] = np.array(unclear)
        kept, notes = np.ones(len(rollouts), dtype=bool), []
        for why, flags in lacks.items():
            if (lacking := rollouts.any_in_group(flags) & kept).any():
                notes.append(f"Left out: {counted(len(np.unique(rollouts.group[lacking])), 'group')} {why}.")
                kept &= ~lacking
        if not kept.any():
            raise ValueError(f"no group can be scored. {' '.join(notes)}")
        return rollouts.where(kept), notes

    def limits(self, rollouts: StoredRollouts) -> list[str]:
        """Sentences on how the arguments differ from those in training."""
        if not self._functions:
            return []
        notes = []
        for reward in self._functions:
            if missing := [name for name in reward.facts.columns if name not in self.columns]:
                optional = [name for name, one in _parameters(reward).items() if one.default is not one.empty]
                if missing := [name for name in missing if name not in optional]:
                    notes.append(f"{reward.name} asks for {self._not_stored(missing)}")
            if _mentions(reward, "completion_ids"):
                notes.append(f"The run has no token ids. In {reward.name}, completion_ids gives only their number.")
            if _mentions(reward, "trainer_state"):
                known = " and ".join(["global_step", *self._state])
                notes.append(f"In {reward.name}, trainer_state has only {known}.")
        if redacted := int(rollouts["is_redacted"].sum()):
            notes.append(
                f"In {counted(redacted, 'completion')} the text, the prompt or a column has {REDACTED} in place of "
                "what training saw, so the score may differ."
            )
        if any("images" in column.parts for column in self._examples.columns.values()):
            notes.append("The functions get no pictures, as the run keeps only thumbnails.")
        if self.kept:
            listed = ", ".join(self.kept)
            notes.append(f"The new run keeps these columns of the dataset, with only secrets redacted: {listed}.")
        elif self.supplied:
            notes.append("The run had a redact function of its own, so the new run keeps no text of the dataset given.")
        return notes

    def read(self, rows: pa.Table) -> dict[str, list[Any]]:
        """A list for each argument that has a value a completion."""
        cells = {"prompts": "prompt", "completions": "completion"} | self._cells
        table = read_cells(self._examples, rows, set(cells.values()))
        found = {name: column_values(table, self._examples.columns[cell], value_of) for name, cell in cells.items()}
        found["completion_ids"] = [TokenIds(None if n is None else int(n)) for n in rows["length"].to_pylist()]
        return found | self.from_dataset(rows, found)

    def from_dataset(self, rows: pa.Table, stored: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """The dataset's columns. Where it lacks a prompt, the stored value stands."""
        if self._dataset is None:
            return {}
        matches = list(map(self._dataset.row, rows["prompt_id"].to_pylist(), rows["dataset_row"].to_pylist()))
        found = {}
        for name in self._dataset.columns:
            pairs = zip(matches, stored.get(name) or [None] * len(matches), strict=True)
            found[name] = [value if row is None else row.get(name) for row, value in pairs]
        return found

    def for_call(self, read: dict[str, list[Any]], positions: Sequence[int], step: int, split: str) -> dict[str, Any]:
        """Copies, since a function may change what it is given."""

        def copied(value: Any) -> Any:
            return copy.deepcopy(value) if isinstance(value, list | dict) else value

        given: dict[str, Any] = {name: [copied(values[n]) for n in positions] for name, values in read.items()}
        # Completions are scored before the step that first uses them.
        given["trainer_state"] = SimpleNamespace(global_step=step - 1 if split == "train" else step, **self._state)
        return given

    def _require_parameters(self) -> None:
        available = [*_ALWAYS_GIVEN, *self.columns]
        for reward in self._functions:
            parameters = _parameters(reward).items()
            missing = [name for name, one in parameters if one.default is one.empty and name not in available]
            if "environments" in missing:
                raise ValueError(
                    f"{reward.name} needs environments, which no run stores. Keep its stored scores instead."
                )
            if missing:
                raise ValueError(f"{reward.name} needs {self._not_stored(missing)}")

    def _not_stored(self, names: Sequence[str]) -> str:
        lacking = "the run did not store" if self._dataset is None else "neither the run nor the dataset has"
        had = f" The columns are: {excerpt(', '.join(self.columns), 200)}." if self.columns else ""
        return f"{', '.join(map(repr, names))}, which {lacking}.{had} Supply columns with --dataset."


def _parameters(reward: GivenReward) -> dict[str, inspect.Parameter]:
    assert reward.function is not None
    try:
        found = inspect.signature(reward.function, follow_wrapped=False).parameters
    except ValueError:  # a compiled function may have none
        return {}
    return {name: one for name, one in found.items() if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)}


def _mentions(reward: GivenReward, argument: str) -> bool:
    """As a parameter, or as in ``kwargs["completion_ids"]``."""
    assert reward.function is not None
    code = getattr(inspect.unwrap(reward.function), "__code__", None)
    return argument in _parameters(reward) or (code is not None and argument in (*code.co_consts, *code.co_varnames))
