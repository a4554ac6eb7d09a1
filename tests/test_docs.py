"""The docs' links lead somewhere, and the manual's commands and programs run."""

import json
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest
import trl
from datasets import Dataset

import metricsbus
from metricsbus import MetricsBus, cli
from metricsbus.checks.catalog import CHECKS
from tests.support import tiny

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, *sorted(ROOT.glob("docs/reference/*.md")), ROOT / "integrations/README.md"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
#: These serve or train, and have tests of their own. Here only their arguments are parsed.
ONLY_PARSED = ("view", "run", "demo")


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub spells them."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page.resolve(), anchor


def commands_in(block):
    lines = re.findall(r"^(?:\$ )?metricsbus (.*?)(?: &&.*)?$", block.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def test_every_link_and_anchor_exists():
    found = [(page, *link) for page in PAGES for link in links(page)]
    broken = [
        f"{page.relative_to(ROOT)}: {link}"
        for page, link, target, anchor in found
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert found and broken == []


def test_the_readme_leads_to_every_page():
    linked = {target for _, target, _ in links(ROOT / "README.md")}
    assert [page.name for page in PAGES[1:] if page.resolve() not in linked] == []


def test_the_pages_that_the_source_names_exist():
    named = {name for path in ROOT.glob("metricsbus/**/*.py") for name in re.findall(r"docs/\S+\.md", path.read_text())}
    assert [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("page", ["troubleshooting.md", "reference/check.md"])
def test_every_problem_is_described(page):
    text = prose(ROOT / "docs" / page)
    assert [check.name for check in CHECKS if f"`{check.name}`" not in text] == []


def accuracy(completions, answer, **_):
    return [float(right in text) for text, right in zip(completions, answer, strict=True)]


def diligence(completions, **_):
    return [float(text.count("b")) for text in completions]


def questions():
    return Dataset.from_list([{"prompt": f"{a} {b}:", "answer": a} for a in "acde" for b in "fgh"])


def pairs():
    return Dataset.from_list([{"prompt": f"{a}:", "chosen": f" {a}", "rejected": " hu"} for a in "abcdefg"])


def train_runs():
    """A real run, copied to each name in the manual. Steps 0 and 20 are evaluated, as there."""
    evaluation = {"eval_strategy": "steps", "eval_steps": 20, "eval_on_start": True, "per_device_eval_batch_size": 48}
    sizes = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 4, "max_steps": 20}
    args = tiny.arguments(trl.GRPOConfig, "grpo", logging_steps=5, **sizes, **evaluation)
    parts = {"processing_class": tiny.tokenizer(), "callbacks": [MetricsBus(correct="accuracy")]}
    trl.GRPOTrainer(tiny.model(), [accuracy, diligence], args, questions(), questions(), **parts).train()

    args = tiny.arguments(trl.DPOConfig, "dpo", per_device_train_batch_size=4, max_steps=4, logging_steps=2)
    parts = {"processing_class": tiny.tokenizer(), "callbacks": [MetricsBus()]}
    trl.DPOTrainer(tiny.model(), tiny.model(), args, train_dataset=pairs(), **parts).train()

    text = "".join(page.read_text() for page in MANUAL)
    for run in set(re.findall(r"runs/\w+", text)) - set(re.findall(r"--output (runs/\w+)", text)):
        shutil.copytree("dpo" if run in ("runs/pairs", "runs/noisy") else "grpo", run)
    rows = metricsbus.load_run("grpo", "examples", splits="train", columns=["step", "prompt", "completion", "reward"])
    rows.to_json("rollouts.jsonl", orient="records", lines=True)


def run_command(words, capsys):
    capsys.readouterr()
    if words[0] in ONLY_PARSED:
        cli._parser().parse_args(words)
        return
    status, output = cli.main(words), capsys.readouterr()
    assert status in ((0, 3) if words[0] == "check" else (0,)) and output.out, (words, output.err)


def test_the_manuals_commands_and_queries_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train_runs()
    names, seen = {"metricsbus": metricsbus, "dataset": questions()}, set()
    for page in MANUAL:
        for language, block in BLOCK.findall(page.read_text()):
            if language in ("sh", "console"):
                for words in commands_in(block):
                    run_command(words, capsys)
                    seen.add(words[0])
            elif file := re.match(r"# (\w+\.py)\n", block):
                Path(file[1]).write_text(block)
            elif "load_run" in block or "drop_prompts" in block:
                exec(block, names)
    assert seen == {"check", "explain", "rescore", "compare", "prompts", "report", "import", *ONLY_PARSED}
    assert len(names["rows"]) == 160 and "problems" in names["verdict"]
    assert len(names["dataset"]) == len(questions()) - len(json.loads(Path("skip.json").read_text())["prompt_ids"])


@pytest.mark.trl_latest
def test_the_manuals_trainers_train(tmp_path, monkeypatch):
    from metricsbus import trainers

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trainers, "DPOConfig", partial(tiny.arguments, trainers.DPOConfig, max_steps=2))
    monkeypatch.setattr(trainers, "DPOTrainer", partial(trainers.DPOTrainer, processing_class=tiny.tokenizer(None)))
    names = {"model": tiny.model(vocab_size=258), "tokenizer": tiny.tokenizer(None), "pairs": pairs()}
    names |= dict.fromkeys(("correct", "entropy", "mask", "margin"), 1.0)
    for language, block in BLOCK.findall((ROOT / "docs/own-trainer.md").read_text()):
        if language == "python":
            exec(block, names)
    assert names["accuracy"](["so answer 4", "so answer 5"], ["4", "4"]) == [1.0, 0.0]
    assert metricsbus.check("runs/simpo")["kind"] == "pairs"
    assert names["logs"]["reward"] < 0 and len(names["logs"].samples) == 8
