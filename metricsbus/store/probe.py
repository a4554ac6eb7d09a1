"""Tries what the record needs of a file system. A mount of an object store often lacks some of it."""

import errno
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from metricsbus.store.folder import UNFINISHED
from metricsbus.store.lines import append

RENAME = "rename a file"
#: A full disk may have room later, so it does not count as lacking anything.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def lacking_operations(folder: Path) -> list[str]:
    """What cannot be done in ``folder``, in words. Raises OSError if no file can be made there."""
    first, second = (folder / UNFINISHED / f"probe-{secrets.token_hex(8)}" for _ in range(2))
    first.parent.mkdir(parents=True, exist_ok=True)
    operations: dict[str, Callable[[], object]] = {
        "append to a file": lambda: append(first, b"more\n"),
        "truncate a file": lambda: os.truncate(first, 1),
        RENAME: lambda: second.replace(first),
        "delete a file": first.unlink,
    }
    try:
        for path in (first, second):
            path.write_bytes(b"probe\n")
        return [name for name, operation in operations.items() if _is_refused(operation)]
    finally:
        for path in (first, second):
            with suppress(OSError):
                path.unlink()


def _is_refused(operation: Callable[[], object]) -> bool:
    try:
        operation()
    except OSError as error:
        # Another run that starts in this folder may clear our files away.
        return error.errno not in (*NO_ROOM, errno.ENOENT)
    return False
