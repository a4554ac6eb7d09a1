"""Gives each Trainer a bus as it is built."""

from collections.abc import Mapping
from functools import wraps
from typing import Any


def attach_to_every(trainer_class: Any, options: Mapping[str, Any]) -> None:
    build = trainer_class.__init__

    @wraps(build)
    def build_with_bus(trainer: Any, *args: Any, **kwargs: Any) -> None:
        # Not at the top: this module is loaded while transformers is still being imported.
        from metricsbus.bus.callback import add_default_bus

        build(trainer, *args, **kwargs)
        add_default_bus(trainer, **options)

    trainer_class.__init__ = build_with_bus
