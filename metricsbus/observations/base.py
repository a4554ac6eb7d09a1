"""What all observations have."""

from collections.abc import Sized
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

from torch import Tensor

from metricsbus.observations.batch import Batch
from metricsbus.observations.tokens import Scored


@dataclass(frozen=True, kw_only=True, eq=False)
class Observation:
    #: What it describes, as a warning names it.
    about: ClassVar[str] = "loss"
    #: Its examples. None stands for the batch that the trainer is working on.
    batch: Batch | None = None

    def __len__(self) -> int:
        """The number of examples."""
        raise NotImplementedError

    @property
    def examples(self) -> Batch:
        assert self.batch is not None, "an observation gets its batch before it is measured"
        return self.batch

    def copy(self) -> Self:
        """Without a graph, and safe from later changes to the tensors that it was made of."""
        return replace(self, **{field.name: _copy(getattr(self, field.name)) for field in fields(self)})

    def as_the_trainer_has_it(self) -> "Observation":
        """What the self-check measures. It differs where the trainer's own numbers have a known flaw."""
        return self

    def _check_lengths(self, expected: int, **given: Sized | None) -> None:
        for name, values in given.items():
            if values is not None and len(values) != expected:
                raise ValueError(f"{type(self).__name__}: {name} has {len(values)} values, and needs {expected}.")


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {name: _copy(item) for name, item in value.items()}
    return value.copy() if isinstance(value, Scored) else value
