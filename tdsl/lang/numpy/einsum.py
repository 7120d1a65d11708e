"""Sums of products over labelled axes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import combinations
from string import ascii_letters
from typing import Any, TypeAlias

from tdsl.ir.dtypes import BOOL, DType
from tdsl.ir.errors import ShapeError
from tdsl.ir.expr.expression import ONE, ZERO, Expr
from tdsl.ir.records import record
from tdsl.lang.numpy.promotion import require_castable, result_type
from tdsl.lang.tracer.context import DomainError, decide
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import (
    ArrayLike,
    apply,
    arithmetic_dtype,
    as_dtype,
    as_tensor,
    bilinear,
    cast,
    reduce,
    reindex,
    view,
)
from tdsl.lang.tracer.shapes import count, describe, equate, hint, integer
from tdsl.lang.tracer.tensor import Tensor

Labels: TypeAlias = Sequence[Hashable]


@record(eq=False)
class Term:
    """A tensor with a label for each axis. An axis of extent 1 broadcasts."""

    tensor: Tensor
    labels: Labels

    def indices(self, labels: Labels, positions: Sequence[Expr]) -> list[Expr]:
        pairs = zip(self.labels, self.tensor.extents, strict=True)
        return [ZERO if n is ONE else positions[labels.index(label)] for label, n in pairs]


def sum_of_products(factors: Sequence[Tensor], summed: int) -> Tensor:
    """The product of one or two tensors of one shape and dtype, summed over the last axes."""
    product, dtype = factors[0], factors[0].element
    if len(factors) > 1 and dtype.is_complex:
        return bilinear(lambda *pair: sum_of_products(pair, summed), *factors)
    if len(factors) > 1:
        product = apply("bitwise_and" if dtype is BOOL else "multiply", factors, [dtype] * 2, dtype)
    axes = range(product.ndim - summed, product.ndim)
    return reduce(
        "max" if dtype is BOOL else "sum", [product], axes, dtype, dtype, len(factors) > 1
    )


def contract(terms: Sequence[Term], output: Labels, dtype: DType | None = None) -> Tensor:
    """Multiply the terms and sum over every label that is not in `output`."""
    dtype = dtype or result_type(*[term.tensor for term in terms])
    extents = _extents(terms)
    wide = arithmetic_dtype(dtype)
    pending = [Term(cast(cast(term.tensor, dtype), wide), term.labels) for term in terms]

    def kept(group: Sequence[Term]) -> list[Hashable]:
        needed = {*output, *(k for term in pending if term not in group for k in term.labels)}
        return [label for label in _labels(group) if label in needed]

    def combined(group: Sequence[Term], labels: Labels) -> Term:
        every = [*labels, *(label for label in _labels(group) if label not in labels)]
        shape = tuple(integer(extents[label]) for label in every)
        factors = [
            reindex(term.tensor, "broadcast", shape, lambda *at, term=term: term.indices(every, at))
            for term in group
        ]
        return Term(sum_of_products(factors, len(every) - len(labels)), labels)

    def cost(pair: Sequence[Term]) -> Expr:
        return sum(
            (count(extents[k] for k in labels) for labels in (_labels(pair), kept(pair))), ZERO
        )

    for position, term in enumerate(pending if len(pending) > 1 else ()):
        if len(labels := kept([term])) < len(set(term.labels)):
            pending[position] = combined([term], labels)
    while len(pending) > 2:
        pairs = list(combinations(pending, 2))
        pairs = [(a, b) for a, b in pairs if set(a.labels) & set(b.labels)] or pairs
        # The order decides the rounding, so it is guarded and not merely guessed from this call.
        best = pairs[0]
        for pair in pairs[1:]:
            best = pair if decide(cost(pair) < cost(best)) else best
        pending = [combined(best, kept(best)), *(term for term in pending if term not in best)]
    return cast(combined(pending, output).tensor, dtype)


def _labels(terms: Sequence[Term]) -> list[Hashable]:
    return list(dict.fromkeys(label for term in terms for label in term.labels))


def _extents(terms: Sequence[Term]) -> dict[Hashable, Expr]:
    extents: dict[Hashable, Expr] = {}
    for term in terms:
        own: dict[Hashable, Expr] = {}
        for label, n in zip(term.labels, term.tensor.extents, strict=True):
            known = own.get(label, extents.get(label, ONE))
            may_broadcast = label not in own and (known is ONE or n is ONE)
            if not may_broadcast and not equate(known, n):
                shapes = " and ".join(describe(each.tensor.extents) for each in terms)
                name = f"axis {label!r}" if isinstance(label, str) else "a shared axis"
                raise ShapeError(f"in shapes {shapes}, {name} is both {hint(known)} and {hint(n)}")
            own[label] = n
            if extents.get(label, ONE) is ONE:
                extents[label] = n
    return extents


@library()
def einsum(
    *operands: ArrayLike, dtype: Any = None, casting: str = "safe", optimize: Any = False
) -> Tensor:
    """Einstein summation, as in NumPy.

    Three or more operands are contracted cheapest pair first, whatever `optimize` says.
    """
    if operands and isinstance(operands[0], str):
        subscripts, arrays = operands[0].replace(" ", ""), operands[1:]
    else:
        subscripts, arrays = _from_sublists(operands), operands[: len(operands) // 2 * 2 : 2]
    inputs, arrow, result = subscripts.partition("->")
    if len(inputs.split(",")) != len(arrays):
        raise DomainError(f"{subscripts!r} does not describe {len(arrays)} operands")
    tensors = [as_tensor(each) for each in arrays]
    terms = [
        Term(x, _parse(text, x.ndim)) for x, text in zip(tensors, inputs.split(","), strict=True)
    ]
    uses = Counter(label for term in terms for label in term.labels)
    if not arrow:
        result = "..." + "".join(sorted(k for k in uses if isinstance(k, str) and uses[k] == 1))
    unnamed = sum(isinstance(label, int) for label in uses)
    if unnamed and "..." not in result:
        raise DomainError(f"the output of {subscripts!r} needs '...' for the unnamed axes")
    output = _parse(result, len(result.replace("...", "")) + unnamed)
    if len(set(output)) < len(output) or not uses.keys() >= set(output):
        raise DomainError(f"each output label of {subscripts!r} must be an input's, and occur once")
    for x in tensors if dtype is not None else ():
        require_castable(x.element, as_dtype(dtype), casting)
    if len(terms) == 1 and len(output) == len(uses) and dtype is None:
        shape = tuple(map(_extents(terms).__getitem__, output))
        return view(tensors[0], "einsum", shape, lambda *at: terms[0].indices(output, at))
    return contract(terms, output, None if dtype is None else as_dtype(dtype))


def _parse(text: str, rank: int) -> Labels:
    """The axes under an ellipsis are numbered from its end, which is how they broadcast."""
    before, ellipsis, after = text.partition("...")
    if not set(before + after) <= set(ascii_letters):
        raise DomainError(f"subscripts are letters and at most one '...', unlike {text!r}")
    unnamed = rank - len(before + after)
    if unnamed < 0 or (unnamed and not ellipsis):
        raise ShapeError(f"subscripts {text!r} do not fit an operand of dimension {rank}")
    return [*before, *range(-unnamed, 0), *after]


def _from_sublists(operands: Sequence[Any]) -> str:
    """The subscripts of the form `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""
    letters = dict(enumerate(sorted(ascii_letters))) | {...: "..."}

    def text(sublist: Sequence[Any]) -> str:
        return "".join(letters.get(label if label is ... else int(label), "?") for label in sublist)

    output = f"->{text(operands[-1])}" if len(operands) % 2 else ""
    return ",".join(map(text, operands[1::2])) + output
