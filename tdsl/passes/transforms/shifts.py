"""Finding shifts that cancel, such as the maximum in `exp(x - max) / sum(exp(x - max))`.

The derivative by one is exactly zero, but working that out would take several passes and leave
rounding errors. They are found by algebra, so a softmax counts however it is written.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tdsl.ir.dtypes import BOOL
from tdsl.ir.expr.algebra import substitute_all
from tdsl.ir.expr.expression import TRUE, Expr
from tdsl.ir.graph.nodes import Iota, Map, Matmul, Node, Reduce, Reindex, axes_of
from tdsl.ir.graph.regions import regions_of
from tdsl.ir.records import record
from tdsl.passes.transforms.builder import Builder, is_literal
from tdsl.passes.transforms.copying import Copier


@record
class _Effect:
    """When the shift grows by d, a node grows by `rate * d[at]`, or by the factor exp of that."""

    is_factor: bool
    rate: float
    at: tuple[Expr, ...]

    def scaled(self, scale: float) -> _Effect:
        return _Effect(self.is_factor, self.rate * scale, self.at)

    def read_at(self, indices: Sequence[Expr | None]) -> _Effect | None:
        """None if the effect differs along an axis that has no index, because it is reduced."""
        axes = {name for each in self.at for name in each.free if name.op == "axis"}
        values = {name: at for name in axes if (at := indices[int(name.name[1:])]) is not None}
        if len(values) < len(axes):
            return None
        return _Effect(self.is_factor, self.rate, tuple(substitute_all(self.at, values)))


def cancelling_shifts(
    builder: Builder, nodes: Sequence[Node], outputs: Iterable[Node]
) -> Iterator[Node]:
    """The nodes, here and in the regions, that are subtracted and yet change no output."""
    users, shifts, results = defaultdict(list), dict[Node, None](), set(outputs)
    for position, node in enumerate(nodes):
        for each in node.inputs:
            users[each].append(position)
        for region in regions_of(node):
            yield from cancelling_shifts(builder, region.nodes, region.results)
        if type(node) is Map and node.op == "subtract":
            shift = node.inputs[1]
            while type(shift) is Reindex:
                shift = shift.inputs[0]
            shifts[shift] = None

    def cancels(shift: Node) -> bool:
        effects = {shift: _Effect(False, 1, axes_of(builder.shape(shift)))}
        pending, last = list(users[shift]), -1
        while pending:
            if (position := heapq.heappop(pending)) == last:
                continue
            node, last = nodes[position], position
            if type(node) is Map and node.dtype is BOOL:
                continue
            effect = _effect_on(builder, node, [effects.get(each) for each in node.inputs])
            if effect is None:
                return False
            if effect.rate:
                effects[node] = effect
                for user in users[node]:
                    heapq.heappush(pending, user)
        return results.isdisjoint(effects)

    own = set(nodes)
    yield from (
        each for each in shifts if each in own and isinstance(each, Map | Reduce) and cancels(each)
    )


def _effect_on(builder: Builder, node: Node, effects: list[_Effect | None]) -> _Effect | None:
    """None if it is not of that simple form."""
    first, shape = effects[0], builder.shape(node)
    if type(node) is Map and node.dtype.is_float:
        pairs = zip(effects, node.inputs, strict=True)
        return _of_map(
            node, [e and e.read_at(builder.positions(builder.shape(x), shape)) for e, x in pairs]
        )
    if first is None or any(effects[1:]):
        return None
    if type(node) is Reindex and node.mask is TRUE and len(node.inputs) == 1:
        return first.read_at(Copier(builder).rebound(node).indices)
    if isinstance(node, Reduce) and node.combiner == ("sum" if first.is_factor else "max"):
        kept = iter(axes_of(shape))
        return first.read_at(
            [None if k in node.axes else next(kept) for k in range(len(node.inputs[0].shape))]
        )
    if isinstance(node, Matmul) and first.is_factor:
        return first.read_at(
            [*builder.positions(builder.shape(node.inputs[0])[:-1], shape[:-1]), None]
        )
    return None


def _of_map(node: Map, effects: list[_Effect | None]) -> _Effect | None:
    one, *others = filter(None, effects)
    if any((each.is_factor, each.at) != (one.is_factor, one.at) for each in others):
        return None
    rates = [each.rate if each else 0 for each in effects]
    unaffected = [x for x, each in zip(node.inputs, effects, strict=True) if not each]
    if node.op == "cast" or (node.op == "negative" and one.is_factor):
        return one
    if node.op == ("log" if one.is_factor else "exp"):
        return _Effect(not one.is_factor, one.rate, one.at)
    if node.op in (
        signs := {"multiply": 1, "divide": -1} if one.is_factor else {"add": 1, "subtract": -1}
    ):
        return _Effect(one.is_factor, rates[0] + signs[str(node.op)] * rates[1], one.at)
    if node.op == "where" and not effects[0]:
        absorbing = 0 if one.is_factor else -math.inf
        return one if rates[1] == rates[2] or is_literal(unaffected[-1], absorbing) else None
    if one.is_factor:
        return one if node.op in ("add", "subtract") and rates[0] == rates[1] else None
    if node.op == "negative":
        return one.scaled(-1)
    if node.op == "multiply" and unaffected and isinstance(scale := unaffected[0], Iota):
        return one.scaled(scale.value.value) if scale.value.is_constant else None
    return None
