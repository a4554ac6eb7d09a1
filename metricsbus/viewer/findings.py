"""The findings of ``explain``, as the page shows them."""

import hashlib
import json
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Hashable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

#: While a run trains, it is explained again after a rest of this many times the last wait.
_REST = 5
#: One run at a time, to bound the memory.
_explaining = threading.Lock()


def findings_of(folder: Path) -> dict[str, Any]:
    from metricsbus.analysis.explain import explain, screen

    result = explain(folder)
    pairs = result["pairs"] or {}
    patterns = [
        {
            # The rule, not the rank, names a finding, so that its link outlasts new data.
            "id": hashlib.blake2b(json.dumps(found["rule"], sort_keys=True).encode(), digest_size=6).hexdigest(),
            "title": screen.title(found),
            "text": " ".join(screen.sentences(found)),
            **{name: found[name] for name in ("phrase", "rule")},
        }
        for found in (*result["patterns"], *pairs.get("rejected_patterns", ()))
    ]
    shown = {name: result[name] for name in ("step", "rewards", "wrong_over_right", "searched", "notes")}
    # A report gets passed on, and paths are private.
    problems = [
        problem | {"checkpoint": problem["checkpoint"] and {"step": problem["checkpoint"]["step"]}}
        for problem in result["check"]["problems"]
    ]
    shown["check"] = {"problems": problems, **{name: result["check"][name] for name in ("checked", "skipped")}}
    return shown | {"patterns": patterns, "length": pairs.get("length"), "suspects": pairs.get("suspects", [])}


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
            process.start()
            sender.close()
            try:
                answer = receiver.recv()
            except EOFError:
                answer = {"error": "explain stopped before it had an answer. `metricsbus explain` may say why."}
            process.join()
        with self._lock:
            self.seen |= {found["id"]: found for found in answer.get("patterns", ())}
            self._answer, self._version = answer, version
            self._rests_until = time.monotonic() + _REST * (time.monotonic() - started)


def _send_findings(folder: Path, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the server's, which then ends this process
    if hasattr(os, "nice"):
        os.nice(10)
    sender.send(findings_of(folder))
