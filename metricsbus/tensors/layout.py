"""Where the sequences of a padded or packed batch start and end."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

IGNORED_LABEL = -100
BOUNDARY_FIELDS = ("cu_seq_lens_q", "seq_idx", "position_ids")
_TOKEN_FIELDS = ("input_ids", "labels", "attention_mask", "completion_mask", "seq_idx", "position_ids")


class SequenceLayout:
    """The sequences of one batch, in reading order. Build it with :meth:`from_batch`.

    Position ids ``[[0, 1, 2, 0]]`` give ``lengths`` ``[3, 1]``, and ``unpack([[5, 6, 7, 8]])`` gives
    ``[[5, 6, 7], [8, 0, 0]]``. Per-token tensors are ``[rows, time, ...]``. One that is a column short, as
    next-token log-probs often are, is taken to describe every token but the first of its row.
    """

    def __init__(self, mask: Tensor, size: int, index: Tensor | None = None) -> None:
        #: ``[rows, time]``, true on tokens and false on padding.
        self.mask = mask
        #: Whether a row can hold several sequences. If not, sequence ``i`` is row ``i``, even when it is empty.
        self.packed = index is not None
        self._size = size
        if index is not None:
            self._index = index

    @classmethod
    def from_batch(cls, batch: Mapping[str, Any], pad_token_id: int | None = None) -> "SequenceLayout":
        """Read the boundaries. ``pad_token_id`` tells padding at the end of a pack from short sequences."""
        fields = _token_fields(batch)
        first = next(iter(fields.values()))
        rows, device = len(first), first.device
        attention = fields.get("attention_mask")
        mask = torch.ones_like(first, dtype=torch.bool) if attention is None else attention != 0
        if not first.numel() or all(batch.get(name) is None for name in BOUNDARY_FIELDS):
            return cls(mask, mask.shape[0])

        sequence_ids, positions = fields.get("seq_idx"), fields.get("position_ids")
        if sequence_ids is not None:
            mask = mask & (sequence_ids >= 0)
        listed = None
        if batch.get("cu_seq_lens_q") is not None:
            listed, mask = _listed(torch.as_tensor(batch["cu_seq_lens_q"], device=device).long(), mask)
        before = _previous_token(mask)
        starts = _starts(sequence_ids if listed is None else listed, positions, mask, before)
        if pad_token_id is not None and "input_ids" in fields and attention is None:
            mask = mask & ~_end_padding(fields, pad_token_id, starts, mask)
            starts = starts & mask
        if sequence_ids is not None and (listed is not None or positions is not None):
            other, name = (listed, "cu_seq_lens_q") if listed is not None else (None, "position_ids")
            differ = _starts(sequence_ids, None, mask, before) != _starts(other, positions, mask, before)
            if differ.any():
                row, column = differ.nonzero()[0].tolist()
                raise ValueError(f"seq_idx and {name} disagree on whether a sequence starts at [{row}, {column}].")

        per_row = starts.sum(1).tolist()  # the one read that every pack needs
        if attention is not None and max(per_row) <= 1:
            return cls(mask, mask.shape[0])
        index = starts.flatten().cumsum(0).view(rows, -1) - 1
        return cls(mask, sum(per_row), index.masked_fill(~mask, sum(per_row)))

    @cached_property
    def _index(self) -> Tensor:
        """Each token's sequence. Padding has one past the last, a bin that is thrown away."""
        return torch.where(self.mask, torch.arange(self._size, device=self.mask.device)[:, None], self._size)

    @cached_property
    def _offsets(self) -> Tensor:
        """Cuts the flattened batch into a stretch for each sequence, which takes in the padding beside it."""
        tokens_so_far = self.mask.flatten().cumsum(0)
        ends = torch.searchsorted(tokens_so_far, self.lengths.cumsum(0), right=True)
        return torch.nn.functional.pad(ends, (1, 0))

    def __len__(self) -> int:
        return self._size

    @cached_property
    def lengths(self) -> Tensor:
        """``[sequences]``: the tokens in each."""
        return self.sum(self.mask)

    @cached_property
    def positions(self) -> Tensor:
        """``[rows, time]``: each token's place in its own sequence, and 0 on padding."""
        seen = self.mask.flatten().cumsum(0).view_as(self.mask) - 1
        return (seen - self.spread(self.lengths.cumsum(0) - self.lengths)).masked_fill(~self.mask, 0)

    def unpack(self, tensor: Tensor, fill: float = 0) -> Tensor:
        """``[rows, time, ...]`` as ``[sequences, longest, ...]``, each sequence starting at column 0."""
        tensor = self._aligned(tensor, fill)
        longest = int(self.lengths.max()) if self._size else 0
        out = tensor.new_full((self._size + 1, max(longest, 1), *tensor.shape[2:]), fill)
        where = (self._index.to(tensor.device), self.positions.to(tensor.device))
        return out.index_put(where, tensor)[:-1, :longest]

    def spread(self, values: Tensor, fill: float = 0) -> Tensor:
        """``[sequences, ...]`` as ``[rows, time, ...]``: each token gets its sequence's value."""
        if values.shape[:1] != (self._size,):
            raise ValueError(f"expected a value for each of {self._size} sequences, got shape {list(values.shape)}.")
        if values.ndim == 1 and not self.packed and values.device == self.mask.device:
            return values[:, None].masked_fill(~self.mask, fill)
        return torch.cat([values, values.new_full((1, *values.shape[1:]), fill)])[self._index.to(values.device)]

    def sum(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """``[sequences, ...]``: the sum over each one's tokens. Masked values are not looked at."""
        values = self._aligned(values, 0)
        keep = self._kept(mask).to(values.device)
        values = values.to(
            torch.promote_types(values.dtype, torch.float32) if values.is_floating_point() else torch.long
        )
        values = values.masked_fill(~keep.view(*keep.shape, *[1] * (values.ndim - 2)), 0)
        if not self.packed:
            return values.sum(1)
        values = values.flatten(0, 1)
        if values.is_floating_point() and values.device.type in ("cpu", "cuda") and self._size:
            # On CUDA, index_add adds floats in no fixed order, so its sums differ from run to run.
            return torch.segment_reduce(values, "sum", offsets=self._offsets.to(values.device), unsafe=True)
        totals = values.new_zeros(self._size + 1, *values.shape[1:])
        return totals.index_add(0, self._index.flatten().to(values.device), values)[:-1]

    def mean(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """``[sequences, ...]``: the mean over each one's tokens, and 0 where it has none."""
        described = self._kept(mask)
        if values.ndim > 1 and values.shape[1] == self.mask.shape[1] - 1:
            described = described[:, 1:]
        totals = self.sum(values, mask)
        return totals / self.sum(described).clamp(min=1).view(-1, *[1] * (totals.ndim - 1)).to(totals.device)

    def _kept(self, mask: Tensor | None) -> Tensor:
        return self.mask if mask is None else self.mask & (self._aligned(mask, 0).to(self.mask.device) != 0)

    def _aligned(self, tensor: Tensor, fill: float) -> Tensor:
        tensor = torch.as_tensor(tensor)
        rows, time = self.mask.shape
        if tensor.shape[:2] == (rows, time):
            return tensor
        if tensor.shape[:2] == (rows, time - 1):
            return torch.cat([tensor.new_full((rows, 1, *tensor.shape[2:]), fill), tensor], 1)
        if tensor.shape[:1] == (rows * time,):
            return tensor.unflatten(0, (rows, time))
        if tensor.shape[:2] == (1, time):
            return tensor.expand(rows, *tensor.shape[1:])
        raise ValueError(f"expected a per-token tensor of shape [{rows}, {time}, ...], got {list(tensor.shape)}.")


def _token_fields(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    """The batch's ``[rows, time]`` fields, on one device."""
    fields: dict[str, Tensor] = {}
    for name in _TOKEN_FIELDS:
        if batch.get(name) is None:
            continue
        try:
            value = torch.as_tensor(batch[name])
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is not a rectangular array of numbers: {error}") from None
        if name == "position_ids" and value.ndim == 3:
            value = value[0]  # multimodal rotary positions; the first plane follows the text
        if name == "attention_mask" and value.ndim > 2:
            continue  # a token-to-token mask does not mark padding
        lead, shaped = next(iter(fields.items()), (name, torch.atleast_2d(value)))
        if name == "labels" and value.shape != shaped.shape and value.numel() != shaped.numel():
            continue  # class labels, or a decoder's
        value = torch.atleast_2d(value)
        if name == "position_ids" and value.shape == (1, shaped.shape[1]):
            value = value.expand_as(shaped)
        if value.ndim != 2 or value.shape != shaped.shape:
            raise ValueError(
                f"{name} has shape {list(value.shape)} and {lead} has {list(shaped.shape)}: both must be [rows, time]."
            )
        fields[name] = value.to(shaped.device)
    if not fields and batch.get("cu_seq_lens_q") is not None:
        offsets = torch.as_tensor(batch["cu_seq_lens_q"])
        fields["labels"] = offsets.new_zeros(1, int(offsets.max()))
    if not fields:
        raise ValueError(f"a batch needs one of {', '.join(_TOKEN_FIELDS)}; this one has {list(batch)}.")
    return fields


def _listed(offsets: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's entry in ``cu_seq_lens_q``, and the mask without the tokens past its end."""
    offsets = offsets.flatten()
    bounds, time = offsets.tolist(), mask.shape[1]
    if not bounds or bounds[0] != 0 or bounds != sorted(bounds):
        raise ValueError(f"cu_seq_lens_q must start at 0 and never fall, got {bounds}.")
    if bounds[-1] > mask.numel():
        raise ValueError(f"cu_seq_lens_q ends at {bounds[-1]}, but input_ids has only {mask.numel()} tokens.")
    place = torch.arange(mask.numel(), device=mask.device).view_as(mask)
    if bounds[-1] < mask.numel() and bounds[-1] == int(mask.sum()):
        # Flash attention counts the tokens that are left once the padding is taken out.
        place = mask.flatten().cumsum(0).view_as(mask) - 1
    elif not set(range(0, bounds[-1], time)) <= set(bounds):
        raise ValueError(f"cu_seq_lens_q {bounds} has a sequence that crosses a row of input_ids ({time} wide).")
    return torch.bucketize(place, offsets, right=True), mask & (place < bounds[-1])


def _previous_token(mask: Tensor) -> Tensor:
    """The column of the nearest token to the left, or -1."""
    columns = torch.where(mask, torch.arange(mask.shape[1], device=mask.device), -1)
    return torch.nn.functional.pad(columns.cummax(1).values[:, :-1], (1, 0), value=-1)


def _starts(sequence_ids: Tensor | None, positions: Tensor | None, mask: Tensor, before: Tensor) -> Tensor:
    previous = before.clamp(min=0)
    if sequence_ids is not None:
        changed = sequence_ids != sequence_ids.gather(1, previous)
    else:
        assert positions is not None
        step = positions - positions.gather(1, previous)
        # Positions may or may not count the masked tokens that lie between two real ones.
        changed = (step < 1) | (step > torch.arange(mask.shape[1], device=mask.device) - before)
    return mask & (changed | (before < 0))


def _end_padding(fields: dict[str, Tensor], pad_token_id: int, starts: Tensor, mask: Tensor) -> Tensor:
    """Unlabelled pad tokens that close a row, from where they pose as a new sequence."""
    idle = fields["input_ids"] == pad_token_id
    if "labels" in fields:
        idle = idle & (fields["labels"] == IGNORED_LABEL)
    elif "completion_mask" in fields:
        idle = idle & (fields["completion_mask"] == 0)
    closing = (mask & ~idle).flip(1).cumsum(1).flip(1) == 0
    if "position_ids" in fields:
        starts = starts | (fields["position_ids"] == 0)
    return (closing & starts).cumsum(1) > 0
