"""Descriptions of tensors without their data: shape, dtype, layout and place in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from numbers import Integral
from typing import Any

from tdsl.ir.device import Device, as_grid
from tdsl.ir.dtypes import BFLOAT16, FROM_NUMPY, UINT8, DType, numpy_dtype
from tdsl.ir.errors import DTypeError, ScheduleError, ShapeError
from tdsl.ir.records import record

TILE = 32
FACE = 16  # the values of one row of a face share an exponent in a block float
EXPONENT_BYTES = TILE * TILE // FACE


def tiles_in(length: int, tile: int = TILE) -> int:
    return -(-length // tile)


class BlockFloat(StrEnum):
    """A dtype in which 16 values share an exponent. An op sees such a tensor as bfloat16."""

    bfloat8_b = "bfloat8_b"
    bfloat4_b = "bfloat4_b"

    @property
    def bits(self) -> int:
        """Of each value: its sign and its magnitude."""
        return 8 if self is BlockFloat.bfloat8_b else 4

    @property
    def tile_bytes(self) -> int:
        """The exponents of a tile and then its values."""
        return EXPONENT_BYTES + TILE * TILE * self.bits // 8


def format_named(option: str, given: Any) -> str | None:
    """For a model's `weights=` and `activations=`, which take a name or any library's dtype."""
    choices = "float32", "float16", "bfloat16", *BlockFloat
    name = str(getattr(given, "__name__", given)).removeprefix("torch.")
    if given is not None and name not in choices:
        raise DTypeError(f"{option}= takes one of {', '.join(choices)}, not {given!r}")
    return None if given is None else name


def _one_of(value: Any, what: str, *choices: str) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ScheduleError(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}")


@dataclass(frozen=True)
class Memory:
    """Where a tensor's pages lie: in "dram" or "l1", and "interleaved" or in one shard a core.

    `sharding` may be "height", "width" or "block", over the `grid` of cores (by default all of the
    device's). With `orientation="column_major"`, x and y change places.
    """

    buffer: str = "dram"
    sharding: str = "interleaved"
    grid: tuple[int, int] | None = None
    orientation: str = "row_major"

    def __post_init__(self) -> None:
        if self.sharding is None:
            vars(self)["sharding"] = "interleaved"
        _one_of(self.buffer, "buffer", "dram", "l1")
        _one_of(self.sharding, "sharding", "interleaved", "height", "width", "block")
        _one_of(self.orientation, "orientation", "row_major", "column_major")
        if self.grid is not None:
            vars(self)["grid"] = as_grid(self.grid)
        if not self.is_sharded and (self.grid or self.orientation != "row_major"):
            raise ScheduleError(
                "interleaved memory has no grid or orientation; "
                'pass sharding="height", "width" or "block" too'
            )

    @property
    def is_sharded(self) -> bool:
        """Whether each core holds one rectangle of the tensor."""
        return self.sharding != "interleaved"

    def __str__(self) -> str:
        grid = f" on {self.grid[0]} x {self.grid[1]}" if self.grid else ""
        turned = ", column-major" if self.orientation == "column_major" else ""
        sharding = f"{self.sharding}-sharded" if self.is_sharded else self.sharding
        return f"{self.buffer} {sharding}{grid}{turned}"


@dataclass(frozen=True, init=False, repr=False)
class TensorSpec:
    """A tensor without its data. A string in `shape` is a symbolic extent.

    `layout` is "row_major" or "tile". Besides NumPy's dtypes, tile layout takes "bfloat8_b" and
    "bfloat4_b".
    """

    shape: tuple[Any, ...]
    dtype: Any
    layout: str
    memory: Memory

    def __init__(
        self,
        shape: Sequence[int | str] | int,
        dtype: Any = "float32",
        layout: str = "row_major",
        memory: Memory | None = None,
    ) -> None:
        _one_of(layout, "layout", "row_major", "tile")
        if not isinstance(memory, Memory | None):
            raise ScheduleError(f"memory must be a tdsl.Memory, not {memory!r}")
        dtype = _as_dtype(dtype)
        if isinstance(dtype, BlockFloat) and layout != "tile":
            raise DTypeError(f'{dtype} exists only in tile layout; pass layout="tile"')
        shape = _as_shape(shape)
        vars(self).update(shape=shape, dtype=dtype, layout=layout, memory=memory or Memory())

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def padded_shape(self) -> tuple[Any, ...]:
        """The shape that is stored. Tile layout has two axes or more, and rounds those up to 32."""
        if self.layout != "tile":
            return self.shape
        *leading, height, width = (1,) * (2 - self.ndim) + self.shape
        return *leading, _padded(height), _padded(width)

    @property
    def nbytes(self) -> int:
        """The bytes of all its pages, padding included."""
        return self.pages * self.page_bytes

    @property
    def pages(self) -> int:
        """The number of pages: tiles, or in row-major layout rows."""
        height, width = physical_shape(self)
        return height * width // TILE**2 if self.layout == "tile" else height

    @property
    def page_bytes(self) -> int:
        """The bytes of one page."""
        if isinstance(self.dtype, BlockFloat):
            return self.dtype.tile_bytes
        elements = TILE**2 if self.layout == "tile" else physical_shape(self)[1]
        return int(elements * self.dtype.itemsize)

    @property
    def shard_shape(self) -> tuple[int, int] | None:
        """The height and width of a whole shard, leading axes folded in; None if interleaved."""
        if not self.memory.is_sharded:
            return None
        (height, width), (down, across) = physical_shape(self), shard_counts(self.memory)
        return tiles_in(height, down * TILE) * TILE, tiles_in(width, across * TILE) * TILE

    def __repr__(self) -> str:
        layout = f", layout={self.layout!r}" if self.layout != "row_major" else ""
        memory = f", memory={self.memory!r}" if self.memory != Memory() else ""
        return f"TensorSpec({self.shape!r}, {self.dtype.name!r}{layout}{memory})"


@record
class Home:
    """How an op asks for an intermediate to be stored. The planner chooses what is None."""

    layout: str | None = None
    memory: Memory | None = None
    blocks: BlockFloat | None = None
    split: int | None = None  # the axis that a mesh shares out, counted back from -1


def block_float(dtype: Any) -> BlockFloat | None:
    return BlockFloat(dtype) if isinstance(dtype, str) and dtype in BlockFloat.__members__ else None


def _as_dtype(dtype: Any) -> Any:
    if blocks := block_float(dtype):
        return blocks
    try:
        found = None if dtype is None else numpy_dtype(dtype).newbyteorder("=")
    except (TypeError, ValueError):
        found = None
    if found not in FROM_NUMPY:
        names = ", ".join([*(each.name for each in FROM_NUMPY), *BlockFloat])
        raise DTypeError(f"{dtype if found is None else found} is not a supported dtype: {names}")
    return FROM_NUMPY[found].numpy


def _as_shape(shape: Any) -> tuple[int | str, ...]:
    extents = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    for each in extents:
        is_length = isinstance(each, Integral) and not isinstance(each, bool) and int(each) >= 0
        if not (is_length or (isinstance(each, str) and each)):
            raise ShapeError(f"an extent is an integer of 0 or more, or a name; {shape!r} is not")
    return tuple(each if isinstance(each, str) else int(each) for each in extents)


def _padded(length: int | str) -> int | str:
    if isinstance(length, str):
        return f"{TILE} * ceil(({length}) / {TILE})"
    return tiles_in(length) * TILE


def element_of(spec: TensorSpec) -> DType:
    """The dtype that an op sees."""
    return BFLOAT16 if isinstance(spec.dtype, BlockFloat) else FROM_NUMPY[spec.dtype]


def page_element(spec: TensorSpec) -> DType:
    """What its pages are an array of."""
    return UINT8 if isinstance(spec.dtype, BlockFloat) else element_of(spec)


def is_plain(spec: TensorSpec) -> bool:
    """Whether an ordinary array could stand for it."""
    return spec.layout == "row_major" and spec.memory == Memory()


def physical_shape(spec: TensorSpec) -> tuple[int, int]:
    """The height and width that are stored. All leading axes fold into the height."""
    if any(isinstance(each, str) for each in spec.shape):
        raise ShapeError(f"{spec!r} has no size until its named extents are numbers")
    *leading, width = spec.padded_shape or (1,)
    return math.prod(leading), width


def shard_counts(memory: Memory) -> tuple[int, int]:
    """The most shards down the height and across the width."""
    if memory.grid is None:
        raise ScheduleError(f"{memory} has no shards until it has a grid; pass grid=(x, y)")
    x, y = memory.grid if memory.orientation == "row_major" else memory.grid[::-1]
    return {"height": (x * y, 1), "width": (1, x * y), "block": (y, x)}[memory.sharding]


def l1_bytes_of(spec: TensorSpec, device: Device) -> int:
    """What a tensor takes of the fullest core's L1."""
    if spec.memory.buffer != "l1" or not spec.nbytes:
        return 0
    if spec.shard_shape is None:
        return tiles_in(spec.pages, device.cores) * spec.page_bytes
    return math.prod(spec.shard_shape) * spec.nbytes // math.prod(physical_shape(spec))


def placed_on(spec: TensorSpec, device: Device) -> TensorSpec:
    """`spec` with its grid filled in, which must be part of the device's."""
    if not spec.memory.is_sharded:
        return spec
    x, y = spec.memory.grid or device.grid
    if x > device.grid[0] or y > device.grid[1]:
        raise ScheduleError(
            f"a tensor cannot be {spec.memory}: {device.name} has {device.grid[0]} x "
            f"{device.grid[1]} cores; pass a grid of at most {device.grid}"
        )
    return replace(spec, memory=replace(spec.memory, grid=(x, y)))
