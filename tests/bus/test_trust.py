"""An adapter that meets a trainer it does not know says so, and falls back."""

import pytest
import torch
import trl

from metricsbus import current
from tests.support import oracle, stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import assert_has, lines, no_notices, notices, windows


class Penalised(trl.DPOTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        metrics = self._metrics["train" if model.training else "eval"]
        metrics["batch size"].append(len(inputs["input_ids"]) // 2)
        metrics["last margin"].append(metrics["rewards/margins"][-1])
        current().sum("pairs_seen", torch.ones(len(inputs["input_ids"]) // 2))
        return loss + 1.0


def test_a_changed_loss_is_named_once_and_a_new_key_passes_through(tmp_path):
    trainer = stock.dpo(tmp_path, kind=Penalised, per_device_eval_batch_size=4)
    with notices() as heard:
        trainer.evaluate()
        evaluated = trainer.evaluate()
    assert len(heard) == 1 and "Penalised computes 'loss'" in heard[0]
    expected = oracle.dpo(tiny.model(), tiny.model(1), list(trainer.eval_dataset))
    passed = {"batch size": 49 / 13, "last margin": expected["rewards/margins"], "pairs_seen": 13}
    assert_has(evaluated, expected | passed | {"loss": expected["loss"] + 1}, "eval_")
    exactness = lines(tmp_path)[-1]["exactness"]
    assert [exactness[f"eval_{key}"] for key in ("loss", "batch size", "entropy")] == [*["re-weighted"] * 2, "exact"]


class Rescaled(trl.DPOTrainer):
    """Differs only once the policy has moved, which the first microbatch cannot show."""

    def _compute_loss(self, *args):
        loss = super()._compute_loss(*args)
        self._metrics["train"]["rewards/margins"][-1] *= 2
        return loss


class Moved(trl.DPOTrainer):
    """On one rank the adapter cannot hear the forward passes."""

    def _compute_loss(self, model, inputs, *args):
        if self.accelerator.process_index == 1:
            inputs = inputs | {"input_ids": inputs["input_ids"].clone()}
        return super()._compute_loss(model, inputs, *args)


class Rewritten(trl.DPOTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        self._metrics["train"]["own"].append(3.0)
        self.ref_model(input_ids=inputs["input_ids"])
        return model(input_ids=inputs["input_ids"], labels=inputs["input_ids"]).loss


def subclassed(out):
    results = {}
    for kind in (Rescaled, Moved, Rewritten):
        options = {"learning_rate": 1e-2, "extra": {"ref_model": tiny.model()}, "per_device_train_batch_size": 2}
        trainer = stock.dpo(out / kind.__name__, {"audit": True}, tiny.pairs(16), kind=kind, logging_steps=1, **options)
        with notices() as heard:
            trainer.train()
        results[kind.__name__] = (heard, windows(trainer))
    return results


@pytest.fixture(scope="module")
def fallen_back(tmp_path_factory):
    out = tmp_path_factory.mktemp("subclassed")
    first, second = run_ranks(2, subclassed, out)
    for name in first:
        assert first[name][0] == second[name][0]
        assert [log.keys() for log in first[name][1]] == [log.keys() for log in second[name][1]]
    return {name: (*first[name], lines(out / name)[-2]["exactness"]) for name in first}


def test_a_key_that_drifts_later_falls_back_alone(fallen_back):
    heard, logs, exactness = fallen_back["Rescaled"]
    assert len(heard) == 1 and "'rewards/margins'" in heard[0]
    assert all(log["rewards/margins"] == pytest.approx(log["stock/rewards/margins"]) for log in logs)
    assert (exactness["rewards/margins"], exactness["rewards/chosen"]) == ("re-weighted", "exact")


def test_moved_internals_on_one_rank_make_all_ranks_fall_back(fallen_back):
    heard, logs, exactness = fallen_back["Moved"]
    assert len(heard) == 1 and "cannot follow Moved" in heard[0] and "rewards/margins" in heard[0]
    for key in ("rewards/margins", "entropy", "num_tokens"):
        assert [log[key] for log in logs] == pytest.approx([log[f"stock/{key}"] for log in logs])
        assert exactness[key] == "re-weighted"
    assert not any("pairs/" in key for key in logs[0])


def test_a_rewritten_loss_gets_no_invented_keys(fallen_back):
    heard, logs, _ = fallen_back["Rewritten"]
    assert len(heard) == 1 and "none of TRL's keys" in heard[0]
    assert all(log["own"] == 3 and not any("rewards/" in key or "pairs" in key for key in log) for log in logs)


def test_a_users_log_carries_none_of_trls_values_and_leaves_the_window(tmp_path):
    class Chatty(trl.DPOTrainer):
        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            self.log({"note": 1.0})
            return loss

    trainer = stock.dpo(tmp_path, kind=Chatty, per_device_train_batch_size=4)
    with no_notices():
        trainer.train()
    assert [set(log) for log in trainer.state.log_history[:4]] == [{"note", "epoch", "step"}] * 4
    expected = oracle.dpo(tiny.model(), tiny.model(1), list(trainer.train_dataset))
    assert_has(windows(trainer)[0], {key: expected[key] for key in ("rewards/margins", "entropy")})
