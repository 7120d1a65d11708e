"""Which of a kernel's rows stay in L1 from one stage to the next, and which are streamed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from tdsl.ir.expr.algebra import read
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, axis
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Kind, Stage, extent
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.tiled.streams import Step
from tdsl.schedule.tiled.sweeps import Sweep

Locals = dict[Expr, tuple[Expr, ...]]  # the axes of each buffer that stays in L1 between stages


@record
class Arrangement:
    steps: list[Step]
    local: Locals
    sweep: Sweep | None


def arrangements(
    stages: list[Stage],
    shared: set[Expr],
    private: set[Expr],
    storage: Storage,
    sweep: Sweep | None,
) -> Iterator[Arrangement]:
    """From holding the most in L1 to streaming all that grows with a row.

    The stages have the axes `shared` in common, and no other kernel sees the buffers `private`.
    """
    fixed, swept = (sweep.buffers, sweep.steps) if sweep else (frozenset(), range(0))
    reduces = any(each.kind is Kind.REDUCE for each in stages)

    def arranged(stages: list[Stage], held: set[Expr]) -> Arrangement:
        targets, held = (each for stage in stages for each in stage.targets), held | fixed
        return Arrangement(
            [Step(stage, held, storage, k, k in swept, reduces) for k, stage in enumerate(stages)],
            {each.buffer: each.indices for each in targets if each.buffer in held},
            sweep,
        )

    fetching, fetched = _fetch_rows_once(stages, shared, storage)
    if fetched and sweep is None:
        yield arranged(fetching, private | fetched)
    yield (whole := arranged(stages, private))
    rows = [x for x, axes in whole.local.items() if not shared.issuperset(axes) and x not in fixed]
    rows.sort(key=lambda each: -storage.layouts[each].size.value * each.dtype.bytes)
    for spilled in range(len(rows)):
        yield arranged(stages, private.difference(rows[: spilled + 1]))


def _fetch_rows_once(
    stages: list[Stage], shared: set[Expr], storage: Storage
) -> tuple[list[Stage], set[Expr]]:
    """The stages with a copy in front for each row that several read, and the copies' buffers."""
    written = {each for stage in stages for each in stage.written}
    reads = [each for stage in stages for each in stage.reads if each.buffer not in written]
    rows = {each: _whole_rows(each, shared, storage) for each in reads}
    copies, homes = [], {}
    for row, uses in Counter(rows[each] for each in reads).items():
        if row is not None and uses > 1:
            layout = Layout.dense([extent(each) for each in row.indices])
            homes[row] = storage.declare(row.dtype, layout, f"{row.buffer.name}_rows")
            copies.append(Stage.map(read(homes[row], row.indices), row))
    held = {a: read(homes[row], a.indices) for a, row in rows.items() if row in homes}
    return [*copies, *(stage.swap(held) for stage in stages)], set(homes.values())


def _live_indices(access: Expr) -> tuple[Expr, ...]:
    return tuple(each for each in access.indices if each is not ZERO)


def _whole_rows(access: Expr, shared: set[Expr], storage: Storage) -> Expr | None:
    """If a read is of a unit's own whole rows, a form of it that is the same in every stage."""
    source, indices, axes = access.buffer, access.indices, _live_indices(access)
    if access.mask is not TRUE or any(each.op != "axis" for each in axes):
        return None
    is_whole = tuple(map(extent, indices)) == storage.layouts[source].shape
    if not (is_whole and shared < set(axes) and len(set(axes)) == len(axes)):
        return None
    names = {a: axis(f"r{k}", extent(a)) for k, a in enumerate(axes) if a not in shared}
    return read(source, [names.get(each, each) for each in indices])
