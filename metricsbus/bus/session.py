"""What one bus knows of one trainer: its open windows, its totals, and when they become a log."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from metricsbus.bus import adapters, checkpoint
from metricsbus.bus.outputs import Outputs, Result
from metricsbus.bus.phase import STEP_LOSS, Phase
from metricsbus.bus.settings import Settings
from metricsbus.bus.trust import Trust
from metricsbus.entry import Entry
from metricsbus.measures.alerts import Alerts
from metricsbus.measures.context import NEW_TOKENS, Context
from metricsbus.recording import samples
from metricsbus.recording.batch import Batch
from metricsbus.recording.loader import Follower
from metricsbus.recording.logs import Logs
from metricsbus.recording.recorder import Recorder
from metricsbus.recording.render import Renderer
from metricsbus.recording.statistics import Table


class _TrainerRecorder(Recorder):
    adapter: Any

    def samples(self, **columns: Any) -> None:
        self.adapter.eager = True
        self.adapter.settle()
        super().samples(**columns)

    def flush(self) -> Logs:
        raise RuntimeError("a trainer's recorder is flushed by its MetricsBus, at each log; do not call flush().")

    def _check_untracked(self) -> None:
        """Every batch is tracked, so a value outside one comes from a callback, not from filler."""


class Session:
    def __init__(self, trainer: Any, settings: Settings) -> None:
        self.trainer, self.settings = trainer, settings
        self.recorder = _TrainerRecorder(
            trainer.accelerator, slice_by=settings.slice_by, max_samples=settings.max_samples
        )
        self.notices, self.ranks = self.recorder._notices, self.recorder._ranks
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        tokenizer = tokenizer if hasattr(tokenizer, "decode") else None
        self.recorder._renderer = Renderer(tokenizer, self.notices, settings.redact, settings.max_chars)
        self.recorder._columns = settings.columns
        self.adapter = self.recorder.adapter = adapters.choose(trainer, self.recorder, settings.audit)
        self.trust = Trust(self.adapter, self.notices)
        self.outputs = Outputs(trainer, settings, self.notices)
        #: Datasets as they were before the trainer dropped their unused columns.
        self.whole_datasets: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self.bound = self.epoch_ended = False
        #: The folder that ``train`` was asked to resume from.
        self.checkpoint: str | None = None
        self._trained = False
        self._fetched: deque[tuple[Any, Batch | None]] = deque()
        self._pool: tuple[str, set[str], list[Table]] | None = None
        self._result: Result | None = None
        self._theirs: dict[str, float] = {}
        #: The real examples behind each of the trainer's own values that is still to be taken.
        self._weight = 1
        self._reset()

    def _reset(self) -> None:
        self._tokens, self._position, self._windows = 0.0, 0, 0
        self.outputs.alerts = Alerts(self.settings.thresholds)
        self._train = self._new_phase("train")
        self._enter(self._train)

    def _new_phase(self, split: str, evaluating: bool = False) -> Phase:
        context = Context(self.settings.diagnostics, self.settings.correct, evaluating)
        return Phase(split, context, self.settings.max_samples)

    def _enter(self, phase: Phase) -> None:
        self._phase, self.recorder._window, self.recorder._context = phase, phase.window, phase.context

    @contextmanager
    def running(self) -> Iterator[None]:
        self.outputs.open()
        self.adapter.forget()  # whatever is there was made while no bus was watching
        if self.ranks.cuts_sequences:
            self.notices.warn("context", "with context or sequence parallelism, values are re-weighted, not exact.")
        self.bound = True
        try:
            with self.recorder._current():
                yield
        finally:
            self.bound = False
            self._fetched.clear()
            self.adapter.store.clear()
            self.outputs.close()

    def begin_training(self) -> None:
        if self._trained:
            self.adapter.forget()
            self._reset()
        self._trained = True
        state = self.trainer.state
        if not self.checkpoint:
            self.outputs.rewind(None)
            return
        saved = checkpoint.load(Path(self.checkpoint), self.settings.thresholds, self.notices)
        self.outputs.rewind(state.global_step, *([] if saved is None else [saved.time]))
        if saved is not None and self.settings.resume:
            self._tokens, self._position, self.outputs.alerts = saved.tokens, saved.position, saved.alerts
            self._train.table, self._train.rows = saved.table, saved.rows if self.settings.max_samples else []
            self.trust.distrusted |= saved.distrusted
        elif self.settings.resume:
            self._tokens = next((log["num_tokens"] for log in state.log_history[::-1] if "num_tokens" in log), 0.0)

    def save(self, run_dir: str, together: bool) -> None:
        """``together`` says that all ranks are here; otherwise only what they have exchanged already can be saved."""
        if together or self.ranks.count == 1:
            self._gather(self._train)
        if self.trainer.args.should_save:
            rows = self.recorder._renderer.rows(self._train.rows)
            open_window = (self._train.table, rows, self.outputs.alerts, self.trust.distrusted)
            saved = checkpoint.Saved(time.time(), self._tokens, self._position, *open_window)
            checkpoint.save(saved, Path(run_dir, f"checkpoint-{self.trainer.state.global_step}"), self.notices)

    def _follower(self, loader: Any) -> Follower:
        own = getattr(loader, "dataset", None)
        whole = next((whole for reduced, whole in self.whole_datasets.items() if reduced is own), None)
        return self.recorder._follower(loader, whole)

    def train_batches(self, loader: Any, iterator: Iterator[Any]) -> Iterator[Any]:
        """The Trainer fetches a whole step ahead, so each batch's description waits for its turn."""
        self._fetched.clear()
        follower = self._follower(loader)
        follower.position = self._position
        for data, batch in follower(iterator):
            self._position = follower.position
            self._fetched.append((data, batch))
            yield data

    def eval_batches(self, loader: Any) -> Iterator[Any]:
        for data, batch in self._follower(loader)():
            self.recorder._batch = batch
            yield data
        self.recorder._batch = None

    def training_step(self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        fetched = self._fetched
        if fetched and fetched[0][0] is not inputs:
            for _ in range(next((n for n, (data, _) in enumerate(fetched) if data is inputs), 0)):
                fetched.popleft()  # passed over by the trainer
        with self.recorder._in(fetched.popleft()[1] if fetched else None):
            return self._microbatch(step, model, inputs, *args, **kwargs)

    def prediction_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        evaluating = self._phase.context.evaluating
        return self._microbatch(step, *args, **kwargs) if evaluating else step(*args, **kwargs)

    def _microbatch(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        phase, batch, started = self._phase, self.recorder._batch, time.perf_counter()
        checked, phase.check_next = phase.check_next, False
        if batch is not None and self.settings.slice_by is not None:
            batch.labels(self.settings.slice_by)  # an unknown column is an error even if nothing is sliced
        weight = 1 if batch is None else batch.real
        if checked or weight != self._weight:
            self.harvest()
            self._weight, self._theirs = weight, {}
        if checked or self.recorder._probe is not None:
            with self.adapter.probing(phase.probe if checked else None):
                result = step(*args, **kwargs)
        else:
            result = step(*args, **kwargs)
        evaluating = phase.context.evaluating
        loss = result[0] if evaluating else result
        if isinstance(loss, torch.Tensor) and evaluating:
            self.recorder._record("mean", STEP_LOSS, loss if loss.ndim == 0 else loss.mean())
        elif isinstance(loss, torch.Tensor):
            phase.watch(loss)
        if checked or not weight:
            self.harvest()
            self._weight = weight or 1  # what a callback adds later is not filler
        if checked:
            phase.claims = self.trust.claims(self._theirs, loss if evaluating else None)
        phase.seconds += time.perf_counter() - started
        return result

    def harvest(self) -> None:
        """Take the values that the trainer has worked out for itself. They can wait for as long as they weigh alike."""
        self._theirs |= self.trust.note(self.adapter.store.drain(), self._weight, self._phase.window)

    def _gather(self, phase: Phase, **notes: Any) -> list[Any]:
        self.adapter.settle()
        self.harvest()
        parcels = phase.gather(self.ranks, notes | {"failure": self.adapter.failure})
        self._enter(self._phase)
        self.trust.review(parcels, phase.context)
        return parcels

    def end_train_window(self, summary: bool) -> dict[str, float]:
        phase = self._train
        self._gather(phase)
        self._tokens += phase.new_tokens()
        self._windows += 1
        self._train = self._new_phase("train")
        # Checks thin out, to windows 1, 2, 4, 8 and so on: at the first step many values are trivially 0.
        self._train.check_next = (self._windows + 1).bit_count() == 1
        self._train.context = phase.context
        self._enter(self._train)
        self._result = self._finished(phase, None if summary and not phase.new_tokens() else self._tokens)
        return self._result.values()

    @contextmanager
    def evaluating(self, prefix: str) -> Iterator[None]:
        self.adapter.settle()
        self.harvest()
        outer = self._phase
        self._enter(self._new_phase(prefix, evaluating=True))
        try:
            with self.recorder._in(None):
                yield
        finally:
            self.adapter.forget()  # after an error, the evaluation's values must not pass for training's
            self._enter(outer)

    @contextmanager
    def pooling(self, prefix: str, sets: Collection[str]) -> Iterator[None]:
        outer = self._pool
        if sets and outer is None:
            self._pool = (prefix, {f"{prefix}_{name}" for name in sets}, [])
        try:
            yield
        finally:
            self._pool = outer

    def end_evaluation(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        phase = self._phase
        parcels = self._gather(phase, open_tokens=self._train.window.table().state(NEW_TOKENS).total)
        tokens = self._tokens + self._train.new_tokens() + sum(parcel.notes["open_tokens"] for parcel in parcels)
        self._result = result = self._finished(phase, tokens)
        if self.settings.audit and (loss := metrics.get(f"{phase.split}_loss")) is not None:
            result.audit["stock/loss"] = loss
        if self._pool is not None and phase.split in self._pool[1]:
            prefix, waiting, tables = self._pool
            waiting.remove(phase.split)
            tables.append(phase.table)
            if not waiting:
                result.pooled = (prefix, self.trust.logs(Table.merge(tables), phase.context))
        return result.values()

    def _finished(self, phase: Phase, tokens: float | None) -> Result:
        logs = self.trust.logs(phase.table, phase.context)
        phase.add_speed(logs)
        if tokens is not None and self.adapter.failure is None and (tokens or NEW_TOKENS in phase.table.reductions):
            logs._put("num_tokens", float(tokens), tokens)
            self.adapter.counted(int(tokens), training=not phase.context.evaluating)
        if self.ranks.cuts_sequences:
            logs.reweighted.update(logs)
        if self.outputs.active:
            logs.samples = self.recorder._renderer.table(samples.final(phase.rows, phase.max_samples))
        result = Result(phase.split, phase.context.evaluating, logs, self.trust.audit(phase.table))
        return self.outputs.checked(result)

    def write(self, logs: Mapping[str, Any]) -> Entry | None:
        """Put a log in the record, with what stands behind it if it is the one that ends a window."""
        result = self._result
        if result is not None and result.evaluating and not any(key.startswith(result.prefix) for key in logs):
            result = None  # the user's own log, between an evaluation's loop and its log
        else:
            self._result = None
        return self.outputs.write(self._phase.split, logs, result)
