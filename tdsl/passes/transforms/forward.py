"""Forward mode: each active node gets a tangent beside it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from tdsl.ir.expr.expression import Expr
from tdsl.ir.graph.nodes import Branch, Loop, Node, Output, Region
from tdsl.ir.graph.regions import regions_of
from tdsl.passes.transforms.activity import Activity
from tdsl.passes.transforms.builder import Builder
from tdsl.passes.transforms.copying import Key, key_of
from tdsl.passes.transforms.markers import Custom, CustomResult
from tdsl.passes.transforms.reverse import pull_back
from tdsl.passes.transforms.sweeps import Differentiation
from tdsl.passes.transforms.tangents import tangent_of
from tdsl.passes.transforms.tapes import bound_lists


def push_forward(
    builder: Builder, nodes: Sequence[Node], seeds: dict[Node, Node], outputs: Sequence[Node]
) -> tuple[Forward, list[Node]]:
    """The values of `nodes`, and the tangents of `outputs`, given those of some inputs."""
    sweep = Forward(builder, Activity(builder, nodes, seeds, outputs))
    sweep.tangents.update(seeds.items())
    bound_lists(sweep, nodes)
    sweep.run(nodes)
    return sweep, [sweep.tangent(each) for each in outputs]


class Forward(Differentiation):
    def __init__(self, builder: Builder, active: Activity) -> None:
        super().__init__(builder, active)
        self.tangents: dict[Key, Node] = {}

    def inside(self, region: Region, given: Sequence[Node] = ()) -> Self:
        inner = super().inside(region, given)
        inner.tangents = dict(self.tangents)
        return inner

    def tangent(self, node: Node) -> Node:
        return self.tangents.get(key_of(node)) or self.zeros_like(node)

    def differentiate(self, node: Node) -> None:
        builder = self.builder
        if isinstance(node, Loop | Branch):
            self._control(node, self.active.positions(node))
        elif isinstance(node, Custom):
            self._custom(node)
        elif isinstance(node, CustomResult):
            own = self.tangents.get(key_of(node.inputs[0]))
            total = builder.total([own, self.tangents.get((node.inputs[1], node.position))])
            self.tangents[node] = total or self.zeros_like(node)
        elif not isinstance(node, Output):
            tangents = [self.tangents.get(key_of(each)) for each in node.inputs]
            builder.derive_from(node, "jvp")
            self.tangents[node] = tangent_of(builder, self.rebound(node), self[node], tangents)

    def _control(self, node: Loop | Branch, positions: list[int]) -> None:
        builder, count = self.builder, len(regions_of(node)[0].results)

        def results(inner: Forward, region: Region) -> list[Node]:
            return [*inner.results(region), *(inner.tangent(region.results[k]) for k in positions)]

        def trip(counter: Expr, *carried: Node) -> list[Node]:
            assert isinstance(node, Loop)
            inner, parameters = self.on_trip(node, counter, carried), node.body.parameters
            inner.tangents.update(zip([parameters[k] for k in positions], carried[count:]))  # noqa: B905
            return results(inner, node.body)

        if isinstance(node, Loop):
            initial = [self[each] for each in node.initial]
            initial += [self.tangent(node.initial[k]) for k in positions]
            outputs = builder.loop(self.trips(node), initial, trip, node.going)
        else:
            condition = self[node.inputs[0]]
            outputs = builder.branch(
                condition, regions_of(node), lambda x: results(self.inside(x), x)
            )
        self.set_outputs(node, outputs[:count])
        self.tangents.update(zip([(node, k) for k in positions], outputs[count:], strict=True))

    def _custom(self, node: Custom) -> None:
        """The user's rule is linear in the cotangents, and its transpose is the forward rule."""
        nodes = self.builder.recording.nodes
        cotangents = [self.builder.variable(self.zeros_like(x)) for x in node.pullback.parameters]
        start = len(nodes)
        gradients = self.apply_rule(node, cotangents)
        tangents = [self.tangent(each.inputs[0]) for each in node.arguments]
        found = pull_back(self.builder, nodes[start:], cotangents, gradients, tangents)
        self.tangents.update(((node, k), each) for k, each in enumerate(found))
