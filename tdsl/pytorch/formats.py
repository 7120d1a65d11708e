"""Which tensors of a graph the options `weights=` and `activations=` apply to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch.fx import Graph, Node

from tdsl.lang.tracer import nested
from tdsl.pytorch.tensors import value_of
from tdsl.pytorch.updates import is_update

aten = torch.ops.aten
# The positions of the two factors among the arguments.
FACTORS = {aten.mm.default: (0, 1), aten.addmm.default: (1, 2), aten.convolution.default: (0, 1)}


class Formats:
    """`matrices` are parameters, or their transposes, that a product reads. `narrow` tensors are
    the other parameters, and all that is computed from any parameter.

    Masks and tables of positions are neither, and keep the precision that they need.
    """

    def __init__(
        self, graph: Graph, inputs: Sequence[Any], weights: str | None, activations: str | None
    ) -> None:
        self.weights, self.activations = weights or activations, activations
        updated = {node.args[0] for node in graph.nodes if is_update(node)}
        self.parameters = {
            node
            for node in graph.find_nodes(op="placeholder")
            if isinstance(origin := node.meta.get("desc"), PlainAOTInput)
            and isinstance(inputs[origin.idx], torch.nn.Parameter)
            and is_float(value_of(node))
            and node not in updated
        }
        self.matrices: set[Node] = set()
        self.narrow: set[Node] = set()
        reached = set(self.parameters)
        for node in graph.nodes:
            if self.weights and node.target in FACTORS:
                self.matrices.update(filter(self._is_weight, factors_of(node)))
            if node in reached or not reached.isdisjoint(node.all_input_nodes):
                reached.add(node)
                if activations and any(map(is_float, nested.leaves(value_of(node)))):
                    self.narrow.add(node)

    def _is_weight(self, node: Node) -> bool:
        is_turned = node.target is aten.permute.default
        return (node.args[0] if is_turned else node) in self.parameters


def factors_of(node: Node) -> list[Node]:
    return [node.args[k] for k in FACTORS.get(node.target, ())]


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
