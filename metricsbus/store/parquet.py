"""Writes, merges and cuts the store's Parquet files, with only a few megabytes in memory at a time."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from metricsbus.store.folder import replacing
from metricsbus.store.parts import Part, batch_id
from metricsbus.store.rows import common_schema
from metricsbus.store.structure import storable

#: A reader that wants one row decompresses its whole row group.
ROW_GROUP_BYTES = 4 * 2**20
_ROWS_PER_READ = 64


def write_part(folder: Path, part: Part, schemas: Sequence[pa.Schema], tables: Iterable[pa.Table]) -> None:
    schema = common_schema(schemas)
    with replacing(folder, part.path) as path, path.open("wb") as file:
        with pq.ParquetWriter(file, schema, compression="zstd") as writer:
            for group in _row_groups(tables):
                table = pa.concat_tables([schema.empty_table(), *group], promote_options="default")
                # One batch of long texts can be many times a row group's size.
                pieces = max(table.get_total_buffer_size() // ROW_GROUP_BYTES, 1)
                writer.write_table(table, row_group_size=max(-(-len(table) // pieces), 1))
        # A merge removes its sources next, so this file has to outlast a power cut.
        file.flush()
        os.fsync(file.fileno())


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[list[pa.Table]]:
    group, size = [], 0
    for table in tables:
        group.append(table)
        size += table.get_total_buffer_size()
        if size >= ROW_GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def read_part(part: Part, columns: list[str] | None = None) -> Iterator[pa.Table]:
    with part.path.open("rb") as opened:
        file = pq.ParquetFile(opened, pre_buffer=False)
        for group in range(file.num_row_groups):
            yield file.read_row_group(group, columns, use_threads=False)


def schema_of(part: Part) -> pa.Schema:
    with part.path.open("rb") as file:
        return pq.read_schema(file)


def merge(folder: Path, parts: Sequence[Part]) -> Part:
    """Replace neighbouring files of one rank with one."""
    merged = parts[0].between(parts[0].start, parts[-1].stop, parts[0].directory)
    write_part(folder, merged, list(map(schema_of, parts)), (table for part in parts for table in read_part(part)))
    for part in parts:
        part.path.unlink(missing_ok=True)
    return merged


def copy_batches(folder: Path, source: Part, target: Part) -> None:
    """Write the examples of ``source`` that are in the range of ``target``."""
    start, stop = (batch_id(target.attempt, target.rank, batch) for batch in (target.start, target.stop))
    wanted = (pc.field("example_id") >= start) & (pc.field("example_id") < stop)
    write_part(folder, target, [schema_of(source)], (table.filter(wanted) for table in read_part(source)))


def first_batch_after(step: int, parts: Iterable[Part]) -> int | None:
    for part in parts:
        for table in read_part(part, ["example_id", "step"]):
            if later := table.filter(pc.field("step") > step)["example_id"]:
                return int(later[0].as_py().split("-")[2])
    return None


def find_by_hash(parts: Iterable[Part], hashes: Collection[str]) -> Iterator[pa.Table]:
    """The rows of ``texts/`` or ``images/`` that have these hashes. Of other row groups, only hashes are read."""
    wanted = pa.array([storable(digest) for digest in hashes], pa.string())
    for part in parts:
        if not len(wanted):
            return
        with part.path.open("rb") as opened:
            file = pq.ParquetFile(opened, pre_buffer=False)
            for group in range(file.num_row_groups):
                matches = pc.is_in(file.read_row_group(group, ["hash"], use_threads=False)["hash"], wanted)
                if pc.any(matches).as_py():
                    batches = file.iter_batches(_ROWS_PER_READ, [group], use_threads=False)
                    found = pa.Table.from_batches(one.filter(pc.is_in(one["hash"], wanted)) for one in batches)
                    pa.default_memory_pool().release_unused()  # or the buffers of each row group add up
                    yield found
                    wanted = wanted.filter(pc.invert(pc.is_in(wanted, found["hash"].combine_chunks())))
