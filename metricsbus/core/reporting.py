"""How the core reports to whichever bus or recorder is listening. With none, all of this does nothing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from metricsbus.collecting.collector import Collector
from metricsbus.collecting.recorder import current_collector
from metricsbus.observations.base import Observation
from metricsbus.observations.batch import Batch
from metricsbus.recording.values import recomputing
from metricsbus.tensors.layout import SequenceLayout


def active_collector() -> Collector | None:
    """None if nothing listens, or if a checkpointed forward pass is being run again for its gradient."""
    return None if recomputing() else current_collector()


def report(make: Callable[[], Observation]) -> None:
    """The observation is made only if something listens, and copied, since the caller may change its tensors."""
    if (collector := active_collector()) is not None:
        collector.observe(make().copy())


def examples(size: int) -> Batch | None:
    """The batch in hand as ``size`` examples, such as its completions."""
    return None if (collector := active_collector()) is None else collector.examples(size)


def about(batch: Batch | None) -> AbstractContextManager[None]:
    """What is recorded meanwhile describes these examples."""
    return nullcontext() if (collector := active_collector()) is None or batch is None else collector.about(batch)


@contextmanager
def about_sequences(size: int, layout: SequenceLayout) -> Iterator[None]:
    """What is recorded meanwhile describes the batch in hand as ``size`` examples, in this layout."""
    batch = examples(size)
    with about(batch and batch.laid_out(layout)):
        yield


def without_rows() -> AbstractContextManager[None]:
    return nullcontext() if (collector := active_collector()) is None else collector.without_rows()


@contextmanager
def timed(span: str) -> Iterator[None]:
    with nullcontext() if (collector := active_collector()) is None else collector.clock.span(span):
        yield
