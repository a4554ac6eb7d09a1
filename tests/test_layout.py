import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from metricsbus import SequenceLayout


def lengths(pad_token_id=None, **batch):
    return SequenceLayout.from_batch({k: torch.tensor(v) for k, v in batch.items()}, pad_token_id).lengths.tolist()


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ({"position_ids": [[0, 1, 2, 0]]}, [3, 1]),
        ({"position_ids": [0, 0, 0]}, [1, 1, 1]),
        ({"position_ids": [[5, 6, 7, 0, 1]]}, [3, 2]),
        ({"position_ids": [[0, 1, 0], [0, 1, 2]]}, [2, 1, 3]),
        ({"position_ids": [[0, 0, 0, 1]], "attention_mask": [[0, 0, 1, 1]]}, [2]),
        ({"position_ids": [[0, 1, 1, 2]], "attention_mask": [[1, 1, 0, 1]]}, [3]),
        ({"position_ids": [[0, 1, 0, 0]], "attention_mask": [[1, 1, 1, 0]]}, [2, 1]),
        ({"position_ids": [[0, 1, 2]], "attention_mask": [[1, 1, 0], [0, 0, 0]]}, [2, 0]),
        ({"position_ids": [[0, 1, 2, 3, 4, 5]], "cu_seq_lens_q": [0, 2, 5, 5]}, [2, 3]),
        (
            {"input_ids": [[5, 6, 0], [5, 0, 0]], "attention_mask": [[1, 1, 0], [1, 0, 0]], "cu_seq_lens_q": [0, 2, 3]},
            [2, 1],
        ),
        ({"cu_seq_lens_q": [0, 1, 4]}, [1, 3]),
        ({"seq_idx": [[0, 0, 1, -1]]}, [2, 1]),
        ({"input_ids": [[4, 5], [6, 7]], "labels": [0, 1]}, [2, 2]),
    ],
)
def test_boundaries(batch, expected):
    assert lengths(**batch) == expected


@pytest.mark.parametrize("positions", [[0, 0], [0, 1]])
@pytest.mark.parametrize("listed", [False, True])
def test_unlabelled_pad_tokens_that_close_a_pack_are_padding(positions, listed):
    batch = {
        "input_ids": [[5, 6, 9, 9, 9]],
        "labels": [[-100, 6, 9, -100, -100]],
        "position_ids": [[0, 1, 2, *positions]],
    }
    if listed:
        batch["cu_seq_lens_q"] = [0, 3, 5] if positions[1] else [0, 3, 4, 5]
    assert lengths(pad_token_id=9, **batch) == [3]
    assert sum(lengths(**batch)) == 5


@pytest.mark.parametrize(
    ("batch", "named"),
    [
        ({"input_ids": [[1, 2, 3]], "position_ids": [[0, 1]]}, "position_ids.*input_ids"),
        ({"input_ids": [[1, 2, 3]], "cu_seq_lens_q": [0, 4]}, "cu_seq_lens_q.*input_ids"),
        ({"input_ids": [[1, 2, 3]], "cu_seq_lens_q": [0, 2, 1]}, "cu_seq_lens_q"),
        ({"input_ids": [[1, 2], [3, 4]], "cu_seq_lens_q": [0, 3, 4]}, "cu_seq_lens_q.*crosses"),
        ({"seq_idx": [[0, 0, 1]], "cu_seq_lens_q": [0, 1, 3]}, "seq_idx and cu_seq_lens_q"),
        ({"seq_idx": [[0, 0, 1]], "position_ids": [[0, 0, 1]]}, "seq_idx and position_ids"),
        ({"pixels": [[1]]}, "input_ids.*pixels"),
    ],
)
def test_contradictions_name_the_fields(batch, named):
    with pytest.raises(ValueError, match=named):
        lengths(**batch)


def test_sums_means_and_gradients_stay_within_a_sequence():
    layout = SequenceLayout.from_batch({"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5, 6]])})
    values = torch.full((1, 10), -1.0, requires_grad=True)
    scored = layout.positions > 0
    assert layout.sum(values, scored).tolist() == layout.sum(values[:, 1:], scored).tolist() == [-2, -6]
    layout.mean(values.masked_fill(~scored, torch.nan), scored).sum().backward()
    assert values.grad[0].tolist() == pytest.approx([0, 1 / 2, 1 / 2, 0, *[1 / 6] * 6])
    with pytest.raises(ValueError, match=r"\[1, 10, ...\], got \[2, 3\]"):
        layout.unpack(torch.zeros(2, 3))


def test_a_nan_stays_in_its_own_sequence_and_a_pack_may_be_all_padding():
    layout = SequenceLayout.from_batch({"seq_idx": torch.tensor([[-1, 0, 0, 1], [2, -1, 3, -1]])})
    values = torch.tensor([[torch.nan, 1, 2, torch.nan], [4, torch.inf, 8, torch.nan]])
    sums = layout.sum(torch.stack([values, -values], -1))
    assert sums.nan_to_num(99).tolist() == [[3, -3], [99, 99], [4, -4], [8, -8]]
    assert SequenceLayout.from_batch({"seq_idx": torch.tensor([[-1, -1]])}).sum(torch.ones(1, 2)).tolist() == []


def build(rows, form, spare):
    """Packs `rows`, each a list of sequences, by hand."""
    width = max(sum(map(len, row)) for row in rows) + spare
    fields = {name: [] for name in ("input_ids", "labels", "position_ids", "seq_idx", "attention_mask")}
    offsets, number = [0], 0
    for row in rows:
        tokens = []
        for sequence in row:
            tokens += [(token, token, place, number, 1) for place, token in enumerate(sequence)]
            offsets.append(offsets[-1] + len(sequence))
            number += 1
        padding = [(0, -100, 0, -1, 0)] * (width - len(tokens))
        offsets.append(offsets[-1] + len(padding))
        for name, column in zip(
            fields, zip(*(padding + tokens if form == "left" else tokens + padding), strict=True), strict=True
        ):
            fields[name].append(column)
    batch = {name: torch.tensor(column) for name, column in fields.items()} | {"cu_seq_lens_q": torch.tensor(offsets)}
    kept = {"left": ["attention_mask", "position_ids"], "right": ["attention_mask", "position_ids"]}.get(form, [form])
    return {name: batch[name] for name in ("input_ids", "labels", *kept)}, batch["position_ids"]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(
        st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=5), min_size=1, max_size=4), min_size=1, max_size=3
    ),
    st.sampled_from(["left", "right", "position_ids", "seq_idx", "cu_seq_lens_q"]),
    st.integers(0, 3),
)
def test_random_packs_round_trip(rows, form, spare):
    batch, positions = build(rows, form, spare)
    before = copy.deepcopy(batch)
    layout, sequences = SequenceLayout.from_batch(batch, pad_token_id=0), [s for row in rows for s in row]
    longest = max(map(len, sequences))
    assert layout.unpack(batch["input_ids"], fill=-1).tolist() == [s + [-1] * (longest - len(s)) for s in sequences]
    assert layout.unpack(positions).tolist() == [[*range(len(s)), *[0] * (longest - len(s))] for s in sequences]
    assert layout.unpack(batch["input_ids"][..., None].expand(-1, -1, 2)).shape == (len(sequences), longest, 2)
    assert layout.sum(batch["input_ids"]).tolist() == [sum(s) for s in sequences]
    assert layout.mean(batch["input_ids"].double()).tolist() == pytest.approx([sum(s) / len(s) for s in sequences])
    assert batch.keys() == before.keys() and all(torch.equal(batch[name], before[name]) for name in batch)
