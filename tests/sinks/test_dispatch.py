import gc
import sys
import threading
import time
import weakref

import pytest

from metricsbus.common.entry import Entry
from metricsbus.common.notices import Notices
from metricsbus.sinks import dispatch
from metricsbus.sinks.base import BesideReporter
from metricsbus.sinks.dispatch import Dispatcher
from tests.support.runs import no_notices, notices


class Collecting:
    def __init__(self, before=lambda: None):
        self.calls, self.before = [], before

    def write(self, entry):
        self.before()
        self.calls.append(entry.step)

    def close(self):
        self.calls.append("close")


class Beside(Collecting, BesideReporter):
    pass


def log(step, **fields):
    return Entry(step=step, split="train", time=0, **fields)


@pytest.fixture
def gate():
    yield (gate := threading.Event())
    gate.set()


def test_neither_send_nor_settle_waits_for_a_users_sink_and_close_loses_nothing(gate):
    held = Collecting(gate.wait)
    dispatcher = Dispatcher([held], Notices())
    with no_notices():
        for step in range(50):
            dispatcher.send(log(step))
            dispatcher.wait_for_shared_writers()
        assert held.calls == []
        gate.set()
        dispatcher.close()
        dispatcher.send(log(50))
        dispatcher.close()
    assert held.calls == [*range(50), "close", 50, "close"]


def test_a_sink_beside_a_reporter_takes_turns_with_it_while_another_sink_is_stuck(gate):
    beside = Beside(lambda: time.sleep(0.002))
    dispatcher = Dispatcher([Collecting(gate.wait), beside], Notices())
    for step in range(20):
        dispatcher.wait_for_shared_writers()
        beside.calls.append(f"scalars {step}")
        dispatcher.send(log(step))
    dispatcher.wait_for_shared_writers()
    assert beside.calls == [call for step in range(20) for call in (f"scalars {step}", step)]


@pytest.mark.parametrize(("fault", "named"), [(lambda: 1 / 0, "ZeroDivisionError"), (sys.exit, "SystemExit")])
@pytest.mark.parametrize("where", ["write", "bind", "close"])
def test_a_fault_warns_once_and_spares_the_other_calls_and_sinks(fault, named, where):
    broken, sound = Collecting(), Collecting()
    setattr(broken, where, lambda *_: fault())
    dispatcher = Dispatcher([broken, sound], Notices())
    with notices() as heard:
        for step in range(3):
            dispatcher.send(log(step))
            dispatcher.close()
    assert len(heard) == 1 and f"Collecting raised {named}" in heard[0]
    assert sound.calls == [0, "close", 1, "close", 2, "close"]
    assert broken.calls == ([0, 1, 2] if where == "close" else ["close"] * 3)


def test_a_stalled_sink_is_given_up_on_until_it_has_caught_up(gate, monkeypatch):
    stalled = Beside(gate.wait)
    dispatcher = Dispatcher([stalled], Notices())
    with notices() as heard:
        monkeypatch.setattr(dispatch, "PATIENCE", 0.02)
        dispatcher.send(log(0))
        dispatcher.wait_for_shared_writers()
        dispatcher.close()
        monkeypatch.setattr(dispatch, "PATIENCE", 3600.0)  # a second wait would now hang the test
        dispatcher.send(log(1))
        dispatcher.wait_for_shared_writers()
        assert stalled.calls == []
        gate.set()
        dispatcher.close()
        stalled.before = lambda: time.sleep(0.02)
        dispatcher.send(log(2))
        dispatcher.wait_for_shared_writers()
    assert stalled.calls == [0, "close", 1, "close", 2]
    assert len(heard) == 1 and "Beside took more than" in heard[0]


def test_close_waits_past_its_patience_for_a_sink_that_makes_progress(monkeypatch):
    now = [0.0]

    def work():
        time.sleep(0.002)
        now[0] += dispatch.PATIENCE * 0.9

    monkeypatch.setattr(dispatch, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    slow = Collecting(work)
    dispatcher = Dispatcher([slow], Notices())
    with no_notices():
        for step in range(20):
            dispatcher.send(log(step))
        dispatcher.close()
    assert slow.calls == [*range(20), "close"]


@pytest.mark.parametrize(("limit", "value"), [("MAX_QUEUED", 3), ("MAX_QUEUED_BYTES", 2_500_000)])
def test_the_queue_is_bounded_in_logs_and_in_bytes(gate, monkeypatch, limit, value):
    monkeypatch.setattr(dispatch, limit, value)
    held = Collecting(gate.wait)
    dispatcher = Dispatcher([held], Notices())
    with notices() as heard:
        for step in range(10):
            dispatcher.send(log(step, samples=[{"prompt": "x" * 10**6}]))
        gate.set()
        dispatcher.close()
        dispatcher.send(log(10))
        dispatcher.close()
    assert held.calls == [0, 1, 2, "close", 10, "close"]
    assert len(heard) == 1 and "3 logs behind" in heard[0]


def test_a_sink_is_bound_on_the_calling_thread_and_runs_on_another():
    threads, sink = [], Collecting()

    def bind(entry):
        threads.append(threading.current_thread())
        return lambda: threads.append(threading.current_thread())

    sink.bind = bind
    dispatcher = Dispatcher([sink], Notices())
    dispatcher.send(log(0))
    dispatcher.close()
    assert [thread is threading.current_thread() for thread in threads] == [True, False]


def test_a_closed_dispatcher_leaves_no_thread_to_keep_its_sinks_alive():
    before, sink = set(threading.enumerate()), Collecting()
    dispatcher, alive = Dispatcher([sink], Notices()), weakref.ref(sink)
    dispatcher.send(log(0))
    dispatcher.close()
    for thread in set(threading.enumerate()) - before:
        thread.join()
    del sink, dispatcher
    gc.collect()
    assert alive() is None
