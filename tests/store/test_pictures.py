"""A tiny vision model. Its pictures are stored once, as thumbnails, and reach the sinks with their rows."""

import io

import pandas as pd
import pytest
import torch
import trl
from datasets import Dataset
from PIL import Image

from metricsbus import MetricsBus
from metricsbus.reader import open_run
from metricsbus.text.content import THUMBNAIL_SIDE, prompt_id
from tests.promises.support import Keeping
from tests.store.trainers import assert_rows_give_the_logs, examples
from tests.support import tiny
from tests.support.runs import no_notices

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 0, 0)]
TEMPLATE = (
    "{% for message in messages %}{{ message['role'][0] }}:{% for part in message['content'] %}"
    "{{ '<image>' if part['type'] == 'image' else part['text'] }}{% endfor %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)

pytestmark = pytest.mark.trl_latest


def vision_model():
    import transformers as hf

    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    pictures = hf.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1, "patch_size": 4}
    processor = hf.LlavaProcessor(pictures, tokenizer, chat_template=TEMPLATE, **options)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    eyes = hf.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    text = tiny.model(vocab_size=len(tokenizer)).config
    config = hf.LlavaConfig(vision_config=eyes, text_config=text, image_token_index=len(tokenizer) - 1)
    torch.manual_seed(0)
    return hf.LlavaForConditionalGeneration(config), processor


def flat(colour):
    """As small PNGs are: its pixels are all 0, whatever its colour."""
    image = Image.new("P", (600, 300))
    image.putpalette(colour)
    return image


def said(role, text):
    return [{"role": role, "content": text}]


def colour_of(jpeg):
    image = Image.open(io.BytesIO(jpeg))
    assert (image.format, image.size) == ("JPEG", (THUMBNAIL_SIDE, THUMBNAIL_SIDE // 2))
    return tuple(255 * round(channel / 255) for channel in image.getpixel((5, 5)))


def train(method, out, bus):
    model, processor = vision_model()
    rows = [{"prompt": said("user", "abc"), "images": [flat(colour)], "number": n} for n, colour in enumerate(COLOURS)]
    config = {"num_train_epochs": 2, "logging_steps": 1, "per_device_train_batch_size": 4}
    parts = {"processing_class": processor, "callbacks": [MetricsBus(columns=["number"], **bus)]}
    if method == "grpo":
        never = {"suppress_tokens": [model.config.image_token_id]}
        config |= {"num_generations": 2, "max_completion_length": 4, "generation_kwargs": never}
        parts["reward_funcs"] = lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]
    elif method == "dpo":
        rows = [row | {"chosen": said("assistant", "de"), "rejected": said("assistant", "f")} for row in rows]
        parts["ref_model"] = vision_model()[0]
    else:
        rows = [row | {"completion": said("assistant", "de")} for row in rows]
    args, data = tiny.arguments(getattr(trl, f"{method.upper()}Config"), out, **config), Dataset.from_list(rows)
    with no_notices():
        getattr(trl, f"{method.upper()}Trainer")(model, args=args, train_dataset=data, **parts).train()
    return data


@pytest.mark.parametrize("method", ["grpo", "dpo", "sft"])
def test_each_picture_is_stored_once_and_goes_with_its_rows(method, tmp_path):
    data = train(method, tmp_path, {"keep": "text", "sinks": [sink := Keeping()]})
    run, rows = open_run(tmp_path), examples(tmp_path)
    assert len(rows) == (16 if method == "grpo" else 8) and rows.prompt_id.nunique() == 3
    assert sorted(map(colour_of, pd.read_parquet(tmp_path / "metricsbus/images").jpeg)) == sorted(set(COLOURS))
    for row in rows.itertuples():
        [digest] = row.prompt_images
        assert colour_of(run.image(digest)) == COLOURS[row.number] and row.prompt == "user: [image 600x300]\nabc"
        assert row.prompt_messages[0]["content"][0] == {"type": "image", "hash": digest, "width": 600, "height": 300}
        assert row.prompt_id == prompt_id(data[row.number]["prompt"], data[row.number]["images"])
    shown = [pair for entry in sink.entries for pair in zip(entry.samples, entry.images, strict=True)]
    assert len(shown) == len(rows)
    assert all([COLOURS[cells["number"]]] == list(map(colour_of, pictures)) for cells, pictures in shown)


def test_numbers_only_stores_no_picture(tmp_path):
    train("dpo", tmp_path, {"keep": "numbers"})
    assert examples(tmp_path).prompt_id.nunique() == 3 and not (tmp_path / "metricsbus/images").exists()
    assert_rows_give_the_logs("dpo", tmp_path)
