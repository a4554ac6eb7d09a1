"""Chooses the rows that fit in a report, and packs them step by step, so that the page unpacks only what it needs."""

import base64
import gzip
import heapq
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from metricsbus.viewer.run_data import RunData
from metricsbus.viewer.table import Finding, Row, RowTable

#: Characters of the page that all runs together may spend on rows, and on token views.
ROW_BUDGET = 20 * 2**20
TOKEN_BUDGET = 12 * 2**20
#: Rows of little text pack so well that the budget alone would let in more than a browser can hold.
MAX_ROWS = 200_000
#: Of an alert's window, at most this many of the last steps go first.
_ALERT_STEPS = 20
_STEPS_A_READ = 64

Place = tuple[str, int]


def pack(value: Any) -> str:
    """Gzipped JSON in base64, in which no text of a user's can be read as markup."""
    text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=4, mtime=0)).decode()


@dataclass
class Pack:
    split: str
    step: int
    count: int
    rows: str
    tokens: str | None = None


def pack_table(run: RunData, name: str, findings: Sequence[Finding], share: float) -> tuple[list[Pack], list[str]]:
    """The steps of one table that fit ``share`` of the budgets, and a note if token views were left out."""
    table = run.table(name)
    chosen = _chosen_rows(table, _steps_of_alerts(run), share)
    ids = [row["id"] for rows in chosen.values() for row in rows]
    showing = {finding["id"]: table.ids_showing(finding, ids) for finding in findings}
    packs, spent = [], 0
    for (split, step), rows in chosen.items():
        marked = [row | {"findings": [found for found in showing if row["id"] in showing[found]]} for row in rows]
        packs.append(Pack(split, step, len(rows), pack(marked)))
        if (spent := spent + len(packs[-1].rows)) > ROW_BUDGET * share:
            break
    return packs, _add_tokens(run, name, packs, chosen, TOKEN_BUDGET * share)


def _steps_of_alerts(run: RunData) -> set[Place]:
    _, logs, window_ends = run.record()
    places = set()
    for alert in logs.alerts:
        split, last = alert["split"], alert["logged"]
        before = max((end for end in window_ends if end < last), default=-1) if split == "train" else last - 1
        places |= {(split, step) for step in [alert["step"], *range(max(before, last - _ALERT_STEPS) + 1, last + 1)]}
    return places


def _chosen_rows(table: RowTable, wanted: set[Place], share: float) -> dict[Place, list[Row]]:
    """About as many rows as will fit, the most wanted steps first."""
    counts = {(row["split"], row["step"]): row["count"] for row in table.steps}
    if not counts:
        return {}
    ends = dict.fromkeys([next(iter(counts)), next(reversed(counts))])
    size = max(len(pack(rows)) / len(rows) for rows in (table.at(split, [step], 64) for split, step in ends))
    room = max(1, int(min(ROW_BUDGET / size, MAX_ROWS) * share))
    most_a_step = room if sum(counts.values()) <= room or len(counts) == 1 else max(1, room // min(4, len(counts)))
    chosen: dict[Place, list[Row]] = {}
    for place in sorted(_spread(counts), key=lambda place: place not in wanted):
        if room <= 0:
            break
        chosen[place], room = [], room - min(counts[place], most_a_step)
    for split in {split for split, _ in chosen}:
        for row in table.at(split, [step for name, step in chosen if name == split], most_a_step):
            chosen[split, row["cells"]["step"]].append(row)
    return chosen


def _spread(counts: Mapping[Place, int]) -> Iterator[Place]:
    """Every step, in an order that can stop anywhere: the splits share the rows, and each one's steps are even."""
    steps = defaultdict(list)
    for split, step in counts:
        steps[split].append(step)

    def of_split(split: str) -> Iterator[tuple[int, Place]]:
        last, rows = len(steps[split]) - 1, 0
        # The two ends, then the multiples of ever smaller powers of two, each in a scattered order.
        for index in sorted(range(last + 1), key=lambda index: (index != last, f"{index:b}"[::-1].ljust(64, "0"))):
            yield rows, (split, steps[split][index])
            rows += counts[split, steps[split][index]]

    return (place for _, place in heapq.merge(*map(of_split, steps)))


def _add_tokens(run: RunData, name: str, packs: list[Pack], rows: dict[Place, list[Row]], budget: float) -> list[str]:
    for start in range(0, len(packs), _STEPS_A_READ):
        batch = packs[start : start + _STEPS_A_READ]
        views = iter(run.tokens(name, [row for one in batch for row in rows[one.split, one.step]]))
        for done, one in enumerate(batch, start):
            own = [next(views) for _ in range(one.count)]
            if any(own) and budget <= 0:
                return [f"It holds the token colours of {done:,} of those {len(packs):,} steps, evenly spaced."]
            if any(own):
                one.tokens = pack(own)
                budget -= len(one.tokens)
    return []
