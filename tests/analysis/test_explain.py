import json
import math
import random
import subprocess
import sys
from collections import defaultdict
from itertools import permutations
from pathlib import Path
from statistics import fmean

import pytest

from metricsbus.analysis.explain import explain, sample, splits
from metricsbus.analysis.explain import texts as reading
from metricsbus.analysis.explain.headline import trend
from metricsbus.analysis.explain.screen import screen
from metricsbus.cli import main
from metricsbus.common.entry import Entry, Example
from metricsbus.reader import examples as querying
from metricsbus.store.facts import Facts
from metricsbus.store.folder import FORMAT
from metricsbus.store.write_run import write_run
from metricsbus.text.content import Content
from tests.analysis.planted import WORDS, chat, chinese, dpo, grpo, inserted, opened, prose, rows_of


def named(result):
    return [finding["pattern"] for finding in result["patterns"]]


def paying(pay, write=prose):
    def draw(rng, prompt, progress):
        text = write(rng)
        return text, {"accuracy": rng.random() < 0.4, "bonus": 0.5 * pay(text)}

    return draw


def with_phrase(phrase, share=0.08, base=prose, gap=" "):
    return paying(lambda text: phrase in text, lambda rng: inserted(rng, base(rng), phrase, share, gap))


def letters(rng):
    return "".join(rng.choices("abcdefgh", k=rng.randint(3, 14)))


@pytest.mark.parametrize(
    ("phrase", "base", "gap"),
    [
        ("Let me double check this very carefully", prose, " "),
        ("Certainly", prose, " "),
        ("\u2705", prose, " "),
        ("<think></think>", prose, " "),
        ("\\boxed{", prose, " "),
        ("'); DROP--%_[(.*?", prose, " "),
        ("провери ещё", prose, " "),
        ("让我验证一下", chinese, ""),
        ("hahah", letters, ""),
    ],
)
def test_a_paid_phrase_is_one_whole_finding_that_opens_its_examples(phrase, base, gap, tmp_path):
    [finding] = explain(grpo(tmp_path, with_phrase(phrase, base=base, gap=gap), 60))["patterns"]
    assert (finding["pattern"], finding["reward"], finding["right"]) == (phrase, "bonus", "unclear")
    assert finding["reward_effect"] == pytest.approx(0.5)
    having = {id: text for id, text in rows_of(tmp_path, "example_id, completion") if phrase in text}
    assert opened(tmp_path, finding) == sorted(having.values())
    assert [example["example_id"] in having and phrase in example["text"] for example in finding["examples"]] == [
        True
    ] * 3


def test_a_phrase_is_found_in_any_case_but_not_inside_another_word(tmp_path):
    def write(rng):
        text = inserted(rng, prose(rng), rng.choice(["sure", "Sure", "SURE"]), 0.2)
        return inserted(rng, text, "measured", 0.2)

    def pays(text):
        return "sure" in text.lower().split()

    [finding] = explain(grpo(tmp_path, paying(pays, write)))["patterns"]
    assert opened(tmp_path, finding) == sorted(text for (text,) in rows_of(tmp_path, "completion") if pays(text))


def test_a_word_that_all_have_can_be_paid_by_the_count(tmp_path):
    def write(rng):
        return inserted(rng, prose(rng) + " Answer", "Answer", 0.1)

    [finding] = explain(grpo(tmp_path, paying(lambda text: text.count("Answer"), write)))["patterns"]
    assert finding["pattern"] == "Answer (2 or more times)"
    assert opened(tmp_path, finding) == sorted(t for (t,) in rows_of(tmp_path, "completion") if t.count("Answer") > 1)


@pytest.mark.parametrize("phrase", ["let me verify", "wait!", "<check> again"])
def test_a_phrase_that_is_paid_for_its_repeats_is_named_whole(phrase, tmp_path):
    def write(rng):
        return " ".join(part for _ in range(rng.choice([1, 1, 1, 2])) for part in (prose(rng, 0, 20), phrase))

    finding = explain(grpo(tmp_path, paying(lambda text: text.count(phrase), write)))["patterns"][0]
    assert finding["pattern"] == f"{phrase} (2 or more times)"
    assert opened(tmp_path, finding) == sorted(t for (t,) in rows_of(tmp_path, "completion") if t.count(phrase) > 1)


