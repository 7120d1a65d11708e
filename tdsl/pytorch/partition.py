"""Dividing an ATen graph into segments that tdsl compiles, and the rest, which PyTorch runs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch._higher_order_ops.effects import with_effects
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from tdsl.lang.tracer import nested
from tdsl.pytorch.extents import formula
from tdsl.pytorch.library import is_routine
from tdsl.pytorch.lowerings.complex_numbers import takes_complex
from tdsl.pytorch.lowerings.table import lowering_of
from tdsl.pytorch.segments import PYTHON_FUNCTIONS
from tdsl.pytorch.tensors import DTYPES, has_gaps, used_results, value_of
from tdsl.pytorch.updates import base_of, is_update

# Takes inputs, nodes and outputs.
Compiler: TypeAlias = Callable[[Sequence[Node], Sequence[Node], Sequence[Node]], Callable[..., Any]]

aten = torch.ops.aten
_ALLOCATIONS = (aten.empty.memory_format, aten.empty_permuted.default, aten.empty_strided.default)


def _tensors(value: Any) -> list[torch.Tensor]:
    return [each for each in nested.leaves(value) if isinstance(each, torch.Tensor)]


def _is_free(node: Node) -> bool:
    """Whether the node touches no elements, so that each side may do it for itself.

    Views that leave the graph are made by PyTorch, and so alias what they would in eager mode.
    """
    if node.target is operator.getitem:
        return _is_free(node.args[0])
    if isinstance(node.target, torch._ops.OpOverload) and not node.target.is_view:
        return node.target in (*_ALLOCATIONS, *PYTHON_FUNCTIONS, aten._unsafe_view.default)
    return node.op == "call_function" and (
        node.target in PYTHON_FUNCTIONS or isinstance(node.target, torch._ops.OpOverload)
    )


def _obstacle(node: Node, is_modeled: bool) -> tuple[str | None, bool]:
    """The node's operator, and the reason if there is another, unless it can be lowered.

    Also tells whether it is lowered to a call of PyTorch's routine.
    """
    name = str(node.args[1] if node.target is with_effects else node.target)
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    tensors = _tensors([list(args), dict(kwargs), value_of(node)])
    for each in tensors:
        if each.device.type != "cpu" and not (is_modeled and each.is_meta):
            return f"{name} (on {each.device.type})", False
        is_known = each.dtype in DTYPES and not (is_modeled and each.is_complex())
        if not is_known or each.layout != torch.strided:
            return f"{name} ({each.layout if is_known else each.dtype})", False
    if node.target in PYTHON_FUNCTIONS:
        return None, False
    if is_update(node):
        return (name if args[0].is_conj() or args[0].is_neg() else None), False
    if node.target is aten.as_strided.default and base_of(node).op == "placeholder":
        return name, False  # it reads the input's storage, and no guard says where in that it is
    lowering, obstacle = lowering_of(node.target), None
    if _writes(node):
        return name, False
    if lowering is None or (is_modeled and not lowering.is_basic):
        obstacle = name
    elif any(x.is_complex() for x in tensors) and not takes_complex(name):
        obstacle = f"{name} (of complex numbers)"
    elif (lowering.accepts is not None and not lowering.accepts(*args, **kwargs)) or (
        lowering.gives is not None and not set(used_results(node)) <= set(lowering.gives)
    ):
        obstacle = f"{name} (with these arguments)"
    if obstacle and not is_modeled and is_routine(node):
        return None, True
    return obstacle, False


class Partition:
    """`lacking` names the operators that stay in PyTorch, and a program calls the `routines`.

    The views among `inputs` are made by PyTorch, and passed to the segments as they are.
    """

    def __init__(self, module: GraphModule, is_modeled: bool, inputs: Container[Node] = ()) -> None:
        self._module = module
        self._lowered: set[Node] = set()
        self._graph = Graph()
        self._copies: dict[Node, Node] = {}  # in the new graph
        self.lacking: list[str] = []
        self.routines: set[Node] = set()
        for node in module.graph.nodes:
            if node.op != "call_function" or node in inputs:
                continue
            if node.target is operator.getitem:
                if node.args[0] in self._lowered:
                    self._lowered.add(node)
                continue
            obstacle, is_called = _obstacle(node, is_modeled)
            if obstacle is None:
                self._lowered.add(node)
                self.routines.update([node] if is_called else [])
            elif _is_computation(node) and obstacle not in self.lacking:
                self.lacking.append(obstacle)
        self._free = set(filter(_is_free, self._lowered))

    def build(self, compiler: Compiler) -> GraphModule:
        """The graph with a call in place of each segment.

        PyTorch's operators keep their order. Lowered ones wait until one of those needs them, which
        makes segments as large as they can be.
        """
        waiting: dict[Node, None] = {}
        for node in self._module.graph.nodes:
            if node in self._free or node.target is aten._assert_tensor_metadata.default:
                continue
            if node in self._lowered:
                waiting[node] = None
                continue
            is_barrier = node.op == "output" or _writes(node)
            if waiting and (is_barrier or any(each in waiting for each in self._behind([node]))):
                self._add_segment(list(waiting), compiler)
                waiting.clear()
            self._copy(node)
        return GraphModule(self._module, self._graph)

    def _behind(self, nodes: Sequence[Node]) -> list[Node]:
        """`nodes` and their inputs, and the inputs of those that are free, in the graph's order."""
        found, stack = set(nodes), list(nodes)
        while stack:
            for each in stack.pop().all_input_nodes:
                if each not in found:
                    found.add(each)
                    if each in self._free:
                        stack.append(each)
        return sorted(found)

    def _copy(self, node: Node) -> None:
        for each in self._behind([node]):
            if each not in self._copies:
                self._copies[each] = self._graph.node_copy(each, self._copies.__getitem__)

    def _add_segment(self, nodes: list[Node], compiler: Compiler) -> None:
        members, needed = set(nodes), self._behind(nodes)
        inputs = [each for each in needed if each not in members and each not in self._free]
        inside = [each for each in needed if each in members or each in self._free]
        outputs = [each for each in nodes if not is_update(each) and self._escapes(each, members)]
        arguments = tuple(self._copies[each] for each in inputs)
        call = self._graph.call_function(compiler(inputs, inside, outputs), arguments)
        for position, each in enumerate(outputs):
            result = self._graph.call_function(operator.getitem, (call, position))
            self._copies[each] = self._with_gaps(result, value_of(each))
        self._copies |= {each: self._copies[each.args[0]] for each in nodes if is_update(each)}

    def _with_gaps(self, result: Node, expected: torch.Tensor) -> Node:
        """An op's results are dense, and eager mode's may not be."""
        if not has_gaps(expected):
            return result
        sizes = {
            value.node.expr: self._copies[node]
            for node in self._module.graph.find_nodes(op="placeholder")
            if isinstance(value := value_of(node), torch.SymInt)
        }
        strides = list(map(formula, expected.stride()))
        formulas, symbols = sympy.Tuple(*strides), list(sizes)
        if not formulas.free_symbols <= sizes.keys():
            return result  # a size that comes from data

        def restride(x: torch.Tensor, *values: int) -> torch.Tensor:
            steps = formulas.xreplace(dict(zip(symbols, map(sympy.Integer, values), strict=True)))
            return x.new_empty_strided(x.shape, list(map(int, steps))).copy_(x)

        return self._graph.call_function(restride, (result, *sizes.values()))

    def _escapes(self, node: Node, members: set[Node]) -> bool:
        stack = list(node.users)
        while stack:
            user = stack.pop()
            if user in self._free:
                stack += user.users
            elif user not in members and user.target is not aten._assert_tensor_metadata.default:
                return True
        return False


def _writes(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _is_computation(node: Node) -> bool:
    """Assertions, arithmetic on Python numbers and updates of inputs have nothing to compile."""
    if node.target is with_effects and node.args[1] is aten._linalg_check_errors.default:
        return False
    return bool(_tensors(value_of(node))) and not (_is_free(node) or _writes(node))
