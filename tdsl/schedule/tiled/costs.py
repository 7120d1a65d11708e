"""What a kernel's streams cost: time to compute, and to move bytes through DRAM and the network."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tdsl.ir.device import Device
from tdsl.ir.expr.expression import Expr
from tdsl.ir.mesh import Mesh
from tdsl.ir.specs import TILE
from tdsl.ir.stages.stage import Kind
from tdsl.schedule.costs import Cost, Traffic
from tdsl.schedule.tiled.arithmetic import SCALAR_FILL
from tdsl.schedule.tiled.chips import exchange_seconds
from tdsl.schedule.tiled.geometry import length_of
from tdsl.schedule.tiled.sharding import holders, is_at_home, own_bytes
from tdsl.schedule.tiled.splits import Split
from tdsl.schedule.tiled.streams import Stream, Transfer

# Published for Wormhole, and assumed of the other devices.
HOP_CYCLES = 9
SHARDED_DRAM = 250 / 288  # of the bandwidth, when each reader has a bank to itself

# Fitted to measured kernels, like Device.launch_seconds.
START_CYCLES = 1650  # the part of a launch that is the kernel's own; the rest is dispatch
INTERLEAVED_DRAM = 0.75  # of the bandwidth, for a steady stream of pages
# In a product, cores that work on different rows ask for pages a stride apart at the same moment.
STRIDED_READS = 0.37
STRIDED_WRITES = 0.46
DRAM_WAIT_CYCLES = 580  # from asking for a block to its first byte
HANDSHAKE_CYCLES = 330  # a sender hears that its receivers have room, and tells them it is done
RECEIVER_CYCLES = 30  # and that takes so much longer for each of them


def cost_of(
    streams: Sequence[Stream], split: Split, device: Device, fidelity: str | None = None
) -> Cost:
    clock, link = device.clock_ghz * 1e9, device.noc_bytes_per_cycle
    hops = sum(device.grid) / 2  # on average, since each of the two networks runs one way
    # Each pair is for reading and for writing, which a core does at the same time.
    dram_seconds, mover_cycles = [0.0, 0.0], [0.0, 0.0]
    dram_bytes = noc_bytes = between_cores = relay_cycles = serving_cycles = compute_cycles = 0.0
    exchanged = halo_cycles = 0.0
    products = [found for each in streams if (found := each.step.geometry.contraction)]
    rows = {each for found in products for each in found.rows if length_of(each) > TILE}
    for stream in streams:
        units = split.most * stream.peak
        busiest = units / split.units
        compute_cycles += units * stream.repeats * stream.cycles(device, fidelity)
        waits, relay = [0.0, 0.0], 0.0
        for transfer in stream.step.transfers:
            if is_at_home(transfer, split):
                continue
            moved, receivers = (
                bytes_moved(stream, transfer, split),
                multicast(stream, transfer, split),
            )
            if has_halo := transfer.access in stream.halos:
                mover_cycles[0] += _in_blocks(stream, transfer, split) * busiest / link
                moved -= own_bytes(stream.halos[transfer.access], transfer, split)
            fetched, is_write = moved / receivers, transfer.is_write
            noc_bytes += moved
            if not is_write and transfer.access.buffer in stream.step.storage.exchanged:
                exchanged += fetched
            if transfer.in_dram:
                rate = _dram_share(transfer, rows) * device.dram_gb_per_second * 1e9
                dram_bytes += fetched
                dram_seconds[is_write] += fetched / rate
            else:
                between_cores += fetched
                serving_cycles = max(serving_cycles, fetched / link / holders(transfer, device))
            blocks = units * stream.repeats * stream.blocks_of(transfer)
            sending = moved * busiest / link
            asking = moved * busiest / stream.page_bytes(transfer) * device.page_cycles
            if has_halo:
                halo_cycles += sending  # it has one buffer, so the core waits for it
            if receivers > 1:
                # A sender fetches each block before it sends it on. There are two networks, so
                # the senders of two operands do not wait for each other.
                fetching = max(sending / INTERLEAVED_DRAM, asking)
                fetching = fetching if transfer.in_dram else max(asking - sending, 0)
                handshake = HANDSHAKE_CYCLES + receivers * RECEIVER_CYCLES
                relay = max(relay, fetching + sending + blocks * handshake)
            else:
                mover_cycles[is_write] += max(sending, asking) - sending * has_halo
                wait = DRAM_WAIT_CYCLES if transfer.in_dram else 2 * hops * HOP_CYCLES
                waits[is_write] = max(waits[is_write], blocks * wait)
        relay_cycles += relay
        mover_cycles = [busy + wait for busy, wait in zip(mover_cycles, waits, strict=True)]
    crossing_cycles = between_cores * hops / (4 * device.cores * link)  # a core has four links
    network = max(relay_cycles, serving_cycles, crossing_cycles, *mover_cycles) / clock
    compute, (reading, writing) = compute_cycles / clock, dram_seconds
    # A product has one block of results, so it waits while they leave; all else overlaps, except
    # for the first block in or the last one out.
    waiting = writing if products else 0
    link_bytes = between_chips = 0.0
    if exchanged and isinstance(device, Mesh):
        link_bytes = exchanged * (device.chips - 1) / device.chips  # all but a chip's own part
        between_chips = exchange_seconds(link_bytes, device)
    moving = max(reading + writing - waiting, network, between_chips)
    turns = split.most * max(max(each.repeats, 1) * each.all_turns for each in streams)
    filling = SCALAR_FILL / clock * any(each.step.arithmetic.fills_scalar for each in streams)
    running = filling + max(compute, moving) + min(compute, moving) / turns + waiting
    running += halo_cycles / clock
    return Cost(
        compute,
        reading + writing,
        network,
        device.launch_seconds + running,
        round(dram_bytes),
        round(noc_bytes),
        start=min(START_CYCLES / clock, device.launch_seconds),
        link=between_chips,
        link_bytes=round(link_bytes),
    )


def _dram_share(transfer: Transfer, rows: set[Expr]) -> float:
    if transfer.spec is not None and transfer.spec.memory.is_sharded and not transfer.is_write:
        return SHARDED_DRAM
    if rows.isdisjoint(transfer.axes):
        return INTERLEAVED_DRAM
    return STRIDED_WRITES if transfer.is_write else STRIDED_READS


def multicast(stream: Stream, transfer: Transfer, split: Split) -> float:
    """How many cores one fetch serves. Only the terms of a reduction are worth sending on."""
    stage = stream.step.stage
    is_term = stage.kind is Kind.REDUCE and not transfer.access.free.isdisjoint(stage.serial)
    if not is_term or not stream.in_step:
        return 1
    # Cores at an edge have fewer blocks along an axis of the grid, and would fall out of step.
    is_uneven = any(a in split.tile and stream.turns(a) > 1 for a in stream.loops_around(transfer))
    return 1 if is_uneven else split.receivers(transfer.axes)


def bytes_moved(stream: Stream, transfer: Transfer, split: Split) -> float:
    """Into or out of the cores, over all the units."""
    if (halo := stream.halos.get(transfer.access)) is None:
        return _in_blocks(stream, transfer, split)
    again = (count for each, count in split.counts.items() if each not in transfer.axes)
    return math.prod([*(each.total for each in halo), *again]) * transfer.element_bytes


def _in_blocks(stream: Stream, transfer: Transfer, split: Split) -> float:
    again = [count for each, count in split.counts.items() if each not in transfer.axes]
    again += [stream.turns(a) for a in stream.loops_around(transfer) if a not in transfer.axes]
    return transfer.bytes * math.prod(again) * stream.share_of(transfer.axes)


def memory_of(stream: Stream, transfer: Transfer, split: Split) -> str:
    if transfer.access.buffer in stream.step.storage.exchanged:
        return "other chips"
    return "DRAM" if transfer.in_dram else "own L1" if is_at_home(transfer, split) else "L1"


def traffic_of(streams: Sequence[Stream], split: Split) -> tuple[Traffic, ...]:
    """What each tensor gives or takes. A multicast block counts once."""
    moved: dict[tuple[str, bool, str, int], float] = {}
    for stream in streams:
        for each in stream.step.transfers:
            memory = memory_of(stream, each, split)
            source, storage = each.access.buffer, stream.step.storage
            copies = 1 if source in storage.visible else storage.chips
            key = source.name, each.is_write, memory, copies * each.tensor_bytes
            fetched = bytes_moved(stream, each, split) / multicast(stream, each, split)
            moved[key] = moved.get(key, 0) + fetched
    return tuple(Traffic(*key, round(total)) for key, total in moved.items())
