"""The planner for targets whose cores address memory directly, as a CPU's and a GPU's do."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import cast, ceil_divide, load, rewrite, substitute, substitute_all
from tdsl.ir.expr.expression import ONE, TRUE, ZERO, Expr, axis, buffer, constant, symbol
from tdsl.ir.stages.program import Fused, Group
from tdsl.ir.stages.stage import Kind, Part, Stage, extent
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.axes import collapse, collapse_stage, index_roots, order_by_stride
from tdsl.schedule.context import Context
from tdsl.schedule.contraction import Contraction, find_contraction
from tdsl.schedule.grid import GridAxis, count_tiles, halo_of
from tdsl.schedule.liveness import share_memory
from tdsl.schedule.nest import Nest, Site, have_points
from tdsl.schedule.plan import ALIGNMENT, Kernel, Plan
from tdsl.schedule.target import Target


class DirectTarget(Target):
    """It lays each kernel's stages on a grid, asks for a nest for each, and then for tile sizes."""

    @abstractmethod
    def plan_elementwise(self, stage: Stage, site: Site) -> Nest: ...

    @abstractmethod
    def plan_reduction(self, stage: Stage, site: Site) -> Nest: ...

    @abstractmethod
    def plan_scan(self, stage: Stage, site: Site) -> Nest: ...

    @abstractmethod
    def plan_contraction(self, stage: Stage, found: Contraction, site: Site) -> Nest | None:
        """None for one that is better as an ordinary reduction."""

    @abstractmethod
    def choose_tiles(
        self,
        grid: Sequence[GridAxis],
        nests: Sequence[Nest],
        local: dict[Expr, Expr],
        cycles: Expr,
        context: Context,
    ) -> list[Expr]:
        """A tile's length along each axis, given the elements of each `local` buffer."""

    def group_terms(self, stage: Stage, site: Site) -> Stage:
        """The reduction with several terms at each point, if an instruction takes them at once."""
        return stage

    def lay_grid(
        self, shared: list[Expr], stages: list[Stage], group: Group, context: Context
    ) -> dict[Expr, GridAxis]:
        """The shared axes that are cut into tiles: all but a short last one."""
        last = extent(shared[-1]) if len(shared) > 1 else None
        if last is not None and last.is_constant and last.value <= context.tuning.short_row:
            shared = shared[:-1]
        return {
            each: GridAxis.over(each, slot, halo=_halo(each, stages))
            for slot, each in enumerate(shared)
        }

    def plan(self, fused: Fused, context: Context) -> Plan:
        kernels = [
            self.plan_kernel(f"kernel{number}", group, fused.storage, context)
            for number, group in enumerate(fused.groups)
        ]
        return Plan(fused.name, kernels, fused.storage, fused.steps, fused.verdicts)

    def plan_kernel(self, name: str, group: Group, storage: Storage, context: Context) -> Kernel:
        stages, shared = _onto_grid(group, storage, context)
        stages, offsets = _lift_offsets(stages)
        grid_axes = self.lay_grid(shared, stages, group, context)
        grid = tuple(grid_axes.values())
        sliding = [(along, each.halo) for along, each in grid_axes.items() if each.slides]
        lags = tuple(most - halo_of(stage, along) for along, most in sliding for stage in stages)
        stages, local = _into_tile(stages, grid_axes)
        local, heirs = (local, {}) if sliding else _share_scratch(stages, local)
        untiled: dict[Expr, Expr] = {}
        for each in grid:
            untiled |= each.named(each.extent) | {each.start: ZERO}
        sites = [
            Site(context, untiled, f"{each.written[0].name}_scratch", each.points, storage.packed)
            for each in group.members
        ]
        nests = tuple(map(self._plan_nest, stages, sites))
        # Indices are whole numbers, and a point often takes less than a cycle.
        sixteenths = index.linear(
            (round(16 * nest.cycles(site.lanes(nest.stage)) + 0.5), site.points)
            for nest, site in zip(nests, sites, strict=True)
        )
        cycles = sixteenths // 16
        tiles = tuple(self.choose_tiles(grid, nests, local, cycles, context))
        counts = tuple(map(count_tiles, grid, tiles))
        kernel = Kernel(name, group, grid, tiles, counts, nests, local, cycles)
        return replace(kernel, offsets=offsets, heirs=heirs, lags=lags)

    def _plan_nest(self, stage: Stage, site: Site) -> Nest:
        nest = self._choose_nest(stage, site)
        if stage.kind is not Kind.REDUCE or have_points(stage.serial) is TRUE:
            return nest
        fills = [
            Stage(Kind.MAP, stage.axes, (), (Part((target,), (cast(value, target.dtype),)),))
            for part in stage.parts
            for target, value in zip(part.targets[::-1], part.identity[::-1], strict=False)
        ]
        return replace(nest, when_empty=tuple(self._choose_nest(each, site) for each in fills))

    def _choose_nest(self, stage: Stage, site: Site) -> Nest:
        if stage.kind is Kind.REDUCE:
            stage = self.group_terms(collapse_stage(stage), site)
            found = find_contraction(stage)
            if found and (nest := self.plan_contraction(stage, found, site)):
                return nest
            serial = order_by_stride(stage.serial, stage.reads, site.hint)
            axes = order_by_stride(stage.axes, stage.reads, site.hint)
            stage = collapse_stage(replace(stage, axes=axes, serial=serial))
            return self.plan_reduction(stage, site)
        axes = order_by_stride(stage.axes, stage.targets, site.hint)
        stage = collapse_stage(replace(stage, axes=axes))
        return (self.plan_scan if stage.kind is Kind.SCAN else self.plan_elementwise)(stage, site)


