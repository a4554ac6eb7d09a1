"""Puts the page together from the files in ``page/``."""

import base64
import json
import re
import secrets
from importlib import resources

from metricsbus.sinks.optional import require
from metricsbus.sinks.tokens import SCALES

_FILES = resources.files(__package__) / "page"


def plotly_source() -> str:
    return require("plotly.offline", "The viewer").get_plotlyjs()


def page(plotly_url: str | None = None, data: str = "") -> str:
    """With ``plotly_url`` the page asks its server for everything. Without, it holds Plotly and ``data`` itself."""
    nonce = secrets.token_urlsafe(16)
    if plotly_url is None:
        plotly = f'<script id="plotly" nonce="{nonce}">{plotly_source()}</script>'
    else:
        plotly = f'<script id="plotly" nonce="{nonce}" src="{plotly_url}" async></script>'
    parts = {
        "nonce": nonce,
        "connect": "'none'" if plotly_url is None else "'self'",
        "style": "".join((_FILES / name).read_text("utf-8") for name in ("page.css", "charts.css", "reading.css")),
        "imports": json.dumps({"imports": _modules()}),
        "data": data,
        "plotly": plotly,
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], (_FILES / "page.html").read_text("utf-8"))


def _modules() -> dict[str, str]:
    """Each script as a data URL under a name such as ``base/dom``, so that a single file can import them."""
    sources = {
        f"{folder.name}/{file.name.removesuffix('.js')}": file.read_text("utf-8")
        for folder in _FILES.iterdir()
        if folder.is_dir()
        for file in folder.iterdir()
        if file.name.endswith(".js")
    }
    sources["data/scales"] = f"export const SCALES = {json.dumps(SCALES)};"
    named = {name: f"{source}\n//# sourceURL={name}.js".encode() for name, source in sources.items()}
    return {name: f"data:text/javascript;base64,{base64.b64encode(text).decode()}" for name, text in named.items()}
