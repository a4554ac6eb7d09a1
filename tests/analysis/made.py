"""Small runs made by hand, and the command line."""

import itertools

from metricsbus.cli import main
from metricsbus.common.entry import Entry, Example
from metricsbus.reader import open_run
from metricsbus.store.write_run import write_run
from metricsbus.text.content import content_of, prompt_id

_GROUPS = itertools.count()


def group(prompt, step, rewards, split="train", evaluation=None, **cells):
    """A completion for each reward. `step` may give each its own. A completion's text says its reward and step."""
    steps, number = step if isinstance(step, list) else [step] * len(rewards), next(_GROUPS)
    return [
        example(
            prompt,
            at,
            split,
            evaluation,
            completion=content_of(f"paid {reward} at {at}", str),
            group=number,
            reward=reward,
            correct=None if reward is None or reward != reward else reward > 0,
            **cells,
        )
        for at, reward in zip(steps, rewards, strict=True)
    ]


def pair(prompt, step, margin, split="train", row=None, chosen="good", rejected="bad"):
    sides = {"chosen": content_of(chosen, str), "rejected": content_of(rejected, str)}
    numbers = {"chosen_reward": margin, "rejected_reward": 0.0, "margin": margin}
    return [example(prompt, step, split, None, row, **sides, **numbers)]


def example(prompt, step, split, evaluation=None, row=None, **cells):
    return Example(
        step=step,
        split=split,
        evaluation=None if split == "train" else evaluation or f"{split} {step}",
        prompt_id=prompt_id(prompt),
        dataset_row=row,
        cells={"prompt": content_of(prompt, str)} | cells,
        from_dataset=frozenset({"prompt"}),
    )


def run_of(path, groups, **config):
    entries = [Entry(step=1, split="train", time=0.0, metrics={"loss": 1.0})]
    return open_run(write_run(path, config, entries, itertools.chain.from_iterable(groups)))


def printed(capsys, *arguments):
    capsys.readouterr()
    code = main(list(map(str, arguments)))
    output = capsys.readouterr()
    assert code == 0, output.err
    return output.out


def refused(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 1
    return capsys.readouterr().err
