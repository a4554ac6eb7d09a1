"""What one bus knows of one trainer: its open windows, and when they begin, are saved and end."""

import weakref
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from metricsbus.adapters.generic import Generic, tokenizer_of
from metricsbus.adapters.queued import AsyncGRPO
from metricsbus.bus import checkpoint, finishing
from metricsbus.bus.alert_monitor import AlertMonitor
from metricsbus.bus.attempts import Attempts
from metricsbus.bus.checkpointing import Checkpointing
from metricsbus.bus.examples import ExampleSender, evaluation_label
from metricsbus.bus.outputs import Outputs
from metricsbus.bus.phase import Phase, evaluation_split
from metricsbus.bus.pooling import Pooling
from metricsbus.bus.result import Result, SplitValues
from metricsbus.bus.reward_functions import TrainerReward, reward_functions
from metricsbus.bus.run_facts import RunFacts
from metricsbus.bus.self_check import SelfCheck
from metricsbus.bus.settings import Settings
from metricsbus.bus.trainer_values import TrainerValues, audited
from metricsbus.bus.weights import WeightSample
from metricsbus.checks.live import Alerts
from metricsbus.collecting.collector import Collector
from metricsbus.collecting.recorder import TrainerRecorder
from metricsbus.common.notices import Notices
from metricsbus.common.weight_change import WeightChange, merge_ranks
from metricsbus.measures.work import NEW_TOKENS
from metricsbus.recording import samples
from metricsbus.recording.clock import Clock
from metricsbus.recording.exchange import Parcel, Ranks
from metricsbus.recording.render import Renderer
from metricsbus.recording.rows import Finished
from metricsbus.recording.statistics import Table


@dataclass
class TrainerTraits:
    """What one call finds out about the trainer, and later ones need."""

    #: Datasets as they were before the trainer dropped their unused columns.
    full_datasets: MutableMapping[Any, Any] = field(default_factory=weakref.WeakKeyDictionary)
    #: The trainer's keys whose last value was not the mean of their list.
    not_means: set[str] = field(default_factory=set)
    #: The keys of evaluations that only the bus logs.
    added_keys: set[str] = field(default_factory=set)


class _Call(NamedTuple):
    """What lives only as long as the trainer's call, since it holds the trainer."""

    adapter: Generic
    values: TrainerValues
    rewards: dict[str, TrainerReward]


