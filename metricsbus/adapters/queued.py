"""The adapter for ``AsyncGRPOTrainer``, whose rollouts are made and scored in another process.

The main process takes samples off a queue, drops the stale ones and packs the rest into microbatches. A rollout is
recorded at the queue, and becomes a row once it has been trained on.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from metricsbus.adapters.generic import Generic
from metricsbus.common.swapping import Wrapper
from metricsbus.observations.online import Completions, QueuedRollouts


@dataclass(eq=False)
class _Rollout:
    """It comes as several samples in a row if the chat template rewrites its earlier turns."""

    prompt: Any
    completion: Any
    group: int
    total: float
    advantage: float
    #: The token ids of its first sample, which tell a twin in its group from a later part of itself.
    start: bytes
    ids: list[int] = field(default_factory=list)
    written: list[int] = field(default_factory=list)
    untrained_samples: int = 0

    @classmethod
    def of(cls, sample: Any) -> "_Rollout":
        total, start = sample.metrics["reward_trained"], sample.input_ids.tobytes()
        return cls(sample.prompt, sample.completion, sample.group_id, total, sample.advantage, start)

    def continues(self, earlier: "_Rollout") -> bool:
        return (self.group, self.completion) == (earlier.group, earlier.completion) and self.start != earlier.start

    def add(self, sample: Any) -> None:
        first = int(sample.completion_mask.argmax())
        self.ids += sample.input_ids[first:].tolist()
        self.written += sample.completion_mask[first:].tolist()
        self.untrained_samples += 1


class _ObservedQueue:
    def __init__(self, queue: Any, observe: Callable[[Any], None]) -> None:
        self._queue, self._observe = queue, observe

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_queue"), name)

    def get(self, *args: Any, **kwargs: Any) -> Any:
        self._observe(sample := self._queue.get(*args, **kwargs))
        return sample


class AsyncGRPO(Generic):
    method = "grpo"
    needs = ("_metrics", "rollout_worker", "rollout_queue")
    reweights = False

    def wrappers(self) -> Mapping[str, Wrapper]:
        #: By the id of each sample's token array, for as long as that lives.
        self._by_sample: dict[int, _Rollout] = {}
        self._latest: _Rollout | None = None
        #: For each microbatch that has been packed and not yet trained on, the rollout of each of its samples.
        self._packed: deque[list[_Rollout]] = deque()
        #: Rollouts that the last microbatch had only a part of.
        self._begun: list[_Rollout] = []
        return {"get_train_dataloader": self._loader, "training_step": self._training_step}

    def _loader(self, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The dataset and the collator are made for this call of ``train``, so they need not be put back."""
        loader = make(*args, **kwargs)
        if self.trainer.accelerator.is_main_process:
            with self._giving_up(QueuedRollouts):
                dataset, collator = self.trainer._rollout_dataset, loader.collate_fn  # noqa: SLF001
                pack = collator.torch_call

                def record_packing(examples: Any) -> Any:
                    self._observe(QueuedRollouts, self._note_packed, examples)
                    return pack(examples)

                collator.torch_call = record_packing
                dataset.queue = _ObservedQueue(dataset.queue, lambda x: self._observe(QueuedRollouts, self._note, x))
        return loader

    def _note(self, sample: Any) -> None:
        if isinstance(sample, int):  # the number of a group that the worker has dropped
            return
        rollout = _Rollout.of(sample)
        if self._latest is None or not rollout.continues(self._latest):
            self._latest = rollout
        self._latest.add(sample)
        self._by_sample[id(sample.input_ids)] = self._latest
        weakref.finalize(sample.input_ids, self._by_sample.pop, id(sample.input_ids), None)

    def _note_packed(self, examples: Any) -> None:
        self._packed.append([self._by_sample[id(sample["input_ids"])] for row in examples[0] for sample in row.samples])

    def _training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        if self._packed:
            self._observe(QueuedRollouts, self._trained, self._packed.popleft())
        return result

    def _trained(self, used: list[_Rollout]) -> QueuedRollouts | None:
        for rollout in used:
            rollout.untrained_samples -= 1
        # One that this microbatch did not go on with has had the rest of its samples dropped.
        touched = list(dict.fromkeys([*self._begun, *used]))
        self._begun = [rollout for rollout in touched if rollout.untrained_samples and rollout in used]
        if not (done := [rollout for rollout in touched if rollout not in self._begun]):
            return None
        return QueuedRollouts(
            completions=Completions(
                prompts=[rollout.prompt for rollout in done],
                completions=[rollout.completion for rollout in done],
                completion_ids=[rollout.ids for rollout in done],
                truncated=[rollout.ids[-1] not in self.trainer.eos_token_ids for rollout in done],
                written=[rollout.written for rollout in done],
            ),
            groups=[rollout.group for rollout in done],
            totals=[None if math.isnan(rollout.total) else rollout.total for rollout in done],
            advantages=[rollout.advantage for rollout in done],
        )
