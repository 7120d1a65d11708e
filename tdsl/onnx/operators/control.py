"""Branches and loops, which become the compiler's own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import tdsl
from tdsl import Tensor
from tdsl.lang.control import branches, sequences
from tdsl.lang.control.lists import GrowingList
from tdsl.lang.control.loops import Looping
from tdsl.lang.control.places import NO_VARIABLES, Holder
from tdsl.lang.tracer.context import user_source
from tdsl.onnx.extents import as_vector, numbers_in
from tdsl.onnx.narrow import Narrow
from tdsl.onnx.operators.table import Absent, Value, operator


def _own(value: Any) -> Any:
    """A value as a new tensor, so that no region has to track which arrays are views of which."""
    if isinstance(value, tuple):
        return tuple(map(_own, value))
    return value if value is None or isinstance(value, Narrow) else tdsl.array(value)


@operator("If")
def choose(condition: Value, *, then_branch: Any, else_branch: Any) -> Any:
    (holds,) = numbers_in(condition)
    if type(holds) is bool:
        return then_branch() if holds else else_branch()
    results = branches.choose(holds, lambda: _own(then_branch()), lambda: _own(else_branch()))
    return _own(results)  # which raises here if the two sides do not agree


class _State(Holder):
    def __init__(self, carried: Any, going: Any) -> None:
        self.carried, self.going = carried, going


@operator("Loop")
def loop(trips: Value = None, going: Value = None, *initial: Value, body: Any) -> Any:
    state = _State(_own(initial), going is None or numbers_in(going)[0])
    rows = GrowingList([], user_source())
    has_rows = body.outputs > 1 + len(initial)

    def trip(counter: Any) -> branches.Jump:
        position = as_vector([counter]).reshape(())
        more, *results = body(position, np.array(True), *_own(state.carried), trip=counter)
        state.carried = _own(tuple(results[: len(initial)]))
        if has_rows:
            rows.append(_own(tuple(results[len(initial) :])))
        leaves = going is not None and branches.negate(numbers_in(more)[0])
        return branches.Jump(leaves, leaves, False, None)

    limit = (1 << 60) if trips is None else numbers_in(trips)[0]
    looping = Looping(trip, sequences.indexed(sequences.ITERATED[range](limit)), None, NO_VARIABLES)
    looping.progress.going = state.going
    looping.run(may_be_short=False)
    stacked = rows.stacked() if has_rows else ()
    if isinstance(stacked, Tensor):  # no trip was traced
        stacked = [stacked.astype(tdsl.float32)] * (body.outputs - 1 - len(initial))
    return *_own(state.carried), *stacked


def _turned(xs: Sequence[Any], directions: Any) -> list[Any]:
    return [x[::-1] if directions and directions[k] else x for k, x in enumerate(xs)]


@operator("Scan")
def scan(
    *inputs: Tensor,
    body: Any,
    num_scan_inputs: int,
    scan_input_axes: Any = None,
    scan_input_directions: Any = None,
    scan_output_axes: Any = None,
    scan_output_directions: Any = None,
) -> Any:
    count = len(inputs) - num_scan_inputs
    axes = scan_input_axes or [0] * num_scan_inputs
    xs = [tdsl.moveaxis(x, axis, 0) for x, axis in zip(inputs[count:], axes, strict=True)]

    def step(carried: Any, items: Any) -> Any:
        results = _own(body(*carried, *items[1:], trip=items[0]))
        return results[:count], results[count:]

    items = (tdsl.arange(xs[0].shape[0]), *_turned(xs, scan_input_directions))
    carried, ys = tdsl.scan(step, _own(inputs[:count]), items)
    ys, axes = _turned(ys, scan_output_directions), scan_output_axes or [0] * len(ys)
    return *carried, *[tdsl.moveaxis(y, 0, axis) for y, axis in zip(ys, axes, strict=True)]


@operator("tdsl.BatchedScan")
def batched_scan(
    lengths: Absent, *inputs: Tensor, body: Any, num_scan_inputs: int, directions: Any = None
) -> Any:
    """Scan of opset 8, where every input and output has a batch axis first."""

    def each(_: None, items: Any) -> Any:
        options = {"num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
        return None, scan(*items, body=body, **options)

    return tdsl.scan(each, None, inputs)[1]
