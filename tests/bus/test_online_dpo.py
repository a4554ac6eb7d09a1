"""TRL's Online DPO, beside the float64 definitions of its metrics."""

from statistics import fmean

import pytest
import torch
from transformers import set_seed
from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

from metricsbus import MetricsBus, load_run
from metricsbus.text.content import prompt_id
from tests.support import oracle, stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import assert_has, lines, no_notices, weights, windows

BETA, PENALTY, LONGEST = 0.3, 0.25, 8
DATA = tiny.prompts(7)


def completion(number, second):
    return stock.scripted([number], second)


def pay(ids):
    return float(sum(token % 2 for token in ids if token > tiny.EOS))


def parity(completion_ids, **_):
    return [pay(ids) for ids in completion_ids]


def bonus(number, **_):
    return [float(n) if n % 2 else None for n in number]


class Scripted(OnlineDPOTrainer):
    """A prompt gets the same two completions on any rank."""

    def _generate(self, model, prompts, images=None):
        prompt_ids, prompt_mask, _, _, *rest = super()._generate(model, prompts, images)
        numbers = [list(DATA["prompt"]).index(prompt) for prompt in prompts]
        written = [torch.tensor(completion(number, second)) for second in (0, 1) for number in numbers]
        ids = torch.nn.utils.rnn.pad_sequence(written, batch_first=True, padding_value=tiny.PAD)
        return prompt_ids, prompt_mask, ids, (ids != tiny.PAD).long(), *rest


def build(out, bus, kind=Scripted, data=DATA, **options):
    defaults = {"learning_rate": 0.0, "num_train_epochs": 1, "logging_steps": 99, "per_device_train_batch_size": 3}
    defaults |= {"beta": BETA, "missing_eos_penalty": PENALTY, "max_new_tokens": LONGEST, "reward_weights": [1, 0.5]}
    return kind(
        tiny.model(),
        ref_model=tiny.model(1),
        reward_funcs=[parity, bonus],
        args=tiny.arguments(OnlineDPOConfig, out, **defaults | options),
        train_dataset=data,
        processing_class=tiny.tokenizer(),
        callbacks=[] if bus is None else [MetricsBus(**bus)],
    )


def sides(row):
    """A prompt's chosen and rejected completion. The first wins a tie."""
    tokenizer, found = tiny.tokenizer(), []
    for ids in (completion(row["number"], second) for second in (0, 1)):
        ours, theirs = (
            [token["logp"] for token in oracle.token_values(model, stock.encoded(tokenizer, row["prompt"]), ids)]
            for model in (oracle.double(tiny.model()), oracle.double(tiny.model(1)))
        )
        finished = ids[-1] == tiny.EOS
        score = pay(ids) + 0.5 * row["number"] * (row["number"] % 2) - PENALTY * (not finished)
        text = tokenizer.decode(ids, skip_special_tokens=True)
        found.append({"text": text, "logps": ours, "kl": sum(ours) - sum(theirs), "score": score, "finished": finished})
    return sorted(found, key=lambda side: -side["score"])


def expected(rows):
    pairs = [sides(row) for row in rows]
    both = [side for pair in pairs for side in pair]
    values = {
        "objective/kl": fmean(side["kl"] for side in both),
        "objective/entropy": -fmean(sum(side["logps"]) for side in both),
        "objective/non_score_reward": -BETA * fmean(side["kl"] for side in both),
        "objective/rlhf_reward": fmean(side["score"] - BETA * side["kl"] for side in both),
        "objective/scores": fmean(side["score"] for side in both),
        "objective/scores_margin": fmean(good["score"] - bad["score"] for good, bad in pairs),
        "rewards/margins": BETA * fmean(good["kl"] - bad["kl"] for good, bad in pairs),
        "rewards/accuracies": fmean(good["kl"] > bad["kl"] for good, bad in pairs),
        "val/contain_eos_token": fmean(side["finished"] for side in both),
    }
    for place, name in enumerate(("chosen", "rejected")):
        values[f"rewards/{name}"] = BETA * fmean(pair[place]["kl"] for pair in pairs)
        values[f"logps/{name}"] = fmean(sum(pair[place]["logps"]) for pair in pairs)
    return values


def trained(out):
    trainer = build(out, {"slice_by": "source", "columns": ["number"]})
    with no_notices():
        trainer.train()
    return windows(trainer)


@pytest.fixture(scope="module", params=[1, 2], ids="{} ranks".format)
def run(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("online_dpo")
    return out, run_ranks(request.param, trained, out)


def test_every_key_is_exact_on_every_rank(run):
    out, by_rank = run
    values, sliced = expected(DATA), expected(row for row in DATA if row["source"] == "x")
    assert 0 < values["val/contain_eos_token"] < 1 and 0 < values["rewards/accuracies"] < 1
    for [log] in by_rank:
        assert_has(log, values | {"beta": BETA} | {f"{key}/by_source/x": x for key, x in sliced.items()})
    record = lines(out)[0]
    assert {record["exactness"][key] for key in values} == {"exact"}
    assert (record["counts"]["rewards/margins"], record["counts"]["objective/kl"]) == (7, 14)


@pytest.mark.parametrize("table", ["samples", "examples"])
def test_each_prompt_has_one_row_with_its_pair(table, run):
    rows = load_run(run[0], table).sort_values("number").to_dict("records")
    for row, given in zip(rows, DATA, strict=True):
        good, bad = sides(given)
        assert (row["prompt"], row["chosen"], row["rejected"]) == (given["prompt"], good["text"], bad["text"])
        for name, side in (("chosen", good), ("rejected", bad)):
            assert_has(row, {"score": side["score"], "reward": BETA * side["kl"]}, f"{name}_")
            assert row[f"{name}_length"] == len(side["logps"])
            if table == "samples":
                assert row["tokens"][name]["logprob"] == pytest.approx(side["logps"], abs=1e-3)
        if table == "examples":
            assert (row["prompt_id"], row["dataset_row"]) == (prompt_id(given["prompt"]), given["number"])


@pytest.mark.parametrize("chat", [False, True])
def test_real_sampling_is_followed_and_no_weight_changes(chat, tmp_path):
    ends, data = [], tiny.prompts(7, chat=chat)
    for bus in (None, {}):
        set_seed(0)
        trainer = build(tmp_path, bus, OnlineDPOTrainer, data, learning_rate=0.01, gradient_accumulation_steps=2)
        with no_notices():
            trainer.train()
        ends.append(weights(trainer.model))
    assert ends[0] == ends[1] != weights(tiny.model())
    rows = load_run(tmp_path, "examples")
    assert sorted(rows.prompt_id) == sorted(map(prompt_id, data["prompt"]))
    assert_has(windows(trainer)[0], {"rewards/margins": rows.margin.mean()})
