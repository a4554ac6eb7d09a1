"""Writes one rank's examples on a thread of its own. It uses no collective, and training never waits in ``add``."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from metricsbus.common.entry import Example
from metricsbus.common.notices import Notices
from metricsbus.store.attempt import Attempt
from metricsbus.store.folder import EXAMPLES, FORMAT, UNUSED
from metricsbus.store.journal import Event, Journal
from metricsbus.store.rewind import claim, rewind
from metricsbus.text.content import Content

if TYPE_CHECKING:
    from metricsbus.store.shard import Shard

#: Batches that wait for the thread hold at most this much. Past it, new ones are counted as lost.
MAX_QUEUED_BYTES = 256 * 2**20
#: An example is on disk this long after it was added, plus the time to write it.
FLUSH_SECONDS = 45.0
#: The longest that a checkpoint, or the end of a call, waits for the disk.
WAIT_SECONDS = 60.0
#: Seconds to wait for more batches before writing. One by one they cost three times as much, and we share the GIL.
GATHER_SECONDS = 2.0
_GATHER_BYTES = 8 * 2**20
#: Small batches share an Arrow table of about this size, since making a table costs as much as 40 of its rows.
_TABLE_BYTES = 2**19
#: What a waiting batch takes up, however small it is.
_BYTES_PER_BATCH = 1024
#: The same for an example, with its numbers.
_BYTES_PER_ROW = 1024

# One count for the process, so that two writers of one attempt never give two batches one number.
_BATCH_NUMBERS = itertools.count()


def next_batch_number() -> int:
    return next(_BATCH_NUMBERS)


Make = Callable[[bool], Sequence[Example]]


@dataclass(frozen=True)
class _Batch:
    number: int
    make: Make
    rows: int
    size: int
    directory: str = EXAMPLES
    added: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class _Flush:
    #: What to enter in the journal once all before it is on disk. None ends the thread.
    checkpoint: Event | None
    done: threading.Event = field(default_factory=threading.Event)


class ExampleWriter:
    def __init__(
        self,
        attempt: Attempt,
        rank: int,
        ranks: int,
        *,
        budget_bytes: int,
        notices: Notices,
        thread_initializer: Callable[[], None] | None = None,
    ) -> None:
        """``rank`` and ``ranks`` count the data-parallel shards. ``budget_bytes`` is for the whole run."""
        self._notices, self._folder, self._thread_initializer = notices, attempt.folder, thread_initializer
        self._files = _Files(attempt, rank, ranks, budget_bytes)
        self._changed = threading.Condition()
        self._queue: deque[_Batch | _Flush | Event] = deque()
        self._queued_bytes = 0
        self._running = False
        self._last_flush: _Flush | None = None
        self._lost_reported = 0
        # Even a rank that gets no examples opens its journal, or a reader would take its files for missing.
        self._put(Event(FORMAT, ranks=ranks))

    def add(self, make: Make, rows: int, size: int, number: int | None = None) -> None:
        """Queue a batch of ``rows`` examples, which holds ``size`` bytes until ``make(with_text)`` has run.

        A caller that needs the examples' ids takes the batch's ``number`` itself. Numbers must rise.
        """
        self._offer(_Batch(next_batch_number() if number is None else number, make, rows, size + _BYTES_PER_BATCH))
        self._warn()

    def checkpoint(self, step: int, unused: Make | None = None, size: int = 0) -> None:
        """Wait until all examples so far are on disk. A resume from this checkpoint keeps exactly those.

        It keeps the ``unused`` ones too. No other run has them, so they are added again if training goes on.
        """
        number = next_batch_number()
        if unused is not None:
            self._offer(_Batch(number, unused, 0, size + _BYTES_PER_BATCH, UNUSED))
        self._flush(Event(FORMAT, number, checkpoint=step))

    def close(self) -> None:
        """Wait until all examples are on disk, and say how many were lost. More may be added afterwards."""
        self._flush(None)
        if (lost := self._files.lost) > self._lost_reported:
            self._lost_reported = lost
            self._notices.warn(f"examples/{self._folder}/{lost}", f"{lost:,} examples are missing from {self._folder}.")

    def _offer(self, batch: _Batch) -> None:
        with self._changed:
            if not self._queued_bytes or self._queued_bytes + batch.size <= MAX_QUEUED_BYTES:
                self._queued_bytes += batch.size
                self._put(batch)
            elif self._queue and isinstance(last := self._queue[-1], Event) and last.lost:
                last.lost += batch.rows
            else:
                self._put(Event(FORMAT, batch.number, lost=batch.rows, why="writing could not keep up with training"))
                self._files.warnings["slow"] = f"writing to {self._folder} cannot keep up, so some examples are lost."

    def _flush(self, checkpoint: Event | None) -> None:
        # A disk that has not got through the last wait's work is not waited for again at a checkpoint.
        is_stuck = self._last_flush is not None and not self._last_flush.done.is_set()
        self._last_flush = _Flush(checkpoint)
        self._put(self._last_flush)
        if not self._last_flush.done.wait(0 if is_stuck and checkpoint else WAIT_SECONDS):
            self._files.warnings["stuck"] = (
                f"writing to {self._folder} is slow, and goes on in the background. "
                "If the process ends first, the latest examples are lost."
            )
        self._warn()

    def _warn(self) -> None:
        """Warnings are given on the caller's thread, where its filters may turn them into errors."""
        for topic, message in self._files.warnings.copy().items():
            self._notices.warn(f"examples/{topic}", message)

    def _put(self, item: _Batch | _Flush | Event) -> None:
        with self._changed:
            self._queue.append(item)
            if len(self._queue) == 1 or self._is_urgent():
                self._changed.notify()
            if not self._running:
                threading.Thread(target=self._work, name="metricsbus-store", daemon=True).start()
                self._running = True

    def _is_urgent(self) -> bool:
        return not self._queue or not isinstance(self._queue[-1], _Batch) or self._queued_bytes > _GATHER_BYTES

    def _work(self) -> None:
        if self._thread_initializer is not None:
            with suppress(RuntimeError):  # a device that has failed; training will say so
                self._thread_initializer()
        due: float | None = None
        while True:
            with self._changed:
                if not self._queue:
                    self._changed.wait_for(lambda: self._queue, None if due is None else due - time.monotonic())
                    self._changed.wait_for(self._is_urgent, GATHER_SECONDS)
                item = self._queue.popleft() if self._queue else None
            if isinstance(item, _Batch):
                self._files.add(item)
                # A thread that is behind would only fall further behind by writing a file for each batch.
                due = due or max(item.added + FLUSH_SECONDS, time.monotonic() + FLUSH_SECONDS / 4)
                with self._changed:
                    self._queued_bytes -= item.size
            elif isinstance(item, Event):
                self._files.note(item)
            elif isinstance(item, _Flush):
                due = None
                if self._finish(item):
                    return
            # Do not hold the batch while waiting for the next.
            item = None
            if due is not None and time.monotonic() >= due:
                due = None if self._files.flush(hold=True) else time.monotonic() + FLUSH_SECONDS
                self._files.merge()

    def _finish(self, flush: _Flush) -> bool:
        """Returns whether the thread is to end."""
        self._files.flush(hold=False)
        if flush.checkpoint is not None:
            self._files.note(flush.checkpoint)
            flush.done.set()
        self._files.merge(closing=flush.checkpoint is None)
        with self._changed:
            self._running = flush.checkpoint is not None or bool(self._queue)
            flush.done.set()
            return not self._running