class Session:
    def __init__(self, trainer: Any, settings: Settings) -> None:
        # A bus that is kept must not keep the model.
        self._trainer, self.settings = weakref.ref(trainer), settings
        ranks, notices = Ranks(trainer.accelerator, trainer.get_tp_size() or 1), Notices()
        self.setup = settings.setup(ranks, notices)
        self._renderer = Renderer(tokenizer_of(trainer), notices, settings.redact, settings.max_chars)
        self.check = SelfCheck(type(trainer).__name__, notices)
        self.examples = ExampleSender(ranks, self._renderer, notices, settings.disk_budget_gb)
        self.attempts = Attempts(self._trainer, settings, self.setup, self.examples)
        self.outputs = Outputs(self._trainer, settings, notices, self.attempts)
        self.facts = RunFacts(self._trainer, settings)
        self._monitor = AlertMonitor(settings, self.attempts.is_main)
        parts = self.attempts, self.examples, self.check, self._monitor, self._renderer
        self._checkpointing = Checkpointing(settings, *parts)
        #: Training's, then those of the evaluations within it.
        self.collectors = [Collector(self.setup)]
        self._phases = [Phase(self.collectors[0])]
        self.recorder = TrainerRecorder(self.collectors, self._renderer)
        self.totals, self.traits = checkpoint.Totals(), TrainerTraits()
        self._call: _Call | None = None
        self._has_trained, self._evaluations = False, 0
        #: Set while a call is training.
        self._weights: WeightSample | None = None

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
        self.outputs.open()
        self.attempts.open()
        rewards = reward_functions(self.trainer)
        self.setup.reward_columns = tuple(dict.fromkeys(name for reward in rewards.values() for name in reward.columns))
        self._call, self.attempts.method = _Call(adapter, values, rewards), adapter.method
        self.examples.keep = self.settings.kept(adapter.method) if self.setup.stores else None
        with ExitStack() as ending:
            ending.callback(setattr, self, "_call", None)
            ending.callback(setattr, self, "_weights", None)
            ending.callback(self.facts.end_training)
            ending.callback(self.outputs.close)
            ending.callback(self._store_the_rest)
            ending.callback(lambda: self._checkpointing.end_step(self._phases[0], self.totals))
            try:
                yield
            except BaseException as error:
                self.attempts.poll()
                if self._weights is not None:
                    self.facts.note_error(error, self.attempts.shared)
                raise

    def begin_training(self, checkpoint_folder: str | None) -> None:
        assert self._call is not None
        self.outputs.write_unlogged()
        self._call.values.skip()
        if self._has_trained:  # what was recorded before the first run is part of it
            self.collectors[0] = Collector(self.setup)
        self.collectors[0].clock = self._new_clock()
        self._phases[0] = Phase(self.collectors[0], first_step=self.trainer.state.global_step)
        self.totals = checkpoint.Totals(group_size=self._group_size())
        self._monitor.alerts = Alerts(self.settings.thresholds)
        self._has_trained = True
        resume = None
        if checkpoint_folder:
            totals, resume = self._checkpointing.restore(Path(checkpoint_folder), self.trainer.state, self._phases[0])
            self.totals = totals.resumed(resume.step, self._group_size())
        self._checkpointing.end_step(self._phases[0], self.totals)
        self.setup.group_offset = self.totals.group_offset
        self.attempts.begin_training(resume)
        self._begin_facts()
        self.facts.begin_training(is_resumed=resume is not None)
        self._weights = WeightSample(self.trainer, self.setup.notices)

    def begin_step(self) -> None:
        self._checkpointing.begin_step(self._phases[0], self.totals)

    def end_step(self) -> None:
        self.attempts.check_ranks()
        self._checkpointing.end_step(self._phases[0], self.totals)

    def store_rows(self, finished: Sequence[Finished], phase: Phase | None = None) -> None:
        """They go to the store, and with their ids there to the candidates for the table."""
        phase = phase or self.phase
        if phase.evaluating:
            phase.collector.samples.add(self.examples.add(finished, phase.split, phase.evaluation))
        else:
            self._checkpointing.add_rows(phase, finished)

    def save(self, all_ranks_are_here: bool) -> Path:
        """Gives the checkpoint's folder."""
        assert self._call is not None
        train, trainer = self._phases[0], self.trainer
        step = trainer.state.global_step
        self.outputs.write_unlogged()
        self.attempts.poll()
        if not self.phase.evaluating:
            self._call.values.note(train.tally)
            if (all_ranks_are_here or self.setup.ranks.count == 1) and not self._checkpointing.is_mid_step:
                self._exchange(train)
        folder = Path(self.attempts.output_dir(), f"checkpoint-{step}")
        nan_is_none = self._call.adapter.nan_is_none
        self._checkpointing.save(folder, step, train, self.totals, nan_is_none, trainer.args.should_save)
        return folder

    def after_save(self, folder: Path) -> None:
        step = self.trainer.state.global_step
        self.facts.add_checkpoint(step, folder)
        if self.attempts.shared is None:  # at the very start, this rank may have been ahead of the main process
            self.attempts.poll()
            self.examples.checkpoint(step, None)

    def end_training_window(self, logs: MutableMapping[str, Any], is_summary: bool) -> Result:
        """Offers the window's values to the trainer's ``logs``."""
        assert self._call is not None
        self.outputs.write_unlogged()
        self._checkpointing.before_training_log()
        phase, step = self._phases[0], self.trainer.state.global_step
        weights = self._weights.read() if self._weights is not None and step > phase.first_step else None
        parcels = self._exchange(phase, steps=step - phase.first_step, weights=weights)
        if (change := merge_ranks(parcel.notes["weights"] for parcel in parcels)) is not None:
            self.facts.add_weights(step, change)
        self.totals.tokens += phase.new_tokens()
        self._phases[0] = phase.next_window(step)
        tokens = None if is_summary and not phase.new_tokens() else self.totals.tokens
        result = self._result(phase, parcels, tokens, change, logs)
        if self.check.counts_tokens():
            self._call.adapter.note_total_tokens(int(self.totals.tokens))
        result.offer(logs)
        return result

    @contextmanager
    def evaluating(self, prefix: str, dataset: Any) -> Iterator[Phase]:
        assert self._call is not None
        values = self._call.values
        self.outputs.write_unlogged()
        values.note(self.phase.tally)
        self.attempts.begin_evaluation()
        self._begin_facts()
        self.phase.has_inner_loop = True
        self._evaluations += 1
        phase = Phase(Collector(self.setup, True, self._new_clock()), prefix, self._evaluations)
        phase.collector.step = self.trainer.state.global_step
        self._phases.append(phase)
        self.collectors.append(phase.collector)
        try:
            with self.collectors[-2].clock.span("evaluate"):
                yield phase
            if not phase.has_inner_loop and (attempt := self.attempts.current) is not None:
                self.facts.add_evaluation(str(evaluation_label(attempt, phase.evaluation)), phase.split, dataset)
        finally:
            values.skip()  # after an error, the evaluation's values must not pass for training's
            del self._phases[-1], self.collectors[-1]

    def end_evaluation(self, metrics: MutableMapping[str, Any], pooling: Pooling, replaces_loss: bool) -> None:
        """Offers the evaluation's values to the trainer's ``metrics``."""
        phase, train = self.phase, self._phases[0]
        self._store_the_rest()
        unmerged = sum(table.state(NEW_TOKENS).total for table in (train.collector.window.table(), train.restored))
        parcels = self._exchange(phase, steps=0, open_tokens=unmerged)
        tokens = self.totals.tokens + train.new_tokens() + sum(parcel.notes["open_tokens"] for parcel in parcels)
        result, loss_key = self._result(phase, parcels, tokens), f"{phase.prefix}_loss"
        if (pooled := pooling.add(phase.prefix, phase.table)) is not None:
            result.pooled = self._values_of(*pooled, evaluating=True)
            if "num_tokens" in result.pooled.logs and self.check.counts_tokens():  # TRL's count restarts at a resume
                result.pooled.logs.drop("num_tokens")
                result.pooled.logs.put("num_tokens", float(tokens), tokens)
        if self.settings.audit and loss_key in metrics:
            result.audit = {**result.audit, "stock/loss": metrics[loss_key]}
        for part in result.parts() if not replaces_loss else ():
            part.logs.drop("loss")
        if loss_key in metrics and "loss" in result.values.logs:
            metrics[loss_key] = result.values.logs["loss"]
        result.offer(metrics)
        self.traits.added_keys |= result.offered.keys()
        self.outputs.unlogged = result, metrics

    def _begin_facts(self) -> None:
        assert self._call is not None
        if (attempt := self.attempts.current) is not None:
            self.facts.begin(attempt, self._call.adapter.method, self._call.rewards)

    def _group_size(self) -> int | None:
        """None if it is unknown, or if the trainer numbers its groups itself, from 0 after each resume."""
        assert self._call is not None
        size = getattr(self.trainer, "num_generations", None) or getattr(self.trainer.args, "num_generations", None)
        return size if isinstance(size, int) and not isinstance(self._call.adapter, AsyncGRPO) else None

    def _new_clock(self) -> Clock:
        is_timed = not self.settings.diagnostics.isdisjoint(("time", "throughput"))
        return Clock(self.setup.ranks.device if is_timed else None)

    def _store_the_rest(self) -> None:
        collector = self.phase.collector
        self.store_rows(collector.rows.end_call(collector.step))

    def _exchange(self, phase: Phase, steps: int | None = None, **notes: Any) -> list[Parcel]:
        """With ``steps``, the window ends, and its time is read."""
        assert self._call is not None
        (adapter, values, _), rank = self._call, self.setup.ranks.index
        self.attempts.check_ranks()
        self.store_rows(phase.collector.rows.end_call(phase.collector.step, rollout_goes_on=True), phase)
        notes["attempt"] = self.attempts.unconfirmed()
        tables = [phase.take_local(), values.take(phase.tally)]
        notes["report"] = self.check.report(
            rank, phase.probe, phase.losses, adapter.half_precision or phase.half_precision
        )
        notes["timing"] = None if steps is None else phase.collector.clock.read(steps, phase.local_tokens)
        parcels = phase.exchange(tables, notes, self._renderer, ends_window=steps is not None)
        phase.merged_at = self.trainer.state.global_step
        self.attempts.confirm(parcels[0].notes["attempt"])
        reports, probes = [parcel.notes["report"] for parcel in parcels], [parcel.tables[-1] for parcel in parcels]
        self.check.review(reports, probes, phase.table, adapter)
        return parcels

    def _values_of(self, prefix: str, table: Table, evaluating: bool) -> SplitValues:
        values = finishing.values_of(prefix, evaluating, table, self.setup, self.check, self.traits.not_means)
        return replace(values, split=evaluation_split(prefix)) if evaluating else values

    def _result(
        self,
        phase: Phase,
        parcels: list[Parcel],
        tokens: float | None,
        change: WeightChange | None = None,
        trainer_log: Mapping[str, Any] | None = None,
    ) -> Result:
        values, step = self._values_of(phase.prefix, phase.table, phase.evaluating), self.trainer.state.global_step
        timings = {parcel.notes["report"].rank: parcel.notes["timing"] for parcel in parcels}
        finishing.add_time(values.logs, timings, self.setup.diagnostics)
        if tokens is not None and self.check.counts_tokens() and (tokens or NEW_TOKENS in phase.table.reductions):
            values.logs.put("num_tokens", float(tokens), tokens)
        rows = self.examples.with_ids(samples.final(phase.rows, self.settings.max_samples), self.attempts.current)
        table = self.check.trusted(phase.table)
        alerts = self._monitor.check(self.trainer, values, table, rows, weights=change, trainer_log=trainer_log)
        if (weights := self.setup.reward_weights) is not None and self.attempts.current is not None:
            plain = {name: float(weight) for name, weight in weights.items()}
            self.attempts.record.note_config(correct=self._monitor.rule_for_right(weights), reward_weights=plain)
            self.facts.note_reward_weights(plain)
        rows = self._renderer.finished(rows) if self.attempts.is_main else []
        return Result(values, step, phase.evaluation, audit=audited(phase.table), rows=rows, alerts=alerts)
