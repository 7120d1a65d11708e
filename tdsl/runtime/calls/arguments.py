"""Turning the arrays that a caller passes into those that the launcher can read."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tdsl.ir.dtypes import FROM_NUMPY, DType, is_numpy_number
from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.ir.specs import TensorSpec
from tdsl.lang.tracer.foreign import require_plain
from tdsl.runtime.calls.torch_tensors import is_tensor, to_array

_PLAIN = frozenset({np.ndarray, int, float, bool, str, type(None)})


def _holds_numbers(items: Sequence[Any]) -> bool:
    return len(items) > 0 and all(
        isinstance(item, int | float | complex)
        or is_numpy_number(item)
        or (isinstance(item, list) and _holds_numbers(item))
        for item in items
    )


def named_parts(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """What is inside an argument's tuples, lists and dicts, such as `weights['bias']`."""
    if isinstance(value, dict | tuple) or (isinstance(value, list) and not _holds_numbers(value)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from named_parts(item, f"{name}[{key!r}]")
    else:
        yield name, value


def is_array_like(value: Any) -> bool:
    if isinstance(value, list):
        return _holds_numbers(value)
    is_exporter = hasattr(type(value), "__dlpack__") or hasattr(type(value), "__array__")
    is_other = isinstance(value, type | str | bytes)
    return (is_exporter and not is_other) or isinstance(value, TensorSpec)


def element_type(dtype: np.dtype[Any], owner: str) -> DType:
    found = FROM_NUMPY.get(dtype if dtype.isnative else dtype.newbyteorder("="))
    if found is None:
        raise DTypeError(
            f"{owner} has dtype {dtype}, which is not supported; convert it to bool, an integer "
            "or a float of at most 64 bits"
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
    if isinstance(value, TensorSpec) or not is_array_like(value):
        return value
    require_plain(value, owner)
    if isinstance(value, np.ndarray):
        return np.asarray(value)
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
    return np.asarray(value)


def cleaned(value: Any, owner: str) -> Any:
    """An array is copied if it is byte-swapped, or its strides are not whole elements."""
    if not isinstance(value, np.ndarray):
        return value
    dtype = element_type(value.dtype, owner).numpy
    if not (value.dtype.isnative and _steps_by_elements(value)):
        return value.astype(dtype)
    # The launcher knows only one spelling of "q" and "l", or of "<f4" and "=f4".
    return value if value.dtype is dtype else value.view(dtype)
