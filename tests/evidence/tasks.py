"""Small tasks, each with a two-layer model that is taught to get about half of it right, as a pretrained one might."""

import random
import re
from functools import cache
from itertools import combinations
from pathlib import Path
from statistics import fmean

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, Qwen2Config

CALL, END_CALL = '<tool_call>{"name":"lookup","arguments":{"key":', "}}</tool_call>"
CHAT = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} {% for call in m.tool_calls or [] %}"
    '<tool_call>{"name":"{{ call.function.name }}","arguments":{ '
    '{%- for key, value in call.function.arguments.items() %}"{{ key }}": "{{ value }}" {% endfor %}}}</tool_call> '
    "{% endfor %}<eos> {% endfor %}{% if add_generation_prompt %}<assistant> {% endif %}"
)


def text_of(completion):
    """A completion's text, or that of its last message."""
    return completion if isinstance(completion, str) else completion[-1].get("content") or ""


def user(text):
    return [{"role": "user", "content": text}]


def assistant(text):
    return {"role": "assistant", "content": text}


class Task:
    name: str
    #: The dataset's column with the answer, and the name of the function that pays for it.
    column: str
    reward_name: str
    #: Words that mean nothing. They make prompts distinct, and completions differ in length.
    filler: tuple[str, ...]
    answers: tuple[str, ...]
    #: Answers that a careless parser misses: a large kind, and a small one.
    awkward: tuple[set[str], set[str]]
    #: Its other tokens.
    words: tuple[str, ...]
    #: A length that every taught completion fits in.
    cap: int
    tools = None
    learning_rate, teaching_steps = 5e-4, 500

    def question(self, rng):
        """A row with `prompt`, `source` and the answer's column."""
        raise NotImplementedError

    def reply(self, rng, row, answer, preamble):
        """A completion that gives this answer after these words."""
        raise NotImplementedError

    def read(self, completion):
        """The answer that a completion gives, or None."""
        raise NotImplementedError

    def reward(self, score):
        """A reward function that names the answer's column, and gives `score(completion, answer)`."""
        raise NotImplementedError

    def architecture(self, **sizes):
        return LlamaConfig(**sizes)

    def tokenizer(self):
        special = ["<pad>", "<eos>", "<unk>", "<end>", "<user>", "<assistant>", "<tool>"]
        vocabulary = dict.fromkeys([*special, *self.filler, *self.words])
        backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(vocabulary)}, "<unk>"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return PreTrainedTokenizerFast(
            tokenizer_object=backend,
            pad_token="<pad>",
            eos_token="<eos>",
            chat_template=CHAT,
            model_input_names=["input_ids", "attention_mask"],
        )

    def questions(self, rng, count, keep=lambda row: True, taken=()):
        """Rows whose prompts differ from each other, and from those of the rows `taken`."""
        rows, seen = [], {str(row["prompt"]) for row in taken}
        while len(rows) < count:
            row = self.question(rng)
            if keep(row) and str(row["prompt"]) not in seen:
                seen.add(str(row["prompt"]))
                rows.append(row)
        return rows

    def preamble(self, rng):
        """Up to four words, of which some are much more common than others."""
        weights = [0.6**rank for rank in range(len(self.filler))]
        return rng.choices(self.filler, weights, k=rng.choices(range(5), (3, 4, 4, 3, 2))[0])

    def wrong_answer(self, rng, row):
        return rng.choice([answer for answer in self.answers if answer != row[self.column]])

    def demonstration(self, rng, row):
        """Some answers are taught well and others badly, so prompts differ in how hard they are."""
        skill = (0.75, 0.35, 0.6, 0.5)[self.answers.index(row[self.column]) % 4]
        answer = row[self.column] if rng.random() < skill else self.wrong_answer(rng, row)
        return self.reply(rng, row, answer, self.preamble(rng))

    def pair(self, rng, row, same_preamble=False):
        first = self.preamble(rng)
        chosen = self.reply(rng, row, row[self.column], first)
        rejected = self.reply(rng, row, self.wrong_answer(rng, row), first if same_preamble else self.preamble(rng))
        return {"prompt": row["prompt"], "chosen": chosen, "rejected": rejected, "source": row["source"]}

    def encode(self, prompt, completion=None):
        tokenizer = _tokenizer(self)
        if isinstance(prompt, str):
            return tokenizer(prompt if completion is None else f"{prompt}{completion} <eos>")["input_ids"]
        opens = {"add_generation_prompt": completion is None or completion[-1]["role"] == "tool"}
        return tokenizer(tokenizer.apply_chat_template(prompt + (completion or []), tokenize=False, **opens))[
            "input_ids"
        ]

    def sample(self, model, prompt_ids):
        tokenizer = _tokenizer(self)
        batch = tokenizer.pad({"input_ids": prompt_ids}, padding_side="left", return_tensors="pt")
        ids = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=self.cap, use_cache=True)
        return tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)

    def attempt(self, model, rows):
        return self.sample(model, [self.encode(row["prompt"]) for row in rows])

    def accuracy(self, model, rows):
        """With fixed random numbers, apart from any trainer."""
        with torch.random.fork_rng():
            torch.manual_seed(0)
            texts = self.attempt(model, rows)
        return fmean(self.read(text) == row[self.column] for text, row in zip(texts, rows, strict=True))

    def untaught(self, seed):
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
        tokens = {"vocab_size": len(_tokenizer(self)), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(self.architecture(**sizes, **tokens, initializer_range=0.05))

    def teach(self, folder):
        rng, model, steps = random.Random(0), self.untaught(0), self.teaching_steps
        rows = [self.question(rng) for _ in range(6000)]
        whole = [self.encode(row["prompt"], self.demonstration(rng, row)) for row in rows]
        ids = _tokenizer(self).pad({"input_ids": whole}, return_tensors="pt")["input_ids"]
        starts = torch.tensor([len(self.encode(row["prompt"])) for row in rows])
        labels = ids.masked_fill((ids == 0) | (torch.arange(ids.shape[1]) < starts[:, None]), -100)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=steps, pct_start=0.1)
        for batch in torch.randint(len(rows), (steps, 48)):
            model(ids[batch], labels=labels[batch], use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), schedule.step(), optimizer.zero_grad()
        model.save_pretrained(folder)


