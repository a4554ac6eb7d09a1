"""A model and a task made on the spot: ``3 times c:`` is ``ccc``, and ``3 from c:`` is ``cde``."""

import random
import re
from difflib import SequenceMatcher
from itertools import product
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

_LETTERS = "abcdefghijklmnopqrst"
_CHAT = (
    "{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def save_model(folder: Path, seed: int) -> None:
    """An untrained two-layer model. It reads bytes, so it can take any text."""
    vocabulary = ["<pad>", "<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "chat_template": _CHAT}
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": len(vocabulary), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    LlamaForCausalLM(LlamaConfig(**sizes, **tokens)).save_pretrained(folder)


def rows(method: str, seed: int) -> list[dict[str, Any]]:
    rng, made = random.Random(seed), []
    for length, (start, letter), source in product(range(1, 7), enumerate(_LETTERS[:-5]), ("times", "from")):
        answer = letter * length if source == "times" else _LETTERS[start : start + length]
        slip = rng.randrange(length)
        other = rng.choice(_LETTERS.replace(answer[slip], ""))
        # Of the same length, since an untrained model gains on every token, and so would favour the longer side.
        wrong = answer[:slip] + other + answer[slip + 1 :]
        row = {"prompt": f"{length} {source} {letter}:", "source": source}
        made.append(row | ({"chosen": answer, "rejected": wrong} if method == "dpo" else {"answer": answer}))
    return made


def _text(completion: Any) -> str:
    return str(completion if isinstance(completion, str) else completion[-1]["content"]).strip()


def correct(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """1 if the completion ends with the answer. Of a worked solution, the answer is what follows ``####``."""
    endings = (re.escape(reference.rpartition("####")[2].strip()) for reference in answer)
    found = (re.search(rf"(?<![\w.-]){end}[.!]?$", _text(c)) for c, end in zip(completions, endings, strict=True))
    return [float(match is not None) for match in found]


def closeness(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """From 0 to 1, so that a group with no right completion still has something to learn from."""
    return [
        SequenceMatcher(None, _text(c), reference).ratio() for c, reference in zip(completions, answer, strict=True)
    ]
