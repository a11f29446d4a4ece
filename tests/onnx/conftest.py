import pytest
from harness import Flowg


@pytest.fixture
def flowg(tmp_path):
    return Flowg(tmp_path)
