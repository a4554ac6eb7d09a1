import gc
import os

import pytest

pytest.register_assert_rewrite("tests.support")

# Set before any library is imported; the ranks inherit them.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    TRL_EXPERIMENTAL_SILENCE="1",
    TOKENIZERS_PARALLELISM="false",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
)


@pytest.fixture(autouse=True)
def _no_precision_left_over():
    """Before transformers 5, bf16=True sets this variable, and every later Trainer of the process obeys it."""
    yield
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


@pytest.fixture(autouse=True)
def _quick_collections():
    """Every `train()` collects garbage, and going through all the imports would be most of a tiny run's time."""
    gc.freeze()
    yield
    gc.unfreeze()
