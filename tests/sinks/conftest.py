import pytest

from tests.sinks.scenario import play
from tests.support.ranks import run_ranks


@pytest.fixture(scope="session")
def played(tmp_path_factory):
    """The folder of one real Trainer's run with both back ends, and what was seen inside it."""
    folder = tmp_path_factory.mktemp("played")
    return folder, run_ranks(1, play, folder)[0]