class _Files:
    """The thread's side: a shard, with the budget and the count of what is lost. No method raises."""

    def __init__(self, attempt: Attempt, rank: int, ranks: int, budget_bytes: int) -> None:
        self._attempt, self._rank, self._ranks, self._budget_bytes = attempt, rank, ranks, budget_bytes
        self._journal = Journal(attempt.folder, attempt.id, rank)
        self._shard: Shard | None = None
        #: The bytes that this rank may write before text stops.
        self._allowance = budget_bytes / ranks
        self._text_stopped = False
        self._last_batch = 0
        #: The examples of the next table, by batch, and their rough size.
        self._made: dict[int, Sequence[Example]] = {}
        self._made_bytes = 0
        self.lost = 0
        #: By topic.
        self.warnings: dict[str, str] = {}

    def note(self, event: Event) -> None:
        if event.ranks is not None:
            self._prepare_folder()
        self.lost += event.lost
        self._journal.add(event)
        self._journal.flush()

    def _prepare_folder(self) -> None:
        """The main process has rewound its own folder. On another node's disk, one of the ranks has to."""
        try:
            if claim(self._attempt):
                rewind(self._attempt)
            self._allowance = (self._budget_bytes - self._attempt.reserved_bytes) / self._ranks
        except Exception as error:
            self.warnings.setdefault("disk", f"cannot prepare {self._attempt.folder} for examples ({error}).")

    def add(self, batch: _Batch) -> None:
        self._last_batch = batch.number
        try:
            shard = self._opened()
            # Only writing tells how well the buffer compresses.
            if shard.written_bytes < self._allowance <= shard.written_bytes + shard.buffered_bytes + self._made_bytes:
                self.flush(hold=True)
                self.merge()
            with_text = not self._text_stopped and shard.written_bytes < self._allowance
            if not (examples := batch.make(with_text)):
                return
            if batch.directory == EXAMPLES:
                self._made_bytes += _rough_size(examples)
                self._made[batch.number] = examples
            else:
                shard.add({batch.number: examples}, batch.directory)
            if not with_text and not self._text_stopped:
                self._stop_text(batch.number, examples[0].step)
        except BaseException as error:  # the user's redact runs in make, and may even call sys.exit
            self._lose(batch.number, batch.rows, error)
            return
        if self._made_bytes >= _TABLE_BYTES:
            self._make_table()
        if shard.is_full:
            self.flush(hold=False)
            self.merge()

    def _make_table(self) -> None:
        made, self._made, self._made_bytes = self._made, {}, 0
        try:
            if made:
                self._opened().add(made)
        except Exception:  # one by one, so that only the batch at fault is lost
            for number, examples in made.items():
                try:
                    self._opened().add({number: examples})
                except Exception as error:
                    self._lose(number, len(examples), error)

    def _lose(self, batch: int, rows: int, error: BaseException) -> None:
        name = type(error).__name__
        self.warnings.setdefault("make", f"some examples cannot be kept ({name}: {error}).")
        self.note(Event(FORMAT, batch, lost=rows, why=f"turning them into rows raised {name}"))

    def _opened(self) -> "Shard":
        if self._shard is None:
            from metricsbus.store.shard import Shard

            ancestry = self._attempt.manifest.ancestry
            # A fresh run may keep an evaluation and set aside all before it, so an evaluation stores its own texts.
            attempts = {link.attempt for link in (ancestry if ancestry[-1].trained else ancestry[-1:])}
            self._shard = Shard(self._attempt.folder, self._attempt.id, self._rank, attempts, self._ranks)
        return self._shard

    def _stop_text(self, batch: int, step: int) -> None:
        self._text_stopped = True
        if self._attempt.manifest.config.get("keep") != "numbers":
            self.note(Event(FORMAT, batch, text_stopped=step))
            self.warnings["budget"] = (
                f"the examples in {self._attempt.folder} have used their disk budget of "
                f"{self._budget_bytes / 1e9:.3g} GB. From step {step} on, only their numbers are kept."
            )

    def flush(self, hold: bool) -> bool:
        """Returns whether all is written. What the disk refuses is held for the next flush, or else counted as lost."""
        self._make_table()
        self._journal.flush()
        if self._shard is None:
            return True
        try:
            self._shard.flush()
            return True
        except Exception as error:
            self.warnings.setdefault("disk", f"cannot write examples to {self._attempt.folder} ({error}).")
            if not hold:
                rows = self._shard.buffered_rows
                self._shard.discard()
                self.note(Event(FORMAT, self._last_batch, lost=rows, why="the disk refused them"))
            return False

    def merge(self, closing: bool = False) -> None:
        if self._shard is not None:
            # Merging frees a little room, in which a resumed run would start keeping text again.
            self._shard.merge(closing and not self._text_stopped)


def _rough_size(examples: Sequence[Example]) -> int:
    contents = [cell for example in examples for cell in example.cells.values() if type(cell) is Content]
    images = [jpeg for cell in contents if cell.images for jpeg in cell.images.values()]
    return _BYTES_PER_ROW * len(examples) + sum(map(len, [cell.text for cell in contents])) + sum(map(len, images))
