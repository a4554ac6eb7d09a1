"""A row shows what was scored and who wrote it, and no cell ends a run."""

import gc
import json

import pytest
import torch
import trl
from datasets import Dataset

from metricsbus import MetricsBus, load_run
from tests.promises.support import AfterStep, chat, constant, saying, spelling_grpo
from tests.support import oracle, stock, tiny
from tests.support.runs import lines, no_notices, notices

TABLES = ("samples", "examples")


def sft(out, rows, **config):
    args = tiny.arguments(trl.SFTConfig, out, max_steps=1, learning_rate=0.0, loss_type="nll", **config)
    parts = {"train_dataset": Dataset.from_list(rows), "processing_class": tiny.tokenizer()}
    with no_notices():
        trl.SFTTrainer(tiny.model(), args, callbacks=[MetricsBus(keep="text")], **parts).train()


@pytest.mark.parametrize("column", ["messages", "prompt", "text"])
def test_tokenized_rows_that_lack_their_text_are_decoded(column, tmp_path):
    tokenizer = tiny.tokenizer()
    given = chat("ab", "cd") if column == "messages" else "u:ab"
    rows = [
        {"input_ids": tokenizer("u:ab<eos>a:cd<eos>")["input_ids"], column: given},
        {"input_ids": tokenizer("a bad<eos>")["input_ids"], column: None},
    ]
    sft(tmp_path, rows)
    for table in TABLES:
        shown = load_run(tmp_path, table).sort_values("length")
        prose, talk = shown.prompt + shown.completion
        assert prose == "a bad" and "ab" in talk and "cd" in talk


@pytest.mark.parametrize("max_length", [10, 20])
def test_a_chat_that_max_length_cuts_shows_the_text_that_was_scored(max_length, tmp_path):
    sft(tmp_path, [{"messages": chat("ab", "cd", "ef", "ggghhh")}], max_length=max_length)
    tokenizer = tiny.tokenizer()
    # Every token but the first carries loss.
    scored = tokenizer.decode(tokenizer("u:ab<eos>a:cd<eos>u:ef<eos>a:ggghhh<eos>")["input_ids"][1:max_length])
    for table in TABLES:
        [row] = load_run(tmp_path, table).itertuples()
        assert row.completion == scored.removesuffix("<eos>")
        assert row.prompt == ("user: ab\nassistant: cd\nuser: ef" if "ef" in scored else "u")


def test_a_pair_that_max_length_cuts_shows_the_text_that_was_scored(tmp_path):
    data = Dataset.from_list([{"prompt": "ab:", "chosen": "cdefgh", "rejected": "d"}])
    stock.dpo(tmp_path, data=data, max_length=6).evaluate()
    for table in TABLES:
        [row] = load_run(tmp_path, table).itertuples()
        assert (row.prompt, row.chosen, row.rejected) == ("ab:", "cde", "d")


def test_a_column_named_like_a_built_in_one_is_shown_beside_it(tmp_path):
    def size(completions, log_extra, **_):
        for name in ("reward", "completion", "step", "group"):
            log_extra(name, [f"{name} of {text}" for text in completions])
        return [float(len(text)) for text in completions]

    data = Dataset.from_list([{"prompt": x, "group": f"team {x}", "length": -1} for x in "pq"])
    bus = {"columns": ["group", "length"]}
    spelling_grpo(tmp_path, bus, data, size, saying("a", "bb", "ccc", "dddd")).train()
    for table in TABLES:
        rows = load_run(tmp_path, table).sort_values("reward").to_dict("records")
        assert [(row["step"], row["reward"], row["length"]) for row in rows] == [(1, n, n + 1) for n in (1, 2, 3, 4)]
        assert len({row["group"] for row in rows}) == 2
        for row in rows:
            assert (row["dataset/group"], row["dataset/length"]) == (f"team {row['prompt']}", -1)
            for name in ("reward", "completion", "step", "group"):
                assert row[f"extra/{name}"] == f"{name} of {row['completion']}"


def test_log_extra_takes_whatever_trl_takes(tmp_path):
    def size(completions, log_extra, **_):
        log_extra("mapped", map(len, completions))
        log_extra("generated", (len(text) for text in completions))
        log_extra(column="tensor", values=torch.tensor([len(text) for text in completions]))
        for text in completions:
            log_extra("one by one", [len(text)])
        log_extra("too short", [1])
        return [float(len(text)) for text in completions]

    trainer = spelling_grpo(tmp_path, {}, tiny.prompts(2), size, saying("a", "bb", "ccc", "dddd"))
    with notices():
        trainer.train()
    for name in ("mapped", "generated", "tensor", "one by one"):
        assert list(trainer._logs["extra"][name]) == [1, 2, 3, 4]
        for table in TABLES:
            assert list(load_run(tmp_path, table).sort_values("reward")[name]) == [1, 2, 3, 4], name


