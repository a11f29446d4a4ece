"""Without FLOWG_TEST_ALL=1, the tests that are marked `slow` are left out, and random ones take fewer cases."""

import pytest
from command import EVERYTHING
from parrot import write_parrot
from server import serving


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with FLOWG_TEST_ALL=1, and may download a model")
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning")


def pytest_collection_modifyitems(config, items):
    left_out = [item for item in items if item.get_closest_marker("slow") and not EVERYTHING]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def parrot(tmp_path_factory):
    """A server of the model in parrot.py."""
    model = write_parrot(tmp_path_factory.mktemp("parrot") / "parrot.gguf")
    with serving(model, "--device", "cpu", "--ctx", "2048", "--slots", "4", "--api-key", "other") as server:
        yield server
