"""The metrics and table rows of one rollout: its completions, rewards and groups. Each is recorded once."""

import zlib
from collections import Counter
from collections.abc import Sequence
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
        used = {ident: (column, row) for ids, column in self._updates[::-1] for row, ident in enumerate(ids)}
        found = []
        for place in places:
            shown = None if self._originals is None else cells.plain(self._originals[place])
            cell = cells.Tokens(np.array(self._tokens[place], dtype=np.int32), {}, shown)
            if self._ids[place] in used:
                column, sequence = used[self._ids[place]]
                [scored] = column.read([sequence])
                whole = len(scored.ids) == len(cell.ids) or (shown is not None and len(scored.ids))
                cell = scored._replace(original=shown) if whole else cell
            found.append(cell)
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
    """The weighted sum over ``[completions, functions]``. NaN stands for None, and stays only if all are None."""
    total = (rewards * weights.to(rewards.device)).nansum(1)
    return total.masked_fill(rewards.isnan().all(1), torch.nan)


def no_signal(groups: Tensor) -> Tensor:
    """``[groups]``: whether a group's rewards are all alike. One with a single reward among Nones is not, in TRL."""
    known = ~groups.isnan()
    gaps = groups - groups.nanmean(1, keepdim=True)
    deviation = (gaps.square().nansum(1) / (known.sum(1) - 1)).sqrt()
    return (deviation <= 1e-8) & (known.sum(1) > 1) if groups.shape[1] > 1 else torch.ones_like(known[:, 0])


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
    sizes, ended = torch.tensor(lengths), torch.tensor([reason != "length" for reason in finish_reasons])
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
    batch, own, mine = recorder._fitted(size), recorder._own, slice(start, start + size)
    total = total_reward(rewards, weights)
    groups, known = total.view(-1, group_size), ~total.isnan()
    places = torch.arange(start, start + size, device=total.device)
    group, leads = places // group_size, places % group_size == 0
    tries = known.view_as(groups).sum(1)[group]
    by_name = dict(zip(names, rewards.unbind(1), strict=True))

    with recorder._in(batch):
        own("mean", "reward", total[mine], known[mine])
        own("std", "reward_std", total[mine], known[mine])
        for name, values in by_name.items():
            given = ~values[mine].isnan()
            own("mean", f"rewards/{name}/mean", values[mine], given)
            own("std", f"rewards/{name}/std", values[mine], given)
        if zero_std:
            own("mean", "frac_reward_zero_std", no_signal(groups)[group])
        if "histograms" in on.diagnostics:
            own("distribution", "hist/reward", total[mine], known[mine])
            own("distribution", "hist/advantage", advantages, known[mine])
        scored_groups = leads & (tries > 0)
        with_errors = "stderr" in on.diagnostics and on.evaluating
        if with_errors:
            own("stderr", "reward/stderr", wide(groups).nanmean(1)[group], scored_groups)

        is_right, judged = _judge(on.correct, {"reward": total} | by_name)
        if "lengths" in on.diagnostics and lengths is not None:
            sizes = torch.tensor(lengths).to(total.device, non_blocking=True)
            own("mean", "completions/mean_length_right", sizes, is_right[mine])
            own("mean", "completions/mean_length_wrong", sizes, judged[mine] & ~is_right[mine])
        if "groups" in on.diagnostics:
            right, tries = (flags.view_as(groups).sum(1)[group] for flags in (is_right, judged))
            counted = leads & (tries > 0)
            own("mean", "groups/all_right", right == tries, counted)
            own("mean", "groups/all_wrong", right == 0, counted)
            own("mean", "groups/mixed", (right > 0) & (right < tries), counted)
            for k in sorted({2**n for n in range(group_size.bit_length())} | {group_size}) if on.evaluating else ():
                own("mean", f"pass_at_{k}", pass_at(k, right, tries), leads & (tries >= k))
            if with_errors:
                own("stderr", "pass_at_1/stderr", pass_at(1, right, tries), counted)

    if recorder._max_samples:
        columns = {"group": [ident // group_size for ident in batch.ids], "reward": total[mine]}
        columns |= {f"rewards/{name}": values[mine] for name, values in by_name.items()} | {"advantage": advantages}
        ends = [groups.nan_to_num(-torch.inf).amax(1), groups.nan_to_num(torch.inf).amin(1)]
        scores = torch.stack(ends, 1).masked_fill(groups.isnan().all(1, keepdim=True), torch.nan)
        chunk = recorder._rows(batch, columns, scores[group])
        if chunk is not None:
            chunk.unit_size = group_size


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
