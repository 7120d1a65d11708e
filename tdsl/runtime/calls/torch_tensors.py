"""PyTorch's CPU tensors as arguments and results. Whoever passes one has imported torch."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tdsl.ir.dtypes import BFLOAT16
from tdsl.ir.errors import TraceError
from tdsl.lang.tracer import nested


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


class NeedsGradient(TraceError):
    """A call that meets this is made again as a node of autograd."""


def requires_gradient(value: Any) -> bool:
    return is_tensor(value) and value.requires_grad and sys.modules["torch"].is_grad_enabled()


def exportable(tensor: Any, owner: str) -> Any:
    """The tensor without what DLPack cannot carry."""
    if requires_gradient(tensor):
        raise NeedsGradient(
            f"{owner} requires a gradient, which only a call of the op itself records; detach() it"
        )
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor.resolve_neg().resolve_conj()


def is_exported_as_copy(value: Any) -> bool:
    """Writes to the copy would be lost. `z.conj().imag` is such a tensor."""
    return is_tensor(value) and bool(value.is_neg() or value.is_conj())


def to_array(tensor: Any, owner: str) -> np.ndarray[Any, Any]:
    """The same memory. NumPy's DLPack has no bfloat16, so that crosses as integers."""
    torch, plain = sys.modules["torch"], exportable(tensor, owner)
    is_bfloat16 = plain.dtype is torch.bfloat16
    array = np.from_dlpack(plain.view(torch.int16) if is_bfloat16 else plain)
    if is_exported_as_copy(tensor):
        array.flags.writeable = False
    elif not array.flags.writeable:  # NumPy before 2.2.5 says so of all that DLPack gives it
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return array.view(BFLOAT16.numpy) if is_bfloat16 else array


def to_tensor(array: np.ndarray[Any, Any]) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.kind == "V":  # bfloat16
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def like_arguments(result: Any, given: Sequence[Any]) -> Any:
    """`result` with tensors for its arrays, if any argument was a tensor."""
    if not any(map(is_tensor, given)):
        return result
    return nested.map_leaves(
        lambda x: to_tensor(np.asarray(x)) if isinstance(x, np.ndarray | np.generic) else x, result
    )


def mark_written(values: Sequence[Any]) -> None:
    """Let autograd notice if a tensor that it saved has been overwritten."""
    for tensor in filter(is_tensor, values):
        sys.modules["torch"].autograd.graph.increment_version(tensor)
