"""A call on constants alone is plain Python, and NumPy makes it once, while tracing.

So is a call that tdsl cannot compile, if its operands can be worked out now: from numbers, or from
arrays that the op captured. Those are then guarded, so no answer goes stale.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tdsl.ir.graph.interpreter import interpret
from tdsl.ir.graph.nodes import (
    Argument,
    Constant,
    Graph,
    Iota,
    Map,
    Matmul,
    Node,
    Reduce,
    Reindex,
    Scan,
    Scatter,
)
from tdsl.ir.graph.rewriting import expressions_of
from tdsl.lang.numpy.known import Array, Known, adopt
from tdsl.lang.tracer.context import active, current, is_refusal
from tdsl.lang.tracer.symbolic import Symbolic, concrete, is_dynamic
from tdsl.lang.tracer.tensor import Tensor

_EVALUABLE = (Argument, Constant, Iota, Map, Matmul, Reduce, Reindex, Scan, Scatter)
_MAKING_ARRAYS = {"array", "asarray", "asanyarray", "where", "zeros", "ones", "empty", "full"}
_MAKING_ARRAYS |= {"zeros_like", "ones_like", "empty_like", "full_like"}
_PLAIN = frozenset({int, float, bool, str, type(None)})


def _parts(value: Any) -> Iterator[Any]:
    """The tensors and symbolic numbers in the operands of a call."""
    kind = type(value)
    if issubclass(kind, Symbolic | Tensor):
        yield value
    elif kind is slice:
        yield from _parts((value.start, value.stop, value.step))
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) not in _PLAIN:
                yield from _parts(item)


def _replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """A container with nothing to replace is kept, since the callee may write to it."""
    kind = type(value)
    if issubclass(kind, Symbolic | Tensor):
        return replace(value)
    if next(_parts(value), None) is None:
        return value
    if kind is slice:
        return slice(*_replaced((value.start, value.stop, value.step), replace))
    if isinstance(value, dict):
        return {key: _replaced(item, replace) for key, item in value.items()}
    items = [_replaced(item, replace) for item in value]
    return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)


def holds_tensor(value: Any) -> bool:
    """Whether it holds a tensor that NumPy does not know the values of."""
    return any(isinstance(each, Tensor) and type(each) is not Known for each in _parts(value))


def holds_traced(value: Any) -> bool:
    return any(isinstance(each, Tensor) or is_dynamic(each) for each in _parts(value))


def _ancestors(x: Tensor) -> list[Node] | None:
    """The nodes that `x` is computed from, in order, or None if it depends on the op's data."""
    if type(x) is not Tensor:
        return None
    arrays, found, pending = current().outside.arrays, dict[Node, None](), [x.node]
    while pending:
        node = pending[-1]
        if type(node) not in _EVALUABLE or (
            type(node) is Argument and not arrays.is_readable(node)
        ):
            return None
        if missing := [each for each in node.inputs if each not in found]:
            pending += missing
        elif any(each.is_dynamic for each in (*node.shape, *expressions_of(node))):
            return None
        else:
            found[pending.pop()] = None
    return list(found)


def value_of(x: Tensor) -> Array | None:
    """Its elements, which later calls are guarded to share, or None if they depend on data."""
    if type(x) is Known:
        return x.array
    if (nodes := _ancestors(x)) is None:
        return None
    trace = current()
    names = {name for n in nodes for each in (*n.shape, *expressions_of(n)) for name in each.free}
    for name in [name for name in trace.sizes.hints if name in names]:
        concrete(Symbolic(name))
    arguments = tuple(node for node in nodes if type(node) is Argument)
    graph = Graph("", arguments, tuple(nodes), (nodes[-1],))
    return interpret(graph, trace.sizes, list(map(trace.outside.arrays.read, arguments)))[0]


def values_of(value: Any) -> Any:
    """`value`, with NumPy's own in place of each tensor that can be worked out."""

    def replace(part: Any) -> Any:
        if isinstance(part, Symbolic):
            return concrete(part)
        array = value_of(part)
        return part if array is None else array if array.ndim or not part.is_scalar else array[()]

    return _replaced(value, replace)


