"""An attempt is one ``train()`` call, or the evaluations that a trainer makes before any."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from metricsbus.store.folder import FOLDER, Manifest


@dataclass(frozen=True)
class Attempt:
    """What every rank needs to know of an attempt. It can be pickled."""

    #: The ``metricsbus`` folder of the ``output_dir``, or of the user's ``directory``.
    root: Path
    #: The root, or a folder in it if another run was using the root.
    folder: Path
    #: The attempt itself is the last of its ancestry.
    manifest: Manifest
    #: The part of the disk budget that is not for new examples: what earlier ones take, and the tables' share.
    reserved_bytes: float = 0
    #: False on a mount that cannot rename. No file can be written whole there, and the user has been told.
    can_rename: bool = True

    @property
    def id(self) -> str:
        return self.manifest.ancestry[-1].attempt

    def at(self, output_dir: str | os.PathLike[str]) -> "Attempt":
        """The same attempt, for a rank that has this ``output_dir``."""
        root = root_of(output_dir)
        return replace(self, root=root, folder=root / self.folder.relative_to(self.root))


def root_of(output_dir: str | os.PathLike[str]) -> Path:
    """Absolute, since a script may change its working directory."""
    return Path(os.path.abspath(output_dir), FOLDER)
