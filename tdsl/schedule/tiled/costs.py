"""What a kernel's streams cost: cycles of arithmetic, and bytes through DRAM and the network."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tdsl.ir.device import Device
from tdsl.ir.expr.expression import Expr, postorder
from tdsl.ir.expr.scalar_ops import SCALAR_OPS
from tdsl.ir.specs import TILE, BlockFloat
from tdsl.ir.stages.stage import Kind, accesses
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.costs import Cost, operations
from tdsl.schedule.options import FIDELITIES
from tdsl.schedule.tiled.geometry import length_of, padded, tiles_across
from tdsl.schedule.tiled.sharding import is_at_home
from tdsl.schedule.tiled.splits import Split
from tdsl.schedule.tiled.streams import Stream, Transfer

# Published for Wormhole, and assumed of the other devices.
ELEMENTWISE_PER_CYCLE = 128
REDUCED_PER_CYCLE = 256
DRAM_EFFICIENCY = 200 / 288  # measured with readers at random places

# Fitted, like Device.launch_seconds, to the published times of matrix products.
UNPACK_BYTES_PER_CYCLE = 256  # from L1 into the matrix unit, which waits meanwhile
HANDSHAKE_CYCLES = 500  # a sender hears that its receivers have room, and tells them it is done


def cost_of(
    streams: Sequence[Stream], split: Split, device: Device, fidelity: str | None = None
) -> Cost:
    clock, link = device.clock_ghz * 1e9, device.noc_bytes_per_cycle
    busiest = split.most / split.units
    # The bytes that are read, and the bytes that are written.
    dram, noc = [0.0, 0.0], [0.0, 0.0]
    relay_cycles = 0.0
    for stream in streams:
        for transfer in stream.step.transfers:
            if is_at_home(transfer, split):
                continue
            moved, receivers = (
                bytes_moved(stream, transfer, split),
                multicast(stream, transfer, split),
            )
            in_dram = transfer.spec is None or transfer.spec.memory.buffer == "dram"
            noc[transfer.is_write] += moved
            dram[transfer.is_write] += in_dram * moved / receivers
            if receivers > 1:
                # A sender fetches each block before it sends it on. There are two networks, so
                # the senders of two operands do not wait for each other.
                blocks = split.most * math.prod(map(stream.turns, stream.loops_around(transfer)))
                sending = (1 + in_dram / DRAM_EFFICIENCY) * moved * busiest / link
                relay_cycles = max(relay_cycles, sending + blocks * HANDSHAKE_CYCLES)
    compute = split.most * sum(_compute_cycles(each, device, fidelity) for each in streams) / clock
    network = max(relay_cycles, max(noc) * busiest / link) / clock
    reading, writing = (each / (DRAM_EFFICIENCY * device.dram_gb_per_second * 1e9) for each in dram)
    # A product has one block of results, so it waits while they leave; all else overlaps, except
    # for the first block in or the last one out.
    waiting = writing if any(each.step.geometry.contraction for each in streams) else 0
    moving = max(reading + writing - waiting, network)
    turns = split.most * max(math.prod(map(each.turns, each.blocks)) for each in streams)
    seconds = device.launch_seconds + max(compute, moving) + min(compute, moving) / turns + waiting
    return Cost(compute, reading + writing, network, seconds, round(sum(dram)), round(sum(noc)))


def multicast(stream: Stream, transfer: Transfer, split: Split) -> float:
    """How many cores one fetch serves. Only the terms of a reduction are worth sending on."""
    stage = stream.step.stage
    is_term = stage.kind is Kind.REDUCE and not transfer.access.free.isdisjoint(stage.serial)
    return split.receivers(transfer.axes) if is_term else 1


def bytes_moved(stream: Stream, transfer: Transfer, split: Split) -> float:
    """Into or out of the cores, over all the units."""
    plane = transfer.plane if transfer.is_tiled else ()
    elements = math.prod(
        padded(length_of(a)) if a in plane else length_of(a) for a in transfer.axes
    )
    if transfer.is_write and stream.step.stage.kind is not Kind.SCATTER:
        elements *= TILE ** plane.count(None)
    again = [count for each, count in split.counts.items() if each not in transfer.axes]
    again += [stream.turns(a) for a in stream.loops_around(transfer) if a not in transfer.axes]
    return elements * math.prod(again) * _element_bytes(transfer.access, stream.step.storage)


def _element_bytes(access: Expr, storage: Storage) -> float:
    spec = storage.stored.get(access.buffer)
    if spec is not None and isinstance(spec.dtype, BlockFloat):
        return spec.dtype.tile_bytes / TILE**2
    return access.dtype.bytes


def _compute_cycles(stream: Stream, device: Device, fidelity: str | None) -> float:
    """For one unit."""
    step, stage, found = stream.step, stream.step.stage, stream.step.geometry.contraction
    if found is None:
        per_element = (
            max(_vector_steps(stage.values), stage.kind is not Kind.REDUCE) / ELEMENTWISE_PER_CYCLE
        )
        per_element += bool(stage.serial) * len(stage.parts) / REDUCED_PER_CYCLE
        return step.geometry.tiles(stream.lengths) * TILE**2 * per_element
    sides = (found.rows, found.columns, stage.serial)
    rows, columns, depth = (
        tiles_across([stream.lengths[each] for each in side], step.pads) for side in sides
    )
    batches = math.prod(n for each, n in stream.lengths.items() if each not in sum(sides, ()))
    prologues = rows * _vector_steps(found.left) + columns * _vector_steps(found.right)
    products = rows * columns * _product_cycles(stream, device, fidelity)
    return batches * depth * (products + prologues * TILE**2 / ELEMENTWISE_PER_CYCLE)


def _product_cycles(stream: Stream, device: Device, fidelity: str | None) -> float:
    """For one tile of each operand."""
    stage, found = stream.step.stage, stream.step.geometry.contraction
    assert found is not None
    (value,), operands = stage.values, (found.left, found.right)
    inner = _vector_steps([value]) - _vector_steps([*found.left, *found.right])
    is_product = stage.parts[0].is_sum and inner == 1
    is_product &= any(each.op == "multiply" for each in postorder([value]))
    if not (is_product and value.dtype.is_float and value.dtype.bits <= 32):
        return TILE**3 * (inner + 1) / ELEMENTWISE_PER_CYCLE  # the matrix unit cannot help
    widths = [
        max((_element_bytes(each, stream.step.storage) for each in accesses(side)), default=0)
        for side in operands
    ]
    usual = "hifi4" if max(widths) > 2 else "hifi2" if max(widths) >= 1 else "lofi"
    passes = 1 + FIDELITIES.index(fidelity or usual)
    multiplying = passes * 2 * TILE**3 / device.matrix_flops_per_cycle
    return multiplying + sum(widths) * TILE**2 / UNPACK_BYTES_PER_CYCLE


def _vector_steps(roots: Sequence[Expr]) -> int:
    """Passes of the elementwise unit. Conversions are free: the unpacker and packer do them."""
    return sum(SCALAR_OPS[e.op].cost if e.op in SCALAR_OPS else 100 for e in operations(roots))
