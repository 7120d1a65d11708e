"""Arrays in a GPU's memory: reading them through DLPack, and the libraries that own them."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tdsl.ir.dtypes import numpy_dtype
from tdsl.ir.errors import DTypeError, TraceError
from tdsl.runtime.calls import torch_tensors
from tdsl.runtime.cuda.driver import DEFAULT_STREAM
from tdsl.runtime.native.interfaces import python_function

_CUDA_MEMORY = (2, 13)  # DLPack's codes for a device's own memory, and for managed memory
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6
_DLPACK_VERSION = (1, 0)
_READ_ONLY, _COPIED = 1, 2  # flags of a versioned capsule


class Outline(np.ndarray[Any, Any]):
    """Where an array lies on a GPU. Its elements must never be read or written through this.

    As an ndarray it goes through the same signatures, guards and overlap checks as any other.
    """

    owner: Any = None

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on a GPU>"

    __str__ = __repr__


def outline(
    address: int,
    dtype: np.dtype[Any],
    shape: Sequence[int],
    strides: Sequence[int] | None,
    is_writeable: bool = True,
) -> Outline:
    """Strides are in bytes."""
    interface = {
        "version": 3,
        "data": (address or 256, not is_writeable),  # an empty array may have no address
        "typestr": dtype.str if dtype.kind == "c" else f"<u{dtype.itemsize}",
        "shape": tuple(shape),
        "strides": None if strides is None else tuple(strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype, Outline)


def address_of(array: np.ndarray[Any, Any]) -> int:
    return int(array.__array_interface__["data"][0])


class Library(NamedTuple):
    """What a call needs from a library whose arrays it takes and returns."""

    array_type: str
    permute: str  # the method that reorders axes
    choose_gpu: str  # the context manager in its `cuda` module that makes a GPU current
    current_stream: Callable[[Any, int], int]  # given the module and a GPU's number
    empty: Callable[[Any, int, list[int], np.dtype[Any]], Any]


def _stream_in_cupy(cupy: Any, ordinal: int) -> int:
    with cupy.cuda.Device(ordinal):
        return int(cupy.cuda.get_current_stream().ptr)


def _empty_in_cupy(cupy: Any, ordinal: int, shape: list[int], dtype: np.dtype[Any]) -> Any:
    with cupy.cuda.Device(ordinal):
        return cupy.empty(tuple(shape), dtype)


def _stream_in_torch(torch: Any, ordinal: int) -> int:
    return int(torch.cuda.current_stream(ordinal).cuda_stream)


def _empty_in_torch(torch: Any, ordinal: int, shape: list[int], dtype: np.dtype[Any]) -> Any:
    return torch.empty(shape, dtype=getattr(torch, dtype.name), device=f"cuda:{ordinal}")


LIBRARIES = {
    "cupy": Library("ndarray", "transpose", "Device", _stream_in_cupy, _empty_in_cupy),
    "torch": Library("Tensor", "permute", "device", _stream_in_torch, _empty_in_torch),
}


def empty_like(like: Outline, name: str | None, ordinal: int) -> Any:
    """A new array whose axes lie in the same order: the library's on a GPU, or else NumPy's."""
    order = sorted(range(like.ndim), key=lambda axis: -like.strides[axis] * (like.shape[axis] > 1))
    if like.flags.c_contiguous:
        order.sort()
    shape, back = [like.shape[axis] for axis in order], tuple(map(order.index, range(like.ndim)))
    if name is None:
        dense, permute = np.empty(shape, like.dtype), "transpose"
    else:
        library = LIBRARIES[name]
        dense, permute = (
            library.empty(sys.modules[name], ordinal, shape, like.dtype),
            library.permute,
        )
    return dense if like.flags.c_contiguous else getattr(dense, permute)(back)


def library_of(value: Any) -> str | None:
    for name, library in LIBRARIES.items():
        if isinstance(value, getattr(sys.modules.get(name), library.array_type, ())):
            return name
    return None


def ordinal_of(value: Any) -> int | None:
    """The number of the GPU that holds `value`, if one does."""
    if isinstance(value, np.ndarray | type) or not hasattr(value, "__dlpack_device__"):
        return None
    kind, ordinal = value.__dlpack_device__()
    return int(ordinal) if kind in _CUDA_MEMORY else None


def stream_of(value: Any) -> int:
    """The stream that the owner of `value` queues its work on."""
    if (name := library_of(value)) is None:
        return DEFAULT_STREAM
    return (
        LIBRARIES[name].current_stream(sys.modules[name], ordinal_of(value) or 0) or DEFAULT_STREAM
    )


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = python_function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_capsule_address = python_function(
    "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
)


def _on_own_gpu(value: Any) -> AbstractContextManager[Any]:
    """PyTorch refuses to export from any GPU but its current one."""
    name, ordinal = library_of(value), ordinal_of(value)
    if name is None or ordinal is None:
        return nullcontext()
    return getattr(sys.modules[name].cuda, LIBRARIES[name].choose_gpu)(ordinal)


def _export(value: Any, stream: int) -> Any:
    """Only a versioned capsule can hold a read-only array, and older exporters have none."""
    with _on_own_gpu(value):
        try:
            return value.__dlpack__(stream=stream, max_version=_DLPACK_VERSION)
        except TypeError:
            return value.__dlpack__(stream=stream)


def _contents(capsule: Any) -> tuple[_Tensor, int]:
    """The tensor in a capsule, and its flags."""
    if _capsule_name(capsule) == b"dltensor":
        return _Tensor.from_address(_capsule_address(capsule, b"dltensor")), 0
    versioned = _VersionedTensor.from_address(_capsule_address(capsule, b"dltensor_versioned"))
    if versioned.major != _DLPACK_VERSION[0]:
        raise BufferError(f"it is of version {versioned.major}, whose layout is not known")
    return versioned.tensor, versioned.flags


def borrow(value: Any, stream: int, owner: str) -> Outline:
    """The memory of a DLPack exporter, which makes its contents ready for work on `stream`."""
    # Only these libraries are known to have arrays that may change.
    may_change = library_of(value) is not None and not torch_tensors.is_exported_as_copy(value)
    if torch_tensors.is_tensor(value):
        value = torch_tensors.exportable(value, owner)
    try:
        capsule = _export(value, stream)
        tensor, flags = _contents(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TraceError(f"{owner} cannot be read through DLPack: {error}") from error
    widths = (64, 128) if _KINDS.get(tensor.code) == "complex" else (8, 16, 32, 64)
    is_known = tensor.code == _BOOL or (tensor.code in _KINDS and tensor.bits in widths)
    if not is_known or tensor.lanes != 1:
        raise DTypeError(
            f"{owner} has a dtype that is not supported; convert it to bool, an integer or a float"
        )
    dtype = numpy_dtype("bool" if tensor.code == _BOOL else f"{_KINDS[tensor.code]}{tensor.bits}")
    address, rank = tensor.data + tensor.byte_offset, tensor.ndim
    if address % dtype.itemsize:
        raise TraceError(f"{owner} is not aligned to its elements; pass a copy")
    strides = [each * dtype.itemsize for each in tensor.strides[:rank]] if tensor.strides else None
    is_writeable = may_change and not flags & (_READ_ONLY | _COPIED)
    found = outline(address, dtype, tensor.shape[:rank], strides, is_writeable)
    found.owner = capsule  # unconsumed, so it gives the memory back when it is dropped
    return found
