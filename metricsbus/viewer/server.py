"""Serves the page over whole runs, to this machine only and to whoever has the token. It only reads."""

import errno
import getpass
import hashlib
import json
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

import duckdb
import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from metricsbus.store.folder import EXAMPLES
from metricsbus.viewer import html, rescored
from metricsbus.viewer.cache import Cache
from metricsbus.viewer.comparison import FLIPPED, Side, choices, comparison
from metricsbus.viewer.findings import BackgroundFindings
from metricsbus.viewer.query import MAX_ROWS, Query, Step
from metricsbus.viewer.run_data import RunData, open_runs
from metricsbus.viewer.table import Finding

HOST, DEFAULT_PORT = "127.0.0.1", 7878
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"}

Offset = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]


class Details(msgspec.Struct, forbid_unknown_fields=True):
    """What any question may say, but for those that take a :class:`Query` or :class:`Compared`."""

    run: int = 0
    key: str = ""
    column: str = ""
    split: str = ""
    table: str = "examples"
    offset: Offset = 0


class Compared(msgspec.Struct, forbid_unknown_fields=True):
    """What a question about a comparison may say. ``a`` and ``b`` are the runs of each side."""

    a: Annotated[list[int], msgspec.Meta(min_length=1)]
    b: Annotated[list[int], msgspec.Meta(min_length=1)]
    split: str | None = None
    metric: str | None = None
    step_a: Step | None = None
    step_b: Step | None = None
    offset: Offset = 0
    limit: Annotated[int, msgspec.Meta(ge=0, le=MAX_ROWS)] = FLIPPED


class Answers:
    """A method for each of the page's questions."""

    def __init__(self, runs: Sequence[RunData]) -> None:
        self._runs = runs
        self._findings = [BackgroundFindings(run.folder) for run in runs]
        self._comparisons = Cache(size=16)

    def to(self, question: str, details: str) -> Any:
        run = self._run
        of_query: dict[str, Callable[[Query], Any]] = {
            "examples": lambda query: run(query.run).examples(query, self._finding(query)),
            "tally": lambda query: run(query.run).table(query.table).tally(query, self._finding(query)),
        }
        of_details: dict[str, Callable[[Details], Any]] = {
            "runs": lambda _: [hashlib.sha256(repr(each.version()).encode()).hexdigest() for each in self._runs],
            "summary": lambda given: run(given.run).summary(),
            "curves": lambda given: run(given.run).curves(given.key, given.column),
            "histograms": lambda given: run(given.run).histograms(given.key, given.split),
            "findings": self._latest_findings,
            "table": lambda given: run(given.run).table(given.table).describe(),
            "prompt_map": lambda given: run(given.run).prompt_map(given.split).overview(),
            "prompts": lambda given: run(given.run).prompts(given.split, given.offset),
        }
        of_compared: dict[str, Callable[[Compared], Any]] = {
            "choices": lambda given: self._kept("choices", given, choices),
            "comparison": self._comparison,
            "rescored": self._rescored,
        }
        if question in of_compared:
            return of_compared[question](msgspec.convert(json.loads(details), Compared))
        if question in of_query:
            return of_query[question](msgspec.convert(json.loads(details), Query))
        if question in of_details:
            return of_details[question](msgspec.convert(json.loads(details), Details))
        raise ValueError(f"there is no question {question!r}.")

    def _run(self, index: int) -> RunData:
        if not 0 <= index < len(self._runs):
            raise ValueError(f"there is no run number {index}.")
        return self._runs[index]

    def _kept(self, key: Any, given: Compared, make: Callable[[Side, Side], Any]) -> Any:
        a, b = list(map(self._run, given.a)), list(map(self._run, given.b))
        version = [run.version([EXAMPLES]) for run in (*a, *b)]
        return self._comparisons.get(repr((key, given.a, given.b)), lambda: make(a, b), tuple(version))

    def _comparison(self, given: Compared) -> dict[str, Any]:
        steps = given.step_a, given.step_b
        make = partial(comparison, split=given.split, metric=given.metric, steps=steps, limit=given.limit)
        return self._kept(given, given, make)

    def _rescored(self, given: Compared) -> dict[str, Any]:
        a, b = (self._run(side[0]).examples_table() for side in (given.a, given.b))
        matches = self._kept(
            ("rescored", given.split), given, lambda *_: rescored.matched(a, b, given.split or "train")
        )
        return rescored.page_of(a, b, matches, given.offset)

    def _latest_findings(self, given: Details) -> dict[str, Any]:
        version = self._run(given.run).version()
        return self._findings[given.run].latest(version)

    def _finding(self, query: Query) -> Finding | None:
        if query.finding is None:
            return None
        if query.table != "examples" or query.finding not in self._findings[query.run].seen:
            raise ValueError("This run has no such finding. The overview lists those that it has.")
        return self._findings[query.run].seen[query.finding]


def application(runs: Sequence[RunData], token: str) -> Starlette:
    answers, plotly = Answers(runs), html.plotly_source()

    def route(path: str, respond: Callable[[Request], Response]) -> Route:
        def guarded(request: Request) -> Response:
            # The token is in each URL and not in a cookie, which a browser would send to other users' ports too.
            if not secrets.compare_digest(request.query_params.get("token", "").encode(), token.encode()):
                return PlainTextResponse(
                    "Open the address that metricsbus view printed, with its token.", 403, _HEADERS
                )
            return respond(request)

        return Route(path, guarded)

    def answer(request: Request) -> Response:
        try:
            found = answers.to(request.path_params["question"], request.query_params.get("details", "{}"))
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            return PlainTextResponse(str(error).encode(errors="backslashreplace"), 400, _HEADERS)
        except (OSError, duckdb.Error) as error:
            message = f"The run's files could not be read: {error}"
            return PlainTextResponse(message.encode(errors="backslashreplace"), 500, _HEADERS)
        return Response(json.dumps(found, separators=(",", ":")), headers=_HEADERS, media_type="application/json")

    lasting = _HEADERS | {"Cache-Control": "private, max-age=86400"}
    routes = [
        route("/", lambda _: HTMLResponse(html.page(f"plotly.js?token={token}"), headers=_HEADERS)),
        route("/plotly.js", lambda _: Response(plotly, headers=lasting, media_type="text/javascript")),
        route("/api/{question}", answer),
    ]
    middleware = [
        Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"]),
        Middleware(GZipMiddleware, compresslevel=1),
    ]
    return Starlette(routes=routes, middleware=middleware)


def serve(paths: Sequence[str | os.PathLike[str]], port: int | None = None) -> None:
    """Runs until Ctrl-C."""
    runs, token = open_runs(paths), secrets.token_urlsafe(24)
    app = application(runs, token)
    with _listen(port) as listener:
        for run in runs:  # so that the first charts are ready
            run.record()
            run.table("examples")
        port = listener.getsockname()[1]
        print(f"Open http://{HOST}:{port}/?token={token}")
        print(
            f"From another machine, first run: ssh -L {port}:{HOST}:{port} {getpass.getuser()}@{socket.gethostname()}"
        )
        print("Ctrl-C stops the server.", flush=True)
        config = uvicorn.Config(app, log_level="warning", access_log=False, ws="none", timeout_graceful_shutdown=1)
        uvicorn.Server(config).run(sockets=[listener])


def _listen(port: int | None) -> socket.socket:
    """With no port asked for, any free one will do if the usual one is taken."""
    try:
        return socket.create_server((HOST, DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        cause = "is taken" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
        raise OSError(f"port {port} {cause}. Choose another with --port, or leave it out to get a free one.") from None
