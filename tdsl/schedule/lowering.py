"""From a plan to loops."""

from __future__ import annotations

import math
from functools import reduce

from tdsl.ir.expr.algebra import maximum, substitute, substitute_all
from tdsl.ir.expr.expression import ZERO, Expr, axis, buffer, postorder, symbol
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
from tdsl.ir.loops.walk import defined_by, expressions
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.context import Context
from tdsl.schedule.driver import lower_driver, share_temporaries
from tdsl.schedule.plan import Kernel, Plan, tile_count


def lower(plan: Plan, context: Context) -> LoopProgram:
    storage, resolve = plan.storage, context.sizes.resolve
    functions: dict[tuple[object, ...], tuple[Function, list[Expr]]] = {}

    def launch(kernel: Kernel) -> Launch:
        buffers, key = _signature(kernel)
        polls = _has_long_units(kernel, context)
        key += (polls,)
        if key not in functions:
            functions[key] = _lower_kernel(kernel, polls), buffers
        function, first_buffers = functions[key]
        given = dict(zip(first_buffers, buffers, strict=True)) | _tile_arguments(kernel)
        arguments = tuple(resolve(given.get(each, each)) for each in function.parameters)
        sizes = map(resolve, (kernel.units, scratch_bytes(kernel), kernel.cycles))
        return Launch(function, arguments, *sizes)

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
    """A kernel's buffers, and a key that is equal for kernels that differ only in those."""
    roots = [each for nest in kernel.nests for each in nest.stage.expressions]
    buffers = [expr for expr in postorder(roots) if expr.op == "buffer"]
    neutral = {each: buffer(f"${k}", each.dtype, each.value[1]) for k, each in enumerate(buffers)}
    shapes = [
        (
            nest.stage.kind,
            nest.stage.axes,
            nest.stage.serial,
            *((p.combiner, p.is_product) for p in nest.stage.parts),
        )
        for nest in kernel.nests
    ]
    shared = kernel.grid, kernel.particulars(buffers), *kernel.local.values()
    return buffers, (*shared, *shapes, *substitute_all(roots, neutral))


def _has_long_units(kernel: Kernel, context: Context) -> bool:
    """Ctrl-C is noticed between units, which grow with the work only if their number cannot."""
    most_units = math.prod(bounds(each.extent)[1] for each in kernel.grid)
    if not most_units < 1 << 32 or kernel.cycles.is_dynamic:
        return False
    return context.sizes.prefer(kernel.cycles > int(most_units) * context.tuning.long_unit_cycles)


def _lower_kernel(kernel: Kernel, polls: bool) -> Function:
    unit = axis("unit", symbol("units", lowest=1))
    body = [*kernel.locate(unit), *kernel.lower_body()]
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
