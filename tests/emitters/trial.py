"""Which cases of the corpus a consumer gets, and how its results are judged."""

from fnmatch import fnmatchcase

import numpy as np
import pytest
from consumers import Consumer
from corpus import Corpus, case_names
from harness import ALL, Refusal, check

MODELS = ["llama-q4_k", "bert", "convolutional", "control", "lux", "layers", "kernel", "names"]


def pairs(samples: dict[type[Consumer], list[str]]) -> list[object]:
    return [
        pytest.param(consumer, name, id=f"{consumer.__name__}-{name}")
        for consumer, globs in samples.items()
        for name in case_names(consumer.offers)
        if ALL or any(fnmatchcase(name, glob) for glob in globs)
    ]


def tried(consumer: Consumer, corpus: Corpus, name: str) -> None:
    case = corpus.case(name, "f64" in consumer.offers)
    with np.errstate(all="ignore"):
        if case.measures and "measure" not in consumer.offers:
            with pytest.raises(Refusal, match="the data decides a size"):
                list(consumer.results(case))
            return
        bounds = case.rounded_bounds if consumer.rounds and case.rounded_bounds else case.bounds
        for run, outputs in zip(case.runs, consumer.results(case), strict=True):
            check(outputs, run.expected, bounds, case.outputs)
