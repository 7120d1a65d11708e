"""A call of a library's compiled loop, as a function whose units are runs of its rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tdsl.ir.dtypes import INDEX, INT32, INT64
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import bitcast, cast, ceil_divide, load, maximum, minimum, where
from tdsl.ir.expr.expression import ONE, ZERO, Expr, axis, buffer, constant, symbol, variable
from tdsl.ir.graph.nodes import RowLoop
from tdsl.ir.loops.statements import Fail, Foreign, Function, If, Launch, Local, Store, View
from tdsl.schedule.vectors import Lanes, Statements, loop, store

_UNITS = 64  # are aimed at, whatever the threads, so that the bits do not depend on those
_UNIT_CYCLES = 1 << 17, 1 << 24  # enough to hide a call, and few enough for Ctrl-C
_LARGEST_POOLED = 64  # side of a matrix; for larger ones LAPACK may use threads of its own
_COPIED_LANES = 8
_INVALID = 8  # among NumPy's floating-point flags
_UNWRITTEN = {4: (INT32, 0x7F95_5A5A), 8: (INT64, 0x7FF5_5A5A_5A5A_5A5A)}  # signalling NaNs
_NO_MEMORY = Fail(MemoryError, "a library could not allocate its work space")


def launch_rows(rows: RowLoop, views: Sequence[View | Expr], name: str) -> Launch:
    """Those are the table of addresses, the operands and the results."""
    given: dict[Expr, Expr] = {}

    def parameter(value: Expr, stem: str) -> Expr:
        if value.is_constant:
            return value
        label = f"{stem}{len(given)}"
        is_buffer = value.op == "buffer"
        own = (
            buffer(label, value.dtype, value.value[1]) if is_buffer else symbol(label, value.dtype)
        )
        given[own] = value
        return own

    numbers = {
        x: buffer(f"number{k}", x.dtype, "local")
        for k, x in enumerate(views)
        if isinstance(x, Expr)
    }
    table, *arrays = [View(numbers[x], (), ()) if isinstance(x, Expr) else x for x in views]
    memory = dict.fromkeys(each.buffer for each in (table, *arrays))
    buffers = {each: each if each.is_local else parameter(each, "array") for each in memory}
    sizes = [arrays[k].shape[along] for k, along in rows.sizes]
    *outer, (length, steps) = _batch(rows, arrays)
    cycles = _cycles(rows, arrays, sizes)
    least, most = (ceil_divide(each, cycles) for each in _UNIT_CYCLES)
    wanted = ceil_divide(index.product([length, *(n for n, _ in outer)]), _UNITS)
    run = ceil_divide(maximum(minimum(wanted, most), least), rows.at_once) * rows.at_once
    if len(rows.cores[0]) > 1:
        run = where(reduce(maximum, sizes) > _LARGEST_POOLED, maximum(length, 1), run)
    runs = ceil_divide(length, run)

    unit = axis("unit", symbol("units", lowest=1))
    own_run, own_runs = parameter(run, "run"), parameter(runs, "runs")
    first, rest = unit % own_runs * own_run, unit // own_runs
    steps = [parameter(each, "step") for each in steps]
    offsets = [parameter(x.start, "start") + first * s for x, s in zip(arrays, steps, strict=True)]
    for extent, strides in reversed(outer):
        extent = parameter(extent, "extent")
        at, rest = rest % extent, rest // extent
        offsets = [x + at * parameter(s, "step") for x, s in zip(offsets, strides, strict=True)]
    count = minimum(own_run, parameter(length, "rows") - first)
    starts = [load(buffers[x.buffer], at) for x, at in zip(arrays, offsets, strict=True)]
    addresses = [cast(load(buffers[table.buffer], table.start + k), INDEX) for k in range(3)]
    sizes = [parameter(each, "size") for each in sizes]
    if rows.kind == "ufunc":
        inner = [
            parameter(each.strides[along], "stride") * each.buffer.dtype.bytes
            for each, core in zip(arrays, rows.cores, strict=True)
            for along in core
        ]
        body = _ufunc(rows, addresses, starts, count, steps, sizes, inner)
    else:
        body = _sort(rows.kind, addresses[0], starts, count, steps, sizes[0])
    stores = [Store(held, ZERO, parameter(value, "number")) for value, held in numbers.items()]
    local = tuple(Local(each, constant(64 * k)) for k, each in enumerate(numbers.values()))
    function = Function(name, tuple(given), unit, local, (*stores, *body))
    others = index.product(n for n, _ in outer)
    work = others * length * cycles
    return Launch(
        function,
        tuple(given.values()),
        others * runs,
        constant(64 * len(local)),
        work,
        is_kernel=False,
    )


def _batch(rows: RowLoop, arrays: Sequence[View]) -> list[tuple[Expr, list[Expr]]]:
    """The extent of each axis of the batch, and each array's stride. Those that run on are one."""
    own = [
        [k for k in range(len(each.shape)) if k not in core][: rows.batch_rank]
        for each, core in zip(arrays, rows.cores, strict=True)
    ]
    batch: list[tuple[Expr, list[Expr]]] = []
    for place in range(rows.batch_rank):
        length = maximum(arrays[-1].shape[own[-1][place]], 0)
        steps = [x.strides[k[place]] if k else ZERO for x, k in zip(arrays, own, strict=True)]
        if batch and batch[-1][1] == [each * length for each in steps]:
            batch[-1] = batch[-1][0] * length, steps
        elif length is not ONE:
            batch.append((length, steps))
    return batch or [(ONE, [ZERO] * len(arrays))]


