"""The corpus in Triton. It needs a Python that has Triton and PyTorch."""

import consumers
import pytest
from trial import MODELS, pairs, tried

SAMPLES = {consumers.Triton: [*MODELS, "measure", "edges-f32", "random-[0-2]"]}


@pytest.mark.parametrize(("consumer", "name"), pairs(SAMPLES), indirect=["consumer"], scope="module")
def test_triton_agrees_with_ref(consumer, corpus, name):
    tried(consumer, corpus, name)
