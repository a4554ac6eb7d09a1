import statistics

import pytest
from datasets import Dataset, Image

from metricsbus import current, load_run
from tests.support import oracle, stock, tiny
from tests.support.ranks import run_ranks
from tests.support.runs import assert_has, lines

BUS = {"columns": ["source"], "slice_by": "source"}


def dpo(out, bus, size=2, **options):
    sizes = {"per_device_train_batch_size": size, "per_device_eval_batch_size": size}
    trainer = stock.dpo(out, bus, eval_strategy="epoch", logging_strategy="epoch", **sizes | options)
    trainer.train()
    return list(trainer.train_dataset)


def dpo_in_float64(out):
    """In float32, rounding alone moves one pair's margin by up to a millionth, and differently on each kind of CPU."""
    return dpo(out, BUS, model=tiny.model().double(), extra={"ref_model": tiny.model(1).double()})


def test_dpo_rows_and_slices_come_from_all_ranks_and_the_whole_window(tmp_path):
    data = run_ranks(2, dpo_in_float64, tmp_path)[0]
    policy, reference = oracle.double(tiny.model()), oracle.double(tiny.model(1))
    for split in ("train", "eval"):
        rows = {(row["prompt"], row["chosen"] + "<eos>"): row for row in lines(tmp_path, "samples", split)}
        assert len(rows) == len(lines(tmp_path, "samples", split)) == 13
        for pair in data:
            row, expected = rows[pair["prompt"], pair["chosen"]], oracle.dpo(policy, reference, [pair])
            assert (row["step"], row["source"], row["rejected"] + "<eos>") == (4, pair["source"], pair["rejected"])
            assert row["margin"] == pytest.approx(expected["rewards/margins"], abs=1e-6)
            for side in ("chosen", "rejected"):
                ours, theirs = (
                    oracle.token_values(m, pair["prompt_ids"], pair[f"{side}_ids"]) for m in (policy, reference)
                )
                assert_has(row, {f"{side}_reward": expected[f"rewards/{side}"], f"{side}_length": len(ours)})
                view = row["tokens"][side]
                assert view["entropy"] == pytest.approx([token["entropy"] for token in ours], abs=1e-4)
                assert view["logratio"] == pytest.approx(
                    [a["logp"] - b["logp"] for a, b in zip(ours, theirs, strict=True)], abs=1e-4
                )
    for source in "xyz":
        expected = oracle.dpo(policy, reference, [pair for pair in data if pair["source"] == source])
        sliced = {f"{key}/by_source/{source}": x for key, x in expected.items() if "stderr" not in key}
        assert_has(lines(tmp_path, split="eval")[0]["metrics"], sliced, "eval_")


def test_a_bounded_table_is_the_same_on_any_ranks_and_evaluation_follows_its_examples(tmp_path):
    def chosen(name, step=None):
        return [row["chosen"] for row in lines(tmp_path / name, "samples", "eval") if step in (None, row["step"])]

    data = dpo(tmp_path / "one", {"max_samples": 4}, 5)
    run_ranks(3, dpo, tmp_path / "three", {"max_samples": 4})
    by_margin = sorted(data, key=lambda pair: oracle.dpo(tiny.model(), tiny.model(1), [pair])["rewards/margins"])
    assert chosen("one") == chosen("three") and len(chosen("one")) == 4
    assert {by_margin[0]["chosen"], by_margin[-1]["chosen"]} <= {text + "<eos>" for text in chosen("one")}

    dpo(tmp_path / "learning", {"max_samples": 4}, 13, learning_rate=0.05, num_train_epochs=4)
    assert len(set.intersection(*(set(chosen("learning", step)) for step in (1, 2, 3, 4)))) >= 2


