"""A rollout between its rewards and the loss. Each completion becomes a row when the loss first uses it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from metricsbus.recording.cells import Column, Computed, Indices
from metricsbus.recording.host_tokens import HostTokens, token_means
from metricsbus.recording.rows import KL, SCORES, STORED, USER, ColumnKey, Finished, Reuse, RolloutId, Rows

#: Cells that came with one call: the examples' ids, and what reads the cells by their index in that call.
_Part = tuple[Sequence[int], Callable[[Indices], list[Any]]]


class WaitingRollout:
    def __init__(self, rows: Rows, number: int, step: int) -> None:
        self._rows, self._id, self._step = rows, RolloutId(number, len(rows.ids)), step
        self._index = dict(zip(rows.ids, range(len(rows.ids)), strict=True))
        #: The ids of the completions that have no row yet.
        self._waiting = set(rows.ids)
        #: The running microbatch's passes through the loss.
        self._losses: list[tuple[Sequence[int], HostTokens | None]] = []
        #: The user's columns for some of the completions.
        self._user_rows: list[Rows] = []
        #: Whether the microbatch that made it is still running.
        self.is_new = True

    @property
    def is_unused(self) -> bool:
        return len(self._waiting) == self._id.size

    def add_columns(self, rows: Rows) -> bool:
        """False if they are not for these completions, or are more rows."""
        if self.is_new and self._rows.can_join(rows):
            self._rows = self._rows.joined(rows)
            return True
        if rows.has_built_in() or not self._index.keys() >= set(rows.ids) or self._rows.shares_a_name(rows):
            return False
        self._user_rows.append(rows)
        return True

    def add_loss(self, ids: Sequence[int], tokens: HostTokens | None) -> None:
        """``tokens`` has a sequence for each of the ids."""
        self._losses.append((ids, tokens))

    def end_microbatch(self, step: int) -> list[Finished]:
        """The rows of the completions that the loss has just used for the first time."""
        losses, self._losses, self.is_new = self._losses, [], False
        finished: list[Finished] = []
        for ids, tokens in losses:
            reused = set(ids).intersection(self._index) - self._waiting
            if first := self._waiting.intersection(ids):
                finished.append(self._make(first, step, ids, tokens))
                self._waiting -= first
            if reused and tokens is not None and tokens.has("kl"):
                finished.append(Reuse(self._id, ids, Computed(partial(_means, tokens, "kl"), tokens.nbytes)))
        self._user_rows = [rows for rows in self._user_rows if not self._waiting.isdisjoint(rows.ids)]
        return finished

    def unused(self) -> Rows | None:
        """The rows that the waiting completions would have if the loss never came."""
        return self._make(self._waiting, self._step) if self._waiting else None

    def finish(self) -> list[Finished]:
        """Stop waiting."""
        rows = self.unused()
        self._waiting, self._user_rows = set(), []
        return [] if rows is None else [rows]

    def _make(self, ids: set[int], step: int, loss_ids: Sequence[int] = (), tokens: HostTokens | None = None) -> Rows:
        rows = self._rows.selected(sorted([self._index[example] for example in ids]))
        columns: dict[ColumnKey, Column] = {**rows.columns}
        for key in (KL, (STORED, "entropy")):
            if key not in columns:  # RLOO has its KL from the start
                parts = [] if tokens is None else [(loss_ids, partial(_means, tokens, key[1]))]
                columns[key] = _gathered(rows.ids, parts)
        if tokens is not None:
            columns[SCORES, "completion"] = _gathered(rows.ids, [(loss_ids, tokens.scores)])
        for key in dict.fromkeys([key for user in self._user_rows for key in user.columns if key[0] == USER]):
            given = [(user.ids, user.columns[key]) for user in self._user_rows if key in user.columns]
            nbytes = sum(column.nbytes for _, column in given)
            columns[key] = _gathered(rows.ids, [(user_ids, column.take) for user_ids, column in given], nbytes)
        shared = rows.tokens if tokens is None else (*rows.tokens, tokens)
        return Rows(rows.ids, columns, rows.generated, rows.unit_size, shared, False, step, self._id, {})


def _means(tokens: HostTokens, name: str, sequences: Indices) -> list[float | None]:
    return token_means(tokens.sums(name), tokens.lengths("counted"), sequences)


def _gathered(ids: Sequence[int], parts: Sequence[_Part], nbytes: int = 0) -> Column:
    """A column for ``ids``, from the first of the parts that has each of them. It is None where none has."""

    def cells(indices: Indices) -> list[Any]:
        wanted, found = [ids[index] for index in indices], dict[int, Any]()
        for part_ids, read in reversed(parts):
            index_of = dict(zip(part_ids, range(len(part_ids)), strict=True))
            shared = [example for example in wanted if example in index_of]
            found.update(zip(shared, read([index_of[example] for example in shared]) if shared else (), strict=True))
        return list(map(found.get, wanted))

    return Computed(cells, nbytes)
