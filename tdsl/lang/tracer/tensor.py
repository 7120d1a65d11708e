"""The array that a traced function sees.

The graph is immutable, so a tensor is a mutable reference to a node. A view refers to its parent
through an index map: a write replaces the node of the base, and a view reads through again.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from tdsl.ir.dtypes import BOOL, DType
from tdsl.ir.errors import DTypeError, Error, TraceError
from tdsl.ir.expr.expression import Expr
from tdsl.ir.graph.nodes import Map, Node, Reindex, Shape
from tdsl.ir.records import record
from tdsl.lang.tracer.context import DomainError, current, emit, is_user_code, located
from tdsl.lang.tracer.library import FUNCTIONS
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


def _method(name: str) -> Any:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return FUNCTIONS[name](self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"As `numpy.ndarray.{name}`."
    return method


def _variadic(name: str) -> Any:
    """A method that takes a tuple, or its items one by one."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return FUNCTIONS[name](self, *([args] if len(args) > 1 else args), **kwargs)

    method.__name__, method.__doc__ = name, f"As `numpy.ndarray.{name}`."
    return method


def _operators(name: str) -> tuple[Any, Any, Any]:
    """The plain, reflected and in-place forms."""

    def plain(self: Tensor, other: Any) -> Any:
        if getattr(other, "__array_ufunc__", True) is None:
            return NotImplemented
        return FUNCTIONS[name](self, other)

    def reflected(self: Tensor, other: Any) -> Any:
        return FUNCTIONS[name](other, self)

    def in_place(self: Tensor, other: Any) -> Any:
        return FUNCTIONS[name](self, other, out=None if self.is_scalar else self)

    return plain, reflected, in_place


def _needs_value(convert: Callable[..., Any], what: str) -> Any:
    def method(self: Tensor, *args: Any) -> Any:
        from tdsl.lang.tracer.primitives import known_value

        value = known_value(self)
        if value is None:
            current().needs_tensors |= convert in (int, float)  # as in `array[0] = tensor`
            raise located(
                TraceError(
                    f"{what} needs the data of a tensor, which is not known while tracing. Choose "
                    "between values with tdsl.where, or put the control flow in a @tdsl.scalar "
                    "function. Sizes and counts can be passed as Python ints"
                )
            )
        return convert(value, *args)

    method.__doc__ = "As NumPy's, for a tensor whose value is known while tracing."
    return method


class UnsupportedAttribute(Error, AttributeError):
    """Something that an ndarray has and a tensor does not."""


def _refuse_attribute(name: str, remedy: str) -> NoReturn:
    raise located(UnsupportedAttribute(f"{name} is not supported inside an op; {remedy}"))