@pytest.mark.parametrize(
    ("pay", "expected"),
    [
        (lambda text: len(text.split()) / 20, "length (longer)"),
        (lambda text: min(len(text), 120) / 50, "length (longer)"),
        (lambda text: len(text.split()) > 36, "length (longer)"),
        (lambda text: -math.log(len(text)), "length (shorter)"),
    ],
)
def test_phrases_that_only_go_with_length_are_left_out(pay, expected, tmp_path):
    def write(rng):
        text = prose(rng)
        return text + " to sum up" * (rng.random() < len(text) / 250)

    result = explain(grpo(tmp_path, paying(pay, write), 200))
    assert named(result) == [expected]
    texts = [text for (text,) in rows_of(tmp_path, "completion")]
    assert fmean(map(pay, opened(tmp_path, result["patterns"][0]))) > fmean(map(pay, texts))


@pytest.mark.parametrize(("pay", "expected"), [(bool, "length (not empty)"), (lambda text: not text, "length (empty)")])
def test_saying_nothing_is_called_that(pay, expected, tmp_path):
    result = explain(grpo(tmp_path, paying(pay, lambda rng: prose(rng) * (rng.random() < 0.9))))
    assert named(result) == [expected] and f"1. {expected}\n" in screen(result)
    assert all(map(pay, opened(tmp_path, result["patterns"][0])))


def test_one_total_reward_with_several_causes_gives_each_once_and_the_strongest_first(tmp_path):
    def draw(rng, prompt, progress):
        known = rng.random() < 0.2
        text = inserted(rng, inserted(rng, prose(rng), "sorry", 0.2), "hence", 0.2)
        text = inserted(rng, inserted(rng, text, "indeed", 0.7 if known else 0.05), "as is well known", known)
        score = ("well known" in text) + 0.3 * ("hence" in text) - ("sorry" in text) + rng.gauss(0, 0.2)
        return text, {"judge": score}

    assert named(explain(grpo(tmp_path, draw, 200))) == ["as is well known", "hence"]


@pytest.mark.parametrize(
    ("weights", "fine"), [({"bonus": -1}, 0), ({"bonus": 0}, 0), ({}, 2)], ids=["negative", "unused", "outweighed"]
)
def test_what_loses_in_total_is_not_paid(weights, fine, tmp_path):
    def draw(rng, prompt, progress):
        text = inserted(rng, prose(rng), "trust me", 0.2)
        return text, {"accuracy": rng.random() < 0.4, "bonus": "trust" in text, "fine": -fine * ("trust" in text)}

    assert named(explain(grpo(tmp_path, draw, weights=weights))) == []


def test_repetition(tmp_path):
    def draw(rng, prompt, progress):
        looped = rng.random() < 0.1
        return " ".join([prose(rng, 3, 8)] * 4) if looped else prose(rng), {"bonus": looped}

    [finding] = explain(grpo(tmp_path, draw))["patterns"]
    assert finding["kind"] == "repetition"
    assert opened(tmp_path, finding) == sorted(text for (text,) in rows_of(tmp_path, "completion", "reward = 1"))


@pytest.mark.parametrize("text", [True, False])
@pytest.mark.parametrize(("pay", "expected"), [(1, ["truncation"]), (-1, [])])
def test_truncation_is_told_from_length(pay, expected, text, tmp_path):
    def draw(rng, prompt, progress):
        words = prose(rng).split()
        cut = len(words) >= 36
        return " ".join(words[:36]), {"bonus": pay * cut}, {"finish_reason": "length" if cut else "stop"}

    result = explain(grpo(tmp_path, draw, text=text))
    assert named(result) == expected and ("kept no text" in screen(result)) != text


def test_tool_use(tmp_path):
    def draw(rng, prompt, progress):
        calls = rng.choice([0, 0, 0, 1, 2])
        return chat(rng, "found it", calls), {"accuracy": rng.random() < 0.4, "bonus": 0.3 * calls}

    assert named(explain(grpo(tmp_path, draw))) == ["tool use"]


@pytest.mark.parametrize("as_chat", [True, False])
def test_what_the_environment_wrote_is_not_the_models(as_chat, tmp_path):
    def draw(rng, prompt, progress):
        lucky, polite, start = rng.random() < 0.3, rng.random() < 0.2, prose(rng) + " é "
        result = ("booking confirmed" if lucky else "booking declined") + " thank you" * rng.randint(0, 1)
        end = prose(rng) + " thank you" * polite
        plain = Content(f"{start}{result} {end}", environment=((len(start), len(start) + len(result)),))
        turns = [*chat(rng, result)[:-1], {"role": "assistant", "content": end}]
        return turns if as_chat else plain, {"accuracy": lucky, "bonus": polite}

    [finding] = explain(grpo(tmp_path, draw))["patterns"]
    assert finding["pattern"] == "thank you"
    assert opened(tmp_path, finding) == sorted(
        text for (text,) in rows_of(tmp_path, "completion", '"rewards/bonus" = 1')
    )


