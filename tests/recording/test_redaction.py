"""Redaction of single texts. Every secret here is made up."""

import html
import json
import random
import string
import sys
from urllib.parse import quote, quote_plus

import pytest

from metricsbus.text.redaction import Redactor

GONE = "<REDACTED>"
TOKENS = ["hf_" + "Zq" * 17, "sk-" + "a1_" * 8, "ghp_" + "b" * 36, "AKIA" + "E7" * 8, "xoxb-" + "12" * 6]
ENCODINGS = {
    "plain": str,
    "json": lambda text: json.dumps(text)[1:-1],
    "json twice": lambda text: json.dumps(json.dumps(text)[1:-1])[1:-1],
    "json with slashes": lambda text: json.dumps(text)[1:-1].replace("/", r"\/"),
    "repr": lambda text: ascii(f"'\"{text}")[4:-1],
    "bytes": lambda text: repr(f"'\"{text}".encode())[5:-1],
    "url": lambda text: quote(text, safe=""),
    "url twice": lambda text: quote(quote(text)),
    "form": quote_plus,
    "html": html.escape,
}


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_a_token_goes_after_any_separator_however_the_text_is_encoded(encode):
    for before in ("a\n", "a\t", "a\r", "key=", "a ", 'a"', "é", "\x1b[31m", "a\x1b[1;32m", "a\x1b[m\x1b[K"):
        if encode is ENCODINGS["url twice"] and "\x1b" in before:
            continue
        for token in TOKENS:
            assert Redactor()(encode(f"{before}{token}\nend")) == encode(before) + GONE + encode("\nend")


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_a_password_goes_however_the_text_is_encoded(encode, monkeypatch):
    rng = random.Random(0)
    for _ in range(8):
        middle = rng.choices(string.ascii_letters + string.punctuation + " \n\tä€😀", k=rng.randint(6, 16))
        monkeypatch.setenv("PGPASSWORD", secret := f"p{''.join(middle)}w")
        assert Redactor()(encode(f"a=\n{secret}&b")) == encode("a=\n") + GONE + encode("&b"), secret


def test_a_secret_that_is_coloured_in_part_goes_whole(monkeypatch):
    monkeypatch.setenv("DB_SECRET", "madeUp/Value4711")
    for secret in ("madeUp/Value4711", *TOKENS):
        for cut in range(1, len(secret)):
            text = f"x \x1b[01;31m\x1b[K{secret[:cut]}\x1b[m\x1b[K{secret[cut:]} y"
            assert Redactor()(text) == f"x \x1b[01;31m\x1b[K{GONE} y"


@pytest.mark.parametrize("encode", [str, json.dumps, quote, quote_plus])
def test_a_private_key_goes(encode):
    key = "-----BEGIN " + "RSA PRIVATE KEY-----\nnotreal\n-----END RSA PRIVATE KEY-----"
    assert Redactor()(encode(f"a {key} b")) == encode("a MARK b").replace("MARK", GONE)


def test_ordinary_text_stays():
    for text in ("a task-specific-fine-tuning-recipe", r"\text{risk-adjusted-return-on-capital}", "50% of hf_hub", ""):
        assert Redactor()(text) == text


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("PGPASSWORD", "question", True),
        ("MYSQL_PWD", "hunter2", True),
        ("OPENAI_API_KEY", "swordfish", True),
        ("app_clientsecret", "open sesame", True),
        ("HF_TOKEN", "abcdefghij", True),
        ("AWS_SECRET_ACCESS_KEY", "a/b+c", True),
        ("JUDGE_KEY", "x7Gq91zk", True),
        ("JUDGE_TOKEN", "qzjxkwvbnmqzjxkwvbnm", True),
        ("PROMPT_KEY", "question", False),
        ("ANSWER_KEY", "ground_truth", False),
        ("THINK_END_TOKEN", "</think>", False),
        ("START_TOKEN", "<|im_start|>assistant", False),
        ("ANSWER_TOKEN", "#### Final answer:", False),
        ("SECRET_NAME", "production", False),
        ("USE_SECRET", "true", False),
        ("SECRETARY", "Jane Example", False),
        ("TOKENIZERS_PARALLELISM", "disabled", False),
        ("PWD", "/home/jane", False),
    ],
)
def test_which_variables_are_secrets(name, value, is_secret, monkeypatch):
    assert Redactor()(f"a {value} b") == f"a {value} b"
    monkeypatch.setenv(name, value)
    assert Redactor()(f"a {value} b") == f"a {GONE if is_secret else value} b"


def test_a_short_password_goes_only_where_it_stands_alone(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "root")
    assert Redactor()(r"uprooted roots, user:root@db\nroot") == rf"uprooted roots, user:{GONE}@db\n{GONE}"


def test_a_batch_is_redacted_as_its_texts_are_and_a_clean_one_in_a_few_calls():
    clean, calls = [f"text {n}\\n" for n in range(500)], []
    assert Redactor().many([*clean, TOKENS[0]]) == [*clean, GONE]
    assert Redactor(str.upper).many(["a", "b"]) == ["A", "B"]
    sys.setprofile(lambda frame, event, _: calls.append(event))
    try:
        found = Redactor().many(clean)
    finally:
        sys.setprofile(None)
    assert found == clean and sum(event.endswith("call") for event in calls) < 15
