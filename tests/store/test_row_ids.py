"""A sampled row is one of the store's, and a row's ids and text are those of what was really trained on."""

import threading
from collections import Counter

import pytest
import torch
import trl
from datasets import Dataset

from metricsbus import MetricsBus, drop_prompts, load_run
from metricsbus.bus import examples as sender
from metricsbus.text.content import prompt_id
from tests.promises.support import chat, constant, saying, spelling_grpo
from tests.store import trainers
from tests.support import stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import lines, no_notices

TABLES = ("samples", "examples")
RUNS = {
    "dpo": ("dpo", {"logging_steps": 3}),
    "sft": ("sft", {"logging_steps": 3}),
    "grpo": ("grpo", {"logging_steps": 3}),
    "a rollout over several logs": ("grpo", {"steps_per_generation": 3}),
    "a rollout used twice": ("bundled grpo", {"steps_per_generation": 2, "num_iterations": 2, "logging_steps": 3}),
}


def assert_tables_are_chosen_from_the_store(out):
    stored, sampled = load_run(out, "examples").set_index("example_id"), lines(out, "samples")
    assert {row["split"] for row in sampled} == {"train", "eval"}
    for row in sampled:
        same = stored.loc[row["example_id"]]
        shared = {"split", "prompt_id", "prompt", "completion", "chosen", "reward", "margin", "group"} & row.keys()
        assert len(shared) >= 4
        assert {name: same[name] for name in shared} == {name: row[name] for name in shared}
        assert same.step <= row["step"]


def train_all(out, runs):
    for run in runs:
        name, config = RUNS[run]
        with no_notices():
            trainers.build(name, out / run, {"keep": "text", "max_samples": 4}, eval_strategy="epoch", **config).train()


@pytest.mark.trl_latest
@pytest.mark.parametrize("run", RUNS)
def test_a_sampled_row_has_its_stored_ids(run, tmp_path):
    train_all(tmp_path, [run])
    assert_tables_are_chosen_from_the_store(tmp_path / run)


@pytest.mark.slow
@pytest.mark.trl_latest
def test_also_on_two_ranks(tmp_path):
    run_ranks(2, train_all, tmp_path, RUNS)
    for run in RUNS:
        assert_tables_are_chosen_from_the_store(tmp_path / run)
        assert {row["example_id"].split("-")[1] for row in lines(tmp_path / run, "samples")} == {"0000", "0001"}


def test_rows_from_before_a_resume_keep_their_ids(tmp_path):
    config = {"logging_steps": 4, "save_strategy": "steps", "save_steps": 2, "max_steps": 4, "eval_strategy": "steps"}
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        stock.dpo(tmp_path, per_device_train_batch_size=2, **config).train(checkpoint)
    assert_tables_are_chosen_from_the_store(tmp_path)
    attempts = Counter(row["example_id"].split("-")[0] for row in lines(tmp_path, "samples", "train"))
    assert list(attempts.values()) == [4, 4]


def test_a_table_with_room_has_each_completion_at_the_log_of_its_first_use(tmp_path):
    stock.grpo(tmp_path, data=tiny.prompts(6), steps_per_generation=3, logging_steps=1).train()
    stored = load_run(tmp_path, "examples")
    assert len(stored) == 12
    assert sorted((row["step"], row["example_id"]) for row in lines(tmp_path, "samples")) == sorted(
        zip(stored.step, stored.example_id, strict=True)
    )


def test_a_users_rows_get_a_prompt_id_and_a_users_column_keeps_its_name(tmp_path):
    def also(trainer, inputs):
        texts = [f"count to {x:g}" for x in inputs["x"].tolist()]
        trainer.metrics.samples(prompt=texts, example_id=inputs["x"])

    stock.plain(tmp_path, {}, stock.numbers([1, 2]), also=also).evaluate()
    stored, sampled = load_run(tmp_path, "examples"), lines(tmp_path, "samples")
    assert list(stored.prompt_id) == [row["prompt_id"] for row in sampled]
    assert [(row["example_id"], row["metricsbus/example_id"]) for row in sampled] == [*enumerate(stored.example_id, 1)]
    data = Dataset.from_dict({"prompt": ["count to 1", "count to 2", "count to 3"]})
    assert list(drop_prompts(data, stored.prompt_id)["prompt"]) == ["count to 3"]


