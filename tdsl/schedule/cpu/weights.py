"""Constant operands of contractions, which are packed or summed once instead of in every call."""

from __future__ import annotations

from collections.abc import Sequence

from tdsl.ir.dtypes import INT32, DType
from tdsl.ir.expr.algebra import ceil_divide, read, substitute
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, constant
from tdsl.ir.expr.index import coefficient
from tdsl.ir.loops.statements import Panels
from tdsl.ir.stages.stage import Stage, accesses, extent, volume
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.context import Context
from tdsl.schedule.contraction import find_contraction
from tdsl.schedule.cpu.contraction import panel_width
from tdsl.schedule.cpu.words import find_dot
from tdsl.schedule.vectors import widest_element


def pack_constants(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    if not storage.constants or context.schedule.block is not None:
        return stages  # blocks of the user's choosing might start inside a panel
    return [_with_packed_operand(stage, storage, context) for stage in stages]


def _with_packed_operand(stage: Stage, storage: Storage, context: Context) -> Stage:
    """Panels keep the constant's own dtype, and whatever decodes it is applied to them."""
    found = find_contraction(stage)
    if found is None or len(found.columns) > 1:
        return stage
    (column,), width = found.columns, panel_width(context.processor, widest_element(stage.values))
    matrices = [a for a in accesses(found.right) if a in stage.streamed and column in a.free]
    matrix = _matrix(matrices[0], column, stage.serial, storage) if len(matrices) == 1 else None
    if matrix is None or matrix.columns < width:
        return stage
    instruction = find_dot(stage.parts[0], context)
    group, term = instruction[0].terms if instruction else 1, _position(stage.serial)
    shape = ceil_divide(matrix.columns, width), ceil_divide(matrix.rows, group)
    layout = Layout.dense([*shape, constant(width), constant(group)])
    panels = matrix._replace(width=width, group=group)
    packed = _derived(matrices[0].buffer, panels, matrices[0].dtype, layout, storage)
    place = column // width, term // group, column % width, term % group
    return stage.swap({matrices[0]: read(packed, place)})


def constant_sums(
    term: Expr, axes: Sequence[Expr], serial: Sequence[Expr], storage: Storage
) -> Expr | None:
    """The int32 sum of `term` along `serial`, if that is a widened element of a constant matrix."""
    while term.op == "cast" and term.dtype.bits > term.args[0].dtype.bits:
        term = term.args[0]
    if len(axes) != 1 or not term.dtype.is_integer:
        return None
    if (matrix := _matrix(term, axes[0], serial, storage)) is None:
        return None
    return read(_derived(term.buffer, matrix, INT32, Layout.dense([volume(axes)]), storage), axes)


def _position(axes: Sequence[Expr]) -> Expr:
    return Layout.dense([extent(each) for each in axes]).offset(axes)


def _matrix(access: Expr, column: Expr, serial: Sequence[Expr], storage: Storage) -> Panels | None:
    """Where it lies, if `access` reads a constant with one stride for all the serial axes."""
    if access.op != "read" or access.buffer not in storage.constants or access.mask is not TRUE:
        return None
    offset = storage.layouts[access.buffer].offset(access.indices)
    start = substitute(offset, dict.fromkeys([column, *serial], ZERO))
    down, across = (coefficient(offset, each) for each in (serial[-1], column))
    if down is None or across is None:
        return None
    figures = start, volume(serial), extent(column), down, across
    if offset is not start + down * _position(serial) + across * column:
        return None
    is_known = all(each.is_constant for each in figures) and access.buffer not in storage.packed
    return Panels(*(each.value for each in figures)) if is_known else None


def _derived(source: Expr, panels: Panels, dtype: DType, layout: Layout, storage: Storage) -> Expr:
    derived = storage.declare(dtype, layout, source.name + ("_packed" if panels.width else "_sums"))
    storage.constants[derived] = storage.constants[source]
    storage.packed[derived] = panels
    return derived
