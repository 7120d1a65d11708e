"""`x[mask]`, whose shape depends on data.

The elements are never gathered. They stay in place beside the mask, which is enough for
elementwise functions, for reductions, and for assignment through the same mask.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from tdsl.ir.errors import TraceError
from tdsl.ir.graph.nodes import Argument, Constant, Node
from tdsl.lang.tracer.context import located
from tdsl.lang.tracer.primitives import as_tensor
from tdsl.lang.tracer.symbolic import is_number
from tdsl.lang.tracer.tensor import Tensor


def refuse() -> NoReturn:
    raise located(
        TraceError(
            "the shape of x[mask] depends on data, which is not supported. It can go into "
            "elementwise functions and reductions, and be assigned through the same mask; for "
            "anything else use tdsl.where"
        )
    )


class Selection(Tensor):
    """The elements of `values` where `mask` holds. The mask covers `axes`, and broadcasts."""

    __slots__ = ("axes", "mask", "values")

    def __init__(self, values: Tensor, mask: Tensor, axes: range) -> None:
        self.values, self.mask, self.axes = values, mask, axes

    node = property(lambda self: refuse())
    extents = property(lambda self: refuse())
    element = property(lambda self: self.values.element)
    ndim = property(lambda self: self.values.ndim - len(self.axes) + 1)
    is_scalar = property(lambda self: False)

    def __repr__(self) -> str:
        return f"{self.values}[mask]"

    def like(self, values: Tensor) -> Selection:
        return Selection(values, self.mask, self.axes)

    def align(self, value: Any) -> Any:
        """An operand that meets this selection, as one that broadcasts against `values`."""
        after = self.values.ndim - self.axes.stop
        if isinstance(value, Selection):
            if not _same_value(value.mask.node, self.mask.node):
                refuse()
            return value.values
        if not is_number(value) and as_tensor(value).ndim > after:
            refuse()
        return value


def find_selection(values: Sequence[Any]) -> Selection | None:
    return next((value for value in values if type(value) is Selection), None)


def _same_value(first: Node, second: Node) -> bool:
    """Whether two nodes are the same computation, as the masks in `x[x < 0] = -x[x < 0]` are."""
    pending, seen = [(first, second)], set()
    while pending:
        left, right = pair = pending.pop()
        if left is right or pair in seen:
            continue
        seen.add(pair)
        if isinstance(left, Argument | Constant) or _attributes(left) != _attributes(right):
            return False
        pending += zip(left.inputs, right.inputs, strict=True)
    return True


def _attributes(node: Node) -> tuple[Any, ...]:
    fields = vars(node) | {"source": None, "inputs": len(node.inputs)}
    return type(node), *fields.values()
