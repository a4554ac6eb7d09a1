"""Small microbatches wait and are measured as one, which must not show in any result."""

import random
import weakref
from statistics import fmean

import pytest
import torch
import trl

from metricsbus.bus.adapters import later
from metricsbus.bus.adapters.forward import held
from metricsbus.bus.adapters.later import Later, Waiting, join
from metricsbus.recording.batch import Batch
from tests.support import stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import lines, no_notices, windows

LEARNING = {"learning_rate": 1e-2, "logging_steps": 3, "num_train_epochs": 2}
PAIRS = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 3, "gradient_accumulation_steps": 2}
GROUPS = {"num_generations": 4, "gradient_accumulation_steps": 4}


def first_token(completion_ids, **_):
    return [float(ids[0]) for ids in completion_ids]


def dpo(out, **options):
    return stock.dpo(out, {"max_samples": 8}, tiny.pairs(23), **LEARNING | PAIRS | options)


def grpo(out, **options):
    parts = {"rewards": first_token, "data": tiny.prompts(8)}
    return stock.grpo(out, {"max_samples": 8}, **LEARNING | GROUPS | parts | options)


class Reweighting(trl.GRPOTrainer):
    def _prepare_inputs(self, batch):
        self.reward_weights[1] = self.state.global_step
        return super()._prepare_inputs(batch)


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {} if any(word in str(path) for word in ("time", "second")) else {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {place: leaf for key, item in items for place, leaf in leaves(item, (*path, key)).items()}


def recorded(make, out, options, waiting=later.MAX_WAITING):
    """How many were joined each time, and every value of the record."""
    sizes, joined = [], Batch.joined
    trainer = make(out, **options)
    with no_notices(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(later, "MAX_WAITING", waiting)
        patch.setattr(Batch, "joined", lambda batches: (sizes.append(len(batches)), joined(batches))[1])
        trainer.train()
        trainer.evaluate()
    return sizes, trainer.is_world_process_zero() and leaves(lines(out) + lines(out, "samples"))


def assert_alike(together, apart):
    assert any("tokens" in path for path in apart) and any("throughput/padding_share" in path for path in apart)
    close = {path: pytest.approx(x, rel=1e-6, abs=1e-9) for path, x in apart.items() if isinstance(x, float)}
    assert together == apart | close


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (dpo, {}),
        (dpo, {"ld_alpha": 0.5, "loss_type": ["ipo", "sft"]}),
        (dpo, {"precompute_ref_log_probs": True}),
        (grpo, {}),
        (grpo, {"steps_per_generation": 8, "logging_steps": 5}),
        (grpo, {"beta": 0.1, "num_iterations": 2, "loss_type": "grpo"}),
    ],
)
def test_the_record_is_that_of_measuring_each_microbatch_at_once(make, options, tmp_path):
    sizes, together = recorded(make, tmp_path / "together", options)
    none, apart = recorded(make, tmp_path / "apart", options, waiting=1)
    assert max(sizes) >= 4 and not none
    assert_alike(together, apart)


def test_joined_rollouts_keep_each_ranks_own_rewards_and_each_steps_weights(tmp_path):
    options = {"rewards": [first_token, stock.by_number], "data": tiny.prompts(12), "kind": Reweighting}
    (sizes, together), _ = run_ranks(2, recorded, grpo, tmp_path / "together", options)
    (_, apart), _ = run_ranks(2, recorded, grpo, tmp_path / "apart", options, waiting=1)
    assert sizes[:3] == [3, 2, 8]  # the rest of the self-checked step, then two rollouts, then their updates
    assert_alike(together, apart)


def test_a_policy_at_its_reference_ties_on_every_joined_pair(tmp_path):
    trainer = dpo(tmp_path, learning_rate=0.0, extra={"ref_model": tiny.model()})
    trainer.train()
    assert {(log["rewards/margins"], log["rewards/accuracies"]) for log in windows(trainer)} == {(0, 0)}


