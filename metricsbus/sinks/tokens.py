"""The token view as a page of coloured text, with no script and nothing remote."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from metricsbus.sinks.tables import Rows, columns, escaped

#: Rows are added until the page holds this many tokens, which bounds the cost of a log.
MAX_TOKENS = 4_096

_RED, _BLUE, _AMBER = "220 60 50", "40 110 220", "235 150 20"
_STRENGTHS = (0, 0.12, 0.26, 0.42, 0.6)
#: For each score: its label, the bounds between its colours, and the colours. They are fixed so that steps compare.
SCALES: dict[str, tuple[str, list[float], list[str]]] = {
    "logprob": ("log-prob", [-4, -2, -0.7, -0.1], [f"rgb({_RED} / {a})" for a in _STRENGTHS[::-1]]),
    "entropy": ("entropy", [0.1, 0.7, 2, 4], [f"rgb({_AMBER} / {a})" for a in _STRENGTHS]),
    "logratio": (
        "log-ratio",
        [-2, -0.7, -0.2, -0.02, 0.02, 0.2, 0.7, 2],
        [f"rgb({_RED} / {a})" for a in _STRENGTHS[:0:-1]] + [f"rgb({_BLUE} / {a})" for a in _STRENGTHS],
    ),
}

_NOT_THE_MODELS = "written by a tool or the environment"
_STYLE = (
    "body{font:13px/1.5 system-ui,sans-serif;color:#1c2330;background:#fff}label{margin-right:1em}"
    "section{border-top:1px solid #ddd;padding:.5em 0}small{color:#667}"
    "pre{margin:0 0 .4em;white-space:pre-wrap;overflow-wrap:anywhere}.key span{padding:0 .5em}.key{display:none}"
    ".environment{color:#667;font-style:italic;text-decoration:underline dotted}"
)


def page(rows: Rows, title: str) -> str | None:
    """None where no row has a token view."""
    rows = [row for row in rows if row.get("tokens")]
    if not rows:
        return None
    sections, size = [], 0
    for row in rows:
        if size >= MAX_TOKENS:
            break
        sections.append(_section(row))
        size += sum(len(view["text"]) for view in row["tokens"].values())
    style, switches, keys = _STYLE, "", ""
    for name, (label, bounds, colours) in SCALES.items():
        if any(name in view for row in rows for view in row["tokens"].values()):
            style += f"#{name}:checked~main .{name}{{display:block}}"
            style += "".join(f"#{name}:checked~main .{name}{i}{{background:{c}}}" for i, c in enumerate(colours))
            switches += f'<input type="radio" name="score" id="{name}"{"" if switches else " checked"}>'
            switches += f'<label for="{name}">{label}</label>'
            ranges = [f"&lt; {bounds[0]}", *(f"&ge; {bound}" for bound in bounds)]
            swatches = "".join(f'<span class="{name}{i}">{text}</span>' for i, text in enumerate(ranges))
            keys += f'<p class="key {name}">{swatches}</p>'
    if any(any(view.get("environment", ())) for row in rows for view in row["tokens"].values()):
        keys += f'<p><span class="environment">{_NOT_THE_MODELS}</span></p>'
    return (
        f'<!doctype html><meta charset="utf-8"><style>{style}</style>'
        f"<p><b>{escaped(title)}</b>: {len(sections)} of {len(rows)} rows</p>"
        f"{switches}<main>{keys}{''.join(sections)}</main>"
    )


def _section(row: Mapping[str, Any]) -> str:
    numbers = [f"{escaped(name)} {escaped(row[name])}" for name in columns([row]) if isinstance(row[name], int | float)]
    blocks = {"prompt": escaped(row.get("prompt"))} | {name: _spans(view) for name, view in row["tokens"].items()}
    # A parser drops the first newline in a <pre>, so one is given for it to drop.
    body = "".join(f"<small>{escaped(name)}</small><pre>\n{text}</pre>" for name, text in blocks.items())
    return f"<section><div><small>{', '.join(numbers)}</small></div>{body}</section>"


def _spans(view: Mapping[str, Sequence[Any]]) -> str:
    scores = [(name, label, bounds, view[name]) for name, (label, bounds, _) in SCALES.items() if name in view]
    environment, spans = view.get("environment"), []
    for index, text in enumerate(view["text"]):
        if environment and environment[index]:  # not coloured, since the model is not trained on its scores
            spans.append(f'<span class="environment" title="{_NOT_THE_MODELS}">{escaped(text)}</span>')
            continue
        classes = title = ""
        for name, label, bounds, values in scores:
            if (value := values[index]) is not None:
                classes += f"{name}{bisect(bounds, value)} "
                title += f"{label} {value:.3g} "
        spans.append(f'<span class="{classes[:-1]}" title="{title[:-1]}">{escaped(text)}</span>')
    return "".join(spans)
