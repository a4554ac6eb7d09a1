"""Reading what a run left, and comparing it."""

import json
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest

from metricsbus.common.notices import MetricsBusWarning


def _refuse(constant):
    raise ValueError(f"{constant} is not strict JSON")


def lines(output_dir, name="metrics", split=None):
    path = Path(output_dir, "metricsbus", f"{name}.jsonl")
    found = (
        [json.loads(line, parse_constant=_refuse) for line in path.read_text().splitlines()] if path.exists() else []
    )
    return [line for line in found if split in (None, line["split"])]


def windows(trainer):
    """The scheduled training logs."""
    return [log for log in trainer.state.log_history if "loss" in log]


def assert_has(logs, expected, prefix="", rel=1e-5, abs=1e-6):
    assert {key: logs.get(prefix + key, float("nan")) for key in expected} == pytest.approx(expected, rel=rel, abs=abs)


@contextmanager
def notices():
    """Collects the text of our warnings."""
    heard = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield heard
    heard += [str(warning.message) for warning in caught if warning.category is MetricsBusWarning]


@contextmanager
def no_notices():
    with notices() as heard:
        yield
    assert not heard, heard


def weights(model):
    return {name: tensor.detach().clone().numpy().tobytes() for name, tensor in model.state_dict().items()}


def collector_of(recorder):
    """For tests of one rank's state before any exchange."""
    return recorder._collectors[-1]
