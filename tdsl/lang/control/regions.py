"""What loops and branches share: opening scopes, and tracking which arrays may be the same.

A variable that leaves a region holds a new tensor, although in NumPy it would be one of the arrays
that were assigned to it. So a bool goes with it for each array that it may be, and a later write
to either reaches the other where that bool holds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from tdsl.ir.errors import Error
from tdsl.ir.expr.expression import FALSE, TRUE, Expr, postorder
from tdsl.ir.graph.nodes import Branch, Loop, Node, Source
from tdsl.ir.graph.regions import make_outputs
from tdsl.lang.control.outlines import Leaf, Optional, Outline, contents_of, is_usable
from tdsl.lang.control.places import CannotCarry, Place, Snapshot
from tdsl.lang.numpy.known import make_ordinary
from tdsl.lang.tracer import dynamic
from tdsl.lang.tracer.context import current, located
from tdsl.lang.tracer.scopes import Scope
from tdsl.lang.tracer.tensor import Alias, Doubt, Tensor

# A leaf's key, and that of an earlier leaf or the id of an array outside.
Pair: TypeAlias = tuple[Hashable, Hashable]


def new_scope(is_region: bool = True) -> Scope:
    """A closed scope inside the present one."""
    trace = current()
    trace.scopes += 1
    scope = Scope(trace.scope, trace.scopes, is_region)
    scope.is_open = False
    return scope


@contextlib.contextmanager
def inside(scope: Scope) -> Iterator[Scope]:
    """Trace into a scope. What it does to the tensors outside holds only while it is open."""
    trace = current()
    outer = trace.scope
    scope.toggle()
    trace.scope, trace.sizes.facts = scope, scope.facts
    try:
        yield scope
    finally:
        trace.scope, trace.sizes.facts = outer, outer.facts
        scope.toggle()


def keep(attempt: Scope) -> None:
    """Make what a closed attempt did part of the present scope."""
    attempt.toggle()
    attempt.merge()


def written_in(scope: Scope) -> dict[int, Tensor]:
    """The arrays outside an open scope that it has written to."""
    changed = scope.changed.items()
    return {k: x for k, (x, before) in changed if x.link is None and x._node is not before[0]}


def doubted_in(scope: Scope) -> dict[int, tuple[Tensor, Doubt]]:
    """Those that it has put in doubt, other than by a write that will be repeated outside."""
    found = {}
    for key, (tensor, _) in scope.changed.items():
        doubt = tensor._doubt
        if doubt and (doubt.cause is None or doubt.cause._scope.number >= scope.number):
            found[key] = tensor, doubt
    return found


def unreadable(written: Mapping[int, Tensor], doubted: Iterable[int]) -> set[int]:
    """The arrays that will be in doubt after a region, whatever it computes for them."""
    return {key for key, tensor in written.items() if tensor._doubt} | {*doubted}


def values_of(written: Mapping[int, Tensor], unread: set[int]) -> list[Node]:
    return [tensor._node if key in unread else tensor.node for key, tensor in written.items()]


def overwrite(tensors: Mapping[int, Tensor], nodes: Sequence[Node], *, in_branch: bool) -> None:
    """Give arrays their values, which already allow for any sharing among them."""
    for tensor, node in zip(tensors.values(), nodes, strict=True):
        tensor._replace(node)
    for tensor in tensors.values():
        for alias in tensor._aliases:
            # A branch has written through those. Doing it again would keep dead arrays alive.
            is_done = in_branch and alias.is_exact
            if not is_done and id(alias.other) not in tensors:
                tensor._write_through(alias)


def related(x: Tensor) -> dict[int, tuple[Tensor, Expr | None]]:
    """The bases that `x` may share memory with, each with the condition for being that array."""
    make_ordinary(x)
    base = x.lineage()[-1]
    found = [(base, TRUE), *((alias.other, alias.condition) for alias in base._aliases)]
    return {id(other): (other, same if x is base else None) for other, same in found}


def sharing(
    leaves: Mapping[Hashable, Leaf], scope: Scope, outer: dict[Hashable, Tensor]
) -> dict[Pair, Expr | None]:
    """Which leaves may be which others, or arrays outside the scope, which go into `outer`."""
    pairs: dict[Pair, Expr | None] = {}
    holders: dict[int, list[tuple[Hashable, Tensor]]] = {}
    for key, leaf in leaves.items():
        if isinstance(leaf, Expr) or leaf.is_scalar:
            continue
        for number, (base, same) in related(leaf).items():
            if base._scope.number < scope.number:
                outer[number], pairs[key, number] = base, same
            for earlier, other in holders.get(number, ()):
                pairs[key, earlier] = same if other is base else None
        holders.setdefault(id(leaf.lineage()[-1]), []).append((key, leaf))
    return pairs


def link(first: Tensor, second: Tensor, same: Expr | None, site: Source) -> None:
    if same is FALSE:
        return
    depth = len(current().passes)
    for tensor, other in ((first, second), (second, first)):
        tensor._will_change()
        tensor._aliases += (Alias(other, same, depth, site),)


def cannot_trap(number: Expr) -> bool:
    divisors = [e.args[1] for e in postorder([number]) if e.op in ("floor_divide", "remainder")]
    return all(each.is_constant or each.dtype.is_float for each in divisors)


def node_of(leaf: Leaf) -> Node:
    return dynamic.materialize(leaf) if isinstance(leaf, Expr) else leaf.node


def as_condition(leaf: Leaf) -> Expr:
    return leaf if isinstance(leaf, Expr) else dynamic.from_node(leaf.node)


def like(node: Node, *models: Leaf) -> Tensor:
    """A tensor that is laid out in memory as the arrays that it stands for are."""
    tensor = Tensor(node)
    orders = [x._node if x.link else x.origin for x in models if isinstance(x, Tensor)]
    tensor.origin = next((order for order in orders if order is not None), None)
    return tensor


def add(control: Loop | Branch) -> list[Node]:
    """Put a loop or a branch into the trace, and give its outputs."""
    trace, outputs = current(), make_outputs(control)
    trace.scope.nodes += [control, *outputs]
    trace.emitted += 1
    return list(outputs)


def refusal(reason: str, site: Source) -> Error:
    current().needed = site
    what = f"the loop or branch at {site.place} cannot be compiled: {reason}"
    return located(CannotCarry(what))


def require_passable(outline: Outline, place: Place, snapshot: Snapshot, site: Source) -> None:
    """A variable whose reads are all checked may hold a note instead. No other place may."""
    if place in snapshot.checked:
        return
    if not is_usable(outline):
        raise refusal(outline.unpack(iter(())).reason, site)
    if type(outline) is Optional:
        missing = "None" if outline.otherwise is None else "unassigned"
        reason = f"{outline.name} is {missing} on some paths only; give it a value beforehand"
        raise refusal(reason, site)


def require_copies_unchanged(first: int = 0) -> None:
    """A container that a region passed on is a copy, so a change would miss the original."""
    for container, contents, site in current().copies[first:]:
        now: Any = contents_of(container)
        if now.keys() != contents.keys() or any(now[key] is not contents[key] for key in now):
            raise refusal(
                f"a {container.__class__.__name__} that a loop or a branch assigns to a variable "
                "is later changed in place; change a copy of it, or always change it in place",
                site,
            )
