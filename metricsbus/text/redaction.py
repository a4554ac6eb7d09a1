"""Takes secrets out of text before it is written anywhere, also where the text is escaped, coloured or URL-encoded."""

import html
import os
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from metricsbus.text.credentials import SHORTEST_UNMISTAKABLE, is_secret

REDACTED = "<REDACTED>"

#: The backslash of an escape, in text that was escaped up to three times.
_BACKSLASH = r"\\{1,4}"
_AFTER_ESCAPE = r"(?:(?:\[|%5[bB])(?:[0-9;?]|%3[bB]){0,32}[A-Za-z]|\(B)"
#: A terminal's control sequence: raw, escaped, URL-encoded, or a colour code that has lost its escape character.
#: Each alternative starts with one fixed character, which makes a search several times faster.
_COLOUR = (
    rf"(?:\x1b{_AFTER_ESCAPE}|\\\\{{0,3}}(?:x1[bB]|u001[bB]|0?33|e){_AFTER_ESCAPE}|%1[bB]{_AFTER_ESCAPE}"
    r"|\[[0-9;]{1,32}m)"
)
#: Tools such as grep colour a part of a word.
_COLOURS = f"{_COLOUR}{{0,4}}"
_ESCAPES = (r"\\[bfnrtv0]", r"\\[0-7]{3}", r"\\xHH", r"\\uHHHH", r"\\UHHHHHHHH", "%HH", "%25HH")
#: Where a word can start: not after a letter or digit, unless that ends an escape. Group 1 is a colour code before it.
_WORD_START = "(?:({})|(?<![A-Za-z0-9])|{})".format(
    _COLOUR, "|".join(f"(?<={escape.replace('H', '[0-9A-Fa-f]')})" for escape in _ESCAPES)
)
#: For each issuer of tokens: how they start, the characters that follow, and the least number of those.
_TOKEN_SHAPES = {
    "Hugging Face": (("hf_", "api_org_"), "A-Za-z0-9", 30),
    "OpenAI and Anthropic": (("sk-",), "A-Za-z0-9_-", 20),
    "GitHub": (("ghp_", "gho_", "ghu_", "ghs_", "ghr_"), "A-Za-z0-9", 36),
    "GitHub, fine-grained": (("github_pat_",), "A-Za-z0-9_", 22),
    "AWS": (("AKIA", "ASIA"), "A-Z0-9", 16),
    "Google": (("AIza",), "A-Za-z0-9_-", 35),
    "Slack": (("xoxa-", "xoxb-", "xoxp-", "xoxr-", "xoxs-"), "A-Za-z0-9-", 10),
}
_PEM_START = "-----BEGIN"
_PEM_LINE = r"-----{}(?:[A-Z +]|%20){{1,40}}PRIVATE(?: |\+|%20)KEY-----"
_PRIVATE_KEY = re.compile(rf"{_PEM_LINE.format('BEGIN')}.*?(?:{_PEM_LINE.format('END')}|\Z)", re.DOTALL)
_ANY_COLOUR = re.compile(_COLOUR)
_TOKEN_STARTS = {start: shape for starts, *shape in _TOKEN_SHAPES.values() for start in starts}


class Redactor:
    """Removes the credentials that the environment holds now and well-known token shapes, then applies ``redact``.

    Making one is cheap. Each secret has a hint, a part that no encoding changes, and a text is searched for the
    secret only if it holds the hint.
    """

    def __init__(self, redact: Callable[[str], str] | None = None) -> None:
        self._redact = redact
        # The public mapping decodes every name and value in Python, at hundreds of calls a pass.
        self._secrets, self._hints = _secrets_in(tuple(getattr(os.environ, "_data", os.environ).items()))

    def __call__(self, text: str) -> str:
        if self._has_hint(text):
            text = self._without_secrets(text)
        if self._redact is not None and not isinstance(text := self._redact(text), str):
            raise TypeError("redact must return text")
        return text

    def many(self, texts: Sequence[str]) -> list[str]:
        """Each of the texts, redacted."""
        return list(texts) if self.leaves_alone(texts) else list(map(self, texts))

    def leaves_alone(self, texts: Sequence[str]) -> bool:
        """True only if redaction would change none of the texts, nor any part of one. It takes a few calls in all."""
        return self._redact is None and not self._has_hint("\n".join(texts))

    def _has_hint(self, text: str) -> bool:
        searched = _with_uncoloured_copy(text)
        for hint in self._hints:  # noqa: SIM110  A generator would cost a call for each hint.
            if hint in searched:
                return True
        return False

    def _without_secrets(self, text: str) -> str:
        searched = _with_uncoloured_copy(text)
        for secret, hint in self._secrets:
            if hint in searched:
                text = _secret_pattern(secret).sub(rf"\1{REDACTED}", text)
        for start, (characters, least) in _TOKEN_STARTS.items():
            # Ordinary words such as "task-" hold a start too, and the whole pattern is slow.
            if start in searched and re.search(f"{start}[{characters}]{{{least}}}", searched):
                text = _token_pattern(start).sub(rf"\1{REDACTED}", text)
        return _PRIVATE_KEY.sub(REDACTED, text)


def _with_uncoloured_copy(text: str) -> str:
    """A colour code may split a hint, and a part of a hint may look like a colour code."""
    uncoloured = _ANY_COLOUR.sub("", text)
    return text if uncoloured == text else text + uncoloured


@lru_cache(4)
def _secrets_in(environment: tuple[tuple[Any, Any], ...]) -> tuple[list[tuple[str, str]], list[str]]:
    """The secrets with their hints, and all hints. The longest secret is first, as one may be part of another."""
    variables = [(os.fsdecode(name), os.fsdecode(value).strip()) for name, value in environment]
    secrets = sorted({value for name, value in variables if is_secret(name, value)}, key=len, reverse=True)
    hints = [max(re.split("[^A-Za-z0-9]", secret), key=len) for secret in secrets]
    return list(zip(secrets, hints, strict=True)), [*hints, *_TOKEN_STARTS, _PEM_START]


@lru_cache(256)
def _secret_pattern(secret: str) -> re.Pattern[str]:
    body = _COLOURS.join(map(_spellings, secret))
    return re.compile(f"(){body}" if len(secret) >= SHORTEST_UNMISTAKABLE else f"{_WORD_START}{body}(?![A-Za-z0-9])")


@lru_cache
def _token_pattern(start: str) -> re.Pattern[str]:
    characters, least = _TOKEN_STARTS[start]
    return re.compile(f"{_WORD_START}{_COLOURS.join(start)}(?:{_COLOURS}[{characters}]){{{least},}}")


def _spellings(character: str) -> str:
    """A pattern for one character: as it is, or as JSON, Python, a shell, a URL or HTML would write it."""
    if character.isascii() and character.isalnum():
        return character
    utf8, utf16 = (character.encode(codec, "surrogatepass") for codec in ("utf-8", "utf-16-be"))
    encoded = [
        "".join(f"%(?:25)?{byte:02x}" for byte in utf8),
        "".join(f"{_BACKSLASH}x{byte:02x}" for byte in utf8),
        "".join(f"{_BACKSLASH}u{unit}" for unit in utf16.hex(" ", 2).split()),
    ]
    escaped = character.encode("unicode_escape").decode().removeprefix("\\")
    literal = dict.fromkeys([html.escape(character), character, "+" if character == " " else character])
    forms = [f"(?i:{'|'.join(encoded)})", _BACKSLASH + re.escape(escaped), *map(re.escape, literal)]
    return f"(?:{'|'.join(forms)})"
