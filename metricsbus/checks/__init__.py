"""What is wrong with a run. Each problem has one file, with its evidence and its advice.

Training imports this package for its live alerts, so DuckDB, scipy and the reader are imported only to read a record.
"""

from metricsbus.checks.verdict import check, check_run

__all__ = ["check", "check_run"]
