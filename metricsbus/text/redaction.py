"""Takes secrets out of text before it is written anywhere."""

import os
import re
from collections.abc import Callable
from functools import lru_cache

REDACTED = "<REDACTED>"

_CREDENTIAL_WORDS = {"TOKEN", "KEY", "APIKEY", "SECRET", "PASSWORD", "PASSWD"}
#: A shorter value, such as "true", would also match ordinary text.
_SHORTEST_SECRET = 8
#: For each issuer of tokens: how they start, and what follows.
_TOKEN_SHAPES = {
    "Hugging Face": (("hf_", "api_org_"), "[A-Za-z0-9]{30,}"),
    "OpenAI and Anthropic": (("sk-",), "[A-Za-z0-9_-]{20,}"),
    "GitHub": (("ghp_", "gho_", "ghu_", "ghs_", "ghr_"), "[A-Za-z0-9]{36,}"),
    "GitHub, fine-grained": (("github_pat_",), "[A-Za-z0-9_]{22,}"),
    "AWS": (("AKIA", "ASIA"), "[A-Z0-9]{16,}"),
    "Google": (("AIza",), "[A-Za-z0-9_-]{35,}"),
    "Slack": (("xoxa-", "xoxb-", "xoxp-", "xoxr-", "xoxs-"), "[A-Za-z0-9-]{10,}"),
}
_TOKEN_STARTS = [start for starts, _ in _TOKEN_SHAPES.values() for start in starts]
_TOKEN = re.compile(
    "(?<![A-Za-z0-9])(?:" + "|".join(f"(?:{'|'.join(starts)}){rest}" for starts, rest in _TOKEN_SHAPES.values()) + ")"
)
_PEM_LINE = "-----{} [A-Z ]*PRIVATE KEY-----"
_PRIVATE_KEY = re.compile(rf"{_PEM_LINE.format('BEGIN')}.*?(?:{_PEM_LINE.format('END')}|\Z)", re.DOTALL)


@lru_cache(4096)
def names_a_credential(name: str) -> bool:
    """True for ``HF_TOKEN`` and ``db_password``; false for ``TOKENIZERS_PARALLELISM``."""
    return not _CREDENTIAL_WORDS.isdisjoint(name.upper().split("_"))


class Redactor:
    """Removes the credentials that the environment holds now and well-known token shapes, then applies ``redact``."""

    def __init__(self, redact: Callable[[str], str] | None = None) -> None:
        self._redact = redact
        secrets = {os.environ.get(name, "") for name in list(os.environ) if names_a_credential(name)}
        # Longest first: one secret may be part of another.
        self._secrets = sorted((s for s in secrets if len(s) >= _SHORTEST_SECRET), key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, REDACTED)
        # Searching for the fixed starts first is many times faster than the pattern alone.
        if any(start in text for start in _TOKEN_STARTS):
            text = _TOKEN.sub(REDACTED, text)
        text = _PRIVATE_KEY.sub(REDACTED, text)
        if self._redact is not None and not isinstance(text := self._redact(text), str):
            raise TypeError("redact must return text")
        return text
