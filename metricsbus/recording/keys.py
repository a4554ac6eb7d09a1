"""What a key may look like."""

import re
import zlib
from typing import Any

MAX_KEY_LENGTH = 200
MAX_LABEL_LENGTH = 64
#: Starts the name of a statistic that feeds a logged value and is not logged itself.
HIDDEN = "~"

_FORBIDDEN = re.compile(r"[^A-Za-z0-9_\-./]+")


def check_users_key(key: object) -> None:
    if not isinstance(key, str):
        raise TypeError(f"a metric's key is a string, and comes first; got {type(key).__name__}.")
    if len(key) > MAX_KEY_LENGTH:
        raise ValueError(f"the key {key[:40]!r}... has {len(key)} characters; the limit is {MAX_KEY_LENGTH}.")
    if not key or _FORBIDDEN.search(key):
        raise ValueError(f"the key {key!r} may use only letters, digits and _-./; try {clean(key)!r}.")


def clean(name: str) -> str:
    """A name that is not ours, made fit for a key: ``rewards/<lambda>/mean`` becomes ``rewards/lambda/mean``."""
    parts = ("_".join(filter(None, _FORBIDDEN.split(part))) for part in name[:MAX_KEY_LENGTH].split("/"))
    return "/".join(part or "_" for part in parts)


def label(value: Any) -> str:
    """A dataset value as the end of a key. A checksum keeps values apart that cleaning would merge."""
    text = "missing" if value is None or value != value else str(value)
    if 0 < len(text) <= MAX_LABEL_LENGTH and not _FORBIDDEN.search(text):
        return text
    return f"{clean(text[:MAX_LABEL_LENGTH])}-{zlib.crc32(text.encode(errors='surrogatepass')):08x}"
