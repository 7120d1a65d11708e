"""How large an index can get as its dynamic symbols vary."""

from __future__ import annotations

from functools import lru_cache, reduce

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import maximum, minimum, substitute
from tdsl.ir.expr.expression import REMEMBERED, Expr, constant


@lru_cache(REMEMBERED)
def ceiling(expr: Expr) -> Expr | None:
    """An index with no dynamic symbol that `expr` never exceeds; None if none is found."""
    if not expr.is_dynamic:
        return expr
    terms = index.polynomial(expr)
    # What depends on most goes first, since its bound may cancel the rest.
    atoms = [atom for factors in terms for atom in factors if atom.is_dynamic]
    atom = max(atoms, key=lambda each: (len(each.free), each.op != "symbol", each.digest))
    using = {factors: scale for factors, scale in terms.items() if atom in factors}
    scale = index.exact_quotient(index.from_polynomial(using), atom)
    if scale is None or any(factors.count(atom) > 1 for factors in using):
        return None
    if not (rises := index.is_nonnegative(scale)) and not index.is_nonnegative(-scale):
        return None
    rest = expr - scale * atom
    bounds, needs_all = _bounds_of(atom, rises)
    found = [ceiling(rest + scale * each) for each in bounds]
    known = [each for each in found if each is not None]
    if not known or (needs_all and len(known) < len(found)):
        return None
    return reduce(maximum if needs_all else minimum, known)


def _bounds_of(atom: Expr, above: bool) -> tuple[list[Expr], bool]:
    """Simpler indices on one side of `atom`, and whether only the farthest is sure to be."""
    op, args = atom.op, atom.args
    if op in ("minimum", "maximum"):
        return list(args), op != ("minimum" if above else "maximum")
    if op == "where":
        test, if_true, if_false = args
        if test.op == "less" and test.args[0].op == "symbol" and test.args[1].is_constant:
            # As in an index that counts from the end if it is negative.
            if_false = substitute(if_false, {test.args[0]: maximum(*test.args)})
        return [if_true, if_false], True
    if op == "floor_divide" and not args[1].is_dynamic and index.bounds(args[1])[0] > 0:
        most = ceiling(args[0] if above else -args[0])
        return ([] if most is None else [(most if above else -most) // args[1]]), False
    is_remainder = op == "remainder" and index.bounds(args[1])[0] >= 0
    if above and (is_remainder or (op in ("symbol", "axis") and args)):
        return [args[-1] - 1], False
    fixed = index.bounds(atom)[above]
    return [constant(fixed)] if isinstance(fixed, int) else [], False
