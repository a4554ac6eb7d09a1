"""Which column means what: a short description of each known program's files, and the usual names for any other."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from metricsbus.analysis.importing.files import Row, number_in_name
from metricsbus.analysis.text import excerpt

_USUAL_NAMES = {
    "prompt": ("prompt", "input", "question", "query", "problem", "instruction", "messages"),
    "completion": ("completion", "output", "response", "generation", "messages"),
    "step": ("step", "global_step", "train/global_step", "gen_step"),
    "group": ("group", "group_id"),
    "advantage": ("advantage", "advantages"),
}
#: Columns that are taken to come from the dataset, so that a reward function can be given them again.
_FROM_DATASET = {"gts", "answer", "solution", "ground_truth", "reference", "target", "info"}


@dataclass(frozen=True)
class Form:
    program: str
    prompt: str = "prompt"
    completion: str = "completion"
    step: str | None = "step"
    #: Rows with one value here are a group. With no such column, those with one prompt are.
    group: str | None = None
    advantage: str | None = None
    #: Columns that hold the total reward. The first that a file has is the one that training used.
    totals: tuple[str, ...] = ()
    #: The columns that may be parts of the total. None for all columns of numbers but the ``labels``.
    parts: tuple[str, ...] | None = None
    labels: tuple[str, ...] = ()
    #: A column that tells apart tasks whose prompts have the same text, as when only their pictures differ.
    task: str | None = None
    #: Columns that only repeat others.
    dropped: tuple[str, ...] = ()
    #: Whether the program writes its last batch at every log, also while it trains on that batch again.
    repeats_batches: bool = False
    #: Whether a conversation is flattened into one text, whose turns cannot be counted.
    flattens_chats: bool = True
    #: Whether a row with no step has that in its file's name.
    steps_in_names: bool = False


class FileRow(NamedTuple):
    """A row of any form."""

    where: str
    step: int
    prompt: Any
    completion: Any
    #: The file's name for its group, if it has one.
    group: str | None
    #: For one of verl's sessions, which may have several outputs: its name, and this output's number.
    session: tuple[str, int] | None
    #: All the other columns.
    cells: Row


TRL = Form("TRL", advantage="advantage", repeats_batches=True, flattens_chats=False, steps_in_names=True)
# A reward function's own "score" replaces verl's in a dump. Validation dumps also have the true total, as "reward".
VERL = Form(
    "verl",
    "input",
    "output",
    totals=("reward", "score"),
    labels=("gts", "pred", "uid", "request_id"),
    task="gts",
    steps_in_names=True,
)
SWIFT = Form("ms-swift", advantage="advantages", labels=("entropy", "num_turns", "solution"), repeats_batches=True)
VERIFIERS = Form("verifiers", group="example_id", totals=("reward",), task="example_id", dropped=("metrics",))
OTHER = Form("a table of rollouts", totals=("reward", "score"), parts=())

#: verl's ``uid`` since 0.9: the prompt's id, the session's number and the output's.
VERL_UID = re.compile(r"(.+)_([0-9]+)_([0-9]+)")
VERL_PADDING = re.compile("pad[0-9a-f]{32}")


def form_of(first: Row, files: Sequence[Path], named: Mapping[str, str]) -> Form:
    """From the first row, and the columns that the user ``named``."""
    form = _known_form(first, files[0]) or _usual_form(first, files)
    for role, column in named.items():
        if column not in first:
            raise ValueError(f"--{role}: {files[0]} has no column {column!r}. It has: {_listed(first)}.")
    given: dict[str, Any] = dict(named)
    form = replace(form, **given)
    for role in ("prompt", "completion"):
        if getattr(form, role) not in first:
            raise ValueError(f"{files[0]} has no {role} column; name it with --{role}. It has: {_listed(first)}.")
    step = next((name for name in (form.step, _usual(first, "step")) if name in first), None)
    steps_in_names = form.steps_in_names and number_in_name(files[0]) is not None
    return replace(form, step=step, steps_in_names=steps_in_names)


def is_from_dataset(column: str) -> bool:
    return _folded(column) in _FROM_DATASET


def _known_form(row: Row, file: Path) -> Form | None:
    if {"input", "output"} <= row.keys() and ("gts" in row or file.suffix.lower() == ".jsonl"):
        has_sessions = isinstance(row.get("uid"), str) and VERL_UID.fullmatch(row["uid"])
        return replace(VERL, group="uid" if has_sessions else None)
    if not {"prompt", "completion"} <= row.keys():
        return None
    if {"example_id", "reward"} <= row.keys() and not row.keys().isdisjoint(("metrics", "is_truncated", "task")):
        return replace(VERIFIERS, parts=tuple(row["metrics"]) if isinstance(row.get("metrics"), dict) else ())
    if "advantages" in row:
        return SWIFT
    if "advantage" in row or (file.name.startswith("completions_") and file.suffix == ".parquet"):
        return replace(TRL, advantage="advantage" if "advantage" in row else None)
    return None


def _usual_form(row: Row, files: Sequence[Path]) -> Form:
    found: dict[str, Any] = {role: _usual(row, role) for role in _USUAL_NAMES}
    totals = tuple(name for total in OTHER.totals for name in row if _folded(name) == total)
    # A name such as results_v2 or gpt4 has a number that is no step.
    steps_in_names = all(re.fullmatch(r"(.*step.?)?[0-9]+", file.stem, re.IGNORECASE) for file in files)
    return replace(OTHER, **found, totals=totals, steps_in_names=steps_in_names)


def _usual(row: Row, role: str) -> str | None:
    return next((name for usual in _USUAL_NAMES[role] for name in row if _folded(name) == usual), None)


def _folded(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def _listed(row: Row) -> str:
    return excerpt(", ".join(row), 300)
