"""The table rows of an observation. Cells are worked out only when they are read, which may be on another thread."""

import math
import zlib
from collections.abc import Callable
from functools import partial, singledispatch
from typing import Any

import numpy as np
import torch

from metricsbus.observations.base import Observation
from metricsbus.observations.batch import Batch
from metricsbus.observations.offline import HiddenSupervised, Pairs, RatedPairs, Sequences, Supervised, Unpaired
from metricsbus.observations.online import (
    Completions,
    GroupRewards,
    OnlinePairs,
    QueuedRollouts,
    ReferenceGap,
    Rollouts,
)
from metricsbus.observations.tokens import Scored
from metricsbus.recording.cells import Column, Computed, HostTokens, Listed, Numbers, Tokens, dataset_column
from metricsbus.recording.rows import Rows, Use, first_use_mean
from metricsbus.tensors.layout import SequenceLayout
from metricsbus.text.content import conversation_counts, is_chat, prompt_id, with_images

Cell = Callable[[int], Any]


def on_host(tokens: Scored, **more: torch.Tensor | None) -> HostTokens:
    logprobs = tokens.logprobs if tokens.logprobs.numel() else None
    scores = {"logprob": logprobs, "entropy": tokens.entropy, "reference": tokens.ref_logprobs}
    return HostTokens(tokens.layout, tokens.ids, tokens.mask, **scores, **more)


@singledispatch
def rows(seen: Observation) -> Rows | None:
    return None


def _original(batch: Batch, *names: str) -> Cell:
    """The dataset's own value in the first of these columns that has one. It reads better than decoded tokens."""
    one_each = isinstance(batch.rows, range) or batch.layout is None
    columns = [column for name in names if one_each and (column := dataset_column(batch, name)) is not None]
    return lambda place: next((value for column in columns if (value := column[place]) is not None), None)


class _Texts:
    """The text cells of fixed sequences. A sequence that the trainer may have cut is checked against its original."""

    def __init__(self, seen: Sequences, prompt: Cell, whole: Cell = lambda place: None) -> None:
        self._whole = whole
        self.tokens = None if seen.tokens is None else on_host(seen.tokens)
        #: Each sequence's log-ratio, where the reference's log-probs were worked out beforehand, as sums.
        self._logratios = None
        lacks_reference = seen.tokens is not None and seen.tokens.ref_logprobs is None
        if isinstance(seen, Pairs | Unpaired) and lacks_reference and seen.ref_logps is not None:
            self._logratios = Numbers(seen.logps - seen.ref_logps)
        self._max_length, self._prompt, self._images = (
            seen.max_length,
            prompt,
            _original(seen.examples, "images", "image"),
        )

    def prompt(self, place: int) -> Any:
        original = self._prompt(place)
        shown = with_images(original, self._images(place))
        if self.tokens is None:
            return shown
        return self._part(self.tokens.uncounted_ids(place), place, place, original)._replace(original=shown)

    def completion(self, original: Cell, first: int = 0) -> Computed:
        def cell(place: int) -> Any:
            given, sequence = original(place), first + place
            if self.tokens is None:
                return given
            ids = self.tokens.counted("ids", sequence)
            assert ids is not None
            return self._part(ids, place, sequence, given)

        return Computed(cell)

    def prompt_id(self, place: int) -> str | None:
        if (prompt := self._prompt(place)) is not None:
            return prompt_id(prompt, self._images(place))
        return None if self.tokens is None else prompt_id(self.tokens.uncounted_ids(place).tolist())

    def stored(self, *firsts: int) -> dict[str, Column]:
        """``firsts`` say where each of a row's sequences is."""
        columns: dict[str, Column] = {"prompt_id": Computed(self.prompt_id)}
        if (tokens := self.tokens) is not None:
            columns["entropy"] = Computed(lambda place: tokens.mean("entropy", *(first + place for first in firsts)))
            columns["kl"] = Computed(lambda place: self._mean_logratio([first + place for first in firsts]))
        return columns

    def _mean_logratio(self, sequences: list[int]) -> float | None:
        assert self.tokens is not None
        if self._logratios is not None:
            count = sum(len(self.tokens.all_ids(n)) - len(self.tokens.uncounted_ids(n)) for n in sequences)
            return sum(self._logratios[n] for n in sequences) / count if count else None
        policy, reference = (self.tokens.mean(name, *sequences) for name in ("logprob", "reference"))
        return None if policy is None or reference is None else policy - reference

    def _part(self, ids: np.ndarray, place: int, sequence: int, original: Any) -> Tokens:
        assert self.tokens is not None
        all_ids = self.tokens.all_ids(sequence)
        if len(all_ids) < (self._max_length or self.tokens.longest):
            return Tokens(ids, original=original, within=(all_ids, None))
        sources = [self._prompt(place), original, self._whole(place)]
        return Tokens(ids, original=original, uncut=(all_ids, original), within=(all_ids, sources))


def _without(end: str, text: Any) -> Any:
    return text.removesuffix(end) if isinstance(text, str) else text


