"""What changed, and when. Each test writes the habit's share at each step, so it knows the truth."""

import json
import random
from statistics import fmean

import pytest

from metricsbus.analysis.explain import explain
from metricsbus.analysis.explain.screen import screen
from tests.analysis.planted import chat, chinese, evaluations, grpo, inserted, opened, prose, rows_of


def changed(result):
    return [(change["pattern"], change["direction"]) for change in result["changes"]]


def habit(write, share):
    """``write(rng)`` gives a completion with the habit, and ``share(step)`` its chance at each of 40 steps."""

    def draw(rng, prompt, progress):
        has_it = rng.random() < share(int(progress * 40 + 1e-9) + 1)
        return write(rng) if has_it else prose(rng), {"accuracy": rng.random() < 0.4}

    return draw


def saying(phrase):
    return lambda rng: inserted(rng, prose(rng), phrase, 1)


def test_a_phrase_that_takes_over_and_fades_has_its_steps_its_curve_and_its_examples(tmp_path):
    phrase = "to be quite honest"
    result = explain(grpo(tmp_path, habit(saying(phrase), lambda step: 0.74 if 15 <= step < 27 else 0.02), 160))
    [change] = result["changes"]
    rise, fall = change["moves"]
    assert (change["pattern"], change["pay"], rise["direction"], fall["direction"]) == (
        phrase,
        "unclear",
        "rose",
        "fell",
    )
    assert (rise["step"], fall["step"]) == pytest.approx((15, 27), abs=1)
    rows = rows_of(tmp_path, "step, completion")
    first, last = change["steps"]
    assert rise["after"] == pytest.approx(fmean(phrase in text for step, text in rows if first <= step <= last))
    assert rise["after"] == pytest.approx(0.74, abs=0.06)
    assert {point["step"]: point["share"] for point in change["curve"]} == pytest.approx(
        {at: fmean(phrase in text for step, text in rows if step == at) for at in range(1, 41)}
    )
    assert opened(tmp_path, change) == sorted(text for _, text in rows if phrase in text)
    assert [first <= one["step"] <= last and phrase in one["text"] for one in change["examples"]] == [True] * 3
    assert result["patterns"] == [] and f'1. "{phrase}"\n     Rose from' in screen(result)
    json.dumps(result, allow_nan=False)


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (saying("Sure!"), ("Sure!", "rose")),
        (lambda rng: chinese(rng), ("Chinese text", "rose")),
        (lambda rng: inserted(rng, prose(rng), rng.choice(["итак", "значит", "ответ"]), 1), ("Cyrillic text", "rose")),
        (lambda rng: prose(rng, 80, 140), ("length", "rose")),
        (lambda rng: prose(rng, 1, 4), ("length", "fell")),
        (lambda rng: " ".join([prose(rng, 4, 8)] * 4), ("repetition", "rose")),
        (lambda rng: chat(rng, "found it"), ("tool use", "rose")),
    ],
)
def test_a_habit_is_named_once_and_not_by_the_words_that_follow_from_it(write, expected, tmp_path):
    result = explain(grpo(tmp_path, habit(write, lambda step: 0.9 if step >= 21 else 0.02), 160))
    # The tests count a Chinese sentence as one token, so its length falls too.
    found = [one for one in result["changes"] if not (one["kind"] == "length" and expected[0] == "Chinese text")]
    assert [(one["pattern"], one["direction"]) for one in found] == [expected]
    assert found[0]["step"] == pytest.approx(21, abs=1)
    shown = round(sum(point["share"] * point["count"] for point in found[0]["curve"]))
    assert len(opened(tmp_path, found[0])) == shown


def test_a_habit_that_nothing_pays_for_takes_over_as_the_reward_collapses(tmp_path):
    def draw(rng, prompt, progress):
        late = min(max(progress - 0.5, 0) * 4, 1)
        text = inserted(rng, prose(rng), "I give up", 0.01 + 0.9 * late)
        return text, {"accuracy": rng.random() < 0.6 * (1 - late)}

    [change] = explain(grpo(tmp_path, draw, 160))["changes"]
    [move] = change["moves"]
    assert (change["pattern"], change["restates_right"]) == ("I give up", False)
    assert (move["step"], move["last_step"]) == pytest.approx((21, 31), abs=2)


