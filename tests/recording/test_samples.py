import json
import statistics
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from metricsbus import Recorder
from metricsbus.common.notices import Notices
from metricsbus.observations.batch import Batch
from metricsbus.recording.cells import Listed, Tokens
from metricsbus.recording.render import Renderer
from metricsbus.recording.rows import BUILT_IN, SCORES, Rows
from metricsbus.recording.sample_buffer import MAX_BATCHES, SampleBuffer
from tests.support import tiny
from tests.support.runs import collector_of, notices


def table(scores, limit, batch=7):
    metrics = Recorder(max_samples=limit)
    for numbers in metrics.track(torch.arange(len(scores)).split(batch)):
        metrics.samples(number=numbers, score=[scores[n] for n in numbers])
        assert len(collector_of(metrics).samples) <= MAX_BATCHES + 2 * limit
    return [row["number"] for row in metrics.flush().samples]


def test_the_table_has_the_best_the_worst_and_a_fair_draw():
    kept = table(range(2000), 32)
    assert len(kept) == 32 and {*range(8), *range(1992, 2000)} <= set(kept)
    assert 600 < statistics.fmean(kept[8:-8]) < 1400
    assert len(set(kept) & set(table([(n * 7919) % 2000 for n in range(2000)], 32, batch=3))) >= 16
    assert table(range(5), 32) == [0, 1, 2, 3, 4] and table(range(5), 0) == []
    assert {1, 2} <= set(table([None, 1, 5, float("nan"), 3, 3, 3], 2))


def test_a_second_call_adds_columns_and_a_repeated_column_adds_rows():
    metrics = Recorder()
    for batch in metrics.track([["a", "b"]]):
        metrics.samples(prompt=batch, note="first")
        metrics.samples(mixed=[1, None])
        metrics.samples(prompt=["c", "d"])
        batch[0] = "changed"
    assert sorted(metrics.flush().samples, key=lambda row: row["prompt"]) == [
        {"prompt": "a", "note": "first", "mixed": 1},
        {"prompt": "b", "note": "first", "mixed": None},
        {"prompt": "c"},
        {"prompt": "d"},
    ]


def test_only_kept_rows_are_decoded_and_packs_come_apart():
    tokenizer = tiny.tokenizer()
    counted = SimpleNamespace(decode=mock.Mock(wraps=tokenizer.decode), pad_token_id=tiny.PAD)
    metrics = Recorder(max_samples=2, tokenizer=counted)
    pack = {"input_ids": torch.tensor([[2, 3, 4, 5, 6, 0]]), "position_ids": torch.tensor([[0, 1, 0, 0, 1, 0]])}
    for batch in metrics.track([pack] * 50):
        metrics.samples(text=batch["input_ids"], score=[0, 1, 2])
    assert sorted(row["text"] for row in metrics.flush().samples) == ["ab", "de"]
    assert counted.decode.call_count <= 4  # of 150 rows: the best, the worst, and as many drawn ones as there are slots


def test_chats_tools_images_and_long_text():
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    chat = [
        {
            "role": "user",
            "content": [{"type": "image", "image": Image.new("L", (2, 3))}, {"type": "text", "text": "Hi"}],
        },
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": "2", "tool_calls": None},
    ]
    metrics = Recorder()
    metrics.samples(chat=[chat], image=[Image.new("L", (2, 3))], long=["<" + "x" * 10**7 + ">"], data=[{"a": [1]}])
    [row] = metrics.flush().samples
    assert row["chat"] == 'user: [image 2x3]\nHi\nassistant: [thinks] Hm\n[calls add({"a": 1})]\ntool (add): 2'
    assert (row["image"], row["data"]) == ("[image 2x3]", '{"a": [1]}')
    assert len(row["long"]) < 8_100 and row["long"][0] + row["long"][-1] == "<>" and "characters cut" in row["long"]


def viewed(tokenizer, text, redact=None):
    ids = np.array(tokenizer(text)["input_ids"])
    scores = {"logprob": np.full(len(ids), -1.0), "logratio": np.full(len(ids), 2.0)}
    renderer, candidates = Renderer(tokenizer, Notices(), redact), SampleBuffer(1)
    candidates.add(
        [Rows([0], {(BUILT_IN, "completion"): Listed([Tokens(ids)]), (SCORES, "completion"): Listed([scores])})]
    )
    return [row.cells for row in renderer.finished(renderer.redacted(candidates.end_window()))]


def test_tokens_that_share_a_character_are_one_piece():
    [row] = viewed(tiny.tokenizer(None), "aé🙂 b")
    view = {"text": ["a", "é", "🙂", " ", "b"], "logprob": [-1, -2, -4, -1, -1], "logratio": [2, 4, 8, 2, 2]}
    assert row == {"completion": "aé🙂 b", "tokens": {"completion": view}}


def test_a_token_keeps_the_space_that_it_loses_when_decoded_alone():
    backend = Tokenizer(models.WordLevel({"▁to": 0, "▁be": 1}, "▁to"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    [row] = viewed(PreTrainedTokenizerFast(tokenizer_object=backend), "to be to")
    assert row["tokens"]["completion"]["text"] == ["to", " be", " to"]


def test_redaction_also_takes_the_token_view():
    [row] = viewed(tiny.tokenizer(None), "key=hunter2", lambda text: text.replace("hunter2", "***"))
    assert row == {"completion": "key=***"}


@pytest.mark.parametrize("redact", [lambda text: int(text), lambda text: None])
def test_a_failed_redaction_withholds_the_row_and_does_not_quote_it(redact):
    with notices() as heard:
        assert viewed(tiny.tokenizer(None), "hunter2", redact) == []
    assert len(heard) == 1 and "withheld" in heard[0] and "hunter2" not in json.dumps(heard)


def test_the_same_examples_in_another_order_are_not_taken_for_one_batch():
    metrics = Recorder()
    for ids, columns in (([0, 1, 2], {"prompt": list("abc")}), ([0, 2, 1], {"note": list("acb")})):
        with collector_of(metrics).about(Batch(ids, 3)):
            metrics.samples(**columns)
    rows = metrics.flush().samples
    assert len(rows) == 6 and all(len(row) == 1 for row in rows)
