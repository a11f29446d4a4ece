"""Each test that takes a `desk` runs on `cpu`, and on `vulkan` if it is marked so or FLOWG_TEST_ALL is 1.

FLOWG_TEST_DEVICES names others in their place.
"""

import os

import pytest
from desk import Desk

RUNS_ALL = os.environ.get("FLOWG_TEST_ALL") == "1"


def pytest_configure(config):
    config.addinivalue_line("markers", "vulkan: the quick sample runs it on vulkan too")


def pytest_generate_tests(metafunc):
    if "desk" in metafunc.fixturenames:
        on_both = RUNS_ALL or metafunc.definition.get_closest_marker("vulkan")
        named = os.environ.get("FLOWG_TEST_DEVICES", "").split()
        metafunc.parametrize("desk", named or (["cpu", "vulkan"] if on_both else ["cpu"]), indirect=True)


@pytest.fixture
def desk(request, tmp_path):
    return Desk(request.param, tmp_path)


@pytest.fixture
def host(tmp_path):
    """For what the host does, which no device changes."""
    return Desk("cpu", tmp_path)
