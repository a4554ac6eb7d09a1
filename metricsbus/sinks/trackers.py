"""What the sinks for Trackio and MLflow share, and the line that any other tracker gets."""

import math
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from tqdm.auto import tqdm

from metricsbus.common.entry import Entry
from metricsbus.sinks.tables import Rows, columns, visible


def table(rows: Rows, step: int) -> list[dict[str, Any]]:
    """The rows with their step first, each with every column, in values that strict JSON can hold.

    An alert may have a step of its own.
    """
    names = [name for name in columns(rows) if name != "step"]
    return [{"step": row.get("step", step)} | {visible(name): _cell(row.get(name)) for name in names} for row in rows]


def _cell(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return visible(value) if isinstance(value, str) else value


class TablesElsewhere:
    """Says where the tables are, at the first one, for trackers that do not get them."""

    def __init__(self, trackers: Sequence[str], args: Any) -> None:
        self._trackers, self._args = trackers, args
        self._said = False

    def write(self, entry: Entry) -> None:
        if entry.samples and not self._said:
            self._said, folder = True, str(self._args.output_dir)
            line = (
                f"metricsbus: sample tables are not sent to {' or '.join(self._trackers)}. They are kept in "
                f"{folder}/metricsbus; to see them, run: metricsbus view {shlex.quote(folder)}"
            )
            tqdm.write(line, file=sys.stderr)

    def close(self) -> None:
        """Nothing is held back."""
