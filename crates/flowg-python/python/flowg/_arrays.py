"""Whatever callers give as an array, in a form that the native module takes."""

from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy the names of bfloat16 and the narrow types.
import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _native
from ._errors import InputError

DLPACK_CPU, DLPACK_CUDA = 1, 2


class Tensor:
    """A result that has stayed on its device. A model takes it as an input, `np.asarray` copies it to the host, and
    `torch.from_dlpack` shares its memory if that is on a CUDA device."""

    __module__ = "flowg"

    def __init__(self, resident: _native.Resident) -> None:
        self._resident = resident

    @property
    def shape(self) -> tuple[int, ...]:
        """The lengths of its axes."""
        return tuple(self._resident.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its elements."""
        return np.dtype(self._resident.dtype)

    def numpy(self) -> NDArray[Any]:
        """A copy on the host."""
        return self._resident.numpy()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a flowg.Tensor becomes an array only by a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (DLPACK_CPU, 0) if self._resident.cuda is None else (DLPACK_CUDA, self._resident.cuda)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        on_host = (dl_device or self.__dlpack_device__())[0] == DLPACK_CPU
        if not on_host and (copy or dl_device not in (None, self.__dlpack_device__())):
            raise BufferError("a flowg.Tensor can be shared where it lies, or copied to the host")
        return self._resident.capsule(on_host)

    def __repr__(self) -> str:
        return f"<flowg.Tensor {self.dtype}{list(self.shape)}>"


def contiguous(value: Any) -> NDArray[Any]:
    """An array in row-major order and the machine's byte order."""
    if np.ma.is_masked(value):
        raise InputError("it has masked elements; fill them first")
    array = np.asarray(value)
    if array.dtype.kind in "cmMOSTU" or array.dtype.fields:
        raise InputError(f"flowg has no tensors of {array.dtype}")
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def of_numbers(value: object, dtype: np.dtype[Any] | None) -> NDArray[Any]:
    """Python's numbers have no width, so they take the declared type unless that changes their meaning."""
    array = contiguous(value)
    if dtype is None or array.dtype.kind not in "biuf":
        return array
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    if dtype.kind in "biu" and not np.array_equal(cast, array):
        raise InputError(f"it has numbers that are no {dtype}")
    return cast


def of_dlpack(value: Any) -> _native.Resident:
    # DLPack carries neither a gradient nor PyTorch's lazy signs and zeros, and flowg gathers elements only on the host.
    steps = ["detach", "resolve_neg", *["contiguous"] * (value.__dlpack_device__()[0] == DLPACK_CUDA)]
    steps += ["clone"] * getattr(value, "_is_zerotensor", bool)()
    for step in steps:
        value = getattr(value, step)() if hasattr(value, step) else value
    return _native.Resident(value.__dlpack__())


def converted(value: Any, dtype: np.dtype[Any] | None, is_sequence: bool) -> object:
    """An array, a `Resident`, a list of arrays for a sequence, or `None` for an optional input that is absent."""
    if value is None:
        return None
    if is_sequence and isinstance(value, list | tuple):
        return [contiguous(member) for member in value]
    if isinstance(value, Tensor):
        return value._resident
    if isinstance(value, np.ndarray | np.generic):
        return contiguous(value)
    if hasattr(value, "__dlpack__"):
        return of_dlpack(value)
    return contiguous(value) if hasattr(value, "__array__") else of_numbers(value, dtype)
