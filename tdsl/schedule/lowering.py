"""From a plan to loops."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial, reduce

from tdsl.ir.expr.algebra import maximum, substitute, substitute_all
from tdsl.ir.expr.expression import ZERO, Expr, axis, make, postorder, symbol
from tdsl.ir.expr.index import bounds
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import Shape
from tdsl.ir.loops.statements import (
    Function,
    Launch,
    Local,
    LoopProgram,
    Result,
)
from tdsl.ir.loops.walk import defined_by, expressions, rewritten
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.context import Context
from tdsl.schedule.driver import lower_driver, share_temporaries
from tdsl.schedule.plan import Kernel, Plan, tile_count


def lower(plan: Plan, context: Context) -> LoopProgram:
    storage, resolve = plan.storage, context.sizes.resolve
    functions: dict[tuple[object, ...], list[tuple[Function, list[Expr]]]] = {}

    def launch(kernel: Kernel) -> Launch:
        names, key = _signature(kernel)
        polls = _has_long_units(kernel, context)
        function, first = _shared(kernel, polls, names, functions.setdefault((*key, polls), []))
        given = dict(zip(first, names, strict=True)) | _tile_arguments(kernel)
        arguments = tuple(resolve(given.get(each, each)) for each in function.parameters)
        scratch = scratch_bytes(kernel) * kernel.cores_in_scratch
        units, scratch, work = map(resolve, (kernel.units, scratch, kernel.cycles))
        return Launch(function, arguments, units, scratch, work)

    steps = lower_driver(plan, launch, context.sizes)
    return LoopProgram(
        plan.name,
        tuple(storage.arguments),
        tuple(storage.constants.items()),
        tuple(_result(each, shape, storage, context.sizes) for each, shape in storage.results),
        share_temporaries(steps, storage, context.sizes),
        tuple(steps),
        tuple(storage.packed.items()),
    )


def _result(held: Expr, shape: Shape, storage: Storage, sizes: Sizes) -> Result:
    strides = storage.result_strides.get(held, Layout.dense(shape).strides)
    return Result(held, tuple(map(sizes.resolve, shape)), tuple(map(sizes.resolve, strides)))


def scratch_bytes(kernel: Kernel) -> Expr:
    return substitute(reduce(maximum, kernel.scratch_offsets()[1], ZERO), _tile_arguments(kernel))


def _tile_arguments(kernel: Kernel) -> dict[Expr, Expr]:
    tiles = {each.tile: tile for each, tile in zip(kernel.grid, kernel.tiles, strict=True)}
    return (
        tiles
        | kernel.offsets
        | {tile_count(slot): count for slot, count in enumerate(kernel.counts)}
    )


def _signature(kernel: Kernel) -> tuple[list[Expr], tuple[object, ...]]:
    """A kernel's buffers and sizes, and a key that is equal if kernels differ only in those."""
    stages = [nest.stage for nest in kernel.nests]
    roots = [each for stage in stages for each in (*stage.expressions, *stage.axes, *stage.serial)]
    roots += [*(each.extent for each in kernel.grid), *kernel.local.values()]
    found, own = list(postorder(roots)), _tile_arguments(kernel)
    buffers = [expr for expr in found if expr.op == "buffer"]
    sizes = [e for e in found if e.op == "symbol" and not e.is_dynamic and e not in own]
    names = buffers + sizes
    neutral = {x: make(x.op, x.dtype, (), (f"${k}", x.value[1])) for k, x in enumerate(names)}
    shapes = [
        (s.kind, len(s.axes), len(s.serial), *((p.combiner, p.is_product) for p in s.parts))
        for s in stages
    ]
    grid = tuple(replace(each, extent=ZERO) for each in kernel.grid)
    return names, (grid, kernel.particulars(buffers), *shapes, *substitute_all(roots, neutral))


def _shared(
    kernel: Kernel, polls: bool, names: list[Expr], alike: list[tuple[Function, list[Expr]]]
) -> tuple[Function, list[Expr]]:
    """The kernel's function and the names that it uses: one of those `alike`, or a new one."""
    for function, first in alike:
        if all(a is b or a.op == "buffer" for a, b in zip(first, names, strict=True)):
            return function, first
    own = _lower_kernel(kernel, polls)
    # Other sizes may have led to another plan, so only the statements can tell.
    for function, first in alike[-2:] if not own.locals else ():
        values = dict(zip(names, first, strict=True))
        if tuple(rewritten(own.body, partial(substitute_all, values=values))) == function.body:
            return function, first
    alike.append((own, names))
    return own, names


def _has_long_units(kernel: Kernel, context: Context) -> bool:
    """Ctrl-C is noticed between units, which grow with the work only if their number cannot."""
    most_units = math.prod(bounds(each.extent)[1] for each in kernel.grid)
    most_units = kernel.units.value if kernel.units.is_constant else most_units
    if not most_units < 1 << 32 or kernel.cycles.is_dynamic:
        return False
    return context.sizes.prefer(kernel.cycles > int(most_units) * context.tuning.long_unit_cycles)


def _lower_kernel(kernel: Kernel, polls: bool) -> Function:
    unit = axis("unit", symbol("units", lowest=1))
    body = kernel.lower_unit(unit)
    local = tuple(Local(*pair) for pair in kernel.scratch_offsets()[0].items())
    roots, own = [*expressions(body), *(each.offset for each in local)], {unit, *defined_by(body)}
    parameters = [
        expr
        for expr in postorder(roots, own.__contains__)
        if expr.op == "symbol" or (expr.op == "buffer" and not expr.is_local)
    ]
    parameters.sort(key=lambda each: (each.op, each.name))
    return Function(
        kernel.name, tuple(parameters), unit, local, tuple(body), kernel.is_scalar, polls
    )