def _namesakes(along: Expr, stages: list[Stage]) -> dict[Expr, int]:
    """The stages' own forms of an axis of the grid, each with its halo."""
    return {
        a: halo_of(stage, along) for stage in stages for a in stage.axes if a.name == along.name
    }


def _halo(along: Expr, stages: list[Stage]) -> int:
    return max(_namesakes(along, stages).values())


def _onto_grid(group: Group, storage: Storage, context: Context) -> tuple[list[Stage], list[Expr]]:
    """The stages over one set of shared axes, ordered and collapsed, with global reads flat."""
    local = {each: buffer(each.name, each.dtype, "local") for each in group.local}
    stages = [stage.transform(storage.flatten) for stage in group.on_grid(local)]
    shared = list(group.shared)
    if not any(map(find_contraction, stages)):
        loads = [
            a for stage in stages[::-1] for a in (*stage.targets, *stage.reads) if a.op == "load"
        ]
        shared = list(order_by_stride(shared, loads, Site(context, {}, "", ZERO).hint))
    if len(shared) > 1 and context.schedule.block is None:
        roots = [
            each for stage in stages for each in (*stage.expressions, *map(extent, stage.serial))
        ]
        overlapped = [each for each in shared if _halo(each, stages)]  # these stay as they are
        merged, values = collapse(shared, index_roots(roots, shared) + overlapped)
        stages, shared = [stage.renamed(values) for stage in stages], list(merged)
    return stages, shared


def _is_fixed(atom: Expr) -> bool:
    return all(name.op == "symbol" for name in atom.free)


def _lift_offsets(stages: list[Stage]) -> tuple[list[Stage], dict[Expr, Expr]]:
    """Make the start of a slice a parameter, so that the turns of an unrolled loop share code."""
    starts: dict[Expr, Expr] = {}
    for access in (each for stage in stages for each in (*stage.targets, *stage.reads)):
        if access.op == "load" and access.buffer not in starts:
            terms = index.polynomial(access.offset).items()
            fixed = {f: scale for f, scale in terms if all(map(_is_fixed, f))}
            starts[access.buffer] = index.from_polynomial(fixed)
    moved = [each for each, start in starts.items() if start is not ZERO]
    names = {each: symbol(f"offset{number}") for number, each in enumerate(moved)}

    def rule(expr: Expr) -> Expr:
        if expr.op != "load" or expr.buffer not in names:
            return expr
        return load(expr.buffer, expr.offset - starts[expr.buffer] + names[expr.buffer], expr.mask)

    def lift(roots: list[Expr]) -> list[Expr]:
        return rewrite(roots, rule, lambda expr: expr.free.isdisjoint(names))

    lifted = [stage.transform(lift) for stage in stages] if names else stages
    return lifted, {name: starts[each] for each, name in names.items()}


