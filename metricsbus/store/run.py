"""Reads a run of any format, finished or not, and writes a whole run at once."""

import os
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from metricsbus.common.entry import Entry, Example
from metricsbus.common.notices import Notices
from metricsbus.store import folder as names
from metricsbus.store import journal, lines
from metricsbus.store.parts import list_parts, without_merged
from metricsbus.store.points import keys_of, read_points
from metricsbus.store.structure import storable, unpack
from metricsbus.text.content import Content

if TYPE_CHECKING:
    import duckdb
    import pyarrow

    from metricsbus.store.view import ViewColumn

#: Added to the splits of a script that only evaluated, in a folder that held a run already. Its step is 0 whatever
#: model it loaded, so under the split's own name it would pass for the run's baseline.
LATER = " (later)"
_ROWS_A_BATCH = 1000


class Log(NamedTuple):
    id: str
    #: Without ``samples``. A value that was not finite is None.
    entry: Entry
    #: The ``evaluation`` of the log's examples, where that is known.
    evaluation: str | None


class SampledTable(NamedTuple):
    """The rows sampled for one log."""

    log: str
    step: int
    split: str
    time: float
    rows: list[dict[str, Any]]


class Run:
    """Each call reads the files as they are then. Open the run again to follow a resume."""

    def __init__(self, folder: Path, mark_later: bool = True) -> None:
        manifest = names.read_manifest(folder)
        if manifest is not None:
            names.check_format(folder / names.MANIFEST, manifest.format)
        self.folder = folder
        whole = Path(os.path.abspath(folder))
        self.name = (whole.parent if whole.name == names.FOLDER else whole).name
        #: Empty in format 1.
        self.config: dict[str, Any] = manifest.config if manifest else {}
        self._ancestry = manifest.ancestry if manifest else None
        later = [link.attempt for link in (self._ancestry or ())[1:] if mark_later and not link.trained]
        self._suffixes = dict.fromkeys(later, LATER)
        self._notices = Notices()

    def read(self, file: str, shape: type[lines.Line]) -> Iterator[lines.Line]:
        """The lines of one of the record's files, as they were logged."""
        return (line for line, _ in lines.read_lines(self.folder / file, shape, self._notices))

    def _suffix(self, log: str) -> str:
        return self._suffixes.get(lines.attempt_of(log), "")

    def points(self) -> "pyarrow.Table":
        """A row for each number, in the order logged.

        The columns are ``step``, ``split``, ``key`` (with its slice, without its prefix), ``name``, ``slice_column``
        and ``slice_value`` (empty if it is no slice), ``value`` (NaN if it was not finite), ``count`` (null if
        metricsbus did not compute the value), ``exactness``, ``time`` and ``log`` (an id). Text is dictionary-encoded.
        """
        import numpy as np
        import pyarrow as pa

        points = read_points(self.read(names.METRICS, lines.NumbersLine))

        def labels(texts: Iterable[str], index: np.ndarray) -> "pyarrow.Array":
            return pa.array(map(storable, texts), pa.string()).dictionary_encode().take(index)

        keys, series, log = [key for key, _ in points.series], points.series_index, points.log_index
        splits, split_index = [key.split for key in keys], series
        if self._suffixes:
            is_later = np.array([bool(self._suffix(log_id)) for log_id in points.log_ids], dtype=bool)
            splits, split_index = splits + [split + LATER for split in splits], series + len(keys) * is_later[log]
        return pa.table(
            {
                "step": points.steps[log],
                "split": labels(splits, split_index),
                "key": labels((key.unprefixed for key in keys), series),
                "name": labels((key.name for key in keys), series),
                "slice_column": labels((key.column for key in keys), series),
                "slice_value": labels((key.value for key in keys), series),
                "value": points.value,
                "count": pa.array(points.count, mask=np.isnan(points.count)),
                "exactness": labels((mark for _, mark in points.series), series),
                "time": points.times[log],
                "log": labels(points.log_ids, log),
            }
        )

    def logs(self) -> Iterator[Log]:
        """Each log with its histograms and alerts. ``entry.key(logged)`` gives a key's split, name and slice."""
        for line in self.read(names.METRICS, lines.WholeLine):
            log, logged = line.log_id or lines.format_1_log_id(line), line.metrics | line.histograms
            fields = {name: getattr(line, name) for name in ("metrics", "counts", "exactness", "histograms", "alerts")}
            entry = Entry(step=line.step, split=line.split, time=line.time, keys=keys_of(line, logged), **fields)
            if suffix := self._suffix(log):
                keys = {name: entry.key(name) for name in logged}
                keys = {name: type(key)(key.split + suffix, *key[1:]) for name, key in keys.items()}
                entry = replace(entry, split=entry.split + suffix, keys=keys)
            yield Log(log, entry, line.evaluation)

    def samples(self, logs: Collection[str] | None = None) -> Iterator[SampledTable]:
        """The sampled tables in the order logged: all of them, or those of some logs. They are a biased subset."""

        def table_of(item: tuple[lines.Head, bytes]) -> tuple[str, int, str, float]:
            line, raw = item
            log = lines.log_id_in(raw) or lines.format_1_log_id(line)
            return log, line.step, line.split + self._suffix(log), line.time

        def is_wanted(raw: bytes) -> bool:
            return logs is None or (log := lines.log_id_in(raw)) is None or log in logs

        found = lines.read_lines(self.folder / names.SAMPLES, lines.Head, self._notices, is_wanted)
        for head, group in groupby(found, table_of):
            if logs is None or head[0] in logs:
                yield SampledTable(*head, [lines.cells_in(raw) for _, raw in group])

    @property
    def has_examples(self) -> bool:
        attempts = {part.attempt for part in list_parts(self.folder / names.EXAMPLES)}
        return bool(attempts if self._ancestry is None else attempts & {link.attempt for link in self._ancestry})

    def gaps(self) -> list[str]:
        """Sentences on what the run lacks: a rank's files, lost rows or logs, text past the budget, or any examples."""
        sentences = journal.gaps(self.folder, self._ancestry or ())
        if self.has_examples:
            if self._ancestry and self._ancestry[0].attempt == names.FORMAT_1:
                sentences.append("The run began under an earlier release of metricsbus, which kept no examples.")
        elif self._ancestry is None:
            sentences.append("This run kept no examples: it was made by an earlier release of metricsbus.")
        elif self.config.get("keep", "text") is None:
            sentences.append('This run kept no examples. To keep them, train with MetricsBus(keep="text").')
        else:
            sentences.append("This run has kept no examples so far.")
        return sentences

    def connect(self) -> "duckdb.DuckDBPyConnection":
        """A new DuckDB connection with the view ``examples``. See :meth:`connect_with_columns`."""
        return self.connect_with_columns()[0]

    def connect_with_columns(self) -> "tuple[duckdb.DuckDBPyConnection, list[ViewColumn]]":
        """A new DuckDB connection with the view ``examples``, and a description of the cells' columns in it.

        The view has the rows that are on disk now, in no fixed order, and stays readable while training merges files.
        Connect again to see newer rows. Keep the connection itself for as long as you use a cursor of it.

        - ``example_id`` (text that is safe in a URL and never changes; ``ORDER BY step, example_id`` is the order
          seen), ``step``, ``split``, ``evaluation``, ``prompt_id`` and ``dataset_row`` are always there.
        - Each cell that any example has is a column under its name: BOOLEAN, BIGINT, DOUBLE, or VARCHAR. Content is its
          plain text, and NULL where no text was kept. A name that is taken, whatever its case, gets ``_2``.
        - A column of Content has ``<name>/structure`` beside it, NULL for plain text. Give both to :meth:`content`.
        - A column of mixed types or huge integers is VARCHAR, and has its exact values in ``<name>/json``.

        Dataset text such as ``prompt`` is joined in from other files, so select it only for the rows that need it.
        """
        from metricsbus.store.view import connect

        return connect(self.folder, self._ancestry, self._suffixes)

    def content(self, text: str, structure: str | None) -> Content:
        """A cell of the view with its messages, spans and images. ``structure.unpack`` leaves the images on disk."""
        content, hashes = unpack(text, structure)
        return replace(content, images=self._images(hashes))

    def image(self, digest: str) -> bytes:
        """A JPEG thumbnail. Raises KeyError if the run has none with this hash."""
        return self._images([digest])[digest]

    def _images(self, hashes: Collection[str]) -> dict[str, bytes]:
        from metricsbus.store.parquet import find_images

        while hashes:
            parts = without_merged(list_parts(self.folder / names.IMAGES))
            try:
                found = find_images(parts, hashes)
                return {digest: found[digest] for digest in hashes if digest in found}
            except FileNotFoundError:
                if parts == without_merged(list_parts(self.folder / names.IMAGES)):
                    raise
        return {}