def test_chats_read_as_conversations_and_zero_turns_tables_off(tmp_path):
    stock.dpo(tmp_path, data=tiny.pairs(1, chat=True)).evaluate()
    [row], pair = lines(tmp_path, "samples"), tiny.pairs(1)[0]
    assert (row["prompt"], row["chosen"]) == (f"user: {pair['prompt']}", f"assistant: {pair['chosen']}")
    stock.dpo(tmp_path / "off", {"max_samples": 0}).evaluate()
    assert lines(tmp_path / "off") and not lines(tmp_path / "off", "samples")


def score(completion_ids, number, log_extra, **_):
    log_extra("doubled", [2 * n for n in number])
    current().samples(first=[ids[0] for ids in completion_ids])
    return [10.0 * n + len(ids) for ids, n in zip(completion_ids, number, strict=True)]


def grpo(out):
    options = {"num_generations": 3, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "beta": 0.1}
    options |= {"per_device_eval_batch_size": 4, "eval_strategy": "epoch", "logging_steps": 99}
    bus = {"max_samples": 13, "columns": ["number"], "slice_by": "source"}
    stock.grpo(out, bus, score, tiny.prompts(9), tiny.prompts(7), **options).train()


def test_grpo_keeps_whole_groups_even_across_ranks(tmp_path):
    run_ranks(3, grpo, tmp_path)
    tokenizer, policy = tiny.tokenizer(), oracle.double(tiny.model())
    for split, count in (("train", 9), ("eval", 7)):
        rows, data = lines(tmp_path, "samples", split), tiny.prompts(count)
        assert len(rows) == 12 and {0, count - 1} <= {row["number"] for row in rows}
        for group in (rows[start : start + 3] for start in range(0, 12, 3)):
            [(_, number)] = {(row["group"], row["number"]) for row in group}
            prompt, rewards = stock.encoded(tokenizer, data[number]["prompt"]), [row["reward"] for row in group]
            for place, row in enumerate(group):
                ids = stock.scripted(prompt, place)
                assert (row["prompt"], row["completion"]) == (
                    data[number]["prompt"],
                    tokenizer.decode(ids, skip_special_tokens=True),
                )
                assert (row["length"], row["finish_reason"]) == (len(ids), "stop" if ids[-1] == tiny.EOS else "length")
                assert (row["rewards/score"], row["doubled"], row["first"]) == (
                    10 * number + len(ids),
                    2 * number,
                    ids[0],
                )
                gain = (row["reward"] - statistics.fmean(rewards)) / (statistics.stdev(rewards) + 1e-4)
                assert row["advantage"] == pytest.approx(gain, abs=1e-4)
                logps = [token["logp"] for token in oracle.token_values(policy, prompt, ids)]
                assert row["tokens"]["completion"]["logprob"] == pytest.approx(logps, abs=1e-4)
                assert len(row["tokens"]["completion"]["logratio"]) == len(ids)

    # Slices of token metrics follow each completion through TRL's shuffle.
    prompts = [stock.encoded(tokenizer, row["prompt"]) for row in tiny.prompts(9) if row["source"] == "y"]
    tokens = [
        t for p in prompts for place in range(3) for t in oracle.token_values(policy, p, stock.scripted(p, place))
    ]
    entropy = statistics.fmean(token["entropy"] for token in tokens)
    assert_has(lines(tmp_path, split="train")[0]["metrics"], {"entropy/by_source/y": entropy})


def test_a_damaged_picture_in_a_shown_column_costs_only_its_cell(tmp_path):
    def also(trainer, inputs):
        trainer.metrics.samples(number=inputs["x"])

    data = Dataset.from_list([row | {"scan": {"bytes": b"no picture", "path": None}} for row in stock.numbers([1, 2])])
    stock.plain(tmp_path, {"columns": ["scan"]}, data.cast_column("scan", Image()), also=also).evaluate()
    for rows in (lines(tmp_path, "samples"), load_run(tmp_path, "examples").to_dict("records")):
        assert [(row["number"], row["scan"][:11]) for row in rows] == [(1, "[unreadable"), (2, "[unreadable")]