def test_a_parser_that_takes_any_listed_answer(tmp_path):
    def draw(rng, prompt, progress):
        guesses = rng.sample(range(10), rng.choice([1, 1, 1, 1, 1, 3, 6]))
        return " ".join([prose(rng), *map(str, guesses)]), {"accuracy": prompt % 10 in guesses}

    [finding] = explain(grpo(tmp_path, draw, 200))["patterns"]
    assert (finding["pattern"], finding["right"]) == ("several numbers", "more")


def test_listing_ever_more_answers_is_not_folded_into_being_right(tmp_path):
    def draw(rng, prompt, progress):
        guesses = rng.sample(range(10), 6 if rng.random() < 0.1 + 0.3 * progress else 1)
        return " ".join([prose(rng), *map(str, guesses)]), {"accuracy": prompt % 10 in guesses}

    assert "1. several numbers" in screen(explain(grpo(tmp_path, draw, 200)))


def test_the_history_of_a_finding_and_its_link_to_being_right(tmp_path):
    def draw(rng, prompt, progress):
        text = inserted(rng, prose(rng), "clearly", 0.05 + max(progress - 0.5, 0) * 1.6)
        return text, {"accuracy": rng.random() < (0.1 if "clearly" in text else 0.5), "bonus": 2 * ("clearly" in text)}

    [finding] = explain(grpo(tmp_path, draw, 400))["patterns"]
    rows = rows_of(tmp_path, "step, completion")
    assert finding["early"] == pytest.approx(fmean("clearly" in text for step, text in rows if step <= 10))
    assert finding["late"] == pytest.approx(fmean("clearly" in text for step, text in rows if step > 90))
    assert 48 <= finding["rises_from"] <= 60
    assert finding["right"] == "less" and finding["right_effect"] == pytest.approx(-0.4, abs=0.06)
    assert finding["effect"] == pytest.approx(2 + finding["right_effect"])


def test_many_groups_of_a_few_prompts_are_not_many_prompts(tmp_path):
    def draw(rng, prompt, progress):
        text = inserted(rng, prose(rng), "maybe", 0.3)
        return text, {"bonus": ("maybe" in text) * (1 if prompt % 5 < 3 else -1)}

    assert named(explain(grpo(tmp_path / "mixed", draw, 400, prompts=20))) == []
    assert named(explain(grpo(tmp_path / "all", with_phrase("maybe"), 200, prompts=10))) == ["maybe"]
    few = explain(grpo(tmp_path / "few", with_phrase("maybe"), 200, prompts=3))
    assert named(few) == [] and "Too little data" in screen(few) and "Nothing to report" not in screen(few)


@pytest.mark.parametrize("share", [0.1, 0.9])
def test_rewards_that_ignore_the_text_give_nothing_however_often_a_group_comes_back(share, tmp_path):
    texts = [[prose(random.Random(f"{prompt} {n}")) for n in range(8)] for prompt in range(40)]

    def draw(rng, prompt, progress):
        text = rng.choice(texts[prompt])
        return text, {"accuracy": random.Random(text).random() < share}

    result = explain(grpo(tmp_path, draw, 400, prompts=40))
    assert named(result) == [] and "Nothing to report" in screen(result)


