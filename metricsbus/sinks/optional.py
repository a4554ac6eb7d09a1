"""Packages that only some outputs need."""

import importlib
from types import ModuleType


def require(module: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        package = package.replace("_", "-")
        raise ImportError(f"{purpose} needs {package}, which is not installed: pip install {package}") from error
