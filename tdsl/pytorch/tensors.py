"""Torch tensors as arrays, without copies."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from tdsl.ir.dtypes import TENSOR_DTYPES

DTYPES = {getattr(torch, each.numpy.name): each.numpy for each in TENSOR_DTYPES}


class Borrower:
    """Gives an array over the memory of a tensor, good for as long as the caller holds that.

    The array owns nothing, so it can be kept for the next call without keeping the tensor alive.
    Weights stay where they are, and this is several times faster than DLPack for them.
    """

    __slots__ = ("_last",)

    def __init__(self) -> None:
        self._last: tuple[Any, Any] = (None, None)

    def __call__(self, tensor: torch.Tensor) -> np.ndarray[Any, Any]:
        place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        last_place, array = self._last
        if place != last_place:
            array = _array_at(*place)
            self._last = place, array
        return array


def _array_at(
    address: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> np.ndarray[Any, Any]:
    if not address:
        return np.zeros(shape, DTYPES[dtype])  # an empty tensor, or a gradient known to be zero
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": tuple(shape),
        "strides": tuple(each * dtype.itemsize for each in strides),
        "typestr": np.dtype(f"u{dtype.itemsize}").str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(DTYPES[dtype])
