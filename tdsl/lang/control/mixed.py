"""Scalars whose type depends on the path taken, as after `v = 0 if c else x[i]`.

One dtype cannot stand for both: `v - 1` is -1 on one path and may wrap on the other. So such a
scalar is passed on in a dtype that holds every *case*, with a bool for each case.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from tdsl.ir.dtypes import BOOL, COMPLEX128, FLOAT64, INDEX, INT64, DType
from tdsl.ir.expr.expression import FALSE, TRUE, Expr, constant
from tdsl.ir.records import record
from tdsl.lang.control.outlines import Array, Leaf, Number, Outline, Same, example, opened
from tdsl.lang.numpy.promotion import result_type
from tdsl.lang.tracer import dynamic
from tdsl.lang.tracer.context import current
from tdsl.lang.tracer.primitives import as_tensor, cast, parts
from tdsl.lang.tracer.tensor import Tensor

# These compute as Python's numbers do, so a number may become one of them.
_LIKE_PYTHON = (BOOL, INT64, FLOAT64, COMPLEX128)


@record(eq=False)
class Mixed(Array):
    """Its leaves: the value in `dtype`, the bools, and the bits of an integer that it rounds."""

    cases: tuple[Outline, ...] = ()  # constants, Numbers and Arrays; the widest is last

    @property
    def keeps_bits(self) -> bool:
        return self.dtype.is_inexact and any(map(_is_long_integer, self.cases))

    def leaves(self, value: Any) -> list[Leaf]:
        if type(value) is MixedScalar:
            return self.converted(value.outline, value.leaves)
        own: Any = opened(Same(value))
        return self.converted(own, [as_tensor(value, dynamic.stored_dtype(own.dtype))])

    def converted(self, old: Outline, leaves: Sequence[Any]) -> list[Leaf]:
        """From the leaves of an outline that this one covers. They may be arrays of them."""
        cases, is_exact = cases_of(old), not getattr(old, "keeps_bits", False)
        flags = dict(zip(map(type_of, cases), leaves[1:] or [TRUE], strict=False))
        made = [cast(leaves[0], self.dtype), *(flags.get(type_of(c), FALSE) for c in self.cases)]
        if self.keeps_bits:
            made.append(_narrowed(leaves[0], INT64) if is_exact else leaves[-1])
        return made

    def blanks(self) -> list[Leaf]:
        return self.leaves(example(self))

    def payload(self, case: Outline, leaves: Sequence[Any]) -> Tensor:
        """The value in the dtype of a case, which means something only where that is the one."""
        dtype = dynamic.stored_dtype(type_of(case)[1])
        return _narrowed(leaves[-1 if self.keeps_bits and dtype.is_integer else 0], dtype)

    def unpack(self, leaves: Iterator[Leaf]) -> Any:
        merged: Any = next(leaves)
        flags = [next(leaves) for _ in self.cases]
        flags = [each if isinstance(each, Expr) else dynamic.from_node(each.node) for each in flags]
        scalar = MixedScalar(self, [merged, *flags, *([next(leaves)] if self.keeps_bits else [])])
        for case, flag in scalar.flags:
            if dynamic.is_certain(flag, may_guard=False):
                return scalar.value_in(case)
        return scalar


class MixedScalar(Tensor):
    """To code that needs only its value, it is a tensor of the dtype that holds every case."""

    intercept: ClassVar[Callable[..., Any]]  # `splitting` sets it, and attaches the operators

    def __init__(self, outline: Mixed, leaves: list[Any]) -> None:
        super().__init__(leaves[0].node)
        self.outline, self.leaves = outline, leaves
        self.flags: list[tuple[Outline, Expr]] = list(zip(outline.cases, leaves[1:], strict=False))
        current().intercept = MixedScalar.intercept

    def value_in(self, case: Outline) -> Any:
        if type(case) is Same:
            return case.value
        return case.unpack(iter([self.outline.payload(case, self.leaves)]))


def cases_of(outline: Any) -> tuple[Outline, ...]:
    """Of a scalar. Only a Python constant stays itself."""
    if type(outline) is Same and type(outline.value) not in (bool, int, float):
        outline = opened(outline)
    return outline.cases if type(outline) is Mixed else (outline,)


def type_of(case: Outline) -> tuple[bool, DType]:
    """Whether it is NumPy's, and its dtype."""
    outline: Any = opened(case)
    return isinstance(outline, Array), outline.dtype


def mixture(cases: Sequence[Outline]) -> Mixed | None:
    """The outline for scalars of different types, or None if one of those types serves for all."""
    ordered = sorted(cases, key=lambda case: (type_of(case)[0], type_of(case)[1].bytes))
    with current().promoting("numpy"):
        dtype = result_type(*[example(opened(case)) for case in cases])  # type: ignore[arg-type]
    if not all(holds(dtype, case) for case in cases):
        dtype = strong_dtype(cases)
    mixed = Mixed((), dtype, cases=tuple(ordered))
    is_narrow = any(type(case) is Array and case.dtype not in _LIKE_PYTHON for case in cases)
    return mixed if is_narrow or mixed.keeps_bits else None


def strong_dtype(cases: Sequence[Outline]) -> DType:
    """That of an array made from one of each."""
    arrays = [Array((), dynamic.stored_dtype(type_of(case)[1])) for case in cases]
    with current().promoting("numpy"):
        return result_type(*map(example, arrays))


def holds(dtype: DType, case: Outline) -> bool:
    """Whether a Python number keeps its value in a dtype that it promotes to."""
    own, dtype = opened(case), dtype.part if dtype.is_complex else dtype
    if not isinstance(own, Number) or own.dtype is BOOL:
        return True
    if dtype.is_integer:
        return (
            own.dtype is INDEX
            and dtype.lowest <= own.interval[0] <= own.interval[1] <= dtype.highest
        )
    if type(case) is Same:
        return bool(constant(case.value, dtype).value == case.value or case.value != case.value)
    return dtype is FLOAT64


def _is_long_integer(case: Outline) -> bool:
    return type(case) is Array and case.dtype.is_integer and case.dtype.bytes == 8


def _narrowed(x: Tensor, dtype: DType) -> Tensor:
    return cast(parts(x)[0] if x.element.is_complex and not dtype.is_complex else x, dtype)
