"""What the page may ask of a table of examples, and the SQL for it. page/data/select.js does the same in a report.

The page sends no SQL. It names columns, which are looked up, and gives values, which are bound as parameters.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec

from metricsbus.reader.view import quoted
from metricsbus.store.structure import storable
from metricsbus.viewer.search import search_pattern

MAX_ROWS = 1_000
#: These sort exactly as written, since lowering a million texts takes seconds. Other text sorts by its start.
_PROSE = ("prompt", "completion", "chosen", "rejected")
_SORTED_CHARACTERS = 200
_COMPARISONS = {"<": "<", "≤": "<=", ">": ">", "≥": ">="}

Test = Literal["=", "≠", "<", "≤", ">", "≥", "contains", "is none of", "is missing", "is not finite"]
Value = str | float | list[str] | None
Step = Annotated[int, msgspec.Meta(ge=-(2**53), le=2**53)]


class Query(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    run: int
    table: Literal["examples", "samples"]
    #: Asks for one row, in place of any filter.
    id: str | None = None
    splits: list[str] | None = None
    first_step: Step | None = None
    last_step: Step | None = None
    where: list[tuple[str, Test, Value]] = []
    #: The id of a finding of ``explain``.
    finding: str | None = None
    search: str | None = None
    #: The columns that ``search`` looks in.
    within: list[str] = []
    sort: str = "step"
    descending: bool = False
    offset: Annotated[int, msgspec.Meta(ge=0, le=2**53)] = 0
    limit: Annotated[int, msgspec.Meta(ge=0, le=MAX_ROWS)] = 50
    #: Whether rows come with their messages, images and token views.
    whole: bool = False


class Sql:
    """Writes the parts of one statement, and gathers its parameters in ``values``. ``kinds`` is by column."""

    def __init__(self, kinds: Mapping[str, str]) -> None:
        self._kinds = kinds
        self.values: dict[str, Any] = {}

    def bind(self, value: Any) -> str:
        name = f"v{len(self.values)}"
        self.values[name] = storable(value) if isinstance(value, str) else value
        return f"${name}"

    def _cell(self, name: str) -> str:
        return quoted(name) if name in self._kinds else "NULL"

    def text(self, name: str) -> str:
        return f"{self._cell(name)}::VARCHAR"

    def number(self, name: str) -> str:
        """NULL where the cell is no number. DuckDB would take a NaN for the largest number."""
        return f"nullif(try_cast({self._cell(name)} AS DOUBLE), 'NaN')"

    def finite(self, name: str) -> str:
        return f"CASE WHEN isfinite({self.number(name)}) THEN {self.number(name)} END"

    def one_of(self, column: str, values: Sequence[str | int]) -> str:
        return f"{column} IN ({', '.join(map(self.bind, values))})" if values else "false"

    def contains(self, name: str, text: str) -> str:
        if self._kinds.get(name) != "text":
            return "false"
        # A pattern that ignores case is twice as fast as lowering each text.
        return f"regexp_matches({self.text(name)}, {self.bind(search_pattern(storable(text)))}, 'i')"

    def filters(self, query: Query) -> list[str]:
        """The conditions of a query, but for its finding and its :func:`text_conditions`."""
        conditions = [self._test(name, test, value) for name, test, value in query.where if test != "contains"]
        for comparison, value in (("step >=", query.first_step), ("step <=", query.last_step)):
            if value is not None:
                conditions.append(f"{comparison} {self.bind(value)}")
        return conditions if query.splits is None else [*conditions, self.one_of("split", query.splits)]

    def _test(self, name: str, test: Test, value: Value) -> str:
        if test == "is missing":
            return f"{self._cell(name)} IS NULL"
        if test == "is not finite":
            if name == "reward" or name.startswith("rewards/"):  # a reward that was NaN is stored as missing
                return f"{self.finite(name)} IS NULL" if name in self._kinds else "false"
            return f"NOT isfinite({self._cell(name)})" if self._kinds.get(name) == "float" else "false"
        if isinstance(value, list) != (test == "is none of") or value is None:
            raise ValueError(f"the filter {name} {test} cannot take the value {value!r}.")
        if isinstance(value, list):
            return f"{self._cell(name)} IS NOT NULL AND NOT {self.one_of(self.text(name), value)}"
        if test in _COMPARISONS:
            return f"{self.number(name)} {_COMPARISONS[test]} nullif(try_cast({self.bind(value)} AS DOUBLE), 'NaN')"
        if self._kinds.get(name) in ("int", "float"):
            equal = f"coalesce({self.number(name)} = try_cast({self.bind(value)} AS DOUBLE), false)"
        else:
            equal = f"{self.text(name)} = {self.bind(str(value))}"
        return equal if test == "=" else f"{self._cell(name)} IS NOT NULL AND NOT {equal}"

    def order(self, query: Query) -> str:
        """Empty cells are last in either direction. In a column of labels, numbers come before text."""
        cell, direction = self._cell(query.sort), "DESC" if query.descending else "ASC"
        keys = [cell] if query.sort in self._kinds else []
        if self._kinds.get(query.sort) == "text" and query.sort not in _PROSE:
            start = f"left({cell}, {_SORTED_CHARACTERS})"
            number = f"try_cast({start} AS DOUBLE)"
            keys = [f"CASE WHEN {cell} IS NOT NULL THEN {number} IS NULL END", number, f"lower({start})"]
        return ", ".join([*(f"{key} {direction} NULLS LAST" for key in keys), "step", "example_id"])


def text_conditions(kinds: Mapping[str, str], query: Query) -> list[tuple[str, Any, list[str]]]:
    """The conditions that read all text, the search and any "contains", with their parameters and columns."""
    wanted = [([name], value) for name, test, value in query.where if test == "contains"]
    conditions = []
    for names, text in [*wanted, (query.within, query.search)] if query.search else wanted:
        if not isinstance(text, str):
            raise ValueError(f"the filter {names[0]} contains cannot take the value {text!r}.")
        sql = Sql(kinds)
        conditions.append((" OR ".join(sql.contains(name, text) for name in names) or "false", sql.values, names))
    return conditions
