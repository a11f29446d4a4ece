"""What a loaded model is in another process: a reference to its source, from which it is loaded again."""

import errno
import os
import threading
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

from . import _native
from ._errors import Error
from ._options import Options
from .graph import Module

SPAWN = 'start the workers with multiprocessing.get_context("spawn")'
Native = TypeVar("Native")


@dataclass
class Process:
    """What this process has started, and what an ancestor had when it forked. Threads and drivers do not come along."""

    started: frozenset[str] = frozenset()
    inherited: frozenset[str] = frozenset()
    forks: int = 0

    def __post_init__(self) -> None:
        self.loading = threading.RLock()

    def fork(self) -> None:
        _native.note_fork()
        self.inherited, self.forks, self.loading = self.started, self.forks + 1, threading.RLock()

    def start(self, what: str) -> None:
        if what in self.inherited:
            raise Error(f"this process was forked after its parent used {what}, which does not survive that; {SPAWN}")
        self.started |= {what}

    def placed(self, options: Options) -> Options:
        """The same options, unless `auto` would look for a GPU where that cannot be done again."""
        if options.device in ("cpu", "ref"):
            return options
        if options.device == "auto" and "a GPU's driver" in self.inherited and "a GPU" not in self.inherited:
            return replace(options, device="cpu")
        self.start("a GPU's driver")
        return options

    def note_device(self, asked: str, device: str) -> None:
        if device.startswith("cuda") or asked == "auto" and device != "cpu":
            self.start("a GPU")


PROCESS = Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=PROCESS.fork)


@dataclass(frozen=True)
class Lux:
    text: str


Reference = str | bytes | Lux | Module


def read(reference: Reference, options: Options) -> _native.Source:
    match reference:
        case bytes():
            return _native.Source.from_bytes(reference, options)
        case Lux(text):
            return _native.Source.from_lux(text, options)
        case Module():
            return _native.Source.from_module(reference.native, options)
    if not reference.startswith("hf:") and not os.path.exists(reference):
        hint = "there is no such file or folder; a model on the Hugging Face Hub is hf:OWNER/REPO"
        raise FileNotFoundError(errno.ENOENT, hint, reference)
    return _native.Source.open(reference, options)


class Loaded(Generic[Native]):
    """A model on a device. It pickles as its source and its options, and a forked process loads it again."""

    def __init__(self, reference: Reference, options: Options, source: _native.Source | None = None) -> None:
        self._reference, self._options = reference, options
        self._load(source or read(reference, options))

    def _open(self, source: _native.Source, options: Options) -> Native:
        raise NotImplementedError

    def _check_movable(self) -> None:
        """Raises if loading it again would lose something."""

    def _load(self, source: _native.Source) -> None:
        self._source, self._loaded = source, self._open(source, PROCESS.placed(self._options))
        self._forks = PROCESS.forks
        PROCESS.note_device(self._options.device, self.device)

    @property
    def _native(self) -> Native:
        if self._forks != PROCESS.forks:
            with PROCESS.loading:
                if self._forks != PROCESS.forks:
                    self._check_movable()
                    self._load(self._source)
        return self._loaded

    @property
    def device(self) -> str:
        """Where it runs, such as `cuda:0` or `cpu`."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        self._check_movable()
        return type(self), (self._reference, self._options)

    def __repr__(self) -> str:
        name = self._reference if isinstance(self._reference, str) else f"<{type(self._reference).__name__.lower()}>"
        return f"<flowg.{type(self).__name__} {name} on {self.device}>"
