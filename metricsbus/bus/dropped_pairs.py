"""Counts the pairs that a DPO trainer dropped, without a word, while it was being built."""

from typing import Any


def dropped_pairs(trainer: Any) -> int | None:
    """Those whose prompt alone fills ``max_length``. None where that cannot be told."""
    dataset, max_length = trainer.train_dataset, getattr(trainer.args, "max_length", None)
    if not max_length or getattr(trainer.args, "truncation_mode", None) != "keep_start":
        return None
    try:
        import pyarrow.compute as arrow

        # A filter leaves its rows in the Arrow table.
        table = dataset.data
        if not {"prompt_ids", "chosen_ids"} <= set(table.column_names):
            return None
        if not (left_out := table.num_rows - len(dataset)):
            return 0
        too_long = arrow.greater_equal(arrow.list_value_length(table.column("prompt_ids")), max_length)
        return min(arrow.sum(too_long).as_py() or 0, left_out)
    except Exception:  # a dataset may be anything
        return None
