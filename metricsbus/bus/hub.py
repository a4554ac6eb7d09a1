"""Keeps sample text out of what the Trainer uploads to the Hugging Face Hub."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import huggingface_hub
import transformers.trainer
from huggingface_hub.utils import filter_repo_objects
from transformers.integrations import TrackioCallback

from metricsbus.common.notices import Notices
from metricsbus.common.swapping import swapped
from metricsbus.sinks.scrub import mirror_without_text

_NOTICES: WeakKeyDictionary[Any, Notices] = WeakKeyDictionary()


@contextmanager
def uploads_without_text(trainer: Any) -> Iterator[None]:
    """The uploads that the Trainer starts inside this block hold no sample text, even if they run after it."""
    names = vars(transformers.trainer)
    with ExitStack() as stack:
        if "hf_api" in names:
            stack.enter_context(swapped(names, hf_api=partial(_Api, names["hf_api"])))
        if "upload_folder" in names:  # older releases of transformers
            stack.enter_context(swapped(names, upload_folder=partial(_upload, names["upload_folder"])))
        for callback in trainer.callback_handler.callbacks:
            if _publishes_unasked(callback, trainer.args):
                stack.enter_context(swapped(vars(callback), on_push_begin=partial(_skip_space, callback)))
        yield


class _Api:
    """The Trainer's ``HfApi``, with our ``upload_folder``."""

    def __init__(self, make_api: Callable[[], Any]) -> None:
        self._api = make_api()
        self.upload_folder = partial(_upload, self._api.upload_folder)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._api, name)


def _upload(upload: Callable[..., Any], *, folder_path: str, run_as_future: bool = False, **options: Any) -> Any:
    """Upload a mirror of the folder. Unlike a list of files to ignore, that also keeps out files written meanwhile."""
    if run_as_future:
        return huggingface_hub.run_as_future(_upload, upload, folder_path=folder_path, **options)
    folder = Path(folder_path).expanduser().resolve()
    if not folder.is_dir():
        raise ValueError(f"cannot upload {folder}: it is not a folder.")
    files = [path.relative_to(folder).as_posix() for path in folder.glob("**/*") if path.is_file()]
    wanted = filter_repo_objects(files, ignore_patterns=options.get("ignore_patterns"))
    with tempfile.TemporaryDirectory(prefix="metricsbus-upload-") as mirror:
        mirror_without_text(folder, list(wanted), Path(mirror))
        return upload(folder_path=mirror, **options)


def _publishes_unasked(callback: Any, args: Any) -> bool:
    """At each push, Trackio's callback copies its whole project to a public Space, even if the user named none."""
    named = getattr(callback, "_space_id", None) or getattr(args, "trackio_static_space_id", None) is not None
    return isinstance(callback, TrackioCallback) and not named


def _skip_space(callback: Any, args: Any, state: Any, *_: Any, **__: Any) -> None:
    if state.is_world_process_zero:
        _NOTICES.setdefault(callback, Notices()).warn(
            "trackio",
            "the Trackio project is not copied to a public Space, because it can hold sample tables. To publish it "
            "with its tables, set trackio_static_space_id to a name; to silence this, set it to False.",
        )
