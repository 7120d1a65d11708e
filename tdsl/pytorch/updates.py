"""Updating a graph's inputs where they lie.

PyTorch hands over a functional graph that ends with a `copy_` into each input that changed. In one
op with the nodes that compute it, such a copy becomes a write of just the elements that change.
"""

from __future__ import annotations

import operator

import torch
from torch.fx import Graph, Node

aten = torch.ops.aten


def is_update(node: Node) -> bool:
    return node.target is aten.copy_.default and node.args[0].op == "placeholder"


def base_of(node: Node) -> Node:
    """The node whose memory this one shares."""
    while is_update(node) or is_view(node):
        node = node.args[0]
    return node


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return node.target is aten._unsafe_view.default or getattr(node.target, "is_view", False)


def _readers(node: Node) -> list[Node]:
    """The users of a node, and of its views."""
    views = filter(is_view, node.users)
    return [*node.users, *(each for view in views for each in _readers(view))]


def update_early(graph: Graph, keeps_results: bool) -> None:
    """Make each update as soon as the old value is dead, and have later nodes read the input.

    Otherwise a new value that outlives its segment would be a copy of the whole tensor. Where
    autograd `keeps_results`, those stay copies, so that they do not change with the input.
    """
    for update in list(filter(is_update, graph.nodes)):
        target, value = update.args[:2]
        if base_of(value).op == "placeholder":
            continue
        last = max(each for each in (value, *_readers(target)) if each is not update)
        if last < update:
            last.append(update)
        if _layout(value) == _layout(target):
            for user in [each for each in value.users if each > update]:
                reached = [user, *_readers(user)] if is_view(user) else [user]
                if not (keeps_results and any(each.op == "output" for each in reached)):
                    user.replace_input_with(value, update)


def _layout(node: Node) -> str:
    """As text, because comparing symbolic sizes would add guards."""
    x = node.meta["val"]
    return str((x.dtype, x.shape, x.stride()))
