from unittest import mock

import pytest
import torch
from accelerate import Accelerator, ParallelismConfig
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from metricsbus import MetricsMixin, Recorder
from metricsbus.bus.callback import _session_of
from tests.support import oracle, stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import assert_has, lines, no_notices, notices, windows


def sharded(folder, **sizes):
    from transformers.distributed import DistributedConfig

    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(**sizes))
    assert any(isinstance(parameter, DTensor) for parameter in model.parameters())
    return model


def fsdp(out):
    Accelerator(cpu=True)
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 3}
    trainer = stock.dpo(out, model=sharded(out / "model", fsdp_size=2), **sizes)
    with no_notices():
        trainer.train()
        return windows(trainer)[0], trainer.evaluate(), list(trainer.train_dataset)


@pytest.mark.trl_latest
def test_dpo_is_exact_on_fsdp2(tmp_path):
    tiny.model().save_pretrained(tmp_path / "model")
    for train, evaluated, rows in run_ranks(2, fsdp, tmp_path):
        expected = oracle.dpo(tiny.model(), tiny.model(1), rows)
        assert_has(evaluated, expected, "eval_")
        assert_has(train, oracle.without(expected, "loss", "rewards/margins/stderr"))


class Counting(MetricsMixin, Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        self.metrics.sum("tokens", torch.ones_like(inputs["input_ids"]))
        self.metrics.samples(prompt=inputs["input_ids"])
        return super().compute_loss(model, inputs, *args, **kwargs)


def tensor_parallel(out):
    # Accelerate allows tensor parallelism only on accelerators, though gloo can run it.
    with mock.patch.object(Accelerator, "multi_device", True):
        args = tiny.arguments(TrainingArguments, out, num_train_epochs=1)
        data = [{"input_ids": [2, 3, 4, 5, 6, 7], "labels": [2, 3, 4, 5, 6, 7]}]
        trainer = Counting(sharded(out / "model", tp_size=2), args, train_dataset=data, eval_dataset=data)
        trainer.train()
        return windows(trainer)[0]["tokens"], trainer.evaluate()["eval_tokens"]


@pytest.mark.trl_latest
def test_tensor_parallel_peers_count_once(tmp_path):
    tiny.model(vocab_size=14).save_pretrained(tmp_path / "model")
    assert run_ranks(2, tensor_parallel, tmp_path) == [(6, 6)] * 2
    assert [(row["split"], row["prompt"]) for row in lines(tmp_path, "samples")] == [
        (s, "2 3 4 5 6 7") for s in ("train", "eval")
    ]


def dtensors():
    metrics, mesh = Recorder(Accelerator(cpu=True)), init_device_mesh("cpu", (2,))
    local = torch.tensor([1.0, 2.0]) + 10 * mesh.get_rank()
    metrics.sum("sharded", DTensor.from_local(local, mesh, [Shard(0)]))
    metrics.mean("partial", DTensor.from_local(local, mesh, [Partial()]))
    metrics.mean("replicated", DTensor.from_local(torch.tensor([3.0, 5.0]), mesh, [Replicate()]))
    return dict(metrics.flush())


def test_dtensor_values_are_accepted():
    assert run_ranks(2, dtensors) == [{"sharded": 26, "partial": 13, "replicated": 4}] * 2


def test_context_parallelism_warns_once_and_is_marked(tmp_path):
    trainer = stock.dpo(tmp_path)
    # It cannot run on a CPU, so the bus alone is shown its configuration.
    with mock.patch.object(Accelerator, "parallelism_config", ParallelismConfig(cp_size=2)):
        _session_of(trainer)
    with notices() as heard:
        trainer.evaluate(), trainer.evaluate()
    assert len(heard) == 1 and "context" in heard[0]
    assert set(lines(tmp_path)[0]["exactness"].values()) == {"re-weighted", "trainer"}


def streamed(out):
    results = []
    for shards in (1, 2):
        data = tiny.pairs(13 if shards == 1 else 12)
        sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 3, "max_steps": 5 - shards}
        trainer = stock.dpo(out, {"slice_by": "source"}, data.to_iterable_dataset(shards), **sizes)
        with no_notices():
            trainer.train()
            results.append((windows(trainer)[0], trainer.evaluate(), list(trainer.train_dataset)))
    for config in ({"dispatch_batches": True}, {"split_batches": True}):
        with no_notices():
            assert_has(
                stock.plain(out, accelerator_config=config, logging_strategy="no").train().metrics, {"x": 7, "rows": 13}
            )
    assert stock.plain(out, dataloader_drop_last=True, logging_strategy="no").train().metrics["rows"] == 12
    return results


def test_streams_dispatch_split_batches_and_drop_last(tmp_path):
    for train, evaluated, rows in run_ranks(2, streamed, tmp_path)[0]:
        expected = oracle.dpo(tiny.model(), tiny.model(1), rows)
        only_x = oracle.dpo(tiny.model(), tiny.model(1), [row for row in rows if row["source"] == "x"])
        assert_has(evaluated, expected | {"entropy/by_source/x": only_x["entropy"]}, "eval_")
        assert_has(train, oracle.without(expected, "loss", "rewards/margins/stderr"))


def compiled(out):
    results = []
    for bus in (None, {}):
        torch._dynamo.reset()
        counters.clear()
        data = tiny.pairs(6).map(lambda row: {"prompt": "ab:", "chosen": "abc", "rejected": row["rejected"][0]})
        options = {"torch_compile": True, "torch_compile_backend": "eager", "logging_steps": 1}
        trainer = stock.dpo(out, bus, data, per_device_train_batch_size=2, **options)
        with no_notices():
            trainer.train()
        results.append(
            (counters["stats"]["unique_graphs"], counters["graph_break"].total(), counters["frames"]["total"])
        )
    return results


def test_torch_compile_gets_no_added_break_or_recompile(tmp_path):
    [(bare, watched)] = run_ranks(1, compiled, tmp_path)
    assert bare == watched and bare[0] > 0
    assert lines(tmp_path)[0]["exactness"]["rewards/margins"] == "exact"


def rebalanced(out):
    rows = [{"input_ids": [2] * (1 + n % 4), "labels": [2] * (1 + n % 4)} for n in range(9)]
    args = tiny.arguments(TrainingArguments, out, num_train_epochs=1, per_device_train_batch_size=4)
    args.train_sampling_strategy = "batch_rebalance"
    collator = DataCollatorForSeq2Seq(tiny.tokenizer())
    with notices() as heard:
        Counting(tiny.model(), args, collator, train_dataset=rows).train()
    return heard


@pytest.mark.trl_latest
def test_filler_that_a_batch_sampler_adds_by_itself_warns_once(tmp_path):
    for heard in run_ranks(2, rebalanced, tmp_path):
        assert len(heard) == 1 and "cannot tell which rows" in heard[0]
    assert len(lines(tmp_path, "samples")) == 10
