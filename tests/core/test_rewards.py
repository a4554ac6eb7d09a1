import asyncio
import functools
import statistics

import pytest
import torch
from accelerate import Accelerator
from transformers import LlamaForSequenceClassification

from metricsbus import Recorder, current
from metricsbus.core import Rewards, Rollout, group_advantages
from tests.core.support import assert_close
from tests.core.test_losses import recorded
from tests.support import tiny
from tests.support.ranks import run_ranks

ROWS = [{"prompt": "a:", "answer": "b"}, {"prompt": "c:", "answer": "dd"}]


def made():
    encode = tiny.tokenizer().encode
    texts = ["b", "cc", "dd", "e"]
    return [
        Rollout(encode(ROWS[i // 2]["prompt"]), [*encode(t), tiny.EOS], None, "stop", i // 2)
        for i, t in enumerate(texts)
    ]


def test_a_function_gets_each_completion_with_its_own_row():
    seen = {}
    Rewards(lambda **given: seen.update(given) or [0] * 4, tiny.tokenizer())(made(), ROWS, trainer_state="state")
    assert seen["prompts"] == ["a:", "a:", "c:", "c:"]
    assert seen["completions"] == ["b", "cc", "dd", "e"]
    assert seen["completion_ids"] == [rollout.completion_ids for rollout in made()]
    assert (seen["answer"], seen["trainer_state"]) == (["b", "b", "dd", "dd"], "state")


def test_a_chat_gets_its_completion_as_a_message():
    seen, rows = {}, [{"prompt": [{"role": "user", "content": "a"}]}] * 2
    Rewards(lambda **given: seen.update(given) or [0] * 4, tiny.tokenizer())(made(), rows)
    assert seen["completions"][1] == [{"role": "assistant", "content": "cc"}]


def test_every_kind_of_function_is_weighted_and_has_its_own_series():
    class Judge:
        async def __call__(self, completions, **_):
            await asyncio.sleep(0)
            return [None, None, 3, 5]

    def constant(value, completions, log_metric, log_extra, **_):
        current().mean("long", [len(text) > 1 for text in completions])
        log_metric("tries", 7)
        log_extra("shout", [text.upper() for text in completions])
        return torch.full((4,), value)

    functions = [lambda **_: [0] * 4, lambda **_: [1] * 4, functools.partial(constant, 2.0), Judge()]
    rewards = Rewards(functions, tiny.tokenizer(), weights=[9, 1, 0.5, 0.25])
    logs = recorded(lambda: group_advantages(rewards(made(), ROWS), 2), 2)
    assert [logs[f"rewards/{name}/mean"] for name in ("lambda_1", "lambda_2", "constant", "Judge")] == [0, 1, 2, 4]
    assert [row["reward"] for row in logs.samples] == [2, 2, 2.75, 3.25]
    assert [row["shout"] for row in logs.samples] == ["B", "CC", "DD", "E"]
    assert (logs["long"], logs["tries"], logs["completions/mean_length"]) == (0.5, 7, 2.5)


def test_a_reward_model_scores_prompt_and_completion():
    model, tokenizer = tiny.model(kind=LlamaForSequenceClassification, num_labels=1), tiny.tokenizer()
    expected = [model(torch.tensor([tokenizer.encode(text)])).logits[0, 0] for text in ("a:b", "a:cc", "c:dd", "c:e")]
    assert_close(Rewards(model, tokenizer, processing_classes=tokenizer)(made(), ROWS).total, torch.stack(expected))


@pytest.mark.parametrize(
    ("result", "message"),
    [([1], "each of 4 completions: 1 values"), (None, "None"), ([0, 0, "x", 0], "'x' for completion 2"),
     ([0, float("inf"), 0, 0], "inf for completion 1")],
)  # fmt: skip
def test_a_bad_result_names_its_function(result, message):
    def judge(**_):
        return result

    with pytest.raises(ValueError, match=f"'judge'.*{message}"):
        Rewards(judge, tiny.tokenizer())(made(), ROWS)


VALUES = [1.0, 0.0, None, 4.0, 2.0, 2.0, 5.0, 0.5, 3.0]


def on_two_ranks():
    accelerator = Accelerator(cpu=True)
    mine, recorder = (VALUES[:4], VALUES[4:])[accelerator.process_index], Recorder(accelerator)
    for _ in recorder.track([[{}] * len(mine)]):
        advantages = group_advantages(mine, 3, accelerator=accelerator)
    logs = recorder.flush()
    rewards = Rewards(lambda **_: [1 / accelerator.process_index] * 4, tiny.tokenizer(), accelerator=accelerator)
    with pytest.raises((ZeroDivisionError, RuntimeError)) as failure:
        rewards(made(), ROWS)
    return advantages, dict(logs), str(failure.value)


def test_a_group_may_span_ranks_and_a_failing_function_stops_them_all():
    advantages, logs, failures = zip(*run_ranks(2, on_two_ranks), strict=True)
    expected = []
    for group in (VALUES[:3], VALUES[3:6], VALUES[6:]):
        known = [value for value in group if value is not None]
        scale = statistics.stdev(known) + 1e-4
        expected += [0.0 if value is None else (value - statistics.mean(known)) / scale for value in group]
    assert_close(torch.cat(advantages), torch.tensor(expected))
    assert logs[0]["reward"] == pytest.approx(17.5 / 8)
    assert logs[0]["groups/mixed"] == pytest.approx(1 / 3)
    assert failures == ("division by zero", "rank 0 failed with ZeroDivisionError: division by zero")
