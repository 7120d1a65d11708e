"""Python numbers whose values arrive with each call: extents, and int and float arguments.

They keep Python's semantics. Arithmetic stays symbolic where a machine number gives the same
answer; whatever needs the value gets the value of this call, under a guard. A dynamic number, such
as a loop's counter, has no value while tracing, and `arithmetic` gives its operators.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tdsl.ir.dtypes import BOOL, FLOAT64, INDEX, INT64
from tdsl.ir.errors import DTypeError
from tdsl.ir.expr.algebra import apply, bitcast, cast
from tdsl.ir.expr.expression import Expr, constant
from tdsl.lang.tracer import arithmetic
from tdsl.lang.tracer.context import UNKNOWN_NUMBER, active, current, decide, is_traced, needs_value

# The magnitude below which integer operands give Python's result in 64 bits.
_INTEGER_LIMITS = {
    operator.add: 1 << 62,
    operator.sub: 1 << 62,
    operator.mul: 1 << 31,
    operator.floordiv: 1 << 62,
    operator.mod: 1 << 62,
    operator.truediv: 1 << 53,
}
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_LARGEST_UNROLLED_POWER = 4
UNKNOWN_TEXT = "<computed as the op runs>"


def number(expr: Expr) -> Any:
    """An INDEX, FLOAT64 or BOOL expression as the Python number that user code sees."""
    if not expr.is_constant:
        expr = current().sizes.resolve(expr)
    return expr.value if expr.is_constant else Symbolic(expr)


def is_number(value: Any) -> bool:
    """Whether `value` is a Python number, which promotes weakly, as a NumPy scalar does not."""
    return isinstance(value, int | float | complex) and not isinstance(value, np.generic)


def is_dynamic(value: Any) -> bool:
    """Whether `value` is a number that no guard decides: a dynamic one, or a symbolic bool."""
    return type(value) is Symbolic and (value.expr.dtype is BOOL or value.expr.is_dynamic)


def unwrapped(value: Any) -> Any:
    """The expression of a symbolic number, or a Python number as it is."""
    return current().sizes.resolve(value.expr) if isinstance(value, Symbolic) else value


def concrete(value: Any) -> Any:
    """`value` itself, or if it is symbolic, what it is in this call."""
    if not isinstance(value, Symbolic):
        return value
    if isinstance(value, SymbolicComplex):
        return complex(concrete(value.real), concrete(value.imag))
    if value.expr.is_constant:
        return value.expr.value
    sizes = current().sizes
    if value.expr.dtype is BOOL:
        return decide(value.expr)
    if value.expr.is_dynamic:
        raise needs_value(value.expr, UNKNOWN_NUMBER)
    if value.expr.dtype is INDEX:
        return int(sizes.specialize(value.expr))
    hint = float(sizes.hint(value.expr))
    # Bits, because 0.0 == -0.0 and NaN equals nothing.
    decide(bitcast(value.expr, INT64).equals(int(np.float64(hint).view(np.int64))))
    return hint


def fits(value: Any, lowest: float, highest: float) -> bool:
    """Whether an integer, symbolic or not, lies between two others, inclusive."""
    if not isinstance(value, Symbolic):
        return bool(lowest <= value <= highest)
    # Only `<`: the simplifier writes `a <= b` as `a < b + 1`, which overflows for the largest b.
    return (lowest <= INT64.lowest or not decide(value.expr < int(lowest))) and (
        highest >= INT64.highest or decide(value.expr < int(highest) + 1)
    )


def as_float(value: Any) -> Expr:
    if isinstance(value, Symbolic):
        return cast(value.expr, FLOAT64)
    return constant(float(value), FLOAT64)


def _operands(left: Any, right: Any, limit: int) -> tuple[Expr, Expr] | None:
    """Both as expressions of one dtype, or None if an integer is too large for that."""
    floating = isinstance(left, float) or isinstance(right, float)
    limit = 1 << 53 if floating else limit
    for each in (left, right):
        is_extent = isinstance(each, Symbolic) and each.expr.op == "symbol" and each.expr.value[1]
        if isinstance(each, float) or (is_extent and limit >= 1 << 53):
            continue
        if not fits(each, 1 - limit, limit - 1):
            return None
    if floating:
        return as_float(left), as_float(right)
    first, second = (x.expr if isinstance(x, Symbolic) else constant(x) for x in (left, right))
    return first, second


def _arithmetic(op: Callable[..., Any], left: Any, right: Any) -> Any:
    exprs = _operands(left, right, _INTEGER_LIMITS[op])
    if exprs is None or (op in _DIVISIONS and right == 0):
        return _on_values(op, left, right)
    if op is operator.truediv:
        exprs = as_float(left), as_float(right)
    return number(op(*exprs))


def _compare(op: Callable[..., Any], left: Any, right: Any) -> Any:
    if current().defers_comparisons and current().source is None:
        return _when_running(op, left, right)
    exprs = _operands(left, right, 1 << 63)
    if exprs is None:
        return bool(op(concrete(left), concrete(right)))
    if op in (operator.le, operator.ge) and exprs[0].dtype is INDEX:
        return not decide(exprs[0] > exprs[1] if op is operator.le else exprs[0] < exprs[1])
    if op not in (operator.eq, operator.ne):
        return decide(op(*exprs))
    equal = decide(exprs[0].equals(exprs[1]))
    if equal and exprs[0].dtype is INDEX and exprs[0] is not exprs[1]:
        current().sizes.equate(*exprs)
    return equal == (op is operator.eq)


def _power(op: Callable[..., Any], base: Any, exponent: Any) -> Any:
    if type(exponent) is int and isinstance(base, int):
        if 0 <= exponent <= _LARGEST_UNROLLED_POWER:
            return math.prod([base] * exponent)
    elif type(exponent) in (int, float) and exponent == 2 and abs(base) < 1e150:
        return number(as_float(base) * as_float(base))
    elif type(exponent) is float and exponent == 0.5 and base > 0:
        return number(apply("sqrt", as_float(base)))
    return _on_values(op, base, exponent)


def _on_values(op: Callable[..., Any], *operands: Any) -> Any:
    """Python itself computes it: before each launch if it can, and otherwise now."""
    found = active.trace.outside.defer(op, operands) if active.trace else None
    return op(*map(concrete, operands)) if found is None else found


def _complex_arithmetic(op: Callable[..., Any], left: Any, right: Any) -> Any:
    """By the steps that Python takes."""
    (a, b), (c, d) = (
        (x.real, x.imag) if isinstance(x, complex) else (number(as_float(x)), 0.0)
        for x in (left, right)
    )
    if op in (operator.add, operator.sub):
        return SymbolicComplex(op(a, c), op(b, d))
    if op is operator.mul:
        return SymbolicComplex(a * c - b * d, a * d + b * c)
    if op is operator.truediv and not isinstance(right, complex):
        zero = d / c
        return SymbolicComplex((a + b * zero) / c, (b - a * zero) / c)
    return op(concrete(left), concrete(right))


def _when_running(op: Callable[..., Any], left: Any, right: Any) -> Any:
    return number(arithmetic.binary(op, unwrapped(left), unwrapped(right)))


def _binary(rule: Callable[..., Any], op: Callable[..., Any]) -> tuple[Any, Any]:
    def compute(left: Any, right: Any) -> Any:
        if active.trace is None:  # a library has kept the number
            return op(concrete(left), concrete(right))
        is_real = not isinstance(left, complex) and not isinstance(right, complex)
        is_later = is_real and op is not divmod and (is_dynamic(left) or is_dynamic(right))
        return (_when_running if is_later else rule)(op, left, right)

    def forward(self: Symbolic, other: Any) -> Any:
        if is_number(other) and isinstance(other, complex):
            return _complex_arithmetic(op, self, other)
        return compute(self, other) if is_number(other) else NotImplemented

    def reflected(self: Symbolic, other: Any) -> Any:
        if is_number(other) and isinstance(other, complex):
            return _complex_arithmetic(op, other, self)
        return compute(other, self) if is_number(other) else NotImplemented

    return forward, reflected


def _of_value(function: Callable[..., Any]) -> Any:
    return lambda self, *args: function(concrete(self), *args)


def _as_text(function: Callable[..., str]) -> Any:
    def method(self: Symbolic, *args: Any) -> str:
        is_unknown = is_dynamic(self) and current().is_describing
        return UNKNOWN_TEXT if is_unknown else function(concrete(self), *args)

    return method


def _rounding(name: str) -> Any:
    def method(self: Symbolic) -> Any:
        if is_dynamic(self):
            return number(arithmetic.rounded(name, self.expr))
        if self.expr.dtype is INDEX:
            return self
        if abs(self) < 2.0**62:
            return number(cast(cast(apply(name, self.expr), INT64), INDEX))
        return getattr(math, name)(concrete(self))

    return method


class Symbolic:
    """Stands for an `int`, a `float` or a `bool`, and says so to `isinstance`."""

    __slots__ = ("_expr", "_sizes")

    def __init__(self, expr: Expr) -> None:
        self._expr, self._sizes = expr, current().sizes

    @property
    def expr(self) -> Expr:
        """One that outlives its trace, as in a library's cache, is the number that it was there."""
        if active.trace is not None and active.trace.sizes is self._sizes:
            return self._expr
        return constant(self._sizes.hint(self._expr), self._expr.dtype)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int if self.expr.dtype is INDEX else bool if self.expr.dtype is BOOL else float

    __add__, __radd__ = _binary(_arithmetic, operator.add)
    __sub__, __rsub__ = _binary(_arithmetic, operator.sub)
    __mul__, __rmul__ = _binary(_arithmetic, operator.mul)
    __truediv__, __rtruediv__ = _binary(_arithmetic, operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(_arithmetic, operator.floordiv)
    __mod__, __rmod__ = _binary(_arithmetic, operator.mod)
    __divmod__, __rdivmod__ = _binary(lambda _, a, b: (a // b, a % b), divmod)
    _raised, __rpow__ = _binary(_power, operator.pow)
    __lt__, __gt__ = _binary(_compare, operator.lt)
    __le__, __ge__ = _binary(_compare, operator.le)
    __eq__, __ne__ = _binary(_compare, operator.eq)[0], _binary(_compare, operator.ne)[0]
    __and__, __rand__ = _binary(_on_values, operator.and_)
    __or__, __ror__ = _binary(_on_values, operator.or_)
    __xor__, __rxor__ = _binary(_on_values, operator.xor)
    __lshift__, __rlshift__ = _binary(_on_values, operator.lshift)
    __rshift__, __rrshift__ = _binary(_on_values, operator.rshift)
    __floor__, __ceil__, __trunc__ = _rounding("floor"), _rounding("ceil"), _rounding("trunc")
    __index__, __int__, __float__ = _of_value(operator.index), _of_value(int), _of_value(float)
    __hash__, __format__, __str__ = _of_value(hash), _as_text(format), _as_text(str)

    def __pow__(self, exponent: Any, modulus: Any = None) -> Any:
        if modulus is None:
            return self._raised(exponent)
        return _on_values(pow, self, exponent, modulus)

    def __invert__(self) -> Any:
        is_later = is_dynamic(self) and self.expr.dtype is not FLOAT64
        return -1 - self if is_later else ~concrete(self)

    def __round__(self, digits: Any = None) -> Any:
        if is_dynamic(self) and digits is None:
            return number(arithmetic.rounded("rint", self.expr))
        return _on_values(round, self, *[digits] * (digits is not None))

    def __neg__(self) -> Any:
        return number(-self.expr) if self.expr.dtype is FLOAT64 else 0 - self

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        if is_dynamic(self):
            return number(arithmetic.absolute(self.expr))
        if self.expr.dtype is INDEX and not fits(self, -INT64.highest, INT64.highest):
            return abs(concrete(self))
        return number(abs(self.expr))

    def __bool__(self) -> bool:
        return decide(arithmetic.as_truth(self.expr)) if is_dynamic(self) else bool(self != 0)

    def __repr__(self) -> str:
        trace = active.trace
        is_result = trace and not trace.is_describing and is_traced(sys._getframe(1))
        return str(self) if trace and (is_result or self.expr.is_dynamic) else repr(self.expr)

    def __deepcopy__(self, memo: Any = None) -> Symbolic:
        return self

    __copy__ = __deepcopy__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return getattr(concrete(self), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray[Any, Any]:
        return np.asarray(concrete(self), dtype)


class SymbolicComplex(Symbolic):
    """Stands for a `complex`. Each part is a float, symbolic or not."""

    __slots__ = ("imag", "real")

    def __init__(self, real: Any, imag: Any) -> None:
        self.real, self.imag = real, imag

    __class__ = property(lambda self: complex)
    __add__, __radd__ = _binary(_complex_arithmetic, operator.add)
    __sub__, __rsub__ = _binary(_complex_arithmetic, operator.sub)
    __mul__, __rmul__ = _binary(_complex_arithmetic, operator.mul)
    __truediv__, __rtruediv__ = _binary(_complex_arithmetic, operator.truediv)
    __pow__, __rpow__ = _binary(_on_values, operator.pow)
    __eq__, __ne__ = _binary(_on_values, operator.eq)[0], _binary(_on_values, operator.ne)[0]
    __complex__, __hash__ = _of_value(complex), _of_value(hash)

    def __abs__(self) -> Any:
        if is_dynamic(self.real) or is_dynamic(self.imag):
            return number(apply("hypot", as_float(self.real), as_float(self.imag)))
        return abs(concrete(self))

    @property
    def expr(self) -> Expr:
        raise DTypeError("expected a real number, not a complex one")

    def __neg__(self) -> Any:
        return SymbolicComplex(-self.real, -self.imag)

    def conjugate(self) -> Any:
        return SymbolicComplex(self.real, -self.imag)

    def __repr__(self) -> str:
        return f"complex({self.real!r}, {self.imag!r})"
