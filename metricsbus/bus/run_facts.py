"""Tells the record what a run means: its kind, rewards, datasets, evaluations, checkpoints and ending."""

import os
import re
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from metricsbus.bus.dropped_pairs import dropped_pairs
from metricsbus.bus.facts_file import FactsFile, HeartbeatThread
from metricsbus.bus.reward_functions import TrainerReward, is_asynchronous
from metricsbus.bus.settings import Settings
from metricsbus.common.fingerprints import code_fingerprint, dataset_fingerprint
from metricsbus.common.weight_change import WeightChange
from metricsbus.observations import offline, online
from metricsbus.observations.base import Observation
from metricsbus.observations.correct import CorrectError, deciding_function
from metricsbus.store.attempt import Attempt
from metricsbus.store.facts import KIND_OF_METHOD, CorrectRule, DatasetFacts, Ending, Evaluation, RewardFunction
from metricsbus.text.redaction import Redactor

#: For a trainer that reports for itself: the first of these that it has observed names its method.
_METHODS: dict[type, str] = {
    online.OnlinePairs: "online_dpo",
    online.GroupRewards: "grpo",
    online.PolicyUpdate: "grpo",
    online.Completions: "grpo",
    offline.Pairs: "dpo",
    offline.UnscoredPairs: "dpo",
    offline.RatedPairs: "reward",
    offline.Unpaired: "kto",
    offline.Supervised: "sft",
}
_MAX_ERROR_CHARS = 2000


