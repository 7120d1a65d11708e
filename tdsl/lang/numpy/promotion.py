"""Type promotion: rules that give a compute type and a result type, in one table per library."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tdsl.ir.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FROM_NUMPY,
    INT8,
    INT64,
    UINT8,
    UINT64,
    DType,
    complex_of,
)
from tdsl.ir.errors import DTypeError
from tdsl.ir.records import record
from tdsl.lang.tracer.context import current
from tdsl.lang.tracer.primitives import ArrayLike, arithmetic_dtype, as_tensor, default_dtype
from tdsl.lang.tracer.symbolic import is_number
from tdsl.lang.tracer.tensor import Tensor

Operand: TypeAlias = Any  # a tensor or a Python number
# What a kind of dtype becomes; None if the operation refuses it.
Target: TypeAlias = Callable[[DType], DType] | DType | None

_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


def operand(value: ArrayLike) -> Operand:
    """A Python number stays one, because it promotes differently from any tensor."""
    return value if is_number(value) else as_tensor(value)


def _dtype_of(value: Operand) -> DType:
    return value.element if isinstance(value, Tensor) else default_dtype(value)


def _same(dtype: DType) -> DType:
    return dtype


def _smallest_float(dtype: DType) -> DType:
    return {1: FLOAT16, 2: FLOAT32}.get(dtype.bytes, FLOAT64)


def _default_float(dtype: DType) -> DType:
    return current().default_float


def _widest(dtype: DType) -> DType:
    return UINT64 if dtype.kind == "u" else INT64


@functools.cache
def _join_numpy(left: DType, right: DType) -> DType:
    if BFLOAT16 in (left, right) and left is not right:
        other = right if left is BFLOAT16 else left
        return BFLOAT16 if other.bytes == 1 else _join_numpy(FLOAT32, other)
    return FROM_NUMPY[np.promote_types(left.numpy, right.numpy)]


def _join_torch(left: DType, right: DType) -> DType:
    if left.is_inexact != right.is_inexact:
        return left if left.is_inexact else right
    return _join_numpy(left, right)


@record
class Rule:
    """What bools, integers and floats are converted to, and the result's dtype if it is another."""

    bools: Target = _same
    integers: Target = _same
    floats: Target = _same
    result: Target = None

    def convert(self, dtype: DType) -> DType:
        target = (self.bools, self.integers, self.floats, self.floats)[_RANKS[dtype.kind]]
        if target is None:
            raise DTypeError(
                f"not defined for {dtype.numpy} under {current().promotion} promotion; convert "
                "with astype" + (", or use the operators ~ & | ^" if dtype is BOOL else "")
            )
        return target if isinstance(target, DType) else target(dtype)

    def result_for(self, common: DType) -> DType:
        if self.result is None or isinstance(self.result, DType):
            return self.result or common
        return self.result(common)


class Elementwise(Rule):
    def types(self, operands: Sequence[Operand]) -> tuple[DType, DType]:
        """The dtype that the operands are converted to, and that of the result."""
        common = self.convert(result_type(*operands))
        integral = all(isinstance(x, Tensor) and not x.element.is_inexact for x in operands)
        if self.integers is _smallest_float and integral:
            # NumPy takes the first loop that every operand fits: int8 with uint8 is float16.
            common = functools.reduce(_join_numpy, [self.convert(x.element) for x in operands])
        return common, self.result_for(common)


class Reduction(Rule):
    def types(self, dtype: DType, requested: DType | None = None) -> tuple[DType, DType]:
        """The dtype that accumulates, and that of the result."""
        common = requested or self.convert(dtype)
        return arithmetic_dtype(common), self.result_for(common)


@record
class Table:
    join: Callable[[DType, DType], DType]
    # Operands of a lower tier change the dtype only if they are of a higher kind.
    tier: Callable[[Operand], int]
    rules: dict[str, Rule]


def _rules(*rows: tuple[str, Rule]) -> dict[str, Rule]:
    return {name: rule for names, rule in rows for name in names.split()}


