import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import metricsbus

PACKAGE = Path(metricsbus.__file__).parent
FLOORS = [
    {"tensors", "text"},
    {"common"},
    {"observations"},
    {"recording"},
    {"measures"},
    {"collecting"},
    {"core", "sinks", "store", "testing"},
    {"reader"},
    {"checks"},
    {"adapters"},
    {"bus"},
    {"trainers", "launcher"},
    {"analysis"},
    {"demo", "viewer"},
    {"cli", "__main__", "__init__"},
]
LEVEL = {name: level for level, names in enumerate(FLOORS) for name in names}


def imports():
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield path.relative_to(PACKAGE).with_suffix("").parts, (start + alias.name).split(".")


def test_each_floor_imports_only_from_those_below():
    ours = [(path[0], target[1]) for path, target in imports() if target[0] == "metricsbus"]
    assert len(ours) > 100
    assert [(a, b) for a, b in ours if a != b and LEVEL.get(b, LEVEL["__init__"]) >= LEVEL[a] + (a == "__main__")] == []


def test_the_lowest_floors_need_only_torch_and_accelerate():
    needed = {target[0] for path, target in imports() if LEVEL[path[0]] <= LEVEL["collecting"]}
    assert needed - sys.stdlib_module_names == {"accelerate", "metricsbus", "numpy", "torch"}


def test_importing_loads_no_back_end_and_patches_nothing():
    program = """
import sys, metricsbus
from metricsbus import *
from transformers import Trainer
print([name for name in ("trl", "wandb", "tensorboard") if name in sys.modules], Trainer.evaluate.__code__.co_name)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()[-1] == "[] evaluate"


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py"))
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
