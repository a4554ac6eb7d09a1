"""A run's examples in DuckDB, and the SQL for what they mean."""

import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from metricsbus.reader import view
from metricsbus.reader.files import Files
from metricsbus.reader.view import quoted
from metricsbus.store.parquet import find_by_hash

if TYPE_CHECKING:
    import duckdb

    from metricsbus.reader.run import Run

#: Past this, a query spills into a temporary folder. One that cannot spill is run again with no limit.
MEMORY_LIMIT = "600MB"
#: Each thread holds a few row groups, so more would cost memory and gain little.
_MOST_THREADS = 4
_TRIES = 20
_TEXTS = pa.schema(dict.fromkeys(("hash", "text", "structure"), pa.string()))
#: For each kind of run, the cell that says how good an example is.
SCORE_CELLS = {"rollouts": "reward", "pairs": "margin", "unpaired": "reward", "supervised": "loss", "other": "reward"}


def fetch(
    connection: "duckdb.DuckDBPyConnection", query: str, positional: Sequence[Any], values: Mapping[str, Any]
) -> pa.Table:
    """Values are bound to each ``?``, or else to ``$name``. An Arrow table among them is a relation of that name."""
    with connection.cursor() as cursor:
        named = {name: value for name, value in values.items() if not isinstance(value, pa.Table)}
        for name in values.keys() - named.keys():
            cursor.register(name, values[name])
        return cursor.sql(query, params=list(positional) or named or None).to_arrow_table()