def _into_tile(
    stages: list[Stage], grid: dict[Expr, GridAxis]
) -> tuple[list[Stage], dict[Expr, Expr]]:
    """The stages over one tile, and the size of each local buffer."""
    lengths, starts, inside, turns, uneven = {}, {}, {}, {}, set()
    for along, tiled in grid.items():
        for each, halo in _namesakes(along, stages).items():
            lengths[each], starts[each] = tiled.tile + halo, tiled.start
            inside[each] = ZERO if tiled.count is ONE else axis(each.name, tiled.count + halo)
            if tiled.slides:
                inside[each], turns[each] = tiled.turn - (tiled.halo - halo), tiled.halo
            elif tiled.halo:
                uneven.add(each)
    positions = {each: starts[each] + inside[each] for each in inside}
    indices = {t.buffer: t.indices for stage in stages for t in stage.targets if t.op == "read"}
    # Along an axis that slides, a buffer is a ring of the rows that its readers have yet to pass.
    rings = dict.fromkeys(indices, 1)
    for access in (each for stage in stages for each in stage.reads if each.op == "read"):
        for own, at in zip(indices[access.buffer], access.indices, strict=True):
            if own in turns:
                behind = positions[own] - substitute(at, positions)
                rings[access.buffer] = max(rings[access.buffer], behind.value + 1)
    layouts = {}
    for source, axes in indices.items():
        shape = [constant(rings[source]) if a in turns else lengths.get(a, extent(a)) for a in axes]
        if turns and axes[-1] in uneven:  # rows that start on cache lines
            line = ALIGNMENT // source.dtype.bytes
            shape[-1] = ceil_divide(shape[-1], line) * line
        layouts[source] = Layout.dense(shape)

    def rule(expr: Expr) -> Expr:
        if expr.op != "read":
            return positions.get(expr, expr)
        relative = []
        for own, at in zip(indices[expr.buffer], expr.indices, strict=True):
            at -= starts.get(own, ZERO)
            relative.append((at + turns[own]) % rings[expr.buffer] if own in turns else at)
        return load(expr.buffer, layouts[expr.buffer].offset(relative), expr.mask)

    tiled_stages = [
        replace(
            stage.transform(lambda roots: rewrite(roots, rule, lambda expr: not expr.args)),
            axes=tuple(
                inside.get(a, a) for a in stage.axes if inside.get(a) is not ZERO and a not in turns
            ),
            serial=tuple(substitute_all(stage.serial, positions)),
        )
        for stage in stages
    ]
    return tiled_stages, {source: layout.size for source, layout in layouts.items()}


def _share_scratch(
    stages: list[Stage], local: dict[Expr, Expr]
) -> tuple[dict[Expr, Expr], dict[Expr, Expr]]:
    """The local buffers that need memory of their own, and whose memory each other one takes."""
    owners: dict[Expr, Expr] = {}
    heirs: dict[Expr, Expr] = {}
    for dtype in dict.fromkeys(each.dtype for each in local):
        alike = {each for each in local if each.dtype is dtype}
        uses = [[a.buffer for a in stage.accesses if a.buffer in alike] for stage in stages]
        for (first, *later), size in share_memory(uses, local).items():
            owners[first] = size
            heirs |= dict.fromkeys(later, first)
    return {each: owners[each] for each in local if each in owners}, heirs