def _rows_of(seen: Sequences, texts: _Texts, columns: dict[str, Column], rank: Column | None, **firsts: int) -> Rows:
    """For each column that is a scored sequence, ``firsts`` says where in the batch its first one is."""
    batch, columns = seen.examples, {"prompt": Computed(texts.prompt), **columns}
    made = Rows(batch.ids, batch.real, columns, stored=texts.stored(*firsts.values()), high=rank, low=rank)
    if texts.tokens is not None:
        made.tokens, made.scored = [texts.tokens], {name: (texts.tokens, first) for name, first in firsts.items()}
    return made


@rows.register
def _pairs(seen: Pairs) -> Rows:
    batch, online = seen.examples, isinstance(seen, OnlinePairs)
    prompts = list(seen.prompts).__getitem__ if isinstance(seen, OnlinePairs) else _original(batch, "prompt")
    texts, margins = _Texts(seen, prompts), Numbers(seen.margins)
    sides = {"chosen": 0, "rejected": len(seen)}
    # What the policy wrote is shown, even if the dataset has a `chosen` and a `rejected` of its own.
    columns: dict[str, Column] = {
        side: texts.completion(_original(batch, *[side] * (not online)), first) for side, first in sides.items()
    }
    columns |= {f"{side}_reward": Numbers(values) for side, values in zip(sides, seen.rewards, strict=True)}
    columns["margin"] = margins
    for name, values in (("length", seen.lengths), ("score", seen.scores if isinstance(seen, OnlinePairs) else None)):
        if values is not None:
            halves = zip(sides, values.chunk(2), strict=True)
            columns |= {f"{side}_{name}": Numbers(half, nan_is_missing=True) for side, half in halves}
    made = _rows_of(seen, texts, columns, margins, **sides)
    made.generated = frozenset(sides if online else ())
    if (tokens := texts.tokens) is not None:
        size, limit = len(seen), seen.max_length or math.inf
        made.stored["truncated"] = Computed(lambda n: max(len(tokens.all_ids(k)) for k in (n, size + n)) >= limit)
        made.stored["same_tokens"] = Computed(
            lambda n: np.array_equal(tokens.counted("ids", n), tokens.counted("ids", size + n))
        )
    return made


@rows.register
def _supervised(seen: Supervised | HiddenSupervised) -> Rows:
    batch, end = seen.examples, seen.end_token
    prompt, completion, messages, text = (
        _original(batch, name) for name in ("prompt", "completion", "messages", "text")
    )

    def part(own: Cell, turns: slice) -> Cell:
        return lambda place: own(place) or (chat[turns] if is_chat(chat := messages(place)) else None) or None

    def identity(place: int) -> str | None:
        assert texts.tokens is not None
        known = part(prompt, slice(-1))(place) is not None
        if known:
            return texts.prompt_id(place)
        return prompt_id(_without(end, text(place)) or texts.tokens.all_ids(place).tolist())

    texts = _Texts(seen, part(prompt, slice(-1)), text)
    assert seen.lengths is not None
    columns: dict[str, Column] = {"completion": texts.completion(part(completion, slice(-1, None)))}
    length: dict[str, Column] = {"length": Numbers(seen.lengths)}
    if isinstance(seen, Supervised):
        losses = seen.tokens.layout.sum(seen.losses, seen.tokens.mask) / seen.lengths
        made = _rows_of(seen, texts, columns | {"loss": Numbers(losses)} | length, Numbers(-losses), completion=0)
    else:
        made = _rows_of(seen, texts, columns | length, None)
    made.stored["prompt_id"] = Computed(identity)
    return made


@rows.register
def _unpaired(seen: Unpaired) -> Rows:
    texts = _Texts(seen, _original(seen.examples, "prompt"))
    assert seen.lengths is not None
    columns: dict[str, Column] = {
        "completion": texts.completion(_original(seen.examples, "completion")),
        "label": Numbers(seen.desirable),
        "reward": Numbers(seen.rewards),
        "length": Numbers(seen.lengths),
    }
    return _rows_of(
        seen, texts, columns, Numbers(torch.where(seen.desirable, seen.rewards, -seen.rewards)), completion=0
    )


@rows.register
def _rated(seen: RatedPairs) -> Rows:
    batch, end, margins = seen.examples, seen.end_token, Numbers(seen.margins)
    tokens = HostTokens(SequenceLayout(seen.attended != 0, len(seen.ids)), seen.ids, None)
    prompt, chosen, rejected = (_original(batch, name) for name in ("prompt", "chosen", "rejected"))

    def side(original: Cell, first: int) -> Computed:
        return Computed(lambda place: Tokens(tokens.all_ids(first + place), original=original(place)))

    def identity(place: int) -> str:
        if prompt(place) is not None:
            return prompt_id(prompt(place))
        first = tokens.all_ids(place).tolist() if chosen(place) is None else _without(end, chosen(place))
        return prompt_id([first, _without(end, rejected(place))])

    columns: dict[str, Column] = {
        "prompt": Computed(lambda place: prompt(place) or ""),
        "chosen": side(chosen, 0),
        "rejected": side(rejected, len(seen)),
        "chosen_reward": Numbers(seen.scores[: len(seen)]),
        "rejected_reward": Numbers(seen.scores[len(seen) :]),
        "margin": margins,
    }
    stored: dict[str, Column] = {"prompt_id": Computed(identity)}
    return Rows(batch.ids, batch.real, columns, stored=stored, high=margins, low=margins, tokens=[tokens])


