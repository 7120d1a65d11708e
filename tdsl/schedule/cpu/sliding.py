"""Sliding windows: stages with halos take turns, a row each, and keep only the rows still needed.

Tiles can then be as wide as the image and very tall, so memory is read in order and little of the
work is repeated.
"""

from __future__ import annotations

from collections.abc import Sequence

from tdsl.ir.expr.expression import Expr
from tdsl.ir.stages.stage import Stage, volume
from tdsl.schedule.context import Context
from tdsl.schedule.contraction import find_contraction
from tdsl.schedule.cpu.tuning import CpuTuning
from tdsl.schedule.grid import halo_of


def sliding_axis(shared: Sequence[Expr], stages: Sequence[Stage], context: Context) -> Expr | None:
    """The outermost axis with a halo, if what lies inside it makes long rows."""
    for slot, along in enumerate(shared[:-1]):
        halos = [halo_of(stage, along) for stage in stages]
        if any(halos):
            is_long = volume(shared[slot + 1 :]) >= CpuTuning.of(context).shortest_sliding_row
            suits = not any(map(find_contraction, stages)) and _keeps_order(stages, halos)
            return along if suits and context.sizes.prefer(is_long) else None
    return None


def _keeps_order(stages: Sequence[Stage], halos: Sequence[int]) -> bool:
    """A stage with less of a halo lags, so what it reads must not be overwritten by a later one."""
    least: dict[Expr, int] = {}
    for stage, halo in zip(stages, halos, strict=True):
        if any(least.get(each, halo) < halo for each in stage.written):
            return False
        for each in stage.reads:
            least[each.buffer] = min(least.get(each.buffer, halo), halo)
    return True
