"""What Python's own functions mean on traced values, where those cannot say so themselves."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable, Iterable
from types import BuiltinMethodType
from typing import Any

import numpy as np

from tdsl.ir.errors import DTypeError
from tdsl.ir.expr import algebra
from tdsl.ir.expr.expression import Expr
from tdsl.lang.control import sequences, splitting
from tdsl.lang.control.branches import BREAK, Jump, branch, choose, is_none, negate, read, truth
from tdsl.lang.control.joins import join
from tdsl.lang.control.lists import GrowingList, unmarked
from tdsl.lang.control.loops import for_loop
from tdsl.lang.control.mixed import Mixed
from tdsl.lang.control.outlines import Meeting, Same, opened
from tdsl.lang.control.places import Holder
from tdsl.lang.numpy.constants import evaluate
from tdsl.lang.numpy.known import adopt
from tdsl.lang.tracer import arithmetic, dynamic
from tdsl.lang.tracer.context import active, located, user_source
from tdsl.lang.tracer.library import FUNCTIONS
from tdsl.lang.tracer.primitives import as_dtype, as_number, as_tensor, known_value
from tdsl.lang.tracer.symbolic import (
    Symbolic,
    SymbolicComplex,
    is_dynamic,
    is_number,
    number,
    unwrapped,
)
from tdsl.lang.tracer.tensor import Tensor


def is_unknown(value: Any) -> bool:
    """Whether this is a number or a tensor whose value no guard could give."""
    return known_value(value) is None if isinstance(value, Tensor) else is_dynamic(value)


def _scalar(value: Any) -> Any:
    """A tensor of one element as a Python number."""
    if not isinstance(value, Tensor):
        return value
    if value.ndim:
        raise located(DTypeError("only a 0-d array can be converted to a Python number"))
    return as_number(value)


def _int(*args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs or not isinstance(args[0], Tensor | Symbolic):
        return int(*args, **kwargs)
    return splitting.by_cases(lambda x: math.trunc(_scalar(x)), args[0])


def _float(*args: Any) -> Any:
    if len(args) != 1 or not isinstance(args[0], Tensor | Symbolic):
        return float(*args)
    return number(arithmetic.as_real(unwrapped(_scalar(args[0]))))


def _complex(*args: Any, **kwargs: Any) -> Any:
    if kwargs or not any(map(is_unknown, args)):
        return complex(*args, **kwargs)
    parts = list(map(_scalar, args))
    if any(isinstance(each, complex) for each in parts):
        return parts[0] if len(parts) == 1 else parts[0] + parts[1] * 1j
    return SymbolicComplex(*map(_float, [*parts, 0.0][:2]))


def _bool(*args: Any) -> Any:
    return truth(*args) if args else False


def length(value: Any, /) -> Any:
    if type(value := unmarked(value)) is GrowingList:
        return value.count
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)


def _round(number: Any, ndigits: Any = None) -> Any:
    if isinstance(number, Tensor) and not number.ndim and ndigits is None:
        return round(as_number(number))
    return round(number, ndigits)


def _numpy_scalar(kind: type, *args: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], Tensor | Symbolic):
        return evaluate(kind, lambda x: FUNCTIONS["array"](x, kind), args, {})
    return adopt(kind(*args))


def _ndarray(shape: Any, dtype: Any = float, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs:
        return adopt(np.ndarray(shape, dtype, *args, **kwargs))
    return evaluate(np.zeros, FUNCTIONS["empty"], (shape, dtype), {})


def _better(name: str, best: Any, other: Any) -> Any:
    """One step of `min` or `max`, which keep the earlier unless the later compares beyond it."""
    pair = best, other
    if not any(map(is_unknown, pair)):
        return getattr(builtins, name)(best, other)
    if all(isinstance(each, int) and not isinstance(each, bool) for each in pair):
        left, right = (arithmetic.as_integer(unwrapped(each)) for each in pair)
        return number(algebra.apply(f"{name}imum", left, right))
    is_beyond = operator.lt if name == "min" else operator.gt
    if not all(is_number(each) or getattr(each, "ndim", None) == 0 for each in pair):
        return choose(is_beyond(other, best), lambda: other, lambda: best)
    kinds = [np.dtype(x.__class__ if is_number(x) else x.dtype).kind for x in pair]
    for k in (0, 1):
        if type(pair[k]) is float and math.isinf(pair[k]) and kinds[1 - k] != "f":
            return pair[k] if is_beyond(pair[k], 0) else pair[1 - k]
    if all(map(is_number, pair)):
        return choose(is_beyond(other, best), lambda: other, lambda: best)
    outline = opened(join(Same(best), Same(other), Meeting(name, user_source(), False, set())))
    if type(outline) is Mixed:
        return splitting.extreme(outline, name, best, other)
    if set(kinds) <= set("iu"):
        return FUNCTIONS[f"{name}imum"](best, other)
    return FUNCTIONS["where"](is_beyond(other, best), other, best)


class _Fold(Holder):
    """`sum`, `min`, `max`, `any` or `all`, of the items that are appended to it."""

    checked = ("best",)

    def __init__(self, name: str, start: Any = 0, key: Callable[[Any], Any] | None = None) -> None:
        self.name, self.key = name, key
        self.value: Any = start if name == "sum" else name == "all"
        self.best: Any = None  # of `min` or `max`: an item, and its key if it has one

    def append(self, item: Any) -> Jump | None:
        if self.name in ("any", "all"):
            self.value = truth(item)
            return branch(self.value if self.name == "any" else negate(self.value), lambda: BREAK)
        if self.name == "sum":
            self.value = self.value + item
        else:
            new, old = (item, self.key and self.key(item)), self.best
            self.best = choose(is_none(old), lambda: new, lambda: self._better(read(old), new))
        return None

    def _better(self, old: tuple[Any, Any], new: tuple[Any, Any]) -> Any:
        if self.key is None:
            return _better(self.name, old[0], new[0]), None
        is_better = new[1] < old[1] if self.name == "min" else new[1] > old[1]
        return choose(is_better, lambda: new, lambda: old)

    def result(self) -> Any:
        if self.name not in ("min", "max"):
            return self.value
        branch(is_none(self.best), lambda: min(()))
        return read(self.best)[0]


def _is_traced(iterable: Any) -> bool:
    return type(iterable) in (GrowingList, sequences.Indexed) or isinstance(iterable, Tensor)


def _folded(name: str, iterable: Iterable[Any], *options: Any) -> Any:
    fold = _Fold(name, *options)
    for_loop(iterable, lambda item: fold.append(item))
    return fold.result()


def _extreme(name: str, *args: Any, **kwargs: Any) -> Any:
    if kwargs.keys() == {"key"} and kwargs["key"] is not None and args:
        return _folded(name, args[0] if len(args) == 1 else args, 0, kwargs["key"])
    if kwargs or not args:
        return getattr(builtins, name)(*args, **kwargs)
    items = unmarked(args[0]) if len(args) == 1 else args
    if _is_traced(items):
        return _folded(name, items)
    return (
        functools.reduce(functools.partial(_better, name), items)
        if (items := list(items))
        else min(())
    )


def _sum(iterable: Any, /, start: Any = 0) -> Any:
    iterable = unmarked(iterable)
    return _folded("sum", iterable, start) if _is_traced(iterable) else sum(iterable, start)


def fold(function: Any, iterable: Any, run: Callable[[Any, Any], Any]) -> Any:
    """`function(generator)`, where `run` appends each of the generator's items to a list."""
    name = getattr(function, "__name__", "")
    if function is not vars(builtins).get(name):
        return callee(function)(iter(run(iterable, [])[1]))
    if name == "sum" and not (_is_traced(iterable) or type(iterable) is range):
        return _sum(run(iterable, [])[1])  # since 3.12, Python sums its own floats more exactly
    return run(iterable, _Fold(name))[1].result()


