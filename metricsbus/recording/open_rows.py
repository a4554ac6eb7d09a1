"""The rows that may still get columns: those of the running microbatch, and of the rollout in use."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from metricsbus.observations.batch import REPEAT_BIT
from metricsbus.recording.cells import Column, HostTokens
from metricsbus.recording.rows import Rows, Use
from metricsbus.recording.samples import MAX_BATCHES, SampleBuffer

#: The bits of an id above ``REPEAT_BIT`` can count this many repeats.
_MAX_REPEATS = 2 ** (63 - REPEAT_BIT)


class Done(NamedTuple):
    """Rows for the store."""

    rows: Rows
    places: Sequence[int]
    step: int


class _Scattered(Column):
    """A column that comes a microbatch at a time. A cell's first value stands."""

    def __init__(self) -> None:
        self.cells: dict[int, tuple[Column, int]] = {}

    def __getitem__(self, place: int) -> Any:
        column, own_place = self.cells.get(place, (None, 0))
        return None if column is None else column[own_place]


class _Rollout:
    """Its rows wait for the loss, which gives them their step, their KL and their token view."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.places = {ident: place for place, ident in enumerate(rows.ids[: rows.real])}
        self.unstored = set(self.places.values())
        #: Whether a log has had the chance to show these rows.
        self.offered = False


class OpenRows:
    def __init__(self, max_samples: int, with_scores: bool, for_store: bool) -> None:
        self._settings, self._for_store = (max_samples, with_scores), for_store
        self.samples = SampleBuffer(*self._settings)
        self._open: list[Rows] = []
        self._rollout: _Rollout | None = None
        self._just_used: list[int] = []
        self._done: list[Done] = []

    def has_candidates(self) -> bool:
        return bool(self.samples or self._open or (self._rollout is not None and not self._rollout.offered))

    def add(self, rows: Rows, step: int) -> None:
        """More columns for the rows of these examples or, if they have one of the columns already, more rows."""
        own = next((own for own in reversed(self._open) if own.can_join(rows)), None)
        if own is not None:
            own.join(rows)
        elif not rows.built_in and self._add_to_rollout(rows):
            return
        else:
            if len(self._open) >= MAX_BATCHES:
                self._close_open(step)
            self._open.append(own := rows)
        if own.first_uses is not None and (self._rollout is None or self._rollout.rows is not own):
            self._end_rollout()
            self._rollout, own.made_at = _Rollout(own), step

    def use(self, ids: Sequence[int], tokens: HostTokens | None, step: int) -> None:
        """These completions have gone through the loss."""
        if (rollout := self._rollout) is None:
            return
        rows = rollout.rows
        assert rows.first_uses is not None
        for sequence, ident in enumerate(ids):
            if (place := rollout.places.get(ident)) is not None:
                self._just_used.append(place)
                if tokens is not None:
                    rows.first_uses.setdefault(place, Use(tokens, sequence, step))
                    rows.recent_uses.setdefault(place, []).append(Use(tokens, sequence, step))
        if tokens is not None:
            rows.tokens.append(tokens)

    def discard(self) -> None:
        """Forget the microbatch's rows."""
        if self._rollout is not None and any(rows is self._rollout.rows for rows in self._open):
            self._rollout, self._just_used = None, []
        self._open = []

    def end_microbatch(self, step: int) -> list[Done]:
        self._close_open(step)
        if self._rollout is not None:
            self._store_rollout(self._just_used, step)
        done, self._done, self._just_used = self._done, [], []
        return done

    def end_window(self, step: int) -> SampleBuffer:
        """The window's candidates. A rollout may go on being used in the next."""
        self._close_open(step)
        self._offer_rollout()
        samples, self.samples = self.samples, SampleBuffer(*self._settings)
        return samples

    def end_call(self, step: int, rollout_goes_on: bool = False) -> list[Done]:
        """What the store still lacks. If the ``rollout_goes_on``, it waits for the loss, unless none has been seen."""
        self._close_open(step)
        rollout = self._rollout
        if rollout is not None and not (rollout_goes_on and len(rollout.unstored) < len(rollout.places)):
            self._store_rollout(list(rollout.unstored), rollout.rows.made_at)
        return self.end_microbatch(step)

    def unused(self) -> Done | None:
        """The completions that still wait for the loss."""
        rollout = self._rollout
        if rollout is None or not rollout.unstored:
            return None
        return Done(rollout.rows, sorted(rollout.unstored), rollout.rows.made_at)

    def _close_open(self, step: int) -> None:
        repeats: dict[int, int] = {}
        for rows in self._open:
            if self._rollout is not None and rows is self._rollout.rows:
                repeats[rows.ids[0]] = 0
            elif rows.first_uses is None:
                repeat = repeats[rows.ids[0]] = repeats.get(rows.ids[0], -1) + 1
                if repeat:
                    rows.ids = [ident + (repeat % _MAX_REPEATS << REPEAT_BIT) for ident in rows.ids]
                self.samples.add(rows)
                self._finish(Done(rows, range(rows.real), step))
        self._open = []

    def _add_to_rollout(self, rows: Rows) -> bool:
        """The user's columns for one microbatch of the rollout."""
        rollout, ids = self._rollout, rows.ids[: rows.real]
        if rollout is None or not all(ident in rollout.places for ident in ids):
            return False
        if not all(isinstance(rollout.rows.user.get(name, _Scattered()), _Scattered) for name in rows.user):
            return False
        # A new dict, since the store's thread may be reading the old one.
        rollout.rows.user = {**rollout.rows.user, **{n: _Scattered() for n in rows.user if n not in rollout.rows.user}}
        for name, column in rows.user.items():
            scattered = rollout.rows.user[name]
            assert isinstance(scattered, _Scattered)
            scattered.nbytes += column.nbytes
            for own_place, ident in enumerate(ids):
                scattered.cells.setdefault(rollout.places[ident], (column, own_place))
        return True

    def _store_rollout(self, places: Sequence[int], step: int) -> None:
        assert self._rollout is not None
        if fresh := sorted(self._rollout.unstored.intersection(places)):
            self._rollout.unstored.difference_update(fresh)
            self._finish(Done(self._rollout.rows, fresh, step))

    def _finish(self, done: Done) -> None:
        if self._for_store:
            self._done.append(done)

    def _offer_rollout(self) -> None:
        if (rollout := self._rollout) is None:
            return
        if not rollout.offered or rollout.rows.recent_uses:
            self.samples.add(replace(rollout.rows), only_for_kl=rollout.offered)
        rollout.offered, rollout.rows.recent_uses, rollout.rows.kl = True, {}, None

    def _end_rollout(self) -> None:
        if (rollout := self._rollout) is not None:
            self._offer_rollout()
            self._store_rollout(list(rollout.unstored), rollout.rows.made_at)
            self._just_used = []
