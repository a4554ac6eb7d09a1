"""Sorts rollouts into steps and groups on disk, since a file may hold them in any order and be larger than memory."""

import pickle
import sqlite3
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby

from metricsbus.analysis.importing.forms import FileRow, Form
from metricsbus.text.content import prompt_id

#: The groups of each step in the order of their first rows, and within a group the file's order.
_IN_ORDER = """
    SELECT step, first, data FROM (SELECT step, name, min(rowid) AS first FROM rows
        GROUP BY step, name ORDER BY 1, 3 LIMIT -1)
    CROSS JOIN rows USING (step, name)
"""


class Staged:
    def __init__(self, form: Form) -> None:
        self._task = form.task
        # With no name, the file is private to this process, and gone when it ends.
        self._database = sqlite3.connect("")
        self._database.executescript("""
            PRAGMA journal_mode = OFF;
            CREATE TABLE rows (step INTEGER, name TEXT, data BLOB);
            CREATE INDEX by_group ON rows (step, name);
            CREATE TABLE tasks (prompt TEXT, task TEXT, PRIMARY KEY (prompt, task)) WITHOUT ROWID;
        """)

    def add(self, rollout: FileRow) -> None:
        prompt = prompt_id(rollout.prompt)
        try:
            self._database.execute(
                "INSERT INTO rows VALUES (?, ?, ?)", (rollout.step, rollout.group or prompt, pickle.dumps(rollout))
            )
            if self._task is not None and rollout.group is not None:
                task = prompt_id([rollout.cells.get(self._task)])
                self._database.execute("INSERT OR IGNORE INTO tasks VALUES (?, ?)", (prompt, task))
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot sort the rows in a temporary file ({error}); set TMPDIR to a larger disk.") from None

    def groups(self) -> Iterator[list[FileRow]]:
        for _, rows in groupby(self._database.execute(_IN_ORDER), lambda row: row[:2]):
            yield [pickle.loads(row[2]) for row in rows]

    def prompt_id(self, rollout: FileRow) -> str:
        """That of its text, unless several tasks have that text."""
        plain = prompt_id(rollout.prompt)
        return prompt_id([rollout.prompt, rollout.cells.get(self._task or "")]) if plain in self._shared else plain

    def close(self) -> None:
        self._database.close()

    @cached_property
    def _shared(self) -> set[str]:
        return {row[0] for row in self._database.execute("SELECT prompt FROM tasks GROUP BY 1 HAVING count(*) > 1")}
