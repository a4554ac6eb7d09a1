"""Reads a run back as its users would: from an offline W&B run, a running TensorBoard server, or a browser."""

import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from collections import defaultdict
from contextlib import contextmanager
from html.parser import HTMLParser
from pathlib import Path

from tests.support.ranks import free_port

#: Text that Markdown, HTML, a spreadsheet, a template or an encoder would take for something else.
AWKWARD = [
    "<think>is 2 < 3 && 3 > 2?</think>",
    "a | b || c\n|---|---|",
    "`tick` and\n```python\nfenced\n```",
    "\nleading newline\n\n    indented\tand tabbed\n",
    "</pre></td></tr></table> &amp; &lt;",
    "<script>document.title = 'ran'</script>\n<img src=x onerror=\"document.title = 'ran'\">",
    "![](x) [link](x) **bold** _it_ [red]tag[/red] :smile:",
    "=1+1 {{data}} %{y} $x^2$ \\n",
    "lone \ud800 surrogate, whole \U0001f600, 漢字",
    "\x1b[31mred\x1b[0m\x00\r",
]
#: The same as it should appear: only what cannot be shown is spelled out.
AWKWARD_SHOWN = [*AWKWARD[:-2], "lone \\ud800 surrogate, whole \U0001f600, 漢字", "\\x1b[31mred\\x1b[0m\\x00\\r"]


@contextmanager
def offline_wandb(folder):
    """In a process of the test's own: keeps W&B's files in `folder`, and finishes the run so that it can be read."""
    import wandb

    os.environ.update(WANDB_MODE="offline", WANDB_DIR=str(folder), WANDB_DATA_DIR=str(folder))
    try:
        yield
    finally:
        wandb.finish()


class WandbRun:
    """A finished offline run. Each mapping goes from a key to its `(train/global_step, value)` pairs, in order."""

    def __init__(self, folder):
        (path,) = Path(folder).glob("**/offline-run-*/run-*.wandb")
        self.scalars, self.histograms, self.tables, self.html = (defaultdict(list) for _ in range(4))
        self.alerts = []
        for record in _records(path):
            if record.HasField("alert"):
                self.alerts.append({name: getattr(record.alert, name) for name in ("title", "text", "level")})
            elif record.HasField("history"):
                self._take(record.history.item, path.parent / "files")
        for mapping in (self.scalars, self.histograms, self.tables, self.html):
            mapping.default_factory = None

    def _take(self, items, files):
        row = {}
        for item in items:
            *parents, name = item.nested_key or [item.key]
            level = row
            for parent in parents:
                level = level.setdefault(parent, {})
            level[name] = json.loads(item.value_json)
        step = row.pop("train/global_step", None)
        for key, value in row.items():
            kind = value.get("_type") if isinstance(value, dict) else None
            if kind == "histogram":
                self.histograms[key].append((step, {"edges": value["bins"], "counts": value["values"]}))
            elif kind == "table-file":
                table = json.loads((files / value["path"]).read_text("utf-8"))
                rows = [dict(zip(table["columns"], cells, strict=True)) for cells in table["data"]]
                self.tables[key].append((step, rows))
            elif kind == "html-file":
                self.html[key].append((step, (files / value["path"]).read_text("utf-8")))
            elif not key.startswith("_"):
                self.scalars[key].append((step, value))


