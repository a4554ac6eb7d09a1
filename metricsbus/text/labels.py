"""Turns slice values and tool names into parts of keys, without what redaction would take out of them."""

import hmac
import secrets
from collections.abc import Callable, Collection, MutableMapping
from contextlib import suppress
from functools import lru_cache
from itertools import combinations
from typing import Any

from torch import distributed

from metricsbus.text import keys
from metricsbus.text.redaction import REDACTED, Redactor

_SALT_OF_THIS_PROCESS = secrets.token_hex(16)
_DIGEST_LENGTH = 10


class Labeler:
    """A value that redaction changes gets a salted digest, so that two which redact alike stay apart.

    With ``redact`` turning names into ``[name]``, ``Jane`` becomes something like ``name-5d41402abc``. Without the
    salt, nobody can tell from that whether a guess at the name is right.
    """

    def __init__(self, redact: Callable[[str], str] | None = None) -> None:
        self._redact = redact
        self._salt = _shared_salt()
        self._cached_label = lru_cache(4096)(self._label)
        #: For a checkpoint. None until a label has been made: a run without labels has nothing to keep from an upload.
        self.salt: str | None = None

    def set_salt(self, salt: str) -> None:
        """A resumed run takes its checkpoint's, and so keeps its keys."""
        self._salt = self.salt = salt
        self._cached_label.cache_clear()

    def __call__(self, value: Any) -> str:
        is_missing = value is None or (isinstance(value, float) and value != value)
        return "missing" if is_missing else self._cached_label(str(value))

    def add_alias(self, metrics: MutableMapping[str, Any], name: str | None) -> None:
        """Let ``metric_for_best_model`` resolve if it spells out a value that was redacted. Call it after the log."""
        if name is None or (key := name if name.startswith("eval_") else f"eval_{name}") in metrics:
            return
        if (logged := self._redacted_key(key, metrics)) is not None:
            metrics[key] = metrics[logged]

    def _redacted_key(self, key: str, logged: Collection[Any]) -> str | None:
        # This rank may never have seen the value, so each stretch of the key's parts is tried as the label.
        parts = key.split("/")
        for start, stop in combinations(range(1, len(parts) + 1), 2):
            head = "/".join([*parts[:start], ""])
            tail = "/".join([f"-{self._digest('/'.join(parts[start:stop]))}", *parts[stop:]])
            for candidate in logged:
                if isinstance(candidate, str) and candidate.startswith(head) and candidate.endswith(tail):
                    return candidate
        return None

    def _label(self, text: str) -> str:
        self.salt = self._salt
        try:
            redacted = Redactor(self._redact)(text)
        except Exception:  # the user's function
            redacted = REDACTED
        if redacted == text:
            return keys.spelled(text)
        return f"{keys.clean(redacted[: keys.MAX_LABEL_LENGTH])}-{self._digest(keys.spelled(text))}"

    def _digest(self, label: str) -> str:
        return hmac.new(self._salt.encode(), label.encode(errors="replace"), "sha256").hexdigest()[:_DIGEST_LENGTH]


def _shared_salt() -> str:
    """That of the first rank to ask. The process group's key-value store decides, so no rank waits for another."""
    if distributed.is_available() and distributed.is_initialized():
        # Without a store, as under MPI, a redacted value gets a slice for each rank, which must not end the run.
        with suppress(AttributeError, RuntimeError, ValueError):
            store = distributed.distributed_c10d._get_default_store()  # noqa: SLF001
            return store.compare_set("metricsbus/salt", "", _SALT_OF_THIS_PROCESS).decode()
    return _SALT_OF_THIS_PROCESS
