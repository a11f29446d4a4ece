from contextlib import closing

import pytest
from browser import Browser
from corpus import Corpus
from harness import Flowg


@pytest.fixture
def flowg(tmp_path):
    return Flowg(tmp_path)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return Corpus(Flowg(tmp_path_factory.mktemp("corpus")))


@pytest.fixture(scope="module")
def consumer(request, tmp_path_factory):
    with closing(request.param(Flowg(tmp_path_factory.mktemp(request.param.__name__)))) as started:
        yield started


@pytest.fixture(scope="module")
def browser(flowg):
    """For a module that has one `flowg` for all its tests."""
    with closing(Browser(flowg.scratch)) as started:
        yield started
