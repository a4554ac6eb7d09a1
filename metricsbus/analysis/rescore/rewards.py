"""The new run's rewards: functions to call, and stored rewards to keep."""

import importlib.util
import math
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from metricsbus.analysis.text import excerpt, safe
from metricsbus.common.fingerprints import code_fingerprint
from metricsbus.common.reward_columns import named_columns
from metricsbus.store.facts import RewardFunction
from metricsbus.text import keys


@dataclass(frozen=True)
class GivenReward:
    name: str
    #: None for a stored reward that is kept.
    function: Callable[..., Any] | None
    facts: RewardFunction


def choose_rewards(given: Any, stored: Mapping[str, RewardFunction]) -> list[GivenReward]:
    """Each is a function, a stored reward's name or ``FILE.py:NAME``; alone, as ``(it, weight)``, or as ``it=WEIGHT``.

    Without a weight, it has that of the stored reward of its name, or else 1.
    """
    if isinstance(given, Mapping):
        given = list(given.items())
    elif isinstance(given, str) or callable(given) or _has_weight(given):
        given = [given]
    modules: dict[Path, ModuleType] = {}
    chosen = [_resolve(item, stored, modules) for item in given]
    if not chosen:
        raise ValueError("give at least one reward.")
    kept = [name for name, function, _ in chosen if function is None]
    names = [name for name, _, _ in chosen]
    if twice := [name for name in kept if names.count(name) > 1]:
        raise ValueError(f"two rewards are called {twice[0]!r}. To keep the stored one too, rename the function.")
    rewards = []
    for name, (_, function, weight) in zip(keys.distinct(names), chosen, strict=True):
        old = stored.get(name, RewardFunction())
        described = (old.fingerprint, old.columns)
        if function is not None:
            described = (code_fingerprint(function), named_columns(function))
        rewards.append(
            GivenReward(name, function, RewardFunction(old.weight if weight is None else weight, *described))
        )
    return rewards


def _has_weight(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], int | float)


def _resolve(
    item: Any, stored: Mapping[str, RewardFunction], modules: dict[Path, ModuleType]
) -> tuple[str, Callable[..., Any] | None, float | None]:
    item, weight = item if _has_weight(item) else (item, None)
    if isinstance(item, str) and item not in stored and "=" in item.rpartition(".py:")[2]:
        item, _, written = item.rpartition("=")
        try:
            weight = float(written)
        except ValueError:
            raise ValueError(f"the weight of {safe(item)} must be a number, got {written!r}.") from None
    if weight is not None and not math.isfinite(weight):
        raise ValueError(f"a reward's weight must be finite, got {weight}.")
    weight = None if weight is None else float(weight)
    if not isinstance(item, str):
        return _name_of(_checked(item, repr(item))), item, weight
    if item in stored:
        return item, None, weight
    file, _, name = item.rpartition(":")
    if not file.endswith(".py"):
        known = excerpt(", ".join(stored), 300) or "none"
        raise ValueError(f"{item!r} is neither FILE.py:NAME nor a stored reward. The stored ones are: {known}.")
    path = Path(file).expanduser().resolve()
    if path not in modules:
        modules[path] = _load(path)
    if not hasattr(modules[path], name):
        defined = [
            n for n, x in vars(modules[path]).items() if getattr(x, "__module__", None) == modules[path].__name__
        ]
        raise ValueError(f"{file} has no {name!r}. It defines: {excerpt(', '.join(defined), 300) or 'nothing'}.")
    function = _checked(getattr(modules[path], name), item)
    # The trainer names a partial, or what a factory made, after the function inside.
    return _name_of(function) if name not in stored and _name_of(function) in stored else name, function, weight


def _checked(function: Any, label: str) -> Callable[..., Any]:
    if not callable(function) or isinstance(function, type):
        raise ValueError(f"a reward is a function, a stored reward's name or FILE.py:NAME; got {excerpt(label, 80)}.")
    if hasattr(function, "named_parameters"):
        raise ValueError("a reward model cannot be called on text. Keep its stored scores, or wrap it in a function.")
    return function


def _name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _load(path: Path) -> ModuleType:
    """Imports the file, so its ``__main__`` block does not run. It can import the files beside it, as a script can."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}.")
    # A function that starts worker processes needs them to find its module by name.
    is_free = path.stem not in sys.modules and path.stem not in sys.stdlib_module_names
    spec = importlib.util.spec_from_file_location(path.stem if is_free else f"_rewards_{path.stem}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    try:
        # From the source: cached bytecode would miss an edit of the same length within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[spec.name]
        raise ValueError(f"{path} could not be imported: {describe_error(error, str(path))}") from error
    return module


def describe_error(error: BaseException, file: str | None = None) -> str:
    """Its type and message, and its last line in ``file``: by default the first file outside this package."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent]
    last = [frame for frame in theirs if frame.filename == (file or theirs[0].filename)][-1:]
    where = f" ({last[0].filename}, line {last[0].lineno})" if last else ""
    return f"{type(error).__name__}: {excerpt(str(error), 500)}{where}"
