"""Seeded odd things that people do to a trainer: metric names, dataset columns, missing values and subclasses."""

import math
import random

import torch

#: Names that look like one of our own, like a split or a slice, or that differ only in what a key of ours cannot hold.
NAMES = [
    *("pass@1", "pass_1", "len>3", "len<3", "准确率", "格式", "a b", "a_b", "pass_at_1", "groups/mixed", "time/step"),
    *("throughput/padding_share", "pairs/margin/p50", "test_pass_rate", "train_x", "x/by_source/y", "~hidden"),
    *("stock/x", "x/stderr", "/", "../up", "long" * 80, "max_len", "len/min"),
]
COLUMNS = [
    "group",
    "reward",
    "finish_reason",
    "advantage",
    "prompt_id",
    "tokens seen",
    "题目",
    "a/b",
    "Reward",
    "x.y",
    "'; --",
]
_CELLS = [
    ["easy", "", "naïve ☃", "a/b", "<b>", None],
    [0.5, math.nan, math.inf, -1.0, None],
    [2**62, 0, -1, None],
    [True, False, None],
    [[], ["x"], ["x", None], None],
    [{"type": "image", "size": 3}, {"type": "text", "size": None}, None],
    [[{"role": "user", "content": None}], [{"role": None, "content": "hi"}], None],
]
SUBCLASSES = ("stock", "own keys", "penalty", "own reduction", "moved")


def names(rng):
    made_up = ["".join(rng.choices("ab_/ .@%<>[]{}:é率😀", k=rng.randint(1, 8))) for _ in range(3)]
    return sorted({*rng.sample(NAMES, 8), *made_up})


def with_columns(rng, *datasets):
    """The names of three new columns, which are added to the rows of each dataset."""
    columns = dict(zip(rng.sample(COLUMNS, 3), rng.sample(_CELLS, 3), strict=True))
    for rows in datasets:
        for number, row in enumerate(rows):
            row |= {name: rng.choice(cells) if number else cells[0] for name, cells in columns.items()}
    return list(columns)


def rewards(rng, metric_names, may_be_missing):
    """Two reward functions with odd names. They log odd keys and columns, and one has gaps."""
    column = rng.choice(COLUMNS)

    def first(completion_ids, log_metric=None, log_extra=None, **_):
        for number, name in enumerate(metric_names if log_metric else ()):
            if (number + len(completion_ids[0])) % 4:
                log_metric(name, number + sum(map(len, completion_ids)) / 7)
        if log_extra:
            log_extra(column, [None if len(ids) % 2 else {"ids": ids} for ids in completion_ids])
        return [None if may_be_missing and sum(ids) % 7 == 0 else sum(ids) % 5 / 2 for ids in completion_ids]

    def second(completion_ids, **_):
        return [None if may_be_missing and sum(ids) % 7 < 2 else float(len(ids)) for ids in completion_ids]

    first.__name__, second.__name__ = rng.sample(["reward", "by_number", "准确率", "is correct?", "a/b", "loss"], 2)
    return [first, second]


def lists_of(trainer):
    """The lists that the trainer's next log averages, and the prefix that their keys carry already."""
    mode = "train" if trainer.model.training else "eval"
    if hasattr(trainer, "_stored_metrics"):
        return trainer._stored_metrics[mode], "" if mode == "train" else "eval_"
    return (trainer.stats if hasattr(trainer, "stats") else trainer._metrics[mode]), ""


def subclass(base, which, metric_names):
    class OwnKeys(base):
        draws = None

        def add_keys(self):
            self.draws = self.draws or random.Random(0)
            lists, prefix = lists_of(self)
            for name in metric_names:
                lists.setdefault(prefix + name, []).append(self.draws.uniform(-5, 5))

        def training_step(self, *args, **kwargs):
            self.model.train()
            self.add_keys()
            return super().training_step(*args, **kwargs)

        def prediction_step(self, *args, **kwargs):
            self.add_keys()
            return super().prediction_step(*args, **kwargs)

    class Penalty(base):
        """The first batch of a log never shows it."""

        calls = 0

        def compute_loss(self, *args, **kwargs):
            result = super().compute_loss(*args, **kwargs)
            self.calls += 1
            scale = torch.tensor(1.0 if self.calls == 1 else 1.5)
            return (result[0] * scale, *result[1:]) if isinstance(result, tuple) else result * scale

        def log(self, *args, **kwargs):
            self.calls = 0
            super().log(*args, **kwargs)

    class OwnReduction(OwnKeys):
        """Logs the sum of each of its own keys."""

        def log(self, *args, **kwargs):
            lists, prefix = lists_of(self)
            for name in metric_names:
                if lists.get(prefix + name):
                    lists[prefix + name] = [sum(lists[prefix + name])]
            super().log(*args, **kwargs)

    moved = type(f"_Fast{base.__name__}", (base,), {"__module__": "compiled_cache"})
    return dict(zip(SUBCLASSES, (base, OwnKeys, Penalty, OwnReduction, moved), strict=True))[which]