class RunFacts:
    """Only the main process begins an attempt here. On the other ranks, the calls that follow do nothing."""

    def __init__(self, trainer: Callable[[], Any], settings: Settings) -> None:
        self._trainer, self._settings = trainer, settings
        self._attempt: Attempt | None = None
        self._file: FactsFile | None = None
        self._heartbeat: HeartbeatThread | None = None
        #: What has been written of the run as a whole. None in a later evaluation, which leaves that alone.
        self._written: dict[str, Any] | None = None
        #: By the dataset's id, with a reference to tell whether that id is still its own.
        self._datasets: dict[int, tuple[Callable[[], Any], DatasetFacts]] = {}
        #: The evaluations made before any training.
        self._baselines: dict[str, Evaluation] = {}
        self._has_trained = False
        #: The checkpoint that the trainer has loaded since it last trained.
        self.loaded_checkpoint: str | None = None

    def begin(self, attempt: Attempt, method: str | None, rewards: Mapping[str, TrainerReward]) -> None:
        if self._attempt is not None and (self._attempt.id, self._attempt.folder) == (attempt.id, attempt.folder):
            return
        trainer, ancestry = self._trainer(), attempt.manifest.ancestry
        self._attempt, self._file = attempt, FactsFile(attempt)
        self._written = {} if ancestry[-1].trained or len(ancestry) == 1 else None
        if self._written is None:
            return
        described = {
            name: RewardFunction(weight, None if function is None else code_fingerprint(function), columns)
            for name, (function, weight, columns) in rewards.items()
        }
        training_set = msgspec.structs.replace(self._described(trainer.train_dataset), dropped=dropped_pairs(trainer))
        self._update(
            kind=KIND_OF_METHOD.get(method, "other"),
            method=method or _trl_method(trainer),
            training_set=None if trainer.train_dataset is None else training_set,
            dtype=_trainable_dtype(trainer.model),
            rewards=described,
            correct=self._correct_rule(described),
        )

    def begin_training(self, is_resumed: bool) -> None:
        self._has_trained, self.loaded_checkpoint = True, None
        baselines, self._baselines = self._baselines, {}
        if self._attempt is None or self._file is None:
            return
        if baselines and not is_resumed:  # whichever weights they measured, this run starts from them
            self._file.add(evaluations={n: msgspec.structs.replace(x, model_step=0) for n, x in baselines.items()})
        self._stop_heartbeat()
        self._heartbeat = HeartbeatThread(self._attempt)
        self._heartbeat.start()

    def note_observations(self, observations: Sequence[Observation]) -> None:
        if self._written is None:
            return
        if pairs := [x for x in observations if isinstance(x, offline.Pairs | offline.UnscoredPairs)]:
            self._update(has_reference=any(getattr(x, "ref_logps", None) is not None for x in pairs))
        methods = (method for kind, method in _METHODS.items() if any(isinstance(x, kind) for x in observations))
        if self._written["kind"] == "other" and (method := next(methods, None)) is not None:
            self._update(kind=KIND_OF_METHOD[method], method=self._written.get("method") or method)

    def note_reward_weights(self, weights: Mapping[str, float]) -> None:
        """Those of the first rollout, which also shows the functions that could not be found on the trainer."""
        if self._written is not None:
            known = self._written.get("rewards", {})
            rewards = {n: msgspec.structs.replace(known.get(n, RewardFunction()), weight=x) for n, x in weights.items()}
            self._update(rewards=known | rewards, correct=self._correct_rule(rewards))

    def add_evaluation(self, label: str, split: str, dataset: Any) -> None:
        if self._file is None:
            return
        step = self._trainer().state.global_step
        is_declared = not {"train", "training"}.isdisjoint(re.split(r"[\W_]", split))
        evaluation = Evaluation(split, step, self._model_step(), self._described(dataset), is_declared)
        if not self._has_trained:
            self._baselines[label] = evaluation
        self._file.add(evaluations={label: evaluation})

    def add_weights(self, step: int, change: WeightChange) -> None:
        if self._file is not None:
            self._file.add(weights={step: change})

    def add_checkpoint(self, step: int, folder: Path) -> None:
        if self._attempt is None or self._file is None:
            return
        folder = Path(os.path.abspath(folder))
        moves_with_record = folder.is_relative_to(self._attempt.root.parent)
        path = os.path.relpath(folder, self._attempt.root) if moves_with_record else str(folder)
        self._file.add(checkpoints={step: path})

    def end_training(self) -> None:
        trainer = self._trainer()
        step = trainer.state.global_step
        if self._file is not None and self._heartbeat is not None:
            is_early = trainer.control.should_training_stop and step < trainer.state.max_steps
            self._file.add(ending=Ending("stopped" if is_early else "finished", step))
        self._stop_heartbeat()

    def note_error(self, error: BaseException, attempt: Attempt | None) -> None:
        """Any rank may call this. The first error stands, as the other ranks go on to fail for lack of that one."""
        file = self._file or (None if attempt is None else FactsFile(attempt))
        if file is not None and not file.has_ending():
            file.add(ending=Ending("raised", self._trainer().state.global_step, self._error_text(error)))
        self._stop_heartbeat()

    def _stop_heartbeat(self) -> None:
        if self._heartbeat is not None:
            self._heartbeat.stop()
            self._heartbeat = None

    def _update(self, **fields: Any) -> None:
        assert self._written is not None and self._file is not None
        if news := {name: x for name, x in fields.items() if x not in (None, {}, self._written.get(name))}:
            self._written |= news
            self._file.add(**news)
        self._file.flush()

    def _correct_rule(self, rewards: Mapping[str, RewardFunction]) -> CorrectRule | None:
        if is_asynchronous(self._trainer()):
            return CorrectRule()
        with suppress(CorrectError):  # the first rollout raises it, on every rank
            if rewards:
                correct = self._settings.correct
                return CorrectRule(deciding_function(correct, rewards), chosen=correct is not None)
        return None

    def _model_step(self) -> int | None:
        trainer = self._trainer()
        if self.loaded_checkpoint is not None:
            return _step_of(self.loaded_checkpoint, trainer.args.output_dir)
        if self._has_trained or self._written is not None:
            return trainer.state.global_step
        # A new trainer adds to the folder's run, with a model that may be any.
        name = getattr(getattr(trainer.model, "config", None), "name_or_path", "")
        return _step_of(str(name), trainer.args.output_dir)

    def _described(self, dataset: Any) -> DatasetFacts:
        if (cached := self._datasets.get(id(dataset))) is not None and cached[0]() is dataset:
            return cached[1]
        rows = None
        with suppress(Exception):  # a stream has no length
            rows = len(dataset)
        described = DatasetFacts(dataset_fingerprint(dataset), rows)
        with suppress(TypeError):  # a list takes no weak reference, and may change anyway
            self._datasets[id(dataset)] = weakref.ref(dataset), described
        return described

    def _error_text(self, error: BaseException) -> str:
        """A message may quote an example, so a run that is to write no text gets the type alone."""
        name, settings = type(error).__name__, self._settings
        if not settings.max_samples and settings.keep != "text":
            return name
        try:
            message = Redactor(settings.redact)(str(error))[:_MAX_ERROR_CHARS]
        except Exception:  # the user's function
            return name
        return f"{name}: {message}" if message else name


def _trl_method(trainer: Any) -> str | None:
    """TRL's trainers name their method, as in ``ORPO``."""
    name = getattr(type(trainer), "_name", None)
    return re.sub(r"\W+", "_", name.lower()) if isinstance(name, str) and name != "Base" else None


def _trainable_dtype(model: Any) -> str | None:
    """That of most of the weights. ZeRO-3 leaves its parameters empty, so there each counts as one."""
    sizes: Counter[str] = Counter()
    for parameter in model.parameters():
        if parameter.requires_grad:
            sizes[str(parameter.dtype).removeprefix("torch.")] += max(parameter.numel(), 1)
    return max(sizes, key=sizes.__getitem__, default=None)


def _step_of(checkpoint: str, output_dir: str) -> int | None:
    """None unless it is one of this run's checkpoints."""
    path = Path(os.path.realpath(checkpoint))
    match = re.fullmatch(r"checkpoint-(\d+)", path.name)
    return int(match[1]) if match and path.is_relative_to(os.path.realpath(output_dir)) else None
