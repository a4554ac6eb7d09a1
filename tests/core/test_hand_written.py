"""Trainers that use only the core's lower parts, and write their loss by hand."""

import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import Trainer, TrainingArguments

import metricsbus
from metricsbus import MetricsBus, Recorder, current, load_run
from metricsbus.core import LocalSampler, PreferenceCollator, Rewards, Sampling, collate_rollouts, token_logprobs
from metricsbus.reader import open_run
from metricsbus.text.content import prompt_id
from metricsbus.viewer.report import write_report
from tests.core.support import alone, rollouts
from tests.support import tiny
from tests.support.ranks import run_ranks
from tests.support.runs import lines, no_notices, notices

TOKENIZER = tiny.tokenizer()
PAIRS = tiny.pairs(7).map(
    lambda row: {f"{name}_ids": TOKENIZER.encode(row[name]) for name in ("prompt", "chosen", "rejected")}
)
PROMPTS = tiny.prompts(5)
#: The token ids of what this rank has sampled, by prompt, text and length.
SAMPLED = {}


class HandWritten(Trainer):
    """The weights never move, so that every number follows from the initial model."""

    def __init__(self, loss, out, data, collator):
        sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "num_train_epochs": 1}
        args = tiny.arguments(TrainingArguments, out, learning_rate=0, remove_unused_columns=False, **sizes)
        given = {"train_dataset": data, "eval_dataset": data, "processing_class": TOKENIZER}
        super().__init__(tiny.model(), args, collator, callbacks=[MetricsBus()], **given)
        self.loss = loss

    def compute_loss(self, model, inputs, **_):
        return self.loss(model, inputs)

    @torch.no_grad()
    def prediction_step(self, model, inputs, *args, **kwargs):
        return self.compute_loss(model, inputs), None, None


def preference(policy, reference):
    chosen, rejected = policy.layout.sum(policy.logprobs - reference.logprobs).chunk(2)
    current().samples(gap=chosen - rejected)
    return -logsigmoid(chosen - rejected).mean()


def scored_pairs(model, batch):
    with torch.no_grad():
        reference = token_logprobs(tiny.model(1), batch)  # not frozen, so only the trainer can tell
    return preference(token_logprobs(model, batch), reference)


def collator_only(model, batch):
    batch.pop("completion_mask")
    return model(**batch).logits.square().mean()


def share_of_a(completion_ids, number, **_):
    return [ids.count(2) / len(ids) + n for ids, n in zip(completion_ids, number, strict=True)]


def sample(model, rows):
    prompts = [TOKENIZER.encode(row["prompt"]) for row in rows]
    made = LocalSampler(model, Sampling(max_new_tokens=5)).generate(prompts, n=3, seed=rows[0]["number"])
    for rollout in made:
        ids = rollout.completion_ids
        SAMPLED[rows[rollout.group]["prompt"], TOKENIZER.decode(ids, skip_special_tokens=True), len(ids)] = ids
    return made, collate_rollouts(made, tiny.PAD, padding_free=True)


def reinforce(model, rows):
    made, batch = sample(model, rows)
    totals, policy = Rewards(share_of_a, TOKENIZER)(made, rows).total, token_logprobs(model, batch)
    return -(policy.layout.sum(policy.logprobs) * (totals - 0.5)).mean()


def sampler_only(model, rows):
    _, batch = sample(model, rows)
    return model(input_ids=batch["input_ids"]).logits.square().mean()


TRAINERS = {
    "scored pairs": (scored_pairs, PAIRS, PreferenceCollator(tiny.PAD, padding_free=True)),
    "collator only": (collator_only, PAIRS, PreferenceCollator(tiny.PAD)),
    "reinforce": (reinforce, PROMPTS, list),
    "sampler only": (sampler_only, PROMPTS, list),
}


def train_all(folder):
    for name, (loss, data, collator) in TRAINERS.items():
        trainer = HandWritten(loss, folder / name, data, collator)
        with no_notices():
            trainer.train()
            trainer.evaluate()
    return SAMPLED


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """On two ranks, whose last batches have filler."""
    first, second = run_ranks(2, train_all, folder := tmp_path_factory.mktemp("hand"))
    return folder, first | second


@pytest.fixture
def folder(trained):
    return trained[0]


def logs_of(run, split):
    return {key.removeprefix("eval_"): value for key, value in lines(run, split=split)[0]["metrics"].items()}


splits = pytest.mark.parametrize("split", ["train", "eval"])


