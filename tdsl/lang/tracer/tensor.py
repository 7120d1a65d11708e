"""The array that a traced function sees.

The graph is immutable, so a tensor is a mutable reference to a node. A view refers to its parent
through an index map: a write replaces the node of the base, and a view reads through again.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tdsl.ir.dtypes import DType
from tdsl.ir.errors import TraceError
from tdsl.ir.expr.expression import Expr
from tdsl.ir.graph.nodes import Node, Reindex, Shape
from tdsl.ir.records import record
from tdsl.lang.tracer.context import DomainError, current, emit, is_user_code
from tdsl.lang.tracer.shapes import count
from tdsl.lang.tracer.symbolic import number

_UNKNOWN_LAYOUT = (
    "a reshape shares memory with its input only for some layouts, the layout here is not known, "
    "and one of the two was written to; copy() the input of the reshape"
)


@record
class View:
    parent: Tensor
    name: str
    indices: tuple[Expr, ...]
    # For a view of every element: the parent's value, given the view's.
    inverse: Callable[[Tensor], Tensor] | None = None
    # Whether NumPy shares memory here, or None if unknown. Asked only once a write makes it matter.
    is_shared: Callable[[], bool | None] | None = None
    # For a view with another dtype: its value, given the parent's.
    derive: Callable[[Tensor], Tensor] | None = None


class Tensor:
    """An array inside an op. It has a shape and a dtype, NumPy's operators and methods, no data."""

    def __init__(self, node: Node, link: View | None = None, read_only: str | None = None) -> None:
        self._trace = current()
        self._in_doubt = False
        self.is_argument = False
        self.link = link
        self.origin: Node | None = node  # what decides the order in memory; None for row-major
        self.read_only = read_only  # the reason
        self.node = node

    @property
    def node(self) -> Node:
        """The present value in the graph."""
        if self._trace is not current():
            raise TraceError("a tensor of another trace was used; pass it as an argument")
        for tensor in reversed(self.lineage()):
            tensor._refresh()
        return self._node

    @node.setter
    def node(self, node: Node) -> None:
        self._node = node
        self._seen = self.link and self.link.parent._node

    def lineage(self) -> list[Tensor]:
        """This tensor, its parent, and so on to the base."""
        chain = [self]
        while chain[-1].link is not None:
            chain.append(chain[-1].link.parent)
        return chain

    def _refresh(self) -> None:
        if self.link is not None and self.link.parent._node is not self._seen:
            self._in_doubt = self.settle() is None
        if self._in_doubt:
            raise TraceError(_UNKNOWN_LAYOUT)
        if self.link is not None and self.link.parent._node is not self._seen:
            parent, link = self.link.parent._node, self.link
            fields = {"shape": self.extents, "dtype": self.element, "inputs": (parent,)}
            if link.derive is None:
                self.node = emit(Reindex, name=link.name, indices=link.indices, **fields)
            else:
                self.node = link.derive(Tensor(parent)).node

    def settle(self) -> bool | None:
        """Whether this view shares memory in NumPy. Unless it surely does, it becomes a copy."""
        assert self.link is not None
        shared = self.link.is_shared() if self.link.is_shared else True
        if not shared:
            self.link = self.origin = None
        return shared

    def lineage_to_write(self) -> list[Tensor]:
        """The tensors that a write to this one changes, from itself to the base."""
        self.node  # noqa: B018
        chain = self.lineage()
        for depth, tensor in enumerate(chain):
            if tensor.read_only:
                current().needs_tensors = True  # it may have come from `np.zeros`
                raise DomainError(f"the destination is read-only: {tensor.read_only}")
            if tensor.link is not None and not (shared := tensor.settle()):
                # The old base is usually a temporary, so the doubt is an error only if it is read.
                chain[-1]._in_doubt |= shared is None
                return chain[: depth + 1]
        return chain

    @property
    def is_scalar(self) -> bool:
        """Whether NumPy would have an immutable scalar here, which `+=` rebinds."""
        return not self.extents and self.link is None and not self.is_argument

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` consults, so that the user's code takes the branch it does in NumPy."""
        if not is_user_code(sys._getframe(1)):
            return type(self)
        return self.dtype.type if self.is_scalar else np.ndarray

    @property
    def extents(self) -> Shape:
        """The shape as expressions."""
        return self._node.shape

    @property
    def element(self) -> DType:
        """The dtype as the compiler's own record."""
        return self._node.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """The extents. They act as Python ints, and most have their values only at run time."""
        return tuple(map(number, self.extents))

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of the elements."""
        return self.element.numpy

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.extents)

    @property
    def size(self) -> Any:
        """The number of elements."""
        return number(count(self.extents))

    def __repr__(self) -> str:
        return f"Tensor({self.element}[{', '.join(map(repr, self.extents))}])"

    if TYPE_CHECKING:  # `lang.numpy.methods` attaches NumPy's operators and methods

        def __getattr__(self, name: str) -> Any: ...
        def __iter__(self) -> Iterator[Tensor]: ...

        _attached: Any = None
        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = _attached
        __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _attached
        __pow__ = __rpow__ = __neg__ = __abs__ = __invert__ = __lshift__ = __rshift__ = _attached
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __len__ = _attached
        __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _attached
        __getitem__ = __setitem__ = __index__ = __int__ = __float__ = _attached
