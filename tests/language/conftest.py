"""Without FLOWG_TEST_ALL=1, the tests that are marked `slow` are left out, and random ones take fewer cases."""

from command import EVERYTHING


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with FLOWG_TEST_ALL=1, and may download a model")
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning")


def pytest_collection_modifyitems(config, items):
    left_out = [item for item in items if item.get_closest_marker("slow") and not EVERYTHING]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
