"""Splits a rank's time among named spans. On a GPU it uses device events, which are read later, so nothing waits."""

import threading
import time
from collections import defaultdict, deque
from typing import Any

import torch

from metricsbus.observations.timing import Timing

#: Marks that the device has passed are added up once this many are held.
_MAX_MARKS = 512


class _HostEvent:
    """The host's clock, with the methods of a device event."""

    def __init__(self) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_HostEvent") -> float:
        return (later.seconds - self.seconds) * 1e3


class Clock:
    def __init__(self, device: torch.device | None) -> None:
        """With no device, it does nothing."""
        self._is_on, self._thread = device is not None, threading.get_ident()
        # Looking the stream up, or making an event, costs more than recording one. So both are kept.
        self._backend: Any = torch.get_device_module(device) if device and device.type in ("cuda", "xpu") else None
        self._stream = self._backend and self._backend.current_stream(device)
        self._spare_events: list[Any] = []
        self._open: tuple[str, ...] = ()
        #: Each is an event, and the spans that were open from then on.
        self._marks: deque[tuple[Any, tuple[str, ...]]] = deque()
        self._seconds: defaultdict[tuple[str, ...], float] = defaultdict(float)
        self._beside: defaultdict[str, float] = defaultdict(float)
        self._mark()

    def start(self, span: str) -> None:
        if span not in self._open[-1:]:
            self._open += (span,)
            self._mark()

    def stop(self, span: str) -> None:
        if span in self._open[-1:]:
            self._open = self._open[:-1]
            self._mark()

    def span(self, name: str) -> "_Span":
        """For a ``with`` block."""
        return _Span(self, name)

    def begin(self, name: str) -> tuple[str, ...] | float:
        """Gives what ``end`` needs. Another thread's time, as an async reward's, is counted beside this thread's."""
        if threading.get_ident() != self._thread:
            return time.perf_counter()
        outer, self._open = self._open, (*self._open, name)
        self._mark()
        return outer

    def end(self, name: str, begun: tuple[str, ...] | float) -> None:
        if isinstance(begun, float):
            self._beside[name] += time.perf_counter() - begun
        else:
            self._open = begun
            self._mark()

    def read(self, steps: int, tokens: float) -> Timing:
        """The time since the last read. This waits for the device, so call it only at a log."""
        self._mark()
        if self._marks and not self._marks[-1][0].query():
            self._marks[-1][0].synchronize()
        self._add_up()
        timing = Timing(dict(self._seconds), dict(self._beside), steps, tokens)
        self._seconds.clear()
        self._beside.clear()
        return timing

    def _mark(self) -> None:
        if not self._is_on:
            return
        if self._backend is not None:
            event = self._spare_events.pop() if self._spare_events else self._backend.Event(enable_timing=True)
            event.record(self._stream)
        else:
            event = _HostEvent()
        self._marks.append((event, self._open))
        if len(self._marks) > _MAX_MARKS:
            self._add_up()

    def _add_up(self) -> None:
        while len(self._marks) > 1 and self._marks[1][0].query():
            event, spans = self._marks.popleft()
            self._seconds[spans] += event.elapsed_time(self._marks[0][0]) / 1e3
            if self._backend is not None:
                self._spare_events.append(event)


class _Span:
    """A class, since a generator's context manager costs several times as much, and a step has dozens of these."""

    def __init__(self, clock: Clock, name: str) -> None:
        self._clock, self._name = clock, name

    def __enter__(self) -> None:
        self._begun = self._clock.begin(self._name)

    def __exit__(self, *error: object) -> None:
        self._clock.end(self._name, self._begun)
