import gc
import math
import statistics
import threading
import weakref
from decimal import Decimal

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from metricsbus import Recorder, current
from metricsbus.recording import window
from metricsbus.recording.statistics import MAX_SLICE_VALUES
from tests.support.runs import collector_of, notices

NAN = float("nan")


def test_each_reduction():
    metrics = Recorder()
    for values in ([1, 10], torch.tensor([100, 5])):
        for name in ("mean", "sum", "min", "max", "std"):
            getattr(metrics, name)(name, values)
    logs = metrics.flush()
    assert logs == {
        "mean": 29,
        "sum": 116,
        "min": 1,
        "max": 100,
        "std": pytest.approx(statistics.stdev([1, 10, 100, 5])),
    }
    assert logs.counts["mean"] == 4
    assert metrics.flush() == {}


def test_tokens_weigh_by_their_mask_and_padding_changes_nothing():
    for width in (9, 16):
        metrics = Recorder()
        for tokens in ([1.0], [0.0] * 9):
            padded = torch.tensor([tokens + [NAN] * (width - len(tokens))])
            metrics.mean("kl", padded, mask=~padded.isnan())
        assert metrics.flush() == {"kl": 0.1}


def test_missing_masked_and_broken_are_three_things():
    metrics = Recorder()
    for rewards in ([1, 1], [None, None], [0, None], None):
        metrics.mean("reward", rewards)
    metrics.mean("kl", torch.tensor([[0.4, 0.4], [NAN, math.inf]], dtype=torch.float64), mask=torch.tensor([1, 0]))
    metrics.max("broken", torch.tensor([3.0, NAN, math.inf]))
    metrics.mean("empty", torch.zeros(0))
    metrics.mean("masked", [1.0], mask=[False])
    metrics.std("single", [1.0])
    assert metrics.flush() == {"reward": 2 / 3, "kl": 0.4, "broken": 3, "nonfinite/broken": 2}


def test_weights_and_masks_multiply_and_line_up_from_the_left():
    metrics = Recorder()
    values = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    metrics.mean("a", values, mask=torch.tensor([[1, 0], [1, 1]]), weight=[2, 0.5])
    metrics.mean("b", [10, None], mask=torch.tensor([[1, 1, 0], [1, 1, 1]]))
    metrics.mean("b", 0.0, weight=torch.tensor(3))
    metrics.std("c", [1, 4], weight=[2, 1])
    assert metrics.flush() == pytest.approx({"a": 5.5 / 3, "b": 4, "c": statistics.stdev([1, 1, 4])})


def test_a_small_deviation_survives_float32():
    metrics, values = Recorder(), 1 + 1e-4 * torch.tensor([1.0, -1.0] * 500)
    for part in values.split(7):
        metrics.std("x", part)
    assert metrics.flush()["x"] == pytest.approx(statistics.stdev(values.tolist()), rel=1e-9)


def test_any_number_comes_out_as_a_plain_float_with_every_digit():
    metrics = Recorder()
    dtypes = (torch.bool, torch.uint8, torch.int32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float64)
    ones = [torch.ones(1).to(dtype) for dtype in dtypes]
    ones += [torch.tensor(1.0), np.float32(1), np.ones(1, np.int8), np.bool_(1), True, 1, (1.0,), Decimal(1)]
    ones += [[torch.tensor(1.0, requires_grad=True)], [torch.tensor(1.0), None], torch.nn.Parameter(torch.ones(1))]
    for value in [*ones, torch.tensor([2**40 + 1]), torch.tensor([0.5])]:
        metrics.sum("total", value)
    [total] = metrics.flush().values()
    assert type(total) is float and total == len(ones) + 2**40 + 1.5


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda m: m.mean("x", "0.5"), TypeError, "'x'.*samples"),
        (lambda m: m.mean("x", ["1", None, 2]), TypeError, "'x'"),
        (lambda m: m.mean("x", {"a": 1}), TypeError, "'x'"),
        (lambda m: m.mean("x", torch.ones(3, dtype=torch.cfloat)), TypeError, "'x'.*complex"),
        (lambda m: m.mean("x", [[1], [1, 2], [3]]), ValueError, "'x'.*mask="),
        (lambda m: m.mean("x", torch.ones(2)), ValueError, "'x'.*3 examples.*mask=.*per_example=False"),
        (lambda m: m.mean("x", torch.ones(3, 4), mask=torch.ones(3, 5)), ValueError, r"'x'.*\[3, 5\]"),
        (lambda m: m.mean("x", [1, 2, 3], weight=-1), ValueError, "'x'.*negative"),
        (lambda m: (m.mean("x", 1), m.max("x", 1)), ValueError, r"'x'.*mean\(\).*max\(\)"),
        (lambda m: m.mean("pass@1", 1), ValueError, "'pass@1'.*'pass_1'"),
        (lambda m: m.mean("~x", 1), ValueError, "'~x'"),
        (lambda m: m.mean("k" * 201, 1), ValueError, "limit is 200"),
        (lambda m: m.mean(torch.ones(3), "x"), TypeError, "comes first"),
        (lambda m: m.mean("x", [1, 2, 3], slice_by="nope"), ValueError, "'nope'.*known columns are x"),
        (lambda m: m.mean("x", [1, 2, 3], slice_by={"s": "ab"}), ValueError, "'x'.*2 labels"),
        (lambda m: m.samples(prompt=["a"]), ValueError, "'prompt'.*3 examples"),
        (lambda m: m.samples(step=[1, 2, 3]), ValueError, "its own 'step'"),
        (lambda m: [m.sum(f"k{n}", 1) for n in range(window.MAX_KEYS + 1)], ValueError, "limit of 10000 keys"),
    ],
)
def test_a_mistake_raises_at_the_call(call, error, says):
    metrics = Recorder()
    for _ in metrics.track([{"x": torch.ones(3)}]):
        with pytest.raises(error, match=says):
            call(metrics)


