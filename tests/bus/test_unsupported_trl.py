"""A release of TRL that is not supported is told what it gets."""

import pytest
import trl
from transformers import Trainer

from tests.support import stock
from tests.support.runs import notices


def warnings_of(trainer):
    with notices() as warned:
        trainer.evaluate()
        trainer.evaluate()
    return warned


@pytest.mark.parametrize("release", ["0.22.1", "0.25.0", "1.8.0"])
def test_an_unsupported_release_is_told_once_which_are_supported(release, tmp_path, monkeypatch):
    trainer = stock.dpo(tmp_path)
    monkeypatch.setattr(trl, "__version__", release)
    [warning] = warnings_of(trainer)
    assert f"TRL {release} is not supported. DPOTrainer is followed" in warning
    assert "0.22.2 to 0.24, and 1.9 or later" in warning


def test_a_trainer_that_no_adapter_fits_is_told_that_it_keeps_no_examples(tmp_path, monkeypatch):
    class WithLists(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self._metrics = {}

    monkeypatch.setattr(trl, "__version__", "0.15.2")
    [warning] = warnings_of(stock.plain(tmp_path, {}, kind=WithLists))
    assert "TRL 0.15.2 is not supported" in warning and "no examples are kept" in warning


def test_supported_releases_and_other_trainers_hear_nothing(tmp_path, monkeypatch):
    for release in ("0.22.2", "0.24.0", "1.9.0.dev0"):
        trainer = stock.dpo(tmp_path / release)
        monkeypatch.setattr(trl, "__version__", release)
        assert warnings_of(trainer) == []
    monkeypatch.setattr(trl, "__version__", "0.15.2")
    assert warnings_of(stock.plain(tmp_path / "plain", {})) == []
