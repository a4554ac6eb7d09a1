"""Steps that can fail on one rank while the others would go on to wait for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils import gather_object


def from_all(value: Any, accelerator: Any) -> list[Any]:
    """Each rank's ``value``, in rank order."""
    return [value] if accelerator is None or accelerator.num_processes == 1 else gather_object([value])


@contextmanager
def together(accelerator: Any, kind: type[Exception] = RuntimeError) -> Iterator[None]:
    """If the block raises on any rank, it raises on all: the error itself there, and a ``kind`` elsewhere."""
    try:
        yield
    except Exception as error:
        from_all(f"{type(error).__name__}: {error}", accelerator)
        raise
    for rank, failure in enumerate(from_all(None, accelerator)):
        if failure is not None:
            raise kind(f"rank {rank} failed with {failure}")
