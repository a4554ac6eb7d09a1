"""What counts as a right completion."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from metricsbus.text import keys

Correct = str | Callable[[Mapping[str, Tensor]], Any] | None

_SAYS_CORRECT = re.compile("(?<!in)(correct|accura)", re.IGNORECASE)


def cannot_judge(rewards: Mapping[str, Tensor]) -> None:
    """Stands in for a ``correct`` function that has raised: no completion is right or wrong."""


class CorrectError(ValueError):
    """The user's ``correct=`` does not fit the run's rewards."""


def deciding_function(correct: Correct, functions: Collection[str]) -> str | None:
    """The reward function that must be above 0. None if the total decides, or the user's own function."""
    if isinstance(correct, str):
        named = [name for name in functions if name == correct] or [n for n in functions if keys.clean(n) == correct]
        if not named and correct != "reward":
            raise CorrectError(
                f"correct={correct!r} is not a reward; the known ones are reward, {', '.join(functions)}."
            )
        return named[0] if named else None
    named = [name for name in functions if _SAYS_CORRECT.search(name)]
    return named[0] if correct is None and len(functions) > 1 and len(named) == 1 else None


def judge(correct: Correct, rewards: Mapping[str, Tensor], totals: Tensor) -> tuple[Tensor, Tensor]:
    """Which completions are right, and which could be judged at all."""
    if correct is cannot_judge:
        return (torch.zeros_like(totals, dtype=torch.bool),) * 2
    if not callable(correct):
        function = deciding_function(correct, rewards)
        deciding = totals if function is None else rewards[function]
        return deciding > 0, ~deciding.isnan()
    given = {keys.clean(name): values for name, values in rewards.items()} | {**rewards, "reward": totals}
    judged = ~totals.isnan()
    try:
        right = torch.as_tensor(correct({name: values.clone() for name, values in given.items()}))
        return right.to(judged.device).bool().view_as(judged) & judged, judged
    except Exception as error:
        raise CorrectError(
            f"the `correct` function must map {{{', '.join(given)}}} to a boolean for each completion: {error!r}"
        ) from error
