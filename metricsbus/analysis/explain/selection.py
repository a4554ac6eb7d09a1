"""Which of ``explain``'s findings lead and which are folded away, on the screen and in the viewer alike."""

from metricsbus.analysis.explain.wording import Result


def changes_of(result: Result) -> tuple[list[Result], list[Result]]:
    """The changes to show, and those that only restate that more answers became right."""
    # An evaluation that shows what training already showed is no news.
    by_habit: dict[tuple[str, str], Result] = {}
    for change in result["changes"]:
        by_habit.setdefault((change["pattern"], change["direction"]), change)
    shown = [change for change in by_habit.values() if not change["restates_right"]]
    # A wrecked model changes many phrases, which must not crowd out a change in its length or its tool use.
    later = [change for change in shown if change["kind"] == "phrase"][2:]
    folded = [change for change in by_habit.values() if change["restates_right"]]
    return [*(change for change in shown if change not in later), *later], folded


def paid_of(result: Result) -> tuple[list[Result], list[Result], list[Result]]:
    """What is paid for, what is penalised, and what only restates being right. Of pairs, what separates the sides."""
    if pairs := result["pairs"]:
        return [*result["patterns"], *pairs["rejected_patterns"]], [], []
    in_slices = {finding["pattern"] for finding in result["slice_patterns"]}
    paid = [*result["slice_patterns"], *(one for one in result["patterns"] if one["pattern"] not in in_slices)]
    return (
        [one for one in paid if not _is_folded(one)],
        [one for one in result["penalised"] if not _is_folded(one)],
        [one for one in (*paid, *result["penalised"]) if _is_folded(one)],
    )


def _is_folded(finding: Result) -> bool:
    """Whether a paid or penalised pattern only restates being right, and shows no sign of being a loophole."""
    spreads = "elsewhere" in finding and finding["elsewhere"]["rises_from"] is not None
    # Listing more and more answers is how a lenient parser is gamed.
    rule, rises = finding["rule"], finding["effect"] > 0 and finding["rises_from"] is not None
    lists_answers = rises and rule.get("measure") == "numbers" and rule["at_least"] > 1
    return finding["restates_right"] and not (spreads or lists_answers)