def test_without_a_store_a_sampled_row_has_no_example_id(tmp_path):
    stock.dpo(tmp_path, {"keep": None}, tiny.pairs(1)).evaluate()
    [row] = lines(tmp_path, "samples")
    assert "example_id" not in row
    assert row["prompt_id"] == prompt_id(tiny.pairs(1)[0]["prompt"])


def test_a_text_is_redacted_once_for_the_table_and_the_store(tmp_path):
    redacted = Counter()

    def redact(text):
        redacted[text] += 1
        return text

    def also(trainer, inputs):
        trainer.metrics.samples(note=[f"note {x:g}" for x in inputs["x"].tolist()])

    # A checkpoint waits for the store, so the two threads do not meet on one cell.
    config = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2, "save_only_model": True}
    stock.plain(tmp_path, {"redact": redact}, stock.numbers([1, 2, 3, 4]), also=also, **config).train()
    assert len(lines(tmp_path, "samples")) == len(load_run(tmp_path, "examples")) == 4
    assert [redacted[f"note {n}"] for n in (1, 2, 3, 4)] == [1] * 4


def test_the_stores_thread_takes_its_ranks_device(tmp_path, monkeypatch):
    device, used = torch.device("cuda", 3), []
    monkeypatch.setattr(sender, "current_device", lambda: device)
    monkeypatch.setattr(sender, "use_device", lambda one: used.append((threading.current_thread().name, one)))
    stock.dpo(tmp_path, data=tiny.pairs(1)).evaluate()
    assert set(used) == {("metricsbus-store", device)}


@pytest.mark.parametrize("secret", ["madeUpValue4711x", "hf_" + "Zq" * 17, "JaneExample"])
def test_a_secret_across_the_point_where_a_pairs_sides_part_is_not_shown_in_halves(secret, tmp_path, monkeypatch):
    monkeypatch.setenv("DEMO_API_KEY", "madeUpValue4711x")
    data = Dataset.from_list([{"chosen": f"key {secret} ok", "rejected": f"key {secret[:8]}. No"}])
    bus = MetricsBus(redact=(lambda text: text.replace(secret, "<REDACTED>")) if "Jane" in secret else None)
    args = tiny.arguments(trl.DPOConfig, tmp_path, max_steps=1)
    parts = {"train_dataset": data, "processing_class": tiny.tokenizer(None), "callbacks": [bus]}
    trl.DPOTrainer(tiny.model(0, 258), tiny.model(1, 258), args, **parts).train()
    for table in TABLES:
        [row] = load_run(tmp_path, table).itertuples()
        assert (row.prompt, row.chosen, row.rejected) == ("key <REDACTED>", "<REDACTED> ok", ". No")
    assert "chosen" not in lines(tmp_path, "samples")[0].get("tokens", {})


def test_a_pair_says_whether_it_was_cut_and_whether_its_sides_still_differ(tmp_path):
    sides = [("c", "d"), ("cdefgh", "d"), ("cdefgh", "cdefgg")]
    data = Dataset.from_list([{"prompt": "ab:", "chosen": one, "rejected": other} for one, other in sides])
    stock.dpo(tmp_path, data=data, max_length=6).evaluate()
    rows = load_run(tmp_path, "examples").sort_values("dataset_row")
    assert (list(rows.truncated), list(rows.same_tokens)) == ([False, True, True], [False, False, True])