def _math(name: str, op: str, arity: int) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        if len(args) != arity or not any(map(is_unknown, args)):
            if name == "log" and len(args) == 2 and any(map(is_unknown, args)):
                return function(args[0]) / function(args[1])
            return getattr(math, name)(*args)
        operands = [arithmetic.as_real(unwrapped(_scalar(each))) for each in args]
        result = algebra.apply(op, *operands)
        if name not in _TOTAL:
            _require_defined(name, result, operands)
        return number(result)

    return function


def _require_defined(name: str, result: Expr, operands: list[Expr]) -> None:
    """As in C's library: NaN from numbers is a domain error, and infinity a pole or an overflow."""
    from_numbers = algebra.all_of(each.equals(each) for each in operands)
    is_blown = algebra.all_of(map(dynamic.is_finite, operands)) & abs(result).equals(math.inf)
    is_pole = is_blown if name in _POLES else algebra.all_of([])
    if name == "pow":
        is_pole = is_blown & operands[0].equals(0.0)
    is_undefined = from_numbers & result.differs(result)
    dynamic.require(
        ~(is_undefined | is_pole if name in (*_POLES, "pow") else is_undefined),
        ValueError,
        "math domain error",
    )
    if name in _GROWING:
        dynamic.require(~is_blown, OverflowError, "math range error")


