"""Whether conditions on indices can hold together, by Fourier-Motzkin elimination.

Each term of a polynomial is an unknown integer. What cannot be expressed is left out, which only
admits more solutions, so "impossible" is always right and "possible" may not be.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from tdsl.ir.dtypes import BOOL, INDEX
from tdsl.ir.expr.expression import FALSE, Expr
from tdsl.ir.expr.index import Monomial, Polynomial, bounds, from_polynomial, polynomial

# A condition, and whether it is to hold; or an index that is to be nonnegative.
_Claim: TypeAlias = tuple[Expr, bool]
_MOST_CASES = 48
_MOST_INEQUALITIES = 200


def are_impossible(conditions: Iterable[Expr]) -> bool:
    """True only if no values of the names, within their ranges, make all the conditions hold."""
    return all(_eliminate(case, lambda _: True) is None for case in _cases(conditions))


def requirements(conditions: Iterable[Expr]) -> Iterator[list[Expr]]:
    """For each way in which the conditions might hold, the indices that are then nonnegative.

    These depend neither on dynamic symbols nor on axes.
    """

    def varies(term: Monomial) -> bool:
        return any(a.is_dynamic or any(n.op != "symbol" for n in a.free) for a in term)

    for case in _cases(conditions):
        left = _eliminate(case, varies)
        if left is not None and _eliminate(left, lambda _: True) is not None:
            yield [from_polynomial(each) for each in left]


def _cases(conditions: Iterable[Expr]) -> Iterator[list[Polynomial]]:
    """Systems of nonnegative polynomials, one of which holds if the conditions do."""
    budget = _MOST_CASES
    pending: list[tuple[list[_Claim], list[list[list[_Claim]]], list[Polynomial], set[Expr]]]
    pending = [([(each, True) for each in conditions], [], [], set())]
    while pending:
        claims, choices, system, seen = pending.pop()
        while claims:
            expr, holds = claims.pop()
            if expr.dtype is INDEX:
                system.append(polynomial(expr))
                atoms = dict.fromkeys(a for term in system[-1] for a in term if a not in seen)
                seen.update(atoms)
                found = [each for atom in atoms for each in _meaning(atom)]
                claims += [(_product_bound(t), True) for t in system[-1] if _is_new(t, seen)]
            else:
                found = [_alternatives(expr, holds)]
            for options in found:
                if len(options) == 1:
                    claims += options[0]
                else:
                    choices.append(options)
        if not choices or budget <= 0:
            yield system
        elif _eliminate(system, lambda _: True) is not None:
            options, *rest = choices
            budget -= len(options)
            pending += [(list(each), list(rest), list(system), set(seen)) for each in options]


def _is_new(term: Monomial, seen: set[Expr]) -> bool:
    """Whether this is the first sight of a product that has a least value."""
    if len(term) < 2 or (product := from_polynomial({term: 1})) in seen:
        return False
    seen.add(product)
    return not math.isinf(bounds(product)[0])


def _product_bound(term: Monomial) -> Expr:
    product = from_polynomial({term: 1})
    return product - int(bounds(product)[0])


def _alternatives(condition: Expr, holds: bool) -> list[list[_Claim]]:
    """Lists of claims, all of one of which are true if the condition comes out as `holds`."""
    op, args = condition.op, condition.args
    if op == "constant":
        return [[]] if (condition is not FALSE) == holds else []
    if op == "invert":
        return [[(args[0], not holds)]]
    if op in ("bitwise_and", "bitwise_or") and condition.dtype is BOOL:
        claims = [(each, holds) for each in args]
        return [claims] if (op == "bitwise_and") == holds else [[each] for each in claims]
    if op in ("less", "equal") and args[0].dtype is INDEX:
        gap = args[1] - args[0]
        if op == "less":
            return [[(gap - 1 if holds else -gap, True)]]
        return [[(gap, True), (-gap, True)]] if holds else [[(gap - 1, True)], [(-gap - 1, True)]]
    return [[]]


def _meaning(atom: Expr) -> list[list[list[_Claim]]]:
    """What is known of an unknown, as choices that must all be made."""
    low, high = bounds(atom)
    known = [] if math.isinf(low) else [atom - int(low)]
    known += [] if math.isinf(high) else [int(high) - atom]
    choices: list[list[list[_Claim]]] = []
    op, args = atom.op, atom.args
    if op in ("axis", "symbol") and args:
        known.append(args[0] - 1 - atom)
    elif op in ("minimum", "maximum"):
        gaps = [each - atom if op == "minimum" else atom - each for each in args]
        known += gaps
        choices.append([[(-gap, True)] for gap in gaps])
    elif op == "where":
        sides = ((True, args[1] - atom), (False, args[2] - atom))
        choices.append([[(args[0], holds), (gap, True), (-gap, True)] for holds, gap in sides])
    elif op in ("floor_divide", "remainder") and bounds(args[1])[0] > 0:
        rest = args[0] - args[0] // args[1] * args[1]
        if op == "floor_divide":
            rest = args[0] - atom * args[1]
        else:
            known += [atom - rest, rest - atom]
        known += [rest, args[1] - 1 - rest]
    return [[[(each, True) for each in known]], *choices]


def _eliminate(
    system: Iterable[Polynomial], is_unknown: Callable[[Monomial], bool]
) -> list[Polynomial] | None:
    """What the system says of the other terms; None if it has no solution."""
    rows: dict[frozenset[tuple[Monomial, int]], int] = {}  # the tightest constant for each

    def add(terms: Polynomial) -> bool:
        scales = {term: scale for term, scale in terms.items() if term and scale}
        offset = terms.get((), 0)
        if not scales:
            return offset >= 0
        # Among integers, 2 * x >= 1 is x >= 1.
        common = math.gcd(*scales.values())
        key = frozenset((term, scale // common) for term, scale in scales.items())
        rows[key] = min(rows.get(key, offset // common), offset // common)
        return True

    if not all(map(add, system)):
        return None
    while True:
        signs: dict[Monomial, list[int]] = {}
        for key in rows:
            for term, scale in key:
                signs.setdefault(term, [0, 0])[scale > 0] += 1
        unknowns = list(filter(is_unknown, signs))
        if not unknowns:
            return [{**dict(key), (): offset} for key, offset in rows.items()]
        chosen = min(unknowns, key=lambda t: (math.prod(signs[t]), [a.digest for a in t]))
        using = [key for key in rows if any(term == chosen for term, _ in key)]
        taken = [{**dict(key), (): rows.pop(key)} for key in using]
        if len(rows) + math.prod(signs[chosen]) > _MOST_INEQUALITIES:
            continue
        for lower in (each for each in taken if each[chosen] > 0):
            for upper in (each for each in taken if each[chosen] < 0):
                a, b = -upper[chosen], lower[chosen]
                if not add({t: a * lower.get(t, 0) + b * upper.get(t, 0) for t in lower | upper}):
                    return None
