"""The report inside a notebook's cell."""

import os
from collections.abc import Sequence
from html import escape
from typing import Any

from metricsbus.common.results import Readable
from metricsbus.viewer.report import report_page
from metricsbus.viewer.run_data import open_runs

#: A notebook saves its outputs, and its server may refuse larger ones.
MAX_BYTES = 16 * 2**20
#: Of the rows and token views that a report's file holds.
_SHARE = 0.1


class _Report(Readable):
    def _repr_html_(self) -> str:
        # A frame's links would otherwise lead to the notebook's own address.
        page = escape(self["html"].replace("<head>", '<head><base href="about:srcdoc">', 1))
        if (size := len(page.encode())) > MAX_BYTES:
            return (
                f"<p>This report has {size / 2**20:.0f} MiB, and a cell shows {MAX_BYTES // 2**20} at most. "
                "Write the result's <code>html</code> to a file, and open that.</p>"
            )
        # Without allow-same-origin, the page cannot reach the notebook or its server.
        style = "width: 100%; height: 800px; border: 0"
        return f'<iframe title="metricsbus report" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def report(run: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> dict[str, Any]:
    """The viewer's page for a run or a list of runs, as ``html``. A notebook shows it, with no server."""
    runs = open_runs([run] if isinstance(run, str | os.PathLike) else run)
    fields = {"runs": [one.name for one in runs], "html": report_page(runs, _SHARE)}
    return _Report(fields, lambda result: f"The metricsbus report of {', '.join(result['runs'])}")
