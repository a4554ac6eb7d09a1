"""Writes the report: one HTML file that needs nothing else."""

import os
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from metricsbus.report.curves import read_curves
from metricsbus.report.samples import pack, read_tables
from metricsbus.report.source import find_record
from metricsbus.sinks.optional import require
from metricsbus.sinks.record import FOLDER, METRICS, SAMPLES
from metricsbus.sinks.tokens import SCALES

_SCRIPTS = ("common.js", "curves.js", "samples.js", "main.js")


def write_report(runs: Sequence[str | Path], output: Path) -> Path:
    """Overlay the runs, each an ``output_dir`` or its ``metricsbus`` folder, in the file ``output``."""
    if isinstance(runs, str | os.PathLike):
        raise TypeError(f"runs is a list of folders; try [{str(runs)!r}].")
    if not runs:
        raise ValueError("a report needs at least one run.")
    folders = list(dict.fromkeys(find_record(run).resolve() for run in runs))
    output = Path(output)
    if output.is_dir():
        raise IsADirectoryError(f"{output} is a folder; give the name of a file, such as {output / 'report.html'}.")
    if output.resolve() in {folder / name for folder in folders for name in (METRICS, SAMPLES)}:
        raise ValueError(f"{output} is the run's record; write the report to another file.")
    plotly = require("plotly.offline", "The report").get_plotlyjs()

    blobs: list[str] = []

    def stored(text: str | None) -> str | None:
        if text is None:
            return None
        blobs.append(f'<script type="text/plain" id="blob{len(blobs)}">{text}</script>')
        return f"blob{len(blobs) - 1}"

    described = []
    for folder, name in zip(folders, _names(folders), strict=True):
        run = read_curves(folder)
        tables, notes = read_tables(folder, 1 / len(folders))
        tables = [table | {"rows": stored(table["rows"]), "tokens": stored(table["tokens"])} for table in tables]
        described.append(run | {"name": name, "tables": tables, "notes": run["notes"] + notes})

    assets = resources.files(__package__) / "page"
    parts = {
        "style": (assets / "style.css").read_text("utf-8"),
        "data": pack({"runs": described, "scales": SCALES}),
        "blobs": "\n".join(blobs),
        "plotly": plotly,
        "script": "\n".join((assets / name).read_text("utf-8") for name in _SCRIPTS),
    }
    page = re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], (assets / "page.html").read_text("utf-8"))
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page, encoding="utf-8")
    return output


def _names(folders: list[Path]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart: a report gets passed on, and paths are private."""
    paths = [(folder.parent if folder.name == FOLDER else folder).parts for folder in folders]
    names = []
    for path in paths:
        others = [other for other in paths if other is not path]
        depth = next((n for n in range(1, len(path)) if all(other[-n:] != path[-n:] for other in others)), len(path))
        names.append("/".join(path[-depth:]))
    return names
