"""What is known at compile time about the lanes of an index or a mask."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from tdsl.ir.dtypes import BOOL, INDEX, INT32
from tdsl.ir.expr.algebra import all_of, any_lane, evaluate, maximum, minimum, where
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, constant, make, postorder
from tdsl.ir.expr.index import bounds, linear


class Split(NamedTuple):
    """An index as `base + steps + rest`."""

    base: Expr  # a scalar
    steps: tuple[int, ...]  # a number for each lane
    rest: Expr  # a vector that is known only at run time, or ZERO


class Threshold(NamedTuple):
    """The mask `keys < limit`, such as the one on the tail of a loop."""

    keys: tuple[int, ...]
    limit: Expr  # a scalar
    least: float  # that the limit can be

    def passes(self, key: int) -> Expr:
        return TRUE if key < self.least else make("less", BOOL, (constant(key), self.limit))


def terms_of(index: Expr) -> tuple[int, list[tuple[int, Expr]]]:
    """The constant of an index, and its other terms with their coefficients."""
    if index.op == "sum":
        return index.value[0], list(zip(index.value[1], index.args, strict=True))
    return (index.value, []) if index.is_constant else (0, [(1, index)])


@lru_cache(maxsize=256)
def split(index: Expr) -> Split:
    offset, terms = terms_of(index)
    steps = [0] * index.width
    scalars, rest = [], []
    for scale, term in terms:
        if term.width == 1:
            scalars.append((scale, term))
        elif (numbers := _known_lanes(term)) is None:
            rest.append((scale, term))
        else:
            steps = [step + scale * number for step, number in zip(steps, numbers, strict=True)]
    return Split(linear(scalars, offset), tuple(steps), linear(rest) if rest else ZERO)


def _known_lanes(term: Expr) -> tuple[int, ...] | None:
    if term.op == "lane":
        return tuple(range(term.width))
    if term.op == "pattern":
        return tuple(term.value)
    if any(name.op != "lane" for name in term.free):
        return None
    if any(each.op in ("shuffle", "pattern") for each in postorder([term])):
        return None
    return tuple(evaluate(term, {}).tolist())


def fits_32_bits(index: Expr) -> bool:
    low, high = bounds(index)
    return low >= INT32.lowest and high <= INT32.highest


@lru_cache(maxsize=256)
def threshold(mask: Expr) -> Threshold | None:
    is_inverted = mask.op == "invert"
    comparison = mask.args[0] if is_inverted else mask
    if comparison.op != "less" or comparison.args[0].dtype is not INDEX or mask.width == 1:
        return None
    left, right = comparison.args[::-1] if is_inverted else comparison.args
    base, steps, rest = split(linear([(1, left), (-1, right)]))
    if rest is not ZERO or len(steps) != mask.width or max(map(abs, steps)) >= INT32.highest:
        return None
    limit = linear([(-1, base)], int(is_inverted))
    # A loop's position is below its extent, which often cancels the rest of the limit.
    offset, terms = terms_of(limit)
    lowest = [(scale, t.args[0] - 1 if t.op == "axis" and scale < 0 else t) for scale, t in terms]
    return Threshold(steps, limit, bounds(linear(lowest, offset))[0])


def conjuncts(mask: Expr) -> tuple[Expr, list[Expr]]:
    """A mask as the `and` of a scalar and some vectors."""
    scalars: list[Expr] = []
    vectors: list[Expr] = []
    stack, seen = [mask], set()
    while stack:
        if (each := stack.pop()) in seen:
            continue
        seen.add(each)
        if each.op == "bitwise_and" and each.width > 1:
            stack += each.args
        else:
            (scalars if each.width == 1 else vectors).append(each)
    return all_of(scalars), vectors


def all_on(mask: Expr) -> Expr:
    """A scalar: whether every lane is true."""
    scalar, vectors = conjuncts(mask)
    for vector in vectors:
        known = threshold(vector)
        scalar &= known.passes(max(known.keys)) if known else ~any_lane(~vector)
    return scalar


def any_on(mask: Expr) -> Expr:
    """A scalar: whether some lane is true."""
    scalar, vectors = conjuncts(mask)
    if len(vectors) == 1 and (known := threshold(vectors[0])):
        return scalar & known.passes(min(known.keys))
    return any_lane(mask)


def run_of(mask: Expr) -> tuple[Expr, Expr] | None:
    """The first lane that is on and how many are, if they are sure to lie together."""
    scalar, vectors = conjuncts(mask)
    start, stop, lanes = ZERO, constant(mask.width), range(mask.width)
    for known in map(threshold, vectors):
        if known and known.keys == tuple(lanes):
            stop = minimum(stop, known.limit)
        elif known and known.keys == tuple(-k for k in lanes):
            start = maximum(start, 1 - known.limit)
        else:
            return None
    return (start, where(scalar, maximum(stop - start, 0), 0)) if vectors else None