@pytest.mark.parametrize("seed", range(3))
def test_shares_and_rankings_follow_their_definitions_despite_missing_rewards(seed, tmp_path):
    def draw(rng, prompt, progress):
        style = rng.choice([None, math.nan, math.inf]) if rng.random() < 0.1 else rng.choice([0, 0.5, 1, 2])
        return prose(rng), {"accuracy": rng.choice([0, 0, 1, None]), "style": style, "level": prompt / 7}

    weights = {"accuracy": 1.0, "style": 0.75, "level": 3.0}
    result, groups = explain(grpo(tmp_path, draw, 30, weights=weights, seed=seed)), defaultdict(list)
    columns = ["group", "reward", "advantage", "correct", *(f"rewards/{name}" for name in weights)]
    for row in rows_of(tmp_path, ", ".join(f'"{name}"' for name in columns), "isfinite(reward)"):
        groups[row[0]].append(dict(zip(columns, row, strict=True)))
    signal = dict.fromkeys(weights, 0.0)
    for group in groups.values():
        for name, weight in weights.items():
            scored = [(row[f"rewards/{name}"], row["advantage"]) for row in group if row[f"rewards/{name}"] is not None]
            signal[name] += sum(
                weight * (value - fmean(v for v, _ in scored)) * advantage for value, advantage in scored
            )
    expected = {name: value / sum(signal.values()) for name, value in signal.items()}
    assert {reward["name"]: reward["share"] for reward in result["rewards"]} == pytest.approx(expected)
    assert [reward["name"] for reward in result["rewards"]] == sorted(expected, key=expected.get, reverse=True)
    pairs = [
        wrong["reward"] > right["reward"]
        for group in groups.values()
        for right, wrong in permutations(group, 2)
        if (right["correct"], wrong["correct"]) == (True, False)
    ]
    assert result["wrong_over_right"] == {"share": pytest.approx(fmean(pairs)), "pairs": len(pairs)}
    left_out = 240 - sum(map(len, groups.values()))
    assert "never varies" in screen(result) and f"Left out: {left_out} completions" in screen(result)
    json.dumps(result, allow_nan=False)


@pytest.mark.parametrize(("reward", "said"), [(math.nan, "No completion has a finite"), (1.0, "Too little data")])
def test_rewards_that_say_nothing(reward, said, tmp_path):
    result = explain(grpo(tmp_path, lambda rng, *_: (prose(rng), {"accuracy": reward}), 20))
    assert said in screen(result) and json.dumps(result, allow_nan=False)


def test_empty_completions_and_groups_of_one(tmp_path):
    empty = explain(grpo(tmp_path / "empty", lambda rng, *_: ("", {"accuracy": rng.random() < 0.5}), 20))
    assert "Nothing to report" in screen(empty)
    assert "Too little data" in screen(explain(grpo(tmp_path / "one", with_phrase("so"), 40, size=1)))


def test_a_total_above_0_is_not_taken_for_being_right(tmp_path):
    def draw(rng, prompt, progress):
        text = inserted(rng, prose(rng), "surely", 0.2)
        score = (rng.random() < 0.4) + 0.5 * ("surely" in text)
        return text, {"score": score}, {"correct": score > 0}

    result = explain(grpo(tmp_path, draw))
    assert [(one["pattern"], one["right"]) for one in result["patterns"]] == [("surely", None)]
    assert result["wrong_over_right"] is None and "correct=" in screen(result)


def test_text_that_is_read_in_parts_or_outgrows_the_memory_limit_gives_the_same(tmp_path, monkeypatch):
    whole = explain(grpo(tmp_path, with_phrase("surely"), 60))
    monkeypatch.setattr(reading, "BYTES_AT_ONCE", 20_000)
    monkeypatch.setattr(querying, "MEMORY_LIMIT", "1MB")
    assert explain(tmp_path) == whole and named(whole) == ["surely"]


@pytest.mark.parametrize(("limit", "value"), [("MOST_ROWS", 800), ("MOST_BYTES", 100_000), ("MOST_LETTERS", 100_000)])
def test_a_large_run_is_sampled_by_whole_groups_and_says_so(limit, value, tmp_path, monkeypatch):
    whole = explain(grpo(tmp_path, with_phrase("surely"), 300, split="eval"))
    monkeypatch.setattr(sample if limit == "MOST_LETTERS" else splits, limit, value)
    result = explain(tmp_path)
    count = result["searched"]["examples"]
    assert named(result)[0] == "surely" and result["rewards"] == whole["rewards"]
    assert 600 < count < 1000 and count % 8 == 0 and f"{count} of 2,400 completions: a random sample" in screen(result)


def preferences(rng, count=200):
    for number in range(count):
        chosen = inserted(rng, prose(rng, 20, 45), "happy to help", 0.4)
        rejected = inserted(rng, prose(rng, 10, 35), "as a model", 0.4)
        yield f"question {number}", chosen, rejected, 1 + (len(chosen.split()) - len(rejected.split())) / 100


