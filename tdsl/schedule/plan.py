"""The plan: for each kernel its grid of tiles, its scratch, and how each stage is looped over."""

from __future__ import annotations

from dataclasses import field, replace

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import ceil_divide, load, minimum, rewrite, substitute, substitute_all
from tdsl.ir.expr.expression import ONE, TRUE, ZERO, Expr, axis, buffer, symbol
from tdsl.ir.loops.statements import Assign, Statement
from tdsl.ir.records import record
from tdsl.schedule.axes import collapse, collapse_stage, index_roots, order_by_stride
from tdsl.schedule.blocked import plan_contraction
from tdsl.schedule.context import Context, gpu_rules, tiled_rules
from tdsl.schedule.contraction import find_contraction
from tdsl.schedule.elementwise import plan_elementwise
from tdsl.schedule.fusion import Fused
from tdsl.schedule.nest import Nest, Planners, Site
from tdsl.schedule.placement import Group
from tdsl.schedule.reduction import plan_reduction, plan_scan
from tdsl.schedule.stages import Layout, Stage, Storage, extent
from tdsl.schedule.tiles import GridAxis, choose_tiles, lay_grid, split_work

ALIGNMENT = 64
_PLANNERS = Planners(plan_elementwise, plan_reduction, plan_scan, plan_contraction)


