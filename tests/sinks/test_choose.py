import gc
import subprocess
import sys
import weakref

import pytest

from metricsbus.sinks.choose import from_trainer
from tests.sinks.scenario import needs_trackio, trainer_for
from tests.support.ranks import run_ranks


def choices(folder):
    from transformers.integrations import TensorBoardCallback

    trainers = [trainer_for(folder, report_to=asked) for asked in ("none", "wandb", ["wandb", "tensorboard"], [])]
    trainers[-1].add_callback(TensorBoardCallback)
    return [[type(sink).__name__ for sink in from_trainer(trainer)] for trainer in trainers], sys.modules["wandb"].run


def test_sinks_follow_the_reporters_and_open_nothing(tmp_path):
    ((chosen, run),) = run_ranks(1, choices, tmp_path)
    assert chosen == [[], ["WandbSink"], ["TensorBoardSink", "WandbSink"], ["TensorBoardSink"]]
    assert run is None and not list(tmp_path.iterdir())


def with_a_default_space(folder):
    from transformers import TrainingArguments

    TrainingArguments.trackio_space_id = "trackio"  # as in transformers 4.57
    trainer, chosen = trainer_for(folder, report_to="trackio"), []
    for space, private in (("trackio", None), ("trackio", True), ("me/mine", None), (None, None)):
        trainer.args.trackio_space_id, trainer.args.hub_private_repo = space, private
        chosen += [type(sink).__name__ for sink in from_trainer(trainer)]
    return chosen


@needs_trackio
def test_no_table_goes_to_a_public_space_that_the_user_did_not_name(tmp_path):
    assert run_ranks(1, with_a_default_space, tmp_path) == [["TablesElsewhere", *["TrackioSink"] * 3]]


def freed(folder):
    trainer = trainer_for(folder, report_to=["wandb", "tensorboard"])
    sinks, alive = from_trainer(trainer), [weakref.ref(trainer), weakref.ref(trainer.model)]
    del trainer
    gc.collect()
    return len(sinks), [reference() is not None for reference in alive]


def test_sinks_keep_neither_the_trainer_nor_its_model_alive(tmp_path):
    assert run_ranks(1, freed, tmp_path) == [(2, [False, False])]


def without(package, folder):
    trainer = trainer_for(folder)
    trainer.args.report_to = [package]
    sys.modules[package] = None
    with pytest.raises(ImportError) as caught:
        from_trainer(trainer)
    return str(caught.value)


@pytest.mark.parametrize("package", ["wandb", "tensorboard"])
def test_a_missing_back_end_fails_with_its_install_command(package, tmp_path):
    assert run_ranks(1, without, package, tmp_path)[0].endswith(f"pip install {package}")


def test_importing_loads_no_back_end():
    modules = "metricsbus.sinks.choose, metricsbus.sinks.console, metricsbus.sinks.dashboard, metricsbus.viewer.html"
    code = f"import sys, {modules}; print(*sorted({{'trl', 'wandb', 'tensorboard', 'plotly'}} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
