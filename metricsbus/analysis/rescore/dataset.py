"""The dataset columns that the user supplies, matched to a run's completions by their prompts."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from metricsbus.analysis.text import excerpt
from metricsbus.text.content import prompt_id

Row = Mapping[str, Any]

#: The trainer keeps these columns from a reward function.
_NOT_PASSED = ("prompt", "completion", "completion_ids")


class Dataset:
    """``given`` is a file, a list of files, or rows such as a ``datasets.Dataset``. Only the run's prompts are kept."""

    def __init__(self, given: Any, prompt_ids: Collection[str]) -> None:
        is_files = isinstance(given, list | tuple) and all(isinstance(one, str | os.PathLike) for one in given)
        #: By prompt, each row's number in its file and its columns.
        self._rows: dict[str, list[tuple[int, Row]]] = defaultdict(list)
        self.columns: dict[str, None] = {}
        digest = hashlib.blake2b(digest_size=8)
        for source in given if is_files else [given]:
            is_file = isinstance(source, str | os.PathLike)
            for number, row in enumerate(_read(Path(source).expanduser()) if is_file else source):
                if not isinstance(row, Mapping) or "prompt" not in row:
                    where = f"row {number + 1} of {source if is_file else 'the dataset'}"
                    raise ValueError(f"{where} has no column 'prompt', by which rows are matched to the run.")
                if (prompt := prompt_id(row["prompt"], row.get("images") or row.get("image"))) in prompt_ids:
                    columns = {name: value for name, value in row.items() if name not in _NOT_PASSED}
                    self._rows[prompt].append((number, columns))
                    self.columns.update(dict.fromkeys(columns))
                    digest.update(msgspec.json.encode(columns, enc_hook=lambda value: type(value).__name__))
        if not self._rows:
            raise ValueError(
                "none of the dataset's prompts is one of the run's. They must be as the trainer got them: after any "
                "map that made them, and with their system prompt."
            )
        self.fingerprint = digest.hexdigest()

    def __contains__(self, prompt: str | None) -> bool:
        return prompt in self._rows

    def ambiguous(self, names: Collection[str]) -> dict[str, set[int]]:
        """The prompts whose rows differ in one of these columns, with the numbers that do pick out one row."""
        found = {}
        for prompt, rows in self._rows.items():
            if any(repr(row.get(name)) != repr(rows[0][1].get(name)) for _, row in rows[1:] for name in names):
                numbers = [number for number, _ in rows]
                found[prompt] = {number for number in numbers if numbers.count(number) == 1}
        return found

    def row(self, prompt: str | None, number: int | None) -> Row | None:
        """Of several rows with this prompt, that with the number that the run recorded."""
        if prompt not in self._rows:
            return None
        rows = self._rows[prompt]
        return next((row for found, row in rows if found == number), rows[0][1])


def _read(path: Path) -> Iterator[Any]:
    if path.suffix not in (".jsonl", ".json", ".parquet"):
        raise ValueError(f"{path} must be a .jsonl, .json or .parquet file, as Dataset.to_json and to_parquet write.")
    try:
        if path.suffix == ".parquet":
            for batch in pq.ParquetFile(path).iter_batches(1000):
                yield from batch.to_pylist()
            return
        with path.open("rb") as file:
            if file.read(1024).lstrip().startswith(b"["):
                yield from msgspec.json.decode(path.read_bytes())
            else:
                file.seek(0)
                yield from (msgspec.json.decode(line) for line in file if line.strip())
    except (msgspec.DecodeError, pa.ArrowInvalid) as error:
        raise ValueError(f"{path} cannot be read: {excerpt(str(error), 200)}") from None