def find_record(path: str | os.PathLike[str]) -> Path:
    """The folder of the record, given that folder or the ``output_dir`` that holds it."""
    given = Path(path).expanduser()
    for folder in (given / names.FOLDER, given):
        files = [folder / name for name in (names.METRICS, names.SAMPLES) if (folder / name).is_file()]
        manifest = names.read_manifest(folder)
        if (manifest and manifest.ancestry) or (folder.name == names.FOLDER and (files or manifest)):
            return folder
        # Other tools write a metrics.jsonl too, so a folder of another name must hold a line of ours.
        if any(next(lines.read_lines(file, lines.Head, Notices()), None) for file in files):
            return folder
    raise FileNotFoundError(
        f"no metricsbus record in {given}: looked for {given / names.FOLDER / names.METRICS} and "
        f"{given / names.METRICS}. Give the output_dir of a run that has logged with a MetricsBus."
    )


def open_run(path: str | os.PathLike[str]) -> Run:
    """``path`` is a run's ``output_dir`` or its ``metricsbus`` folder."""
    return Run(find_record(path))


def write_run(
    path: str | os.PathLike[str], config: Mapping[str, Any], entries: Iterable[Entry], examples: Iterable[Example]
) -> Run:
    """Write ``<path>/metricsbus``, all or nothing. Raises FileExistsError if it is there already.

    ``examples`` is read to its end, then ``entries``, then ``config``. The first two may be generators of any length.
    """
    from metricsbus.store.shard import Shard

    target = Path(path).expanduser() / names.FOLDER
    if target.exists():
        raise FileExistsError(f"{target} exists already; choose another folder.")
    created = [folder for folder in target.parents if not folder.exists()]
    draft, attempt = target.with_name(f".{names.FOLDER}-{secrets.token_hex(4)}"), names.new_attempt_id()
    try:
        draft.mkdir(parents=True)
        shard, remaining = Shard(draft, attempt, 0, {attempt}), iter(examples)
        for number, batch in enumerate(iter(lambda: list(islice(remaining, _ROWS_A_BATCH)), [])):
            shard.add({number: batch})
            if shard.is_full:
                shard.flush()
        shard.flush()
        with (draft / names.METRICS).open("wb") as metrics, (draft / names.SAMPLES).open("wb") as samples:
            for number, entry in enumerate(entries):
                line, rows = lines.encode_entry(entry, lines.log_id(attempt, number))
                metrics.write(line)
                samples.write(rows)
        lines.write_manifest(draft, names.Manifest((names.Link(attempt),), dict(config)))
        draft.rename(target)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            for folder in created:
                folder.rmdir()
        raise
    return Run(target)
