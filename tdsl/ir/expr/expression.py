"""The one expression type, shared by extents, indices and scalar arithmetic.

Expressions are immutable and interned: equal structure means the same object, so `is` compares
them and common subexpressions cost nothing. Besides the scalar operations, `op` is one of:

    constant   value: the number
    symbol     value: (name, lowest); fixed for a whole call, or made by `dynamic`
    axis       value: name; args: (extent,); a position, 0 <= axis < extent
    lane       value: width; the vector 0, 1, ..., width - 1
    variable   value: (name, width); an accumulator that loops assign
    buffer     value: (name, space); memory holding elements of `dtype`
    sum        value: (constant, coefficients); args: terms; the normal form of index arithmetic
    product    args: the factors of one term of a sum
    read       args: (buffer, mask, *indices); an element of a tensor, in stages
    load       args: (buffer, mask, offset); an element of memory, in loops
    shuffle    value: lanes; args: one or two vectors of equal width, numbered end to end
    call       value: a ScalarFunction

Where the mask of a read or load is false, memory is not touched and the result is zero.
An expression is `width` lanes wide if an argument is; scalar arguments are repeated to match.
"""

from __future__ import annotations

import struct
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from typing import Any, NoReturn, TypeAlias

import numpy as np

from tdsl.ir.dtypes import BOOL, INDEX, DType

Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Expr | Number"

NAMES = frozenset({"symbol", "axis", "lane", "variable", "buffer"})
ACCESSES = ("read", "load")
REMEMBERED = 1 << 13  # how many results a cache of expressions keeps

# Weak references cost as much as the expressions do, so only those that grow old get one.
_recent: dict[tuple[Any, ...], Expr] = {}
_older: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_NO_NAMES: frozenset[Expr] = frozenset()


def _operator(op: str, swap: bool = False) -> Callable[[Expr, Operand], Expr]:
    def method(self: Expr, other: Operand) -> Expr:
        return algebra.apply(op, other, self) if swap else algebra.apply(op, self, other)

    return method


class Expr:
    """Build these with the functions here and in `algebra`, or with Python's operators."""

    __slots__ = ("__weakref__", "args", "bounds", "digest", "dtype", "free", "op", "value", "width")

    op: str
    dtype: DType
    args: tuple[Expr, ...]
    value: Any
    width: int
    free: frozenset[Expr]  # the names that it depends on
    digest: int  # the same in every process, which makes the order of terms deterministic
    bounds: tuple[float, float] | None  # filled in by `index.bounds`

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    equals, differs = _operator("equal"), _operator("not_equal")

    def __neg__(self) -> Expr:
        return algebra.apply("negative", self)

    def __invert__(self) -> Expr:
        return algebra.apply("invert", self)

    def __abs__(self) -> Expr:
        return algebra.apply("abs", self)

    def __bool__(self) -> NoReturn:
        raise TypeError("an expression has no truth value; ask Sizes.decide")

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def is_dynamic(self) -> bool:
        """Whether it depends on a loop's counter, or on an index that is read from data."""
        return any(name.op == "symbol" and len(name.value) > 2 for name in self.free)

    @property
    def name(self) -> str:
        return str(self.value if self.op == "axis" else self.value[0])

    # The parts of a read or a load.

    @property
    def buffer(self) -> Expr:
        assert self.op in ACCESSES, self
        return self.args[0]

    @property
    def mask(self) -> Expr:
        assert self.op in ACCESSES, self
        return self.args[1]

    @property
    def indices(self) -> tuple[Expr, ...]:
        """A load has just one, its offset."""
        assert self.op in ACCESSES, self
        return self.args[2:]

    @property
    def offset(self) -> Expr:
        assert self.op == "load", self
        return self.args[2]

    @property
    def is_local(self) -> bool:
        """Whether a buffer lies in a core's own scratch."""
        assert self.op == "buffer", self
        return bool(self.value[1] == "local")

    def __reduce__(self) -> tuple[Any, ...]:
        return make, (self.op, self.dtype, self.args, self.value)

    def __repr__(self) -> str:
        from tdsl.ir.expr.text import format_expr

        return format_expr(self)


