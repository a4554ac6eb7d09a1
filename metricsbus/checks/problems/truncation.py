"""Many completions are cut off before they end, so their rewards say little about their answers."""

import statistics

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import Check, Problem, Remark, Threshold
from metricsbus.checks.recent import Log, RecentLogs
from metricsbus.checks.series import high_stretch
from metricsbus.checks.stored import literal

#: A share of cut completions that is only a few long ones, and the least that is a problem.
_USUAL, _LEAST = 0.1, 0.2
_RISEN = "reading the cut completions: if they ramble, make sure that length does not pay; if not, raise the length cap"


def find(evidence: Evidence) -> Problem | Remark | None:
    cut = evidence.need("cut", "which completions were cut off")
    if (stretch := high_stretch(cut, _USUAL, _LEAST, evidence.setting.group_size)) is None:
        if cut.units and cut.mean >= _LEAST:
            return Remark(
                f"{cut.mean:.0%} of the training completions are cut off, but there are too few to rule out chance. "
                "Read some, or train a few steps more."
            )
        return None
    cap = evidence.arg("max_completion_length")
    at_cap = "at the length cap" if cap is None else f"at the cap of {cap} tokens"
    explains = {"no_signal"}
    if stretch.before is not None:
        finding = f"the share cut off {at_cap} has risen from {stretch.before:.0%} to {stretch.share:.0%}"
        advice = _RISEN
        explains |= {"reward_drop", "eval_falling"}
    elif stretch.share >= 0.98:
        finding, advice = _never_ending(evidence, at_cap, stretch.share)
    else:
        finding = f"{stretch.share:.0%} of the completions are cut off {at_cap}, from the first step"
        advice = "a higher max_completion_length, or a prompt that asks for shorter answers"
    if stretch.share >= 0.8:
        explains |= {"reward_constant", "answer_unpaid"}
    is_cut = (
        "false" if evidence.stored is None else f"{literal(evidence.stored.examples.text('finish_reason'))} = 'length'"
    )
    examples = evidence.examples(is_cut, stretch.step, stretch.until)
    numbers = {"share": stretch.share, "before": stretch.before, "cap": cap}
    return Problem("truncation", stretch.step, finding, advice, numbers, examples, stretch.until, explains=explains)


def _never_ending(evidence: Evidence, at_cap: str, share: float) -> tuple[str, str]:
    finding = f"{'no' if share == 1 else 'almost no'} completion ever ends: {share:.1%} are cut off {at_cap}"
    tokenizer, model = (evidence.setting.end_tokens.get(name) for name in ("tokenizer", "model"))
    if model and tokenizer not in model:
        finding += f", and the tokenizer's end token ({tokenizer}) is not the model's ({', '.join(map(str, model))})"
        return finding, "setting the tokenizer's eos_token to the one that the model writes"
    return finding, (
        "reading a few: if they go on past their answer, the tokenizer's end token is not the one that the model "
        "writes; if they stop short of it, raise max_completion_length"
    )


def _has_risen(recent: RecentLogs, log: Log, rise: float) -> str | None:
    if (key := "completions/clipped_ratio") not in log:
        return None
    before = min(recent.first[key], statistics.median(recent.recent[key]))
    if recent.holds(log, key, lambda value: value > before + rise):
        return f"the share of truncated completions has risen from {before:.0%} to {log[key]:.0%}"
    return None


CHECK = Check("truncation", find, ("rollouts",), threshold=Threshold("truncation", 0.25, _has_risen, _RISEN))
