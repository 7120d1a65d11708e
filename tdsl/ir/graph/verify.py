"""What must hold of the graph after each pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tdsl.ir.dtypes import ALL_DTYPES, BOOL, INDEX, INT64, DType
from tdsl.ir.expr.combiners import COMBINERS
from tdsl.ir.expr.expression import TRUE, constant
from tdsl.ir.expr.scalar_ops import SCALAR_OPS
from tdsl.ir.graph.nodes import (
    CONVERSIONS,
    ENDLESS,
    Argument,
    Assert,
    Bind,
    Branch,
    Call,
    Constant,
    Graph,
    Iota,
    Loop,
    Map,
    Node,
    Output,
    Reduce,
    Reindex,
    Scan,
    Scatter,
    Shape,
    axes_of,
    operand,
)
from tdsl.ir.graph.operands import Arithmetic, natural_dtype, operand_dtypes, operand_shapes
from tdsl.ir.graph.regions import regions_of
from tdsl.ir.graph.rewriting import domain_of, expressions_of, index_tensors_of, roots_of
from tdsl.ir.graph.text import format_type, graph_lines

_CONTEXT_LINES = 3


class InvalidGraph(AssertionError):
    """A fault in the compiler, not in the user's program."""


def verify(graph: Graph, stage: str) -> None:
    """Raise InvalidGraph unless the rules of `stage`, and of the stages before it, hold."""
    rules = list(_RULES.values())[: list(_RULES).index(stage) + 1]
    seen: set[Node] = set()

    def visit(nodes: Iterable[Node], defined: set[Node], bound: set[str]) -> None:
        for node in nodes:
            if node in seen or not defined.issuperset(node.inputs):
                raise _failure(graph, stage, node, "it is defined twice, or before its inputs")
            own = {each.name for each in expressions_of(node) if isinstance(node, Loop | Bind)}
            names = {name for each in (*node.shape, *expressions_of(node)) for name in each.free}
            dynamic = {name.name for name in names if name.op == "symbol" and name.is_dynamic}
            if own & bound or not dynamic <= bound | own:
                raise _failure(graph, stage, node, "a symbol is bound twice, or not at all")
            for region in regions_of(node):
                inside = set(defined)
                visit(region.nodes, inside, bound | own)
                if not inside.issuperset(region.results):
                    raise _failure(graph, stage, node, "a result of its region is not defined")
            for problem in (problem for rule in rules for problem in rule(node)):
                raise _failure(graph, stage, node, problem)
            seen.add(node)
            defined.add(node)
            bound |= own if isinstance(node, Bind) else set()

    defined: set[Node] = set()
    visit(graph.nodes, defined, {ENDLESS.name})
    for problem in _interface_problems(graph, defined):
        raise _failure(graph, stage, None, problem)


def _failure(graph: Graph, stage: str, node: Node | None, problem: str) -> InvalidGraph:
    lines = graph_lines(graph)
    at = max((k for k, (bound, _) in enumerate(lines) if bound is node), default=0)
    shown = range(max(at - _CONTEXT_LINES, 0), min(at + _CONTEXT_LINES + 1, len(lines)))
    context = "\n".join(("-> " if k == at else "   ") + lines[k][1] for k in shown)
    return InvalidGraph(f"the {stage} graph is invalid: {problem}\n{context}")


def _interface_problems(graph: Graph, defined: set[Node]) -> Iterator[str]:
    arguments = tuple(node for node in graph.nodes if isinstance(node, Argument))
    if not graph.arguments == arguments == graph.nodes[: len(arguments)]:
        yield "the nodes must start with the arguments"
    if not defined.issuperset(roots_of(graph)):
        yield "a result, update or check is not among the nodes"
    for update in graph.updates:
        start = update.value
        while isinstance(start, Scatter):
            start = start.inputs[0]
        if start is not update.argument:
            yield f"the update of {update.argument.name} is not a chain of scatters into it"
    if any(check.failed.shape or check.failed.dtype is not BOOL for check in graph.checks):
        yield "a check must be of one bool"


def _structure_problems(node: Node) -> Iterator[str]:
    if node.dtype not in ALL_DTYPES or any(n.dtype is not INDEX for n in node.shape):
        yield "its dtype must be a tensor's, and its extents indices"
    if isinstance(node, Argument) and len(node.strides) != len(node.shape):
        yield "it needs one stride for each axis"
    if isinstance(node, Iota) and node.value.dtype is not node.dtype:
        yield f"its value is {node.value.dtype}"
    if isinstance(node, Constant):
        shape = tuple(map(constant, node.array.shape))
        if (shape, node.array.dtype) != (node.shape, node.dtype.numpy):
            yield f"its array is {node.array.dtype}{list(node.array.shape)}"
    if isinstance(node, Reduce | Scan) and node.combiner not in COMBINERS:
        yield f"there is no combiner {node.combiner!r}"
    if isinstance(node, Reduce) and list(node.axes) != sorted(set(node.axes)):
        yield "its axes must be sorted and distinct"
    if isinstance(node, Map) and isinstance(node.op, str) and node.op not in CONVERSIONS:
        yield from _scalar_op_problems(node, node.op)
    if isinstance(node, Arithmetic) and len(node.inputs) != len(operand_dtypes(node)):
        yield f"it needs {len(operand_dtypes(node))} operands"
    if isinstance(node, Reindex | Scatter):
        yield from _access_problems(node)
    yield from _control_problems(node)


