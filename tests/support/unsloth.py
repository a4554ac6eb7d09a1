"""What Unsloth does when it loads a model, which needs a GPU: it puts a new training loop on `Trainer`.

Its trainers, which wrap `train` and are no subclasses of TRL's, must then still be followed. Run this in a process of
its own.
"""

import importlib.util
import inspect
import sys
import textwrap
from functools import wraps
from pathlib import Path
from types import MethodType

import transformers
import trl
from transformers import Trainer


def _module(name, source, folder, known=()):
    path = Path(folder, f"{name}.py")
    path.write_text(source)
    sys.modules[name] = module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))
    vars(module).update({key: value for key, value in dict(known).items() if not key.startswith("__")})
    module.__spec__.loader.exec_module(module)
    return module


def _captured(train):
    return wraps(train)(lambda self, *args, **kwargs: train(self, *args, **kwargs))


def copy_of(name, folder, **methods):
    """A class that is no subclass of TRL's class of this name. It has `methods` in place of TRL's."""
    original = getattr(trl, name)
    source = inspect.getsource(original).replace(f"class {name}(", f"class _Unsloth{name}(", 1)
    module = _module(f"Unsloth{name}", source, folder, vars(sys.modules[original.__module__]))
    copy = getattr(module, f"_Unsloth{name}")
    for method, function in methods.items():
        setattr(copy, method, function)

    def build(self, *args, **kwargs):
        copy.__init__(self, *args, **kwargs)
        self.train = MethodType(_captured(type(self).train), self)

    return type(f"Unsloth{name}", (copy,), {"__init__": build, "__module__": module.__name__})


def load_a_model(folder):
    """What `FastLanguageModel.from_pretrained` does to `Trainer`. It goes by the loop's name and its source."""
    if Trainer._inner_training_loop.__name__ != "_fast_inner_training_loop":
        Trainer._original_training_loop = textwrap.dedent(inspect.getsource(Trainer._inner_training_loop))
    source = Trainer._original_training_loop.replace("_inner_training_loop", "_fast_inner_training_loop", 1)
    Trainer._inner_training_loop = _module("fast", source, folder, vars(transformers.trainer))._fast_inner_training_loop
