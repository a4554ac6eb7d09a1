"""What one bus knows of one trainer: its open windows and totals, and when they begin, are saved and end."""

import time
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from metricsbus.adapters.generic import Generic, tokenizer_of
from metricsbus.bus import checkpoint, finishing
from metricsbus.bus.config import config_of
from metricsbus.bus.examples import Examples
from metricsbus.bus.meeting import Meeting
from metricsbus.bus.outputs import Outputs
from metricsbus.bus.phase import Phase
from metricsbus.bus.pooling import Pooling
from metricsbus.bus.result import Part, Result
from metricsbus.bus.self_check import SelfCheck
from metricsbus.bus.settings import Settings
from metricsbus.bus.trainer_values import TrainerValues, audited
from metricsbus.collector import Collector, Setup
from metricsbus.entry import Entry
from metricsbus.measures.alerts import Alerts
from metricsbus.measures.work import NEW_TOKENS
from metricsbus.notices import Notices
from metricsbus.recorder import TrainerRecorder
from metricsbus.recording import samples
from metricsbus.recording.clock import Clock
from metricsbus.recording.exchange import Parcel, Ranks
from metricsbus.recording.render import Renderer
from metricsbus.recording.statistics import Table
from metricsbus.store.record import Resume


class Session:
    def __init__(self, trainer: Any, settings: Settings) -> None:
        # A bus that is kept must not keep the model.
        self._trainer, self.settings = weakref.ref(trainer), settings
        ranks, notices = Ranks(trainer.accelerator), Notices()
        self.setup = Setup(
            ranks,
            notices,
            settings.slice_by,
            settings.max_samples,
            settings.columns,
            settings.diagnostics,
            settings.correct,
        )
        self.setup.checks_columns = True
        self.setup.stores = settings.keep is not None and ranks.leads_its_shard
        self._renderer = Renderer(tokenizer_of(trainer), notices, settings.redact, settings.max_chars)
        self.check = SelfCheck(type(trainer).__name__, notices)
        self.outputs = Outputs(settings, notices, trainer.is_world_process_zero())
        self.examples = Examples(ranks, self._renderer, notices, settings.disk_budget_gb)
        #: Training's, then those of the evaluations within it.
        self.collectors = [Collector(self.setup)]
        self._phases = [Phase(self.collectors[0])]
        self.recorder = TrainerRecorder(self.collectors, self._renderer)
        self.totals, self._alerts = checkpoint.Totals(), Alerts(settings.thresholds)
        #: Datasets as they were before the trainer dropped their unused columns.
        self.whole_datasets: MutableMapping[Any, Any] = weakref.WeakKeyDictionary()
        #: The trainer's keys whose last value was not the mean of their list, and the keys that only we log.
        self.not_means: set[str] = set()
        self.added_keys: set[str] = set()
        self._call: tuple[Generic, TrainerValues] | None = None
        self._meeting: Meeting | None = None
        #: An evaluation that has not been logged, with the trainer's dict of its values.
        self._unlogged: tuple[Result, Mapping[str, Any]] | None = None
        self._has_trained = self._has_met = self._has_attempt = self._has_told_rule = False
        self._windows = self._evaluations = self._last_logged_step = 0

    @property
    def trainer(self) -> Any:
        return self._trainer()

    @property
    def phase(self) -> Phase:
        return self._phases[-1]

    @property
    def is_open(self) -> bool:
        return self._call is not None

    @contextmanager
    def opened(self, adapter: Generic, values: TrainerValues) -> Iterator[None]:
        """For one call of ``train``, ``evaluate`` or ``predict``."""
        self.outputs.open(self.trainer)
        self._call, self._has_attempt = (adapter, values), False
        self.examples.keep = self.settings.kept(adapter.method) if self.setup.stores else None
        with ExitStack() as ending:
            ending.callback(setattr, self, "_call", None)
            for end in (self.outputs.close, self.examples.close, self.write_unlogged, self._store_the_rest):
                ending.callback(end)
            yield

    def begin_training(self, folder: str | None) -> None:
        """``folder`` is the checkpoint to resume from."""
        assert self._call is not None
        state, settings = self.trainer.state, self.settings
        self.write_unlogged()
        self._call[1].skip()
        if self._has_trained:
            self.collectors[0] = Collector(self.setup)
        self.collectors[0].clock = self._new_clock()
        self._phases[0] = train = Phase(self.collectors[0])
        self.totals, self._alerts = checkpoint.Totals(), Alerts(settings.thresholds)
        self._has_trained, self._windows, self._last_logged_step = True, 0, state.global_step
        saved, resume, record = None, None, self.outputs.record_in(self._run_folder())
        if folder:
            saved = checkpoint.load(
                Path(folder), lambda name: record.load_window(name, folder), settings.thresholds, self.setup.notices
            )
            resume = (
                Resume(state.global_step) if saved is None else Resume(state.global_step, saved.ancestry, saved.time)
            )
        if saved is not None and settings.resume:
            self.totals, self._alerts = saved.totals, saved.alerts
            train.table, train.rows = saved.table, list(saved.rows) if settings.max_samples else []
            self.check.distrusted |= saved.distrusted
        elif folder and settings.resume:
            self.totals.tokens = next(
                (log["num_tokens"] for log in state.log_history[::-1] if "num_tokens" in log), 0.0
            )
        self.examples.close()
        if self.outputs.is_main:
            self.outputs.begin_training(self._run_folder(), self._config(), resume)
        self._meeting, self._has_attempt = Meeting(self.setup.ranks, self.outputs.attempt), True

    def meet(self) -> None:
        """Call this where all ranks have just been together."""
        if self._meeting is not None:
            meeting, self._meeting = self._meeting, None
            attempt, self._has_met = meeting.wait(self._has_met), True
            self.examples.open(attempt and attempt.at(self._run_folder()))

    def save(self, all_ranks_are_here: bool) -> None:
        """If they are not, only what they have exchanged already can be saved."""
        train, step, outputs = self._phases[0], self.trainer.state.global_step, self.outputs
        self.write_unlogged()
        if all_ranks_are_here or self.setup.ranks.count == 1:
            self._exchange(train)
        self.examples.add(train.collector.rows.end_call(step, rollout_goes_on=True), train.split, None)
        self.examples.checkpoint(step)
        if self.trainer.args.should_save:
            has_record = outputs.attempt is not None  # with save_on_each_node, other processes save too
            rows, ancestry = (
                (self._renderer.finished(train.rows), outputs.record.ancestry()) if has_record else ([], None)
            )
            table = self.check.trusted(train.table)
            saved = checkpoint.Saved(
                time.time(), self.totals, table, rows, self._alerts, self.check.distrusted, ancestry
            )
            folder = Path(self._run_folder(), f"checkpoint-{step}")
            checkpoint.save(saved, folder, lambda rows: outputs.record.save_window(rows, step), self.setup.notices)

    def end_training_window(self, logs: MutableMapping[str, Any], is_summary: bool) -> Result:
        """Offers the window's values to the trainer's ``logs``."""
        assert self._call is not None
        self.write_unlogged()
        phase, step = self._phases[0], self.trainer.state.global_step
        parcels = self._exchange(phase, steps=step - self._last_logged_step)
        self.totals.tokens += phase.new_tokens()
        self._windows, self._last_logged_step = self._windows + 1, step
        self._phases[0] = Phase(phase.collector)
        # Checks thin out, to windows 1, 2, 4, 8 and so on: at the first step many values are trivially 0.
        self._phases[0].check_next = (self._windows + 1).bit_count() == 1
        result = self._result(phase, parcels, None if is_summary and not phase.new_tokens() else self.totals.tokens)
        if self.check.counts_tokens():
            self._call[0].note_total_tokens(int(self.totals.tokens))
        result.offer(logs)
        return result

    @contextmanager
    def evaluating(self, prefix: str) -> Iterator[Phase]:
        assert self._call is not None
        values = self._call[1]
        self.write_unlogged()
        values.note(self.phase.tally)
        if not self._has_attempt:
            self._begin_without_training()
            self._meeting, self._has_attempt = Meeting(self.setup.ranks, self.outputs.attempt), True
        self.phase.has_inner_loop = True
        self._evaluations += 1
        phase = Phase(Collector(self.setup, True, self._new_clock()), prefix, self._evaluations)
        phase.collector.step = self.trainer.state.global_step
        self._phases.append(phase)
        self.collectors.append(phase.collector)
        try:
            with self.collectors[-2].clock.span("evaluate"):
                yield phase
        finally:
            values.skip()  # after an error, the evaluation's values must not pass for training's
            del self._phases[-1], self.collectors[-1]

    def end_evaluation(self, metrics: MutableMapping[str, Any], pooling: Pooling, replaces_loss: bool) -> None:
        """Offers the evaluation's values to the trainer's ``metrics``."""
        phase, train = self.phase, self._phases[0]
        self._store_the_rest()
        parcels = self._exchange(phase, steps=0, open_tokens=train.collector.window.table().state(NEW_TOKENS).total)
        tokens = self.totals.tokens + train.new_tokens() + sum(parcel.notes["open_tokens"] for parcel in parcels)
        result, loss_key = self._result(phase, parcels, tokens), f"{phase.split}_loss"
        if (pooled := pooling.add(phase.split, phase.table)) is not None:
            result.pooled = self._values_of(*pooled, evaluating=True)
        if self.settings.audit and loss_key in metrics:
            result.audit = {**result.audit, "stock/loss": metrics[loss_key]}
        for part in result.parts() if not replaces_loss else ():
            part.logs.drop("loss")
        if loss_key in metrics and "loss" in result.own.logs:
            metrics[loss_key] = result.own.logs["loss"]
        result.offer(metrics)
        self.added_keys |= result.offered.keys()
        self._unlogged = result, metrics

    def waiting_for(self, logs: Mapping[str, Any]) -> Result | None:
        """The evaluation that this log reports, if any. It may be the user's own, between a loop and its log."""
        if self._unlogged is None or not any(str(key).startswith(self._unlogged[0].own.prefix) for key in logs):
            return None
        return self._unlogged[0]

    def write(self, logs: Mapping[str, Any], result: Result | None) -> Entry | None:
        """Put a log in the record."""
        if self._unlogged is not None and self._unlogged[0] is result:
            self._unlogged = None
        if not self.outputs.is_main:
            return None
        self._begin_without_training()
        step = self.trainer.state.global_step if result is None else result.step
        return self.outputs.write(step, self.phase.split, logs, result)

    def write_unlogged(self) -> None:
        """The Trainer does not log a prediction, and a subclass may not log an evaluation."""
        if self._unlogged is not None:
            result, metrics = self._unlogged
            epoch = {} if self.trainer.state.epoch is None else {"epoch": self.trainer.state.epoch}
            self.outputs.send(self.write({**metrics, **epoch}, result))

    def log_between_calls(self, logs: Mapping[str, Any]) -> None:
        try:
            self.outputs.send(self.write(logs, None))
        finally:
            self.outputs.close()

    def _run_folder(self) -> str:
        """The ``output_dir``, or in a hyperparameter search the trial's folder in it."""
        return self.trainer._get_output_dir(trial=getattr(self.trainer, "_trial", None))  # noqa: SLF001

    def _config(self) -> dict[str, Any]:
        return config_of(self.trainer, self.settings, None if self._call is None else self._call[0].method)

    def _begin_without_training(self) -> None:
        if self.outputs.is_main and self.outputs.attempt is None:
            self.outputs.begin_evaluation(self._run_folder(), self._config())

    def _new_clock(self) -> Clock:
        is_timed = not self.settings.diagnostics.isdisjoint(("time", "throughput"))
        return Clock(self.setup.ranks.device if is_timed else None)

    def _store_the_rest(self) -> None:
        phase = self.phase
        self.examples.add(phase.collector.rows.end_call(phase.collector.step), phase.split, phase.evaluation)

    def _exchange(self, phase: Phase, steps: int | None = None, **notes: Any) -> list[Parcel]:
        """With ``steps``, the window ends, and its time is read."""
        assert self._call is not None
        (adapter, values), rank = self._call, self.setup.ranks.index
        self.meet()
        tables = [phase.take_own(), values.take(phase.tally)]
        notes["claims"] = self.check.claims(
            rank, phase.probe, phase.losses, adapter.half_precision or phase.half_precision
        )
        notes["timing"] = None if steps is None else phase.collector.clock.read(steps, phase.own_tokens)
        parcels = phase.exchange(tables, notes, self._renderer)
        claims, probes = [parcel.notes["claims"] for parcel in parcels], [parcel.tables[-1] for parcel in parcels]
        self.check.review(claims, probes, phase.table, adapter)
        return parcels

    def _values_of(self, split: str, table: Table, evaluating: bool) -> Part:
        return finishing.values_of(split, evaluating, table, self.setup, self.check, self.not_means)

    def _result(self, phase: Phase, parcels: list[Parcel], tokens: float | None) -> Result:
        own, step = self._values_of(phase.split, phase.table, phase.evaluating), self.trainer.state.global_step
        timings = {parcel.notes["claims"].rank: parcel.notes["timing"] for parcel in parcels}
        finishing.add_time(own.logs, timings, self.setup.diagnostics)
        if tokens is not None and self.check.counts_tokens() and (tokens or NEW_TOKENS in phase.table.reductions):
            own.logs.put("num_tokens", float(tokens), tokens)
        rows = samples.final(phase.rows, self.settings.max_samples)
        watched = finishing.watched(own.logs, self.check.trusted(phase.table))
        alerts = self._alerts.check(step, phase.split, watched, phase.evaluating, finishing.row_with_highest_kl(rows))
        unsent = self._alerts.unsent(alerts)
        for alert in alerts:
            stops = alert["name"] in self.settings.stop_on and self.trainer.is_in_train
            if alert in unsent or (stops and not self.trainer.control.should_training_stop):
                self.outputs.say(alert["message"] + " Stopping." * stops)
            self.trainer.control.should_training_stop |= stops
        self._note_rewards()
        rows = self._renderer.finished(rows) if self.outputs.is_main else []
        return Result(own, step, phase.evaluation, None, audited(phase.table), rows, unsent)

    def _note_rewards(self) -> None:
        if (weights := self.setup.reward_weights) is None or self.outputs.attempt is None:
            return
        deciding, message = finishing.rule_for_right(self.settings.correct, weights)
        if message is not None and not self._has_told_rule:
            self.outputs.say(message)
        self._has_told_rule = True
        self.outputs.record.note_config(
            correct=deciding, reward_weights={name: float(x) for name, x in weights.items()}
        )
