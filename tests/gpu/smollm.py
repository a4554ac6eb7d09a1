"""Stock trainers on a randomly initialised model of SmolLM2-135M's shape, with 4,096 tokens or so in a step."""

import functools
import gc
import random

import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, set_seed

from tests.gpu.support import build
from tests.support import tiny

SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "initializer_range": 0.02,
}
#: The most tokens in a prompt or a completion.
LONGEST = 256


def model(seed):
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return tiny.model(seed, **SHAPE)


@functools.cache
def tokenizer():
    """Byte-level, as SmolLM2's is, so that a text is its tokens' texts joined."""
    words = ["<pad>", "<eos>", *(f"Ġw{number}" for number in range(2, SHAPE["vocab_size"]))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(" ", "merged_with_next"), as_bytes])
    backend.decoder = decoders.ByteLevel()
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", model_input_names=names
    )


def token_ids(rng):
    return rng.choices(range(2, SHAPE["vocab_size"]), k=rng.randint(LONGEST // 2, LONGEST))


def rollout(prompts, trainer):
    """Random completions. Real generation would take most of a step, and hide what the bus costs."""
    rng = random.Random(trainer.state.global_step)
    completions = [[*token_ids(rng), tiny.EOS] for _ in prompts]
    return {"prompt_ids": tokenizer()(prompts)["input_ids"], "completion_ids": completions, "logprobs": None}


def trainer(name, out, bus, steps, **given):
    gc.collect()  # the last trainer's model
    set_seed(0)
    rng = random.Random(0)
    columns = {"dpo": ("prompt", "chosen", "rejected"), "grpo": ("prompt",), "packed sft": ("prompt", "completion")}
    rows = [
        {column: "".join(f" w{number}" for number in token_ids(rng)) for column in columns[name]}
        for _ in range(12 * steps)
    ]
    options = {
        "dpo": {"per_device_train_batch_size": 4},
        "grpo": {"per_device_train_batch_size": 8, "num_generations": 4, "parts": {"rollout_func": rollout}},
        "packed sft": {"per_device_train_batch_size": 4, "max_length": 4 * LONGEST},
    }[name]
    options |= {"max_steps": steps, "logging_steps": 10, "dataloader_pin_memory": torch.cuda.is_available()}
    return build(name, out, bus, Dataset.from_list(rows), model, tokenizer(), **options | given)