class Tensor:
    """An array inside an op. It has a shape and a dtype, NumPy's operators and methods, no data."""

    __slots__ = (
        "_in_doubt",
        "_node",
        "_seen",
        "_trace",
        "is_argument",
        "link",
        "origin",
        "read_only",
    )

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
            if parent.dtype is self.element:
                self.node = emit(Reindex, name=link.name, indices=link.indices, **fields)
            else:
                self.node = emit(Map, op="bitcast", compute=(parent.dtype,), **fields)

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

    @shape.setter
    def shape(self, shape: Any) -> None:
        _refuse_attribute("assigning to shape", "write x = x.reshape(shape)")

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

    itemsize = property(lambda self: self.element.bytes, doc="The bytes of one element.")
    nbytes = property(lambda self: self.size * self.itemsize, doc="The bytes of all elements.")
    device = property(lambda self: "cpu", doc="As `numpy.ndarray.device`.")
    T, mT = property(_method("transpose")), property(_method("matrix_transpose"))
    real = property(lambda self: self, doc="The tensor itself, since none is complex.")
    imag = property(_method("imag"))

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __rpow__, __ipow__ = _operators("pow")[1:]
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __divmod__, __rdivmod__ = _operators("divmod")[:2]
    __lt__, __le__ = _operators("less")[0], _operators("less_equal")[0]
    __gt__, __ge__ = _operators("greater")[0], _operators("greater_equal")[0]
    __eq__, __ne__ = _operators("equal")[0], _operators("not_equal")[0]
    __neg__, __pos__ = _method("negative"), _method("positive")
    __abs__, __invert__ = _method("abs"), _method("invert")
    __getitem__, __setitem__ = _method("getitem"), _method("setitem")
    __hash__ = None  # type: ignore[assignment]

    __bool__ = _needs_value(bool, "a branch (if, while, and, or, not, min, max)")
    __int__, __float__ = _needs_value(int, "int()"), _needs_value(float, "float()")
    __index__ = _needs_value(operator.index, "use as a Python integer")
    item = _needs_value(lambda value, *at: value.item(*at), "item()")
    tolist = _needs_value(lambda value: value.tolist(), "tolist()")

    all, any = _method("all"), _method("any")
    argmax, argmin = _method("argmax"), _method("argmin")
    astype, clip, round = _method("astype"), _method("clip"), _method("round")
    conj = conjugate = _method("conj")
    cumprod, cumsum = _method("cumprod"), _method("cumsum")
    diagonal, trace, dot = _method("diagonal"), _method("trace"), _method("dot")
    max, min, prod, sum = _method("max"), _method("min"), _method("prod"), _method("sum")
    mean, std, var = _method("mean"), _method("std"), _method("var")
    ravel, squeeze, swapaxes = _method("ravel"), _method("squeeze"), _method("swapaxes")
    repeat, take = _method("repeat"), _method("take")
    reshape, transpose = _variadic("reshape"), _variadic("transpose")
    sum_to_size, view = _variadic("sum_to_size"), _method("view")
    __round__ = round

    def __pow__(self, exponent: Any) -> Any:
        # NumPy's operator squares, and the square of a bool has another dtype than its power.
        if self.element is BOOL and isinstance(exponent, int) and exponent == 2:
            return FUNCTIONS["square"](self)
        return FUNCTIONS["pow"](self, exponent)

    def copy(self, order: str = "C") -> Tensor:
        """A tensor with the same values that later writes to this one do not reach."""
        result: Tensor = FUNCTIONS["copy"](self, order)
        return result

    def __deepcopy__(self, memo: Any = None) -> Tensor:
        return self.copy("K")

    __copy__ = __deepcopy__

    def flatten(self, order: str = "C") -> Tensor:
        """A copy with one axis."""
        result: Tensor = self.ravel(order).copy()
        return result

    def fill(self, value: Any) -> None:
        """Set every element."""
        self[...] = value

    def __len__(self) -> int:
        if not self.extents:
            raise located(DTypeError("a 0-d tensor has no length, and cannot be iterated"))
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else repr(self)

    def __repr__(self) -> str:
        return f"Tensor({self.element}[{', '.join(map(repr, self.extents))}])"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        remedy = "use x.reshape(-1)" if name == "flat" else "use it outside the op"
        _refuse_attribute(f"ndarray.{name}", remedy)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        current().needs_tensors = True
        raise located(
            TraceError(
                "a tensor has no data while tracing, so it cannot become, index or be stored in a "
                "NumPy array.\n"
                "  For table[x] or table.dot(x), write tdsl.asarray(table)[x] or table @ x\n"
                "  For array[...] = x, make the array with tdsl.zeros or tdsl.array\n"
                "  For np.float32(x) and the like, write x.astype(np.float32)\n"
                "  For a function of another library, such as SciPy, use tdsl's or call it "
                "outside the op"
            )
        )

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return __import__("tdsl")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        from tdsl.lang.numpy.dispatch import call_ufunc

        return call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        from tdsl.lang.numpy.dispatch import call_function

        return call_function(function, args, kwargs)
