"""Keeps two runs from writing to one folder at once."""

import os
import sys
from pathlib import Path
from typing import IO
from weakref import WeakValueDictionary

#: A POSIX lock belongs to a whole process, so two runs in one process are told apart here.
_HELD: WeakValueDictionary[str, IO[bytes]] = WeakValueDictionary()


def lock(folder: Path) -> IO[bytes] | None:
    """An open file that holds the lock until it is closed, or None if another run holds it.

    It is a POSIX lock, which ends with its process. A forked loader worker would inherit an ``flock`` and outlive a
    kill with it. Raises OSError where there are no locks.
    """
    if sys.platform == "win32":
        raise OSError("Windows has no POSIX locks")
    import fcntl

    path = os.path.realpath(folder / "lock")
    if (held := _HELD.get(path)) is not None and not held.closed:
        return None
    file = open(path, "ab")  # noqa: SIM115
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError | PermissionError):
            return None
        raise
    _HELD[path] = file
    return file
