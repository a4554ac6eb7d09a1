"""The rows of completions that the policy wrote, and of what they were paid."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from metricsbus.measures.originals import original, prompt_ids
from metricsbus.observations.batch import Batch
from metricsbus.observations.online import Completions, GroupRewards, QueuedRollouts, ReferenceGap, Rollouts
from metricsbus.recording.cells import Column, Computed, Indices, Listed, Numbers, Tokens, rough_size
from metricsbus.recording.rows import BUILT_IN, HIGH, KL, LOW, PROMPT_ID, STORED, USER, ColumnKey, Rows
from metricsbus.text.content import count_turns, prompt_id, task_id

GROUP = (BUILT_IN, "group")


def completions(seen: Completions) -> Rows:
    return _completion_rows(seen, seen.examples)._replace(awaits_loss=True)


def rewards(seen: GroupRewards) -> Rows:
    batch, (right, judged) = seen.examples, map(seen.local, seen.verdicts)
    numbers = {"reward": seen.totals} | {f"rewards/{name}": values for name, values in seen.by_function.items()}
    columns: dict[ColumnKey, Column] = {GROUP: Listed([example // seen.group_size for example in batch.ids])}
    columns |= {(BUILT_IN, name): Numbers(values, nan_is_missing=True) for name, values in numbers.items()}
    if seen.has_advantages:
        columns[BUILT_IN, "advantage"] = Numbers(seen.advantages)
    # NaN sorts last, so both ends are NaN only for a group of Nones.
    low = seen.per_group(seen.all_totals, lambda groups: groups.sort(1).values[:, 0])
    high = seen.per_group(seen.all_totals, lambda groups: groups.nan_to_num(-torch.inf).amax(1)).maximum(low)
    verdicts = Numbers(torch.where(judged, right, torch.nan), nan_is_missing=True)
    correct = Computed(lambda indices: [None if value is None else value > 0 for value in verdicts.take(indices)])
    columns |= {(STORED, "correct"): correct, HIGH: Numbers(high), LOW: Numbers(low)}
    return Rows(batch.ids[: batch.real], columns, unit_size=seen.group_size)


def rollouts(seen: Rollouts) -> Rows:
    return completions(seen).joined(rewards(seen))


def reference_gap(seen: ReferenceGap) -> Rows:
    """One more column for the rollout's rows."""
    means = Numbers(seen.gaps.float().masked_fill(~seen.mask, 0).sum(1) / seen.mask.sum(1), nan_is_missing=True)
    return Rows(seen.examples.ids[: seen.examples.real], {KL: means})


def queued(seen: QueuedRollouts) -> Rows:
    totals = Listed(seen.totals)
    columns = {
        GROUP: Listed(seen.groups),
        (BUILT_IN, "reward"): totals,
        (BUILT_IN, "advantage"): Listed(seen.advantages),
    }
    columns[STORED, "correct"] = Listed([None if total is None else total > 0 for total in seen.totals])
    return _completion_rows(seen.completions, seen.examples).with_columns(columns | {HIGH: totals, LOW: totals})


def draws_by_prompt(all_ids: Sequence[Sequence[int]]) -> Column:
    """GRPO shuffles its eval set, so there a prompt's position does not name it."""
    return Listed([zlib.crc32(np.array(ids, dtype=np.int64).tobytes()) for ids in all_ids])


def _completion_rows(seen: Completions, batch: Batch) -> Rows:
    prompts, texts, calls = _prompts(seen), list(seen.completions), seen.calls
    tasks, in_dataset, images = seen.tasks, original(batch, "prompt"), original(batch, "images", "image")
    ids = [np.array(tokens, dtype=np.int32) for tokens in seen.completion_ids]
    written = [None] * len(ids) if seen.written is None else [np.array(mask, dtype=bool) for mask in seen.written]

    def identities(indices: Indices) -> list[Any]:
        shown, pictures = prompts.take(indices), images(indices)
        shown = [prompt.ids.tolist() if type(prompt) is Tokens else prompt for prompt in shown]
        if any(pictures):  # the trainer has put them into its own copy of the prompt
            parts = zip(shown, in_dataset(indices), pictures, strict=True)
            found = [prompt_id(given, pictured) if pictured else prompt_id(prompt) for prompt, given, pictured in parts]
        else:
            found = [*prompt_ids(shown, ())]  # type: ignore[list-item]
        if tasks is None:
            return found
        return [known if (row := tasks[n]) is None else task_id(row) for n, known in zip(indices, found, strict=True)]

    def turns(index: int) -> int:
        # With a rollout_func, only the mask tells where the environment spoke.
        mask = written[index]
        return max(count_turns(texts[index]), 0 if mask is None else int((np.diff(mask * 1, prepend=0) > 0).sum()))

    # Text takes about 4 bytes a token, and so do its ids. A tool's pictures take more.
    nbytes = 8 * sum(map(len, ids)) + (rough_size(texts) if any(calls) else 0)
    counts = BUILT_IN if seen.tools or any(calls) or seen.written is not None else STORED
    columns: dict[ColumnKey, Column] = {
        (BUILT_IN, "prompt"): prompts,
        (BUILT_IN, "completion"): Computed(lambda rows: [Tokens(ids[n], texts[n], written[n]) for n in rows], nbytes),
        (BUILT_IN, "length"): Numbers(seen.lengths),
        (BUILT_IN, "finish_reason"): Listed(["length" if cut else "stop" for cut in seen.truncated], 0),
        (counts, "turns"): Computed(lambda indices: list(map(turns, indices))),
        (counts, "tool_calls"): Listed(list(map(len, calls))),
        (counts, "tool_errors"): Listed([sum(call.failed for call in made) if made else 0 for made in calls]),
        PROMPT_ID: Computed(identities),
        **{(USER, name): Listed(values) for name, values in seen.extras.items()},
    }
    return Rows(batch.ids[: batch.real], columns, generated=frozenset(["completion"]))


def _prompts(seen: Completions) -> Column:
    """A group's equal prompts become one object, which is then rendered, hashed and packed once."""
    cells: list[Any] = []
    nbytes, all_ids = 0, seen.prompt_ids
    for index, prompt in enumerate(seen.prompts):
        if prompt is None and all_ids is not None:
            prompt = Tokens(np.array(all_ids[index], dtype=np.int32))
        if index and _are_equal(prompt, cells[-1]):
            prompt = cells[-1]
        else:
            nbytes += rough_size(prompt)
        cells += [prompt]
    return Listed(cells, nbytes)


def _are_equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except (ValueError, RuntimeError):  # arrays within them
        return False
