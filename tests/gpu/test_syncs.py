import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from transformers import TrainerCallback

from tests.gpu.steps import CASES, caller, counted
from tests.gpu.support import needs_gpu, on_gpu

pytestmark = needs_gpu

#: Long enough that whatever the bus puts off is done within the window.
STEPS = 36


@contextmanager
def syncs(counts):
    def heard(message, *args):
        if "synchronizing CUDA operation" in str(message):
            counts[caller(__file__, warnings.__file__)] += 1

    def synchronize(*args, real=torch.cuda.synchronize):  # the debug mode does not report this one
        counts[caller(__file__)] += 1
        real(*args)

    with warnings.catch_warnings(action="always"), mock.patch.object(torch.cuda, "synchronize", synchronize):
        warnings.showwarning = heard
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


class Reading(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **kwargs):
        next(model.parameters()).sum().item()


def with_and_without(case, out):
    name, column = case
    if name == "planted":
        return [counted("dpo", out, None, syncs, 2, callbacks) for callbacks in ([Reading()], [])]
    return [counted(name, out / name, bus, syncs, STEPS) for bus in ({"slice_by": column}, None)]


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """Only for the selected tests, since each case takes a while."""
    selected = [getattr(item, "callspec", None) for item in request.session.items if item.module is request.module]
    cases = [(spec.params["name"], spec.params["column"]) if spec else ("planted", None) for spec in selected]
    return on_gpu(with_and_without, cases, tmp_path_factory.mktemp("syncs"))[0]


@pytest.mark.parametrize(("name", "column"), CASES)
def test_the_bus_adds_no_sync_between_logs(name, column, results):
    watched, bare = results[name, column]
    print(f"{name}: {watched.total()} syncs in {STEPS} steps with the bus, {bare.total()} without")
    assert bare.total() > 0
    assert not watched - bare, "\n".join(f"{count} at {place}" for place, count in (watched - bare).items())


def test_a_planted_sync_is_found(results):
    planted, bare = results["planted", None]
    assert (planted - bare).total() == 2
