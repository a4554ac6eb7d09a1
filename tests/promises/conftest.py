import gc

import pytest


@pytest.fixture(autouse=True)
def _quick_collections():
    """Every `train()` collects garbage, and going through all the imports would be most of a tiny run's time."""
    gc.freeze()
    yield
    gc.unfreeze()
