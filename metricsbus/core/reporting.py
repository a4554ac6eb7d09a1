"""How the core finds the recorder, and hands it tensors that are safe to keep."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from metricsbus.measures.tokens import Scored
from metricsbus.recording.batch import Batch
from metricsbus.recording.recorder import Recorder, listening
from metricsbus.recording.values import recomputing


def reporter() -> Recorder | None:
    """None if nothing listens, or if a checkpointed forward pass is being run again for its gradient."""
    return None if recomputing() else listening()


def kept(scored: Scored) -> Scored:
    """A copy without a graph, since the caller may change its tensors before they are read."""
    copies: dict[str, Any] = {k: v.detach().clone() for k, v in vars(scored).items() if isinstance(v, Tensor)}
    return Scored(scored.layout, **copies)


def examples(size: int) -> Batch | None:
    """The batch in hand as ``size`` examples, such as its completions."""
    recorder = reporter()
    return None if recorder is None else recorder._fitted(size)


@contextmanager
def about(batch: Batch | None) -> Iterator[None]:
    """What is recorded meanwhile describes these examples."""
    recorder = reporter()
    if recorder is None or batch is None:
        yield
    else:
        with recorder._in(batch):
            yield
