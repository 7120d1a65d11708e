"""Operations on a mixed scalar: made once if its cases compute alike, and otherwise for each."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tdsl.ir.dtypes import BOOL, DType
from tdsl.ir.errors import TraceError
from tdsl.ir.expr import algebra
from tdsl.ir.expr.expression import FALSE, TRUE, Expr, wrap
from tdsl.lang.control.branches import choose, truth
from tdsl.lang.control.mixed import Mixed, MixedScalar, holds, mixture
from tdsl.lang.control.outlines import Array, Outline, Same, example, opened
from tdsl.lang.control.places import CannotCarry
from tdsl.lang.numpy.promotion import result_type
from tdsl.lang.tracer import dynamic
from tdsl.lang.tracer.context import current
from tdsl.lang.tracer.library import FUNCTIONS
from tdsl.lang.tracer.primitives import as_tensor
from tdsl.lang.tracer.symbolic import is_number, number, unwrapped
from tdsl.lang.tracer.tensor import Tensor

_TYPE_DIFFERS = (
    "the type of this result depends on that of a scalar, which a loop or a branch leaves "
    "different on different paths; convert the scalar to one type, as with np.float32()"
)
_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift"


def by_cases(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, in a branch for each case of each mixed scalar."""
    scalar = next((each for each in args if type(each) is MixedScalar), None)
    if scalar is None:
        return function(*args)

    def call(case: Outline) -> Any:
        value = scalar.value_in(case)
        return by_cases(function, *[value if each is scalar else each for each in args])

    def first_of(flags: Sequence[tuple[Outline, Expr]]) -> Any:
        (case, flag), *others = flags
        if not others:
            return call(case)
        return choose(number(flag), lambda: call(case), lambda: first_of(others))

    refusals = len(current().refusals)
    try:
        return first_of(scalar.flags)
    except CannotCarry:  # an array has one dtype, so only the calls that give it that one can run
        current().forget_refusals(refusals)
    widest, flag = scalar.flags[-1]
    dynamic.require(flag, TraceError, _TYPE_DIFFERS)
    return call(widest)


def _merged(value: Any) -> Any:
    return value.leaves[0] if type(value) is MixedScalar else value


def _common_dtype(operands: Sequence[Any], *, skips_python: bool = False) -> DType | None:
    """What the operands promote to, if every case gives one dtype, and lies in its range."""
    options = [
        [example(opened(case)) for case in x.outline.cases]  # type: ignore[arg-type]
        if type(x) is MixedScalar
        else [x if is_number(x) else as_tensor(x)]
        for x in operands
    ]
    chosen = itertools.product(*options)
    found = {result_type(*xs) for xs in chosen if not (skips_python and all(map(is_number, xs)))}
    if len(found) != 1:
        return None
    dtype = found.pop()
    cases = [case for x in operands if type(x) is MixedScalar for case in x.outline.cases]
    return dtype if dtype.is_inexact or all(holds(dtype, case) for case in cases) else None


def _is_operand(value: Any) -> bool:
    return is_number(value) or isinstance(value, Tensor | np.ndarray | np.generic)


