"""What a run means, written down by whoever knows it, so that no reader has to guess from names.

Each attempt appends lines to ``journals/<attempt>-facts.jsonl``. A line has only the fields that are news.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from metricsbus.common.weight_change import WeightChange
from metricsbus.store.folder import JOURNALS, Versioned

#: What one example is: a completion in a group, a preference pair, a labelled completion (KTO), or a text to imitate.
Kind = Literal["rollouts", "pairs", "unpaired", "supervised", "other"]
KIND_OF_METHOD: dict[str | None, Kind] = {
    "grpo": "rollouts",
    "rloo": "rollouts",
    "dpo": "pairs",
    "online_dpo": "pairs",
    "reward": "pairs",
    "kto": "unpaired",
    "sft": "supervised",
}

#: A live run writes its heartbeat this often. Seen from another machine, it is dead once the last is this old.
HEARTBEAT_SECONDS, HEARTBEAT_TIMEOUT = 30.0, 300.0


class RewardFunction(msgspec.Struct, frozen=True, omit_defaults=True):
    weight: float = 1.0
    #: A hash of its code.
    fingerprint: str | None = None
    #: The dataset columns that it names.
    columns: tuple[str, ...] = ()


class CorrectRule(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the column ``correct`` means."""

    #: The reward function that must be above 0. None if the total must be, or the user's own function decides.
    function: str | None = None
    #: False if the user did not say, so that the rule is only our guess.
    chosen: bool = False


class DatasetFacts(msgspec.Struct, frozen=True, omit_defaults=True):
    fingerprint: str | None = None
    rows: int | None = None
    #: The pairs that the trainer dropped because their prompt alone fills ``max_length``. They are not in ``rows``.
    dropped: int | None = None


class Evaluation(msgspec.Struct, frozen=True, omit_defaults=True):
    split: str
    #: The step that it was logged at.
    step: int
    #: The step whose weights it measured: an earlier one after ``load_best_model_at_end``. None if that is unknown.
    model_step: int | None
    dataset: DatasetFacts = DatasetFacts()
    #: Whether it is declared to be of the training set.
    of_training_set: bool = False


class Ending(msgspec.Struct, frozen=True, omit_defaults=True):
    #: A run writes one of the first three. The reader works out the others.
    state: Literal["finished", "stopped", "raised", "live", "dead", "unknown"]
    step: int | None = None
    #: The exception's type and its redacted message.
    error: str | None = None


class Heartbeat(Versioned):
    time: float
    #: Together they let a reader on the same machine see at once that the process is gone.
    host: str
    pid: int


class Facts(Versioned):
    kind: Kind | None = None
    #: The algorithm, such as ``grpo``, ``rloo`` or ``online_dpo``.
    method: str | None = None
    rewards: dict[str, RewardFunction] = msgspec.field(default_factory=dict)
    correct: CorrectRule | None = None
    #: False for pairs that are scored without a reference model, as in SimPO.
    has_reference: bool | None = None
    training_set: DatasetFacts | None = None
    #: That of the trainable weights, such as ``float16``.
    dtype: str | None = None
    #: By the label that their examples and logs have in ``evaluation``.
    evaluations: dict[str, Evaluation] = msgspec.field(default_factory=dict)
    #: The folder of each checkpoint, by step: absolute, or relative to ``metricsbus/``, also in ``concurrent/<n>``.
    checkpoints: dict[int, str] = msgspec.field(default_factory=dict)
    #: The sample of the trainable weights at each training log, by step.
    weights: dict[int, WeightChange] = msgspec.field(default_factory=dict)
    ending: Ending | None = None


def facts_path(folder: Path, attempt: str) -> Path:
    return folder / JOURNALS / f"{attempt}-facts.jsonl"


def heartbeat_path(folder: Path, attempt: str) -> Path:
    return folder / JOURNALS / f"{attempt}-heartbeat.json"


def merged(lines: Iterable[Facts], into: Facts) -> Facts:
    """Later lines add to a mapping, and replace any other value."""
    for line in lines:
        for name, value in msgspec.structs.asdict(line).items():
            if isinstance(value, dict):
                getattr(into, name).update(value)
            elif value is not None:
                setattr(into, name, value)
    return into
