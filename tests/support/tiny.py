"""A tokenizer, a model and data small enough for any test."""

import os
import random

import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message['role'][0] }}:{{ message['content'] }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
PAD, EOS = 0, 1


def tokenizer(alphabet="abcdefghu: "):
    """One token a byte. `alphabet=None` gives all 256, and so splits other characters over several tokens."""
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet()) if alphabet is None else alphabet.replace(" ", "Ġ")
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(["<pad>", "<eos>", *symbols])}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="<eos>",
        chat_template=CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )


def model(seed=0, vocab_size=13, kind=LlamaForCausalLM, **config):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": vocab_size, "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": None}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return kind(LlamaConfig(**sizes | tokens | {"initializer_range": 0.2} | config))


def words(rng, longest=9):
    return "".join(rng.choices("abcdefgh", k=rng.randint(1, longest)))


def pairs(count=13, seed=0, chat=False):
    """Preference pairs of uneven lengths, each with a `source`."""
    rng, rows = random.Random(seed), []
    for index in range(count):
        row = {"prompt": words(rng) + ":", "chosen": words(rng), "rejected": words(rng)}
        if chat:
            row = {k: [{"role": "user" if k == "prompt" else "assistant", "content": v}] for k, v in row.items()}
        rows.append(row | {"source": "xyz"[index % 3]})
    return Dataset.from_list(rows)


def prompts(count=5, seed=0, chat=False):
    """Prompts, each with a `source` and its own `number`."""
    return pairs(count, seed, chat).select_columns(["prompt", "source"]).add_column("number", list(range(count)))


def arguments(kind, output_dir, **overrides):
    """A quiet float32 CPU config of class `kind`, for however many ranks are running."""
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "dataloader_pin_memory": False}
    cpu = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    if "WORLD_SIZE" in os.environ:
        cpu |= {"ddp_backend": "gloo", "ddp_find_unused_parameters": False}
    return kind(output_dir=str(output_dir), **quiet | cpu | overrides)
