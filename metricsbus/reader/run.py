"""A run of any format, finished or not: what it is, what it holds and what it lacks."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from metricsbus.common.entry import Entry
from metricsbus.common.notices import Notices
from metricsbus.reader.examples import Examples
from metricsbus.reader.files import Files, list_files
from metricsbus.reader.meaning import LATER, Meaning
from metricsbus.reader.points import read_points
from metricsbus.reader.upgrade import keys_of
from metricsbus.store import folder as names
from metricsbus.store import journal, lines
from metricsbus.store.forwarding import current_folder
from metricsbus.store.parquet import find_by_hash
from metricsbus.store.parts import list_parts, without_merged
from metricsbus.store.structure import storable, unpack
from metricsbus.text.content import Content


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


class Run(Meaning):
    """Logs and examples are read as they are at each call. Open the run again to follow its facts, or a resume."""

    def _suffix(self, log: str) -> str:
        return self.split_suffixes.get(lines.attempt_of(log), "")

    def points(self) -> pa.Table:
        """A row for each number, in the order logged.

        The columns are ``step``, ``split``, ``key`` (with its slice, without its prefix), ``name``, ``slice_column``
        and ``slice_value`` (empty if it is no slice), ``value`` (NaN if it was not finite), ``count`` (null if
        metricsbus did not compute the value), ``exactness``, ``time`` and ``log`` (an id). Text is dictionary-encoded.
        """
        points = read_points(self.read(names.METRICS, lines.NumbersLine))

        def labels(texts: Iterable[str], index: np.ndarray) -> pa.Array:
            return pa.array(map(storable, texts), pa.string()).dictionary_encode().take(index)

        keys, series, log = [key for key, _ in points.series], points.series_index, points.log_index
        splits, split_index = [key.split for key in keys], series
        if self.split_suffixes:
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

    def alerts(self) -> list[dict[str, Any]]:
        """Each has its ``split``, ``time`` and ``step``: its example's if it is about one, and else its log's."""
        logged = self.read(names.METRICS, lines.AlertsLine)
        return [
            {"step": line.step, **alert, "split": line.split, "time": line.time}
            for line in logged
            for alert in line.alerts
        ]

    @property
    def has_examples(self) -> bool:
        return bool(self.files.examples)

    def examples(self) -> Examples:
        """Those on disk now. In a run that has none, the view is empty."""
        self.files = list_files(self.folder, self.ancestry)
        return Examples(self, self.files, self._list_again)

    def require_examples(self) -> Examples:
        """Raises ValueError, with the reason, if the run has none."""
        if not self.has_examples:
            raise ValueError(f"{self.name}: {' '.join(self.gaps())}")
        return self.examples()

    def _list_again(self, before: Files) -> Files:
        """After a query has failed. If no file has been merged meanwhile, one of them is damaged."""
        files = list_files(self.folder, self.ancestry, before.ends)
        if (files.examples, files.texts) == (before.examples, before.texts) or files.gaps != before.gaps:
            files = list_files(self.folder, self.ancestry, before.ends, verify=True)
        self.files = files
        return files

    def table_gaps(self) -> list[str]:
        """Sentences on what the disk budget kept out of the sampled tables."""
        return journal.table_gaps(self.folder, self.ancestry or ())

    @property
    def _has_logged(self) -> bool:
        """A run that has only begun has examples, but no logs yet."""
        return self.ending.state in ("finished", "stopped") or bool(self.weights)

    def gaps(self) -> list[str]:
        """Sentences on what the run lacks. Ask after reading it, since some damage shows only then."""
        ancestry: Sequence[names.Link] = self.ancestry or ()
        sentences = [*journal.gaps(self.folder, ancestry), *self.files.gaps]
        is_format_1 = self.ancestry is None and not (self.folder / names.JOURNALS).is_dir()
        if self.ancestry is None and not is_format_1:
            sentences.append(f"{self.folder / names.MANIFEST} is missing or damaged, so its settings are unknown.")
        if self.has_examples:
            if ancestry and ancestry[0].attempt == names.FORMAT_1:
                sentences.append("The run began under an earlier release of metricsbus, which kept no examples.")
            if not (self.folder / names.METRICS).is_file() and self._has_logged:
                sentences.append(f"{self.folder / names.METRICS} is missing, so the run has no logs.")
        elif is_format_1:
            sentences.append("This run kept no examples: it was made by an earlier release of metricsbus.")
        elif self.config.get("keep", "text") is None:
            sentences.append('This run kept no examples. To keep them, train with MetricsBus(keep="text").')
        elif not self.files.gaps:
            sentences.append("This run has kept no examples so far.")
        return sentences

    def content(self, text: str, structure: str | None) -> Content:
        """A cell of the view with its messages, spans and images. ``structure.unpack`` leaves the images on disk."""
        content, hashes = unpack(text, structure)
        return replace(content, images=self._images(hashes))

    def image(self, digest: str) -> bytes:
        """A JPEG thumbnail. Raises KeyError if the run has none with this hash."""
        return self._images([digest])[digest]

    def _images(self, hashes: Collection[str]) -> dict[str, bytes]:
        while hashes:
            parts = without_merged(list_parts(self.folder / names.IMAGES))
            try:
                found = {row["hash"]: row["jpeg"] for rows in find_by_hash(parts, hashes) for row in rows.to_pylist()}
                return {digest: found[digest] for digest in hashes if digest in found}
            except FileNotFoundError:
                if parts == without_merged(list_parts(self.folder / names.IMAGES)):
                    raise
            except (pa.ArrowException, OSError) as error:
                self._notices.warn("images", f"a file in {self.folder / names.IMAGES} is damaged ({error}).")
                break
        return {}


def find_record(path: str | os.PathLike[str]) -> Path:
    """The folder of the record, given that folder or the ``output_dir`` that holds it."""
    given = Path(path).expanduser()
    for folder in (given / names.FOLDER, given):
        files = [folder / name for name in (names.METRICS, names.SAMPLES) if (folder / name).is_file()]
        manifest = names.read_manifest(folder)
        has_any = files or manifest or (folder / names.EXAMPLES).is_dir()
        if (manifest and manifest.ancestry) or (folder.name == names.FOLDER and has_any):
            return current_folder(folder)
        # Other tools write a metrics.jsonl too, so a folder of another name must hold a line of ours.
        if any(next(lines.read_lines(file, lines.Head, Notices()), None) for file in files):
            return current_folder(folder)
    raise FileNotFoundError(
        f"no metricsbus record in {given}: looked for {given / names.FOLDER / names.METRICS} and "
        f"{given / names.METRICS}. Give the output_dir of a run that has logged with a MetricsBus, "
        "or its directory= if it had one."
    )


def open_run(path: str | os.PathLike[str]) -> Run:
    """``path`` is a run's ``output_dir`` or its ``metricsbus`` folder."""
    return Run(find_record(path))
