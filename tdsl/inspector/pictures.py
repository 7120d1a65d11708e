"""Pictures of one kernel: the load on each core, the owner of each tile, and a core's memory."""

from __future__ import annotations

import math
from itertools import groupby

from tdsl.inspector.markup import Markup, figure, svg, tag
from tdsl.inspector.quantities import counted, scaled
from tdsl.inspector.summary import KernelSummary, Summary
from tdsl.ir.device import Device
from tdsl.schedule.targets import target_for
from tdsl.schedule.text import by

_SIDE = 256  # pixels
_CORES_IN_A_ROW = 12  # of a device whose cores have no grid


def colour(number: int) -> str:
    """Steps of the golden angle keep neighbours apart, however many there are."""
    return f"hsl({(210 + 137.5 * number) % 360:.0f} 60% {(58, 70, 48)[number % 3]}%)"


def core_grid(kernel: KernelSummary, device: Device) -> Markup:
    work, (across, down) = kernel.info.work, device.grid
    numbers = {core: number for number, core in enumerate(work)}
    most = max(map(len, work.values()), default=0)
    is_modeled = target_for(device).is_modeled
    columns = across if is_modeled else min(device.cores, _CORES_IN_A_ROW)
    rows = math.ceil(device.cores / columns)
    step = max(min(_SIDE // max(columns, rows), 48), 6)
    cells = []
    for position in range(across * down):
        core = position % across, position // across
        x, y, units = position % columns * step, position // columns * step, len(work.get(core, ()))
        title = tag("title", f"core {core}: {counted(units, 'unit') if units else 'idle'}")
        box = {"x": x + 1, "y": y + 1, "width": step - 2, "height": step - 2}
        if not units:
            cells.append(tag("rect.idle", title, **box))
            continue
        cells.append(tag("rect.busy", title, fill_opacity=0.08 + 0.47 * units / most, **box))
        stripe = box | {"y": y + step - 5, "height": 4}
        cells.append(tag("rect", fill=colour(numbers[core]), **stripe))
        if 7 * len(str(units)) < step:
            cells.append(tag("text.middle", units, x=x + step // 2, y=y + step // 2 + 2))
    caption = f"{len(work)} of {counted(device.cores, 'core')} busy, shaded by their units of work."
    if not is_modeled:
        caption += " This is the even share; a core that finishes early takes more."
    return figure("Cores", svg(columns * step, rows * step, "cores by load", cells), caption)


def tile_map(kernel: KernelSummary) -> Markup:
    info, owners, cores = kernel.info, kernel.owners, list(kernel.info.work)
    if not owners.size:
        return figure("Tiles", None, "There is no work.")
    rows, columns = owners.shape
    # The shape of the tensor, as far as it can be seen.
    aspect = math.prod(info.shape[:-1]) / info.shape[-1] if len(info.shape) > 1 else 0
    aspect = min(max(aspect, 1 / 4), 4)
    width, height = _SIDE / max(aspect, 1), _SIDE * min(aspect, 1)
    across, down = width / columns, height / rows
    cells, y = [], 0.0
    for row, alike in groupby(owners.tolist()):
        x, tall = 0.0, len(list(alike)) * down
        for owner, run in groupby(row):
            wide = len(list(run)) * across
            title = tag("title", f"core {cores[owner]}")
            cells.append(tag("rect", title, x=x, y=y, width=wide, height=tall, fill=colour(owner)))
            x += wide
        y += tall
    is_whole = owners.size == math.prod(kernel.counts)
    seams = [f"M{n * across:.1f} 0V{height:.0f}" for n in range(1, columns) if across >= 4]
    seams += [f"M0 {n * down:.1f}H{width:.0f}" for n in range(1, rows) if down >= 4]
    if is_whole and seams:
        cells.append(tag("path.seam", d="".join(seams)))
    caption = f"{by(info.shape)} in tiles of {by(info.tile)}, each in the colour of its core."
    caption += " Leading axes are folded into the rows." * (len(info.shape) > 2)
    return figure("Tiles", svg(width, height, "tiles by core", cells), caption)


def memory_budget(kernel: KernelSummary, summary: Summary) -> Markup:
    device, room = summary.device, summary.device.local_memory_bytes
    parts = {"reserved": device.l1_reserved_bytes}
    tensors = summary.residents | kernel.held
    parts |= {f"tensor {name}": size for name, size in tensors.items()}
    parts |= dict(sorted(kernel.scratch.items(), key=lambda item: -item[1]))
    used = device.l1_reserved_bytes + sum(tensors.values()) + kernel.info.local_bytes
    scale = _SIDE / max(used, room)
    bars = [tag("rect.idle", x=0, y=1, width=room * scale, height=28)]
    legend, x = [], 0.0
    for number, (name, size) in enumerate(item for item in parts.items() if item[1]):
        fill = "gray" if name == "reserved" else colour(number)
        title = tag("title", f"{name}: {size:,} bytes")
        bars.append(tag("rect", title, x=x, y=4, width=size * scale, height=22, fill=fill))
        swatch = tag("i.swatch", style=f"background:{fill}")
        legend.append(tag("tr", tag("td", swatch, name), tag("td.right", f"{size:,}")))
        x += size * scale
    caption = f"{used:,} of {room:,} bytes ({used / room:.1%})"
    if used > room:
        caption += f", so {scaled(used - room, 'B')} falls to slower memory"
    picture = [svg(_SIDE, 30, "local memory by buffer", bars), tag("table.legend", legend)]
    return figure(f"Use of {target_for(device).local_memory}", picture, caption + ".")
