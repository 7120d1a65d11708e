"""The cycles that a core's matrix and vector units spend on a stage."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from tdsl.ir.device import Device
from tdsl.ir.expr.expression import Expr
from tdsl.ir.expr.scalar_ops import SCALAR_OPS
from tdsl.ir.specs import TILE, tiles_in
from tdsl.ir.stages.stage import Kind, Stage, accesses
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.costs import operations
from tdsl.schedule.options import FIDELITIES
from tdsl.schedule.rewriting import uncast
from tdsl.schedule.tiled.geometry import Geometry, Lengths, tiles_across

# Cycles for one tile. These two are published for Wormhole, and assumed of the other devices.
ELEMENTWISE = TILE**2 / 128
REDUCTION = TILE**2 / 256

# Fitted to measured kernels.
UNPACK_BYTES_PER_CYCLE = 256  # from L1 into the matrix unit, which waits meanwhile
MEASURED_FUNCTIONS = {"exp": 2080, "erf": 3700}  # on the vector unit, for 16-bit results
WIDE_FUNCTIONS = 1.67  # how much longer one takes for float32
SCALAR_FILL = 3900  # once for a kernel: a number is spread over a tile, to be an operand

# Assumed.
VECTOR_STEP = MEASURED_FUNCTIONS["exp"] / SCALAR_OPS["exp"].cost  # others scale as on the host
# The vector unit's fast mode, which kernels with a product or a reduction use for 16-bit floats.
APPROXIMATE = 512
_APPROXIMATED = ("exp", "gelu", "gelu_tanh")
CALL_STEPS = 100

_ON_MATRIX_UNIT = ("add", "subtract", "multiply")


def element_bytes(access: Expr, storage: Storage) -> float:
    blocks = storage.block_float(access.buffer)
    return blocks.tile_bytes / TILE**2 if blocks else access.dtype.bytes


def is_wide(storage: Storage) -> bool:
    """Whether a program works in more than 16 bits, going by its largest float argument."""
    return _is_wide(tuple(storage.arguments), tuple(storage.layouts[x] for x in storage.arguments))


@lru_cache(8)
def _is_wide(arguments: tuple[Expr, ...], layouts: tuple[Layout, ...]) -> bool:
    sizes = {
        x: own.size.value or 0
        for x, own in zip(arguments, layouts, strict=True)
        if x.dtype.is_float
    }
    return not sizes or max(sizes, key=sizes.__getitem__).dtype.bits > 16


def padded_read(value: Expr) -> Expr | None:
    """The read, if `value` is only that and a number for where its mask does not hold."""
    if value.op != "where" or not value.args[2].is_constant:
        return None
    kept = uncast(value.args[1])
    return kept if kept.op == "read" and kept.mask is value.args[0] else None


class Arithmetic:
    """What a stage computes, counted once so that each choice of blocks is quick to cost."""

    def __init__(
        self, stage: Stage, geometry: Geometry, storage: Storage, pads: bool, approximates: bool
    ) -> None:
        self.stage, self.geometry, self.pads = stage, geometry, pads
        self.is_wide, self.approximates = is_wide(storage), approximates
        self.fills_scalar = False
        self.per_tile: Counter[tuple[Expr, ...]] = Counter()  # by the axes that the work spans
        whole, value = (*stage.axes, *stage.serial), stage.values[0]
        self.operand_bytes: list[float] = []  # of an element of each side, if it is a product
        roots = stage.values
        if self._is_product(value):
            roots = list(value.args)
            self.operand_bytes = [
                max((element_bytes(each, storage) for each in accesses([side])), default=0)
                for side in roots
            ]
        elif geometry.contraction is not None:
            self._add(whole, self._on_matrix_unit(value))
        elif stage.serial:
            self._add(whole, len(stage.parts) * (REDUCTION + self._unpacking()))
        for each in operations(roots):
            self._add_operation(each, whole)
        if stage.kind is not Kind.REDUCE and not self.per_tile:
            self._add(whole, ELEMENTWISE + self._unpacking())

    def _is_product(self, value: Expr) -> bool:
        part, found = self.stage.parts[0], self.geometry.contraction
        if not (part.rounds and value.op == "multiply" and value.dtype.bits <= 32):
            return False
        if found is None:
            return part.is_product and len(self.stage.parts) == 1  # of a vector
        return all(
            x.free.isdisjoint(found.rows) or x.free.isdisjoint(found.columns) for x in value.args
        )

    def _add(self, axes: Sequence[Expr], cycles: float) -> None:
        self.per_tile[tuple(axes)] += cycles  # type: ignore[assignment]

    def _unpacking(self) -> float:
        return (4 if self.is_wide else 2) * TILE**2 / UNPACK_BYTES_PER_CYCLE

    def _on_matrix_unit(self, expr: Expr) -> float:
        if expr.dtype.is_float and expr.dtype.bits <= 32:
            return ELEMENTWISE + 2 * self._unpacking()
        return VECTOR_STEP

    def _add_operation(self, expr: Expr, whole: Sequence[Expr]) -> None:
        def spanned(each: Expr) -> list[Expr]:
            return [along for along in whole if along in each.free]

        if padded_read(expr) is not None:
            return  # the reader fills in the padding
        if expr.op == "divide" and not expr.args[1].is_constant:
            self._add(spanned(expr.args[1]), self._function("divide"))  # a reciprocal
        if expr.op in (*_ON_MATRIX_UNIT, "divide"):
            self._add(spanned(expr), self._on_matrix_unit(expr))
            self.fills_scalar |= expr.op != "divide" and any(x.is_constant for x in expr.args)
        else:
            self._add(spanned(expr), self._function(expr.op))

    def _function(self, op: str) -> float:
        if op in _APPROXIMATED and self.approximates and not self.is_wide:
            return APPROXIMATE
        steps = SCALAR_OPS[op].cost if op in SCALAR_OPS else CALL_STEPS
        cycles = MEASURED_FUNCTIONS.get(op, steps * VECTOR_STEP)
        return cycles * WIDE_FUNCTIONS if self.is_wide and steps > 1 else cycles

    def cycles(self, lengths: Lengths, device: Device, fidelity: str | None) -> float:
        """For so much of each axis."""
        total = sum(each * self._tiles(axes, lengths) for axes, each in self.per_tile.items())
        if not self.operand_bytes:
            return total
        widest = max(self.operand_bytes)
        usual = "hifi4" if widest > 2 else "hifi2" if widest >= 1 else "lofi"
        passes = 1 + FIDELITIES.index(fidelity or usual)
        each = passes * 2 * TILE**3 / device.matrix_flops_per_cycle
        each += sum(self.operand_bytes) * TILE**2 / UNPACK_BYTES_PER_CYCLE
        return total + each * self._tiles(tuple(lengths), lengths, is_product=True)

    def _tiles(self, axes: Sequence[Expr], lengths: Lengths, is_product: bool = False) -> float:
        found = self.geometry.contraction
        if found is None:
            granules = self.geometry.granules
            return math.prod(tiles_in(lengths[each], granules[each]) for each in axes)
        sides = [s for s in (found.rows, found.columns, self.stage.serial) if s[-1] in axes]
        tiles = math.prod(tiles_across([lengths[each] for each in s], self.pads) for s in sides)
        tiles *= math.prod(lengths[a] for a in axes if all(a not in side for side in sides))
        # Without the matrix unit, each position along the third side takes a tile of its own.
        return tiles * TILE if len(sides) == 3 and not is_product else tiles