def is_evaluable(part: Any) -> bool:
    if isinstance(part, Symbolic):
        return not is_dynamic(part)
    return type(part) is Known or _ancestors(part) is not None


def evaluate(
    original: Callable[..., Any] | None,
    traced: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    is_pure: bool = False,
) -> Any:
    """A call from the user's code. `original` does to arrays what `traced` does to tensors."""
    trace = active.trace
    if trace is None or trace.source is not None:
        return traced(*args, **kwargs)
    parts = list(_parts((args, kwargs)))
    if original is not None and all(type(each) is Known for each in parts):
        return _on_known(original, traced, args, kwargs, parts, is_pure)
    checks = len(trace.checks)
    try:
        result = adopt(traced(*args, **kwargs))
        return _with_its_kind(getattr(original or traced, "__name__", ""), result, args)
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        needed = trace.needed
        try:
            if original is not None and all(map(is_evaluable, parts)):
                del trace.checks[checks:]
                return _on_values(original, args, kwargs)
            # Counts, widths, positions and masks, which the library may need to have now.
            described = _replaced((args[1:], kwargs | {"out": None}), _description)
            if len(list(_parts((args[:1], kwargs.get("out"), described)))) < len(parts):
                del trace.checks[checks:]
                named = {k: kwargs[k] if k == "out" else described[1][k] for k in kwargs}
                return adopt(traced(*args[:1], *described[0], **named))
        except (TypeError, ValueError, AttributeError, IndexError) as second:
            if not hasattr(second, "source") and is_refusal(error):
                raise  # NumPy's own complaint, about a call that tdsl lacks
        trace.needed = needed
        raise error


def _with_its_kind(name: str, result: Any, args: tuple[Any, ...]) -> Any:
    """Most functions give a 0-d result as an immutable scalar, but some give an array."""
    if type(result) is not Tensor or result.extents:
        return result
    if name in ("copy", "astype", "__copy__", "__deepcopy__") and result is not args[0]:
        result.is_array = lambda: not getattr(args[0], "is_scalar", False)
    elif name in _MAKING_ARRAYS and result.is_scalar:
        result = Tensor(result.node)
        result.is_array = True
    return result


def _description(part: Any) -> Any:
    is_whole = isinstance(part, Tensor) and not part.element.is_float
    return values_of(part) if is_whole or type(part) is Known else part


def _on_known(
    original: Any, traced: Any, args: Any, kwargs: Any, parts: list[Known], is_pure: bool
) -> Any:
    scope = current().scope
    # A write that a loop or a branch makes to an array from outside it is the program's to make.
    outer = {
        id(root): (root, root.array.copy("K"), root._state)
        for root in (each.root for each in parts if not is_pure and not each.read_only)
        if root._scope.number < scope.number
        and (root._scope.region is not scope.region or id(root) not in scope.changed)
    }
    arrays = _replaced((args, kwargs), lambda part: part.array)
    result = original(*arrays[0], **arrays[1])
    changed = [each for each in outer.values() if each[0].array.tobytes() != each[1].tobytes()]
    if any(root._scope.region is not scope.region for root, _, _ in changed):
        for root, before, _ in changed:
            root.array[...] = before
            root.make_ordinary()
        return traced(*args, **kwargs)
    scope.changed |= {id(root): (root, state) for root, _, state in changed}
    same = [each for each in parts if each.array is result]
    return same[0] if same else adopt(result)


def _on_values(original: Any, args: Any, kwargs: Any) -> Any:
    """NumPy gets copies, and what it writes to them goes back into the tensors."""
    copies: dict[int, tuple[Tensor, Any, bytes]] = {}

    def replace(part: Any) -> Any:
        if type(part) is not Tensor:
            return values_of(part)
        if id(part) not in copies:
            value = values_of(part)
            copies[id(part)] = part, value, value.tobytes()
        return copies[id(part)][1]

    arrays = _replaced((args, kwargs), replace)
    result = original(*arrays[0], **arrays[1])
    for tensor, value, before in copies.values():
        if value.tobytes() != before:
            tensor[...] = value.copy()
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
        if value is result:
            return tensor
        if isinstance(result, np.ndarray) and np.may_share_memory(result, value):
            result.flags.writeable = False  # a write through this view would be lost
    return adopt(result)
