"""The adapter for ``AsyncGRPOTrainer``, whose rollouts are made and scored in another process.

The main process takes samples off a queue, drops the stale ones and packs the rest into microbatches. A sample's text
is heard at the queue, and becomes a row once its microbatch has been trained on.
"""

import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from metricsbus.adapters.generic import Generic
from metricsbus.observations.online import Completions, QueuedRollouts
from metricsbus.swapping import Wrapper

Sample = Mapping[str, Any]


class _HeardQueue:
    """Keeps each sample's prompt and completion for as long as its token ids live."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self.texts: dict[int, tuple[Any, Any]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_queue"), name)

    def get(self, *args: Any, **kwargs: Any) -> Any:
        sample = self._queue.get(*args, **kwargs)
        if hasattr(ids := getattr(sample, "input_ids", None), "shape"):
            self.texts[id(ids)] = (getattr(sample, "prompt", None), getattr(sample, "completion", None))
            weakref.finalize(ids, self.texts.pop, id(ids), None)
        return sample


class AsyncGRPO(Generic):
    method = "grpo"
    needs = ("_metrics", "rollout_worker", "_trained_groups")
    reweights = False

    def wrappers(self) -> Mapping[str, Wrapper]:
        self._queue: _HeardQueue | None = None
        #: The samples of each microbatch that has been packed and not yet trained on.
        self._packed: deque[list[Sample]] = deque()
        return {"get_train_dataloader": self._loader, "training_step": self._training_step}

    def _loader(self, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The dataset and the collator are made for this call of ``train``, so they need not be put back."""
        loader = make(*args, **kwargs)
        if self.trainer.accelerator.is_main_process:
            with self._giving_up(QueuedRollouts):
                dataset, collator = self.trainer._rollout_dataset, loader.collate_fn  # noqa: SLF001
                count = collator._log_metrics  # noqa: SLF001

                def hear_packing(*args: Any, **kwargs: Any) -> Any:
                    if QueuedRollouts not in self.failures:
                        self._packed.append(args[1] if args[1:] else kwargs.get("all_examples", []))
                    return count(*args, **kwargs)

                collator._log_metrics = hear_packing  # noqa: SLF001
                dataset.queue = self._queue = _HeardQueue(dataset.queue)
        return loader

    def _training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        if self._queue is not None:
            self._observe(QueuedRollouts, self._rollouts, self._queue.texts)
        return result

    def _rollouts(self, texts: Mapping[int, tuple[Any, Any]]) -> QueuedRollouts:
        samples = self._packed.popleft()
        prompts, completions = zip(*(texts[id(sample["input_ids"])] for sample in samples), strict=True)
        starts = [int(sample["completion_mask"].argmax()) for sample in samples]
        ids, written = (
            [sample[field][start:].tolist() for sample, start in zip(samples, starts, strict=True)]
            for field in ("input_ids", "completion_mask")
        )
        end = self.tokenizer.eos_token_id
        return QueuedRollouts(
            completions=Completions(
                prompts=prompts,
                completions=completions,
                completion_ids=ids,
                truncated=[own[-1] != end for own in ids],
                written=written,
            ),
            groups=[sample["group_id"] for sample in samples],
            totals=[sample["metrics"]["reward_trained"] for sample in samples],
            advantages=[sample["advantage"] for sample in samples],
        )
