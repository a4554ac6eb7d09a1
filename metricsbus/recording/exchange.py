"""The one place where ranks meet: two plain gathers, after which each holds what all of them saw."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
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

_OFFER = np.dtype([*samples.CANDIDATE.descr, ("bytes", "i8")])


class Ranks:
    """This process among the others. Ranks that hold the same rows, as tensor-parallel peers do, are one shard."""

    def __init__(self, accelerator: Any = None) -> None:
        self.accelerator = accelerator
        state = PartialState() if accelerator is None and PartialState._shared_state else accelerator
        self.count: int = getattr(state, "num_processes", 1)
        self.index: int = getattr(state, "process_index", 0)
        self.device = getattr(state, "device", None)
        mesh = getattr(accelerator, "torch_device_mesh", None) if self.count > 1 else None
        sizes = dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=False)) if mesh is not None else {}
        config = getattr(accelerator, "parallelism_config", None)
        tensor, context, sequence = (sizes.get(n) or getattr(config, f"{n}_size", 1) for n in ("tp", "cp", "sp"))
        #: Whether one sequence is cut over several ranks.
        self.cuts_sequences = context * sequence > 1
        peers = tensor * context * sequence
        self.shard, self.shards = self.index // peers, self.count // peers
        #: Whether this rank's values count, or only repeat a peer's.
        self.counts = self.index % tensor == 0


@dataclass
class Parcel:
    """What one rank brings to an exchange."""

    tables: Sequence[Table]
    rows: Sequence[Row] = ()
    notes: dict[str, Any] = field(default_factory=dict)


def exchange(parcel: Parcel, ranks: Ranks, max_samples: int) -> list[Parcel]:
    """The parcel of each rank that counts. Every rank must call this."""
    if ranks.count == 1:
        return [parcel]
    body = pack(parcel) if ranks.counts else b""
    units: dict[int, list[Row]] = {}
    for row in parcel.rows if ranks.counts else ():
        units.setdefault(row[0][0], []).append(row)
    blobs = [pickle.dumps(rows) for rows in units.values()]
    agreed = 0 < max_samples <= MAX_AGREED_SAMPLES

    # The first offer carries the size of all that is sent whatever the choice.
    offers = np.zeros(1 + (2 * max_samples + 2) * agreed, dtype=_OFFER)
    if agreed:
        offers[1 : 1 + len(blobs)] = [(*rows[0][0], len(b)) for rows, b in zip(units.values(), blobs, strict=True)]
    else:
        blobs = [pickle.dumps([row for rows in units.values() for row in rows])] if units else []
    offers["size"][0], offers["bytes"][0] = len(body), len(body) + (0 if agreed else sum(map(len, blobs)))
    offers = _gather(offers.tobytes(), ranks).view(_OFFER)
    offered = offers["bytes"] > 0
    offered[:, 0] = False
    wanted = np.zeros_like(offered)
    wanted[offered] = samples.choose(offers[offered], max_samples, spare=True)
    if agreed:
        blobs = [blob for blob, keep in zip(blobs, wanted[ranks.index, 1:], strict=False) if keep]
    wanted[:, 0] = True

    longest = int((offers["bytes"] * wanted).sum(1).max())
    received = _gather(b"".join([body, *blobs]).ljust(longest, b"\0"), ranks)
    bodies = [data[:size].tobytes() for data, size in zip(received, offers["size"][:, 0], strict=True)]
    parcels = unpack(filter(None, bodies))
    for sent, data, offer, keep in zip(
        parcels, *(x[offers["size"][:, 0] > 0] for x in (received, offers, wanted)), strict=True
    ):
        ends = [offer["size"][0], *np.cumsum(offer["bytes"][keep])]
        sent.rows = [row for a, b in pairwise(ends) if b > a for row in pickle.loads(data[a:b].data)]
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
    mine = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(ranks.device)
    return gather(mine).cpu().numpy().reshape(ranks.count, -1)
