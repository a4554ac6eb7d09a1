"""The ids that real trainers store must pick out the rows of the dataset as the user has it."""

import pytest
import trl
from datasets import Dataset
from PIL import Image
from transformers import LlamaForSequenceClassification

from metricsbus import MetricsBus, drop_prompts, load_run
from metricsbus.content import prompt_id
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


def train(method, out, data):
    bus = MetricsBus(keep="numbers", columns=["number"])
    if method == "GRPO":
        return stock.grpo(out, bus, data=data).train()
    model = tiny.model(kind=LlamaForSequenceClassification, num_labels=1) if method == "Reward" else tiny.model()
    parts = {"ref_model": tiny.model(1)} if method in ("DPO", "KTO") else {}
    args = tiny.arguments(getattr(trl, f"{method}Config"), out, per_device_train_batch_size=2, num_train_epochs=1)
    kind = getattr(trl, f"{method}Trainer")
    kind(model, args=args, train_dataset=data, processing_class=tiny.tokenizer(), callbacks=[bus], **parts).train()


@pytest.mark.parametrize(("method", "form"), [(method, form) for method in FORMS for form in FORMS[method]])
def test_a_stored_id_drops_its_own_row(method, form, tmp_path):
    data = Dataset.from_list([FORMS[method][form](name) | {"number": n} for n, name in enumerate(NAMES)])
    train(method, tmp_path, data)
    examples = load_run(tmp_path, "examples")
    assert list(drop_prompts(data, examples[examples.number % 2 == 1].prompt_id)["number"]) == [0, 2]


def test_a_pair_with_an_empty_side_can_be_dropped(tmp_path):
    data = Dataset.from_dict({"chosen": ["a", "b"], "rejected": ["c", ""], "number": [0, 1]})
    train("Reward", tmp_path, data)
    examples = load_run(tmp_path, "examples")
    assert list(drop_prompts(data, examples[examples.number == 1].prompt_id)["number"]) == [0]


@pytest.mark.parametrize("column", ["image", "images"])
def test_rows_that_differ_only_in_their_pictures_are_told_apart(column):
    pictures = [Image.new("RGB", (4, 4), colour) for colour in ("red", "blue")]
    cells = pictures if column == "image" else [[picture] for picture in pictures]
    data = Dataset.from_dict({"prompt": [asked("ab")] * 2, column: cells, "number": [0, 1]})
    assert list(drop_prompts(data, [prompt_id(asked("ab"), pictures[0])])["number"]) == [1]
