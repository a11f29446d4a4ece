"""How a model is read and placed."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from ._errors import InputError

Path = str | os.PathLike[str]
CHOICES = {"precision": ("f32", "f16"), "quantize": (None, "q8_0", "q4_0"), "cache_type": ("f16", "q8_0")}


def located(path: Path) -> str:
    """A name that means the same from any working directory."""
    name = os.fspath(path)
    return name if name.startswith("hf:") else os.path.abspath(os.path.expanduser(name))


def listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | os.PathLike) else list(given)


def check_keywords(given: Iterable[str], kind: type, what: str) -> None:
    known = [own.name for own in fields(kind) if own.init]
    for name in given:
        if name not in known:
            raise TypeError(f"there is no {what} {name!r}; they are {', '.join(known)}")


@dataclass
class Options:
    """The keywords of `flowg.load`, which docs/python.md describes."""

    device: str = "auto"
    threads: int | None = None
    precision: Literal["f32", "f16"] = "f32"
    function: str | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    keep_on_device: bool = False
    settings: Mapping[str, object] = field(default_factory=dict)
    quantize: Literal["q8_0", "q4_0"] | None = None
    lora: Path | Iterable[Path] = ()
    ignore_keys: str | Iterable[str] = ()
    context: int | None = None
    cache_type: Literal["f16", "q8_0"] = "f16"
    slots: int | None = None
    draft: Path | None = None
    speculate: int = 15
    embeddings: bool = False
    allow_read: Path | Iterable[Path] = ()
    allow_write: Path | Iterable[Path] = ()
    allow_hosts: str | Iterable[str] = ()
    allow_kernels: bool = False

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {getattr(self, name)!r}")
        for name in ("threads", "context", "slots"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise InputError(f"{name} must be 1 or more, not {getattr(self, name)}")
        for name in ("lora", "allow_read", "allow_write"):
            setattr(self, name, [located(path) for path in listed(getattr(self, name))])
        self.ignore_keys, self.allow_hosts = listed(self.ignore_keys), listed(self.allow_hosts)
        self.device, self.dims, self.draft = str(self.device), dict(self.dims), self.draft and located(self.draft)
        self.settings = {
            name: str(it).lower() if isinstance(it, bool) else str(it) for name, it in self.settings.items()
        }
