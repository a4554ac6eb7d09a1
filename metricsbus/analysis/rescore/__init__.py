"""Scores a run's stored completions with other rewards, and writes the result as a new run."""

import os
import secrets
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from metricsbus.analysis.rescore import changes
from metricsbus.analysis.rescore.advantages import AdvantageRule, Scores, groups_per_batch, rule_of
from metricsbus.analysis.rescore.arguments import Arguments
from metricsbus.analysis.rescore.correct import Correctness, choose_correctness
from metricsbus.analysis.rescore.dataset import Dataset
from metricsbus.analysis.rescore.rewards import GivenReward, choose_rewards
from metricsbus.analysis.rescore.rollouts import (
    StoredRollouts,
    in_steps_and_split,
    read_rollouts,
    sample_of,
    stored_rewards,
)
from metricsbus.analysis.rescore.scoring import Scorer, score_all
from metricsbus.analysis.rescore.screen import screen_of
from metricsbus.analysis.rescore.writing import Scoring, write
from metricsbus.analysis.text import counted, safe
from metricsbus.common.results import Readable
from metricsbus.reader import Examples, Run, find_record, open_run
from metricsbus.store.facts import RewardFunction
from metricsbus.store.folder import FOLDER

_OLD_POLICY = (
    "This is the old policy's text, so it cannot show what a model would learn from the new reward. "
    "It may find a loophole that none of these completions uses: train again, then compare."
)


class _Request(NamedTuple):
    rewards: list[GivenReward]
    output: Path
    dataset: Any
    correct: str | None
    split: str | None
    steps: str | int | range | None
    sample: int | None
    resume: bool
    limit: int


def rescore(
    run: str | os.PathLike[str],
    rewards: Any,
    output: str | os.PathLike[str],
    *,
    dataset: Any = None,
    correct: str | None = None,
    split: str | None = None,
    steps: str | int | range | None = None,
    sample: int | None = None,
    resume: bool = False,
    limit: int = 3,
) -> dict[str, Any]:
    """Writes a new run to ``output``, and returns what ``metricsbus rescore --json`` prints. ``run`` is only read.

    ``rewards`` are all of the new run's: each a function, a stored reward's name or ``"FILE.py:NAME"``, alone or paired
    with its weight. ``dataset`` supplies columns that the run lacks. ``sample`` is a number of groups.

    Scores are saved as they come, and a later call with the same ``output`` goes on from them. Those of a function
    that has changed since are used only with ``resume``.
    """
    source, output = open_run(run), Path(output).expanduser()
    _check_request(source, output, limit)
    chosen = choose_rewards(rewards, _stored_functions(source))
    request = _Request(chosen, output, dataset, correct, split, steps, sample, resume, limit)
    scratch = output / f".before-{secrets.token_hex(4)}"
    try:
        with source.require_examples() as examples:
            result, before = _rescored(examples, request, scratch)
        # Only now, so that the memory of the two parts does not add up.
        pa.default_memory_pool().release_unused()
        return Readable(result | changes.verdict_changes(before, output), screen_of)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _rescored(examples: Examples, request: _Request, scratch: Path) -> tuple[dict[str, Any], Path]:
    """Writes the new run. Returns what changed, and the folder of the same completions with their old rewards."""
    source, rewards = examples.run, request.rewards
    every = read_rollouts(examples, groups_per_batch(source.config))
    rule = rule_of(source, _stored_scores(source, every), every)
    rollouts = in_steps_and_split(every, request.steps, request.split)
    dataset = None
    if request.dataset is not None:
        dataset = Dataset(request.dataset, set(rollouts.table["prompt_id"].unique().to_pylist()))
    arguments = Arguments(examples, rewards, dataset)
    rollouts, notes = arguments.scorable(rollouts)
    rollouts = sample_of(rollouts, request.sample)
    correctness = choose_correctness(request.correct, [reward.name for reward in rewards], examples, every)
    fingerprint = "" if dataset is None else dataset.fingerprint
    scorers = [Scorer(one, rollouts, request.output, fingerprint) for one in rewards if one.function is not None]
    notes += [*arguments.limits(rollouts), *_advantage_notes(source, rule, every, rollouts), *source.gaps()]
    notes += [correctness.note] if correctness.note else []
    for scorer in scorers:
        if count := scorer.load_saved(request.resume):
            notes.append(f"Using {counted(count, 'score')} of {scorer.name} that an earlier try saved.")
    for note in notes:
        print(f"metricsbus: {safe(note)}", file=sys.stderr)

    score_all(scorers, rollouts, arguments)
    old, new = _old_scoring(source, rollouts, rule), _new_scoring(source, rollouts, rule, rewards, scorers, correctness)
    before = source.folder
    if len(rollouts) < len(every):
        # Fewer completions show less. To be called gone, a finding must show in these same ones under the old rewards.
        write(before := scratch, examples, rollouts, old, Arguments(examples, (), None))
    write(request.output, examples, rollouts, new, arguments)
    for scorer in scorers:
        scorer.saved.remove()
    result = {
        "run": source.name,
        "output": str(request.output),
        "of": len(every),
        **changes.group_changes(rollouts, rule, old, new),
        "rewards": changes.reward_changes(old, new, [scorer.name for scorer in scorers]),
        **changes.largest_changes(examples, rollouts, old, new, request.limit),
        "notes": [_OLD_POLICY, *notes, *_scoring_notes(scorers)],
    }
    return result, before