def with_a_tool(out, arguments, result):
    """Real tool calling: each of 4 completions calls `lookup` once, and then says "Found"."""
    from trl.chat_template_utils import qwen3_chat_template

    def lookup(query: str, type: str):
        """Looks something up.

        Args:
            query: What to look for.
            type: The kind of result.
        """
        return result

    tokenizer = tiny.tokenizer(None)
    tokenizer.chat_template = qwen3_chat_template
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    turns = iter([f"<tool_call>\n{json.dumps({'name': 'lookup', 'arguments': arguments})}\n</tool_call>", "Found"])

    class Scripted(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            ids = tokenizer(next(turns))["input_ids"] + [tokenizer.eos_token_id]
            return [list(ids) for _ in prompt_ids], None, None

    sizes = {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 400}
    args = tiny.arguments(trl.GRPOConfig, out, max_steps=1, **sizes)
    parts = {"processing_class": tokenizer, "tools": [lookup], "callbacks": [MetricsBus()]}
    model, data = tiny.model(vocab_size=len(tokenizer)), tiny.prompts(2, chat=True)
    with no_notices():
        Scripted(model, constant("one", 1.0), args, data, **parts).train()


@pytest.mark.trl_latest
@pytest.mark.parametrize(
    ("kind", "result"),
    [
        ("video", [{"type": "text", "title": "Otters"}]),
        ("image", [{"type": "text", "text": "Otters"}, {"type": "video", "title": "Swimming"}]),
        ("text", "Otters"),
    ],
)
def test_a_tool_call_keeps_its_arguments_and_its_result_is_not_the_models(kind, result, tmp_path):
    with_a_tool(tmp_path, {"query": "otters", "type": kind}, result)
    for table in TABLES:
        completions = list(load_run(tmp_path, table).completion)
        assert len(completions) == 4
        for text in completions:
            assert f'lookup({{"query": "otters", "type": "{kind}"}})' in text and text.endswith("assistant: Found")
            assert "tool (lookup): " in text and "Otters" in text and ("Swimming" in text) == (kind == "image")
    for row in load_run(tmp_path, "examples").itertuples():
        [(start, stop)] = row.completion_environment
        assert "Otters" in row.completion[start:stop] and "Found" not in row.completion[start:stop]
        assert row.completion_messages[0]["tool_calls"][0]["function"]["arguments"] == {"query": "otters", "type": kind}
    view = lines(tmp_path, "samples")[0]["tokens"]["completion"]
    outside = "".join(text for text, flag in zip(view["text"], view["environment"], strict=True) if flag)
    assert "<tool_response>" in outside and "Found" not in outside and "lookup" not in outside


@pytest.mark.parametrize("prompt", ["go:", chat("go")], ids=["text", "chat"])
def test_what_an_environment_wrote_is_shown_and_marked(prompt, tmp_path):
    mask = [1, 1, 0, 0, 0, 1, 1, 1]
    data = Dataset.from_list([{"prompt": prompt}] * 2)
    trainer = spelling_grpo(tmp_path, {}, data, constant("one", 1.0), saying("abENVcd", env_mask=mask), learning_rate=0)
    trainer.train()
    row, [stored, *_] = lines(tmp_path, "samples")[0], load_run(tmp_path, "examples").itertuples()
    assert "environment: ENV" in row["completion"] and row["length"] == 5
    [(start, stop)] = stored.completion_environment
    assert stored.completion[start:stop].removeprefix("environment: ") == "ENV"

    view, tokenizer = row["tokens"]["completion"], trainer.processing_class
    assert view["text"] == [*"abENVcd", "<eos>"] and view["environment"] == [not flag for flag in mask]
    scored = oracle.token_values(trainer.model, stock.encoded(tokenizer, prompt), tokenizer("abENVcd<eos>").input_ids)
    expected = [token["logp"] if flag else None for token, flag in zip(scored, mask, strict=True)]
    assert view["logprob"] == pytest.approx(expected, abs=1e-4)


def tensor_bytes():
    gc.collect()
    storages = [item.untyped_storage() for item in gc.get_objects() if type(item) is torch.Tensor]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.slow
def test_the_tensors_held_for_a_long_window_stop_growing(tmp_path):
    def rollout(prompts, trainer):
        return stock.scripted_rollout(prompts, trainer) | {"completion_ids": [[3] * 16_000 for _ in prompts]}

    sizes = {"per_device_train_batch_size": 4, "max_completion_length": 16_000, "max_steps": 80, "logging_steps": 500}
    args = tiny.arguments(trl.GRPOConfig, tmp_path, num_generations=2, **sizes)
    model, held = tiny.model(num_hidden_layers=0, max_position_embeddings=2**15), {}
    parts = {"processing_class": tiny.tokenizer(), "rollout_func": rollout}
    watch = AfterStep(lambda step: held.update({step: tensor_bytes()}) if step in (20, 80) else None)
    # Prompts of one length need no attention mask, which would take a gigabyte.
    data = tiny.prompts().map(lambda _: {"prompt": "a:"})
    trl.GRPOTrainer(model, stock.by_number, args, data, callbacks=[MetricsBus(), watch], **parts).train()
    # A step's ids, log-probs and entropies take 1 MiB, so keeping them all would add 60.
    assert held[80] - held[20] < 10 * 2**20
    assert len(load_run(tmp_path, "examples", columns="step")) == 320 and len(lines(tmp_path, "samples")) == 32
