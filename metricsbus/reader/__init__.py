"""The one reader: ``load_run``, every command and the viewer open a run through :func:`open_run`. It needs no torch."""

from metricsbus.reader.examples import Examples
from metricsbus.reader.run import Run, find_record, open_run

__all__ = ["Examples", "Run", "find_record", "open_run"]
