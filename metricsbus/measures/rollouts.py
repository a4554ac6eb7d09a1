"""The metrics and table rows of one rollout: its completions, rewards and groups. Each is recorded once."""

import zlib
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metricsbus.measures import context
from metricsbus.measures.tokens import wide
from metricsbus.recording import cells, keys
from metricsbus.recording.recorder import Recorder


class CompletionColumn(cells.Column):
    """A rollout's completions. Their per-token values come later, from the first update that uses each."""

    def __init__(self, ids: Sequence[int], tokens: Sequence[Sequence[int]], originals: Sequence[Any] | None) -> None:
        self._ids, self._tokens, self._originals = ids, tokens, originals
        self._updates: list[tuple[Sequence[int], cells.TokenColumn]] = []

    def attach(self, ids: Sequence[int], column: cells.TokenColumn) -> None:
        if sum(len(earlier) for earlier, _ in self._updates) < len(self._ids):  # after that the rollout is reused
            self._updates.append((ids, column))

    def read(self, places: Sequence[int]) -> list[Any]:
        wanted = {self._ids[place] for place in places}
        scored: dict[int, cells.Tokens] = {}
        for ids, column in self._updates:
            rows = {}
            for row, ident in enumerate(ids):
                if ident in wanted:  # only its first row: joined updates may hold a reused completion twice
                    wanted.remove(ident)
                    rows[ident] = row
            if rows:
                scored.update(zip(rows, column.read(list(rows.values())), strict=True))
        found = []
        for place in places:
            shown = None if self._originals is None else cells.plain(self._originals[place])
            tokens, cell = self._tokens[place], scored.get(self._ids[place])
            if cell is not None and (len(cell.ids) == len(tokens) or (shown is not None and len(cell.ids))):
                found.append(cell._replace(original=shown))
            else:
                found.append(cells.Tokens(np.array(tokens, dtype=np.int32), {}, shown))
        return found


def reward_names(names: Sequence[str]) -> list[str]:
    """Fit for keys, and distinct: two lambdas become ``lambda_1`` and ``lambda_2``."""
    cleaned = [keys.clean(name) for name in names]
    counts, taken, distinct = Counter(cleaned), set(cleaned), []
    for name in cleaned:
        if counts[name] > 1:
            name = next(f"{name}_{n}" for n in range(1, 2 * len(names) + 2) if f"{name}_{n}" not in taken)
            taken.add(name)
        distinct.append(name)
    return distinct


