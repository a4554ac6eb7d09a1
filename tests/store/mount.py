"""Watches the file operations in a folder, and can refuse them as a mount of an object store does."""

import builtins
import errno
import io
import os
import threading
from contextlib import contextmanager
from typing import NamedTuple

import pytest

_OPERATIONS = ("replace", "rename", "truncate", "unlink", "listdir", "scandir", "stat", "mkdir", "open")


class Operation(NamedTuple):
    name: str
    path: str
    thread: threading.Thread


@contextmanager
def mounted(folder, refuses=()):
    """Gives the list of operations. An `open` is called `append`, `write` or `read`, after its mode."""
    operations = []

    def watch(function, name_of):
        def watched(path=".", *args, **kwargs):
            if isinstance(path, str | os.PathLike) and os.fspath(path).startswith(str(folder)):
                operations.append(Operation(name := name_of(*args, **kwargs), str(path), threading.current_thread()))
                if name in refuses:
                    raise OSError(errno.ENOSYS, "Function not implemented", str(path))
            return function(path, *args, **kwargs)

        return watched

    def opening(mode="r", *args, **kwargs):
        return "append" if "a" in mode or "+" in mode else "read" if "r" in mode else "write"

    with pytest.MonkeyPatch.context() as patch:
        for module in (io, builtins):
            patch.setattr(module, "open", watch(module.open, opening))
        for name in _OPERATIONS:
            patch.setattr(os, name, watch(getattr(os, name), lambda *_, name=name, **__: name))
        yield operations


#: What Mountpoint for S3 refuses by default.
OBJECT_STORE = ("append", "replace", "rename", "truncate", "unlink")
