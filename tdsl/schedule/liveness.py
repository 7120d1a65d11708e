"""Letting a buffer take over the memory of one that is dead."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

from tdsl.ir.expr.algebra import maximum
from tdsl.ir.expr.expression import Expr


def share_memory(
    uses: Sequence[Sequence[Expr]], sizes: Mapping[Expr, Expr]
) -> dict[tuple[Expr, ...], Expr]:
    """Given the buffers of each step, blocks of memory: the buffers that take turns, and its size.

    A buffer prefers a block that has held one of its own size, and then the last to fall free.
    """
    last_use = {each: number for number, used in enumerate(uses) for each in used}
    blocks: list[dict[Expr, Expr]] = []
    homes: dict[Expr, dict[Expr, Expr]] = {}
    free: list[dict[Expr, Expr]] = []
    for number, used in enumerate(uses):
        for each in (each for each in used if each not in homes):
            if not free:
                blocks.append({})
                free.append(blocks[-1])
            best = max(range(len(free)), key=lambda k: (sizes[each] in free[k].values(), k))
            homes[each] = free.pop(best)
            homes[each][each] = sizes[each]
        free += [homes[each] for each in dict.fromkeys(used) if last_use[each] == number]
    return {tuple(block): reduce(maximum, dict.fromkeys(block.values())) for block in blocks}
