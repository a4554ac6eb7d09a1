"""Makes sure that every rank has a bus, and tells them early which attempt they are part of.

It goes through the process group's key-value store, not a collective: a collective that one rank enters alone hangs, or
is matched with one of the trainer's.

After an elastic restart the store may hold the keys of dead processes, and no node knows how often the others have
restarted. So each rank posts a random nonce for each call, and accepts only a reply that quotes it. A rank that gets no
reply learns its attempt at the first exchange.
"""

import pickle
import secrets
import time
from contextlib import suppress
from typing import Any

from torch import distributed

from metricsbus.recording.exchange import Ranks
from metricsbus.store.attempt import Attempt

#: Seconds to wait for a rank's bus, from a point that all ranks have just passed.
TIMEOUT = 45.0
#: The same, for a rank that had a bus in an earlier call.
_LONG_TIMEOUT = 1800.0
_REPLY = "reply"

#: Each rank's nonce in the last call.
_earlier_nonces: dict[str, bytes] = {}


class Rendezvous:
    """A store that is missing or broken raises nothing here."""

    def __init__(self, ranks: Ranks) -> None:
        """Every rank makes one at the start of a call, without waiting."""
        self._ranks, self._nonce = ranks, secrets.token_bytes(8)
        self._store: Any = None
        if ranks.count > 1 and distributed.is_initialized():
            with suppress(RuntimeError, TypeError):
                store = distributed.PrefixStore("metricsbus", distributed.distributed_c10d._get_default_store())  # noqa: SLF001
                store.set(str(ranks.index), self._nonce)  # type: ignore[arg-type]
                self._store = store

    def announce(self, attempt: Attempt) -> None:
        """On the main process: reply to the ranks, if they have all posted. It does not wait."""
        with suppress(RuntimeError):
            if self._store is not None and (nonces := self._nonces(self._all_ranks())):
                self._store.set(_REPLY, pickle.dumps((list(nonces.values()), attempt)))

    def announced(self) -> Attempt | None:
        """On another rank: the main process's attempt, if it has replied by now."""
        with suppress(RuntimeError):
            if self._store is not None and self._store.check([_REPLY]):
                nonces, attempt = pickle.loads(self._store.get(_REPLY))
                return attempt if self._nonce in nonces else None
        return None

    def require_every_rank(self) -> None:
        """The main process checks all the others, and they check it."""
        if self._store is None:
            return
        try:
            missing = self._wait_for(self._all_ranks() if self._ranks.index == 0 else ["0"])
        except RuntimeError:
            return
        if missing:
            raise RuntimeError(
                f"metricsbus: only {self._ranks.count - missing} of {self._ranks.count} ranks have a MetricsBus in "
                "this call. Add it on every rank, not only on the main process: they exchange their values, and one "
                "writes. With `metricsbus run`, put that in the command that the launcher starts on each node."
            )

    def _wait_for(self, ranks: list[str]) -> int:
        """Gives 0 once they have all posted, or else the number of ranks that have not."""
        start = time.monotonic()
        while not (nonces := self._nonces(ranks)) or nonces.items() & _earlier_nonces.items():
            if time.monotonic() - start > (_LONG_TIMEOUT if nonces else TIMEOUT):
                posted = (self._nonces([rank]) for rank in self._all_ranks())
                return sum(one.items() <= _earlier_nonces.items() for one in posted)
            time.sleep(0.02)
        _earlier_nonces.update(nonces)
        return 0

    def _all_ranks(self) -> list[str]:
        return [str(rank) for rank in range(self._ranks.count)]

    def _nonces(self, ranks: list[str]) -> dict[str, bytes]:
        """Empty unless all of these ranks have posted."""
        return dict(zip(ranks, self._store.multi_get(ranks), strict=True)) if self._store.check(ranks) else {}
