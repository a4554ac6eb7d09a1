import os
import runpy
import subprocess
import sys

import pytest
import torch
from datasets import Dataset, IterableDataset, load_from_disk

from metricsbus.common.fingerprints import code_fingerprint, dataset_fingerprint
from tests.support import tiny

REWARDS = """
import functools, re
NUMBER = re.compile("[0-9]+")
API_KEY = "first"
CACHE = {}

def parse(text):
    return NUMBER.findall(text)

def plain(completions, bonus=1.0, **kwargs):
    "Pays for a number."
    CACHE[API_KEY] = 1  # remember
    return [bonus * bool(parse(text)) for text in completions]

def scaled(scale):
    return lambda completions, **kwargs: [scale * x for x in plain(completions) if x not in {"a", "b", "c"}]

class Judge:
    def __init__(self, level):
        self.level = level

    def __call__(self, completions, **kwargs):
        return self.score(completions)

    def score(self, completions):
        return [x * self.level for x in plain(completions)]

ALL = [plain, functools.partial(plain, bonus=2.0), scaled(3.0), Judge(4).score, functools.lru_cache(plain), Judge(5)]
"""


def fingerprints(folder, code):
    path = folder / f"rewards{len(list(folder.iterdir()))}.py"
    path.write_text(code)
    return [code_fingerprint(function) for function in runpy.run_path(str(path))["ALL"]]


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("Pays for a number.", "Other words.", []),
        ("  # remember", "\n\n", []),
        ('"first"', '"second"', []),
        ("CACHE = {}", "CACHE = {1: 2}", []),
        ("[0-9]+", "-?[0-9]+", [0, 1, 2, 3, 4, 5]),
        ("findall(text)", "findall(text)[-1:]", [0, 1, 2, 3, 4, 5]),
        ("bonus=2.0", "bonus=2.5", [1]),
        ("scaled(3.0)", "scaled(3.5)", [2]),
        ("scale * x", "scale + x", [2]),
        ("Judge(4)", "Judge(6)", [3]),
        ("Judge(5)", "Judge(6)", [5]),
    ],
)
def test_a_functions_fingerprint_changes_with_what_it_does(old, new, changed, tmp_path):
    before, after = fingerprints(tmp_path, REWARDS), fingerprints(tmp_path, REWARDS.replace(old, new))
    assert None not in before
    assert [index for index in range(6) if before[index] != after[index]] == changed


def test_another_process_gives_the_same_fingerprints(tmp_path):
    expected = [*fingerprints(tmp_path, REWARDS), dataset_fingerprint([{"a": "x", "b": [1.5]}])]
    program = f"""
import runpy
from metricsbus.common.fingerprints import *
functions = runpy.run_path({str(tmp_path / "rewards0.py")!r})["ALL"]
print([*map(code_fingerprint, functions), dataset_fingerprint([{{"b": [1.5], "a": "x"}}])])
"""
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": "7"})
    assert printed.decode().strip() == str(expected)


def test_a_datasets_fingerprint_follows_its_content_alone(tmp_path):
    data = tiny.pairs(200)
    data.save_to_disk(tmp_path)
    tokenized = data.add_column("prompt_ids", [[1]] * 200)
    same = [data, load_from_disk(tmp_path), data.shuffle(1), data.to_list(), tokenized, tiny.pairs(300).take(200)]
    same.append(data.with_transform(lambda rows: 1 / 0))
    assert {dataset_fingerprint(one) for one in same} == {dataset_fingerprint(data)} != {None}
    edited = data.map(lambda row, index: {"chosen": row["chosen"] + "!" * (index == 137)}, with_indices=True)
    assert len({dataset_fingerprint(one) for one in (data, edited, data.take(199), tiny.pairs(200, seed=1))}) == 4


def test_a_huge_dataset_is_sampled_and_a_stream_is_not_read():
    read = []

    class Cell:
        def tolist(self):
            read.append(1)

    class Augmenting(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            read.append(1)

    def stream():
        read.append(1)
        yield {"prompt": "a"}

    assert dataset_fingerprint(Augmenting()) is dataset_fingerprint(IterableDataset.from_generator(stream)) is None
    assert not read
    assert dataset_fingerprint([{"cell": Cell()}] * 1_000_000) and len(read) == 4096
    assert dataset_fingerprint(Dataset.from_dict({"picture": [b"\xff"]})) and dataset_fingerprint([{(1,): 2}]) is None
