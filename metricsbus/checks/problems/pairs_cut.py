"""``max_length`` cuts pairs before their sides differ, or makes the trainer drop them. Such pairs teach nothing."""

from metricsbus.checks.evidence import Evidence
from metricsbus.checks.problem import Check, Problem
from metricsbus.checks.series import divergence
from metricsbus.checks.stored import literal

#: A share that is only a few long pairs, and the least that is a problem.
_USUAL, _LEAST = 0.03, 0.1


def find(evidence: Evidence) -> Problem | None:
    setting, limit = evidence.setting, evidence.arg("max_length")
    if setting.args and limit is None:
        return None
    dropped = setting.dropped or 0
    dropped_share = dropped / (dropped + setting.rows) if setting.rows else 0.0
    cut = evidence.get("sides_cut") if dropped else evidence.need("sides_cut", "which pairs were cut")
    cut_share = cut.mean if cut.mean > _USUAL and cut.units * divergence(cut.mean, _USUAL) >= 5 else 0.0
    lost = dropped_share + (1 - dropped_share) * cut_share
    if lost < _LEAST:
        return None
    parts = []
    if cut_share:
        parts.append(f"ends {cut_share:.0%} of the pairs before their two sides differ")
    if dropped:
        parts.append(f"made the trainer drop {dropped:,} pairs ({dropped_share:.0%}), whose prompt alone fills it")
    explains = ("no_gradient", "not_moving") if cut_share > 0.5 else ()
    return Problem(
        "pairs_cut",
        1,
        f"max_length={limit} {' and '.join(parts)}, so those teach nothing",
        "a higher max_length or None, or shorter prompts",
        {"max_length": limit, "cut_share": cut_share, "dropped": dropped},
        evidence.examples(literal(evidence.stored.sides_cut), 1) if evidence.stored else (),
        explains=explains,
    )


CHECK = Check("pairs_cut", find, ("pairs",))
