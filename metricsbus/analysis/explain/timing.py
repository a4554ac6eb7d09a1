"""Where a step's time goes, and the one change most likely to help."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

import pyarrow as pa

from metricsbus.analysis.explain.headline import curves

_PARTS = ("data", "generate", "tools", "weight_sync", "reward", "forward", "backward", "optimizer", "other")
_FUNCTION = "time/rewards/"
_SAMPLER_WEIGHT = "sampling/importance_sampling_ratio/mean"
#: Problems that neither change where the time goes, nor are made worse by a change that saves time.
_UNRELATED_TO_TIME = ("eval_overlap", "reference_differs", "length_bias")
#: If more completions than this reach the cap, a lower one would cut off answers.
_FEW_TRUNCATED = 0.02
#: With a chance of 50% to be right, groups up to this size are all alike one time in four or more.
_SMALL_GROUP = 3


def step_time(
    points: pa.Table,
    config: Mapping[str, Any],
    problems: Sequence[Mapping[str, Any]] = (),
    waste_recurs: bool | None = None,
) -> dict[str, Any] | None:
    """Mean seconds per optimizer step, by part, with the waste and one piece of advice. None if no time was logged.

    ``problems`` are those of ``check``. ``waste_recurs`` says whether the same prompts keep teaching nothing.
    """
    logged = curves(points, f"^(time|waste|throughput)/|^(completions/clipped_ratio|{_SAMPLER_WEIGHT})$").get(
        "train", {}
    )
    if not (steps := sorted(logged.get("time/step", ()))):
        return None
    # A log stands for the steps since the one before. The first holds the warm-up, so it counts only if it is alone.
    weights = {step: step - before for before, step in pairwise(steps)} or {steps[0]: 1}

    def seconds(name: str) -> float:
        return fmean([logged[name].get(step, 0.0) for step in weights], list(weights.values()))

    def share(name: str) -> float | None:
        return fmean(logged[name].values()) if name in logged else None

    waste, sampler_waste = share("waste/token_share"), share("waste/sampler_share")
    if waste is not None and sampler_waste is None and (weight := share(_SAMPLER_WEIGHT)) is not None:
        # Earlier releases did not count the weight that the sampler correction takes away.
        sampler_waste = max(1 - weight, 0.0)
        waste += (1 - waste) * sampler_waste
    ranks = Counter(logged.get("time/slowest_rank", {}).values()).most_common(1)
    time = {
        "step": seconds("time/step"),
        "parts": {part: seconds(f"time/{part}") for part in _PARTS if f"time/{part}" in logged},
        "rewards": {name.removeprefix(_FUNCTION): seconds(name) for name in logged if name.startswith(_FUNCTION)},
        **{
            name: seconds(f"time/{name}") if f"time/{name}" in logged else None for name in ("evaluate", "save", "wait")
        },
        "slowest_rank": int(ranks[0][0]) if ranks else None,
        "waste": waste,
        "sampler_waste": sampler_waste,
    }
    if problem := next((one for one in problems if one["name"] not in _UNRELATED_TO_TIME), None):
        return time | {"advice": f"Fix {problem['name']} first. {problem['advice']}", "problem": problem["name"]}
    padding, truncated = (share(name) or 0.0 for name in ("throughput/padding_share", "completions/clipped_ratio"))
    options = _options(time, config.get("args") or {}, padding, truncated, waste_recurs)
    return time | {"advice": max(options, key=lambda option: option[0])[1], "problem": None}


def _options(
    time: Mapping[str, Any], args: Mapping[str, Any], padding: float, truncated: float, waste_recurs: bool | None
) -> Iterator[tuple[float, str]]:
    """Each change, after a rough guess at the seconds it would save. The guesses only rank the changes."""
    parts = dict.fromkeys(_PARTS, 0.0) | time["parts"]
    passes = parts["forward"] + parts["backward"]

    def takes(what: str, seconds: float) -> str:
        return f"{what} takes {seconds / (time['step'] or 1):.0%} of a step"

    loading = takes("Loading data", parts["data"])
    yield 0.9 * parts["data"], f"{loading}: raise dataloader_num_workers, or prepare the rows ahead."
    generating = takes("Generating", parts["generate"])
    or_lower_cap = ", or lower max_completion_length" if truncated <= _FEW_TRUNCATED else ""
    if args.get("use_vllm") or args.get("vllm_server_base_url"):
        yield 0.4 * parts["generate"], f"{generating}: give vLLM more GPUs{or_lower_cap}."
    elif args.get("use_cpu"):
        yield 0.6 * parts["generate"], f"{generating}: generate on a GPU with vLLM{or_lower_cap}."
    else:
        yield 0.7 * parts["generate"], f"{generating}: generate with vLLM{or_lower_cap}."
    name, slowest = max(time["rewards"].items(), key=lambda item: item[1], default=(None, parts["reward"]))
    scoring = takes(f"The reward function {name}" if name else "Scoring", slowest)
    yield 0.8 * slowest, f"{scoring}: score completions in parallel, make it async, or cache its results."
    yield 0.7 * parts["tools"], f"{takes('Calling tools', parts['tools'])}: make them async, or cache their results."
    syncing = takes("Sending weights to the sampler", parts["weight_sync"])
    yield 0.6 * parts["weight_sync"], f"{syncing}: raise steps_per_generation, or train a LoRA adapter."
    optimizing = takes("The optimizer", parts["optimizer"])
    yield 0.6 * parts["optimizer"], f"{optimizing}: raise gradient_accumulation_steps, or use a fused optimizer."
    outside = takes("Work outside the timed parts", parts["other"])
    yield 0.5 * parts["other"], f"{outside}: look at your callbacks, and raise logging_steps."
    passing = takes("Running the model forward and backward", passes)
    yield padding * passes, f"{passing}, and {padding:.0%} of it is padding: batch by length, or use padding_free."
    if args.get("gradient_checkpointing"):
        yield 0.25 * passes, f"{passing}: turn gradient_checkpointing off if memory allows."
    yield 0.2 * passes, f"{passing}: try a larger batch on each device, or a LoRA adapter."
    if (waste := time["waste"]) and (advice := _against_waste(time, args, truncated, waste_recurs)):
        yield 0.8 * waste * (parts["generate"] + passes), f"{waste:.0%} of generated tokens teach nothing: {advice}."
    if wait := time["wait"]:
        waiting = takes(f"Waiting for rank {time['slowest_rank']}", wait)
        yield wait, f"{waiting}: check its device and its share of the tokens."
    for name, what, setting in (("evaluate", "Evaluation", "eval_steps"), ("save", "Saving", "save_steps")):
        if added := time[name]:
            yield 0.5 * added, f"{what} adds {added / (time['step'] or 1):.0%} to the training time: raise {setting}."


def _against_waste(
    time: Mapping[str, Any], args: Mapping[str, Any], truncated: float, waste_recurs: bool | None
) -> str | None:
    if (time["sampler_waste"] or 0) > time["waste"] / 2:
        if str(args.get("vllm_importance_sampling_mode")).startswith("token"):
            return "the sampler correction takes their weight, so check the weight sync and the sampler's precision"
        return 'the sampler correction takes their weight, so set vllm_importance_sampling_mode="token_truncate"'
    if args.get("mask_truncated_completions") and truncated > time["waste"] / 2:
        return "truncated completions are masked, so raise max_completion_length, or reward shorter ones"
    if (size := args.get("num_generations")) and size <= _SMALL_GROUP:
        return f"groups of {size} are often all alike by chance, so raise num_generations"
    if waste_recurs is None:
        return "`metricsbus prompts` shows whether some prompts are always or never solved"
    return (
        "drop the prompts that are always or never solved, which `metricsbus prompts` lists" if waste_recurs else None
    )