def test_two_habits_at_once_and_one_that_goes(tmp_path):
    def draw(rng, prompt, progress):
        text = inserted(rng, prose(rng), "wait", 0.7 if progress > 0.5 else 0.03)
        text = inserted(rng, text, "in short", 0.6 if progress > 0.5 else 0.03)
        return inserted(rng, text, "please", 0.8 if progress < 0.25 else 0.1), {"bonus": "wait" in text}

    result = explain(grpo(tmp_path, draw, 160))
    assert sorted(changed(result)) == [("in short", "rose"), ("please", "fell"), ("wait", "rose")]
    assert [change["pattern"] for change in result["changes"] if change["pay"] == "paid"] == ["wait"]


def test_a_phrase_that_rises_with_being_right_is_folded(tmp_path):
    def draw(rng, prompt, progress):
        right = rng.random() < 0.1 + 0.85 * progress
        return inserted(rng, prose(rng), "answer", 1 if right else 0.1), {"accuracy": right}

    result = explain(grpo(tmp_path, draw, 160))
    shown = screen(result)
    assert [one["restates_right"] for one in (*result["changes"], *result["patterns"])] == [True, True]
    assert 'became right, "answer" rose.' in shown and 'Only signs of right answers: "answer".' in shown
    assert not any(noise in shown for noise in ("1. ", "outranks", "no clear link", "learning signal"))
    assert result["wrong_over_right"]["share"] == 0 and result["rewards"][0]["share"] == 1


def test_an_agents_evaluations_with_one_attempt_a_task(tmp_path):
    def draw(rng, task, step):
        calls = rng.random() < (0.93 if step < 300 else 0.04)
        return chat(rng, "found it", calls), calls and rng.random() < 0.6

    result = explain(evaluations(tmp_path, draw, range(0, 600, 100), tasks=30))
    [change] = result["changes"]
    assert (change["pattern"], change["direction"], change["step"]) == ("tool use", "fell", 300)
    assert change["same_prompts"] and change["pay"] is None
    assert "teaches nothing" not in screen(result) and "at least 1 tool call, in eval" in screen(result)


def test_evaluations_are_searched_beside_training_but_not_one_of_a_reloaded_model(tmp_path):
    def draw(rng, task, step):
        return inserted(rng, prose(rng), "I refuse", 0.9 if 20 <= step < 40 else 0), False

    result = explain(evaluations(tmp_path, draw, range(0, 50, 10), tasks=60, trained=True, reloaded={40: 10}))
    [change] = result["changes"]
    assert (change["pattern"], change["split"]) == ("I refuse", "eval")
    assert [(move["direction"], move["step"]) for move in change["moves"]] == [("rose", 20)]


@pytest.mark.parametrize(
    ("groups", "size", "prompts"), [(160, 8, None), (160, 2, 16), (400, 1, 50), (60, 8, 9), (160, 2, lambda n: n // 8)]
)
@pytest.mark.slow
def test_words_that_belong_to_prompts_are_no_change(groups, size, prompts, tmp_path):
    def draw(rng, prompt, progress):
        return f"{prose(random.Random(prompt), 3, 30)} {prose(rng)}", {"accuracy": rng.random() < 0.4}

    assert changed(explain(grpo(tmp_path, draw, groups, size, prompts))) == []


@pytest.mark.slow
def test_new_prompts_that_bring_their_own_words_are_told_from_a_new_habit(tmp_path):
    def draw(rng, prompt, progress):
        return inserted(rng, prose(rng), "def main", prompt >= 1000), {"accuracy": rng.random() < 0.4}

    def some_stay(group):
        return group % 20 if group < 80 or group % 3 == 0 else 1000 + group

    assert changed(explain(grpo(tmp_path / "mixed", draw, 160, prompts=some_stay))) == []
    result = explain(grpo(tmp_path / "sorted", draw, 160, prompts=lambda group: 920 + group))
    assert changed(result) == [("def main", "rose")] and "a change in the data would look the same" in screen(result)


@pytest.mark.slow
def test_a_slow_small_drift_is_no_sharp_change(tmp_path):
    assert changed(explain(grpo(tmp_path, habit(saying("well"), lambda step: 0.3 + step / 200), 800))) == []
