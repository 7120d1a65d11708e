"""Moving arrays of any strides between the host and a GPU."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tdsl.runtime.cuda.arrays import Outline, address_of, outline
from tdsl.runtime.cuda.driver import Stream


def lie_alike(first: np.ndarray[Any, Any], second: np.ndarray[Any, Any]) -> bool:
    steps = zip(first.shape, first.strides, second.strides, strict=True)
    return first.dtype == second.dtype and all(n < 2 or a == b for n, a, b in steps)


def copy_in(stream: Stream, array: np.ndarray[Any, Any]) -> Outline:
    """The bytes that the array spans go as they are, so the copy has the same strides."""
    low, high = byte_bounds(array) if array.size else (address_of(array),) * 2
    start = stream.allocate(high - low)
    stream.upload(start, low, high - low)
    return outline(start + address_of(array) - low, array.dtype, array.shape, array.strides)


def copy_out(stream: Stream, source: Outline, target: np.ndarray[Any, Any]) -> None:
    low, high = byte_bounds(source)
    offset = address_of(source) - low
    if high - low == target.nbytes and lie_alike(source, target):
        stream.download(address_of(target) - offset, low, high - low)
        return
    span = np.empty(high - low, np.uint8)  # the gaps between the target's elements are not ours
    stream.download(address_of(span), low, high - low)
    np.copyto(target, np.ndarray(source.shape, source.dtype, span, offset, source.strides))
