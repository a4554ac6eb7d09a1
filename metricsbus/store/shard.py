"""One rank's files of examples, dataset texts and images. Only one thread uses a shard."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import pyarrow as pa

from metricsbus.common.entry import Example
from metricsbus.store import parquet, rows
from metricsbus.store.file_list import FileList
from metricsbus.store.folder import EXAMPLES, IMAGES, TEXTS, UNUSED
from metricsbus.store.parts import Part, example_ids, list_parts

#: Rows are written early once they take this much memory.
BUFFER_BYTES = 32 * 2**20
#: This many files of one level are merged into one of the next.
FILES_PER_MERGE = 8
#: A file of this size is not merged again.
FINAL_BYTES = 16 * 2**20
#: The most that is merged at closing. A resume may have to cut that file for every rank, while training waits.
CLOSING_BYTES = 2 * 2**20
#: Up to this many ranks read each other's files, so as to store a dataset's text once. That work grows with the square
#: of the ranks, so among more, each goes by its own files alone.
MAX_SHARING_RANKS = 8
#: About what Arrow needs to keep track of one array.
_BYTES_PER_COLUMN = 1024
_INSERT = "INSERT OR IGNORE INTO stored SELECT value FROM json_each(?)"
_DELETE = "DELETE FROM stored WHERE hash IN (SELECT value FROM json_each(?))"


class Shard:
    def __init__(self, folder: Path, attempt: str, rank: int, attempts: Collection[str], ranks: int = 1) -> None:
        """``attempts`` are those whose texts and images this one can rely on."""
        self._folder, self._attempt, self._rank = folder, attempt, rank
        self._stored = _StoredHashes([folder / TEXTS, folder / IMAGES], attempts, rank, ranks)
        self._file_list = FileList(folder, attempt, rank)
        # In the order written: a reader must find the text of every example that it can see.
        self._buffers: dict[str, list[pa.Table]] = {IMAGES: [], TEXTS: [], EXAMPLES: [], UNUSED: []}
        #: The batches that each buffer covers.
        self._ranges: dict[str, tuple[int, int]] = {}
        #: The files that may yet be merged, oldest first, each with the number of merges behind it.
        self._mergeable: dict[str, list[tuple[Part, int]]] = {IMAGES: [], TEXTS: [], EXAMPLES: []}
        self.buffered_bytes = 0
        self.buffered_rows = 0
        self.written_bytes = 0

    @property
    def is_full(self) -> bool:
        return self.buffered_bytes >= BUFFER_BYTES

    def add(self, batches: Mapping[int, Sequence[Example]], directory: str = EXAMPLES) -> None:
        """A directory's batch numbers must rise. A batch for ``UNUSED`` needs its own file, so flush after it."""
        examples = [example for batch in batches.values() for example in batch]
        ids = [one for n, batch in batches.items() for one in example_ids(self._attempt, self._rank, n, len(batch))]
        tables = rows.to_tables(examples, ids)
        if not self.buffered_rows:
            self._stored.read_new_files()
        new = {directory: tables.examples}
        if texts := self._stored.add(tables.texts):
            new[TEXTS] = rows.texts_table({digest: tables.texts[digest] for digest in texts})
        if images := self._stored.add(tables.images):
            new[IMAGES] = rows.images_table({digest: tables.images[digest] for digest in images})
        for kind, table in new.items():
            start, stop = self._ranges[kind] if self._buffers[kind] else (min(batches), 0)
            self._ranges[kind] = min(start, *batches), max(stop, max(batches) + 1)
            self._buffers[kind].append(table)
            self.buffered_bytes += table.get_total_buffer_size() + _BYTES_PER_COLUMN * table.num_columns
        self.buffered_rows += len(examples) if directory == EXAMPLES else 0

    def flush(self) -> None:
        """Write what has been added. After an OSError it is still held, for another flush or :meth:`discard`."""
        for kind, tables in self._buffers.items():
            if tables:
                part = Part(self._attempt, self._rank, *self._ranges[kind], self._folder / kind)
                parquet.write_part(self._folder, part, [table.schema for table in tables], tables)
                if kind in self._mergeable:
                    self._mergeable[kind].append((part, 0))
                    self._file_list.add(part)
                    self._stored.mark_read(part)
                tables.clear()
                self.written_bytes += part.path.stat().st_size
        self.buffered_bytes = self.buffered_rows = 0
        self._file_list.save()

    def discard(self) -> None:
        for kind, tables in self._buffers.items():
            for table in tables if kind in (TEXTS, IMAGES) else ():
                self._stored.remove(table["hash"].to_pylist())
            tables.clear()
        self.buffered_bytes = self.buffered_rows = 0

    def merge(self, closing: bool = False) -> None:
        """Merge like a counter carries, so that a row is rewritten only a few times however long the run.

        When ``closing``, the small files that are left become one, since a reader pays for each file.
        """
        for files in self._mergeable.values():
            try:
                while files and files[-1][0].path.stat().st_size < FINAL_BYTES:
                    if len(files) < FILES_PER_MERGE or files[-FILES_PER_MERGE][1] != files[-1][1]:
                        break
                    self._merge_last(files, FILES_PER_MERGE)
                else:
                    files.clear()
                if closing:
                    totals = accumulate(part.path.stat().st_size for part, _ in reversed(files))
                    if (count := sum(total < CLOSING_BYTES for total in totals)) > 1:
                        self._merge_last(files, count)
            except (OSError, pa.ArrowException):
                # Nothing is lost: these files just stay apart.
                files.clear()
        self._file_list.save()

    def _merge_last(self, files: list[tuple[Part, int]], count: int) -> None:
        sources, level = [part for part, _ in files[-count:]], files[-count][1]
        size = sum(part.path.stat().st_size for part in sources)
        merged = parquet.merge(self._folder, sources)
        files[-count:] = [(merged, level + 1)]
        self._file_list.add(merged, replaces=sources)
        self._stored.mark_read(merged)
        self.written_bytes += merged.path.stat().st_size - size


