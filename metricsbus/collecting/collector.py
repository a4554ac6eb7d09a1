"""Takes in what happens on one rank, in training or in one evaluation: observations, and the user's own values."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from metricsbus.collecting.fallbacks import Fallbacks
from metricsbus.common.notices import Notices
from metricsbus.measures.declared import DIAGNOSTICS, measure
from metricsbus.measures.health import EARLY_STEPS, early_stats
from metricsbus.measures.rollout_rows import GROUP, draws_by_prompt
from metricsbus.measures.rows import rows_of
from metricsbus.measures.work import LOSS, TOKEN_LOSS
from metricsbus.observations.base import Observation
from metricsbus.observations.batch import RANK_BIT, Batch
from metricsbus.observations.correct import Correct, CorrectError, cannot_judge
from metricsbus.observations.online import Completions, GroupRewards, HiddenUpdate, PolicyUpdate, QueuedRollouts
from metricsbus.recording.cells import Column, Listed, dataset_column
from metricsbus.recording.clock import Clock
from metricsbus.recording.exchange import Ranks
from metricsbus.recording.host_tokens import HostTokens
from metricsbus.recording.open_rows import OpenRows
from metricsbus.recording.rows import DATASET, DATASET_ROW, DRAW, REWARD_INPUT, STORED, ColumnKey, Rows
from metricsbus.recording.sample_buffer import SampleBuffer
from metricsbus.recording.window import Stat, Window
from metricsbus.text.labels import Labeler


@dataclass
class Setup:
    """What the collectors of one run share."""

    ranks: Ranks
    notices: Notices
    slice_by: str | None = None
    max_samples: int = 0
    #: Dataset columns that every row shows.
    columns: Sequence[str] = ()
    diagnostics: frozenset[str] = frozenset(DIAGNOSTICS)
    correct: Correct = None
    #: Whether every row is wanted, for the store.
    stores: bool = False
    #: Whether each batch goes through ``has_column`` before anything is sliced.
    checks_columns: bool = False
    #: The user's columns that some data has had. One that none has had is a mistake; after that it is only odd data.
    found_columns: set[str] = field(default_factory=set)
    #: The weight of each reward function, once a rollout has been judged.
    reward_weights: dict[str, Any] | None = None
    #: The names under which the reward functions ask for dataset columns.
    reward_columns: tuple[str, ...] = ()
    #: Added to the ids of training's groups, which keeps them apart from those before a resume.
    group_offset: int = 0
    label: Labeler = field(default_factory=Labeler)

    def add_reward_columns(self, names: Iterable[str]) -> None:
        self.reward_columns = tuple(dict.fromkeys([*self.reward_columns, *names]))

    def has_column(self, batch: Batch, name: str) -> bool:
        if batch.columns.has(name):
            self.found_columns.add(name)
            return True
        if name not in self.found_columns:
            raise batch.columns.unknown(name)
        self.say_column_is_missing(name, "some of the data")
        return False

    def say_column_is_missing(self, name: str, where: str) -> None:
        self.notices.warn(f"column/{name}", f"{where} has no column {name!r}, so it gets no slices or cells from it.")


class Collector:
    def __init__(self, setup: Setup, evaluating: bool = False, clock: Clock | None = None) -> None:
        self.setup, self.evaluating, self.clock = setup, evaluating, clock or Clock(None)
        self.window = self._new_window()
        #: The rows that may still get columns, and the finished ones that the next table is chosen from.
        self.rows, self.samples = OpenRows(), SampleBuffer(setup.max_samples, "tokens" in setup.diagnostics)
        #: The examples that the trainer is working on, and the step that they belong to.
        self.batch: Batch | None = None
        self.step = 0
        #: False between the trainer's microbatches, where a callback may run the trainer's methods for itself.
        self.in_microbatch = False
        #: While this is a list, each observation is added to it, for the self-check.
        self.observed: list[Observation] | None = None
        #: In an evaluation: the parts of the running microbatch's loss.
        self.losses: list[Stat] = []
        self.wants_rows = bool(setup.max_samples or setup.stores)
        self.fallbacks = Fallbacks()
        self._unbatched = 0

    def _new_window(self) -> Window:
        return Window(self.setup.slice_by, column_may_lack=self.setup.checks_columns, label=self.setup.label)

    def end_window(self) -> Window:
        window, self.window = self.window, self._new_window()
        return window

    @contextmanager
    def about(self, batch: Batch | None) -> Iterator[None]:
        """What is recorded meanwhile describes these examples."""
        outer, self.batch = self.batch, batch
        try:
            yield
        finally:
            self.batch = outer

    @contextmanager
    def without_rows(self) -> Iterator[None]:
        outer, self.wants_rows = self.wants_rows, False
        try:
            yield
        finally:
            self.wants_rows = outer

    def examples(self, size: int) -> Batch:
        """The batch in hand as ``size`` examples: itself, each example as a group, or else examples of their own."""
        batch = self.batch
        if batch is not None and batch.size and size % batch.size == 0:
            return batch.repeated(size // batch.size)
        if batch is not None and batch.real < batch.size:
            self.setup.notices.warn(
                "filler", f"cannot tell which of {size} values are filler in a batch of {batch.size}."
            )
        return self.unbatched(size)

    def unbatched(self, size: int) -> Batch:
        """Examples that no batch accounts for. They are numbered by rank."""
        self._unbatched += size
        return Batch.of(size, ((self.setup.ranks.index + 1) << RANK_BIT) + self._unbatched - size)

    @torch.inference_mode()
    def observe(self, seen: Observation) -> None:
        """Measure it, and keep its rows. Its tensors have no graph, and nobody changes them afterwards."""
        for earlier in self.fallbacks.before(seen):
            self.observe(earlier)
        seen = self._with_examples(seen)
        # All of it is worked out before any of it is kept, so that an error leaves nothing half done.
        stats = list(measure(seen, self.setup.diagnostics, self.evaluating))
        if not self.evaluating and 0 < self.step <= EARLY_STEPS:
            stats += early_stats(seen, stats, self.step)
        rows = self._rows_of(seen) if self.wants_rows else None
        for stat in stats:
            if stat.name not in self.window.user_keys:
                self.window.add(stat)
        if self.evaluating:
            self.losses += [stat for stat in stats if stat.name in (LOSS, TOKEN_LOSS)]
        if self.observed is not None:
            self.observed.append(seen)
        if rows is not None:
            self.add_rows(rows, seen.examples)
        elif self.wants_rows and isinstance(seen, PolicyUpdate | HiddenUpdate):
            tokens = HostTokens.of(seen.tokens, seen.kl) if isinstance(seen, PolicyUpdate) else None
            self.rows.add_loss(seen.examples.ids, tokens)

    def observe_fallbacks(self) -> None:
        """Call this at the end of a microbatch, before its rows are finished."""
        for seen in self.fallbacks.take_all():
            self.observe(seen)
        self.fallbacks.reset()

    def add_rows(self, rows: Rows, batch: Batch) -> None:
        if not batch.real:
            return
        setup, added = self.setup, dict[ColumnKey, Column]()
        for name in () if batch.columns.is_empty() else setup.columns:
            if setup.has_column(batch, name) and (column := dataset_column(batch, name)) is not None:
                added[DATASET, name] = column
        for name in setup.reward_columns if setup.stores and rows.has_built_in() else ():
            if (column := dataset_column(batch, name, as_given=True)) is not None:
                added[REWARD_INPUT, name] = column
        if setup.stores and (indices := batch.columns.indices) is not None:
            added[DATASET_ROW] = Listed([indices[row] for row in batch.rows])
        if setup.stores and setup.slice_by is not None and batch.columns.has(setup.slice_by):
            added[STORED, "slice"] = Listed(batch.labels(setup.slice_by, setup.label))
        self.rows.add(rows.with_columns(added), self.step)
        if not setup.stores:  # a loop that tracks no loader ends no microbatch, and its rows must not pile up
            self.samples.add(self.rows.take_finished())

    def _rows_of(self, seen: Observation) -> Rows | None:
        if (rows := rows_of(seen)) is None:
            return None
        if self.evaluating and isinstance(seen, Completions) and seen.prompt_ids is not None:
            return rows.with_columns({DRAW: draws_by_prompt(seen.prompt_ids)})
        if self.setup.group_offset and not self.evaluating and GROUP in rows.columns:
            groups = rows.columns[GROUP].take(range(len(rows.ids)))
            return rows.with_columns({GROUP: Listed([group + self.setup.group_offset for group in groups])})
        return rows

    def _with_examples(self, seen: Observation) -> Observation:
        batch = seen.batch or (self.unbatched if isinstance(seen, QueuedRollouts) else self.examples)(len(seen))
        if (tokens := getattr(seen, "tokens", None)) is not None:
            batch = batch.laid_out(tokens.layout)
        added: dict[str, Any] = {"batch": batch}
        if isinstance(seen, Completions):
            added["label"] = self.setup.label
        if not isinstance(seen, GroupRewards):
            return replace(seen, **added)
        judged = replace(seen, correct=self.setup.correct, **added)
        try:
            judged.verdicts  # noqa: B018  This runs the user's function.
        except CorrectError as error:
            if self.setup.reward_weights is None:
                raise
            self.setup.notices.warn("correct", f"{error}. Such completions count as neither right nor wrong.")
            return replace(judged, correct=cannot_judge)
        if self.setup.reward_weights is None:
            weights = [1.0] * len(seen.rewards) if seen.weights is None else seen.weights
            self.setup.reward_weights = dict(zip(seen.rewards, weights, strict=True))
        return judged
