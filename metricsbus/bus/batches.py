"""Follows each batch from the loader through its microbatch."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from metricsbus.adapters.generic import Generic, inputs_of
from metricsbus.bus.session import Session
from metricsbus.bus.trainer_values import TrainerValues
from metricsbus.collecting.collector import Setup
from metricsbus.core import parts
from metricsbus.observations.batch import Batch
from metricsbus.observations.timing import MICROBATCH
from metricsbus.recording.loader import Follower

Method = Callable[..., Any]


def check_columns(trainer: Any, setup: Setup) -> None:
    """Say now, not at the first evaluation, if a column that the user named is in some datasets only."""
    evals = trainer.eval_dataset
    sets = (
        {f"the eval set {name!r}": x for name, x in evals.items()}
        if isinstance(evals, Mapping)
        else {"the eval set": evals}
    )
    named = {
        where: getattr(x, "column_names", None)
        for where, x in {"the training set": trainer.train_dataset, **sets}.items()
    }
    known = {where: names for where, names in named.items() if isinstance(names, list)}
    for column in _users_columns(setup):
        lacking = [where for where, names in known.items() if column not in names]
        if len(lacking) < len(known):
            setup.found_columns.add(column)
            if lacking:
                setup.say_column_is_missing(column, lacking[0])


def _users_columns(setup: Setup) -> list[str]:
    return [*filter(None, [setup.slice_by]), *setup.columns]


class Batches:
    def __init__(self, trainer: Any, session: Session, adapter: Generic, values: TrainerValues) -> None:
        self._trainer, self._session, self._adapter, self._values = trainer, session, adapter, values
        #: The Trainer fetches a whole step ahead, so each batch's description waits here for its turn.
        self._fetched: deque[tuple[Any, Batch | None]] = deque()
        #: The Trainer's iterator over this epoch, and ours over that.
        self._epoch: tuple[Any, Iterator[Any]] | None = None

    def remove_unused_columns(self, remove: Method, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        reduced = remove(dataset, *args, **kwargs)
        if reduced is not dataset:
            self._session.traits.full_datasets[reduced] = dataset
        return reduced

    def get_batch_samples(self, fetch: Method, iterator: Any, *args: Any, **kwargs: Any) -> Any:
        if self._epoch is None or self._epoch[0] is not iterator:
            # A resumed epoch runs on a loader that the Trainer keeps to itself; its iterator knows which.
            known = inspect.getgeneratorlocals(iterator) if inspect.isgenerator(iterator) else {}
            loader = known.get("self", self._trainer.callback_handler.train_dataloader)
            self._epoch = (iterator, self._training_pass(loader, iterator))
        return fetch(self._epoch[1], *args, **kwargs)

    def evaluation_pass(self, loader: Any) -> Iterator[Any]:
        self._trainer.callback_handler.eval_dataloader = loader  # other callbacks get the real one
        collector = self._session.collectors[-1]
        for number, (data, collector.batch) in enumerate(self._follower(loader)()):
            if number:  # the ranks have just gathered their losses
                self._session.attempts.check_ranks()
            yield data
        collector.batch = None

    def training_step(self, step: Method, *args: Any, **kwargs: Any) -> Any:
        fetched, inputs = self._fetched, inputs_of(args, kwargs)
        if fetched and fetched[0][0] is not inputs:
            for _ in range(next((n for n, (data, _) in enumerate(fetched) if data is inputs), 0)):
                fetched.popleft()  # passed over by the trainer
        with self._session.collectors[-1].about(fetched.popleft()[1] if fetched else None):
            return self._microbatch(step, args, kwargs)

    def prediction_step(self, step: Method, *args: Any, **kwargs: Any) -> Any:
        return self._microbatch(step, args, kwargs) if self._session.phase.evaluating else step(*args, **kwargs)

    def dataset_of(self, loader: Any) -> Any:
        """With the columns that the trainer has dropped."""
        dataset = getattr(getattr(loader, "base_dataloader", loader), "dataset", None)
        pairs = self._session.traits.full_datasets.items()
        return next((full for reduced, full in pairs if reduced is dataset), dataset)

    def _follower(self, loader: Any) -> Follower:
        session, full = self._session, self.dataset_of(loader)
        pad_token_id, setup = getattr(self._adapter.tokenizer, "pad_token_id", None), session.setup
        return Follower(loader, setup.ranks, setup.notices, pad_token_id, full, _users_columns(setup))

    def _training_pass(self, loader: Any, iterator: Iterator[Any]) -> Iterator[Any]:
        self._fetched.clear()
        follower, totals = self._follower(loader), self._session.totals
        follower.position = totals.position
        for data, batch in follower(iterator):
            totals.position = follower.position
            self._fetched.append((data, batch))
            yield data

    def _microbatch(self, step: Method, args: Any, kwargs: Any) -> Any:
        session, adapter = self._session, self._adapter
        phase, collector = session.phase, session.phase.collector
        batch, slice_by = collector.batch, session.setup.slice_by
        if batch is not None and slice_by is not None:
            session.setup.has_column(batch, slice_by)  # an unknown column is an error even if nothing is sliced
        session.outputs.write_unlogged()
        is_checked, phase.check_next = phase.check_next, False
        # This must match on all ranks, or the gathers deadlock.
        adapter.may_stay_local = session.check.has_passed and not (is_checked or session.settings.audit)
        collector.step = self._trainer.state.global_step + (not phase.evaluating)
        collector.observed, collector.losses, collector.in_microbatch = [] if is_checked else None, [], True
        weight = 1 if batch is None else batch.real
        try:
            with self._values.microbatch(phase.tally, weight) as stock, collector.clock.span(MICROBATCH):
                parts.offer_inputs(self._trainer, inputs_of(args, kwargs))
                result = step(*args, **kwargs)
                collector.observe_fallbacks()
        finally:
            observations, collector.observed = collector.observed, None
            adapter.may_stay_local = collector.in_microbatch = False
        loss = result[0] if phase.evaluating and isinstance(result, tuple | list) else result
        if isinstance(loss, Tensor):
            phase.note_loss(loss)
        if observations:
            session.facts.note_observations(observations)
            phase.probe = session.check.probe(observations, stock, adapter)
        session.store_rows(collector.rows.end_microbatch(collector.step))
        return result