def test_a_scalar_weighs_as_its_batch_and_is_marked():
    metrics = Recorder()
    for batch in metrics.track([torch.tensor([0.0, 1, 2, 3]), torch.tensor([4.0])]):
        metrics.mean("tensor", batch.mean())
        metrics.mean("number", batch.mean().item())
        metrics.mean("unweighted", batch.mean(), per_example=False)
        metrics.sum("calls", 1)
    logs = metrics.flush()
    assert logs == {"tensor": 2, "number": 2, "unweighted": 2.75, "calls": 2}
    assert logs.reweighted == {"tensor", "number"}


def test_a_packed_batch_weighs_as_its_sequences():
    metrics = Recorder(slice_by="source")
    packs = [{"position_ids": torch.tensor([[0, 1, 0, 0]]), "source": ["a", "b", "a"]}]
    packs += [{"position_ids": torch.tensor([[0, 1, 2, 3]]), "source": ["b"]}]
    for batch in metrics.track(packs):
        metrics.mean("scalar", len(batch["source"]))
        metrics.sum("token", batch["position_ids"] + 1)
    assert metrics.flush() == {"scalar": 2.5, "token": 15, "token/by_source/a": 4, "token/by_source/b": 11}


def test_the_caller_may_change_its_tensors_and_keeps_no_graph():
    metrics = Recorder()
    for _ in metrics.track([torch.ones(2)]):
        saved = torch.ones(2)
        values, mask, alive = torch.ones(2, requires_grad=True) * saved, torch.tensor([True, False]), weakref.ref(saved)
        metrics.mean("plain", values), metrics.mean("plain", values), metrics.mean("masked", values, mask=mask)
        values.detach().add_(5), mask.fill_(False)
        del values, saved
    gc.collect()
    assert alive() is None
    assert metrics.flush() == {"plain": 1, "masked": 1}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_module_counts_once_and_a_backward_hook_counts(reentrant):
    metrics, runs = Recorder(), []

    def block(x):
        runs.append(1)
        with torch.no_grad():
            current().sum("forward", x)
        return x.sin().sin()

    for _ in metrics.track([torch.ones(2)]):
        x = torch.ones(2, requires_grad=True)
        x.register_hook(lambda grad: current().sum("backward", torch.ones(2)))
        checkpoint(block, x, use_reentrant=reentrant).sum().backward()
    assert len(runs) == 2 and metrics.flush() == {"forward": 2, "backward": 2}


def test_current_is_the_tracking_recorder_and_otherwise_does_nothing():
    metrics = Recorder()
    current().mean("lost", 1.0), current().samples(prompt=["lost"])
    for _ in metrics.track([[1], [2]]):
        thread = threading.Thread(target=lambda: current().mean("kept", 1.0))
        thread.start(), thread.join()
        break
    current().mean("lost", 1.0)
    assert metrics.flush() == {"kept": 1} and current().flush() == {}


