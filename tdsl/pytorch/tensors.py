"""How torch tensors lie in memory, and arrays over that memory."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import optimization_hint

from tdsl.ir.dtypes import ALL_DTYPES

DTYPES = {getattr(torch, each.numpy.name): each.numpy for each in ALL_DTYPES}


def value_of(node: Node) -> Any:
    """What PyTorch inferred: a fake tensor, a symbolic number, or a sequence of them."""
    return node.meta.get("val")


def used_results(node: Node) -> list[int]:
    """The positions of those that the graph reads."""
    if not isinstance(value_of(node), tuple | list):
        return [0]
    return sorted({each.args[1] for each in node.users})


def memory_order(x: torch.Tensor) -> tuple[int, ...]:
    """The axes from outermost to innermost. Later views, and users, count on PyTorch's strides."""
    strides = [optimization_hint(each) for each in x.stride()]
    lengths = [optimization_hint(each) for each in x.shape]
    return tuple(sorted(range(x.ndim), key=lambda k: (-strides[k], lengths[k] == 1)))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def has_gaps(x: torch.Tensor) -> bool:
    """Whether there is unused memory between its elements, and none that they share."""
    reach, count = 1, 1
    for axis in reversed(memory_order(x)):
        length, stride = optimization_hint(x.shape[axis]), optimization_hint(x.stride(axis))
        if length == 0 or (length > 1 and stride < reach):
            return False
        reach, count = reach + stride * (length - 1), count * length
    return reach > count


class Borrower:
    """Gives an array over the memory of a tensor, good for as long as the caller holds that.

    The array owns nothing, so it can be kept for the next call without keeping the tensor alive.
    Weights stay where they are, and this is several times faster than DLPack for them.
    """

    __slots__ = ("_last", "_writable")

    def __init__(self, writable: bool = False) -> None:
        self._writable = writable
        self._last: tuple[Any, Any] = (None, None)

    def __call__(self, tensor: torch.Tensor) -> np.ndarray[Any, Any]:
        place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        last_place, array = self._last
        if place != last_place:
            array = _array_at(*place, self._writable)
            self._last = place, array
        return array


def _array_at(
    address: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, writable: bool
) -> np.ndarray[Any, Any]:
    if not address:
        return np.zeros(shape, DTYPES[dtype])  # an empty tensor, or a gradient known to be zero
    interface = {
        "version": 3,
        "data": (address, not writable),
        "shape": tuple(shape),
        "strides": tuple(each * dtype.itemsize for each in strides),
        "typestr": f"|V{dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(DTYPES[dtype])
