"""The findings of ``explain``, as the page shows them."""

import hashlib
import json
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Hashable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from metricsbus.analysis.explain import explain
from metricsbus.analysis.explain.selection import changes_of, paid_of
from metricsbus.analysis.explain.wording import sentences, title
from metricsbus.viewer.wording import for_page

#: While a run trains, it is explained again after a rest of this many times the last wait.
_REST = 5
#: One run at a time, to bound the memory.
_explaining = threading.Lock()


def findings_of(folder: Path) -> dict[str, Any]:
    result = explain(folder)
    pairs, timing = result["pairs"] or {}, result["time"]
    paid, penalised, folded = paid_of(result)
    changes, folded_changes = changes_of(result)
    return {
        **{name: result[name] for name in ("step", "rewards", "wrong_over_right", "searched")},
        "check": _verdict(result["check"]),
        "changes": [_finding(change) | {"curve": _curve(change)} for change in changes],
        "patterns": list(map(_finding, paid)),
        "penalised": list(map(_finding, penalised)),
        "folded": list(map(_finding, (*folded, *folded_changes))),
        "isPairs": bool(pairs),
        "length": pairs.get("length"),
        "suspects": pairs.get("suspects", []),
        "time": timing and timing | {"advice": for_page(timing["advice"])},
        "notes": list(map(for_page, result["notes"])),
    }


def linked_findings(answer: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Everything in an answer that leads to a list of examples."""
    return [found for name in ("changes", "patterns", "penalised", "folded") for found in answer.get(name, ())]


def _finding(found: Mapping[str, Any]) -> dict[str, Any]:
    return {
        # The rule, not the rank, names a finding, so that its link outlasts new data.
        "id": hashlib.blake2b(json.dumps(found["rule"], sort_keys=True).encode(), digest_size=6).hexdigest(),
        "title": title(found),
        "text": " ".join(sentences(found)),
        **{name: found[name] for name in ("phrase", "rule")},
    }


def _curve(change: Mapping[str, Any]) -> dict[str, Any]:
    """As its sentences do, a change in length gives the mean, and any other the share of completions."""
    return {"of": "mean" if change["kind"] == "length" else "share", "points": change["curve"]}


def _verdict(check: Mapping[str, Any]) -> dict[str, Any]:
    problems = [
        problem
        | {
            "advice": for_page(problem["advice"]),
            # A report gets passed on, and paths are private.
            "checkpoint": problem["checkpoint"] and {"step": problem["checkpoint"]["step"]},
        }
        for problem in check["problems"]
    ]
    return {"problems": problems, **{name: check[name] for name in ("checked", "skipped", "notes")}}


class BackgroundFindings:
    """Explains a run in another process, since that can take a minute and clicks must not wait for it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._answer: dict[str, Any] = {"pending": True}
        self._version: Hashable = None
        self._rests_until = 0.0
        #: Every finding so far, by its id.
        self.seen: dict[str, dict[str, Any]] = {}

    def latest(self, version: Hashable) -> dict[str, Any]:
        """Never waits. ``outdated`` says that the run has changed since, and that it is worth asking again."""
        with self._lock:
            if version != self._version and time.monotonic() >= self._rests_until:
                self._rests_until = float("inf")
                threading.Thread(target=self._work, args=(version,), daemon=True).start()
            return self._answer | {"outdated": version != self._version}

    def _work(self, version: Hashable) -> None:
        with _explaining:
            started, context = time.monotonic(), multiprocessing.get_context("spawn")
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_send_findings, args=(self._folder, sender), daemon=True)
            try:
                with sender:
                    process.start()
                answer = receiver.recv()
            except (EOFError, OSError):
                answer = {"error": "The run could not be checked. The terminal of the server may say why."}
            if process.pid is not None:
                process.join()
        with self._lock:
            self.seen |= {found["id"]: found for found in linked_findings(answer)}
            self._answer, self._version = answer, version
            self._rests_until = time.monotonic() + _REST * (time.monotonic() - started)


def _send_findings(folder: Path, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the server's, which then ends this process
    if hasattr(os, "nice"):
        os.nice(10)
    sender.send(findings_of(folder))
