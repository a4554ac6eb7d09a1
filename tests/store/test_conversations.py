"""Tool calls and environments in TRL's GRPO. The model's turns are scripted; all else is TRL's own."""

import json
from collections import Counter
from pathlib import Path

import pytest
import trl
from datasets import Dataset

from metricsbus import MetricsBus, load_run
from tests.promises.support import constant, saying, spelling_grpo
from tests.store.trainers import examples
from tests.support import stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import assert_has, lines, no_notices

TAU_BENCH = Path(__file__).parents[3] / "shared/data/tau-bench/airline.jsonl"

pytestmark = pytest.mark.trl_latest


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


#: What the model says to each question, turn by turn.
SCRIPTS = {
    "Q1": [f"<think>\nI had better divide.\n</think>\n\n{call('divide', a=6, b=3)}", "Two"],
    "Q2": [f"{call('divide', a=1, b=0)}\n{call('spell', word='no')}", call("divide", a=1, b=1), "One"],
    "Q3": ["No idea"],
    "Q4": [call("guess"), "Sorry"],
    "Q5": [call("divide", a=2, b=0), "Never"],
}
#: Each question's turns, calls and failed calls.
COUNTS = {"Q1": (2, 1, 0), "Q2": (3, 3, 1), "Q3": (1, 0, 0), "Q4": (2, 1, 1), "Q5": (2, 1, 1)}
#: For two completions of each question.
LOGGED = {"divide/calls": 8, "divide/failure_rate": 0.5, "spell/calls": 2, "spell/failure_rate": 0, "unknown/calls": 2}
LOGGED = {f"tools/{key}": value for key, value in (LOGGED | {"unknown/failure_rate": 1}).items()}


def divide(a: int, b: int) -> float:
    """Divides.

    Args:
        a: Top.
        b: Bottom.
    """
    return a / b


async def spell(word: str) -> str:
    """Spells.

    Args:
        word: Any.
    """
    return "-".join(word)


class Desk:
    def reset(self, **_):
        return " Be brief."

    def divide(self, a: int, b: int) -> float:
        return divide(a, b)

    def spell(self, word: str) -> str:
        return "-".join(word)

    divide.__doc__, spell.__doc__ = globals()["divide"].__doc__, globals()["spell"].__doc__

    def get_reward(self):
        return 0.5


class Scripted(trl.GRPOTrainer):
    def _generate_single_turn(self, prompt_ids, *args, **kwargs):
        tokenizer, said = self.processing_class, []
        for text in tokenizer.batch_decode(prompt_ids) if prompt_ids else ():
            script = next(script for question, script in SCRIPTS.items() if f"user\n{question}" in text)
            said.append(tokenizer(script[text.count("<|im_start|>assistant") - 1] + tokenizer.eos_token)["input_ids"])
        return said, None, None


def converse(out):
    from trl.chat_template_utils import qwen3_chat_template

    tokenizer = tiny.tokenizer(None)
    tokenizer.chat_template = qwen3_chat_template
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in SCRIPTS])
    # A step has all five questions. An evaluation's last batch is half filler.
    sizes = {"per_device_train_batch_size": 5, "per_device_eval_batch_size": 2, "num_generations": 2}
    for name, parts in (("tools", {"tools": [divide, spell]}), ("environment", {"environment_factory": Desk})):
        args = tiny.arguments(trl.GRPOConfig, out / name, max_steps=1, max_completion_length=600, **sizes)
        model = tiny.model(vocab_size=len(tokenizer), num_hidden_layers=0)
        trainer = Scripted(model, constant("one", 1.0), args, data, data, tokenizer, callbacks=[MetricsBus()], **parts)
        with no_notices():
            trainer.train()
            trainer.evaluate()


@pytest.fixture(scope="module")
def conversed(tmp_path_factory):
    out = tmp_path_factory.mktemp("conversed")
    run_ranks(2, converse, out)
    return out


@pytest.mark.parametrize("way", ["tools", "environment"])
def test_each_tools_calls_and_failures_are_exact_and_the_rows_agree(conversed, way):
    train, _, evaluation = lines(conversed / way)
    assert_has(train["metrics"], LOGGED, rel=0, abs=0)
    assert_has(evaluation["metrics"], LOGGED, "eval_", rel=0, abs=0)
    assert evaluation["exactness"]["eval_tools/divide/failure_rate"] == "exact"
    assert train["metrics"]["tools/call_frequency"] == pytest.approx(12 / 10)  # TRL's own count
    for table in ("examples", "samples"):
        rows = load_run(conversed / way, table)
        found = Counter((row.prompt, row.turns, row.tool_calls, row.tool_errors) for row in rows.itertuples())
        added = " Be brief." if way == "environment" else ""
        assert found == {(f"user: {question}{added}", *counts): 4 for question, counts in COUNTS.items()}