def _records(path):
    """The file is a LevelDB log: records in fragments that never cross a 32 KiB block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := -position % 2**15) < 7:
            position += left
        _, size, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(pending)
            pending = b""


class TensorBoard:
    """A running server. Each mapping goes from a tag to its `(step, value)` pairs, over all runs in name order."""

    def __init__(self, url):
        self.url = url

    def get(self, route, **query):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.url}/data/{route}?{urllib.parse.urlencode(query)}", timeout=60) as reply:
            return json.load(reply)

    def runs(self):
        return sorted(self.get("runs"))

    def _read(self, plugin, route, parse):
        found = defaultdict(list)
        for run, tags in sorted(self.get(f"plugin/{plugin}/tags").items()):
            for tag in tags:
                found[tag] += map(parse, self.get(f"plugin/{plugin}/{route}", run=run, tag=tag))
        return dict(found)

    def scalars(self):
        return self._read("scalars", "scalars", lambda event: (event[1], event[2]))

    def histograms(self):
        # The histogram plugin's own route gives 51 steps at most, whatever the server keeps.
        found = defaultdict(list)
        for run, tags in sorted(self.get("plugin/histograms/tags").items()):
            requests = json.dumps([{"plugin": "histograms", "run": run, "tag": tag} for tag in tags])
            for reply in self.get("plugin/timeseries/timeSeries", requests=requests):
                for event in reply["runToSeries"][run]:
                    bins = event["bins"]
                    edges, counts = [bins[0]["min"], *(b["max"] for b in bins)], [b["count"] for b in bins]
                    found[reply["tag"]].append((event["step"], {"edges": edges, "counts": counts}))
        return dict(found)

    def text(self):
        """The HTML that the server gives the browser."""
        texts = self._read("text", "text", lambda event: (event["step"], event["text"]))
        return {tag.removesuffix("/text_summary"): events for tag, events in texts.items()}

    def tables(self):
        texts = {tag: events for tag, events in self.text().items() if tag.startswith("samples/")}
        return {tag: [(step, Markup(html).rows()) for step, html in events] for tag, events in texts.items()}

    def charts(self):
        """For each chart of the custom layout, the tags that it draws."""
        return {
            chart["title"]: {
                tag
                for run in self.runs()
                for pattern in chart["multiline"]["tag"]
                for tag in self.get("plugin/custom_scalars/scalars", run=run, tag=pattern)["tag_to_events"]
            }
            for category in self.get("plugin/custom_scalars/layout").get("category", [])
            for chart in category["chart"]
        }


@contextmanager
def tensorboard(logdir, fast=True):
    """Serves `logdir` on loopback, with the default Rust loader or else the Python one."""
    port, expected = free_port(), {file.parent for file in Path(logdir).rglob("*tfevents*")}
    loader = ["--load_fast=true"] if fast else ["--load_fast=false", "--reload_task=blocking", "--reload_interval=0"]
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={logdir}", "--host=127.0.0.1", f"--port={port}"]
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(
            [*command, *loader, "--samples_per_plugin=text=1000,histograms=1000"], stdout=log, stderr=log
        )
        try:
            board, deadline = TensorBoard(f"http://127.0.0.1:{port}"), time.monotonic() + 120
            while _loaded(board) < len(expected):
                log.seek(0)
                assert server.poll() is None and time.monotonic() < deadline, f"TensorBoard is not up:\n{log.read()}"
                time.sleep(0.2)
            yield board
        finally:
            server.terminate()
            server.wait()


def _loaded(board):
    try:
        tags = [board.get(f"plugin/{plugin}/tags") for plugin in ("scalars", "text", "histograms")]
    except OSError:
        return -1
    return len({run for by_run in tags for run, found in by_run.items() if found})


class Markup(HTMLParser):
    """The elements of a page, its text, and the text of each table cell."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self._cells, self._open = [], "", [], False
        self.feed(html)
        self.close()

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag == "table":  # TensorBoard puts each text inside a table of its own
            self._cells, self._open = [], False
        elif tag == "tr":
            self._cells.append([])
        elif tag in ("td", "th"):
            self._cells[-1].append("")
            self._open = True
        elif tag == "br":
            self.text += "\n"
            if self._open:
                self._cells[-1][-1] += "\n"

    def handle_endtag(self, tag):
        self._open &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._open:
            self._cells[-1][-1] += data.replace("\n", "")  # in a cell, a bare newline only folds a long line

    def rows(self):
        return [dict(zip(self._cells[0], cells, strict=True)) for cells in self._cells[1:]]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium")
    assert path, "these tests need chromium on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        try:
            yield browser
        finally:
            browser.close()
