"""A batch's per-token tensors on the host, read by sequence."""

from functools import cached_property
from typing import Literal

import numpy as np
from torch import Tensor

from metricsbus.observations.tokens import Scored
from metricsbus.recording.cells import Indices
from metricsbus.tensors.devices import HostCopy
from metricsbus.tensors.layout import SequenceLayout

#: Which of a sequence's tokens are meant. The counted ones are those that carry loss.
Span = Literal["all", "counted", "uncounted"]


class HostTokens:
    def __init__(self, layout: SequenceLayout, ids: Tensor, counted: Tensor | None, **scores: Tensor | None) -> None:
        tensors = {"attended": layout.mask, "ids": ids, "counted": counted, **scores}
        self._copies = {name: HostCopy(tensor) for name, tensor in tensors.items() if tensor is not None}
        self._packed_lengths = HostCopy(layout.lengths) if layout.packed else None
        self.nbytes = sum([copy.nbytes for copy in self._copies.values()])

    @classmethod
    def of(cls, tokens: Scored, kl: Tensor | None = None) -> "HostTokens":
        logprobs = tokens.logprobs if tokens.logprobs.numel() else None
        scores = {"logprob": logprobs, "entropy": tokens.entropy, "reference": tokens.ref_logprobs, "kl": kl}
        return cls(tokens.layout, tokens.ids, tokens.mask, **scores)

    def has(self, name: str) -> bool:
        return name in self._copies

    def arrived(self) -> bool:
        return all(copy.arrived() for copy in self._copies.values())

    def lengths(self, span: Span) -> np.ndarray:
        """``[sequences]``."""
        return self._spans[span][1]

    def read(self, name: str, span: Span, sequences: Indices) -> list[np.ndarray]:
        """One tensor's values in each of these sequences. They are copies, which keep no batch alive."""
        (positions, _, bounds), values = self._spans[span], self._copies[name].read().ravel()
        return [values[positions[bounds[n] : bounds[n + 1]]] for n in sequences]

    def sums(self, name: str) -> np.ndarray | None:
        """``[sequences]``: the sum over each one's counted tokens, in float64."""
        if name not in self._copies:
            return None
        positions, lengths, _ = self._spans["counted"]
        owners = np.arange(len(lengths)).repeat(lengths)
        return np.bincount(owners, self._copies[name].read().take(positions), len(lengths))

    def scores(self, sequences: Indices) -> list[dict[str, np.ndarray]]:
        """What the token view shows of each sequence's counted tokens."""
        names = [name for name in ("logprob", "entropy", "reference") if name in self._copies]
        found: dict[str, list[np.ndarray]] = {name: self.read(name, "counted", sequences) for name in names}
        if "reference" in found:
            with np.errstate(invalid="ignore"):
                found["logratio"] = list(map(np.subtract, found["logprob"], found.pop("reference")))
        return [{name: found[name][n] for name in found} for n in range(len(sequences))]

    @cached_property
    def _spans(self) -> dict[Span, tuple[np.ndarray, np.ndarray, list[int]]]:
        """Where the tokens are in the flattened batch, how many each sequence has, and where its stretch starts."""
        attended = self._copies["attended"].read()
        positions = attended.ravel().nonzero()[0]
        lengths = (attended != 0).sum(1) if self._packed_lengths is None else self._packed_lengths.read()
        bounds = np.concatenate([[0], lengths.cumsum()])
        found: dict[Span, tuple[np.ndarray, np.ndarray]] = {"all": (positions, bounds)}
        if "counted" in self._copies:
            counted = self._copies["counted"].read().take(positions) != 0
            counted_bounds = counted.nonzero()[0].searchsorted(bounds)
            found["counted"] = positions[counted], counted_bounds
            found["uncounted"] = positions[~counted], bounds - counted_bounds
        return {span: (where, ends[1:] - ends[:-1], ends.tolist()) for span, (where, ends) in found.items()}


def token_means(sums: np.ndarray | None, counts: np.ndarray, indices: Indices) -> list[float | None]:
    """None where there are no values, or no tokens."""
    if sums is None:
        return [None] * len(indices)
    totals, sizes = sums.tolist(), counts.tolist()
    return [totals[index] / sizes[index] if sizes[index] else None for index in indices]
