"""Windows that overlap: a core fetches its part of the image once, with a halo around it.

Its reader then gathers each window from its own L1.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import evaluate
from tdsl.ir.expr.expression import ZERO, Expr
from tdsl.ir.records import record
from tdsl.schedule.tiled.geometry import Lengths, length_of

_LONGEST = 1 << 24  # planning looks at every position


@record(eq=False)
class Reach:
    """The stretch of one dimension of a tensor that a unit's windows cover."""

    along: Expr | None  # the axis of the grid that moves it
    start: Expr  # with that axis at the tile's corner; it may lie before the tensor
    length: int
    whole: int  # the tensor's
    covered: np.ndarray[Any, Any]  # for each tile, the first position inside and the stop

    @property
    def total(self) -> int:
        return int(np.diff(self.covered, axis=0).sum())


Halo = tuple[Reach, ...]


def halo_of(access: Expr, shape: tuple[Expr, ...], tile: Lengths) -> Halo | None:
    """None unless each index is a rising function of one axis of the grid, plus an offset."""
    reaches: list[Reach] = []
    for position, whole in zip(access.indices, shape, strict=True):
        moving = [each for each in tile if each in position.free]
        if len(moving) > 1 or any(each.op != "axis" for each in position.free):
            return None
        along = moving[0] if moving else None
        reach = _reach(position, whole.value, along, 1 if along is None else tile[along])
        if reach is None or (moving and any(each.along is along for each in reaches)):
            return None
        reaches.append(reach)
    return tuple(reaches)


def elements_in(halo: Halo) -> int:
    return math.prod(each.length for each in halo)


@lru_cache(1024)
def _reach(position: Expr, whole: int, along: Expr | None, tile: int) -> Reach | None:
    terms = index.polynomial(position).items()
    base = index.from_polynomial({k: n for k, n in terms if any(along in x.free for x in k)})
    low, high = index.bounds(position - base)
    if not base.free <= {along} or not math.isfinite(high - low):
        return None
    if along is None:
        low, high = max(low, 0), min(high, whole - 1)
        firsts = lasts = np.zeros(1, int)
    elif (values := _rising(base, along)) is None:
        return None
    else:
        firsts, lasts = values[::tile], np.append(values[tile - 1 :: tile], values[-1])
    length = int((lasts[: len(firsts)] - firsts).max() + high - low + 1)
    covered = np.clip([firsts + int(low), firsts + int(low) + length], 0, whole)
    return Reach(along, base + int(low), length, whole, covered) if length > 0 else None


@lru_cache(8)
def _rising(base: Expr, along: Expr) -> np.ndarray[Any, Any] | None:
    if base is ZERO or length_of(along) > _LONGEST:
        return None
    values = np.asarray(evaluate(base, {along: np.arange(length_of(along))}))
    return values if (np.diff(values) >= 0).all() else None