class _StoredHashes:
    """The hashes of the texts and images that the run has. They are in a temporary file, as there may be millions."""

    def __init__(self, directories: Sequence[Path], attempts: Collection[str], rank: int, ranks: int) -> None:
        self._directories, self._attempts, self._rank, self._ranks = directories, attempts, rank, ranks
        self._has_listed = False
        self._read: set[Part] = set()
        self._database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute("CREATE TABLE stored (hash TEXT PRIMARY KEY) WITHOUT ROWID")

    def add(self, hashes: Iterable[str]) -> list[str]:
        """Returns those that are new."""
        listed = list(hashes)
        if not listed:
            return []
        # Few statements: each gives up the GIL, and then waits for the training thread to return it.
        missing = "SELECT json_group_array(value) FROM json_each(?) WHERE value NOT IN stored"
        try:
            (new,) = self._database.execute(missing, [json.dumps(listed)]).fetchone()
            self._database.execute(_INSERT, [new])
            return json.loads(new)
        except sqlite3.Error:  # no room for the temporary file: storing a text twice does no harm
            return listed

    def remove(self, hashes: Iterable[str]) -> None:
        with suppress(sqlite3.Error):
            self._database.execute(_DELETE, [json.dumps(list(hashes))])

    def mark_read(self, part: Part) -> None:
        """For a file whose hashes have all been through :meth:`add`."""
        if self._ranks <= MAX_SHARING_RANKS:
            self._read.add(part)

    def read_new_files(self) -> None:
        """Learn what earlier attempts have stored, and among few ranks, what the others on this disk have."""
        is_sharing = self._ranks <= MAX_SHARING_RANKS
        if self._has_listed and not is_sharing:
            return
        self._has_listed = True
        with suppress(OSError, pa.ArrowInvalid, sqlite3.Error):  # merged meanwhile; storing a text twice does no harm
            parts = {
                part
                for folder in self._directories
                for part in list_parts(folder)
                if part.attempt in self._attempts and (is_sharing or part.rank % self._ranks == self._rank)
            }
            self._read &= parts
            for part in parts - self._read:
                for table in parquet.read_part(part, ["hash"]):
                    self._database.execute(_INSERT, [json.dumps(table["hash"].to_pylist())])
                self._read.add(part)