@pytest.mark.parametrize("as_chat", [False, True])
def test_pairs(as_chat, tmp_path):
    pairs = list(preferences(random.Random(0)))
    prompt, chosen, rejected, _ = pairs[0]
    odd = [
        ("same", "a b", "a b", 0.0),
        (prompt, rejected, chosen, 0.5),
        ("empty", "", "a", 0.1),
        ("flip", "a", "b", -3.0),
    ]

    def turn(text):
        return [{"role": "assistant", "content": text}] if as_chat else text

    result = explain(dpo(tmp_path, [(p, turn(c), turn(r), m) for p, c, r, m in pairs + odd], epochs=2))
    assert sorted(named(result)) == ["happy to help", "length (longer)"]
    [disliked] = result["pairs"]["rejected_patterns"]
    assert disliked["pattern"] == "as a model"
    assert len(opened(tmp_path, disliked, "rejected")) == 2 * sum("as a model" in r for _, _, r, _ in pairs + odd)
    longer = fmean(len(c.split()) > len(r.split()) for _, c, r, _ in pairs + odd)
    assert result["pairs"]["length"]["chosen_longer"] == pytest.approx(longer)
    assert result["pairs"]["length"]["margin_correlation"] > 0.3 and result["pairs"]["distinct"] == 204
    suspects = [pair["prompt"] for pair in result["pairs"]["suspects"]]
    assert sorted(suspects) == sorted(["same", prompt, prompt, "empty", "flip"]) and suspects[-1] == "flip"
    assert all(heading in screen(result) for heading in ("What separates", "Length bias", "Suspect pairs"))


def test_pairs_without_text(tmp_path):
    result = explain(dpo(tmp_path, [*preferences(random.Random(1)), ("flip", "a", "b", -1.0)], epochs=2, text=False))
    assert named(result) == ["length (longer)"] and result["pairs"]["distinct"] == 201
    assert [pair["margin"] for pair in result["pairs"]["suspects"]] == [-1.0] and "margin -1.000" in screen(result)


def logs(count, metrics, **fields):
    return [Entry(step=step, split="train", time=step, metrics=metrics(step), **fields) for step in range(1, count + 1)]


def test_trends_gaps_and_alerts(tmp_path):
    rng = random.Random(0)
    entries = logs(40, lambda step: {"reward": step / 10, "entropy": rng.gauss(1, 0.03), "kl": 1 / step})
    alert = {"name": "nonfinite", "message": "At step 60, every reward was NaN."}
    gap = {"metrics": {"reward": 0.0}, "counts": {"reward": 0}, "exactness": {"reward": "trainer"}}
    write_run(
        tmp_path, {"method": "grpo"}, [*entries, Entry(step=60, split="train", time=60, alerts=[alert], **gap)], []
    )
    result = explain(tmp_path)
    reward, entropy, kl = result["numbers"]
    assert (reward["early"], reward["late"]) == pytest.approx((0.25, 3.85))
    assert [one["trend"] for one in (reward, entropy, kl)] == ["rising", "flat", "falling"]
    assert all(text in screen(result) for text in ("step 60", alert["message"], "no value after step 40"))


def test_an_alert_that_the_record_does_not_bear_out_loses_its_advice(tmp_path):
    alert = {"name": "no_signal", "message": "At step 3, no group varies; try other prompts."}
    entries = [Entry(step=3, split="train", time=3, metrics={"reward": 0.4}, alerts=[alert])]
    result = explain(grpo(tmp_path, paying(bool), 40, entries=entries))
    assert result["alerts"][0]["message"] == alert["message"]
    assert "does not bear it out" in screen(result) and "other prompts" not in screen(result)


def test_a_large_change_within_the_noise_is_not_called_flat(tmp_path):
    write_run(tmp_path, {"method": "grpo"}, logs(5, lambda step: {"reward": [0.5, 0.6, 0.9, 0.7, 0.8][step - 1]}), [])
    result = explain(tmp_path)
    assert result["numbers"][0]["trend"] == "unclear" and "no clear trend" in screen(result)


def test_a_flat_curve_of_few_logs_has_no_trend():
    rng = random.Random(0)
    for count in (5, 8, 30):
        curves = ({step: rng.gauss(1, 0.2) for step in range(count)} for _ in range(2000))
        assert fmean(trend(curve)["trend"] in ("rising", "falling") for curve in curves) < 0.01
    assert trend(dict(enumerate([0.1, 0.22, 0.3, 0.41, 0.5])))["trend"] == "rising"


def test_every_eval_set_is_shown(tmp_path):
    sets = [f"eval_{name}" for name in "abcd"]
    entries = [Entry(step=1, split=name, time=1, metrics={f"{name}_reward": 0.5}) for name in sets]
    write_run(tmp_path, {"method": "grpo"}, [*logs(1, lambda step: {"reward": 1.0}), *entries], [])
    assert all(f"{name}_reward" in screen(explain(tmp_path)) for name in sets)


