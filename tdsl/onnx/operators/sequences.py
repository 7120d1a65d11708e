"""Sequences and optional values. They exist only while tracing, as tuples and None."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

import tdsl
from tdsl import Tensor
from tdsl.lang.tracer.symbolic import is_dynamic
from tdsl.onnx.extents import numbers_in
from tdsl.onnx.operators.table import Deciding, Numbers, Value, operator


def _place(position: Numbers, length: int, room: int = 0) -> int:
    at = int(position[0])
    if not -length <= at < length + room:
        raise tdsl.BoundsError(f"position {at} is outside a sequence of {length} tensors")
    return at + length if at < 0 else at


@operator("SequenceConstruct")
def construct(*items: Tensor) -> Any:
    return [items]


@operator("SequenceEmpty")
def empty(*, dtype: Any = None) -> Any:
    return [()]


@operator("SequenceLength", inputs_read=0)
def length_of(items: Value) -> Any:
    return np.array(len(items), np.int64)


@operator("SequenceAt")
def item_at(items: Value, position: Numbers) -> Any:
    if is_dynamic(position[0]):
        return tdsl.stack(items)[position[0]]
    return items[_place(position, len(items))]


@operator("SequenceInsert")
def insert(items: Value, x: Tensor, position: Numbers | None = None) -> Any:
    at = _place(position or [len(items)], len(items), room=1)
    return [(*items[:at], x, *items[at:])]


@operator("SequenceErase")
def erase(items: Value, position: Numbers | None = None) -> Any:
    at = _place(position or [-1], len(items))
    return [(*items[:at], *items[at + 1 :])]


@operator("SequenceMap")
def map_over(*inputs: Value, body: Any) -> Any:
    results = [
        body(*[x[k] if isinstance(x, tuple) else x for x in inputs], trip=k)
        for k in range(len(inputs[0]))
    ]
    return [tuple(each[k] for each in results) for k in range(body.outputs)]


@operator("ConcatFromSequence")
def concat(items: Value, *, axis: int, new_axis: int = 0) -> Any:
    return (tdsl.stack if new_axis else tdsl.concat)(items, axis)


@operator("SplitToSequence")
def split(x: Tensor, split: Deciding | None = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    if split is None and not keepdims:
        return [tuple(tdsl.unstack(x, axis=axis))]
    lengths = [1] if split is None else numbers_in(split)
    if split is None or not split.ndim:
        cuts = list(range(int(lengths[0]), int(x.shape[axis]), int(lengths[0])))
    elif sum(lengths) == x.shape[axis]:
        cuts = list(itertools.accumulate(lengths[:-1]))
    else:
        raise tdsl.ShapeError(f"parts of {lengths} do not make up {x.shape[axis]} elements")
    return [tuple(tdsl.split(x, cuts, axis)) if x.shape[axis] else ()]


@operator("Optional")
def optional(value: Value = None, *, type: Any = None) -> Any:
    return [value]


@operator("OptionalHasElement", inputs_read=0)
def has_element(value: Value = None) -> Any:
    return np.array(value is not None)


@operator("OptionalGetElement")
def element_of(value: Value) -> Any:
    if value is None:
        raise tdsl.TraceError("the optional value is absent")
    return [value]
