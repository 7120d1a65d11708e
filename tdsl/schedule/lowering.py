"""From a plan to loops."""

from __future__ import annotations

from functools import reduce

from tdsl.ir.expr.algebra import load, maximum, substitute, substitute_all
from tdsl.ir.expr.expression import ZERO, Expr, axis, buffer, postorder, symbol
from tdsl.ir.loops.statements import (
    Comment,
    Fail,
    Function,
    If,
    Launch,
    Local,
    LoopProgram,
    Result,
    Statement,
    Temporary,
)
from tdsl.ir.loops.walk import expressions
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.context import Context
from tdsl.schedule.plan import Kernel, Plan, tile_count


def lower(plan: Plan, context: Context) -> LoopProgram:
    storage, resolve = plan.storage, context.sizes.resolve
    steps: list[Statement] = []
    functions: dict[tuple[object, ...], tuple[Function, list[Expr]]] = {}
    for kernel in plan.kernels:
        buffers, key = _signature(kernel)
        if key not in functions:
            functions[key] = _lower_kernel(kernel), buffers
        function, first_buffers = functions[key]
        given = dict(zip(first_buffers, buffers, strict=True)) | _tile_arguments(kernel)
        arguments = tuple(resolve(given.get(each, each)) for each in function.parameters)
        sizes = map(resolve, (kernel.units, scratch_bytes(kernel), kernel.cycles))
        steps.append(Launch(function, arguments, *sizes))
        for flag in (each for stage in kernel.group.members for each in stage.written):
            if check := storage.checks.get(flag):
                steps.append(If(load(flag, ZERO), (Fail(check.error, check.message),)))
    return LoopProgram(
        plan.name,
        tuple(storage.arguments),
        tuple(storage.constants.items()),
        tuple(
            Result(each, shape, storage.result_strides.get(each, Layout.dense(shape).strides))
            for each, shape in storage.results
        ),
        _share_temporaries(steps, storage, context),
        tuple(steps),
        tuple(storage.packed.items()),
    )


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


def _lower_kernel(kernel: Kernel) -> Function:
    unit = axis("unit", symbol("units", lowest=1))
    body = kernel.locate(unit)
    for nest in kernel.nests:
        body += [Comment(f"{nest.stage.name}: {nest.describe()}"), *kernel.lower_nest(nest)]
    local = tuple(Local(*pair) for pair in kernel.scratch_offsets()[0].items())
    roots = [*expressions(body), *(each.offset for each in local)]
    parameters = [
        expr
        for expr in postorder(roots, lambda expr: expr is unit)
        if expr.op == "symbol" or (expr.op == "buffer" and not expr.is_local)
    ]
    parameters.sort(key=lambda each: (each.op, each.name))
    return Function(kernel.name, tuple(parameters), unit, local, tuple(body))


def _share_temporaries(
    steps: list[Statement], storage: Storage, context: Context
) -> tuple[Temporary, ...]:
    """Let a buffer take over the memory of one that is dead, of the same size if there is one."""
    permanent = {*storage.arguments, *storage.constants, *dict(storage.results)}
    names = (
        dict.fromkeys(postorder(e for e in expressions([s]) if e.op in ("buffer", "load")))
        for s in steps
    )
    uses = [
        [each for each in used if each.op == "buffer" and each not in permanent] for used in names
    ]
    last_use = {each: number for number, used in enumerate(uses) for each in used}
    blocks: list[dict[Expr, Expr]] = []  # the bytes of each buffer that takes a turn in it
    homes: dict[Expr, dict[Expr, Expr]] = {}
    free: list[dict[Expr, Expr]] = []
    for number, used in enumerate(uses):
        for each in used:
            if each in homes:
                continue
            size = context.sizes.resolve(storage.layouts[each].size) * each.dtype.bytes
            if not free:
                blocks.append({})
                free.append(blocks[-1])
            best = max(range(len(free)), key=lambda k: (size in free[k].values(), k))
            homes[each] = free.pop(best)
            homes[each][each] = size
        free += [homes[each] for each in used if last_use[each] == number]
    return tuple(
        Temporary(tuple(block), reduce(maximum, dict.fromkeys(block.values()))) for block in blocks
    )
