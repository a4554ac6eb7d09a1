"""Joins the evaluations of several eval sets into values for all of them together."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from metricsbus.recording.statistics import Table


@dataclass
class _Pool:
    prefix: str
    #: The splits that are still to come.
    waiting: set[str]
    tables: list[Table] = field(default_factory=list)


class Pooling:
    def __init__(self) -> None:
        self._pool: _Pool | None = None

    @contextmanager
    def over(self, prefix: str, sets: Collection[str]) -> Iterator[None]:
        """For one call of ``evaluate``. It may call itself for each set, and then gives no ``sets``."""
        outer = self._pool
        if sets:
            self._pool = _Pool(prefix, {f"{prefix}_{name}" for name in sets})
        try:
            yield
        finally:
            self._pool = outer

    def add(self, split: str, table: Table) -> tuple[str, Table] | None:
        """After the last set, gives their common prefix and their merged table."""
        pool = self._pool
        if pool is None or split not in pool.waiting:
            return None
        pool.waiting.remove(split)
        pool.tables.append(table)
        return None if pool.waiting else (pool.prefix, Table.merge_alike(pool.tables)[0])