def _control_problems(node: Node) -> Iterator[str]:
    scalars = {Branch: BOOL, Assert: BOOL, Bind: INT64}
    if type(node) in scalars and _type_of(node.inputs[0]) != ((), scalars[type(node)]):
        yield f"its operand must be one {scalars[type(node)]}"
    if any(isinstance(x, Loop | Branch | Call) != isinstance(node, Output) for x in node.inputs):
        yield "an Output, and nothing else, takes a loop, a branch or a call"
    for region in regions_of(node):
        if region.nodes[: len(region.parameters)] != region.parameters:
            yield "a region must start with its parameters"
        if any(isinstance(each, Argument | Constant) for each in region.nodes):
            yield "arguments and constants belong outside every region"
    if isinstance(node, Loop):
        if node.going is None and not node.counter.args:
            yield "it has neither a count nor a condition"
        if node.going is not None and _type_of(node.initial[node.going]) != ((), BOOL):
            yield "its condition must be one bool"
    if len({tuple(x.dtype for x in each) for each in _agreeing(node)}) > 1:
        yield "the values that it passes on differ in number or dtype"


def _agreeing(node: Node) -> list[tuple[Node, ...]]:
    """Lists of values that stand for one another."""
    if isinstance(node, Loop):
        return [node.initial, node.body.parameters, node.body.results]
    if isinstance(node, Output) and regions_of(node.inputs[0]):
        return [(node,), (regions_of(node.inputs[0])[0].results[node.position],)]
    return [region.results for region in regions_of(node)]


def _type_of(node: Node) -> tuple[Shape, DType]:
    return node.shape, node.dtype


def _scalar_op_problems(node: Map, op: str) -> Iterator[str]:
    if op not in SCALAR_OPS or len(node.compute) != SCALAR_OPS[op].arity:
        yield f"there is no scalar operation {op!r} of {len(node.compute)} operands"
    dtype = node.compute[-1]
    wanted = (BOOL, dtype, dtype) if op == "where" else (dtype,) * len(node.compute)
    is_narrow = dtype.is_float and dtype.bits == 16 and op != "where"
    if node.compute != wanted or dtype.kind not in SCALAR_OPS[op].kinds or is_narrow:
        yield f"{op} is not computed on {node.compute}"


def _access_problems(node: Reindex | Scatter) -> Iterator[str]:
    tensors = index_tensors_of(node)
    if len(node.indices) != len(node.inputs[0].shape):
        yield "it needs one index for each axis"
    if node.mask.dtype is not BOOL or any(each.dtype is not INDEX for each in node.indices):
        yield "its indices must be indices, and its mask a bool"
    if any(x.dtype is not node.dtype for x in node.inputs[: len(node.inputs) - len(tensors)]):
        yield "it must not change the dtype"
    if any(tensor.dtype is not INT64 for tensor in tensors):
        yield "index tensors must be int64"
    names = {name for expr in expressions_of(node) for name in expr.free if name.name[0] == "$"}
    if not names <= set(map(operand, range(len(tensors)))):
        yield "it uses an index tensor that it does not have"
    is_masked = isinstance(node, Reindex) and node.mask is not TRUE
    if is_masked and getattr(getattr(node, "fill", None), "dtype", None) is not node.dtype:
        yield "a mask needs a fill of the node's dtype"


def _axis_problems(node: Node) -> Iterator[str]:
    used = {name for expr in expressions_of(node) for name in expr.free if name.op == "axis"}
    for axis in used.difference(axes_of(domain_of(node))):
        yield f"{axis.name}, of extent {axis.args[0]}, is not one of its axes"


def _type_problems(node: Node) -> Iterator[str]:
    if isinstance(node, Arithmetic):
        dtypes = tuple(each.dtype for each in node.inputs)
        if dtypes != operand_dtypes(node):
            yield f"its operands are {dtypes}, not {operand_dtypes(node)}"
        if node.dtype is not natural_dtype(node):
            yield f"the operation gives {natural_dtype(node)}"


def _shape_problems(node: Node) -> Iterator[str]:
    for each, shape in zip(node.inputs, operand_shapes(node), strict=True):
        if each.shape != shape:
            yield f"an operand is {format_type(each)}, where the shape must be {list(shape)}"
    if isinstance(node, Scatter) and node.shape != node.inputs[0].shape:
        yield "it must not change the shape"
    if len({tuple(x.shape for x in each) for each in _agreeing(node)}) > 1:
        yield "the values that it passes on differ in shape"


_RULES = {
    "traced": _structure_problems,
    "inferred": _axis_problems,
    "promoted": _type_problems,
    "legalized": _shape_problems,
}