class Examples:
    """The examples that were on disk when this was made. Any thread may query them, also while training merges files.

    The view ``examples`` has ``example_id`` (it never changes; ``ORDER BY step, example_id`` is the order seen),
    ``step``, ``split``, ``evaluation``, ``prompt_id``, ``dataset_row``, and the ``columns``. Dataset text, such as
    ``prompt``, can be gigabytes, so only its hash is there: use :meth:`with_text` or :meth:`texts`. The view ``texts``
    has ``hash``, ``text`` and ``structure``, and may hold a hash several times.
    """

    def __init__(self, run: "Run", files: Files, list_again: Callable[[Files], Files]) -> None:
        import duckdb

        self.run, self._list_again = run, list_again
        self.columns = view.columns_of(files.notes, run.kind)
        self._lock, self._scratch = threading.Lock(), TemporaryDirectory(prefix="metricsbus-")
        self._connection = connection = duckdb.connect(config={"temp_directory": self._scratch.name})
        [(self._whole_memory, threads, shows_progress)] = connection.sql(
            "SELECT current_setting('memory_limit'), current_setting('threads'), current_setting('enable_progress_bar')"
        ).fetchall()
        # In a notebook without ipywidgets the bar is off, and DuckDB refuses even to turn it off.
        if shows_progress:
            connection.execute("SET enable_progress_bar = false")
        connection.execute(
            f"SET threads = {min(threads, _MOST_THREADS)}; SET memory_limit = '{MEMORY_LIMIT}';"
            "SET enable_external_file_cache = false; SET GLOBAL parquet_metadata_cache = true"
        )
        self._files = files
        self._retrying(lambda: self._create_views(self._files))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()
        self._scratch.cleanup()

    def table(self, query: str, /, *positional: Any, **values: Any) -> pa.Table:
        """See :func:`fetch`."""
        return self._retrying(lambda: fetch(self._connection, query, positional, values))

    def rows(self, query: str, /, *positional: Any, **values: Any) -> list[dict[str, Any]]:
        return self.table(query, *positional, **values).to_pylist()

    def with_text(self, cells: Iterable[str] | None = None, where: str = "true") -> str:
        """SQL to select from in place of ``examples``: its rows for which ``where`` holds, with dataset text.

        Only the text of ``cells`` is filled in, by default all. ``where`` cannot look at dataset text.
        """
        return view.with_dataset_text(self._dataset_columns(cells), where)

    def select(
        self, selected: str, cells: Iterable[str] | None, where: str, ending: str = "", **values: Any
    ) -> pa.Table:
        """Selects from :meth:`with_text`. For a few rows this is quicker, as it decompresses only their own text."""
        columns = self._dataset_columns(cells)
        query = f"SELECT {selected} FROM {view.with_dataset_text(columns, where)} {ending}"
        if not columns:
            return self.table(query, **values)
        listed = ", ".join(quoted(column.hash or "") for column in columns)
        hashes = self.table(f"SELECT DISTINCT unnest([{listed}]) AS hash FROM in_rows WHERE {where}", **values)
        wanted = hashes["hash"].drop_null().to_pylist()

        def run() -> pa.Table:
            found = find_by_hash((file.part for file in self._files.texts), wanted)
            texts = pa.concat_tables([_TEXTS.empty_table(), *found])
            return fetch(self._connection, query, (), values | {"texts": texts})  # it stands in for the view

        return self._retrying(run)

    def texts(self, cells: Collection[str], example_ids: Collection[str]) -> dict[str, dict[str, str | None]]:
        """Some cells of a few examples as text, by example and cell."""
        selected = ", ".join(f"{self.text(cell)} AS {quoted(cell)}" for cell in cells)
        # With the ids spelled out, rather than in one list, DuckDB skips the files that have none of them.
        ids = {f"id{number}": example_id for number, example_id in enumerate(example_ids)}
        where = f"example_id IN (${', $'.join(ids)})"
        found = self.select(f"example_id, {selected}", cells, where, **ids).to_pylist() if ids else []
        return {row.pop("example_id"): row for row in found}

    def splits(self) -> list[str]:
        """Training first, then the others by name."""
        return self.table("SELECT DISTINCT split FROM examples ORDER BY split != 'train', split")["split"].to_pylist()

    def ours(self, cell: str) -> bool:
        """Whether the run has this cell with our meaning, and not just a column of that name."""
        return cell in self.columns and self.columns[cell].role == "ours"

    def text(self, cell: str) -> str:
        """SQL for a cell as text, which is NULL if the run has no such cell."""
        return f"{quoted(self.columns[cell].name) if cell in self.columns else 'NULL'}::VARCHAR"

    def identity(self, cell: str) -> str:
        """SQL that is equal where a cell is, and that reads no dataset text."""
        column = self.columns.get(cell)
        return quoted(column.hash) if column is not None and column.hash else self.text(cell)

    def has_text(self, cell: str) -> str:
        """A condition for ``with_text``, which may look at the text that rows hold themselves."""
        return f"coalesce({self.identity(cell)}, {self.text(cell)}) IS NOT NULL"

    def number(self, cell: str) -> str:
        """SQL for a cell as a number, which is NULL where it is missing or not finite."""
        column = self.columns.get(cell)
        value = f"try_cast({'NULL' if column is None or column.hash else quoted(column.name)} AS DOUBLE)"
        return f"CASE WHEN isfinite({value}) THEN {value} END"

    def our_number(self, cell: str) -> str:
        """As :meth:`number`, but NULL if the cell is the dataset's or the user's."""
        return self.number(cell) if self.ours(cell) else "NULL::DOUBLE"

    @property
    def score_cell(self) -> str:
        return SCORE_CELLS[self.run.kind]

    @property
    def score(self) -> str:
        return self.our_number(self.score_cell)

    @property
    def is_right(self) -> str:
        """SQL that gives 1, 0 or NULL. A pair is right if the model prefers its chosen side."""
        return f"({self.score} > 0)::DOUBLE" if self.run.kind == "pairs" else self.our_number("correct")

    @cached_property
    def right_is_defined(self) -> bool:
        """False if :attr:`is_right` is our guess, and the reward behind it is more than a mark of right or wrong."""
        rule = self.run.correct
        if self.run.kind == "pairs" or not self.ours("correct"):
            return self.run.kind == "pairs"
        if rule.chosen:
            return True
        deciding = f"rewards/{rule.function}"
        value = self.number(deciding if deciding in self.columns else "reward")
        [found] = self.rows(f"""
            SELECT count(DISTINCT value) FILTER (value > 0) AS paid,
                count(DISTINCT value) FILTER (value <= 0) AS unpaid,
                max(value) AS highest, bool_or((value > 0) != (is_right > 0)) AS has_other_rule
            FROM (SELECT {value} AS value, {self.is_right} AS is_right FROM examples)
        """)
        is_a_mark = found["paid"] <= 1 and (found["unpaid"] == 1 or (found["unpaid"] == 0 and found["highest"] == 1))
        return is_a_mark or bool(found["has_other_rule"])

    @property
    def group(self) -> str:
        """SQL for a number that the completions of one group share. A pair or a lone example is its own group."""
        if self.run.kind != "rollouts":
            return "hash(example_id)"
        number = '"group"::VARCHAR' if self.ours("group") else "NULL"
        # With the attempt, since format 2 could give a number again after a resume.
        attempt = "split_part(example_id, '-', 1)"
        return f"hash(concat_ws(' ', {attempt}, split, evaluation, coalesce({number}, step || ':' || prompt_id)))"

    def in_rounds(self, selected: str, where: str = "true", source: str = "examples") -> str:
        """A query for the ``selected`` values of the examples, with the step and the place in time of their round.

        A round is one step of training that has the prompt, or one evaluation. Accumulation can spread a group over
        several steps, and its round is then the first. Two evaluations can share a step, so ``round`` also holds the
        evaluation's place among them.
        """
        is_grouped = "split = 'train'" if self.run.kind == "rollouts" else "false"
        return f"""
            WITH chosen AS MATERIALIZED (
                SELECT example_id, split, evaluation, prompt_id, step,
                    CASE WHEN {is_grouped} THEN {self.group} END AS training_group, {selected}
                FROM {source} WHERE prompt_id IS NOT NULL AND ({where})
            ), groups AS (
                SELECT training_group, min(step) AS first_step FROM chosen WHERE training_group IS NOT NULL GROUP BY ALL
            ), evaluations AS (
                SELECT evaluation, row_number() OVER (ORDER BY min(step), min(example_id)) AS position
                FROM chosen WHERE evaluation IS NOT NULL GROUP BY evaluation
            )
            SELECT chosen.*, coalesce(first_step, step) AS round_step, (round_step, coalesce(position, 0)) AS round
            FROM chosen LEFT JOIN groups USING (training_group) LEFT JOIN evaluations USING (evaluation)
        """

    def _dataset_columns(self, cells: Iterable[str] | None) -> list[view.ViewColumn]:
        wanted = self.columns if cells is None else dict.fromkeys(cells)
        return [column for cell in wanted if (column := self.columns.get(cell)) is not None and column.hash]

    def _create_views(self, files: Files) -> None:
        # A cell may have been in a damaged file alone, and queries still name its column.
        absent = {cell: set[str]() for cell in self.columns if cell not in files.notes}
        files.notes.update(absent)
        queries: Mapping[str, str] = {
            **view.views(files, self.columns.values(), self.run.split_suffixes),
            "examples": view.without_dataset_text(self.columns.values()),
        }
        with self._connection.cursor() as cursor:
            for name, query in queries.items():
                cursor.execute(f"CREATE OR REPLACE VIEW {name} AS {query}")

    def _retrying(self, run: Callable[[], Any]) -> Any:
        """A query fails if a file has been merged away, or is damaged. Then it runs again on what is there now."""
        import duckdb

        is_limited, is_stale = True, False
        for _ in range(_TRIES):
            files = self._files
            try:
                if is_stale:
                    with self._lock:
                        self._create_views(self._files)
                return run()
            except (duckdb.BinderException, duckdb.ParserException):
                raise
            except duckdb.OutOfMemoryException:
                if not is_limited:
                    raise
                with self._connection.cursor() as cursor:
                    cursor.execute("SET memory_limit = ?", [self._whole_memory])
                is_limited = False
            except (duckdb.Error, pa.ArrowException, OSError, UnicodeDecodeError):
                self._files, is_stale = self._list_again(files), True
                if (self._files.examples, self._files.texts) == (files.examples, files.texts):
                    raise
        raise OSError(f"the files in {self.run.folder} keep changing while they are read; try again.")
