"""Keeps the constants of loaded models equal to the weights that PyTorch holds.

A tensor's version counter misses writes through `.data` and NumPy. So a weight's storage is marked as copy-on-write,
with no other owner: PyTorch clears that mark, and copies nothing, whenever it hands out a pointer to write through.
Only a weight that has lost the mark, or cannot keep it, is compared with the bytes that were loaded.
"""

import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from .._model import Model
from ._archive import Archive

LOG = logging.getLogger("flowg.dynamo")
Load = Callable[[Mapping[str, torch.Tensor]], tuple[Model, Archive]]
Key = tuple[tuple[int, ...], tuple[int, ...]]

# A load is wasted if it serves fewer calls than this. A weight that has wasted `MOST_WASTED` becomes an input.
FEWEST_CALLS, MOST_WASTED = 4, 2
# The sets of weights that one graph keeps loaded, as it does for the layers of a model that are compiled one by one.
MOST_INSTANCES = 256


class Marks:
    """When each storage was last marked. Graphs share weights, and one's mark must not hide a write from another."""

    def __init__(self) -> None:
        self.lock, self.clock = threading.RLock(), 0
        self.times: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        # Those that take no mark, since PyTorch's allocator did not make them.
        self.foreign: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def renew(self, tensor: torch.Tensor) -> int | None:
        """The time since which nothing can have written it, or `None` if a write could pass unnoticed."""
        storage = tensor.untyped_storage()
        if torch._C._is_cow_tensor(tensor) and storage in self.times:
            return self.times[storage]
        if storage in self.foreign:
            return None
        # The storage's owners are this tensor and `storage`. Any other may be an array of NumPy or DLPack, which writes
        # through its own pointer. DLPack may also hold the tensor itself, unless that needs gradients.
        if torch._C._storage_Use_Count(storage._cdata) > 2 or not tensor.requires_grad and tensor._use_count() > 1:
            return None
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:
            self.foreign.add(storage)
            return None
        self.clock += 1
        self.times[storage] = self.clock
        return self.clock


MARKS = Marks()


class Instance:
    """A model with one set of weights."""

    def __init__(
        self, weights: Mapping[str, torch.Tensor], load: Load, always_compares: bool, on_free: Callable[[str], None]
    ) -> None:
        self.model, self.archive = load(weights)
        self.watches = [
            weakref.ref(tensor.untyped_storage(), partial(lambda name, _: on_free(name), name))
            for name, tensor in weights.items()
        ]
        self.always_compares, self.calls = always_compares, 0
        self._mark(weights)
        if (count := list(self.times.values()).count(None)) and not always_compares:
            LOG.warning(
                "%d weights are compared at each call, since they lie in a file's or shared memory, or an array or "
                "another tensor shares them; those of copy.deepcopy(model) would not be",
                count,
            )

    def _mark(self, weights: Mapping[str, torch.Tensor]) -> None:
        self.times = {name: None if self.always_compares else MARKS.renew(it) for name, it in weights.items()}
        self.clock = None if None in self.times.values() else MARKS.clock

    def is_untouched(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self.clock == MARKS.clock and all(map(torch._C._is_cow_tensor, tensors))

    def changed(self, weights: Mapping[str, torch.Tensor]) -> list[str]:
        """The names of those that differ from what was loaded."""

        def is_marked(name: str, tensor: torch.Tensor) -> bool:
            return torch._C._is_cow_tensor(tensor) and MARKS.times.get(tensor.untyped_storage(), 0) == self.times[name]

        suspects = [name for name, tensor in weights.items() if not is_marked(name, tensor)]
        changed = [name for name in suspects if not self.archive.holds(name, weights[name])]
        self._mark(weights)
        return changed


class Instances:
    """The models of one program, by where their weights lie. Dynamo gives modules of one class the same graph."""

    def __init__(self, places: Mapping[str, int], load: Load, always_compares: bool) -> None:
        self.places, self.load, self.always_compares = dict(places), load, always_compares
        self.loaded: dict[Key, Instance] = {}
        self.wasted: Counter[str] = Counter()
        # The last wasted load, and the weights that are known to have ended it.
        self.unsettled: tuple[Key, Sequence[str]] | None = None

    def _retire(self, key: Key, *culprits: str) -> None:
        instance = self.loaded.pop(key, None)
        if instance and instance.calls < FEWEST_CALLS:
            self.unsettled = key, culprits

    def _restless(self, key: Key) -> list[str]:
        """The weights that have wasted too many loads, now that one for `key` is due."""
        if self.unsettled:
            (old, culprits), self.unsettled = self.unsettled, None
            pairs = zip(self.places, zip(*old, strict=True), zip(*key, strict=True), strict=True)
            self.wasted.update(name for name, before, now in pairs if before != now or name in culprits)
        return [name for name in self.places if self.wasted[name] >= MOST_WASTED]

    def model_for(self, arguments: Sequence[torch.Tensor]) -> Model:
        """A model whose constants are the weights among these arguments, as they are now."""
        with MARKS.lock:
            tensors = [arguments[place] for place in self.places.values()]
            # A storage keeps one Python object for as long as it lives.
            storages = map(id, map(torch.Tensor.untyped_storage, tensors))
            key = tuple(storages), tuple(map(torch.Tensor.storage_offset, tensors))
            instance = self.loaded.get(key)
            if instance and not instance.is_untouched(tensors):
                if changed := instance.changed(dict(zip(self.places, tensors, strict=True))):
                    self._retire(key, *changed)
                    instance = None
            if not instance:
                if len(self.loaded) >= MOST_INSTANCES:
                    self._retire(next(iter(self.loaded)))
                if restless := self._restless(key):
                    LOG.info("%d weights keep changing, and are inputs from now on", len(restless))
                    self.places = {name: place for name, place in self.places.items() if name not in restless}
                    self.loaded, self.unsettled = {}, None
                    return self.model_for(arguments)
                weights = dict(zip(self.places, tensors, strict=True))
                instance = Instance(weights, self.load, self.always_compares, partial(self._retire, key))
                self.loaded[key] = instance
            instance.calls += 1
            return instance.model
