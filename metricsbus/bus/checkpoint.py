"""The bus's files in a checkpoint. Any number of ranks can resume from them, and they hold no text.

One file has the merged state. Where a callback saves, the ranks may not all be there to merge theirs, so each adds a
file with its values since the last exchange.
"""

import base64
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metricsbus.checks.live import Alerts
from metricsbus.common.notices import Notices
from metricsbus.measures.declared import all_metrics
from metricsbus.recording.samples import CANDIDATE, Candidate, Row
from metricsbus.recording.statistics import Table
from metricsbus.text import keys

FORMAT = 3
NAME = "metricsbus_state.json"
#: More than any run numbers between two resumes.
_GROUPS_A_STEP = 10**9
_DAMAGE = (OSError, ValueError, TypeError, LookupError, AttributeError, OverflowError)


@dataclass
class Totals:
    #: Tokens in the windows that have been logged.
    tokens: float = 0.0
    #: Rows fetched, which numbers the next ones.
    position: int = 0
    #: The completions in a group, if groups are numbered by ``position``, and what is added to their numbers.
    group_size: int | None = None
    group_offset: int = 0

    def resumed(self, step: int, group_size: int | None) -> "Totals":
        """Groups go on being numbered as they were, if that is known. Otherwise they get a range of their own."""
        if group_size is not None and group_size == self.group_size:
            return self
        position = self.position + -self.position % (group_size or 1)
        return Totals(self.tokens, position, group_size, step * _GROUPS_A_STEP)


class RankFiles(NamedTuple):
    """Tells the ranks' files from those of an earlier checkpoint at the same step."""

    #: They hold what came after this step.
    since: int
    ranks: int


@dataclass
class Saved:
    time: float
    totals: Totals
    table: Table
    rows: Sequence[Row]
    alerts: Alerts
    distrusted: set[str]
    #: Which logs come before the checkpoint. Format 1 has none.
    ancestry: Any
    rank_files: RankFiles | None
    #: That of the digests in redacted slice keys.
    salt: str | None


def save(saved: Saved, folder: Path, keep_rows: Callable[[Any], str | None], notices: Notices) -> None:
    """A checkpoint may be uploaded, so ``keep_rows`` puts the rows elsewhere, and gives their name."""
    data = {
        "format": FORMAT,
        "time": saved.time,
        "tokens": saved.totals.tokens,
        "position": saved.totals.position,
        "group_size": saved.totals.group_size,
        "group_offset": saved.totals.group_offset,
        "window": saved.table.to_json(),
        "rows": keep_rows([_row_as_json(row) for row in saved.rows]) if saved.rows else None,
        "alerts": saved.alerts.state(),
        "distrusted": sorted(saved.distrusted),
        "ancestry": saved.ancestry,
        "rank_files": saved.rank_files,
        "salt": saved.salt,
    }
    _write(folder / NAME, data, notices)


def save_rank(table: Table, files: RankFiles, index: int, folder: Path, notices: Notices) -> None:
    _write(_rank_path(folder, index), {"format": FORMAT, "rank_files": files, "window": table.to_json()}, notices)


def load_ranks(folder: Path, files: RankFiles, indices: Iterable[int], notices: Notices) -> Table:
    tables = []
    for index in indices:
        path = _rank_path(folder, index)
        with suppress(*_DAMAGE):
            data = json.loads(path.read_bytes())
            if RankFiles(*data["rank_files"]) == files:
                tables.append(Table.from_json(data["window"]))
                continue
        notices.warn(
            "rank_files",
            f"{path} is missing or damaged, as when the ranks save at different steps. So the next log and "
            f"num_tokens lack that rank's examples from step {files.since + 1} up to the checkpoint.",
        )
    return Table.merge_alike(tables)[0] if tables else Table()


def _rank_path(folder: Path, index: int) -> Path:
    return folder / f"metricsbus_rank_{index}.json"


def _write(path: Path, data: dict[str, Any], notices: Notices) -> None:
    """In place, like the Trainer's own files, since ``output_dir`` may be on a mount that cannot rename."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(data, allow_nan=False), encoding="ascii")
    except (OSError, ValueError) as error:
        notices.warn("save", f"cannot write {path} ({error}); a resume from it starts an empty window.")


def load(
    folder: Path, find_rows: Callable[[Any], Any], thresholds: Mapping[str, float], notices: Notices
) -> Saved | None:
    """None if there is nothing to take up. A job that restarts by itself must not die of its logger's state."""
    path = folder / NAME
    try:
        data = json.loads(path.read_bytes())
        if data["format"] <= FORMAT:
            return _parsed(data, find_rows, thresholds)
        problem = f"has format {data['format']}, and this metricsbus reads up to {FORMAT}; upgrade it"
    except FileNotFoundError:
        return None
    except _DAMAGE as error:
        problem = f"is damaged ({error!r})"
    notices.warn(str(path), f"{path} {problem}. Training resumes with an empty window.")
    return None


def _parsed(data: dict[str, Any], find_rows: Callable[[Any], Any], thresholds: Mapping[str, float]) -> Saved:
    table, is_old = Table.from_json(data["window"]), data["format"] == 1
    rows = [_row_from_json(*row) for row in (data["rows"] if is_old else find_rows(data["rows"]) or ())]
    return Saved(
        float(data["time"]),
        Totals(float(data["tokens"]), int(data["position"]), data.get("group_size"), int(data.get("group_offset", 0))),
        _with_diagnostics_apart(table) if is_old else table,
        rows,
        Alerts(thresholds, data["alerts"]),
        set(data["distrusted"]),
        data.get("ancestry"),
        None if (files := data.get("rank_files")) is None else RankFiles(*map(int, files)),
        None if (salt := data.get("salt")) is None else str(salt),
    )


def _row_as_json(row: Row) -> list[Any]:
    candidate = [x if math.isfinite(x) else repr(x) for x in row.candidate]
    return [candidate, row.id, row.cells, row.origin, [base64.b64encode(image).decode() for image in row.images]]


def _row_from_json(ranking: Sequence[Any], ident: Any, cells: Any, origin: Any = (), images: Sequence[str] = ()) -> Row:
    unit, size, draw, *scores = ranking
    candidate = Candidate(int(unit), int(size), int(draw), *map(float, scores))
    np.array([candidate], dtype=CANDIDATE)  # raises if a number is out of range
    cells = {name: cell for name, cell in cells.items() if name != "~rendered"}  # a mark of format 1
    return Row(candidate, int(ident), cells, dict(origin), [base64.b64decode(image) for image in images])


def _with_diagnostics_apart(table: Table) -> Table:
    """Format 1 kept our diagnostics under their bare keys."""
    declared = [one for one in all_metrics() if one.name().startswith(keys.DIAGNOSTIC)]

    def renamed(name: str) -> str:
        new, reduction = keys.DIAGNOSTIC + name, table.reductions[name]
        return new if any(one.reduction == reduction and one.pattern.fullmatch(new) for one in declared) else name

    new = {name: renamed(name) for name in table.reductions}
    return replace(
        table,
        reductions={new[name]: reduction for name, reduction in table.reductions.items()},
        names=tuple((new[name], column, value) for name, column, value in table.names),
        sketches={new[name]: buckets for name, buckets in table.sketches.items()},
    )
