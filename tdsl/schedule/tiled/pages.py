"""Where an element lies in a tensor's pages."""

from __future__ import annotations

from collections.abc import Sequence

from tdsl.ir.dtypes import FLOAT32, UINT8, UINT32
from tdsl.ir.expr.algebra import cast, load, shuffle
from tdsl.ir.expr.block_floats import decode, encode, exponent_of
from tdsl.ir.expr.combiners import COMBINERS
from tdsl.ir.expr.expression import ZERO, Expr, buffer, constant, lane, variable
from tdsl.ir.loops.statements import Assign, Store
from tdsl.ir.specs import EXPONENT_BYTES, FACE, TILE, BlockFloat, TensorSpec, page_element
from tdsl.ir.stages.storage import Layout
from tdsl.schedule.accumulators import across_lanes
from tdsl.schedule.vectors import Statements


def page_buffer(tensor: Expr, spec: TensorSpec) -> Expr:
    """The memory behind a tensor."""
    return buffer(tensor.name, page_element(spec))


def _locate(spec: TensorSpec, indices: Sequence[Expr]) -> tuple[Expr, Expr, Expr]:
    """The tile, the face row within it and the place in that row."""
    *leading, row, column = (ZERO,) * (2 - len(indices)) + tuple(indices)
    *outer, height, width = spec.padded_shape
    tiles = Layout.dense([constant(n) for n in (*outer, height // TILE, width // TILE)])
    down, across = row // FACE, column // FACE
    face = down % 2 * 2 + across % 2
    return tiles.offset([*leading, down // 2, across // 2]), face * FACE + row % FACE, column % FACE


def element(tensor: Expr, spec: TensorSpec, indices: Sequence[Expr], mask: Expr) -> Expr:
    """The value at `indices`. Unless it is a block float this is a load, and so also a target."""
    if spec.layout != "tile":
        return load(tensor, Layout.dense([constant(n) for n in spec.shape]).offset(indices), mask)
    tile, line, place = _locate(spec, indices)
    if not isinstance(spec.dtype, BlockFloat):
        return load(tensor, tile * TILE**2 + line * FACE + place, mask)
    memory, bits = page_buffer(tensor, spec), spec.dtype.bits
    exponent, data = _byte_offsets(spec.dtype, tile, line)
    code = cast(load(memory, data + place // (8 // bits), mask), UINT32)
    if bits == 4:
        code = (code >> cast(place % 2 * 4, UINT32)) & 15
    return cast(decode(code, cast(load(memory, exponent, mask), UINT32), bits), tensor.dtype)


def store_face_row(
    tensor: Expr, spec: TensorSpec, indices: Sequence[Expr], values: Expr
) -> Statements:
    """Encode the 16 values that start at `indices` as block floats."""
    memory, bits = page_buffer(tensor, spec), spec.dtype.bits
    held = variable(f"{tensor.name}_face_row", FLOAT32, FACE)
    (shared,) = across_lanes(COMBINERS["max"].combine, (exponent_of(held),))
    codes = encode(held, shared, bits)
    if bits == 4:
        codes = shuffle(range(0, FACE, 2), codes) | shuffle(range(1, FACE, 2), codes) << 4
    exponent, data = _byte_offsets(spec.dtype, *_locate(spec, indices)[:2])
    return [
        Assign((held,), (cast(values, FLOAT32),)),
        Store(memory, exponent, cast(shared, UINT8)),
        Store(memory, data + lane(codes.width), cast(codes, UINT8)),
    ]


def _byte_offsets(dtype: BlockFloat, tile: Expr, line: Expr) -> tuple[Expr, Expr]:
    """Of a face row's exponent, and of its values."""
    start = tile * dtype.tile_bytes
    return start + line, start + EXPONENT_BYTES + line * (FACE * dtype.bits // 8)
