"""Tells the clock which part of a step a trainer is in."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from accelerate.utils import operations

from metricsbus.common.swapping import Wrapper, wrapped
from metricsbus.observations.timing import FUNCTION, SYNC
from metricsbus.recording.clock import Clock

#: For each part of a step, the methods that do it in Trainer and in TRL's trainers.
_TRAINERS = {
    "data": ("get_batch_samples",),
    "generate": ("_generate", "_generate_single_turn", "_generate_vllm"),
    "tools": ("_tool_call_loop",),
    "weight_sync": ("_move_model_to_vllm", "_sync_weight"),
    "reward": ("_calculate_rewards", "_calculate_rewards_from_functions"),
    "forward": ("compute_loss", "_get_per_token_logps_and_entropies", "_forward"),
    "evaluate": ("_evaluate",),
    "save": ("_save_checkpoint",),
}
#: Before 0.24, TRL's GRPO has no method that only generates, but its profiler knows these names.
_GENERATING = ("transformers.generate", "transformers.generate_batch", "vLLM.generate")
_ACCELERATORS = {"backward": ("backward",), "optimizer": ("clip_grad_norm_",)}


@contextmanager
def timing(trainer: Any, clock: Callable[[], Clock]) -> Iterator[None]:
    """``clock`` gives the clock of whatever is running: training, or an evaluation within it."""

    def timed(span: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with clock().span(span):
            return method(*args, **kwargs)

    def spans(methods: Mapping[str, tuple[str, ...]]) -> dict[str, Wrapper]:
        return {name: partial(timed, span) for span, names in methods.items() for name in names}

    def before_optimizer(event: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        control = event(*args, **kwargs)
        clock().start("optimizer")
        return control

    def after_optimizer(event: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        clock().stop("optimizer")
        return event(*args, **kwargs)

    def profiled(make: Callable[..., Any], owner: Any, name: str) -> Any:
        """TRL names each reward function and its weight sync to its own profiler."""
        context = make(owner, name)
        if owner is trainer and name == "sync_weights":
            return _both(clock().span("weight_sync"), context)
        if owner is trainer and name in _GENERATING:
            return _both(clock().span("generate"), context)
        if owner is trainer and name in getattr(trainer, "reward_func_names", ()):
            return _both(clock().span(FUNCTION + name), context)
        return context

    with ExitStack() as stack:
        wrap = stack.enter_context
        wrap(wrapped(trainer, **spans(_TRAINERS)))
        wrap(wrapped(trainer.accelerator, **spans(_ACCELERATORS)))
        wrap(
            wrapped(trainer.callback_handler, on_pre_optimizer_step=before_optimizer, on_optimizer_step=after_optimizer)
        )
        for module in {sys.modules.get(cls.__module__) for cls in type(trainer).__mro__} - {None}:
            wrap(wrapped(module, profiling_context=profiled))
        if trainer.accelerator.num_processes > 1:
            wrap(wrapped(operations, **spans({SYNC: ("_gpu_gather", "_gpu_gather_object")})))
            wrap(wrapped(trainer.accelerator, **spans({SYNC: ("reduce",)})))
            wrap(wrapped(trainer.model_wrapped, **spans({SYNC: ("_distributed_broadcast_coalesced",)})))
        yield


@contextmanager
def _both(ours: Any, theirs: Any) -> Iterator[Any]:
    with ours, theirs as entered:
        yield entered
