"""Making loops and branches, and finding what their regions use and hold."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from weakref import WeakKeyDictionary

from tdsl.ir.dtypes import BOOL
from tdsl.ir.expr.expression import Expr
from tdsl.ir.graph.nodes import Branch, Call, Loop, Node, Output, Region, Scatter, Source

# Or nested branches would take exponential time.
_BASES: WeakKeyDictionary[Branch, list[Node | None]] = WeakKeyDictionary()


def make_loop(
    counter: Expr,
    initial: Sequence[Node],
    body: Region,
    going: int | None = None,
    source: Source | None = None,
) -> Loop:
    inputs = (*initial, *captured_by([body]))
    return Loop(
        shape=(), dtype=BOOL, inputs=inputs, source=source, counter=counter, body=body, going=going
    )


def make_branch(
    condition: Node, if_true: Region, if_false: Region, source: Source | None = None
) -> Branch:
    inputs = (condition, *captured_by([if_true, if_false]))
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


def chain_of(node: Node, inside: Collection[Node]) -> list[Node]:
    """`node`, the value that it is an update of, and so on back to one that is not `inside`."""
    chain, inside = [node], set(inside)
    while (last := chain[-1]) in inside and isinstance(last, Scatter | Output):
        base: Node | None = last.inputs[0]
        if isinstance(base, Call):
            break
        if isinstance(last, Output):
            assert isinstance(base, Loop | Branch)
            base = (base.initial if isinstance(base, Loop) else bases_of(base))[last.position]
        if base is None:
            break
        chain.append(base)
    return chain


def bases_of(branch: Branch) -> list[Node | None]:
    """For each of its values, the one from before the branch that it is an update of, if any."""
    if branch in _BASES:
        return _BASES[branch]
    bases: list[Node | None] = []
    sides = branch.if_false, branch.if_true
    for results in zip(*(side.results for side in sides), strict=True):
        chains = [chain_of(result, side.nodes) for result, side in zip(results, sides, strict=True)]
        starts = [chain[-1] for chain in sorted(chains, key=len, reverse=True)]
        bases.append(next((x for x in starts if x in branch.inputs and x not in bases), None))
    return _BASES.setdefault(branch, bases)


def captured_by(regions: Iterable[Region]) -> dict[Node, None]:
    """What they use from outside, in order."""
    found: dict[Node, None] = {}
    for region in regions:
        own = set(region.nodes)
        used = [*(each for node in region.nodes for each in node.inputs), *region.results]
        found |= dict.fromkeys(each for each in used if each not in own)
    return found