def _completion_rows(seen: Completions, batch: Batch) -> Rows:
    prompts, texts, reasons = Listed(seen.prompts), Listed(seen.completions), seen.truncated
    ids = [np.array(own, dtype=np.int32) for own in seen.completion_ids]
    written = None if seen.written is None else [np.array(own, dtype=bool) for own in seen.written]
    in_dataset, images = _original(batch, "prompt"), _original(batch, "images", "image")

    def completion(place: int) -> Tokens:
        return Tokens(ids[place], original=texts[place], written=None if written is None else written[place])

    def identity(place: int) -> str:
        # The trainer has put the pictures into its own copy of the prompt.
        pictures = images(place)
        return prompt_id(in_dataset(place), pictures) if pictures else prompt_id(prompts[place])

    def count(name: str, place: int) -> int:
        found = conversation_counts(texts[place])[name]
        if name != "turns" or written is None:
            return found
        # With a rollout_func, only the mask tells where the environment spoke.
        return max(found, int((np.diff(written[place].astype(int), prepend=0) > 0).sum()))

    columns: dict[str, Column] = {
        "prompt": prompts,
        "completion": Computed(completion, texts.nbytes + sum(own.nbytes for own in ids)),
        "length": Numbers(seen.lengths),
        "finish_reason": Listed(["length" if truncated else "stop" for truncated in reasons]),
    }
    counts: dict[str, Column] = {name: Computed(partial(count, name)) for name in conversation_counts(None)}
    stored: dict[str, Column] = {"prompt_id": Computed(identity)}
    (columns if seen.tools or any(seen.calls) or written is not None else stored).update(counts)
    user: dict[str, Column] = {name: Listed(values) for name, values in seen.extras.items()}
    return Rows(batch.ids, batch.real, columns, user, stored=stored, generated=frozenset(["completion"]))


@rows.register
def _completions(seen: Completions) -> Rows:
    made = _completion_rows(seen, seen.examples)
    first_uses: dict[int, Use] = {}
    made.first_uses = first_uses
    made.stored |= {name: Computed(first_use_mean(first_uses, name)) for name in ("kl", "entropy")}
    return made


@rows.register
def _reference_gap(seen: ReferenceGap) -> Rows:
    """One more column for the rollout's rows."""
    means = Numbers(seen.gaps.float().masked_fill(~seen.mask, 0).sum(1) / seen.mask.sum(1), nan_is_missing=True)
    return Rows(seen.examples.ids, seen.examples.real, stored={"kl": means}, kl=means)


def draws_by_prompt(seen: Completions) -> list[int] | None:
    """GRPO shuffles its eval set, so there a prompt's place does not name it."""
    if seen.prompt_ids is None:
        return None
    return [zlib.crc32(np.array(ids, dtype=np.int64).tobytes()) for ids in seen.prompt_ids]


@rows.register
def _rewards(seen: GroupRewards) -> Rows:
    batch, (right, judged) = seen.examples, map(seen.own, seen.verdicts)
    columns: dict[str, Column] = {
        "group": Listed([ident // seen.group_size for ident in batch.ids]),
        "reward": Numbers(seen.totals, nan_is_missing=True),
        **{f"rewards/{name}": Numbers(values, nan_is_missing=True) for name, values in seen.by_function.items()},
        "advantage": Numbers(seen.advantages),
    }
    if not seen.has_advantages:
        del columns["advantage"]
    # NaN sorts last, so both ends are NaN only for a group of Nones.
    low = seen.per_group(seen.all_totals, lambda groups: groups.sort(1).values[:, 0])
    high = seen.per_group(seen.all_totals, lambda groups: groups.nan_to_num(-torch.inf).amax(1)).maximum(low)
    verdicts = Numbers(torch.where(judged, right, torch.nan), nan_is_missing=True)
    stored: dict[str, Column] = {"correct": Computed(lambda n: None if verdicts[n] is None else bool(verdicts[n]))}
    size = seen.group_size
    return Rows(batch.ids, batch.real, columns, stored=stored, high=Numbers(high), low=Numbers(low), unit_size=size)


@rows.register
def _rollouts(seen: Rollouts) -> Rows:
    made = _completions(seen)
    made.join(_rewards(seen))
    return made


@rows.register
def _queued(seen: QueuedRollouts) -> Rows:
    made, totals = _completion_rows(seen.completions, seen.examples), Listed(seen.totals)
    made.built_in |= {"group": Listed(seen.groups), "reward": totals, "advantage": Listed(seen.advantages)}
    made.stored["correct"] = Listed([None if total is None else total > 0 for total in seen.totals])
    made.high = made.low = totals
    return made