@record(eq=False)
class Kernel:
    """A unit of work is one tile of the grid: every nest in turn, over that tile."""

    name: str
    group: Group
    grid: tuple[GridAxis, ...]
    tiles: tuple[Expr, ...]  # the tile's length along each axis of the grid
    counts: tuple[Expr, ...]  # and the number of tiles
    nests: tuple[Nest, ...]
    local: dict[Expr, Expr]  # elements of each buffer that passes from one nest to the next
    cycles: Expr  # an estimate, for all the tiles
    offsets: dict[Expr, Expr] = field(default_factory=dict, kw_only=True)  # by their symbols
    prefetches: bool = field(default=False, kw_only=True)

    @property
    def units(self) -> Expr:
        return index.product(self.counts)

    def work(self, context: Context) -> dict[tuple[int, int], range]:
        return split_work(context.device.grid, context.sizes.hint(self.units))

    def locate(self, unit: Expr) -> list[Statement]:
        """Set the names that say where a unit's tile lies."""
        body: list[Statement] = []
        rest = unit
        for slot, each in reversed(list(enumerate(self.grid))):
            count = tile_count(slot)
            number, rest = (rest % count, rest // count) if slot else (rest, rest)
            body.append(Assign((each.start,), (number * each.tile,)))
            if each.count is not ONE:
                body.append(Assign((each.count,), (minimum(each.tile, each.extent - each.start),)))
        return body

    def particulars(self, buffers: list[Expr]) -> object:
        """Whatever shapes its code, besides its grid and its stages."""
        return self.prefetches

    def scratch_offsets(self) -> tuple[dict[Expr, Expr], list[Expr]]:
        """Where each local buffer starts, and where each nest's scratch ends.

        The nests run one after another, so their own buffers share the same bytes.
        """
        offsets: dict[Expr, Expr] = {}
        full = {each.count: each.tile for each in self.grid if each.count is not ONE}

        def place(buffers: dict[Expr, Expr], start: Expr) -> Expr:
            for each, elements in buffers.items():
                offsets[each] = start
                size = substitute(elements, full) * each.dtype.bytes
                start += ceil_divide(size, ALIGNMENT) * ALIGNMENT
            return start

        shared = place(self.local, ZERO)
        return offsets, [place(nest.scratch, shared) for nest in self.nests]


def tile_count(slot: int) -> Expr:
    return symbol(f"tiles{slot}", lowest=1)


@record(eq=False)
class Plan:
    name: str
    kernels: list[Kernel]
    storage: Storage


def plan_kernels(fused: Fused, context: Context) -> Plan:
    if context.device.kind == "tiled":
        return tiled_rules().plan_kernels(fused, context)
    kernels = [
        _plan_kernel(f"kernel{number}", group, fused.storage, context)
        for number, group in enumerate(fused.groups)
    ]
    return Plan(fused.name, kernels, fused.storage)


def _plan_kernel(name: str, group: Group, storage: Storage, context: Context) -> Kernel:
    stages, shared = _onto_grid(group, storage, context)
    stages, offsets = _lift_offsets(stages)
    grid_axes = lay_grid(shared, context)
    grid = tuple(grid_axes.values())
    stages, local = _into_tile(stages, grid_axes)
    untiled: dict[Expr, Expr] = {}
    for each in grid:
        untiled |= each.named(each.extent) | {each.start: ZERO}
    sites = [
        Site(
            context,
            untiled,
            f"{stage.written[0].name}_scratch",
            stage.points,
            storage.packed,
        )
        for stage in group.members
    ]
    nests = tuple(map(_plan_nest, stages, sites))
    cycles = index.linear(
        (1, stage.points * round(16 * nest.cycles(site.lanes(nest.stage)) + 0.5))
        for stage, nest, site in zip(group.members, nests, sites, strict=True)
    )
    tiles, counts = choose_tiles(grid, nests, local, cycles // 16, context)
    return Kernel(
        name,
        group,
        grid,
        tiles,
        counts,
        nests,
        local,
        cycles // 16,
        offsets=offsets,
        prefetches=context.device.kind == "host" and any([site.matters(TRUE) for site in sites]),
    )


def _onto_grid(group: Group, storage: Storage, context: Context) -> tuple[list[Stage], list[Expr]]:
    """The stages over one set of shared axes, ordered and collapsed, with global reads flat."""
    shared = [
        axis(f"g{k}", extent(each)) for k, each in enumerate(next(iter(group.members.values())))
    ]
    local = {each: buffer(each.name, each.dtype, "local") for each in group.local}
    stages = [
        renamed(stage, dict(zip(own, shared, strict=True)) | local).transform(storage.flatten)
        for stage, own in group.members.items()
    ]
    if not any(map(find_contraction, stages)):
        loads = [
            a for stage in stages[::-1] for a in (*stage.targets, *stage.reads) if a.op == "load"
        ]
        shared = list(order_by_stride(shared, loads, Site(context, {}, "", ZERO).hint))
    if len(shared) > 1 and context.schedule.block is None:
        roots = [
            each for stage in stages for each in (*stage.expressions, *map(extent, stage.serial))
        ]
        merged, values = collapse(shared, index_roots(roots, shared))
        stages, shared = [renamed(stage, values) for stage in stages], list(merged)
    if context.device.kind == "host":
        # Columns that are left on several axes run on as one in scratch, if only the first is cut.
        whole = {a for found in map(find_contraction, stages) if found for a in found.columns[1:]}
        if group.local and any(stage.apart for stage in stages):
            shared = [each for each in shared if each not in whole]
    return stages, shared


def _lift_offsets(stages: list[Stage]) -> tuple[list[Stage], dict[Expr, Expr]]:
    """Make the start of a slice a parameter, so that the turns of an unrolled loop share code."""
    starts: dict[Expr, Expr] = {}
    for access in (each for stage in stages for each in (*stage.targets, *stage.reads)):
        if access.op == "load" and access.args[0] not in starts:
            terms = index.polynomial(access.args[2]).items()
            fixed = {f: scale for f, scale in terms if all(atom.op == "symbol" for atom in f)}
            starts[access.args[0]] = index.from_polynomial(fixed)
    moved = [each for each, start in starts.items() if start is not ZERO]
    names = {each: symbol(f"offset{number}") for number, each in enumerate(moved)}

    def rule(expr: Expr) -> Expr:
        if expr.op != "load" or expr.args[0] not in names:
            return expr
        source, mask, offset = expr.args
        return load(source, offset - starts[source] + names[source], mask)

    def lift(roots: list[Expr]) -> list[Expr]:
        return rewrite(roots, rule, lambda expr: expr.free.isdisjoint(names))

    lifted = [stage.transform(lift) for stage in stages] if names else stages
    return lifted, {name: starts[each] for each, name in names.items()}


def renamed(stage: Stage, values: dict[Expr, Expr]) -> Stage:
    if not values:
        return stage
    axes = tuple(each for each in substitute_all(stage.axes, values) if each is not ZERO)
    return stage.substitute(values, axes=axes, serial=tuple(substitute_all(stage.serial, values)))


def _into_tile(
    stages: list[Stage], grid: dict[Expr, GridAxis]
) -> tuple[list[Stage], dict[Expr, Expr]]:
    """The stages over one tile, and the size of each local buffer."""
    inside = {
        each: ZERO if tiled.count is ONE else axis(each.name, tiled.count)
        for each, tiled in grid.items()
    }
    positions = {each: tiled.start + inside[each] for each, tiled in grid.items()}
    layouts, corners = {}, {}
    for target in (each for stage in stages for each in stage.targets if each.op == "read"):
        source, _, *indices = target.args
        layouts[source] = Layout.dense([grid[a].tile if a in grid else extent(a) for a in indices])
        corners[source] = [grid[each].start if each in grid else ZERO for each in indices]

    def rule(expr: Expr) -> Expr:
        if expr.op != "read":
            return positions.get(expr, expr)
        source, mask, *indices = expr.args
        relative = [at - corner for at, corner in zip(indices, corners[source], strict=True)]
        return load(source, layouts[source].offset(relative), mask)

    tiled = [
        replace(
            stage.transform(lambda roots: rewrite(roots, rule, lambda expr: not expr.args)),
            axes=tuple(inside.get(a, a) for a in stage.axes if inside.get(a) is not ZERO),
            serial=tuple(substitute_all(stage.serial, positions)),
        )
        for stage in stages
    ]
    return tiled, {source: layout.size for source, layout in layouts.items()}


def _plan_nest(stage: Stage, site: Site) -> Nest:
    planners = gpu_rules().PLANNERS if site.context.device.kind == "gpu" else _PLANNERS
    if stage.kind == "reduce":
        stage = collapse_stage(stage)
        if (blocked := planners.contraction(stage, site)) is not None:
            return blocked
        serial = order_by_stride(stage.serial, stage.reads, site.hint)
        axes = order_by_stride(stage.axes, stage.reads, site.hint)
        return planners.reduction(collapse_stage(replace(stage, axes=axes, serial=serial)), site)
    axes = order_by_stride(stage.axes, stage.targets, site.hint)
    stage = collapse_stage(replace(stage, axes=axes))
    return (planners.scan if stage.kind == "scan" else planners.elementwise)(stage, site)
