"""The sampler's log-probs are not the trainer's, so the updates are off-policy or their weight is thrown away."""

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import CannotCheck, Check, Problem, Threshold
from metricsbus.checks.recent import PATIENCE, Log, RecentLogs
from metricsbus.checks.series import Series, best_run

_KL = 0.02
#: The share of the tokens' weight that the importance correction may take.
_WASTE = 0.3
_ADVICE = "checking the weight sync, the temperature and the server's precision"


def find(evidence: Evidence) -> Problem | None:
    kl, waste = evidence.get("sampler_kl"), evidence.get("sampler_waste")
    if not len(waste):
        waste = evidence.get("sampler_weight").scaled(1, 0)
    if not len(kl) and not len(waste):
        raise CannotCheck("The run has no log-probs from a separate sampler, such as vLLM.")
    if len(high := _above(kl, _KL)):
        finding = f"the sampler's log-probs differ from the trainer's by a KL of {high.mean:.3g} a token"
        advice, numbers, series = _ADVICE, {"kl": high.mean}, kl
    elif len(high := _above(waste, _WASTE)) and waste.between(high.first[0]).mean > _WASTE:
        finding = f"the correction for the sampler's mismatch throws away {high.mean:.0%} of the tokens' weight"
        advice = "vllm_importance_sampling_mode='token_truncate' or 'token_mask', and the same precision in the sampler"
        numbers, series = {"waste": high.mean}, waste
    else:
        return None
    until = None if series.last[-1] - high.last[-1] < PATIENCE else int(high.last[-1])
    explains = ("reward_drop", "eval_falling", "kl_spike") if high.first[0] > series.first[0] else ()
    return Problem("sampler_mismatch", int(high.first[0]), finding, advice, numbers, until=until, explains=explains)


def _above(series: Series, limit: float) -> Series:
    """The logs in which it is above the limit. One step's outlier counts for no more than twice the limit."""
    steps = series.last - series.first + 1
    start, stop = best_run(steps * (series.means.clip(max=2 * limit) - limit))
    is_long = steps[start:stop].sum() >= PATIENCE and (stop - start >= PATIENCE or (start, stop) == (0, len(series)))
    return series[start:stop] if is_long else series[:0]


def _differs(recent: RecentLogs, log: Log, kl: float) -> str | None:
    if recent.holds(log, "sampler/kl", lambda value: value > kl):
        return f"the sampler's log-probs differ from the trainer's by a KL of {log['sampler/kl']:.3g} a token"
    return None


CHECK = Check(
    "sampler_mismatch",
    find,
    ("rollouts",),
    threshold=Threshold("sampler_mismatch", _KL, _differs, _ADVICE, needs_support=False),
)
