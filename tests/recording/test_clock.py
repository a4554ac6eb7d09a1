"""The clock on a pretend GPU, whose events happen when the test lets the device catch up."""

from types import SimpleNamespace

import pytest
import torch

from metricsbus.recording.clock import Clock


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimpleNamespace(queued_until=0.0, done_until=0.0, events=0, waits=0)

    class Event:
        def __init__(self, enable_timing):
            gpu.events += 1

        def record(self, stream):
            assert stream == "stream"
            self.at = gpu.queued_until

        def query(self):
            return self.at <= gpu.done_until

        def synchronize(self):
            gpu.waits, gpu.done_until = gpu.waits + 1, self.at

        def elapsed_time(self, later):
            assert self.query() and later.query()
            return 1e3 * (later.at - self.at)

    backend = SimpleNamespace(Event=Event, current_stream=lambda device: "stream")
    monkeypatch.setattr(torch, "get_device_module", lambda device: backend)
    return gpu


def test_device_time_is_read_only_at_the_log_and_events_are_used_again(gpu):
    clock = Clock(torch.device("cuda"))
    for window in range(3):
        for _ in range(1000):
            gpu.done_until = gpu.queued_until  # the device stays one step behind the host
            for span, seconds in (("forward", 1), ("backward", 2)):
                with clock.span(span):
                    gpu.queued_until += seconds
        assert gpu.waits == window
        timing = clock.read(1000, 0)
        assert (timing.within("forward"), timing.within("backward")) == (1000, 2000)
    assert gpu.events < 600