def _cycles(rows: RowLoop, arrays: Sequence[View], sizes: Sequence[Expr]) -> Expr:
    """An estimate for one row. A matrix takes as many passes as it has columns."""
    shape = [arrays[0].shape[k] for k in rows.cores[0]]
    passes = shape[-1] + 64 if len(shape) > 1 else constant(16)
    return maximum(index.product([*shape[:-1], sizes[-1]]), 1) * passes


def _moved(element: Expr, distance: Expr) -> Expr:
    return load(element.buffer, element.offset + distance)


def _ufunc(
    rows: RowLoop,
    addresses: Sequence[Expr],
    starts: Sequence[Expr],
    count: Expr,
    steps: Sequence[Expr],
    sizes: Sequence[Expr],
    inner_steps: Sequence[Expr],
) -> Statements:
    function, data, take_flags = addresses
    outer_steps = [step * each.dtype.bytes for each, step in zip(starts, steps, strict=True)]
    words = tuple(starts), (count, *sizes), (*outer_steps, *inner_steps), data
    # A loop with no memory tells only Python, which a worker cannot ask. But it writes nothing.
    last = _moved(starts[-1], (count - 1) * steps[-1])
    bits, mark = _UNWRITTEN[last.dtype.bytes]
    unwritten = bitcast(minimum(cast(count, bits), 1) * constant(mark, bits), last.dtype)
    body: Statements = [
        *store(last, unwritten),
        Foreign(function, words),
        If(bitcast(last, bits).equals(constant(mark, bits)), (_NO_MEMORY,)),
    ]
    if rows.failure is None:
        return body
    flags = variable("flags", INT32)
    is_invalid = ~(flags & _INVALID).equals(0)
    check = If(is_invalid, (Fail(*rows.failure),))
    return [Foreign(take_flags, ()), *body, Foreign(take_flags, (), flags), check]


def _sort(
    kind: str,
    function: Expr,
    starts: Sequence[Expr],
    count: Expr,
    steps: Sequence[Expr],
    length: Expr,
) -> Statements:
    """NumPy's sorts work in place, on the values or on their positions."""
    row, at, status = axis("row", count), axis("at", length), variable("status", INT32)
    source, result = (_moved(x, row * step) for x, step in zip(starts, steps, strict=True))
    value = _moved(source, at) if kind == "sort" else cast(at, INT64)
    filled = Lanes.clipped(at, _COPIED_LANES).of([_moved(result, at), value])
    words = (result, length, ZERO) if kind == "sort" else (source, result, length, ZERO)
    body = [
        *loop(at, store(*filled), _COPIED_LANES),
        Foreign(function, words, status),
        If(status < 0, (_NO_MEMORY,)),
    ]
    return [If(length > 0, tuple(loop(row, body)))]
