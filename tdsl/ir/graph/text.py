"""The graph as text, one binding a line."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count, product
from string import ascii_lowercase

from tdsl.ir.expr.expression import TRUE, Expr
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.expr.text import format_expr
from tdsl.ir.graph.folding import varies
from tdsl.ir.graph.nodes import (
    Argument,
    Assert,
    Bind,
    Branch,
    Call,
    Carried,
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
    operand,
)
from tdsl.ir.graph.regions import all_nodes, regions_of
from tdsl.ir.graph.rewriting import expressions_of, index_tensors_of, roots_of

_COMMENT_COLUMN = 64  # comments line up, unless a line is longer than this
_WORDS = frozenset({"for", "if", "in", "is", "or", "as", "abs", "max", "min", "inf", "nan"})


def format_graph(graph: Graph, sizes: Sizes) -> str:
    """The whole graph, under the values that its symbols have in the call being compiled."""
    symbols = _symbols_of(graph)
    values = [f"{name.name} = {hint}" for name, hint in sizes.hints.items() if name in symbols]
    header = [f"# here {', '.join(values)}"] if values else []
    return "\n".join([*header, *(line for _, line in graph_lines(graph))]) + "\n"


def graph_lines(graph: Graph) -> list[tuple[Node | None, str]]:
    """Each line, with the node that it binds."""
    printer = _Printer(graph)
    parameters = [printer.parameter(argument) for argument in graph.arguments]
    lines: list[tuple[Node | None, str]] = [(None, f"graph {graph.name}({', '.join(parameters)}):")]
    if len(lines[0][1]) > 100:
        listed = [f"    {parameter}," for parameter in parameters]
        lines = [(None, line) for line in (f"graph {graph.name}(", *listed, "):")]
    body = list(printer.lines(graph.nodes, ""))
    width = max(
        (len(text) for node, text in body if node and len(text) <= _COMMENT_COLUMN), default=0
    )
    lines += [
        (node, f"  {text:{width}}{_comment(node) if node else ''}".rstrip()) for node, text in body
    ]
    name = printer.name
    ending = [f"raise {check.error.__name__} if {name(check.failed)}" for check in graph.checks]
    ending += [f"{name(update.argument)}[...] = {name(update.value)}" for update in graph.updates]
    ending.append(f"return {', '.join(map(name, graph.results))}".rstrip())
    return lines + [(None, f"  {line}") for line in ending]


def format_type(node: Node) -> str:
    return f"{node.dtype.name}[{_compact(node.shape)}]"


def _compact(exprs: Sequence[Expr]) -> str:
    return ",".join(format_expr(expr).replace(" ", "") for expr in exprs)


def _symbols_of(graph: Graph) -> set[Expr]:
    exprs = {
        expr for node in all_nodes(graph.nodes) for expr in (*node.shape, *expressions_of(node))
    }
    exprs.update(stride for argument in graph.arguments for stride in argument.strides)
    return {name for expr in exprs for name in expr.free if name.op == "symbol"}


def _is_literal(node: Node, user: Node) -> bool:
    """Whether the value alone says all there is to know about this operand."""
    if not isinstance(node, Iota) or varies(node.value):
        return False
    return not node.shape or (isinstance(user, Map) and user.shape == node.shape)


def _fresh_names(taken: set[str]) -> Iterator[str]:
    words = ("".join(word) for n in count(1) for word in product(ascii_lowercase, repeat=n))
    return (word for word in words if word not in taken)


def _operation(node: Node) -> str:
    if isinstance(node, Map):
        return node.op if isinstance(node.op, str) else node.op.name
    if isinstance(node, Reduce | Scan):
        return f"{type(node).__name__.lower()}_{node.combiner}"
    if isinstance(node, Scatter) and node.combiner:
        return f"scatter_{node.combiner}"
    return node.name if isinstance(node, Reindex) else type(node).__name__.lower()


def _comment(node: Node) -> str:
    if node.source is None:
        return ""
    function = node.source.function
    is_plain = not function or function in (_operation(node), getattr(node, "combiner", None))
    return f"  # {node.source.place}" + ("" if is_plain else f" ({function})")


class _Printer:
    def __init__(self, graph: Graph) -> None:
        nodes = list(all_nodes(graph.nodes))
        bound = set(roots_of(graph))
        bound.update(x for node in nodes for x in node.inputs if not _is_literal(x, node))
        taken = {symbol.name for symbol in _symbols_of(graph)} | {x.name for x in graph.arguments}
        fresh = _fresh_names(taken | _WORDS)
        self.names = {
            node: node.name if isinstance(node, Argument) else next(fresh)
            for node in nodes
            if node in bound or not isinstance(node, Iota | Loop | Branch | Call | Bind | Assert)
        }
        self.outputs = {(x.inputs[0], x.position): x for x in nodes if isinstance(x, Output)}

    def lines(self, nodes: Sequence[Node], indent: str) -> Iterator[tuple[Node | None, str]]:
        for node in nodes:
            if isinstance(node, Loop | Branch):
                yield from self._control(node, indent)
            elif isinstance(node, Call):
                outputs = [x for (owner, _), x in self.outputs.items() if owner is node]
                bound = ", ".join(f"{self.name(x)}: {format_type(x)}" for x in outputs) or "_"
                operands = " ".join(self._operand(each, node) for each in node.inputs)
                yield node, f"{indent}{bound} = call {node.callee.name} {operands}"
            elif isinstance(node, Bind):
                yield node, f"{indent}{node.symbol.name} = {self._operand(node.inputs[0], node)}"
            elif isinstance(node, Assert):
                failed = self._operand(node.inputs[0], node)
                yield node, f"{indent}raise {node.error.__name__} if {failed}"
            elif node in self.names and not isinstance(node, Argument | Carried | Output):
                yield node, indent + self.binding(node)

    def _control(self, node: Loop | Branch, indent: str) -> Iterator[tuple[Node | None, str]]:
        regions = regions_of(node)
        outputs = [self.outputs.get((node, k)) for k in range(len(regions[0].results))]
        bound = ", ".join(f"{self.name(x)}: {format_type(x)}" if x else "_" for x in outputs)
        if isinstance(node, Loop):
            pairs = zip(node.body.parameters, node.initial, strict=True)
            carried = ", ".join(f"{self.name(x)} = {self._operand(y, node)}" for x, y in pairs)
            trips = f"range({node.counter.args[0]})" if node.counter.args else "count()"
            head = f"for {node.counter.name} in {trips}" + (f" with {carried}" if carried else "")
            if node.going is not None:
                head += f" while {self.name(node.body.parameters[node.going])}"
        else:
            head = f"if {self._operand(node.inputs[0], node)}"
        yield node, f"{indent}{bound} = {head}:" if bound else f"{indent}{head}:"
        for number, region in enumerate(regions):
            if number:
                yield None, f"{indent}else:"
            yield from self.lines(region.nodes, indent + "  ")
            results = ", ".join(self._operand(each, node) for each in region.results)
            yield None, f"{indent}  yield {results}"

    def name(self, node: Node) -> str:
        return self.names.get(node, "<undefined>")

    def parameter(self, argument: Argument) -> str:
        strides = f" strides [{_compact(argument.strides)}]" if argument.strides else ""
        return f"{argument.name}: {format_type(argument)}{strides}"

    def binding(self, node: Node) -> str:
        return f"{self.name(node)}: {format_type(node)} = {_operation(node)} {self._details(node)}"

    def _operand(self, node: Node, user: Node) -> str:
        if isinstance(node, Iota) and _is_literal(node, user):
            text = format_expr(node.value)
            return f"({text})" if " " in text else text
        return self.name(node)

    def _details(self, node: Node) -> str:
        operands = [self._operand(each, node) for each in node.inputs]
        if isinstance(node, Iota):
            return format_expr(node.value)
        if isinstance(node, Constant):
            shown = [str(value) for value in node.array.reshape(-1)[:3]]
            return f"[{', '.join(shown + ['...'] * (node.array.size > 3))}]"
        if isinstance(node, Reindex | Scatter):
            return self._access(node, operands)
        if isinstance(node, Reduce):
            operands.append(f"axes={list(node.axes)}".replace(" ", ""))
        if isinstance(node, Scan):
            operands.append(f"axis={node.axis}")
        return " ".join(operands)

    def _access(self, node: Reindex | Scatter, operands: list[str]) -> str:
        names = {operand(n): self._operand(x, node) for n, x in enumerate(index_tensors_of(node))}
        text = operands[0]
        if node.indices:
            text += f"[{', '.join(format_expr(each, names) for each in node.indices)}]"
        if isinstance(node, Scatter):
            text += f" <- {operands[1]}"
        if node.mask is not TRUE:
            text += f" if {format_expr(node.mask, names)}"
            if isinstance(node, Reindex) and node.fill is not None:
                text += f" else {format_expr(node.fill, names)}"
        return text