@pytest.mark.parametrize("seed", range(20))
def test_join_keeps_every_row_and_puts_first_sides_first(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    sides, rows = rng.randint(1, 2), rng.randint(1, 3)
    shapes = [(rng.randint(1, 4),) * bool(seed % 4) for _ in range(rng.randint(1, 5))]
    parts = [torch.randint(1, 99, (sides * rows, *shape), generator=generator) for shape in shapes]
    expected = [row.tolist() for side in range(sides) for part in parts for row in part[side * rows :][:rows]]
    if seed % 4:
        expected = [row + [0] * (max(shapes)[0] - len(row)) for row in expected]
    assert join(parts, sides).tolist() == expected


@pytest.mark.parametrize("seed", range(20))
def test_waiting_is_bounded_keeps_its_order_and_joins_only_like_with_like(seed):
    rng, waiting, added = random.Random(seed), Waiting(), []
    full = False
    while not full:
        number = len(added)
        batch = Batch(range(2 * number, 2 * number + 2), rng.choice([1, *[2] * 9]))
        added.append(Later(print, batch, rng.choice([8, 8, 8, 3000 * (seed % 3)]), rng.choice([None, "a", *"b" * 9])))
        full = waiting.add(batch, added[-1])
    assert len(added) <= later.MAX_WAITING and sum(one.places for one in added[:-1]) < later.MAX_PLACES
    runs = list(waiting.runs(joining=True))
    assert [one for _, run in runs for one in run] == added and not list(waiting.runs(joining=True))
    assert len(runs) < len(added)
    for batch, run in runs:
        assert list(batch.ids) == [ident for one in run for ident in one.seen.ids]
        if len(run) > 1:
            assert {one.kind for one in run} in ({"a"}, {"b"}) and all(one.seen.real == 2 for one in run)
            assert len(run) * max(one.places for one in run) <= later.MAX_PLACES


@pytest.mark.parametrize("seed", range(20))
def test_leaders_go_first_only_as_one_and_never_pass_an_earlier_leaders_followers(seed):
    rng, waiting, added = random.Random(seed), Waiting(), []
    for number in range(30):
        leads = number % 5 == 3
        kind = rng.choice(["lead"] * 9 + [None]) if leads else "follow"
        added.append(Later(print, number, 8, kind, leads))
        waiting.add(Batch(range(2 * number, 2 * number + 2), 2), added[-1])
    runs = [[one.seen for one in run] for _, run in waiting.runs(joining=True)]
    if all(one.kind for one in added):
        assert runs == [[0, 1, 2], list(range(3, 30, 5)), [number for number in range(3, 30) if number % 5 != 3]]
    else:
        assert [number for run in runs for number in run] == list(range(30))


def test_what_waits_holds_no_graph(tmp_path):
    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)

    class Unused(trl.DPOTrainer):
        """Never runs its loss backward, which would free the graph by itself."""

        def training_step(self, model, inputs, *args):
            with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
                loss = self.compute_loss(model, inputs)
            counts.append(len(alive))
            return loss.detach()

    alive, counts = weakref.WeakSet(), []
    with no_notices():
        for bus in (None, {"max_samples": 8}):
            stock.dpo(tmp_path, bus, tiny.pairs(23), kind=Unused, **LEARNING | PAIRS).train()
    assert counts[:24] == counts[24:] and min(counts) > 0


def test_an_output_is_copied_only_off_the_cpu():
    for device, shared in (("cpu", True), ("meta", False)):
        output = torch.ones(3, device=device, requires_grad=True) * 2
        kept = held(output)
        assert not kept.requires_grad and (kept.untyped_storage() is output.untyped_storage()) == shared


def test_the_trainers_own_values_keep_their_batchs_weight_when_read_once_a_window(tmp_path):
    class Sized(trl.DPOTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            self._metrics["train"]["size"].append(len(inputs["input_ids"]) // 2)
            return super().compute_loss(model, inputs, *args, **kwargs)

    # Each epoch ends on a batch of 3, so the weight changes in both directions inside a window.
    trainer = dpo(tmp_path, kind=Sized, per_device_train_batch_size=5, gradient_accumulation_steps=1, logging_steps=7)
    trainer.train()
    sizes = [5, 5, 5, 5, 3] * 2
    expected = [fmean(part, part) for part in (sizes[:7], sizes[7:])]
    assert [log["size"] for log in windows(trainer)] == pytest.approx(expected)
