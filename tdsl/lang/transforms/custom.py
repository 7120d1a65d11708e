"""Overriding a derivative: with zero, or with the user's own rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tdsl.ir.errors import TraceError
from tdsl.ir.graph.nodes import Call, Node
from tdsl.ir.graph.regions import all_nodes
from tdsl.lang.tracer.context import emit, user_source
from tdsl.lang.tracer.primitives import as_number, as_tensor, without_derivative
from tdsl.lang.tracer.symbolic import is_dynamic, is_number
from tdsl.lang.tracer.tensor import Tensor
from tdsl.lang.transforms.calls import (
    at_order,
    builder,
    call,
    matching,
    nodes_in,
    require_no_writes,
)
from tdsl.lang.transforms.trees import (
    arrays_in,
    map_leaves,
    with_arrays,
)
from tdsl.passes.transforms.builder import is_inexact
from tdsl.passes.transforms.markers import REPEATABLE, CustomResult, make_custom


def stop_gradient(tree: Any) -> Any:
    def stop(leaf: Any) -> Any:
        if is_dynamic(leaf) and isinstance(leaf, float):
            return as_number(without_derivative(as_tensor(leaf)))
        return without_derivative(leaf) if isinstance(leaf, Tensor) else leaf

    return map_leaves(stop, tree)


def with_rule(
    name: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    args: Sequence[Any],
    fixed: Sequence[int],
) -> Any:
    """The result of `forward`, with `backward` for its derivative by all but the `fixed` ones."""
    own, source = builder(), user_source(name)
    varying = tuple(each for k, each in enumerate(args) if k not in fixed)
    leaves = arrays_in(varying)
    arguments = [own.stopped(node) for node in nodes_in(varying, f"{name}: an argument")]
    pairs = zip(leaves, arguments, strict=True)
    seen = iter(
        with_arrays(varying, [x if is_number(x) and not is_dynamic(x) else y for x, y in pairs])
    )
    given = [each if k in fixed else next(seen) for k, each in enumerate(args)]

    def pullback(*cotangents: Node) -> list[Node]:
        extra = [args[k] for k in fixed]
        found = call(backward, *extra, residuals, with_arrays(result, cotangents))
        if not (isinstance(found, tuple | list) and len(found) == len(varying)):
            raise TraceError(
                f"{name}: the backward rule must return a tuple of {len(varying)}, with a gradient "
                "or None for each argument"
            )
        require_no_writes(f"{name}: the backward rule updates an array that it did not make")
        return matching(found, varying, arguments, f"{name}: a gradient")

    # The rule serves one differentiation, so `forward` may call the function itself.
    with at_order(own.order - 1):
        nodes = own.recording.nodes
        start, pair = len(nodes), call(forward, *given)
        for node in all_nodes(nodes[start:]):
            if isinstance(node, Call) and node.callee.name.startswith("callback"):
                REPEATABLE.add(node.callee)
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TraceError(f"{name}: the forward rule must return the result and its residuals")
        result, residuals = pair
        values = nodes_in(result, f"{name}: the result")
        custom = own.place(make_custom(arguments, own.region(pullback, values), source))
    marked = [
        emit(CustomResult, shape=x.shape, dtype=x.dtype, inputs=(x, custom), position=k)
        if is_inexact(x.dtype)
        else x
        for k, x in enumerate(values)
    ]
    return with_arrays(result, marked)
