"""What a key may look like."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import count

MAX_KEY_LENGTH = 200
MAX_LABEL_LENGTH = 64
#: Starts the name of a statistic that feeds a logged value and is not logged itself.
HIDDEN = "~"
#: Starts the name of one of our diagnostics. It is logged without this, unless the user has taken that key.
DIAGNOSTIC = "~diagnostic/"

_FORBIDDEN = re.compile(r"[^A-Za-z0-9_\-./]+")


def check_users_key(key: object) -> None:
    if not isinstance(key, str):
        raise TypeError(f"a metric's key is a string, and comes first; got {type(key).__name__}.")
    if len(key) > MAX_KEY_LENGTH:
        raise ValueError(f"the key {key[:40]!r}... has {len(key)} characters; the limit is {MAX_KEY_LENGTH}.")
    if not key or _FORBIDDEN.search(key):
        raise ValueError(f"the key {key!r} may use only letters, digits and _-./; try {clean(key)!r}.")


def is_plain(key: str) -> bool:
    return 0 < len(key) <= MAX_KEY_LENGTH and not _FORBIDDEN.search(key)


def distinct(names: Sequence[str]) -> list[str]:
    """Names that come more than once are cleaned and numbered: two lambdas become ``lambda_1`` and ``lambda_2``."""
    counts, taken, result = Counter(names), set(names), []
    for name in names:
        if counts[name] > 1:
            name = next(numbered for n in count(1) if (numbered := f"{clean(name)}_{n}") not in taken)
            taken.add(name)
        result.append(name)
    return result


def clean(name: str) -> str:
    """Any name, made fit for a key of ours: ``the source`` becomes ``the_source``."""
    parts = ("_".join(filter(None, _FORBIDDEN.split(part))) for part in name[:MAX_KEY_LENGTH].split("/"))
    return "/".join(part or "_" for part in parts)


def spelled(text: str) -> str:
    """A dataset value as the end of a key. A checksum keeps values apart that cleaning would merge."""
    if 0 < len(text) <= MAX_LABEL_LENGTH and not _FORBIDDEN.search(text):
        return text
    return f"{clean(text[:MAX_LABEL_LENGTH])}-{zlib.crc32(text.encode(errors='surrogatepass')):08x}"