def record_everything(metrics, device, batches):
    for _ in metrics.track([{"x": torch.ones(4), "source": list("abab")}] * batches):
        values, tokens = torch.ones(4, device=device), torch.ones(4, 64, device=device)
        metrics.mean("plain", values)
        metrics.mean("scalar", values.mean())
        metrics.std("masked", tokens, mask=tokens > 0, weight=[1, 2, 3, 4], slice_by="source")
        metrics.histogram("histogram", tokens)


def test_recording_reads_nothing_from_the_device_and_holds_little():
    metrics = Recorder()
    record_everything(metrics, "meta", 1500)  # reading a meta tensor raises
    held = collector_of(metrics).window
    assert list(held._states) == [torch.device("meta")]
    assert sum(map(len, held.streams.values())) <= window.MAX_HELD // window.CALL_COST


def test_a_device_without_float64_is_never_asked_for_it(monkeypatch):
    class NoFloat64(TorchDispatchMode):
        """Makes the meta device act as MPS: no float64, and its values, all ones, can be copied to the host."""

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            copying = function.__name__.startswith(("to.", "_to_copy."))
            if copying and args[0].is_meta and torch.device("cpu") in (*args[1:], *(kwargs or {}).values()):
                return torch.ones(args[0].shape, dtype=args[0].dtype)
            out = function(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and out.is_meta and out.dtype == torch.float64:
                raise TypeError("no float64 here")
            return out

    window.float64_device.cache_clear()
    try:
        with NoFloat64():
            metrics = Recorder()
            record_everything(metrics, "meta", 2)
            metrics.mean("plain", torch.tensor([10.0]))  # and a second device in the same process
            logs = metrics.flush()
    finally:
        window.float64_device.cache_clear()
    assert (logs["plain"], logs["scalar"], logs["masked"], logs["histogram/p50"]) == (2, 1, 0, 1)


def test_the_replicas_of_data_parallel_record_their_parts():
    class Replica(torch.nn.Module):
        def forward(self, x):
            current().mean("x", x)

    metrics = Recorder()
    for batch in metrics.track([torch.arange(5.0)]):
        source = "for part in parts: module(part)"
        code = compile(source, "torch/nn/parallel/parallel_apply.py", "exec")  # which itself needs a GPU
        threads = [
            threading.Thread(target=exec, args=(code, {"parts": [p], "module": Replica()})) for p in batch.chunk(2)
        ]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert metrics.flush() == {"x": 2}


def test_slice_values_past_the_limit_fold_the_same_in_any_order(monkeypatch):
    monkeypatch.setattr(window, "MAX_HELD", 5_000)
    labels, results = [f"v{n:03}" for n in range(100)], []
    for order in (labels, labels[::-1]):
        metrics = Recorder()
        for label in order * 2:
            metrics.sum("n", [1], slice_by={"source": [label]})
        with notices() as heard:
            results.append(metrics.flush())
        assert len(heard) == 1 and "'source'" in heard[0] and "'other'" in heard[0]
    kept = {f"n/by_source/{label}": 2 for label in labels[:MAX_SLICE_VALUES]}
    assert results[0] == results[1] == {"n": 200, "n/by_source/other": 2 * (100 - MAX_SLICE_VALUES)} | kept


def test_awkward_slice_values_stay_apart_and_make_valid_keys():
    metrics, labels = Recorder(), ["a b", "a_b", "a+b", "数学", "物理", "", None, 3, "x" * 500, "\ud800"]
    metrics.sum("n", [1] * len(labels), slice_by={"the source": labels})
    logs = metrics.flush()
    assert len(logs) == len(labels) + 1 and {"n/by_the_source/missing", "n/by_the_source/3"} <= logs.keys()
    assert all(key.isascii() and len(key) < 100 and not set(key) & set(" +") for key in logs)


def test_a_call_in_compiled_code_counts_and_is_not_recompiled():
    @torch.compile(backend="eager")
    def forward(x):
        current().sum("x", x * 2)
        current().samples(x=x)
        return x + 1

    metrics = Recorder()
    for number, x in enumerate(metrics.track([torch.ones(2)] * 12)):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            forward(x)
    logs = metrics.flush()
    assert logs == {"x": 48} and len(logs.samples) == 24


def test_fields_that_are_not_boundaries_warn_and_do_not_stop_the_loop():
    metrics = Recorder()
    with notices() as heard:
        for _ in metrics.track([{"input_ids": torch.ones(2, 3), "position_ids": torch.ones(2, 5)}] * 2):
            metrics.sum("rows", [1, 1])
    assert metrics.flush() == {"rows": 4} and len(heard) == 1 and "position_ids" in heard[0]
