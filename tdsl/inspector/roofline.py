"""The roofline: each kernel's rate against its arithmetic for each byte of DRAM."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tdsl.inspector.markup import Markup, figure, svg, tag
from tdsl.inspector.quantities import counted, duration, scaled
from tdsl.inspector.summary import Summary

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _EDGE = 600, 330, 90, 38, 24
_MOST_LABELS = 6


class _LogAxis:
    def __init__(self, values: Sequence[float], start: float, stop: float) -> None:
        self.low = math.floor(math.log10(min(values) / 1.5))
        self.high = math.ceil(math.log10(max(values) * 1.5))
        self.start, self.stop = start, stop
        self.ticks = [10.0**n for n in range(self.low, self.high + 1)]
        self.ticks = self.ticks[:: 1 + len(self.ticks) // 9]

    def __call__(self, value: float) -> float:
        fraction = (math.log10(value) - self.low) / (self.high - self.low)
        return round(self.start + fraction * (self.stop - self.start), 1)


def roofline(summary: Summary, seconds: Sequence[float], origin: str) -> Markup:
    """`seconds` are those of each kernel, and `origin` says where they come from."""
    peak, bandwidth = summary.peak_flops, summary.device.dram_gb_per_second * 1e9
    points = [
        (time, k.info.name, k.estimate.flops / k.estimate.dram_bytes, k.estimate.flops / time)
        for k, time in zip(summary.kernels, seconds, strict=True)
        if k.estimate.flops and k.estimate.dram_bytes and time > 0
    ]
    points.sort(key=lambda point: -point[0])
    ridge, floor, edge = peak / bandwidth, _HEIGHT - _BOTTOM, _WIDTH - _EDGE
    x = _LogAxis([ridge, ridge / 10, *(point[2] for point in points)], _LEFT, edge)
    y = _LogAxis([peak, bandwidth * 10.0**x.low, *(point[3] for point in points)], floor, _EDGE)
    grid = [f"M{x(n)} {_EDGE}V{floor}" for n in x.ticks]
    grid += [f"M{_LEFT} {y(n)}H{edge}" for n in y.ticks]
    roof = f"M{_LEFT} {y(bandwidth * 10.0**x.low)}L{x(ridge)} {y(peak)}H{edge}"
    parts = [
        tag("path.rule", d="".join(grid)),
        tag("path.roof", d=roof),
        *(tag("text.middle.quiet", f"{n:g}", x=x(n), y=floor + 15) for n in x.ticks),
        *(tag("text.end.quiet", scaled(n, "FLOP/s"), x=_LEFT - 5, y=y(n) + 4) for n in y.ticks),
        tag("text.middle.quiet", "FLOP for each byte of DRAM", x=(_LEFT + edge) / 2, y=_HEIGHT - 5),
    ]
    labels: dict[tuple[float, float], Markup] = {}
    for rank, (time, name, intensity, rate) in enumerate(points):
        at_x, at_y = x(intensity), y(rate)
        title = f"{name}: {duration(time)}, {scaled(rate, 'FLOP/s')}, {intensity:.3g} FLOP a byte"
        radius = 3 + 5 * math.sqrt(time / points[0][0])
        dot = {"cx": at_x, "cy": at_y, "r": radius, "data_open": name}
        parts.append(tag("circle.dot", tag("title", title), **dot))
        for line in (at_y + radius + 12, at_y - radius - 4):  # below it, or else above
            is_clear = all(abs(at_x - a) > 66 or abs(line - b) > 14 for a, b in labels)
            if is_clear and rank < _MOST_LABELS:
                labels[at_x, line] = tag("text.middle", name, x=at_x, y=line)
                break
    caption = (
        f"Times are {origin}, and a larger dot takes longer. The roof is {summary.device.name}'s "
        f"nominal {scaled(bandwidth, 'B/s')} and {scaled(peak, 'FLOP/s')}."
    )
    if missing := len(summary.kernels) - len(points):
        caption += (
            f" Not shown: {counted(missing, 'kernel')} with no arithmetic or no DRAM traffic."
        )
    return figure("Roofline", svg(_WIDTH, _HEIGHT, "roofline", parts, labels.values()), caption)
