"""What the array API standard asks of a namespace, besides functions of arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from tdsl.lang.tracer import shapes
from tdsl.lang.tracer.context import MOST_AXES, active
from tdsl.lang.tracer.primitives import as_tensor
from tdsl.lang.tracer.symbolic import number
from tdsl.lang.tracer.tensor import Tensor


class NamespaceInfo:
    """The dtypes and the one device are NumPy's."""

    def capabilities(self) -> dict[str, Any]:
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": MOST_AXES,
        }

    def default_device(self) -> str:
        return "cpu"

    def devices(self) -> list[str]:
        return ["cpu"]

    def default_dtypes(self, *, device: Any = None) -> Any:
        return np.__array_namespace_info__().default_dtypes(device=device)

    def dtypes(self, *, device: Any = None, kind: Any = None) -> Any:
        return np.__array_namespace_info__().dtypes(device=device, kind=kind)


def broadcast_shapes(*args: Any) -> tuple[Any, ...]:
    """The shape that arrays of these shapes broadcast to."""
    if active.trace is None:
        return np.broadcast_shapes(*args)
    return tuple(map(number, shapes.broadcast_shapes(*map(shapes.as_shape, args))))


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Any:
    """An array over the memory of another library's; inside an op, a tensor."""
    if isinstance(x, Tensor):
        return x.copy() if copy else x
    array = np.from_dlpack(x, device=device, copy=copy)
    return array if active.trace is None else as_tensor(array)
