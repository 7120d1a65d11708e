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
from tdsl.ir.expr.expression import FALSE, TRUE, Expr
from tdsl.ir.graph.nodes import Map, Node, Reindex, Shape, Source
from tdsl.ir.records import record
from tdsl.lang.tracer import dynamic
from tdsl.lang.tracer.context import DomainError, current, decide, emit, is_user_code, needs_value
from tdsl.lang.tracer.shapes import count
from tdsl.lang.tracer.symbolic import number

_UNKNOWN_LAYOUT = (
    "a reshape shares memory with its input only for some layouts, the layout here is not known, "
    "and one of the two was written to; copy() the input of the reshape"
)
_UNKNOWN_SHARING = (
    "after the loop or branch at {}, two arrays may or may not share memory, and one of them was "
    "written to; copy() the array that is assigned or appended there"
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


@record
class Alias:
    """Another array that a base tensor may be, by the way that a branch or a loop went."""

    other: Tensor
    condition: Expr | None  # under which they are the same; None if they may merely overlap
    depth: int  # of the loops around it
    site: Source  # of the branch or loop

    @property
    def is_exact(self) -> bool:
        """Whether a write here reaches the other array at once, and leaves it in no doubt."""
        return self.condition is not None and self.depth == len(current().passes)


@record
class Doubt:
    """Why a tensor's elements are not known."""

    reason: str
    cause: Tensor | None = None  # the alias that was written
    site: Source | None = None
    is_passing: bool = False  # it ends with the loop, after which that write reaches it exactly


class Tensor:
    """An array inside an op. It has a shape and a dtype, NumPy's operators and methods, no data."""

    _has_views = False
    # For an array that was asked for in some order: the source, and whether that is in it already.
    _reordered: tuple[Tensor, Callable[[], bool | None]] | None = None

    def __init__(self, node: Node, link: View | None = None, read_only: str | None = None) -> None:
        self._trace = current()
        self._scope = self._trace.scope
        self._doubt: Doubt | None = None
        self._aliases: tuple[Alias, ...] = ()
        self.is_argument = False
        self.is_array: Any = False  # though it is 0-d; or a function that tells
        self.link = link
        if link is not None:
            link.parent._has_views = True
        self.origin: Node | None = node  # what decides the order in memory; None for row-major
        self.read_only = read_only  # the reason
        self._node = node
        self._seen = link and link.parent._node

    @property
    def node(self) -> Node:
        """The present value in the graph."""
        if self._trace is not current():
            raise TraceError("a tensor of another trace was used; pass it as an argument")
        if not self._scope.is_visible:
            raise needs_value(self._node, dynamic.ESCAPED)
        for tensor in reversed(self.lineage()):
            tensor._refresh()
        return self._node

    @node.setter
    def node(self, node: Node) -> None:
        self._replace(node)
        for alias in self._aliases:
            self._write_through(alias)

    @property
    def _state(self) -> tuple[Any, ...]:
        """What a region may change, and its scope then undoes."""
        return self._node, self._seen, self._doubt, self._aliases

    @_state.setter
    def _state(self, state: tuple[Any, ...]) -> None:
        self._node, self._seen, self._doubt, self._aliases = state

    def _will_change(self) -> None:
        scope = self._trace.scope
        if self._scope.number < scope.number and id(self) not in scope.changed:
            scope.changed[id(self)] = self, self._state

    def _replace(self, node: Node) -> None:
        self._will_change()
        self._node = node
        self._seen = self.link and self.link.parent._node

    def _set_doubt(self, doubt: Doubt | None) -> None:
        self._will_change()
        self._doubt = doubt

    def _write_through(self, alias: Alias) -> None:
        """Give a write to this tensor its effect on one that may be the same array."""
        other, same = alias.other, alias.condition
        if same is not None and not same.is_dynamic:
            same = TRUE if decide(same) else FALSE
        # A passing doubt makes up for its own cause alone, so other writes must leave their mark.
        if same is FALSE or (other._doubt and not other._doubt.is_passing):
            return
        if same is not None and other.read_only:
            message = f"the destination is read-only: {other.read_only}"
            dynamic.require(~same, DomainError, message)
        elif same is TRUE:
            other._replace(self._node)
        elif same is not None and alias.is_exact:
            inputs = (dynamic.materialize(same), self._node, other._node)
            compute = tuple(each.dtype for each in inputs)
            fields = {"shape": other.extents, "dtype": other.element, "compute": compute}
            other._replace(emit(Map, op="where", inputs=inputs, **fields))
        else:  # in an inner loop, that would copy the whole array for each element written
            reason = _UNKNOWN_SHARING.format(alias.site.place)
            other._set_doubt(Doubt(reason, self, alias.site, is_passing=same is not None))

    def lineage(self) -> list[Tensor]:
        """This tensor, its parent, and so on to the base."""
        chain = [self]
        while chain[-1].link is not None:
            chain.append(chain[-1].link.parent)
        return chain

    def _refresh(self) -> None:
        if self.link is not None and self.link.parent._node is not self._seen:
            self._set_doubt(Doubt(_UNKNOWN_LAYOUT) if self.settle() is None else None)
        if self._doubt:
            raise needs_value(self._doubt.site or self._node, self._doubt.reason)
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
                raise DomainError(f"the destination is read-only: {tensor.read_only}")
            if tensor.link is not None and not (shared := tensor.settle()):
                # The old base is usually a temporary, so the doubt is an error only if it is read.
                if shared is None:
                    chain[-1]._set_doubt(Doubt(_UNKNOWN_LAYOUT))
                return chain[: depth + 1]
        return chain

    @property
    def is_scalar(self) -> bool:
        """Whether NumPy would have an immutable scalar here, which `+=` rebinds."""
        if self.extents or self.link is not None:
            return False
        return not (self.is_array() if callable(self.is_array) else self.is_array)

    @property
    def numpy_type(self) -> type:
        """The type that NumPy would have here."""
        return self.dtype.type if self.is_scalar else np.ndarray

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` consults, so that the user's code takes the branch it does in NumPy."""
        if not is_user_code(sys._getframe(1)):
            return type(self)
        return self.numpy_type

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
        text = f"Tensor({self.element}[{', '.join(map(repr, self.extents))}])"
        self._trace.placeholders.add(text)
        return text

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
