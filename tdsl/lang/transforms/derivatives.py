"""Derivatives of a function of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tdsl.ir.errors import DTypeError, TraceError
from tdsl.ir.expr.algebra import cast
from tdsl.ir.expr.expression import ZERO
from tdsl.ir.graph.nodes import Node, Shape, axes_of
from tdsl.ir.graph.regions import all_nodes
from tdsl.lang.tracer.context import current, user_source
from tdsl.lang.tracer.shapes import count, describe, flat_position
from tdsl.lang.tracer.tensor import Tensor
from tdsl.lang.transforms.calls import (
    at_order,
    builder,
    call,
    matching,
    nodes_in,
)
from tdsl.lang.transforms.rules import derive
from tdsl.lang.transforms.trees import (
    arrays_in,
    is_array,
    leaves,
    with_arrays,
)
from tdsl.passes.transforms.batching import map_over
from tdsl.passes.transforms.builder import is_inexact
from tdsl.passes.transforms.copying import Copier
from tdsl.passes.transforms.forward import push_forward
from tdsl.passes.transforms.markers import Custom
from tdsl.passes.transforms.reverse import linearize

Function: TypeAlias = Callable[..., Any]
Argnums: TypeAlias = int | tuple[int, ...]


class TracedCall:
    """One call of a function, with the arguments at `argnums` as variables.

    Those are copies, so the function may update them in place.
    """

    def __init__(
        self,
        name: str,
        function: Function,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        argnums: Argnums,
        has_aux: bool,
        is_forward: bool = False,
    ) -> None:
        numbers = _positions(name, argnums, len(args))
        given, builder().source = list(args), user_source(name)
        variables: dict[int, list[Node]] = {}
        for k in dict.fromkeys(numbers):
            variables[k] = list(map(builder().variable, nodes_in(args[k], f"{name}: argument {k}")))
            _require_floats(name, k, args[k], variables[k])
            given[k] = with_arrays(args[k], variables[k])
        self.inputs = [each for k in numbers for each in variables[k]]
        self.arguments = (
            args[numbers[0]] if isinstance(argnums, int) else tuple(args[k] for k in numbers)
        )
        self.builder, nodes = builder(), current().scope.nodes
        start, current().derive = len(nodes), derive
        # Forward mode transposes each custom rule, which is one more differentiation of that.
        with at_order(self.builder.order + 1 + is_forward):
            self.result, self.aux = call(function, *given, **kwargs), None
        if has_aux:
            if not (isinstance(self.result, tuple | list) and len(self.result) == 2):
                raise TraceError(f"{name}: with has_aux=True the function must return a pair")
            self.result, self.aux = self.result
        self.outputs = nodes_in(self.result, f"{name}: the result")
        self._aux = [
            each.node if isinstance(each, Tensor) else each for each in arrays_in(self.aux)
        ]
        self.nodes = nodes[start:]

    def values(self, sweep: Copier) -> tuple[Any, Any]:
        """The result and the auxiliary data, from the sweep, so that no loop has to run twice."""
        aux = [sweep[each] if isinstance(each, Node) else each for each in self._aux]
        result = with_arrays(self.result, [sweep[each] for each in self.outputs])
        return result, with_arrays(self.aux, aux)

    def forward(self, tangents: Sequence[Node]) -> tuple[Copier, list[Node]]:
        seeds: dict[Node, Node] = {}
        for each, tangent in zip(self.inputs, tangents, strict=True):
            seeds[each] = (
                self.builder.map("add", seeds[each], tangent) if each in seeds else tangent
            )
        with at_order(self.builder.order + 1):
            return push_forward(self.builder, self.nodes, seeds, self.outputs)

    def reverse(self) -> tuple[Copier, Callable[[Sequence[Node]], list[Node]]]:
        sweep = linearize(self.builder, self.nodes, self.inputs, self.outputs)

        def pull(cotangents: Sequence[Node]) -> list[Node]:
            with at_order(self.builder.order + 1):
                return sweep.gradients(self.inputs, self.outputs, cotangents)

        return sweep, pull

    def require_float_results(self, name: str) -> None:
        for each in self.outputs:
            if not each.dtype.is_float:
                raise DTypeError(f"{name}: the result must be a real float, not {each.dtype.numpy}")


def _positions(name: str, argnums: Argnums, length: int) -> list[int]:
    numbers = [argnums] if isinstance(argnums, int) else argnums
    for k in numbers:
        if not -length <= k < length:
            raise TraceError(
                f"{name}: argnums={argnums}, but there are {length} positional arguments"
            )
    return [k % length for k in numbers]


def _require_floats(name: str, position: int, argument: Any, nodes: Sequence[Node]) -> None:
    if not nodes and any(each is not None for each in leaves(argument)):
        raise DTypeError(f"{name}: argument {position} holds no array to differentiate by")
    for each in nodes:
        if not is_inexact(each.dtype):
            raise DTypeError(
                f"{name}: argument {position} has the integer or boolean dtype {each.dtype.numpy}, "
                "which has no derivative; convert it to a float, or leave it out of argnums"
            )


def _row_major(tree: Any, gradients: Sequence[Node]) -> Any:
    """So that `ravel` and `reshape` of one are views, whatever the function did to its argument."""
    return with_arrays(tree, [Tensor(each).copy("C") for each in gradients])


def value_and_grad(
    function: Function, args: Sequence[Any], kwargs: dict[str, Any], argnums: Argnums, has_aux: bool
) -> tuple[Any, Any]:
    traced = TracedCall("grad", function, args, kwargs, argnums, has_aux)
    if not is_array(traced.result):
        raise TraceError(
            f"grad: the function must return one scalar, not a {traced.result.__class__.__name__}; "
            "pass has_aux=True to return more beside it"
        )
    if shape := traced.outputs[0].shape:
        raise TraceError(
            f"grad: the function must return a scalar, not an array of shape {describe(shape)}; "
            "sum it, or use tdsl.jacobian"
        )
    traced.require_float_results("grad")
    sweep, pull = traced.reverse()
    value, aux = traced.values(sweep)
    gradients = pull([traced.builder.full((), traced.outputs[0].dtype, 1)])
    return (value, aux) if has_aux else value, _row_major(traced.arguments, gradients)


def jvp(function: Function, primals: Any, tangents: Any, has_aux: bool) -> tuple[Any, ...]:
    traced = TracedCall("jvp", function, primals, {}, tuple(range(len(primals))), has_aux, True)
    sweep, found = traced.forward(matching(tangents, primals, traced.inputs, "jvp: a tangent"))
    value, aux = traced.values(sweep)
    return value, with_arrays(traced.result, found), *([aux] if has_aux else [])


def vjp(function: Function, primals: Sequence[Any], has_aux: bool) -> tuple[Any, ...]:
    traced = TracedCall("vjp", function, primals, {}, tuple(range(len(primals))), has_aux)
    sweep, pull = traced.reverse()
    value, aux = traced.values(sweep)
    results = [sweep[each] for each in traced.outputs]

    def pullback(cotangent: Any) -> Any:
        given = matching(cotangent, traced.result, results, "vjp: a cotangent")
        return _row_major(traced.arguments, pull(given))

    return value, pullback, *([aux] if has_aux else [])


def jacobian(
    function: Function,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    argnums: Argnums,
    has_aux: bool,
    is_forward: bool = False,
) -> Any:
    """For each result, the arguments' nesting, with blocks of shape `result + argument`."""
    traced = TracedCall("jacobian", function, args, kwargs, argnums, has_aux, is_forward)
    traced.require_float_results("jacobian")
    if any(each.dtype.is_complex for each in traced.inputs):
        raise DTypeError("jacobian: the arguments must be real; use jvp or vjp for complex ones")
    own, inputs, outputs = traced.builder, traced.inputs, traced.outputs
    columns, rows = (sum((count(own.shape(x)) for x in xs), ZERO) for xs in (inputs, outputs))
    has_rules = any(isinstance(each, Custom) for each in all_nodes(traced.nodes))
    if is_forward or (not has_rules and own.holds(2 * columns <= rows)):
        sweep = Copier(own)
        found = [
            _along_basis(inputs, k, lambda x: traced.forward(x)[1]) for k in range(len(inputs))
        ]
        blocks = [
            [_moved_back(x[j], own.shape(y)) for x, y in zip(found, inputs, strict=True)]
            for j in range(len(outputs))
        ]
    else:
        sweep, pull = traced.reverse()
        outputs = [sweep[each] for each in outputs]
        blocks = [
            [_split(x, own.shape(y)) for x in _along_basis(outputs, j, pull)]
            for j, y in enumerate(outputs)
        ]
    result = with_arrays(traced.result, [_row_major(traced.arguments, row) for row in blocks])
    return (result, traced.values(sweep)[1]) if has_aux else result


def _along_basis(
    nodes: Sequence[Node], position: int, linear: Callable[[Sequence[Node]], list[Node]]
) -> list[Node]:
    """What `linear` gives for each unit vector of one of `nodes`, stacked."""
    own, node = builder(), nodes[position]
    shape = (count(own.shape(node)), *own.shape(node))
    number, *at = axes_of(shape)
    basis = own.iota(shape, cast(number.equals(flat_position(at, shape[1:])), node.dtype))

    def apply(unit: Node) -> list[Node]:
        return linear([unit if k == position else own.zeros_like(x) for k, x in enumerate(nodes)])

    return map_over(own, own.region(apply, [node]), [basis], shape[0])


def _split(x: Node, leading: Shape) -> Node:
    """`x` with its first axis in that shape."""
    shape, rank = (*leading, *builder().shape(x)[1:]), len(leading)
    at = axes_of(shape)
    return builder().reindex(x, "reshape", shape, (flat_position(at[:rank], leading), *at[rank:]))


def _moved_back(x: Node, trailing: Shape) -> Node:
    x, rank = _split(x, trailing), len(trailing)
    return builder().permute(x, [*range(rank, len(x.shape)), *range(rank)])
