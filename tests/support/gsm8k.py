"""GSM8K's example model solutions (Cobbe et al., 2021; OpenAI, MIT licence), which are not part of this repository."""

import json
import os
from pathlib import Path

import pytest

PATH = Path(os.environ.get("METRICSBUS_GSM8K", Path(__file__).parents[3] / "shared/data/gsm8k/solutions.jsonl"))
SOURCES = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")

needed = pytest.mark.skipif(not PATH.exists(), reason="set METRICSBUS_GSM8K to GSM8K's example_model_solutions.jsonl")


def questions():
    return [json.loads(line) for line in PATH.read_text().splitlines()]


def pairs():
    """A right and a wrong solution to each question that has both, as chats."""
    for row in questions():
        by_outcome = {row[source]["is_correct"]: row[source]["solution"] for source in SOURCES}
        if len(by_outcome) == 2:
            answers = {"chosen": by_outcome[True], "rejected": by_outcome[False]}
            chats = {side: [{"role": "assistant", "content": text}] for side, text in answers.items()}
            yield {"prompt": [{"role": "user", "content": row["question"]}]} | chats
