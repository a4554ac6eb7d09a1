"""`public.txt` lists what users may rely on. A line may be added or gain an optional argument, but never go."""

import inspect
from importlib import import_module
from pathlib import Path

import pytest

from metricsbus import adapters

pytestmark = pytest.mark.trl_latest  # for metricsbus.trainers

MODULES = ("metricsbus", "metricsbus.adapters", "metricsbus.core", "metricsbus.testing", "metricsbus.trainers")
DOCS = Path(__file__).parents[1] / "docs"


def call(function):
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature(bare))


def surface():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            # These take the arguments, and have the methods, of their bases in transformers and TRL.
            # Of an observation, only the documented keywords are public; the recipe's test passes them.
            if name.endswith(("Trainer", "Config", "Error")) or (module is adapters and name != "Adapter"):
                yield path
                continue
            yield (
                path if name in ("Adapter", "SequenceLayout", "Sink") else path + call(value)
            )  # users never call these
            members = inspect.getmembers(value, inspect.isroutine) if inspect.isclass(value) else ()
            for member, method in members:
                if not member.startswith(("_", "on_")) and getattr(method, "__module__", "").startswith("metricsbus"):
                    yield f"{path}.{member}{call(method)}"


def test_the_public_calls_are_the_listed_ones():
    assert list(surface()) == Path(__file__).with_name("public.txt").read_text().splitlines()


def test_every_public_name_is_in_the_docs():
    text = "".join(page.read_text() for page in DOCS.rglob("*.md"))
    assert [name for module in MODULES for name in import_module(module).__all__ if f"`{name}" not in text] == []
