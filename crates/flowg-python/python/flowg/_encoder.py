"""Embeddings and reranking."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InputError
from ._options import Options
from ._process import Loaded

# The texts of one native call, between two of which Ctrl-C takes effect.
BLOCK = 256


class Encoder(Loaded[_native.Encoder]):
    """A model of embeddings, or a cross-encoder, as `flowg.load` gives it. A text that is too long is cut."""

    __module__ = "flowg"

    def _open(self, source: _native.Source, options: Options) -> _native.Encoder:
        return _native.Encoder(source, options, options.context)

    @property
    def device(self) -> str:
        """Where it runs."""
        return self._native.device

    def _rows(self, texts: Iterable[str], query: str | None, prompt: str | None) -> NDArray[np.float32]:
        listed = list(texts)
        for index, text in enumerate(listed):
            if not isinstance(text, str):
                raise InputError(f"text {index} must be a str, not {type(text).__name__}")
        order = sorted(range(len(listed)), key=lambda index: len(listed[index]))
        rows = np.empty((len(listed), self._native.width), np.float32)
        for start in range(0, len(order), BLOCK):
            block = order[start : start + BLOCK]
            rows[block] = self._native.run([listed[index] for index in block], query, prompt)
        return rows

    def embed(
        self, texts: str | Iterable[str], *, prompt: str | None = None, prompt_name: str | None = None
    ) -> NDArray[np.float32]:
        """A row for each text, or a vector for one. Before each goes `prompt`, or the model's prompt of a name."""
        prompt = self._native.prompt(prompt_name) if prompt_name else prompt
        return (
            self._rows([texts], None, prompt).reshape(-1) if isinstance(texts, str) else self._rows(texts, None, prompt)
        )

    def rerank(self, query: str, documents: Iterable[str]) -> NDArray[np.float32]:
        """The score of each document, in their order. A model with several labels gives a row for each."""
        rows = self._rows([documents] if isinstance(documents, str) else documents, query, None)
        return rows.reshape(-1) if rows.shape[1] == 1 else rows
