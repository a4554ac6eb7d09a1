"""Makes sure that every rank has a bus, and tells them all which attempt they are part of.

It goes through the process group's key-value store, not a collective: a collective that one rank enters alone hangs, or
is matched with one of the trainer's.
"""

import itertools
import os
import pickle
import time

from torch import distributed

from metricsbus.recording.exchange import Ranks
from metricsbus.store.attempt import Attempt

#: Seconds to wait for the other ranks' buses, from a point that all ranks have just passed.
PATIENCE = 45.0
#: The same, once they have been met before.
_LONG_PATIENCE = 1800.0

_numbers = itertools.count()


class Rendezvous:
    def __init__(self, ranks: Ranks, attempt: Attempt | None) -> None:
        """Every rank makes one at the start of a call, without waiting. Only the main process has the ``attempt``."""
        self._ranks, self._attempt, self._store = ranks, attempt, None
        if ranks.count > 1 and distributed.is_initialized():
            # After an elastic restart, the store may still hold the keys of the earlier processes.
            prefix = f"metricsbus/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_numbers)}"
            self._store = distributed.PrefixStore(prefix, distributed.distributed_c10d._get_default_store())  # noqa: SLF001
            if attempt is not None:
                self._store.set("attempt", pickle.dumps(attempt))  # type: ignore[arg-type]
            self._store.add("present", 1)

    def wait(self, have_met: bool) -> Attempt | None:
        """The main process's attempt. None on another rank if there is no way to share it."""
        if self._store is None:
            return self._attempt
        deadline = time.monotonic() + (_LONG_PATIENCE if have_met else PATIENCE)
        while (present := self._store.add("present", 0)) < self._ranks.count:
            if time.monotonic() > deadline:
                raise RuntimeError(
                    f"metricsbus: only {present} of {self._ranks.count} ranks have a MetricsBus in this call. "
                    "Add it on every rank, not only on the main process: they exchange their values, and one writes."
                )
            time.sleep(0.02)
        return self._attempt or pickle.loads(self._store.get("attempt"))