_FLOATING = (
    "sqrt rsqrt cbrt exp exp2 expm1 log log2 log10 log1p logaddexp sin cos tan asin acos atan "
    "atan2 sinh cosh tanh asinh acosh atanh hypot copysign nextafter erf sigmoid silu gelu "
    "gelu_tanh deg2rad rad2deg fabs heaviside"
)
# Those that are not one scalar operation, which would refuse by itself.
_ONLY_REAL = (
    "floor",
    "ceil",
    "trunc",
    "fabs",
    "heaviside",
    "deg2rad",
    "rad2deg",
    "relu",
    "nextafter",
)
_COMMON = _rules(
    ("add multiply maximum minimum fmax fmin abs floor ceil trunc where relu", Elementwise()),
    ("subtract negative positive", Elementwise(bools=None)),
    ("bitwise_and bitwise_or bitwise_xor invert", Elementwise(floats=None)),
    ("less less_equal equal not_equal", Elementwise(result=BOOL)),
    ("signbit", Elementwise(_smallest_float, _smallest_float, result=BOOL)),
    ("max min", Reduction()),
    ("argmax argmin", Reduction(result=INT64)),
    ("count_nonzero", Reduction(INT64, INT64, INT64)),
)
NUMPY = Table(
    _join_numpy,
    lambda value: isinstance(value, Tensor),
    _COMMON
    | _rules(
        (f"{_FLOATING} rint", Elementwise(_smallest_float, _smallest_float)),
        ("divide", Elementwise(FLOAT64, FLOAT64)),
        ("floor_divide remainder fmod power square reciprocal", Elementwise(INT8)),
        ("left_shift right_shift", Elementwise(INT8, floats=None)),
        ("sign", Elementwise(bools=None)),
        ("round", Elementwise(FLOAT16)),
        ("sum prod cumsum cumprod", Reduction(INT64, _widest)),
        ("mean var norm logsumexp", Reduction(FLOAT64, FLOAT64)),
        ("all any", Reduction(result=BOOL)),
    ),
)
TORCH = Table(
    _join_torch,
    lambda value: isinstance(value, Tensor) and 1 + (value.ndim > 0),
    _COMMON
    | _rules(
        (f"{_FLOATING} divide reciprocal", Elementwise(_default_float, _default_float)),
        ("floor_divide remainder fmod round rint", Elementwise(bools=None)),
        ("left_shift right_shift", Elementwise(bools=None, floats=None)),
        ("sign power", Elementwise()),
        ("square", Elementwise(INT64)),
        ("sum prod cumsum cumprod", Reduction(INT64, INT64)),
        ("mean var norm", Reduction(None, None)),
        ("logsumexp", Reduction(_default_float, _default_float)),
        ("all any", Reduction(result=lambda dtype: UINT8 if dtype is UINT8 else BOOL)),
    ),
)
TABLES = {"numpy": NUMPY, "torch": TORCH}


def result_type(*operands: Operand) -> DType:
    """The dtype that tensors and Python numbers have in common."""
    table = TABLES[current().promotion]
    ordered = sorted(operands, key=table.tier, reverse=True)
    common, top = _dtype_of(ordered[0]), table.tier(ordered[0])
    for value in ordered[1:]:
        dtype = _dtype_of(value)
        if table.tier(value) == top:
            common = table.join(common, dtype)
        elif _RANKS[dtype.kind] > _RANKS[common.kind]:
            common, top = complex_of(common) if common.is_float else dtype, table.tier(value)
    return common


def elementwise_types(name: str, *operands: Operand) -> tuple[DType, DType]:
    rule = TABLES[current().promotion].rules[name]
    assert isinstance(rule, Elementwise)
    types = rule.types(operands)
    if types[0].is_complex and name in _ONLY_REAL:
        raise DTypeError("not defined for complex numbers; take the real part or abs first")
    return types


def reduction_types(name: str, dtype: DType, requested: DType | None = None) -> tuple[DType, DType]:
    rule = TABLES[current().promotion].rules[name]
    assert isinstance(rule, Reduction)
    return rule.types(dtype, requested)


def require_castable(source: DType, target: DType, casting: str = "same_kind") -> None:
    if casting != "same_kind":
        allowed = np.can_cast(source.numpy, target.numpy, casting)  # type: ignore[arg-type]
    elif current().promotion == "torch":
        allowed = _RANKS[source.kind] <= _RANKS[target.kind]
    else:
        allowed = "buifc".index(source.kind) <= "buifc".index(target.kind)
    if not allowed:
        raise DTypeError(
            f"cannot cast {source.numpy} to {target.numpy} under the rule {casting!r}; convert "
            "with astype, or make a new array (x = x + y)"
        )
