from tests.promises.conftest import _quick_collections  # noqa: F401