def total_reward(rewards: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum over ``[completions, functions]``. NaN stands for None, and stays only if all are None.

    ``weights`` is ``[functions]``, or one such row for each completion.
    """
    total = (rewards * weights.to(rewards.device)).nansum(1)
    return total.masked_fill(rewards.isnan().all(1), torch.nan)


def no_signal(groups: Tensor) -> Tensor:
    """``[groups]``: whether a group's rewards are all alike. One with a single reward among Nones is not, in TRL."""
    if groups.shape[1] == 1:
        return torch.ones_like(groups[:, 0], dtype=torch.bool)
    known = (groups == groups).sum(1)
    gaps = groups - groups.nansum(1, keepdim=True) / known.unsqueeze(1)
    return (((gaps * gaps).nansum(1) / (known - 1)).sqrt() <= 1e-8) & (known > 1)


def pass_at(k: int, right: Tensor, tries: Tensor) -> Tensor:
    """The chance that k of a group's tries, drawn without replacement, hold a right one (Chen et al., 2021)."""
    drawn = torch.arange(k, device=right.device)
    return 1 - (wide((tries - right)[:, None] - drawn).clamp(min=0) / (tries[:, None] - drawn).clamp(min=1)).prod(1)


def report_completions(
    recorder: Recorder,
    prompts: Sequence[Any],
    prompt_ids: Sequence[Sequence[int]],
    completion_ids: Sequence[Sequence[int]],
    finish_reasons: Sequence[str],
    completions: Sequence[Any] | None = None,
    lengths: Sequence[int] | None = None,
) -> None:
    """Record this rank's completions. ``prompts`` and ``completions`` are text or chats; a reason of ``length``
    means truncated; ``lengths`` leaves out tokens that the model did not write, such as a tool's."""
    on, batch = context.context_of(recorder), recorder._fitted(len(completion_ids))
    lengths = [len(ids) for ids in completion_ids] if lengths is None else lengths
    sizes = torch.from_numpy(np.array(lengths))
    ended = torch.from_numpy(np.array([reason != "length" for reason in finish_reasons], dtype=bool))
    with recorder._in(batch):
        for reduction in ("mean", "min", "max"):
            recorder._own(reduction, f"completions/{reduction}_length", sizes)
            recorder._own(reduction, f"completions/{reduction}_terminated_length", sizes, ended)
        recorder._own("mean", "completions/clipped_ratio", ~ended)
        if "histograms" in on.diagnostics:
            recorder._own("distribution", "hist/length", sizes)
        recorder._record("sum", context.NEW_TOKENS, sum(lengths) + sum(map(len, prompt_ids)), per_example=False)
    if recorder._max_samples:
        on.completions = CompletionColumn(batch.ids, completion_ids, completions)
        columns = {"prompt": prompts, "completion": on.completions, "length": lengths, "finish_reason": finish_reasons}
        chunk = recorder._rows(batch, columns)
        if chunk is not None and on.evaluating:
            # GRPO shuffles its eval set, so a prompt's place does not name it.
            chunk.draws = [zlib.crc32(np.array(ids, dtype=np.int64).tobytes()) for ids in prompt_ids]


def report_rewards(
    recorder: Recorder,
    names: Sequence[str],
    rewards: Tensor,
    weights: Tensor,
    group_size: int,
    start: int,
    advantages: Tensor,
    lengths: Sequence[int] | None = None,
    zero_std: bool = True,
) -> None:
    """Record this rank's share of a scored rollout.

    ``rewards`` is ``[completions of all ranks, functions]`` with NaN for None, group after group. This rank's
    completions begin at ``start`` and have the ``[completions]`` ``advantages``. ``names`` come from
    :func:`reward_names`. A group counts on the rank that holds its first completion. Nothing may be changed afterwards.
    """
    on, size = context.context_of(recorder), len(advantages)
    batch, own = recorder._fitted(size), recorder._own

    def mine(values: Tensor) -> Tensor:
        return values if values.shape[0] == size else values[start : start + size]

    all_totals = total_reward(rewards, weights)
    groups, total = all_totals.view(-1, group_size), mine(all_totals)
    known = total == total
    group, leads = _groups_of(start, size, group_size, total.device)
    all_named = dict(zip(names, rewards.unbind(1), strict=True))
    named = {f"rewards/{name}": mine(values) for name, values in all_named.items()}

    with recorder._in(batch):
        own("mean", "reward", total, known)
        own("std", "reward_std", total, known)
        for key, values in named.items():
            given = known if len(named) == 1 else values == values
            own("mean", f"{key}/mean", values, given)
            own("std", f"{key}/std", values, given)
        if zero_std:
            own("mean", "frac_reward_zero_std", no_signal(groups).index_select(0, group))
        if "histograms" in on.diagnostics:
            own("distribution", "hist/reward", total, known)
            own("distribution", "hist/advantage", advantages, known)
        with_errors = "stderr" in on.diagnostics and on.evaluating
        if with_errors:
            own("stderr", "reward/stderr", wide(groups).nanmean(1)[group], leads & ~groups.isnan().all(1)[group])

        is_right, judged = _judge(on.correct, {"reward": all_totals} | all_named)
        if "lengths" in on.diagnostics and lengths is not None:
            sizes = torch.from_numpy(np.array(lengths)).to(total.device, non_blocking=True)
            own("mean", "completions/mean_length_right", sizes, mine(is_right))
            own("mean", "completions/mean_length_wrong", sizes, mine(judged ^ is_right))
        if "groups" in on.diagnostics:
            right, tries = (flags.view_as(groups).sum(1).index_select(0, group) for flags in (is_right, judged))
            counted, all_right, all_wrong = leads.logical_and(tries), right == tries, right.logical_not()
            own("mean", "groups/all_right", all_right, counted)
            own("mean", "groups/all_wrong", all_wrong, counted)
            own("mean", "groups/mixed", ~(all_right | all_wrong), counted)
            for k in sorted({2**n for n in range(group_size.bit_length())} | {group_size}) if on.evaluating else ():
                own("mean", f"pass_at_{k}", pass_at(k, right, tries), leads & (tries >= k))
            if with_errors:
                own("stderr", "pass_at_1/stderr", pass_at(1, right, tries), counted)

    if recorder._max_samples:
        columns = {"group": [ident // group_size for ident in batch.ids], "reward": total}
        low = groups.sort(1).values[:, 0]  # NaN sorts last, so both ends are NaN only for a group of Nones
        scores = torch.stack([groups.nan_to_num(-torch.inf).amax(1).maximum(low), low], 1)
        chunk = recorder._rows(batch, columns | named | {"advantage": advantages}, scores.index_select(0, group))
        if chunk is not None:
            chunk.unit_size = group_size


@lru_cache(16)
def _groups_of(start: int, size: int, group_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each of a rank's completions: its group, and whether it is the first of that."""
    places = torch.arange(start, start + size, device=device)
    return places // group_size, places % group_size == 0


def _judge(correct: context.Correct, rewards: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Which completions are right, and which could be judged at all."""
    judge = correct if isinstance(correct, str) else "reward"
    if judge not in rewards:
        raise context.SettingError(f"correct={correct!r} is not a reward; the known ones are {', '.join(rewards)}.")
    judged = ~rewards[judge].isnan()
    if not callable(correct):
        return rewards[judge] > 0, judged
    try:
        is_right = torch.as_tensor(correct({name: values.clone() for name, values in rewards.items()}))
        return is_right.to(judged.device).bool().view_as(judged) & judged, judged
    except Exception as error:
        raise context.SettingError(
            f"the `correct` function must map {{{', '.join(rewards)}}} to a boolean for each completion: {error!r}"
        ) from error
