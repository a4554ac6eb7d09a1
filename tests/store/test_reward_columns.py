"""The dataset columns that reward functions name are stored, and no others."""

import functools
import re
from dataclasses import dataclass

import pyarrow.parquet as pq
import pytest
import torch

from metricsbus import MetricsBus, load_run
from metricsbus.common.reward_columns import named_columns
from metricsbus.store.rows import notes_of
from metricsbus.store.structure import pack, value_of
from metricsbus.text.content import content_of
from tests.promises import trainers as recipes
from tests.support import stock, tiny
from tests.support.runs import lines, notices

SECRET = "hf_" + "a1" * 17
COLUMN = "from_global"


def plain(prompts, completions, answer, *, level=None, trainer_state=None, **kwargs):
    return [kwargs["tests"][n] + kwargs.get("hint", "fallback") for n in kwargs.pop("order")] + ["unrelated"]


PLAIN = {"answer", "level", "tests", "hint", "order"}


def unrelated(private, **kwargs):
    return private


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def scaled(function):
    async def wrapper(completions, **rest):
        unrelated(completions)
        return [2 * value for value in function([text.strip() for text in completions], **rest)]

    return wrapper


def by_name(completions, column="default_column", **kwargs):
    return kwargs[column], kwargs[COLUMN]


@dataclass
class Judge:
    column: str

    def __call__(self, completions, rubric, **kwargs):
        return self.score(completions, kwargs[self.column], **kwargs)

    def score(self, completions, _values, /, **kwargs):
        return kwargs["weight"]


@dataclass
class Sum:
    parts: list

    def __call__(self, **kwargs):
        return [weight * part(**kwargs) for part, weight in self.parts]


def recursive(completions, answer, **kwargs):
    return recursive(completions, answer, **kwargs)


def without_source():
    namespace = {}
    exec("f = lambda completions, **kw: kw['solution']", namespace)
    return namespace["f"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (plain, PLAIN),
        (decorated(decorated(plain)), PLAIN),
        (scaled(plain), PLAIN),
        (lambda **kwargs: plain(**kwargs), PLAIN),
        (functools.partial(unrelated, 1), set()),
        (functools.partial(by_name, column="chosen_column"), {"column", "chosen_column", COLUMN}),
        (by_name, {"column", "default_column", COLUMN}),
        (Judge("gold"), {"rubric", "gold", "weight"}),
        (Judge("gold").score, {"weight"}),
        (Sum([(plain, 1), (Judge("gold"), 2)]), PLAIN | {"rubric", "gold", "weight"}),
        (recursive, {"answer"}),
        (without_source(), {"solution"}),
        (lambda completions, **kwargs: [re.match("private", text) for text in completions], set()),
        (lambda completions, **kwargs: print(kwargs, "private"), set()),
        (torch.nn.Linear(1, 1), set()),
        ("a/model", set()),
    ],
)
def test_the_names_that_a_function_asks_for(function, expected):
    assert set(named_columns(function)) == expected


@pytest.mark.parametrize(
    "value", ["7", '["a"]', "", [], ["a", 1, None], {"a": {"b": [1.5]}}, [{"role": "user", "content": "x" * 40}]]
)
def test_a_value_comes_back_in_its_own_type(value):
    assert value_of(*pack(content_of(value, str))) == value


def dataset(rows=4):
    data = tiny.prompts(rows).add_column("solution", [f"gold {n} {SECRET}" for n in range(rows)])
    data = data.add_column("reward", [[n, n + 1] for n in range(rows)]).add_column("margin", list(range(rows)))
    return data.add_column("private", ["nobody asks for this"] * rows)


def graded(completions, solution, margin, **kwargs):
    return [float(len(text) + sum(pair)) for text, pair in zip(completions, kwargs["reward"], strict=True)]


def stored(out, directory):
    return [pq.read_table(path) for path in sorted((out / "metricsbus" / directory).glob("*.parquet"))]


@pytest.mark.trl_latest
@pytest.mark.parametrize("name", ["grpo", "rloo", "online_dpo", "bundled grpo", "bundled online_dpo"])
def test_named_columns_are_stored_once_and_shown_nowhere(name, tmp_path, capsys):
    recipe = recipes.RECIPES[name.removeprefix("bundled ")]
    if name.startswith("bundled"):
        recipe = recipes.Recipe(**vars(recipe) | {"module": "metricsbus.trainers"})
    config = {"num_train_epochs": 2, "per_device_train_batch_size": 4, "logging_steps": 1}
    trainer = recipes.build(recipe, recipe.trainer_class(), tmp_path, dataset(), dataset(), decorated(graded), **config)
    trainer.add_callback(MetricsBus())
    trainer.train()

    rows, listed = load_run(tmp_path, "examples"), "reward" if "dpo" in name else "dataset/reward"
    assert list(rows.solution) == [f"gold {n} <REDACTED>" for n in rows.dataset_row]
    assert list(rows[listed]) == [f"[{n}, {n + 1}]" for n in rows.dataset_row]
    assert list(rows["dataset/margin" if "dpo" in name else "margin"]) == list(rows.dataset_row)
    assert not {"private", "source", "number"} & set(rows)
    texts = [text for table in stored(tmp_path, "texts") for text in table["text"].to_pylist()]
    assert texts.count("gold 0 <REDACTED>") == 1
    notes = notes_of(table.schema for table in stored(tmp_path, "examples"))
    assert "dataset" in notes["solution"]
    assert not {"dataset", "user"} & notes["prompt"]
    assert lines(tmp_path, "samples")
    assert "gold" not in str(lines(tmp_path, "samples") + lines(tmp_path))
    assert capsys.readouterr().err.count("'solution', 'margin', 'reward'") == 1


@pytest.mark.parametrize("bus", [{"keep": "numbers"}, {"disk_budget_gb": 1e-9}])
def test_without_text_no_named_column_is_stored(bus, tmp_path):
    with notices():
        stock.grpo(tmp_path, bus, graded, dataset()).train()
        rows = load_run(tmp_path, "examples")
    assert len(rows) == 8
    # The budget is found to be spent only once something has been written.
    late = rows if "keep" in bus else rows[rows.step > 1]
    assert late.reindex(columns=["solution", "margin", "dataset/reward"]).isna().all(axis=None)


def test_a_transformed_column_is_stored_as_the_function_got_it(tmp_path):
    def doubled(rows):
        return rows | {"number": [2 * number for number in rows["number"]]}

    def logging(number, log_extra, **_):
        log_extra("number", ["mine"] * len(number))
        return stock.by_number(number)

    stock.grpo(tmp_path, {}, logging, tiny.prompts(4).with_transform(doubled)).train()
    rows = load_run(tmp_path, "examples")
    assert list(rows["dataset/number"]) == list(rows.reward) == list(2 * rows.dataset_row)
    assert "user" in notes_of(table.schema for table in stored(tmp_path, "examples"))["number"]