@pytest.mark.parametrize("prompt", ["go:", chat("go:")], ids=["text", "chat"])
def test_a_reward_function_that_edits_what_it_is_given_changes_no_row(prompt, tmp_path):
    def editing(prompts, completions, completion_ids, **_):
        for n in range(len(completions)):
            if isinstance(completions[n], str):
                prompts[n] = completions[n] = "edited"
            else:
                prompts[n][0]["content"] = completions[n][0]["content"] = "edited"
            completion_ids[n].append(5)
        return [1.0] * len(completions)

    spelling_grpo(tmp_path, {}, Dataset.from_list([{"prompt": prompt}] * 2), editing, saying("hello")).train()
    expected = ("go:", "hello") if prompt == "go:" else ("user: go:", "assistant: hello")
    for table in TABLES:
        rows = {(x.prompt, x.completion, x.length, x.prompt_id) for x in load_run(tmp_path, table).itertuples()}
        assert rows == {(*expected, 6, prompt_id(prompt))}


class Stateless:
    def reset(self, **_):
        return None

    def wait(self) -> str:
        """Waits."""
        return "done"


class Seeded(Stateless):
    def reset(self, seed, **_):
        self.seed = seed


class Opaque(Stateless):
    def reset(self, **row):
        self.row = row


class Shuffling(Seeded):
    """Each completion of a group gets a prompt of its own."""

    resets = 0

    def reset(self, seed, **_):
        Shuffling.resets += 1
        return f" {Shuffling.resets}"


def played(out, environment, data):
    from trl.chat_template_utils import qwen3_chat_template

    tokenizer = tiny.tokenizer(None)
    tokenizer.chat_template = qwen3_chat_template
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    sizes = {"per_device_train_batch_size": 6, "num_generations": 2, "max_completion_length": 2}
    args = tiny.arguments(trl.GRPOConfig, out, max_steps=1, **sizes)
    model = tiny.model(vocab_size=len(tokenizer), num_hidden_layers=0)
    parts = {"processing_class": tokenizer, "environment_factory": environment, "callbacks": [MetricsBus()]}
    with no_notices():
        trl.GRPOTrainer(model, constant("one", 1.0), args, data, **parts).train()
    return load_run(out, "examples")


@pytest.mark.trl_latest
@pytest.mark.parametrize(
    ("environment", "prompt"), [(Seeded, "Play."), (Opaque, "Play."), (Shuffling, "Play."), (Shuffling, None)]
)
def test_tasks_behind_one_prompt_get_ids_of_their_own(environment, prompt, tmp_path):
    data = Dataset.from_list([{"seed": n} | ({"prompt": chat(prompt)} if prompt else {}) for n in range(3)])
    rows = played(tmp_path, environment, data)
    assert rows.prompt.nunique() == (6 if environment is Shuffling else 1)
    assert rows.prompt_id.nunique() == rows.group.nunique() == 3
    assert set(rows.groupby(["group", "prompt_id", "dataset_row"]).size()) == {2}
    assert list(drop_prompts(data, rows[rows.dataset_row == 1].prompt_id)["seed"]) == [0, 2]


@pytest.mark.trl_latest
def test_an_environment_that_reads_no_column_changes_no_id(tmp_path):
    data = Dataset.from_list([{"prompt": chat(text), "answer": 1} for text in "abc"])
    assert set(played(tmp_path, Stateless, data).prompt_id) == set(map(prompt_id, data["prompt"]))


def test_drop_prompts_takes_a_plain_dict_of_datasets():
    sets = {name: Dataset.from_dict({"prompt": list(prompts)}) for name, prompts in (("one", "ab"), ("two", "cd"))}
    kept = drop_prompts(sets, [prompt_id("a")])
    assert type(kept) is dict
    assert {name: list(data["prompt"]) for name, data in kept.items()} == {"one": ["b"], "two": ["c", "d"]}
    with pytest.warns(UserWarning, match="none of the 1 listed prompts"):
        drop_prompts(sets, [prompt_id("z")])
    with pytest.raises(TypeError, match="got list"):
        drop_prompts({"one": [{"prompt": "a"}]}, [prompt_id("a")])
