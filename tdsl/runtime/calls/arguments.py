"""Turning whatever a caller passes into the flat leaves that the launcher reads.

The first leaf describes how the others were nested, and is None if they were not.
"""

from __future__ import annotations

import copy
import pickle
import sys
from collections.abc import Iterator, Sequence
from dataclasses import field
from typing import Any

import numpy as np

from tdsl.ir.dtypes import FROM_NUMPY, DType
from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.ir.records import record
from tdsl.ir.specs import TensorSpec
from tdsl.lang.tracer.context import MOST_AXES
from tdsl.lang.tracer.symbolic import SymbolicComplex
from tdsl.runtime.calls.torch_tensors import is_tensor, to_array

_NUMBERS = (int, float, complex, np.number, np.bool_)
_PLAIN = frozenset({np.ndarray, int, float, bool, str, type(None)})


def flatten(row: Sequence[Any]) -> list[Any]:
    leaves: list[Any] = [None]
    nesting = tuple([_flatten(value, leaves) for value in row])
    leaves[0] = nesting if any(nesting) else None
    return leaves


def _flatten(value: Any, leaves: list[Any]) -> Any:
    """None for a leaf, and otherwise the type, the keys and the nesting of the items."""
    if type(value) not in _PLAIN:
        if type(value) is complex:
            leaves += [value.real, value.imag]
            return complex, None, (None, None)
        if isinstance(value, dict):
            return dict, tuple(value), tuple([_flatten(item, leaves) for item in value.values()])
        if isinstance(value, tuple) or (isinstance(value, list) and not _holds_numbers(value)):
            return type(value), None, tuple([_flatten(item, leaves) for item in value])
    leaves.append(value)
    return None


def _holds_numbers(items: Sequence[Any]) -> bool:
    return len(items) > 0 and all(
        isinstance(item, _NUMBERS) or (isinstance(item, list) and _holds_numbers(item))
        for item in items
    )


def unflatten(leaves: Sequence[Any]) -> list[Any]:
    rest = iter(leaves[1:])
    return list(rest) if leaves[0] is None else [_unflatten(each, rest) for each in leaves[0]]


def _unflatten(nesting: Any, leaves: Iterator[Any]) -> Any:
    if nesting is None:
        return next(leaves)
    container, keys, children = nesting
    items = [_unflatten(child, leaves) for child in children]
    if container is complex:
        return (complex if type(items[0]) is float else SymbolicComplex)(*items)
    if container is dict:
        return dict(zip(keys, items, strict=True))
    if hasattr(container, "_fields"):
        return container(*items)
    return items if issubclass(container, list) else tuple(items)


def leaf_names(nesting: Any, names: Sequence[str]) -> list[str]:
    """Such as `x` or `weights['bias']`, given the names of the row's values."""

    def named(nesting: Any, name: str) -> Iterator[str]:
        if nesting is None:
            yield name
            return
        _, keys, children = nesting
        for key, child in zip(keys or range(len(children)), children, strict=True):
            yield from named(child, f"{name}[{key!r}]")

    pairs = zip(nesting or [None] * len(names), names, strict=True)
    return ["the nesting of the arguments", *(leaf for pair in pairs for leaf in named(*pair))]


def element_type(dtype: np.dtype[Any], owner: str) -> DType:
    found = FROM_NUMPY.get(dtype if dtype.isnative else dtype.newbyteorder("="))
    if found is None:
        raise DTypeError(
            f"{owner} has dtype {dtype}, which is not supported; convert it to bool, an integer, "
            "a float of at most 64 bits or a pair of those"
        )
    return found


def is_clean(value: Any) -> bool:
    """Whether `as_array` and `cleaned` would leave a common value as it is."""
    if type(value) is np.ndarray:
        known = FROM_NUMPY.get(value.dtype)
        return known is not None and known.numpy is value.dtype and _steps_by_elements(value)
    return type(value) in _PLAIN


def _steps_by_elements(array: np.ndarray[Any, Any]) -> bool:
    """It may start at any address, as the weights in a mapped safetensors file do."""
    pairs = zip(array.strides, array.shape, strict=True)
    return all(stride % array.itemsize == 0 or extent < 2 for stride, extent in pairs)


def is_dask_array(value: Any) -> bool:
    """Dask is not imported here: whoever has such an array has imported it."""
    return isinstance(value, getattr(sys.modules.get("dask.array"), "Array", ()))


def as_array(value: Any, owner: str) -> Any:
    """An ndarray, over the same memory if it has any, for whatever stands for an array.

    A Dask array is not computed, but described by a TensorSpec.
    """
    if isinstance(value, np.ndarray):
        masked = sys.modules.get("numpy.ma")  # not imported here, because that is slow
        if masked and isinstance(value, masked.MaskedArray):
            raise DTypeError(f"{owner} is a masked array; pass its data and its mask separately")
        if isinstance(value, np.matrix):
            raise DTypeError(f"{owner} is an np.matrix, whose `*` differs; pass np.asarray of it")
        return np.asarray(value)
    if isinstance(value, type | str | bytes):
        return value
    if is_dask_array(value):
        if np.isnan(value.size):
            raise ShapeError(f"{owner} has chunks of unknown size; call its compute_chunk_sizes()")
        return TensorSpec(value.shape, element_type(value.dtype, owner).numpy)
    if isinstance(value, list | np.generic):
        try:
            return np.array(value)
        except ValueError as error:
            raise ShapeError(f"{owner} is not a regular array: {error}") from None
    try:
        if hasattr(value, "__dlpack__"):
            return to_array(value, owner) if is_tensor(value) else np.from_dlpack(value)
    except TraceError:
        raise
    except (BufferError, RuntimeError, TypeError) as error:
        raise TraceError(f"{owner} cannot be read through DLPack: {error}") from error
    return np.asarray(value) if hasattr(value, "__array__") else value


def cleaned(value: Any, owner: str) -> Any:
    """An array is copied if it is byte-swapped, or its strides are not whole elements."""
    if not isinstance(value, np.ndarray):
        return value
    dtype = element_type(value.dtype, owner).numpy
    if not (value.dtype.isnative and _steps_by_elements(value)):
        return value.astype(dtype)
    # The launcher knows only one spelling of "q" and "l", or of "<f4" and "=f4".
    return value if value.dtype is dtype else value.view(dtype)


@record
class Pinned:
    """A NumPy scalar or a short list of numbers that the trace sees as itself, not as a tensor."""

    bits: bytes  # they tell apart what `==` does not: 1 and 1.0, 0.0 and -0.0
    value: Any = field(compare=False)

    def __repr__(self) -> str:
        return repr(self.value)


def pinned(value: Any) -> Any:
    is_short_list = isinstance(value, list) and len(value) <= MOST_AXES
    if is_short_list or isinstance(value, np.number | np.bool_):
        return Pinned(pickle.dumps(value), copy.deepcopy(value))
    return value