def make(op: str, dtype: DType, args: tuple[Expr, ...] = (), value: Any = None) -> Expr:
    """Intern an expression exactly as given, with no simplification."""
    # Floats are keyed by their bits: 0.0 == -0.0, and NaN equals nothing.
    key = (op, dtype, args, struct.pack("d", value) if type(value) is float else value)
    found = _recent.get(key)
    if found is not None:
        return found
    if len(_recent) >= 4 * REMEMBERED:
        _older.update(_recent)
        _recent.clear()
    found = _older.get(key) if _older else None
    return _recent.setdefault(key, _new(op, dtype, args, value) if found is None else found)


def _new(op: str, dtype: DType, args: tuple[Expr, ...], value: Any) -> Expr:
    expr = Expr()
    expr.op, expr.dtype, expr.args, expr.value, expr.bounds = op, dtype, args, value, None
    width, free = 1, frozenset((expr,)) if op in NAMES else _NO_NAMES
    digests = [_plain_digest(op, dtype) if value is None else _digest(op, dtype, value)]
    for arg in args:
        digests.append(arg.digest)
        if arg.width > width:
            width = arg.width
        if not arg.free <= free:
            free = arg.free if free <= arg.free else free | arg.free
    if op == "lane":
        width = value
    elif op == "variable":
        width = value[1]
    elif op == "shuffle":
        width = len(value)
    expr.width, expr.free, expr.digest = width, free, hash(tuple(digests))
    return expr


def _digest(op: str, dtype: DType, value: Any = None) -> int:
    return zlib.crc32(f"{op}{dtype.name}{value}".encode())


_plain_digest = cache(_digest)


def constant(value: Any, dtype: DType = INDEX) -> Expr:
    """A number, rounded or wrapped to `dtype`."""
    if dtype is INDEX:
        return _index(int(value))
    if dtype is BOOL:
        value = bool(value)
    elif dtype.is_float:
        with np.errstate(all="ignore"):
            value = float(dtype.numpy.type(value))
    elif dtype.is_complex:
        value = complex(dtype.numpy.type(value)) + 0  # `make` would not tell the zeros apart
    else:
        value = (int(value) - dtype.lowest) % (1 << dtype.bits) + dtype.lowest
    return make("constant", dtype, (), value)


@lru_cache(REMEMBERED)
def _index(value: int) -> Expr:
    return make("constant", INDEX, (), value)


def wrap(value: Operand, dtype: DType = INDEX) -> Expr:
    return value if isinstance(value, Expr) else constant(value, dtype)


def symbol(name: str, dtype: DType = INDEX, lowest: int | None = None) -> Expr:
    return make("symbol", dtype, (), (name, lowest))


def dynamic(name: str, lowest: int | None = None, limit: Operand | None = None) -> Expr:
    """An index that the program sets as it runs, with `lowest <= it < limit` where it is used."""
    return make("symbol", INDEX, () if limit is None else (wrap(limit),), (name, lowest, "dynamic"))


def axis(name: str, extent: Operand) -> Expr:
    return make("axis", INDEX, (wrap(extent),), name)


def lane(width: int) -> Expr:
    return make("lane", INDEX, (), width) if width > 1 else ZERO


def variable(name: str, dtype: DType, width: int = 1) -> Expr:
    return make("variable", dtype, (), (name, width))


def buffer(name: str, dtype: DType, space: str = "global") -> Expr:
    """`space` is "global", or "local" for a core's own scratch."""
    return make("buffer", dtype, (), (name, space))


ZERO, ONE = constant(0), constant(1)
FALSE, TRUE = constant(False, BOOL), constant(True, BOOL)


def postorder(roots: Iterable[Expr], skip: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Each expression once, after its arguments; those that `skip` accepts are not entered."""
    seen: set[Expr] = set()
    path: list[Expr] = []
    unvisited = [iter(list(roots))]  # the roots, and the arguments of each expression on the path
    while True:
        for expr in unvisited[-1]:
            if expr in seen:
                continue
            seen.add(expr)
            if skip is not None and skip(expr):
                continue
            if expr.args:
                path.append(expr)
                unvisited.append(iter(expr.args))
                break
            yield expr
        else:
            if not path:
                return
            unvisited.pop()
            yield path.pop()


# The operators need the simplifier, which needs the class.
from tdsl.ir.expr import algebra  # noqa: E402
