"""Quantized operands of products, which stay narrow in memory and are decoded in place."""

from __future__ import annotations

from dataclasses import replace

from tdsl.ir.dtypes import FLOAT32, INDEX, INT32, UINT8
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import cast, masked, swap, where
from tdsl.ir.expr.expression import ACCESSES, Expr, constant, lane, make, postorder
from tdsl.ir.graph.nodes import Graph, Map, Matmul, Reindex
from tdsl.ir.stages.stage import Kind, Stage, accesses, calls_user_code, cost, extent
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.axes import is_contiguous
from tdsl.schedule.context import Context
from tdsl.schedule.cpu.tuning import CpuTuning
from tdsl.schedule.rewriting import private_buffers, redirected, updated_buffers, value_at


def specialize_packed_weights(graph: Graph, context: Context) -> None:
    """Fix the shapes of the arrays that a large product unpacks, so that reshapes fold away."""
    for product in (each for each in graph.nodes if isinstance(each, Matmul)):
        for operand in product.inputs:
            nodes, stack = set(), [operand]
            while stack:
                if (node := stack.pop()) not in nodes:
                    nodes.add(node)
                    stack += node.inputs if isinstance(node, Map | Reindex) else ()
            arrays = [each for each in graph.arguments if each in nodes and len(each.shape) > 1]
            if not any(each.dtype.is_integer for each in arrays):
                continue
            indices = [at for each in nodes if isinstance(each, Reindex) for at in each.indices]
            has_fields = any(isinstance(a, Map) and a.op == "right_shift" for a in nodes)
            is_grouped = any(each.op == "floor_divide" for each in postorder(indices))
            is_large = index.product(operand.shape[-2:]) >= context.tuning.small_work
            if is_grouped and (has_fields or len(arrays) > 1) and context.sizes.prefer(is_large):
                for length in (n for each in arrays for n in each.shape):
                    context.sizes.specialize(length)


def decode_in_products(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    """Move into the products that read it each stored map that only widens narrower data."""
    if not any(stage.parts[0].is_product for stage in stages):
        return stages
    private = private_buffers(stages, storage) - storage.cuts
    private -= {a.buffer for s in stages if not s.parts[0].is_product for a in s.reads}
    changing = {storage.block_of(each) for each in updated_buffers(stages)}
    decodings: dict[Expr, Stage] = {}
    result = []

    def decoded(access: Expr) -> Expr:
        value = value_at(decodings[access.buffer], access.indices)
        return where(access.mask, masked([value], access.mask)[0], 0)

    for stage in stages:
        is_movable = stage.kind is Kind.MAP and stage.written[0] in private
        if is_movable and changing.isdisjoint(storage.block_of(a.buffer) for a in stage.reads):
            *narrow, decoding = _split(stage, storage)
            if _is_decoding(decoding, context):
                decodings[stage.written[0]] = decoding
                result += narrow
                continue
        if opened := [decodings[a.buffer] for a in stage.reads if a.buffer in decodings]:
            sources = dict.fromkeys(x for each in (*opened, stage) for x in each.sources)
            stage = replace(
                redirected(stage, dict.fromkeys(decodings, decoded)), sources=(*sources,)
            )
        result += _by_planes(stage, storage, context) if stage.parts[0].is_product else [stage]
    return result


def _split(stage: Stage, storage: Storage) -> list[Stage]:
    """A map that quantizes and then widens again, as one stage for each half."""
    value = core = stage.values[0]
    while not (core.dtype.is_integer and core.dtype.bytes < min(value.dtype.bytes, 4)):
        whole = [
            each for each in core.args if each.free.issuperset(stage.axes) and accesses([each])
        ]
        if len(whole) != 1 or core.op == "read":
            return [stage]
        (core,) = whole
    if all(_is_narrow(each, stage) for each in accesses([core])):
        return [stage]
    narrow = Stage.map(storage.new_target(core.dtype, stage.axes), core, stage.sources)
    return [narrow, Stage.map(stage.targets[0], swap(value, {core: narrow.targets[0]}))]


def _is_narrow(access: Expr, stage: Stage) -> bool:
    return access.dtype.bytes < stage.values[0].dtype.bytes or not access.free.issuperset(
        stage.axes
    )


def _is_decoding(stage: Stage, context: Context) -> bool:
    if not stage.axes or calls_user_code(stage.values):
        return False
    integers = [each for each in stage.reads if each.dtype.is_integer and each.dtype is not INDEX]
    return (
        any(len(each.free.intersection(stage.axes)) > 1 for each in integers)
        and all(_is_narrow(each, stage) and not accesses(each.indices) for each in stage.reads)
        and max(cost(stage.values, each) for each in stage.axes)
        <= CpuTuning.of(context).decoding_cost
    )


def is_decoded(stage: Stage) -> bool:
    """Whether it is a product of floats that reads integers."""
    is_product = stage.parts[0].is_product and stage.values[0].dtype.is_float
    return is_product and any(each.dtype.is_integer for each in stage.streamed)


def tabulated(value: Expr) -> Expr:
    """A float32 vector that varies only by four bits of each lane, as a look-up in a table.

    The table is a vector too, so with AVX-512 one permutation does the work of all the decoding.
    """
    field = value
    while value.dtype is FLOAT32 and value.width == 16 and field.op not in ACCESSES:
        vectors = [each for each in field.args if each.width > 1]
        if len(vectors) != 1:
            break
        if field.op == "bitwise_and" and field.args[1] is constant(15, field.dtype):
            bits = vectors[0]  # the instruction ignores the others
        elif field.op == "right_shift" and field.args[1] is constant(4, UINT8):
            bits = field
        else:
            (field,) = vectors
            continue
        if bits.op == "right_shift" and bits.dtype.bytes < 4:  # both fields then share one widening
            bits = cast(bits.args[0], INT32) >> cast(bits.args[1], INT32)
        table = swap(value, {field: cast(lane(16), field.dtype)})
        return make("lookup", FLOAT32, (table, cast(bits, INT32)))
    return value


def _by_planes(stage: Stage, storage: Storage, context: Context) -> list[Stage]:
    """Take the low halves of a run of bytes and then their high halves, and not each byte in turn.

    Vectors then need no shuffle to decode, and only the other factor is rearranged.
    """
    if len(stage.serial) < 2 or stage.values[0].op != "multiply":
        return [stage]
    *outer, run, field = stage.serial
    if not extent(field).is_constant or extent(field).value > context.tuning.short_axis:
        return [stage]
    for decoded, other in (stage.values[0].args, stage.values[0].args[::-1]):
        words = [a for a in storage.flatten(accesses([decoded])) if field not in a.offset.free]
        if field in decoded.free and any(
            is_contiguous(a, run) and a.dtype.is_integer for a in words
        ):
            serial = (*outer, field, run)
            axes = [each for each in (*stage.axes, *serial) if each in other.free]
            copy = Stage.map(storage.new_target(other.dtype, axes), other, stage.sources)
            reason = "every tile needs all of its rearranged operand"
            return [
                copy,
                replace(stage.swap({other: copy.targets[0]}), serial=serial, apart=reason),
            ]
    return [stage]
