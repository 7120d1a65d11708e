"""Tracing the function that is being transformed, and checking what goes in and comes out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.ir.graph.nodes import Node
from tdsl.lang.control import regions
from tdsl.lang.control.calls import callee
from tdsl.lang.tracer.context import Trace, current, located
from tdsl.lang.tracer.primitives import as_tensor
from tdsl.lang.tracer.shapes import describe, equate
from tdsl.lang.tracer.symbolic import is_number
from tdsl.lang.transforms.trees import arrays_in, is_array, leaves, leaves_for
from tdsl.passes.transforms.builder import Builder, is_inexact
from tdsl.passes.transforms.markers import without_markers


class _Recording:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.sizes = trace, trace.sizes

    @property
    def nodes(self) -> list[Node]:
        return self.trace.scope.nodes

    @contextmanager
    def region(self) -> Iterator[list[Node]]:
        with regions.inside(regions.new_scope()) as scope:
            yield scope.nodes


def builder() -> Builder:
    trace = current()
    if trace.builder is None:
        trace.builder, trace.finish = Builder(_Recording(trace)), without_markers
    return trace.builder


@contextmanager
def at_order(order: int) -> Iterator[None]:
    """Trace what follows as part of that many differentiations."""
    own = builder()
    outer, own.order = own.order, order
    try:
        yield
    finally:
        own.order = outer


def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return callee(current().outside.followed(function))(*args, **kwargs)


def require_no_writes(what: str) -> None:
    """Of the innermost region, which does not run just once."""
    if regions.written_in(current().scope):
        raise located(TraceError(f"{what}; return the new values instead"))


def nodes_in(tree: Any, owner: str) -> list[Node]:
    for leaf in leaves(tree):
        if not (leaf is None or is_array(leaf) or isinstance(leaf, str) or callable(leaf)):
            raise TraceError(
                f"{owner} holds a {leaf.__class__.__name__}; use arrays and numbers, or tuples, "
                "lists, dicts and dataclasses of them"
            )
    return [as_tensor(each).node for each in arrays_in(tree)]


def matching(tree: Any, like: Any, nodes: Sequence[Node], owner: str) -> list[Node]:
    """The arrays of `tree`, one for each of `nodes`, which are those of `like`. None is zero."""
    given = list(leaves_for(tree, like, owner))
    result = []
    for leaf, node in zip(given, nodes, strict=True):
        if leaf is None or not is_inexact(node.dtype):
            result.append(builder().zeros_like(node))
            continue
        if not is_array(leaf):
            leaf = _as_array(leaf, owner)
        x = as_tensor(leaf, node.dtype)
        if len(x.extents) != len(node.shape) or not all(map(equate, x.extents, node.shape)):
            raise ShapeError(
                f"{owner} has shape {describe(x.extents)}, where {describe(node.shape)} is needed"
            )
        result.append(x.node)
    return result


def _as_array(leaf: Any, owner: str) -> Any:
    if not (isinstance(leaf, list) and all(map(is_number, leaves(leaf)))):
        raise DTypeError(f"{owner} holds a {leaf.__class__.__name__} where an array is needed")
    return leaf