@splits
@pytest.mark.parametrize("name", ["scored pairs", "collator only"])
def test_each_pair_is_kept_once_with_its_prompt_id(name, split, folder):
    examples = load_run(folder / name, "examples", splits=split)
    columns = ["prompt", "chosen", "rejected", "prompt_id", "chosen_length"]
    assert sorted(map(tuple, examples[columns].values)) == sorted(
        (row["prompt"], row["chosen"], row["rejected"], prompt_id(row["prompt"]), len(row["chosen_ids"]))
        for row in PAIRS
    )
    assert open_run(folder / name).kind == "pairs" and not open_run(folder / name).has_reference
    assert logs_of(folder / name, split)["num_tokens"] > 0


@splits
def test_pairs_get_the_policys_metrics_and_none_that_need_the_loss(split, folder):
    model, logs = tiny.model(), logs_of(folder / "scored pairs", split)
    chosen, rejected = (
        [alone(model, row["prompt_ids"], row[side]) for row in PAIRS] for side in ("chosen_ids", "rejected_ids")
    )
    assert logs["logps/chosen"] == pytest.approx(sum(logprobs.sum().item() for logprobs, _ in chosen) / 7)
    assert logs["entropy"] == pytest.approx(torch.cat([entropy for _, entropy in chosen + rejected]).mean().item())
    assert not [key for key in logs if key.startswith(("rewards/", "pairs/"))]
    assert load_run(folder / "scored pairs", "examples", splits=split).gap.notna().sum() == 7


@splits
@pytest.mark.parametrize("name", ["reinforce", "sampler only"])
def test_each_completion_is_kept_once_with_the_metrics_of_the_parts_used(name, split, trained):
    folder, sampled = trained
    examples, logs = load_run(folder / name, "examples", splits=split), logs_of(folder / name, split)
    texts = examples.completion.str.replace("<pad>", "")  # text that we decode shows it
    ids = [sampled[key] for key in zip(examples.prompt, texts, examples.length, strict=True)]
    assert sorted(examples.prompt) == sorted(list(PROMPTS["prompt"]) * 3)
    assert list(examples.prompt_id) == list(map(prompt_id, examples.prompt))
    assert logs["completions/mean_length"] == pytest.approx(sum(map(len, ids)) / 15)
    assert open_run(folder / name).kind == "rollouts" and "advantage" not in examples
    if name == "reinforce":
        rewards = share_of_a(ids, [list(PROMPTS["prompt"]).index(prompt) for prompt in examples.prompt])
        assert list(examples.reward) == pytest.approx(rewards) and logs["reward"] == pytest.approx(sum(rewards) / 15)
        assert list(examples.groupby("group").prompt.nunique()) == [1] * 5
        entropy = [alone(tiny.model(), TOKENIZER.encode(p), x)[1] for p, x in zip(examples.prompt, ids, strict=True)]
        assert logs["entropy"] == pytest.approx(torch.cat(entropy).mean().item())
        assert list(examples.entropy) == pytest.approx([values.mean().item() for values in entropy], abs=1e-4)


@pytest.mark.parametrize("name", TRAINERS)
def test_check_explain_and_the_viewer_open_the_run(name, folder, tmp_path):
    assert "reference_differs" not in [problem["name"] for problem in metricsbus.check(folder / name)["problems"]]
    assert metricsbus.explain(folder / name)
    assert write_report([folder / name], tmp_path / "report.html").stat().st_size > 0


def recorded(work):
    metrics = Recorder(tokenizer=TOKENIZER)
    for _ in metrics.track([[{}] * 6]):
        work(collate_rollouts(rollouts(), tiny.PAD))
    return metrics.flush()


def mean_entropy(model):
    return torch.cat([alone(model, r.prompt_ids, r.completion_ids)[1] for r in rollouts()]).mean().item()


def test_plain_sequences_get_rows_and_a_key_of_the_users_stays_theirs():
    logs = recorded(lambda batch: token_logprobs(tiny.model(), batch))
    assert logs["entropy"] == pytest.approx(mean_entropy(tiny.model())) and len(logs.samples) == 6
    logs = recorded(lambda batch: (token_logprobs(tiny.model(), batch), current().mean("entropy", 7.0)))
    assert logs["entropy"] == 7


@torch.no_grad()
def test_a_reference_is_never_taken_for_the_policy():
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(tiny.model(), peft.LoraConfig(init_lora_weights=False, target_modules=["v_proj"]))

    def with_the_adapter_off_first(batch):
        with adapted.disable_adapter():
            token_logprobs(adapted, batch)
        token_logprobs(adapted, batch)

    assert recorded(with_the_adapter_off_first)["entropy"] == pytest.approx(mean_entropy(adapted))
    with notices() as said:
        logs = recorded(lambda batch: [token_logprobs(tiny.model(seed), batch) for seed in (0, 1)])
    assert "entropy" not in logs and len(said) == 1 and "freeze the reference" in said[0]
