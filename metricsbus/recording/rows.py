"""The table rows of one batch. Built-in, dataset and user columns stay apart until a row is read."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from metricsbus.common.entry import Role
from metricsbus.recording.cells import Column, HostTokens, Tokens, read_cell

#: A stored row has these fields of its own.
RESERVED = ("format", "step", "split", "time", "tokens")
#: What a column's name is prefixed with if another column has that name.
_USERS, _DATASETS = "extra/", "dataset/"


class Use(NamedTuple):
    """One pass of a completion through the loss."""

    tokens: HostTokens
    sequence: int
    step: int


@dataclass(eq=False)
class Rows:
    ids: Sequence[int]
    real: int
    built_in: dict[str, Column] = field(default_factory=dict)
    user: dict[str, Column] = field(default_factory=dict)
    dataset: dict[str, Column] = field(default_factory=dict)
    #: The dataset columns that reward functions name. Only the store has them, and only with text.
    reward_inputs: dict[str, Column] = field(default_factory=dict)
    #: Columns that the store has and the table lacks, ``prompt_id`` and ``dataset_row`` among them.
    stored: dict[str, Column] = field(default_factory=dict)
    #: The built-in columns that the model generated.
    generated: frozenset[str] = frozenset()
    #: What ranks a row: the highest and the lowest score in its unit.
    high: Column | None = None
    low: Column | None = None
    #: Consecutive ids, this many at a time, make a unit, which is kept or dropped whole.
    unit_size: int = 1
    #: What to draw a unit by, in place of its number.
    draws: Sequence[int] | None = None
    #: Set for rollouts: by place, the first pass through the loss, and all those of the open window.
    first_uses: dict[int, Use] | None = None
    recent_uses: dict[int, list[Use]] = field(default_factory=dict)
    #: For the token view of fixed sequences: by column, its tokens and the place of its first sequence among them.
    scored: dict[str, tuple[HostTokens, int]] = field(default_factory=dict)
    #: Set for a rollout whose KL is taken once, when it is made, and not in the loss.
    kl: Column | None = None
    #: The step in which a rollout was made.
    made_at: int = 0
    #: What the columns share.
    tokens: list[HostTokens] = field(default_factory=list)

    def join(self, other: "Rows") -> None:
        """Take the columns of the same examples."""
        for name in ("built_in", "user", "dataset", "reward_inputs", "stored", "scored"):
            setattr(self, name, getattr(self, name) | getattr(other, name))
        self.tokens += other.tokens
        self.generated |= other.generated
        self.draws, self.kl = self.draws or other.draws, self.kl or other.kl
        self.first_uses = other.first_uses if self.first_uses is None else self.first_uses
        if other.high is not None and self.unit_size == 1:
            self.high, self.low, self.unit_size = other.high, other.low, other.unit_size

    def can_join(self, other: "Rows") -> bool:
        repeated = self.built_in.keys() & other.built_in.keys() or self.user.keys() & other.user.keys()
        return not repeated and len(self.ids) == len(other.ids) and list(self.ids) == list(other.ids)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts())

    def arrived(self) -> bool:
        return all(part.arrived() for part in self._parts())

    def columns(self, stored: bool = False, with_text: bool = False) -> dict[str, tuple[Column, Role | None]]:
        """Every column under a name of its own, with its role."""
        ours = self.built_in | self.stored if stored else self.built_in
        named: dict[str, tuple[Column, Role | None]] = {name: (column, None) for name, column in ours.items()}
        taken = (*RESERVED, "evaluation", "prompt_id", "dataset_row") if stored else RESERVED

        def add(columns: Mapping[str, Column], role: Role, prefix: str, taken: Sequence[str]) -> None:
            for name, column in columns.items():
                while name in named or name in taken:
                    name = prefix + name
                named[name] = (column, role)

        add(self.user, "user", _USERS, taken)
        add(self.dataset, "dataset", _DATASETS, taken)
        if with_text:
            inputs = {name: column for name, column in self.reward_inputs.items() if name not in self.dataset}
            add(inputs, "dataset", _DATASETS, (*taken, "example_id"))
        return named

    def table_cells(self, place: int, with_scores: bool) -> dict[str, Any]:
        cells = {name: read_cell(column, place) for name, (column, _) in self.columns().items()}
        for name, (tokens, first) in self.scored.items() if with_scores else ():
            if isinstance(cell := cells[name], Tokens):
                cells[name] = cell._replace(scores=tokens.scores(first + place))
        use = (self.first_uses or {}).get(place) if with_scores else None
        if use is not None and isinstance(cells.get("completion"), Tokens):
            cells["completion"] = _with_scores(cells["completion"], use.tokens.scores(use.sequence))
        if not math.isnan(kl := self.peak_kl(place)) and "kl" not in cells:
            cells["kl"] = kl
        return cells

    def peak_kl(self, place: int) -> float:
        """A completion's highest mean KL in the open window."""
        found = [use.tokens.mean("kl", use.sequence) for use in self.recent_uses.get(place, ())]
        found += [] if self.kl is None else [self.kl[place]]
        return max((kl for kl in found if kl is not None and kl == kl), default=math.nan)

    def step_of(self, place: int) -> int:
        """The step that the store has a completion under, as far as that is known yet."""
        use = (self.first_uses or {}).get(place)
        return self.made_at if use is None else use.step

    def _parts(self) -> Iterator[Column | HostTokens]:
        for columns in (self.built_in, self.user, self.dataset, self.reward_inputs, self.stored):
            yield from columns.values()
        yield from filter(None, (self.high, self.low))
        yield from self.tokens


def first_use_mean(first_uses: Mapping[int, Use], name: str) -> Callable[[int], float | None]:
    return lambda place: (
        first_uses[place].tokens.mean(name, first_uses[place].sequence) if place in first_uses else None
    )


def _with_scores(cell: Tokens, scores: Mapping[str, np.ndarray]) -> Tokens:
    """The loss scores only the tokens that the model wrote; the others get NaN."""
    written = np.ones(len(cell.ids), dtype=bool) if cell.written is None else cell.written
    if not written.any() or any(len(values) != written.sum() for values in scores.values()):
        return cell
    spread = {name: np.full(len(written), np.nan) for name in scores}
    for name, values in scores.items():
        spread[name][written] = values
    return cell._replace(scores=spread)
