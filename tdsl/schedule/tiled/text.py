"""The plan for a modeled device as text."""

from __future__ import annotations

from tdsl.ir.specs import TensorSpec
from tdsl.schedule.context import Context
from tdsl.schedule.plan import Plan
from tdsl.schedule.text import by, format_work
from tdsl.schedule.tiled.costs import multicast
from tdsl.schedule.tiled.geometry import broadcast_classes, length_of
from tdsl.schedule.tiled.placement import residents
from tdsl.schedule.tiled.planning import TiledKernel
from tdsl.schedule.tiled.sharding import is_at_home
from tdsl.schedule.tiled.splits import Rectangles, Split
from tdsl.schedule.tiled.streams import BLOCKS_DEEP, Stream, Transfer


def format_plan(plan: Plan, context: Context) -> str:
    device, storage = context.device, plan.storage
    lines = [
        f"device {device.name}: {by(device.grid)} cores, {device.l1_bytes:,} bytes of L1 each "
        f"({device.l1_reserved_bytes:,} reserved)"
    ]
    lines += [
        f"tensor {name}: {n:,} bytes of L1" for name, n in residents(storage, context).items()
    ]
    if storage.chips > 1:
        lines.append(f"each of {storage.chips} chips runs these kernels, on its own share")
    for kernel in plan.kernels:
        assert isinstance(kernel, TiledKernel)
        lines += ["", f"{kernel.name}:", *(f"  {line}" for line in _kernel_lines(kernel))]
    return "\n".join(lines) + "\n"


def _kernel_lines(kernel: TiledKernel) -> list[str]:
    choice, split = kernel.choice, kernel.choice.split
    lines = [
        f"tiles    {by([*map(length_of, split.tile)])} in blocks of {by([*split.tile.values()])}",
        f"cores    {format_work(split.work())}{_format_split(kernel)}",
        f"scratch  {choice.bytes:,} bytes a core",
        *(f"holds    {a.name}: {n * a.dtype.bytes:,} bytes" for a, n in choice.kept().items()),
        *(f"streams  {a.name} through DRAM, since its rows outgrow L1" for a in kernel.spilled),
    ]
    lines += [
        f"tensor   {each.name}: {len(at):,} bytes of L1 from {at.start:,}"
        for each, at in kernel.addresses.items()
    ]
    if (sweep := choice.sweep) is not None:
        visited, steps = choice.streams[sweep.steps[0]].repeats, sweep.steps
        skipped = f"; {1 - visited / sweep.blocks:.0%} are masked and skipped"
        lines.append(
            f"sweep    steps {steps.start + 1} to {steps.stop} run for each of {sweep.blocks} "
            f"blocks of {sweep.size} keys{skipped if visited < sweep.blocks else ''}"
        )
    for nest, stream in zip(kernel.nests, choice.streams, strict=True):
        step, sizes = stream.step, stream.buffers()
        lines.append(f"{step.stage.kind:8} {step.stage.name}: {nest.describe()}")
        for transfer in step.transfers:
            line = _format_transfer(transfer, stream, split)
            if halo := stream.halos.get(transfer.access):
                line += f"; windows from a halo of {by([each.length for each in halo])}"
            if (circular := transfer.circular) is not None:
                block = sizes[circular] // BLOCKS_DEEP * circular.dtype.bytes
                line += f"; circular buffer {circular.name}, {BLOCKS_DEEP} x {block:,} bytes"
            lines.append(f"  {line}")
        for total in (each for state in step.totals for each in state):
            lines.append(f"  total {total.name}: {sizes[total] * total.dtype.bytes:,} bytes")
        lines += [f"  broadcast in {each}" for each in broadcast_classes(step.stage, step.geometry)]
    return lines


def _format_split(kernel: TiledKernel) -> str:
    split, streams = kernel.choice.split, kernel.choice.streams
    if any(multicast(s, each, split) > 1 for s in streams for each in s.step.transfers):
        return f"; {'2-D' if isinstance(split, Rectangles) and split.is_2d else '1-D'} multicast"
    return ""


def _format_transfer(transfer: Transfer, stream: Stream, split: Split) -> str:
    spec = transfer.spec or TensorSpec(())
    place = "its own shard" if is_at_home(transfer, split) else str(spec.memory)
    if transfer.access.buffer in stream.step.storage.exchanged:
        place = "the other chips"
    verb, preposition = ("write", "to") if transfer.is_write else ("read", "from")
    line = f"{verb} {transfer.access.buffer.name} {preposition} {place}, {spec.layout} layout"
    if (receivers := round(multicast(stream, transfer, split))) > 1:
        line += f", multicast to {receivers} cores"
    return line
