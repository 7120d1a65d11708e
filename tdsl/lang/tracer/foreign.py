"""Arrays of other libraries, which carry more than their values: masks, units and labels."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tdsl.ir.errors import ConversionWarning, ShapeError
from tdsl.lang.tracer.context import UnsupportedDType, located, warn


def _objection(kind: type) -> str | None:
    masked = sys.modules.get("numpy.ma")  # not imported here, because that is slow
    if masked and issubclass(kind, masked.MaskedArray):
        return "is a masked array; pass its data and its mask separately"
    if issubclass(kind, np.matrix):
        return "is an np.matrix, whose `*` differs; pass np.asarray of it"
    if hasattr(kind, "unit") or hasattr(kind, "units"):
        return "has units, which an op would drop; convert it to one unit, and pass its magnitude"
    if issubclass(kind, np.ndarray) and kind.__array_ufunc__ is not np.ndarray.__array_ufunc__:
        return f"is a {kind.__name__}, which has arithmetic of its own; pass np.asarray of it"
    return None


def is_plain_array(value: Any) -> bool:
    return type(value) is np.ndarray or _objection(type(value)) is None


def require_plain(value: Any, owner: str) -> None:
    if type(value) is not np.ndarray and (objection := _objection(value.__class__)):
        raise located(UnsupportedDType(f"{owner} {objection}"))


def check_labels(op: str, values: Mapping[str, Any]) -> None:
    """pandas and xarray line arrays up by their labels, and an op does by position."""
    labelled = {
        name: value
        for name, value in values.items()
        if value.__class__.__module__.partition(".")[0] in ("pandas", "xarray")
    }
    for (first, left), (second, right) in itertools.combinations(labelled.items(), 2):
        if not _line_up(*sorted((left, right), key=lambda each: each.ndim)):
            raise ShapeError(
                f"{op}: the labels or the order of the dimensions of {first} and {second} differ, "
                "and an op goes by position; align them first, or pass their .to_numpy()"
            )
    for name, value in labelled.items():
        warn(
            ConversionWarning(
                f"{op}: {name} is a {value.__class__.__name__}, of which only the values are read. "
                "Inside, it acts as a NumPy array, so reductions are over all axes and keep NaN; "
                "pass its .to_numpy() if that is meant"
            )
        )


def _line_up(fewer: Any, more: Any) -> bool:
    if hasattr(fewer, "dims") and hasattr(more, "dims"):
        left, right = (getattr(each, "indexes", {}) for each in (fewer, more))
        are_equal = all(left[name].equals(right[name]) for name in left.keys() & right.keys())
        return are_equal and fewer.dims == more.dims[more.ndim - fewer.ndim :]
    if not (hasattr(fewer, "axes") and hasattr(more, "axes")):
        return True
    others = iter(more.axes)
    return all(any(axis.equals(other) for other in others) for axis in fewer.axes)
