"""Pictures of a whole program: its kernels in time, local memory over that time, and the mesh."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, chain, count

from tdsl.inspector.markup import Markup, figure, svg, tag
from tdsl.inspector.pictures import colour
from tdsl.inspector.quantities import counted, duration, scaled
from tdsl.inspector.summary import Summary
from tdsl.ir.mesh import Mesh
from tdsl.schedule.targets import target_for

_LEFT, _WIDTH, _LANE, _MEMORY_HEIGHT, _MARGIN = 70, 800, 22, 160, 18  # pixels
_CHIP, _PITCH = 44, 64
_MOST_LISTED = 12

Spans = Sequence[tuple[float, float]]  # each kernel's left edge and width


def timeline(summary: Summary) -> list[Markup]:
    seconds = [kernel.estimate.seconds for kernel in summary.kernels]
    if not sum(seconds):
        return [tag("p", "There is nothing to compute.")]
    widths = [_WIDTH * each / sum(seconds) for each in seconds]
    spans = list(zip(accumulate(widths, initial=_LEFT), widths, strict=False))
    pictures = [_busy_parts(summary, spans), _memory(summary, spans)]
    if isinstance(summary.device, Mesh):
        pictures.append(_mesh(summary, summary.device))
    return pictures


def _busy_parts(summary: Summary, spans: Spans) -> Markup:
    lanes = ["kernel", *(name for name, time in summary.estimate.busy_seconds.items() if time)]
    parts = [_label(name, (row + 0.65) * _LANE) for row, name in enumerate(lanes)]
    bars = []
    for number, (kernel, (x, width)) in enumerate(zip(summary.kernels, spans, strict=True)):
        cost, name = kernel.estimate, kernel.info.name
        title = tag("title", f"{name}: {duration(cost.seconds)}, bound by {cost.bound}")
        box = _box(x, 0, width, _LANE - 3)
        parts.append(tag("path", title, d=box, fill=colour(number), data_open=name))
        if width > 7 * len(name):
            parts.append(tag("text.middle", name, x=x + width / 2, y=0.65 * _LANE))
        for row, lane in enumerate(lanes[1:], 1):
            busy = width * min(cost.busy_seconds[lane] / (cost.seconds or 1), 1)
            bars.append(_box(x, row * _LANE, busy, _LANE - 3))
    parts.append(tag("path.busy", d="".join(bars)))
    caption = "Estimated. Under each kernel is how long it keeps each part of the device busy."
    caption += " A kernel in a loop stands once, for all its trips." * bool(summary.loops)
    height = len(lanes) * _LANE
    return figure("Timeline", _over_time(summary, height, "kernels in time", parts), caption)


def _memory(summary: Summary, spans: Spans) -> Markup:
    device, room = summary.device, summary.device.local_memory_bytes
    fixed = device.l1_reserved_bytes + sum(summary.residents.values())
    peak = fixed + max(sum(k.held.values()) + k.info.local_bytes for k in summary.kernels)
    scale = _MEMORY_HEIGHT / max(peak, room)
    bands: dict[str, list[str]] = {}  # the boxes of each thing that takes memory

    def band(x: float, width: float, start: int, size: int, name: str) -> None:
        y = _MEMORY_HEIGHT - (start + size) * scale
        bands.setdefault(name, []).append(_box(x, y, width, size * scale))

    band(_LEFT, _WIDTH, 0, fixed, "reserved, arguments and results")
    band(_LEFT, 0, 0, 0, "the kernel's own buffers")
    for kernel, (x, width) in zip(summary.kernels, spans, strict=True):
        start = fixed
        for name, size in kernel.held.items():
            band(x, width, start, size, f"tensor {name}: {size:,} bytes")
            start += size
        band(x, width, start, kernel.info.local_bytes, "the kernel's own buffers")
    top, fills = _MEMORY_HEIGHT - room * scale, chain(["gray", "#8886"], map(colour, count()))
    parts = [
        tag("rect.idle", x=_LEFT, y=top, width=_WIDTH, height=room * scale),
        _label(scaled(room, "B"), top + 10),
        *(tag("path", tag("title", x), d="".join(bands[x]), fill=next(fills)) for x in bands),
    ]
    picture = _over_time(summary, _MEMORY_HEIGHT, "local memory in time", parts)
    caption = f"At most {peak:,} bytes of a core's {room:,}. Each kernel's own buffers are pale"
    caption += ", and tensors that pass between kernels are coloured." if len(bands) > 2 else "."
    return figure(f"Use of {target_for(device).local_memory} over time", picture, caption)


def _box(x: float, y: float, width: float, height: float) -> str:
    """As part of a path, which keeps the page of a long program small."""
    return f"M{x:.1f} {y:.1f}h{width:.1f}v{height:.1f}h{-width:.1f}z" if width and height else ""


def _label(text: str, y: float) -> Markup:
    return tag("text.end.quiet", text, x=_LEFT - 6, y=y)


def _over_time(summary: Summary, height: int, label: str, parts: Sequence[Markup]) -> Markup:
    total, y = summary.estimate.seconds, height + _MARGIN - 4
    ticks = [
        tag("text.middle.quiet", duration(total * k / 4), x=_LEFT + _WIDTH * k / 4, y=y)
        for k in range(5)
    ]
    return svg(_LEFT + _WIDTH + 2 * _MARGIN, height + _MARGIN, label, parts, ticks)


def _mesh(summary: Summary, mesh: Mesh) -> Markup:
    """As the ring that the cost model takes it for."""
    radius = max(_PITCH * mesh.chips / math.tau, _PITCH / 2) * (mesh.chips > 1)
    middle = radius + _CHIP
    angles = (math.tau * (chip / mesh.chips - 0.5) for chip in range(mesh.chips))
    centres = [(middle + radius * math.cos(a), middle + radius * math.sin(a)) for a in angles]
    parts = []
    for chip, (x, y) in enumerate(centres):
        to_x, to_y = centres[chip - 1]
        inset = _CHIP / 2 / (math.hypot(to_x - x, to_y - y) or 1)
        across, down = (to_x - x) * inset, (to_y - y) * inset
        link = f"M{x + across:.0f} {y + down:.0f}L{to_x - across:.0f} {to_y - down:.0f}"
        parts += [
            tag("path.roof", d=link),
            tag("circle.node", cx=x, cy=y, r=_CHIP / 2),
            tag("text.middle", chip, x=x, y=y + 4),
        ]
    linked = [kernel for kernel in summary.kernels if kernel.estimate.link_bytes]
    rows = [
        tag(
            "tr",
            tag("td", kernel.info.name),
            tag("td", ", ".join(kernel.reads)),
            tag("td.right", scaled(kernel.estimate.link_bytes, "B")),
            tag("td.right", duration(kernel.estimate.busy_seconds["link"])),
        )
        for kernel in sorted(linked, key=lambda each: -each.estimate.link_bytes)[:_MOST_LISTED]
    ]
    picture = [svg(2 * middle, 2 * middle, "chips and links", parts), tag("table.legend", rows)]
    caption = (
        f"{counted(mesh.chips, 'chip')} that all run the same kernels. "
        f"{scaled(summary.estimate.link_bytes, 'B')} cross the links, "
        f"in {counted(len(linked), 'kernel')}."
    )
    return figure("Mesh", picture, caption)
