"""Products of small integers, in the form that the processor's dot instructions take.

Zero points and scales move out of the sum, by algebra that is exact modulo 2 ** 32:

    sum((a - x) * (b - y)) = sum(a * b) - y * sum(a) - x * (sum(b) - n * y)

An operand whose sign does not suit the instruction is shifted by 128, and its zero point with it.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from tdsl.ir.dtypes import FLOAT32, FLOAT64, INDEX, INT32, DType
from tdsl.ir.expr.algebra import cast, where
from tdsl.ir.expr.dots import dots_of
from tdsl.ir.expr.expression import Expr, constant
from tdsl.ir.stages.stage import Kind, Stage, accesses, volume
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.context import Context
from tdsl.schedule.contraction import find_contraction
from tdsl.schedule.cpu.weights import constant_sums
from tdsl.schedule.vectors import widest_element

_NONE = constant(0, INT32)


class _Operand(NamedTuple):
    """`(core - zero) * scales`, of which only the core varies along the sum."""

    core: Expr
    zero: Expr  # an int32
    scales: tuple[Expr, ...]
    largest: float  # that `abs(core - zero)` can be

    def shift_for(self, dtype: DType) -> int | None:
        """What to take from the core so that it fits `dtype`."""
        low, high = _range(self.core)
        shift = 0 if dtype.lowest <= low and high <= dtype.highest else low - dtype.lowest
        return int(shift) if high - shift <= dtype.highest else None


def narrow_products(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    return [new for stage in stages for new in _narrowed(stage, storage, context) or [stage]]


def _narrowed(stage: Stage, storage: Storage, context: Context) -> list[Stage] | None:
    part, value, terms = stage.parts[0], stage.values[0], volume(stage.serial)
    if stage.kind is not Kind.REDUCE or len(stage.parts) > 1 or not part.is_sum:
        return None
    if value.op != "multiply" or any(map(stage.is_ragged, stage.axes)) or terms.is_dynamic:
        return None
    left, right = (_operand(each, stage.serial) for each in value.args)
    if left is None or right is None or not (part.is_product or find_contraction(stage)):
        return None
    choices = list(_choices(left, right, stage, storage, context))
    if not choices or not context.sizes.prefer(stage.points >= context.tuning.small_work):
        return None
    if value.dtype.bits > 32 or value.dtype.is_float:  # then the sum may not wrap
        most = int(INT32.highest // max(left.largest * right.largest, 1))
        if not context.sizes.decide(terms <= most):
            return None
    _, *operands = min(choices, key=lambda choice: choice[0])
    new: list[Stage] = []

    def axes_of(term: Expr) -> list[Expr]:
        return [each for each in stage.axes if each in term.free]

    def total(term: Expr) -> Expr:
        if (known := constant_sums(term, axes_of(term), stage.serial, storage)) is not None:
            return known
        target = storage.new_target(INT32, axes_of(term))
        summed = replace(part, targets=(target,), values=(term,), is_product=True)
        new.append(replace(stage, axes=tuple(axes_of(term)), parts=(summed,)))
        return target

    def widened(core: Expr) -> Expr:
        if widest_element([core]) > INT32.bytes:  # it would halve the lanes of the product
            axes = [each for each in (*stage.axes, *stage.serial) if each in core.free]
            new.append(Stage.map(storage.new_target(core.dtype, axes), core, stage.sources))
            core = new[-1].targets[0]
        return cast(core, INT32)

    (a, x), (b, y) = ((widened(each.core), each.zero) for each in operands)
    excess = [] if y is _NONE else [y * total(a)]
    if x is not _NONE:
        excess.append(x * (total(b) if y is _NONE else total(b) - cast(terms, INT32) * y))
    (target,), scales = part.targets, left.scales + right.scales
    if not excess and not scales and target.dtype is INT32:
        return [*new, replace(stage, parts=(replace(part, values=(a * b,), is_product=True),))]
    result = reduce(operator.sub, excess, total(a * b))
    if scales:  # in float64, where the product of two scales neither overflows nor underflows
        result = cast(result, FLOAT64) * reduce(operator.mul, (cast(s, FLOAT64) for s in scales))
    last = replace(part, values=(cast(result, target.dtype),), combiner=None, is_product=False)
    return [*new, Stage(Kind.MAP, stage.axes, (), (last,), stage.sources)]


def _choices(
    left: _Operand, right: _Operand, stage: Stage, storage: Storage, context: Context
) -> Iterator[tuple[tuple[int, int], _Operand, _Operand]]:
    """The operands as each instruction would take them, after a rank that is lower for better."""

    def price_of_shift(shifted: _Operand, other: _Operand) -> int:
        """It takes the sums of the other operand, which are known if that is constant."""
        reads = [each.buffer in storage.constants for each in accesses([other.core])]
        own = volume([each for each in stage.axes if each in other.core.free])
        is_free = all(reads) or shifted.zero is not _NONE
        return 1 if is_free else 1 + int(context.sizes.hint(own))

    for each in dots_of(context.processor):
        for dtypes in ((each.first, each.second), (each.second, each.first)):
            operands, price = [], 0
            for this, other, dtype in zip((left, right), (right, left), dtypes, strict=True):
                if (shift := this.shift_for(dtype)) is None:
                    break
                core = cast(this.core, dtype)
                core = core - shift if shift else core
                zero = this.zero - shift if shift else this.zero
                operands.append(this._replace(core=core, zero=zero))
                price += price_of_shift(this, other) if shift else 0
            else:
                yield (-each.terms, price), operands[0], operands[1]


def _operand(value: Expr, serial: tuple[Expr, ...]) -> _Operand | None:
    def is_fixed(expr: Expr) -> bool:
        return expr.free.isdisjoint(serial)

    if is_fixed(value):
        return None
    if value.op == "multiply" and value.dtype is FLOAT32:
        steps, scale = sorted(value.args, key=is_fixed)
        found = _operand(steps, serial) if is_fixed(scale) else None
        return found and found._replace(scales=(*found.scales, scale))
    if value.op == "where" and value.args[2].is_constant and value.args[2].value == 0:
        # Padding, which holds the zero point once that is no longer subtracted.
        found = _operand(value.args[1], serial)
        if found and found.zero is not _NONE and not found.scales:
            low, high = _range(found.zero)
            if found.core.dtype.lowest <= low and high <= found.core.dtype.highest:
                fill = cast(found.zero, found.core.dtype)
                return found._replace(core=where(value.args[0], found.core, fill))
    value, zero = _uncast(value), _NONE
    largest = max(map(abs, _range(value)))
    if value.op == "subtract" and is_fixed(value.args[1]) and _exact_range(value):
        value, zero = _uncast(value.args[0]), cast(_uncast(value.args[1]), INT32)
    if value.dtype.is_float or value.dtype is INDEX or not accesses([value]):
        return None
    return _Operand(value, zero, (), largest)


def _uncast(value: Expr) -> Expr:
    """Without the conversions around it that change no number."""
    while value.op == "cast" and _exact_range(value):
        value = value.args[0]
    return value


def _range(value: Expr) -> tuple[float, float]:
    """Finite only for whole numbers."""
    return _exact_range(value) or (value.dtype.lowest, value.dtype.highest)


def _exact_range(value: Expr) -> tuple[float, float] | None:
    """The range of an operation that is sure neither to wrap nor to round."""
    op, dtype, args = value.op, value.dtype, value.args
    if op == "constant":
        return (value.value, value.value) if float(value.value).is_integer() else None
    if op == "cast":
        low, high = _range(args[0])
    elif op in ("add", "subtract", "where"):
        (a, b), (c, d) = map(_range, args[-2:])
        ranges = {"add": (a + c, b + d), "subtract": (a - d, b - c)}
        low, high = ranges.get(op) or (min(a, c), max(b, d))
    elif op == "bitwise_and" and args[1].is_constant and args[1].value >= 0:
        low, high = 0, args[1].value
    elif op == "right_shift" and args[1].is_constant and args[1].value >= 0:
        low, high = (int(each) >> args[1].value for each in _range(args[0]))
    else:
        return None
    if dtype.is_float:
        is_exact = max(-low, high) <= (1 << 24 if dtype.bytes > 2 else 1 << 8)
    else:
        is_exact = dtype.lowest <= low and high <= dtype.highest
    return (low, high) if is_exact else None
