"""The only collectives: at most two plain gathers, after which each holds what all of them saw."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, compress, pairwise
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather

from metricsbus.recording import samples
from metricsbus.recording.samples import Row
from metricsbus.recording.statistics import State, Table

#: Up to this ``max_samples``, ranks agree on the rows in the first gather and send only those in the second.
MAX_AGREED_SAMPLES = 256

#: Enough of a parcel for about 50 keys, which so need one gather.
_FIRST_BYTES = 4096
_OFFER = np.dtype([*samples.CANDIDATE.descr, ("bytes", "i8")])


class Ranks:
    """This process among the others. Ranks that hold the same rows, as tensor-parallel peers do, are one shard."""

    def __init__(self, accelerator: Any = None, tensor_parallel_size: int = 1) -> None:
        """The Trainer knows of tensor parallelism that the accelerator does not, such as DeepSpeed's AutoTP."""
        started = bool(PartialState._shared_state)  # noqa: SLF001
        state = PartialState() if accelerator is None and started else accelerator
        self.count: int = getattr(state, "num_processes", 1)
        self.index: int = getattr(state, "process_index", 0)
        self.device = getattr(state, "device", None)
        mesh = getattr(accelerator, "torch_device_mesh", None) if self.count > 1 else None
        sizes = dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=False)) if mesh is not None else {}
        config = getattr(accelerator, "parallelism_config", None)
        tensor, context, sequence = (sizes.get(n) or getattr(config, f"{n}_size", 1) for n in ("tp", "cp", "sp"))
        tensor = max(tensor, min(tensor_parallel_size, self.count))
        #: Whether one sequence is cut over several ranks.
        self.cuts_sequences = context * sequence > 1
        peers = tensor * context * sequence
        self.shard, self.shards = self.index // peers, max(self.count // peers, 1)
        self.leads_its_shard = self.index % peers == 0
        #: Whether this rank's values count, or only repeat a peer's.
        self.counts = self.index % tensor == 0
        #: Its index among the ranks that count, and their number.
        self.replica, self.replicas = self.index // tensor, max(self.count // tensor, 1)


@dataclass
class Parcel:
    """What one rank brings to an exchange."""

    tables: Sequence[Table]
    rows: Sequence[Row] = ()
    notes: dict[str, Any] = field(default_factory=dict)


def exchange(parcel: Parcel, ranks: Ranks, max_samples: int) -> list[Parcel]:
    """The parcel of each rank that counts. Every rank must call this.

    The first gather has a fixed size: the start of each parcel, and an offer of each unit of sample rows. From the
    offers every rank works out which rows are wanted, and how long the second gather is, if one is needed at all.
    """
    if ranks.count == 1:
        return [parcel]
    body = pack(parcel) if ranks.counts else b""
    units: dict[int, list[Row]] = {}
    for row in parcel.rows if ranks.counts else ():
        units.setdefault(row.candidate.unit if max_samples <= MAX_AGREED_SAMPLES else 0, []).append(row)
    blobs = [pickle.dumps(rows) for rows in units.values()]
    offers = np.zeros(4 + 3 * min(max_samples, MAX_AGREED_SAMPLES), dtype=_OFFER)
    offers["bytes"][0] = len(body)
    offers[1 : 1 + len(blobs)] = [
        (*samples.joint_candidate(rows), len(blob)) for rows, blob in zip(units.values(), blobs, strict=True)
    ]

    first = _gather(body[:_FIRST_BYTES].ljust(_FIRST_BYTES, b"\0") + offers.tobytes(), ranks)
    offers = np.ascontiguousarray(first[:, _FIRST_BYTES:]).view(_OFFER)
    lengths, offers = offers["bytes"][:, 0], offers[:, 1:]
    wanted = offers["bytes"] > 0
    if max_samples <= MAX_AGREED_SAMPLES:
        wanted[wanted.copy()] = samples.choose(offers[wanted], max_samples, spare=True)
    rests = np.maximum(lengths - _FIRST_BYTES, 0)
    second = first[:, :0]
    if longest := int((rests + (offers["bytes"] * wanted).sum(1)).max()):
        sent = b"".join([body[_FIRST_BYTES:], *compress(blobs, wanted[ranks.index])])
        second = _gather(sent.ljust(longest, b"\0"), ranks)

    counting = np.flatnonzero(lengths).tolist()
    parcels = unpack(first[r, : lengths[r] - rests[r]].tobytes() + second[r, : rests[r]].tobytes() for r in counting)
    for rank, received in zip(counting, parcels, strict=True) if wanted.any() else ():
        ends = accumulate(offers["bytes"][rank, wanted[rank]], initial=rests[rank])
        received.rows = [row for start, end in pairwise(ends) for row in pickle.loads(second[rank, start:end].data)]
    return parcels


def pack(parcel: Parcel) -> bytes:
    """Names are pickled apart from numbers, so that a reader unpickles names once for all ranks that share them."""
    tables = [
        (
            pickle.dumps((t.reductions, t.names, sorted(t.reweighted), sorted(t.overflowed))),
            t.states.tobytes(),
            t.sketches,
        )
        for t in parcel.tables
    ]
    return pickle.dumps((tables, parcel.notes))


def unpack(bodies: Any) -> list[Parcel]:
    headings: dict[bytes, Any] = {}
    parcels = []
    for body in bodies:
        packed, notes = pickle.loads(body)
        tables = []
        for heading, numbers, sketches in packed:
            if heading not in headings:
                reductions, names, *marks = pickle.loads(heading)
                headings[heading] = (reductions, names, *map(frozenset, marks))
            reductions, names, reweighted, overflowed = headings[heading]
            states = np.frombuffer(bytearray(numbers)).reshape(-1, len(State._fields))
            tables.append(Table(reductions, names, states, sketches, reweighted, overflowed))
        parcels.append(Parcel(tables, notes=notes))
    return parcels


def _gather(data: bytes, ranks: Ranks) -> np.ndarray:
    """``[ranks, bytes]``. Never ``gather_for_metrics``: at a loader's end it would drop whole ranks."""
    local = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(ranks.device)
    return gather(local).cpu().numpy().reshape(ranks.count, -1)
