"""One outline for the values of two, or the reason why there is none."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from tdsl.ir.dtypes import INDEX, DType
from tdsl.ir.expr.expression import constant
from tdsl.lang.control.mixed import Mixed, cases_of, mixture, type_of
from tdsl.lang.control.outlines import (
    ABSENT,
    Array,
    Bounded,
    Meeting,
    Nest,
    Number,
    Optional,
    Outline,
    Same,
    Unusable,
    example,
    is_array,
    is_usable,
    opened,
)
from tdsl.lang.control.places import UNBOUND
from tdsl.lang.numpy.promotion import result_type
from tdsl.lang.tracer import shapes
from tdsl.lang.tracer.symbolic import Symbolic

CONVERTED = "the first value was converted"
ROUNDED = "a value changed in being converted"


def _is_same(left: Any, right: Any) -> bool:
    kind = type(left)
    if left is right or kind is not type(right):
        return left is right
    if kind is Symbolic:
        return left.expr is right.expr
    is_immutable = issubclass(kind, int | float | complex | str | bytes | np.generic)
    return is_immutable and pickle.dumps(left) == pickle.dumps(right)


def join(first: Outline, second: Outline, meeting: Meeting) -> Outline:
    """An outline for the values of both, which is `first` itself if that covers `second`."""
    for each in (first, second):
        if not is_usable(each):
            return each
    joined = _join(first, second, meeting)
    if joined is not None:
        return joined
    when = "before a trip and {} after it" if meeting.is_loop else "on one side and {} on the other"
    reason = (
        f"{meeting.name} is {_described(first)} {when.format(_described(second))}. Only numbers, "
        "arrays of one shape and dtype, and tuples, lists and dicts of them may differ"
    )
    return Same(Unusable(reason, meeting.site))


def _join(first: Outline, second: Outline, meeting: Meeting) -> Outline | None:
    values = [each.value if type(each) is Same else each for each in (first, second)]
    if _is_same(*values) or values[1] is ABSENT:
        return first
    if values[0] is ABSENT:
        return second
    if any(type(each) is Optional or each is None or each is UNBOUND for each in values):
        return _join_optional(first, second, meeting)
    a, b = opened(first, meeting.site), opened(second, meeting.site)
    if a is None or b is None:
        return None
    may_mix = _is_scalar(a) and _is_scalar(b) and complex not in map(type, values)
    if may_mix and (mixed := _join_mixed(first, second, meeting)):
        return mixed
    a, b = (Array((), each.dtype) if type(each) is Mixed else each for each in (a, b))
    if isinstance(a, Array) and isinstance(b, Array) and type(a) is not type(b):
        return a.join(b, meeting) if type(a) is Bounded else b.join(a, meeting)
    if isinstance(a, Nest) and isinstance(b, Nest):
        return _join_nests(a, b, meeting)
    joined = a.join(b, meeting) if type(a) is type(b) else None
    if isinstance(a, Number | Array) and isinstance(b, Number | Array):
        if type(a) is not type(b) and not getattr(a, "shape", ()) and not getattr(b, "shape", ()):
            dtype = result_type(example(a), example(b))
            joined = a if type(a) is Array and a.dtype is dtype else Array((), dtype)
        if isinstance(joined, Number | Array):
            if (type(a), a.dtype) != (type(joined), joined.dtype):
                meeting.notes.add(CONVERTED if _survives(values[0], joined.dtype) else ROUNDED)
            if b.dtype.is_float != joined.dtype.is_float:
                meeting.notes.add(ROUNDED)
    return joined


def _is_scalar(outline: Outline) -> bool:
    is_numpys = isinstance(outline, Array) and not (outline.shape or outline.is_0d_array)
    return is_numpys or isinstance(outline, Number)


def _join_mixed(first: Outline, second: Outline, meeting: Meeting) -> Outline | None:
    """For two scalars, unless one type serves for both."""
    before, after = ({type_of(case): case for case in cases_of(x)} for x in (first, second))
    if len(before | after) == 1:
        return None
    cases = after | {k: join(case, after.get(k, case), meeting) for k, case in before.items()}
    if cases == before:
        return opened(first)
    mixed = mixture(list(cases.values()))
    if mixed and len(before) == len(after) == 1:
        is_widened = mixed.keeps_bits or (True, mixed.dtype) not in after
        meeting.notes.add(ROUNDED if is_widened else CONVERTED)
    return mixed


def _join_nests(first: Nest, second: Nest, meeting: Meeting) -> Outline | None:
    # The order of a dict's keys shows when it is iterated; that of an object's fields does not.
    arranged = tuple if first.kind is dict else set
    if first.kind is not second.kind or arranged(first.keys) != arranged(second.keys):
        return None
    others = dict(zip(second.keys, second.items, strict=True))
    items: list[Any] = [
        _join(a, others[k], meeting) for k, a in zip(first.keys, first.items, strict=True)
    ]
    if any(item is None or isinstance(item, Optional) for item in items):
        return None
    shared = {id(each): each for each in (*first.shared, *second.shared)}
    if items == list(first.items) and (first.shared or not shared):
        return first
    return Nest(
        first.kind, first.like, first.keys, tuple(items), tuple(shared.values()), meeting.site
    )


def _survives(value: Any, dtype: DType) -> bool:
    """Whether a scalar is sure to keep its value in another dtype."""
    if type(value) in (bool, int, float) and dtype is not INDEX:
        return dtype.lowest <= value <= dtype.highest and constant(value, dtype).value == value
    return is_array(value) or dtype.bytes == 8


def _join_optional(first: Outline, second: Outline, meeting: Meeting) -> Outline | None:
    presents, missing = [], []
    for each in (first, second):
        if type(each) is Optional:
            presents.append(each.present)
            missing.append(each.otherwise)
        elif type(each) is Same and (each.value is None or each.value is UNBOUND):
            missing.append(each.value)
        else:
            presents.append(each)
    if not presents:
        return Optional(Same(None), UNBOUND, meeting.name, meeting.site)
    present = presents[0] if len(presents) == 1 else _join(presents[0], presents[1], meeting)
    if present is None or type(present) is Optional or missing[0] is not missing[-1]:
        is_covered = type(first) is Optional and type(first.present) is Same
        return first if is_covered and not presents[1:] and first.present.value is None else None  # type: ignore[attr-defined]
    if type(first) is Optional and present is first.present:
        return first
    return Optional(present, missing[0], meeting.name, meeting.site)


def _described(outline: Outline) -> str:
    outline = opened(outline) or outline
    if isinstance(outline, Array):
        shape = f"array of shape {shapes.describe(outline.shape)}" if outline.shape else "scalar"
        if any(length.is_dynamic for length in outline.shape):
            shape = "array of a shape that is known only as the op runs"
        return f"{'an' if outline.dtype.kind == 'i' else 'a'} {outline.dtype.numpy} {shape}"
    if isinstance(outline, Nest) and outline.kind is dict:
        items = zip(outline.keys, map(_described, outline.items), strict=True)
        return f"a dict ({', '.join(f'{key!r}: {item}' for key, item in items)})"
    if isinstance(outline, Nest):
        return f"a {outline.kind.__name__} ({', '.join(map(_described, outline.items))})"
    if isinstance(outline, Number):
        return "a number"
    if isinstance(outline, Optional):
        return _described(outline.present)
    value = getattr(outline, "value", [])
    if value is None or value is UNBOUND:
        return "None" if value is None else "unassigned"
    return f"the string {value!r}" if type(value) is str else f"a {value.__class__.__name__}"
