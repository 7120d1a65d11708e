"""The graph grouped by kernel: a row for each launch, so that it reads alike at any size."""

from __future__ import annotations

from typing import NamedTuple

from tdsl.inspector.markup import Markup, figure, svg, tag
from tdsl.inspector.quantities import duration, shortened
from tdsl.inspector.summary import StageSummary, Summary

_ROW, _BOX, _NODE, _NODE_TOP = 102, 80, 40, 22  # heights
_LABEL, _GAP, _LANE, _CHARACTER = 92, 26, 7, 6.7  # widths
_MOST_LANES = 24


class _Node(NamedTuple):
    row: int
    left: int
    width: int

    @property
    def top(self) -> int:
        return self.row * _ROW + _NODE_TOP

    @property
    def middle(self) -> int:
        return self.left + self.width // 2


def dataflow(summary: Summary) -> Markup:
    writers: dict[str, _Node] = {}
    edges: list[tuple[str, _Node, _Node]] = []
    shapes: list[Markup] = []
    width = 0
    for row, kernel in enumerate(summary.kernels):
        left, nodes = _LABEL, []
        for stage in kernel.stages:
            given = [name for name in stage.reads if name not in writers]
            lines = _lines(stage, given)
            node = _Node(row, left, round(max(map(len, lines)) * _CHARACTER) + 16)
            edges += [(name, writers[name], node) for name in stage.reads if name in writers]
            writers |= dict.fromkeys(stage.writes, node)
            nodes.append(_draw(stage, node, lines, summary))
            left += node.width + _GAP
        name, top, width = kernel.info.name, row * _ROW, max(width, left)
        shapes += [
            tag("rect.group", x=0, y=top + 1, width=left - 12, height=_BOX, rx=8, data_open=name),
            tag("text.strong", name, x=10, y=top + 38),
            tag("text.quiet", duration(kernel.estimate.seconds), x=10, y=top + 54),
            *nodes,
        ]
    lanes: list[tuple[str, int]] = []  # the tensor in each, and the last row that it reaches
    paths = []
    for name, source, target in sorted(edges, key=lambda edge: (edge[1].row, -edge[2].row)):
        lane = _lane(lanes, name, source.row, target.row) if target.row > source.row + 1 else 0
        paths.append(tag("path.edge", tag("title", name), d=_route(source, target, lane)))
    gutter = (len(lanes) + 1) * _LANE
    moved = tag("g", shapes, paths, transform=f"translate({gutter} 0)")
    picture = svg(gutter + width, len(summary.kernels) * _ROW, "stages by kernel", moved)
    caption = (
        "A row is a kernel, and a box is a tensor with the calls that were inlined into it. "
        "Dashed ones stay in a core's scratch, solid ones go to memory, and bold ones are results."
    )
    return figure("Graph", tag("div.scroll", picture), caption)


def _lines(stage: StageSummary, given: list[str]) -> list[str]:
    title = f"{shortened(', '.join(stage.writes), 16)}: {stage.type}"
    inputs = f" ({', '.join(given)})" if given else ""
    return [shortened(", ".join(stage.functions), 28) + shortened(inputs, 20), title]


def _draw(stage: StageSummary, node: _Node, lines: list[str], summary: Summary) -> Markup:
    is_result = not set(stage.writes).isdisjoint(summary.results)
    kind = "local" if stage.is_local else "result" if is_result else "global"
    return tag(
        "g",
        tag("title", f"{', '.join(stage.functions)} of {', '.join(stage.reads) or 'nothing'}"),
        tag(f"rect.node.{kind}", x=node.left, y=node.top, width=node.width, height=_NODE, rx=6),
        tag("text.middle", lines[0], x=node.middle, y=node.top + 17),
        tag("text.middle.quiet", lines[1], x=node.middle, y=node.top + 32),
    )


def _lane(lanes: list[tuple[str, int]], name: str, first: int, last: int) -> int:
    """A free track beside the rows. All the readers of one tensor share one."""
    for number, (held, _) in enumerate(lanes):
        if held == name:
            return number
    free = min(range(len(lanes)), key=lambda number: lanes[number][1], default=None)
    if free is None or (lanes[free][1] > first and len(lanes) < _MOST_LANES):
        lanes.append((name, last))
        return len(lanes) - 1
    lanes[free] = name, max(last, lanes[free][1])
    return free


def _route(source: _Node, target: _Node, lane: int) -> str:
    """A path that ends in an arrow head."""
    bottom, into = source.top + _NODE, "l-3.5 -6m3.5 6l3.5 -6"
    if source.row == target.row and source.left + source.width + _GAP == target.left:
        y = source.top + _NODE // 2
        return f"M{source.left + source.width} {y}H{target.left}l-6 -3.5m6 3.5l-6 3.5"
    if source.row == target.row:
        start, stop, y = source.left + source.width - 14, target.left + 14, source.top
        return f"M{start} {y}C{start} {y - 22} {stop} {y - 22} {stop} {y}{into}"
    if target.row == source.row + 1:
        bends = f"{source.middle} {bottom + 45} {target.middle} {target.top - 45}"
        return f"M{source.middle} {bottom}C{bends} {target.middle} {target.top}{into}"
    below, above = source.row * _ROW + _BOX + 7, target.row * _ROW - 6
    track = f"V{below}H{-(lane + 1) * _LANE}V{above}H{target.middle}V{target.top}"
    return f"M{source.middle} {bottom}{track}{into}"