@pytest.mark.parametrize("way", ["tools", "environment"])
def test_messages_stay_structured_and_say_what_the_model_did_not_write(conversed, way):
    rows = examples(conversed / way)
    assert way == "tools" or set(rows["rewards/Desk"]) == {0.5}
    for row in rows.itertuples():
        script, messages = SCRIPTS[f"Q{row.dataset_row + 1}"], row.completion_messages
        results = [f"tool ({one['name']}): {one['content']}" for one in messages if one["role"] == "tool"]
        assert [row.completion[start:stop] for start, stop in row.completion_environment or ()] == results
        assert messages[-1]["content"] == script[-1] and row.length == sum(len(turn) + 1 for turn in script)
    thoughtful, failing = (rows[rows.dataset_row == n].completion_messages.iloc[0] for n in (0, 1))
    assert thoughtful[0]["reasoning_content"] == "I had better divide." and thoughtful[1]["content"] == "2.0"
    assert [one["function"] for one in failing[0]["tool_calls"]] == [
        {"name": "divide", "arguments": {"a": 1, "b": 0}},
        {"name": "spell", "arguments": {"word": "no"}},
    ]
    assert [one["content"] for one in failing[1:3]] == ["{'error': 'division by zero'}", "n-o"]


@pytest.mark.parametrize("prompt", ["go:", [{"role": "user", "content": "go"}]], ids=["text", "chat"])
def test_a_rollout_funcs_mask_tells_its_turns(prompt, tmp_path):
    rollout = saying("aXXbcYd", env_mask=[1, 0, 0, 1, 1, 0, 1, 1])
    trainer = spelling_grpo(tmp_path, {}, Dataset.from_list([{"prompt": prompt}] * 2), constant("one", 1.0), rollout)
    with no_notices():
        trainer.train()
    for table in ("examples", "samples"):
        rows = load_run(tmp_path, table, columns=["turns", "tool_calls", "length"])
        assert rows.values.tolist() == [[3, 0, 5]] * 4
    row = examples(tmp_path).iloc[0]
    spoken = [row.completion[start:stop].removeprefix("environment: ") for start, stop in row.completion_environment]
    assert spoken == ["XX", "Y"] and row.entropy == pytest.approx(lines(tmp_path)[0]["metrics"]["entropy"])


def trials():
    return [json.loads(line) for line in TAU_BENCH.read_text().splitlines()]


def replay(out):
    """Each task is a prompt, and its four trials are its group. The customer's turns are the environment's."""
    by_place = {(str(trial["task_id"]), trial["trial"]): trial for trial in trials()}
    replayed = []

    class Replaying(trl.GRPOTrainer):
        def _generate(self, prompts):
            first = self.accelerator.process_index * len(prompts)
            replayed[:] = [by_place[prompt[0]["content"], (first + n) % 4] for n, prompt in enumerate(prompts)]
            generated = super()._generate(prompts)
            return (*generated[:3], [trial["messages"][1:] for trial in replayed], *generated[4:])

    def solved(**_):
        return [trial["reward"] for trial in replayed]

    data = Dataset.from_list([{"prompt": [{"role": "user", "content": str(task)}]} for task in range(50)])
    sizes = {"num_generations": 4, "per_device_train_batch_size": 10, "per_device_eval_batch_size": 6}
    trainer = stock.grpo(out, {}, solved, data, kind=Replaying, logging_steps=10, **sizes)
    with no_notices():
        trainer.train()
        trainer.evaluate()


@pytest.mark.slow
@pytest.mark.skipif(not TAU_BENCH.exists(), reason="needs ../shared/data/tau-bench")
def test_tau_benchs_conversations_keep_their_messages_and_their_counts(tmp_path):
    run_ranks(2, replay, tmp_path)
    chats = [trial["messages"][1:] for trial in trials()]
    results = [message for chat in chats for message in chat if message["role"] == "tool"]
    calls = Counter(result["name"] for result in results)
    failed = Counter(result["name"] for result in results if result["content"].startswith("Error"))
    assert (calls.total(), calls["get_reservation_details"], failed.total()) == (1164, 377, 73)
    expected = {f"tools/{name}/calls": count for name, count in calls.items()}
    expected |= {f"tools/{name}/failure_rate": failed[name] / count for name, count in calls.items()}
    for split in ("train", "eval"):
        logged = load_run(tmp_path, splits=split).query("key.str.startswith('tools/')")
        assert dict(zip(logged.key, logged.value, strict=True)) == pytest.approx(expected, abs=1e-12)
        rows = examples(tmp_path, splits=split)
        assert rows[["turns", "tool_calls", "tool_errors"]].sum().tolist() == [2454, 1164, 73]
        assert sorted(map(json.dumps, rows.completion_messages)) == sorted(map(json.dumps, chats))
        for row in rows.itertuples():
            speakers = [row.completion[start:stop][:4] for start, stop in row.completion_environment]
            assert speakers == [one["role"] for one in row.completion_messages if one["role"] != "assistant"]
        assert Counter(load_run(tmp_path, "prompts", splits=split).right) == {0: 14, 1: 12, 2: 10, 3: 4, 4: 10}
