"""Which variables hold a secret."""

import re

#: A shorter secret could be part of an ordinary word or number, so it is redacted only where it stands alone.
SHORTEST_UNMISTAKABLE = 8
_SHORTEST_SECRET = 4
_SWITCHES = ("true", "false", "none", "null")
_KINDS_OF_KEY = (
    "API|ACCESS|ACCOUNT|ADMIN|AUTH|BEARER|BOT|CLIENT|ENCRYPTION|LICENSE|MASTER|PRIVATE|REFRESH|SESSION|SIGNING"
    "|ANTHROPIC|GH|GITHUB|GITLAB|HF|HUB|HUGGINGFACE|OPENAI|SLACK|TRACKING|WANDB"
)
#: A name that says that its value is a credential.
_CREDENTIAL = re.compile(
    rf"(PASSWORD|PASSWD|PASSPHRASE|SECRET|APIKEY|(^|_)({_KINDS_OF_KEY})_?(KEY|TOKEN))S?(?![A-Z])"
    r"|_(PWD|PASS)$|^(KEY|TOKEN)$"
)
#: Its last word can say that the value is only about one, as in ``SECRET_NAME``.
_ABOUT_ONE = re.compile(r"_(FILE|PATH|DIR|NAME|HEADER|LENGTH)$")
_KEY_OR_TOKEN = re.compile(r"(^|_)(KEY|TOKEN)(_|$)")
_WORD = re.compile(r"[^\W\d_]{1,16}|\d{1,2}")
_BETWEEN_WORDS = re.compile(r"[\s_\-./:,#\\{}]+")
_SPECIAL_TOKENS = re.compile(r"(\s*(<[^<>]{1,40}>|\[[^\[\]]{1,16}\]))+")


def names_a_credential(name: str) -> bool:
    """Whether it may hold one: true for ``PGPASSWORD`` and ``prompt_key``, false for ``TOKENIZERS_PARALLELISM``."""
    return bool(_CREDENTIAL.search(name.upper()) or _KEY_OR_TOKEN.search(name.upper()))


def is_secret(name: str, value: str) -> bool:
    """``PGPASSWORD=question`` is a secret. ``PROMPT_KEY=question`` is none, but ``PROMPT_KEY=x7Gq91zk`` may be."""
    if _CREDENTIAL.search(name.upper()) and not _ABOUT_ONE.search(name.upper()):
        return len(value) >= _SHORTEST_SECRET and value.lower() not in _SWITCHES
    return names_a_credential(name) and len(value) >= SHORTEST_UNMISTAKABLE and not _is_ordinary(value)


def _is_ordinary(value: str) -> bool:
    """Words, such as ``ground_truth`` or ``Final answer:``, beside any special tokens, such as ``</think>``."""
    words = filter(None, _BETWEEN_WORDS.split(_SPECIAL_TOKENS.sub(" ", value)))
    return all(_WORD.fullmatch(word) and word in (word.lower(), word.upper(), word.capitalize()) for word in words)
