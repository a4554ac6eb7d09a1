import gc

import pytest


@pytest.fixture
def quick_collections():
    """Hides what exists already from the garbage collector. Going through all the imports takes it most of a second."""
    gc.freeze()
    yield
    gc.unfreeze()
