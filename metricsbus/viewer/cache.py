"""Keeps what is slow to work out, for requests that arrive on several threads."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

Value = TypeVar("Value")


@dataclass
class _Cached:
    lock: threading.Lock = field(default_factory=threading.Lock)
    version: Hashable = None
    value: Any = None


class Cache:
    """Holds the ``size`` keys that were used last. Two requests for one key do the work once."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._slots: OrderedDict[Hashable, _Cached] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], Value], version: Hashable = None) -> Value:
        """The value is made again if ``version`` has changed."""
        with self._lock:
            slot = self._slots.setdefault(key, _Cached())
            self._slots.move_to_end(key)
            if len(self._slots) > self._size:
                self._slots.popitem(last=False)
        with slot.lock:
            if slot.value is None or slot.version != version:
                slot.value = None  # frees the old value first
                slot.value, slot.version = make(), version
            return slot.value