def _intercept(
    name: str, call: Any, is_elementwise: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A call of a library function, or NotImplemented if it has no mixed scalar."""
    values = [*args, *kwargs.values()]
    outlines = [each.outline for each in values if type(each) is MixedScalar]
    if not outlines:
        return NotImplemented

    def called(*values: Any) -> Any:
        return call(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    if name == "setitem" and type(values[2]) is MixedScalar:
        dtype, outline = values[0].element, values[2].outline
        may_overflow = dtype.is_integer and not all(holds(dtype, case) for case in outline.cases)
        if may_overflow or outline.keeps_bits:
            return called(*values[:2], by_cases(lambda x: as_tensor(x, dtype), values[2]))
    if is_elementwise:
        operands = [*filter(_is_operand, [*args, *(kwargs | {"out": None}).values()])]
        merged = [x if is_number(x) else as_tensor(_merged(x)) for x in operands]
        is_alike = _common_dtype(operands) is result_type(*merged)
    else:
        is_alike = not any(each.keeps_bits for each in outlines)
    return called(*map(_merged, values)) if is_alike else by_cases(called, *values)


def _as_constants(operands: Sequence[Any]) -> tuple[list[Any], Expr] | None:
    """The operands where none is NumPy's, and the condition for that, if they are constants."""
    values, flags = [], []
    for x in operands:
        pairs = x.flags if type(x) is MixedScalar else [(Same(x), TRUE)]
        numbers = [(vars(case).get("value"), on) for case, on in pairs if type(case) is not Array]
        if len(numbers) != 1 or type(numbers[0][0]) not in (int, float):
            return None
        values.append(numbers[0][0])
        flags.append(numbers[0][1])
    return values, algebra.all_of(flags)


def _agreed(op: Callable[..., Any], constants: Sequence[Any], dtype: DType) -> Any:
    """Python's result, if NumPy's in this dtype has the same value; otherwise None."""
    try:
        with np.errstate(all="raise"):
            exact, found = op(*constants), op(*map(dtype.numpy.type, constants)).item()
    except (ArithmeticError, TypeError, ValueError):
        return None
    return exact if found == exact and repr(complex(found)) == repr(complex(exact)) else None


def _operate(op: Callable[..., Any], *operands: Any) -> Any:
    """Sharing one operation among the cases keeps `total += v` a reduction."""
    dtype = _common_dtype(operands, skips_python=True) if all(map(_is_operand, operands)) else None
    if dtype is None:
        return by_cases(op, *operands)
    alike = [as_tensor(_merged(x), dtype) if type(x) is MixedScalar else x for x in operands]
    if not all(is_number(x) or (type(x) is MixedScalar and _has_python(x)) for x in operands):
        return op(*alike)
    found = _as_constants(operands)
    if found is None or (exact := _agreed(op, found[0], dtype)) is None:
        return by_cases(op, *operands)
    result = op(*alike)
    outline = mixture([Same(exact), Array((), result.element)])
    return outline.unpack(iter([result, found[1], ~found[1]])) if outline else result


def _has_python(scalar: MixedScalar) -> bool:
    return type(scalar.outline.cases[0]) is not Array


def extreme(outline: Mixed, name: str, best: Any, other: Any) -> Any:
    """One step of `min` or `max`, with no branch, so that a loop of them is a reduction."""

    def wins(later: Any, earlier: Any) -> Expr:
        return wrap(unwrapped(truth(later < earlier if name == "min" else later > earlier)), BOOL)

    def picked(case: Outline | None, taken: Any, kept: Any) -> Any:
        # If only one side can be some constant, its bool need not depend on the best so far.
        if type(case) is Same and FALSE in (taken, kept):
            pair = (other, case.value) if taken is FALSE else (case.value, best)
            return dynamic.select(wins(*pair), taken, kept)
        if case is not None:
            return dynamic.select(condition, taken, kept)
        if outline.dtype.is_integer:
            return FUNCTIONS[f"{name}imum"](kept, taken)
        return FUNCTIONS["where"](number(condition), taken, kept)

    condition = wins(other, best)
    cases = [None, *outline.cases, None]
    return outline.unpack(iter([*map(picked, cases, outline.pack(other), outline.pack(best))]))


def _attach() -> None:
    def plain(op: Callable[..., Any]) -> Any:
        return lambda *operands: _operate(op, *operands)

    def reflected(op: Callable[..., Any]) -> Any:
        return lambda self, other: _operate(op, other, self)

    for name in f"{_ARITHMETIC} lt le gt ge eq ne neg pos abs invert".split():
        op = getattr(operator, f"__{name}__")
        setattr(MixedScalar, f"__{name}__", plain(op))
        if name in _ARITHMETIC.split():
            setattr(MixedScalar, f"__i{name}__", plain(op))
            setattr(MixedScalar, f"__r{name}__", reflected(op))
    MixedScalar.intercept = _intercept


_attach()
