"""Loops, branches and dynamic indices, put straight into the graph that is being traced."""

from tdsl.ir.expr.expression import Expr, dynamic, wrap
from tdsl.ir.graph.nodes import Assert, Bind, Carried, Region, Scatter, axes_of
from tdsl.ir.graph.regions import make_branch, make_loop, make_outputs
from tdsl.lang.numpy.writing import fitted
from tdsl.lang.tracer.context import current, emit, user_source
from tdsl.lang.tracer.primitives import as_tensor, iota, reindex
from tdsl.lang.tracer.shapes import integer
from tdsl.lang.tracer.tensor import Tensor


def _region(function, like=()):
    scope = current().scope
    outer, scope.nodes = scope.nodes, []
    parameters = tuple(emit(Carried, shape=each.shape, dtype=each.dtype) for each in like)
    results = tuple(_tensor(each).node for each in function(*map(Tensor, parameters)))
    inside, scope.nodes = scope.nodes, outer
    return Region(parameters, tuple(inside), results)


def _tensor(value):
    return iota((), lambda: value) if isinstance(value, Expr) else as_tensor(value)


def _finish(node):
    outputs = make_outputs(node)
    current().scope.nodes += [node, *outputs]
    return [Tensor(each) for each in outputs]


def loop(trips, body, *initial, going=None):
    """`body(counter, *carried)` returns the next values. The counter is an expression."""
    counter = dynamic(f"k{current().emitted}", 0, None if trips is None else integer(trips))
    nodes = [_tensor(each).node for each in initial]
    region = _region(lambda *carried: body(counter, *carried), nodes)
    return _finish(make_loop(counter, nodes, region, going, user_source()))


def branch(condition, if_true, if_false):
    node = _tensor(condition).node
    return _finish(make_branch(node, _region(if_true), _region(if_false), user_source()))


def bind(value, lowest=None, limit=None):
    name = dynamic(f"d{current().emitted}", lowest, limit)
    node = value.node
    emit(Bind, shape=(), dtype=node.dtype, inputs=(node,), symbol=name)
    return name


def fail_if(condition, error, message):
    node = _tensor(condition).node
    emit(Assert, shape=(), dtype=node.dtype, inputs=(node,), error=error, message=message)


def _positions(key):
    """A key's items are indices, or (start, length) or (start, length, step) for a slice."""
    shape = tuple(integer(item[1]) for item in key if isinstance(item, tuple))
    axes = iter(axes_of(shape))
    return shape, [
        integer(item[0]) + next(axes) * (*item, 1)[2] if isinstance(item, tuple) else wrap(item)
        for item in key
    ]


def get(x, *key):
    shape, indices = _positions(key)
    return reindex(x, "slice", shape, lambda *_: indices)


def put(x, key, value):
    """A new tensor: `x` with `value` at the key."""
    shape, indices = _positions(key)
    inputs = (x.node, fitted(as_tensor(_tensor(value), x.element), shape).node)
    fields = {"shape": x.extents, "dtype": x.element, "indices": tuple(indices)}
    return Tensor(emit(Scatter, inputs=inputs, **fields))