def _check_request(source: Run, output: Path, limit: int) -> None:
    if source.kind != "rollouts":
        raise ValueError(
            f"rescore needs groups of completions with rewards, as GRPO and RLOO make. {source.name} is a run of "
            f"{source.method or 'another kind'}."
        )
    if limit < 0:
        raise ValueError(f"the limit must be 0 or more, got {limit}.")
    if output.resolve().is_relative_to(source.folder.resolve()):
        raise ValueError(f"{output} is inside the record of {source.name}, which is never changed; choose another.")
    if output.is_file():
        raise NotADirectoryError(f"{output} is a file; the output is a folder.")
    try:
        taken = output / FOLDER if (output / FOLDER).exists() else find_record(output)
    except FileNotFoundError:
        return
    raise FileExistsError(f"{taken} exists already; choose another output.")


def _stored_functions(run: Run) -> dict[str, RewardFunction]:
    """A trainer that scores elsewhere gives only the total."""
    return run.rewards or {"reward": RewardFunction()}


def _stored_scores(run: Run, rollouts: StoredRollouts) -> Scores:
    weights = {name: function.weight for name, function in _stored_functions(run).items()}
    return Scores(stored_rewards(rollouts, run.rewards) or {"reward": rollouts["reward"]}, weights)


def _old_scoring(run: Run, rollouts: StoredRollouts, rule: AdvantageRule) -> Scoring:
    """Its advantages are worked out as the new ones are, so that only the rewards make a difference."""
    scores = _stored_scores(run, rollouts)
    return Scoring(_stored_functions(run), scores, rule.advantages(scores, rollouts), run.correct, rollouts["correct"])


def _new_scoring(
    run: Run,
    rollouts: StoredRollouts,
    rule: AdvantageRule,
    rewards: Sequence[GivenReward],
    scorers: Sequence[Scorer],
    correctness: Correctness,
) -> Scoring:
    values = {**_stored_scores(run, rollouts).values, **{scorer.name: scorer.values for scorer in scorers}}
    scores = Scores({one.name: values[one.name] for one in rewards}, {one.name: one.facts.weight for one in rewards})
    return Scoring(
        {reward.name: reward.facts for reward in rewards},
        scores,
        rule.advantages(scores, rollouts),
        correctness.rule,
        correctness.marks(scores, rollouts),
        metrics=[logged for scorer in scorers for logged in scorer.metrics],
        extras={column: values for scorer in scorers for column, values in scorer.extras.items()},
    )


def _advantage_notes(run: Run, rule: AdvantageRule, every: StoredRollouts, chosen: StoredRollouts) -> list[str]:
    notes = []
    if count := rule.unreproduced(_stored_scores(run, every), every):
        notes.append(
            f"In {count:,} of {counted(every.groups, 'group')} the stored advantages do not follow from the stored "
            "rewards and the run's settings, as when a trainer has its own rule, weights change, or rows are missing. "
            "Both the old and the new advantages are worked out here from the settings."
        )
    if rule.needs_batches and len(chosen) < np.isin(every["batch_key"], chosen["batch_key"]).sum():
        notes.append("This run scales advantages over a whole batch. Here each batch has only its chosen groups.")
    return notes


def _scoring_notes(scorers: Sequence[Scorer]) -> list[str]:
    notes = []
    for scorer in scorers:
        if errors := scorer.passing_errors:
            notes.append(
                f"{scorer.name} raised in {counted(len(errors), 'call')}, and then scored those completions in smaller "
                f"batches. In training it would have ended the run. The first error: {errors[0]}"
            )
        if infinite := int(np.isinf(scorer.values).sum()):
            notes.append(f"{scorer.name} gave {counted(infinite, 'infinite score')}, whose groups get no advantages.")
    return notes