_SCALAR_TYPES = [np.dtype(code).type for code in "?bBhHiIlLqQefdFD"]
_TOTAL = ("tanh", "atan", "atan2", "asinh", "erf", "fabs", "copysign", "cbrt", "hypot", "nextafter")
_POLES = ("log", "log2", "log10", "log1p", "atanh")
_GROWING = ("exp", "exp2", "expm1", "sinh", "cosh", "pow")
_UNDEFINED_SOMEWHERE = ("sqrt", "sin", "cos", "tan", "asin", "acos", "acosh", "fmod")
_BINARY = ("atan2", "copysign", "hypot", "nextafter", "pow", "fmod")


def _on_number(function: Callable[..., Any], formula: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda value: formula(_scalar(value)) if is_unknown(value) else function(value)


def _is_finite(value: Any) -> Any:
    return abs(_float(value)) < math.inf


_MEANINGS: dict[Any, Callable[..., Any]] = {
    int: _int,
    float: _float,
    complex: _complex,
    bool: _bool,
    round: _round,
    np.ndarray: _ndarray,
    range: sequences.lazy_range,
    sum: _sum,
    **{each: functools.partial(_extreme, each.__name__) for each in (min, max)},
    **{each: functools.partial(_folded, each.__name__) for each in (any, all)},
    **{each: functools.partial(_numpy_scalar, each) for each in _SCALAR_TYPES},
}
_OF_MATH: dict[Any, Callable[..., Any]] = {
    **{
        getattr(math, name): _math(
            name, {"fabs": "abs", "pow": "power"}.get(name, name), 1 + (name in _BINARY)
        )
        for name in (*_TOTAL, *_POLES, *_GROWING, *_UNDEFINED_SOMEWHERE)
    },
    **{each: _on_number(each, each) for each in (math.floor, math.ceil, math.trunc)},
    math.isfinite: _on_number(math.isfinite, _is_finite),
    math.isinf: _on_number(math.isinf, lambda value: abs(_float(value)) == math.inf),
    math.isnan: _on_number(math.isnan, lambda value: value != value),
    math.radians: _on_number(math.radians, lambda value: value * (math.pi / 180)),
    math.degrees: _on_number(math.degrees, lambda value: value * (180 / math.pi)),
}
_BY_IDENTITY = {id(function): meaning for function, meaning in _MEANINGS.items()}
_MATH = {id(function): meaning for function, meaning in _OF_MATH.items()}
_ITERATED = {id(function): meaning for function, meaning in sequences.ITERATED.items()}


def callee(function: Any) -> Any:
    """What to call in place of a function that rewritten code calls."""
    if active.trace is None or active.trace.interpret is not None:
        return function
    if (meaning := _BY_IDENTITY.get(id(function))) is not None:
        return meaning
    is_method = type(function) is BuiltinMethodType
    if is_method and type(owner := unmarked(function.__self__)) is GrowingList:
        return getattr(owner, function.__name__)
    return function


def iterated_callee(function: Any) -> Any:
    """As `callee`, where a loop runs over the result."""
    return (active.trace and _ITERATED.get(id(function))) or callee(function)


def math_on_unknown(function: Any, args: Any) -> Any:
    """A call of one of `math`'s functions on numbers from data, or NotImplemented."""
    is_later = id(function) in _MATH and any(map(is_unknown, args))
    return _MATH[id(function)](*args) if is_later else NotImplemented


class _Table:
    """A NumPy array, or a list or tuple of numbers, that a traced value may index."""

    def __init__(self, items: Any) -> None:
        self.items = items

    def __getitem__(self, key: Any) -> Any:
        parts = key if type(key) is tuple else (key,)
        bounds = [x for p in parts for x in ((p.start, p.stop) if type(p) is slice else (p,))]
        if not any(map(is_unknown, bounds)):
            return self.items[key]
        if type(self.items) is np.ndarray:
            return as_tensor(self.items)[key]
        items = list(self.items)
        is_position = type(key) is Symbolic or getattr(key, "ndim", None) == 0
        if not (
            is_position and len({each.__class__ for each in items}) == 1 and is_number(items[0])
        ):
            return self.items[key]
        element = as_tensor(items, as_dtype(items[0].__class__))[key]
        if set(map(type, items)) == {int}:
            return number(dynamic.from_node(element.node, (min(items), max(items))))
        return as_number(element)


def indexed(value: Any) -> Any:
    is_sequence = type(value) in (list, tuple, np.ndarray) or type(value).__name__ == "list"
    if active.trace is None or not is_sequence:
        return value
    return unmarked(value) if type(unmarked(value)) is GrowingList else _Table(value)