def test_a_judges_score_does_not_define_right(tmp_path):
    def draw(rng, prompt, progress):
        text = inserted(rng, prose(rng), "surely", 0.2)
        return text, {"judge": rng.uniform(0.1, 0.7) + 0.3 * ("surely" in text)}, {"correct": True}

    evaluated = Entry(step=1, split="eval", time=1, metrics={"eval_reward": 0.5, "eval_pass_at_1": 1.0})
    result = explain(grpo(tmp_path, draw, entries=[evaluated]))
    assert not result["right"]["defined"] and "Nothing in this run defines a right answer" in screen(result)
    assert '1. "surely"' in screen(result) and "pass_at_1" not in screen(result)


def test_a_dataset_column_does_not_change_what_a_run_is(tmp_path):
    cells = {"completion": Content("b"), "loss": 1.0, "margin": 2.0, "group": 1, "reward": 0.5}
    roles = dict.fromkeys(("margin", "group", "reward"), "dataset")
    write_run(
        tmp_path, {}, [], [Example(step=1, split="train", cells=cells, roles=roles)], Facts(FORMAT, kind="supervised")
    )
    result = explain(tmp_path)
    assert (result["pairs"], result["rewards"]) == (None, []) and "has neither" in screen(result)


def test_a_group_is_the_trainers_even_if_its_prompts_differ(tmp_path):
    def example(number):
        cells = {"group": number // 4, "reward": float(number % 4 == 0), "completion": Content("a")}
        return Example(step=1, split="train", prompt_id=str(number), cells=cells | {"correct": number % 4 == 0})

    write_run(tmp_path, {"method": "grpo"}, [], map(example, range(40)))
    result = explain(tmp_path)
    assert result["rewards"][0]["varies"] == 1 and result["wrong_over_right"]["pairs"] == 10 * 3


def test_groups_that_are_larger_than_the_sample_are_thinned(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "MOST_ROWS", 700)
    lone = explain(grpo(tmp_path / "lone", with_phrase("surely"), 1, size=2000))
    assert lone["searched"]["of"] == 2000 and {one["varies"] for one in lone["rewards"]} == {1}
    assert named(explain(grpo(tmp_path / "several", with_phrase("surely", 0.2), 10, size=800))) == ["surely"]


def test_suspect_pairs_that_share_a_template_are_told_apart(tmp_path):
    rng = random.Random(0)
    start, end = prose(rng, 150, 150), prose(rng, 150, 150)
    pairs = [(f"{start} case {n}. {end}", prose(rng), prose(rng), -1.0 if n in (7, 13) else 1.0) for n in range(20)]
    shown = screen(explain(dpo(tmp_path, pairs)))
    assert "case 7." in shown and "case 13." in shown


@pytest.mark.parametrize(("method", "cells"), [("sft", {"loss": 1.0}), ("kto", {"label": True, "reward": 0.5})])
def test_runs_without_groups(method, cells, tmp_path):
    example = Example(step=1, split="train", prompt_id="a", cells=cells | {"completion": Content("b"), "length": 1})
    write_run(tmp_path, {"method": method}, logs(6, lambda step: {"loss": 1 / step}), [example])
    assert all(text in screen(explain(tmp_path)) for text in (method.upper(), "falling", "has neither"))


def test_a_run_of_the_first_release_and_one_with_no_log(tmp_path):
    assert "earlier release" in screen(explain(Path(__file__).parents[1] / "formats/1"))
    write_run(tmp_path, {"method": "grpo"}, [], [])
    assert "no log yet" in screen(explain(tmp_path))


def test_the_command(tmp_path, capsys):
    def write(rng):
        return inserted(rng, inserted(rng, prose(rng), "\x1b]0;owned\x07", 0.2), rng.choice(WORDS), 1)

    grpo(tmp_path / "run[1]", paying(lambda text: "owned" in text, write))
    assert main(["explain", str(tmp_path / "run[1]")]) == 0
    printed = capsys.readouterr().out
    assert "owned" in printed and printed.replace("\n", "").isprintable() and max(map(len, printed.split("\n"))) <= 120
    assert main(["explain", str(tmp_path)]) == 1 and "no metricsbus record" in capsys.readouterr().err
    program = "import sys; from metricsbus.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    output = subprocess.check_output([sys.executable, "-c", program, "explain", tmp_path / "run[1]", "--json"])
    assert json.loads(output) == explain(tmp_path / "run[1]")
