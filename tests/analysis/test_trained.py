"""The commands and the lists, on what real trainers store."""

import json
import re

import pytest
import trl
from datasets import Dataset
from transformers import LlamaForSequenceClassification

from metricsbus import MetricsBus, drop_prompts, explain, load_run
from tests.analysis.made import printed
from tests.store import test_pictures
from tests.support import stock, tiny

NAMES = ["ab", "cd", "ef", "gh"]


def turn(role, text):
    return {"role": role, "content": text}


def asked(name):
    return [turn("user", name)]


def answered(name, answer):
    return [turn("user", name), turn("assistant", answer)]


PAIRS = {
    "text": lambda name: {"prompt": f"{name}:", "chosen": "a", "rejected": "b"},
    "chat": lambda name: {
        "prompt": asked(name),
        "chosen": [turn("assistant", "a")],
        "rejected": [turn("assistant", "b")],
    },
    "text without a prompt": lambda name: {"chosen": f"{name}: a", "rejected": f"{name}: b"},
    "chat without a prompt": lambda name: {"chosen": answered(name, "a"), "rejected": answered(name, "b")},
}
FORMS = {
    "DPO": PAIRS,
    "Reward": PAIRS,
    "KTO": {"text": lambda name: {"prompt": f"{name}:", "completion": "a", "label": name < "d"}},
    "GRPO": {"text": lambda name: {"prompt": f"{name}:"}, "chat": lambda name: {"prompt": asked(name)}},
    "SFT": {
        "prompt": lambda name: {"prompt": f"{name}:", "completion": "a"},
        "messages": lambda name: {"messages": answered(name, "a")},
        "conversations": lambda name: {
            "conversations": [{"from": "user", "value": name}, {"from": "assistant", "value": "a"}]
        },
        "text": lambda name: {"text": f"{name}: a"},
    },
}


def dataset(method, form):
    return Dataset.from_list([FORMS[method][form](name) | {"number": n} for n, name in enumerate(NAMES)])


def train(method, out, data, keep="numbers", **options):
    bus, options = MetricsBus(keep=keep, columns=["number"]), {"num_train_epochs": 1} | options
    if method == "GRPO":
        return stock.grpo(out, bus, data=data, **options).train()
    model = tiny.model(kind=LlamaForSequenceClassification, num_labels=1) if method == "Reward" else tiny.model()
    parts = {"ref_model": tiny.model(1)} if method in ("DPO", "KTO") else {}
    options |= {"loss_type": "nll"} if method == "SFT" else {}  # before TRL 1.15, the default gives rows no loss
    args = tiny.arguments(getattr(trl, f"{method}Config"), out, per_device_train_batch_size=2, **options)
    parts |= {"train_dataset": data, "eval_dataset": data, "processing_class": tiny.tokenizer()}
    getattr(trl, f"{method}Trainer")(model, args=args, callbacks=[bus], **parts).train()


@pytest.mark.parametrize("keep", ["text", "numbers"])
@pytest.mark.parametrize(
    ("method", "form", "key"),
    [
        ("GRPO", "chat", "reward"),
        ("DPO", "chat", "rewards/accuracies"),
        ("Reward", "text", "accuracy"),
        ("KTO", "text", None),
        ("SFT", "messages", None),
    ],
)
def test_the_commands_agree_with_the_logs(method, form, key, keep, tmp_path, capsys):
    evaluations = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "per_device_eval_batch_size": 2}
    train(
        method, tmp_path, dataset(method, form), keep, max_steps=4, logging_steps=1, learning_rate=0.01, **evaluations
    )
    assert "Where the time goes" in printed(capsys, "explain", tmp_path)
    assert explain(tmp_path)["method"] == method.lower()
    compared = json.loads(printed(capsys, "compare", f"{tmp_path}@0", tmp_path, "--json"))
    assert compared["prompts"] == len(NAMES)
    if key is None:
        return
    metrics = load_run(tmp_path, splits="eval").set_index("key")["value"]
    assert [compared[side]["mean"] for side in "ab"] == pytest.approx(list(metrics[key].iloc[[0, -1]]))
    right = metrics["pass_at_1" if method == "GRPO" else key].mean()
    prompts = load_run(tmp_path, "prompts", splits="eval")
    assert prompts.right.sum() / prompts.attempts.sum() == pytest.approx(right)
    assert re.search(rf"eval +4 +\d+ +{right:.1%}", printed(capsys, "prompts", tmp_path))


@pytest.mark.parametrize(("method", "form"), [(method, form) for method in FORMS for form in FORMS[method]])
def test_a_stored_id_drops_its_own_row(method, form, tmp_path):
    data = dataset(method, form)
    train(method, tmp_path, data)
    examples = load_run(tmp_path, "examples")
    assert list(drop_prompts(data, examples[examples.number % 2 == 1].prompt_id)["number"]) == [0, 2]


def test_a_pair_with_an_empty_side_can_be_dropped(tmp_path):
    data = Dataset.from_dict({"chosen": ["a", "b"], "rejected": ["c", ""], "number": [0, 1]})
    train("Reward", tmp_path, data)
    examples = load_run(tmp_path, "examples")
    assert list(drop_prompts(data, examples[examples.number == 1].prompt_id)["number"]) == [0]


@pytest.mark.trl_latest
@pytest.mark.parametrize("method", ["grpo", "dpo", "sft"])
def test_rows_that_differ_only_in_their_pictures_are_told_apart(method, tmp_path):
    data = test_pictures.train(method, tmp_path, {"keep": "numbers"})
    examples = load_run(tmp_path, "examples")
    red = examples[examples.number == 0].prompt_id
    one_each = data.map(lambda row: {"image": row["images"][0]}, remove_columns="images")
    assert list(drop_prompts(data, red)["number"]) == list(drop_prompts(one_each, red)["number"]) == [1, 2]
