"""The rows that may still get columns: those of the running microbatch, and of the rollout in use."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from metricsbus.observations.batch import REPEAT_BIT
from metricsbus.recording.cells import Column, Computed, Indices, Tokens
from metricsbus.recording.host_tokens import HostTokens
from metricsbus.recording.rows import PROMPT_ID, USER, Finished, Rows
from metricsbus.recording.waiting_rollout import WaitingRollout
from metricsbus.text.content import prompt_id

#: The most batches of rows that one microbatch may add columns to.
MAX_OPEN = 64
#: The bits of an id above ``REPEAT_BIT`` can count this many repeats.
_MAX_REPEATS = 2 ** (63 - REPEAT_BIT)


class OpenRows:
    def __init__(self) -> None:
        self._open: list[Rows] = []
        self._rollout: WaitingRollout | None = None
        self._rollouts = 0
        #: The first id of a rollout that this microbatch made. Further rows of its examples are repeats.
        self._rollout_start: int | None = None
        self._finished: list[Finished] = []

    def __bool__(self) -> bool:
        return bool(self._open or self._finished or (self._rollout is not None and self._rollout.is_unused))

    def add(self, rows: Rows, step: int) -> None:
        """More columns for the rows of these examples or, if they have one of the columns already, more rows."""
        index = next((n for n in reversed(range(len(self._open))) if self._open[n].can_join(rows)), None)
        if rows.awaits_loss:
            self._begin_rollout(rows if index is None else self._open.pop(index).joined(rows), step)
        elif index is not None:
            self._open[index] = self._open[index].joined(rows)
        elif self._rollout is None or not self._rollout.add_columns(rows):
            if len(self._open) >= MAX_OPEN:
                self._close(step)
            self._open.append(rows)

    def add_loss(self, ids: Sequence[int], tokens: HostTokens | None) -> None:
        """These completions have gone through the loss."""
        if self._rollout is not None:
            self._rollout.add_loss(ids, tokens)

    def discard(self) -> None:
        """Forget the microbatch's rows."""
        if self._rollout is not None and self._rollout.is_new:
            self._rollout = None
        self._open = []

    def end_microbatch(self, step: int) -> list[Finished]:
        self._close(step)
        finished, self._rollout_start = self.take_finished(), None
        return finished if self._rollout is None else finished + self._rollout.end_microbatch(step)

    def take_finished(self) -> list[Finished]:
        finished, self._finished = self._finished, []
        return finished

    def end_call(self, step: int, rollout_goes_on: bool = False) -> list[Finished]:
        """All that is left. If the ``rollout_goes_on``, it waits for the loss, unless none has been seen."""
        finished = self.end_microbatch(step)
        if self._rollout is not None and (self._rollout.is_unused or not rollout_goes_on):
            finished += self._rollout.finish()
        return finished

    def unused(self) -> Rows | None:
        """The completions that still wait for the loss."""
        return None if self._rollout is None else self._rollout.unused()

    def _close(self, step: int) -> None:
        """The open rows get no more columns."""
        repeats = {self._rollout_start: 0}
        for rows in self._open:
            repeat = repeats[rows.ids[0]] = repeats.get(rows.ids[0], -1) + 1
            ids = [example + (repeat % _MAX_REPEATS << REPEAT_BIT) for example in rows.ids]
            if PROMPT_ID not in rows.columns and (USER, "prompt") in rows.columns:
                rows = rows.with_columns({PROMPT_ID: Computed(partial(_prompt_ids, rows.columns[USER, "prompt"]))})
            self._finished.append(rows._replace(ids=ids, step=step, rendered={}))
        self._open = []

    def _begin_rollout(self, rows: Rows, step: int) -> None:
        if self._rollout is not None:
            self._finished += self._rollout.end_microbatch(step) + self._rollout.finish()
        self._rollouts += 1
        self._rollout, self._rollout_start = WaitingRollout(rows, self._rollouts, step), rows.ids[0]


def _prompt_ids(prompts: Column, indices: Indices) -> list[Any]:
    given = [cell.ids.tolist() if isinstance(cell, Tokens) else cell for cell in prompts.take(indices)]
    return [None if prompt is None else prompt_id(prompt) for prompt in given]
