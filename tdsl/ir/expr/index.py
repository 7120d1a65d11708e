"""The simplifier for index arithmetic.

An index is kept as a polynomial over atoms (symbols, axes, quotients, ...), so equal indices are
the same object. Ranges are known, so the `//` and `%` of a reshape fold away. Division floors, as
in Python, and a divisor is assumed not to be zero.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache, reduce
from typing import TypeAlias

from tdsl.ir.dtypes import BOOL, INDEX
from tdsl.ir.expr.expression import FALSE, ONE, REMEMBERED, TRUE, ZERO, Expr, constant, make

Monomial: TypeAlias = tuple[Expr, ...]
Polynomial: TypeAlias = dict[Monomial, int]

_PROOF_DEPTH = 8
_PROOF_DEGREE = 9  # each further factor in a term would double the time


def polynomial(expr: Expr) -> Polynomial:
    if expr.op == "constant":
        return {(): expr.value} if expr.value else {}
    if expr.op != "sum":
        return {_factors(expr): 1}
    offset, coefficients = expr.value
    terms = dict(zip(map(_factors, expr.args), coefficients, strict=True))
    if offset:
        terms[()] = offset
    return terms


def from_polynomial(terms: Polynomial) -> Expr:
    ordered = [factors for factors, scale in terms.items() if scale and factors]
    offset = terms.get((), 0)
    if not ordered:
        return constant(offset)
    if len(ordered) > 1:
        ordered.sort(key=_rank)
    args = tuple([f[0] if len(f) == 1 else make("product", INDEX, f) for f in ordered])
    coefficients = tuple([terms[factors] for factors in ordered])
    if coefficients == (1,) and not offset:
        return args[0]
    return make("sum", INDEX, args, (offset, coefficients))


def _factors(term: Expr) -> Monomial:
    return term.args if term.op == "product" else (term,)


@lru_cache(REMEMBERED)
def _atom_rank(atom: Expr) -> tuple[int, str, int]:
    if atom.op in ("axis", "symbol"):
        return 0 if atom.op == "axis" else 2, atom.name, atom.digest
    return 3 if atom.op == "lane" else 1, "", atom.digest


@lru_cache(REMEMBERED)
def _rank(factors: Monomial) -> tuple[int, list[tuple[int, str, int]]]:
    return -len(factors), [_atom_rank(atom) for atom in factors]


def _accumulate(total: Polynomial, terms: Polynomial, scale: int = 1) -> Polynomial:
    for factors, coefficient in terms.items():
        if summed := total.get(factors, 0) + scale * coefficient:
            total[factors] = summed
        else:
            total.pop(factors, None)
    return total


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for first, a in left.items():
        for second, b in right.items():
            factors = first + second
            if first and second:
                factors = tuple(sorted(factors, key=_atom_rank))
            total[factors] = total.get(factors, 0) + a * b
    return total


def linear(terms: Iterable[tuple[int, Expr]], offset: int = 0) -> Expr:
    total: Polynomial = {(): offset}
    for scale, term in terms:
        _accumulate(total, polynomial(term), scale)
    return from_polynomial(total)


def product(factors: Iterable[Expr]) -> Expr:
    terms = [polynomial(factor) for factor in factors if factor is not ONE]
    return from_polynomial(reduce(_times, terms)) if terms else ONE


@lru_cache(REMEMBERED)
def coefficient(expr: Expr, name: Expr) -> Expr | None:
    """How far `expr` moves when `name` grows by one; None if that is not always the same."""
    if name not in expr.free:
        return ZERO
    step: Polynomial = {}
    for factors, scale in polynomial(expr).items():
        others = tuple(atom for atom in factors if name not in atom.free)
        if len(others) == len(factors):
            continue
        if len(others) != len(factors) - 1 or name not in factors:
            return None
        step[others] = scale
    return from_polynomial(step)


def bounds(expr: Expr) -> tuple[float, float]:
    """The least and greatest value of an index, either of which may be infinite."""
    if expr.bounds is None:
        expr.bounds = _find_bounds(expr)
    return expr.bounds


def _find_bounds(expr: Expr) -> tuple[float, float]:
    op = expr.op
    if op == "constant":
        return expr.value, expr.value
    if op == "symbol":
        least = -math.inf if expr.value[1] is None else expr.value[1]
        return least, max(bounds(expr.args[0])[1] - 1, least) if expr.args else math.inf
    if op == "cast" and expr.args[0].dtype.kind == "u" and expr.args[0].dtype.bits < 64:
        return 0, expr.args[0].dtype.highest
    if op == "lane":
        return 0, expr.value - 1
    if op == "axis":
        return 0, max(bounds(expr.args[0])[1] - 1, 0)
    if op == "sum":
        low = high = expr.value[0]
        for scale, term in zip(expr.value[1], expr.args, strict=True):
            least, most = bounds(term) if scale > 0 else bounds(term)[::-1]
            low, high = low + scale * least, high + scale * most
        return low, high
    if op == "product":
        low = high = 1
        for factor in expr.args:
            corners = [a * b if a and b else 0 for a in (low, high) for b in bounds(factor)]
            low, high = min(corners), max(corners)
        return low, high
    if op in ("minimum", "maximum", "where", "floor_divide", "remainder"):
        (a_low, a_high), (b_low, b_high) = bounds(expr.args[-2]), bounds(expr.args[-1])
        if op == "minimum":
            return min(a_low, b_low), min(a_high, b_high)
        if op == "maximum":
            return max(a_low, b_low), max(a_high, b_high)
        if op == "where":
            return min(a_low, b_low), max(a_high, b_high)
        if b_low >= 0 and op == "remainder":
            return 0, min(b_high - 1, a_high if a_low >= 0 else math.inf)
        if b_low >= 0:
            divisors = max(b_low, 1), max(b_high, 1)
            return (
                min(_floor(a_low, divisor) for divisor in divisors),
                max(_floor(a_high, divisor) for divisor in divisors),
            )
    return -math.inf, math.inf


def _floor(dividend: float, divisor: float) -> float:
    if math.isinf(dividend):
        return dividend
    return -(dividend < 0) if math.isinf(divisor) else dividend // divisor


@lru_cache(REMEMBERED)
def is_nonnegative(expr: Expr) -> bool:
    """True only if `expr >= 0` is proved."""
    low, high = bounds(expr)
    return low >= 0 or (high >= 0 and _prove(polynomial(expr), _PROOF_DEPTH))


def _ceilings(atom: Expr) -> list[Expr]:
    """Expressions that `atom` never exceeds."""
    is_position = atom.op in ("axis", "symbol") and atom.args
    if is_position or (atom.op == "remainder" and bounds(atom.args[1])[0] >= 0):
        return [linear([(1, atom.args[-1])], -1)]
    if atom.op == "minimum":
        return list(atom.args)
    if atom.op == "floor_divide" and bounds(atom.args[1])[0] >= 0:
        for ceiling in _ceilings(atom.args[0]):
            whole, rest = _divide(polynomial(linear([(1, ceiling)], 1)), polynomial(atom.args[1]))
            if not rest:
                return [linear([(1, from_polynomial(whole))], -1)]
    high = bounds(atom)[1]
    return [] if math.isinf(high) else [constant(high)]


def _prove(terms: Polynomial, depth: int) -> bool:
    if max(map(len, terms), default=0) > _PROOF_DEGREE:
        return False
    # Measured from its least value every atom is nonnegative, so positive coefficients suffice.
    shifted: Polynomial = {}
    unbounded = {atom for factors in terms for atom in factors if math.isinf(bounds(atom)[0])}
    if unbounded and not any(unbounded & a.free for f in terms for a in f if a.op == "axis"):
        return False  # only the ceiling of an axis can cancel a number of unknown sign
    for factors, scale in () if unbounded else terms.items():
        term: Polynomial = {(): scale}
        for atom in factors:
            low = bounds(atom)[0]
            term = _times(term, {(atom,): 1, (): int(low)} if low else {(atom,): 1})
        _accumulate(shifted, term)
    if not unbounded and all(scale >= 0 for scale in shifted.values()):
        return True
    # Otherwise push one subtracted atom to its ceiling, which can only lower the total.
    # The counter of an inner loop goes first, since its ceiling may cancel an outer one's.
    for factors, scale in sorted(terms.items(), key=lambda term: -_nesting(term[0])):
        if scale > 0 or not depth or any(bounds(atom)[0] < 0 for atom in factors):
            continue
        for position, atom in enumerate(factors):
            if ceilings := _ceilings(atom):
                others = {factors[:position] + factors[position + 1 :]: scale}
                rest = {key: value for key, value in terms.items() if key is not factors}
                return any(
                    _prove(_accumulate(dict(rest), _times(others, polynomial(ceiling))), depth - 1)
                    for ceiling in ceilings
                )
    return False


def _nesting(factors: Monomial) -> int:
    return sum(len(atom.free) for atom in factors if atom.op == "symbol" and atom.args)


def _without(factors: Monomial, removed: Monomial) -> Monomial | None:
    left = list(factors)
    for atom in removed:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


def _divide(dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Long division: a quotient and rest with dividend = divisor * quotient + rest."""
    quotient: Polynomial = {}
    rest = dict(dividend)
    lead = min(divisor, key=_rank)
    while True:
        for factors in sorted(rest, key=_rank):
            left = _without(factors, lead)
            if left is not None and rest[factors] % divisor[lead] == 0:
                step = {left: rest[factors] // divisor[lead]}
                _accumulate(quotient, step)
                _accumulate(rest, _times(step, divisor), -1)
                break
        else:
            return quotient, rest


def exact_quotient(dividend: Expr, divisor: Expr) -> Expr | None:
    """`dividend / divisor`, if that is a whole number whatever the symbols are."""
    if divisor is ZERO:
        return None
    quotient, rest = _divide(polynomial(dividend), polynomial(divisor))
    return None if rest else from_polynomial(quotient)


def _within(value: Expr, limit: Expr) -> bool:
    return is_nonnegative(value) and is_nonnegative(linear([(1, limit), (-1, value)], -1))


@lru_cache(REMEMBERED)
def divide(dividend: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """The floor quotient and the remainder."""
    if divisor is ZERO:
        return ZERO, ZERO
    if dividend.is_constant and divisor.is_constant:
        return constant(dividend.value // divisor.value), constant(dividend.value % divisor.value)
    whole_terms, rest_terms = _divide(polynomial(dividend), polynomial(divisor))
    whole, rest = from_polynomial(whole_terms), from_polynomial(rest_terms)
    if rest is ZERO or _within(rest, divisor):
        return whole, rest
    if whole is not ZERO and bounds(dividend)[0] >= 0 > bounds(rest)[0]:
        whole, rest = ZERO, dividend  # keep what is known about the sign
    quotient, remainder = _divide_rest(rest, divisor)
    return linear([(1, whole), (1, quotient)]), remainder


def _divide_rest(rest: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    quotient = make("floor_divide", INDEX, (rest, divisor))
    remainder = make("remainder", INDEX, (rest, divisor))
    if bounds(divisor)[0] < 0:
        return quotient, remainder
    if rest.is_constant and divisor.is_constant:
        return divide(rest, divisor)
    if rest.op == "floor_divide" and bounds(rest.args[1])[0] >= 0:
        return divide(rest.args[0], product([rest.args[1], divisor]))[0], remainder
    if rest.op == "remainder" and exact_quotient(rest.args[1], divisor) is not None:
        return quotient, divide(rest.args[0], divisor)[1]
    # (g * high + low) // (g * d) is high // d when low < g.
    for name in polynomial(rest) if rest.op == "sum" else ():
        group = coefficient(rest, name[0]) if name and name[0].op != "symbol" else None
        if group is None or group is ONE or bounds(group)[0] < 1:
            continue
        smaller = exact_quotient(divisor, group)
        high, low = map(from_polynomial, _divide(polynomial(rest), polynomial(group)))
        if smaller is not None and _within(low, group):
            quotient, middle = divide(high, smaller)
            return quotient, linear([(1, product([middle, group])), (1, low)])
    return quotient, remainder


def recombine(expr: Expr) -> Expr:
    """Turn `x // n * n + x % n` back into `x`, wherever that removes a division."""

    def divisions(terms: Polynomial) -> list[Expr]:
        return [a for factors in terms for a in factors if a.op in ("floor_divide", "remainder")]

    terms = polynomial(expr)
    for atom in divisions(terms):
        if atom.op != "remainder":
            continue
        dividend, divisor = atom.args
        multiple = product([divide(dividend, divisor)[0], divisor])
        change = linear([(1, dividend), (-1, multiple), (-1, atom)])
        changed = _accumulate(dict(terms), _times(_scale_of(terms, atom), polynomial(change)))
        if len(set(divisions(changed))) < len(set(divisions(terms))):
            return recombine(from_polynomial(changed))
    return expr


def _scale_of(terms: Polynomial, atom: Expr) -> Polynomial:
    lefts = ((_without(factors, (atom,)), scale) for factors, scale in terms.items())
    return {left: scale for left, scale in lefts if left is not None}


def less(left: Expr, right: Expr) -> Expr:
    if is_nonnegative(linear([(1, right), (-1, left)], -1)):
        return TRUE
    if is_nonnegative(linear([(1, left), (-1, right)])):
        return FALSE
    return make("less", BOOL, (left, right))


def equal(left: Expr, right: Expr) -> Expr:
    if left is right:
        return TRUE
    if less(left, right) is TRUE or less(right, left) is TRUE:
        return FALSE
    return make("equal", BOOL, (left, right))


def extreme(op: str, left: Expr, right: Expr) -> Expr:
    """The "minimum" or "maximum" of two indices."""
    for small, large in ((left, right), (right, left)):
        if is_nonnegative(linear([(1, large), (-1, small)])):
            return small if op == "minimum" else large
    return make(op, INDEX, (left, right))