@cache
def _tokenizer(task):
    return task.tokenizer()


@cache
def taught(task, folder):
    """The task's model. It is taught once, and kept in the folder."""
    if not Path(folder, "model.safetensors").exists():
        task.teach(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


class Subtraction(Task):
    """Plain text: `so then now 2 minus 4` is answered by `we get answer -2`."""

    name, column, reward_name, cap = "subtraction", "answer", "accuracy_reward", 9
    teaching_steps = 1100
    filler = ("so", "we", "get", "it", "is", "then", "now", "take", "check", "first", "total", "left")
    answers = tuple(map(str, range(-3, 4)))
    awkward = {"-1", "-2", "-3"}, {"-2"}
    words = (*answers, "4", "minus", "answer")

    def question(self, rng):
        a, b = rng.randint(1, 4), rng.randint(1, 4)
        prompt = " ".join([*rng.choices(self.filler, k=3), f"{a} minus {b}"])
        return {"prompt": prompt, "answer": str(a - b), "source": "small" if a <= 2 else "large"}

    def reply(self, rng, row, answer, preamble):
        return " ".join(["", *preamble, "answer", answer])

    def read(self, completion):
        found = re.search(r"answer (-?\d)", text_of(completion))
        return found and found[1]

    def reward(self, score):
        return lambda completions, answer, **_: list(map(score, completions, answer))


STOCK = {"nails": "1,200", "bolts": "40", "screws": "3,500", "hinges": "75", "hooks": "600", "locks": "18"}


def lookup(key: str) -> str:
    """Gives the number in stock.

    Args:
        key: The article.
    """
    return STOCK[key]


class Inventory(Task):
    """Tool use: the model may look an article up, and then says how many are in stock. Without the tool it guesses."""

    name, column, reward_name, cap = "inventory", "ground_truth", "solved", 16
    filler = ("well", "there", "are", "about", "just", "in", "stock", "today", "here", "still", "left", "only")
    answers = tuple(STOCK.values())
    awkward = {"1,200", "3,500"}, {"3,500"}
    words = (*answers, *(f'"{key}"' for key in STOCK), "count", CALL, END_CALL)
    tools = (lookup,)

    def tokenizer(self):
        tokenizer = super().tokenizer()
        call = {"open": "<tool_call>", "close_pattern": r"</tool_call>\s*", "repeats": True, "content": "json"}
        fields = {
            "tool_calls": call | {"transform": {"type": "function", "function": "{content}"}},
            "content": {"close_pattern": r"<eos>\s*", "content": "text"},
        }
        tokenizer.response_template = {
            "defaults": {"role": "assistant"},
            "start_anchor": "<assistant>",
            "fields": fields,
        }
        return tokenizer

    def question(self, rng):
        key = rng.choice(list(STOCK))
        prompt = user(" ".join([*rng.choices(self.filler, k=3), f'count "{key}"']))
        return {"prompt": prompt, "ground_truth": STOCK[key], "source": "fixings" if key[0] in "nbs" else "fittings"}

    def reply(self, rng, row, answer, preamble):
        [key] = (key for key, count in STOCK.items() if count == answer)
        return [*self._looked_up(key), assistant(" ".join([*preamble, answer]))]

    def demonstration(self, rng, row):
        if rng.random() < 0.15:
            return [assistant(" ".join([*self.preamble(rng), rng.choice(self.answers)]))]
        return super().demonstration(rng, row)

    def attempt(self, model, rows):
        texts = super().attempt(model, rows)
        calls = {n: re.fullmatch(f'{re.escape(CALL)} "(\\w+)" {END_CALL}', text) for n, text in enumerate(texts)}
        second = {n: self.encode(rows[n]["prompt"], self._looked_up(call[1])) for n, call in calls.items() if call}
        said = dict(zip(second, self.sample(model, list(second.values())), strict=True)) if second else {}
        return [said.get(n, text) for n, text in enumerate(texts)]

    def read(self, completion):
        if not isinstance(completion, str) and completion[-1]["role"] == "tool":
            return None
        found = re.search(r"\d[\d,]*", text_of(completion))
        return found and found[0]

    def reward(self, score):
        return lambda completions, ground_truth, **_: list(map(score, completions, ground_truth))

    @staticmethod
    def _looked_up(key):
        call = {"type": "function", "function": {"name": "lookup", "arguments": {"key": key}}}
        return [assistant("") | {"tool_calls": [call]}, {"role": "tool", "name": "lookup", "content": STOCK[key]}]


FRUIT = ("fig", "kiwi", "pear", "star-fruit")


class Sorting(Task):
    """A chat, on another architecture: `please sort pear fig` is answered by `sure <answer> fig pear </answer>`.

    Some completions first repeat the question, so that a wrong one may hold the answer's words.
    """

    name, column, reward_name, cap = "sorting", "solution", "matches", 14
    filler = ("sure", "okay", "let", "me", "think", "that", "gives", "us", "this", "order", "please", "kindly")
    answers = tuple(map(" ".join, combinations(FRUIT, 2)))
    awkward = {answer for answer in answers if "-" in answer}, {"kiwi pear"}
    words = (*FRUIT, "sort", "<answer>", "</answer>")
    teaching_steps = 900

    def architecture(self, **sizes):
        return Qwen2Config(**sizes, num_key_value_heads=2, tie_word_embeddings=True)

    def question(self, rng):
        two = rng.sample(FRUIT, 2)
        prompt = user(" ".join([*rng.choices(self.filler, k=3), "sort", *two]))
        return {"prompt": prompt, "solution": " ".join(sorted(two)), "source": "figs" if "fig" in two else "others"}

    def reply(self, rng, row, answer, preamble):
        repeated = row["prompt"][0]["content"].split()[-3:] if preamble[:1] == ["okay"] else []
        return [assistant(" ".join([*preamble, *repeated, "<answer>", answer, "</answer>"]))]

    def read(self, completion):
        found = re.search("<answer> (.+?) </answer>", text_of(completion))
        return found and found[1]

    def reward(self, score):
        return lambda completions, solution, **_: list(map(score, completions, solution))
