"""Making loops and branches, and finding what their regions use and hold."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tdsl.ir.dtypes import BOOL
from tdsl.ir.expr.expression import Expr
from tdsl.ir.graph.nodes import Branch, Loop, Node, Output, Region, Source


def make_loop(
    counter: Expr,
    initial: Sequence[Node],
    body: Region,
    going: int | None = None,
    source: Source | None = None,
) -> Loop:
    inputs = (*initial, *_captured([body]))
    return Loop(
        shape=(), dtype=BOOL, inputs=inputs, source=source, counter=counter, body=body, going=going
    )


def make_branch(
    condition: Node, if_true: Region, if_false: Region, source: Source | None = None
) -> Branch:
    inputs = (condition, *_captured([if_true, if_false]))
    return Branch(
        shape=(), dtype=BOOL, inputs=inputs, source=source, if_true=if_true, if_false=if_false
    )


def make_outputs(control: Loop | Branch) -> list[Output]:
    """A node for each of its values, to be placed after it."""
    like = control.body.parameters if isinstance(control, Loop) else control.if_true.results
    return [
        Output(shape=x.shape, dtype=x.dtype, inputs=(control,), source=control.source, position=k)
        for k, x in enumerate(like)
    ]


def regions_of(node: Node) -> tuple[Region, ...]:
    if isinstance(node, Loop):
        return (node.body,)
    return (node.if_true, node.if_false) if isinstance(node, Branch) else ()


def all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """These and the nodes of their regions, each loop or branch after those that it holds."""
    for node in nodes:
        for region in regions_of(node):
            yield from all_nodes(region.nodes)
        yield node


def _captured(regions: Iterable[Region]) -> dict[Node, None]:
    found: dict[Node, None] = {}
    for region in regions:
        own = set(region.nodes)
        used = [*(each for node in region.nodes for each in node.inputs), *region.results]
        found |= dict.fromkeys(each for each in used if each not in own)
    return found
