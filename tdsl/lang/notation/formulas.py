"""Index notation: a tensor defined by a formula for one of its elements.

The formula runs once. Each value in it is a whole tensor with one axis for each index variable
that it depends on, so `a[i, k]` is a Reindex and the library's own functions do the rest.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tdsl.ir.errors import BoundsError, DTypeError, Error, ShapeError, TraceError
from tdsl.ir.expr import algebra, index
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, axis
from tdsl.ir.records import record
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.context import active, current, decide, located, user_source
from tdsl.lang.tracer.primitives import as_tensor, fresh, iota, reindex
from tdsl.lang.tracer.shapes import as_shape, describe, extent, hint, integer
from tdsl.lang.tracer.symbolic import fits, is_number
from tdsl.lang.tracer.tensor import Tensor

_LARGEST_NUMBER = 1 << 31  # in a formula, so that checking its range cannot itself overflow
_FORMULAS: dict[str, tuple[int, Callable[..., Expr]]] = {
    "add": (2, operator.add),
    "subtract": (2, operator.sub),
    "multiply": (2, operator.mul),
    "floor_divide": (2, operator.floordiv),
    "remainder": (2, operator.mod),
    "minimum": (2, algebra.minimum),
    "maximum": (2, algebra.maximum),
    "negative": (1, operator.neg),
    "abs": (1, abs),
    "clip": (3, lambda x, low, high: algebra.minimum(algebra.maximum(x, low), high)),
}


@record
class _Call:
    """The user's call of a library function, which `run(args, kwargs)` carries out."""

    name: str
    function: Callable[..., Any]
    is_elementwise: bool
    run: Callable[[tuple[Any, ...], dict[str, Any]], Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.function.__code__.co_varnames[: self.function.__code__.co_argcount]


class Element(Tensor):
    """One number for each value of `variables`, which are axes in the order of their names."""

    __slots__ = ("formula", "variables")

    def __init__(self, x: Tensor, variables: Sequence[Expr], formula: Expr | None = None) -> None:
        super().__init__(x.node)
        self.variables = tuple(variables)
        self.formula = formula  # the value, if it is arithmetic on the variables alone

    is_scalar = property(lambda self: True)


def _variable(prefix: str, length: Expr) -> Element:
    trace = current()
    trace.interpret = lambda *call: _interpret(_Call(*call))
    # Each variable adds a node, so the count of nodes makes a name that sorts by age.
    name = axis(f"{prefix}{trace.emitted:09}", length)
    return Element(iota((length,), lambda position: position), [name], name)


def _inside_an_op(name: str) -> None:
    if active.trace is None:
        raise located(
            TraceError("it can be used only inside a @tdsl.op function"), user_source(name)
        )


def reduce_axis(size: Any) -> Any:
    """An index variable from 0 up to `size`, to give a reduction as `axis=` inside `compute`."""
    _inside_an_op("reduce_axis")
    return _variable("reduced", extent(size))


def compute(shape: Any, function: Callable[..., Any]) -> Any:
    """The tensor of `shape` whose element at `i, j, ...` is `function(i, j, ...)`.

    The indices are int64. Inside, tensors are read one element at a time, and reductions run over
    a `reduce_axis`. An index that varies must stay in range everywhere: it does not wrap around.
    """
    _inside_an_op("compute")
    source = user_source("compute")
    try:
        indices = [_variable("parallel", length) for length in as_shape(shape)]
        variables = [each.variables[0] for each in indices]
        try:
            inspect.signature(function).bind(*indices)
        except TypeError:
            raise ShapeError(
                f"the function must take {len(indices)} indices, one an axis"
            ) from None
        return nested.map_leaves(lambda value: _finish(value, variables), function(*indices))
    except Error as error:
        located(error, source)
        raise


def _finish(value: Any, variables: Sequence[Expr]) -> Tensor:
    if not set(_variables_of([value])) <= set(variables):
        raise TraceError(
            "the result still depends on a reduce_axis, or on an index of an enclosing compute; "
            "reduce over it with axis="
        )
    return fresh(_spread(value, variables))


def _variables_of(values: Iterable[Any]) -> list[Expr]:
    found = {name for x in values if isinstance(x, Element) for name in x.variables}
    return sorted(found, key=lambda name: name.name)


def _shape_of(variables: Sequence[Expr]) -> tuple[Expr, ...]:
    return tuple(integer(name.args[0]) for name in variables)


def _spread(value: Any, variables: Sequence[Expr]) -> Tensor:
    """A plain tensor with an axis for each of the variables."""
    x = as_tensor(value)
    own = x.variables if isinstance(x, Element) else ()
    if x.ndim != len(own):
        raise ShapeError(
            f"a formula works on single elements, and this has shape {describe(x.extents)}; "
            "give it an index for each axis"
        )
    if own == tuple(variables):
        return fresh(x)
    shape = _shape_of(variables)
    return reindex(x, "broadcast", shape, lambda *at: [at[variables.index(name)] for name in own])


def _interpret(call: _Call) -> Any:
    """Run a library function, some of whose arguments may be elements."""
    leaves = nested.leaves((call.args, call.kwargs))
    variables = _variables_of(leaves)
    if not variables:
        return call.run(call.args, call.kwargs)
    if call.name == "getitem" and not isinstance(call.args[0], Element):
        return _read(call, variables)
    if call.is_elementwise:
        result = call.run(*_spread_all((call.args, call.kwargs), variables))
        formula = _formula(call)
        return nested.map_leaves(lambda x: Element(x, variables, formula), result)
    arguments = {**dict(zip(call.parameters, call.args, strict=False)), **call.kwargs}
    if not _variables_of(nested.leaves(arguments.get("axis"))):
        raise TraceError(
            "inside compute, use elementwise functions, reductions with a reduce_axis as axis=, "
            "and reads with an index for each axis"
        )
    return _reduce(call, arguments["axis"], variables)


def _spread_all(values: Any, variables: Sequence[Expr]) -> Any:
    def spread(leaf: Any) -> Any:
        # A class such as np.float32 has an attribute `ndim` too.
        has_axes = not isinstance(leaf, type) and getattr(leaf, "ndim", 0) > 0
        return _spread(leaf, variables) if has_axes else leaf

    return nested.map_leaves(spread, values)


def _reduce(call: _Call, axes: Any, variables: Sequence[Expr]) -> Any:
    named = nested.leaves(axes)
    if not all(isinstance(x, Element) and x.variables == (x.formula,) for x in named):
        raise TraceError("inside compute, an axis must be a reduce_axis itself")
    reduced = [x.formula for x in named]
    numbers = tuple(map(variables.index, reduced))
    args, kwargs = _spread_all((list(call.args), call.kwargs), variables)
    args[0] = _spread(call.args[0], variables)
    where, key = (kwargs, "axis") if "axis" in kwargs else (args, call.parameters.index("axis"))
    where[key] = numbers[0] if isinstance(axes, Element) else numbers
    kept = [name for name in variables if name not in reduced]

    def element(x: Tensor) -> Tensor:
        # A reduction drops its axes; a scan or a softmax keeps them.
        for names in (kept, variables):
            if tuple(map(integer, x.extents)) == _shape_of(names):
                return Element(x, names) if names else x
        raise TraceError("this does not give one number for each value of the indices")

    return nested.map_leaves(element, call.run(tuple(args), kwargs))


def _formula_of(value: Any) -> Expr | None:
    if isinstance(value, Element):
        return value.formula
    is_whole = is_number(value) and isinstance(value, int) and not isinstance(value, bool)
    return integer(value) if is_whole and fits(value, -_LARGEST_NUMBER, _LARGEST_NUMBER) else None


def _formula(call: _Call) -> Expr | None:
    arity, rule = _FORMULAS.get(call.name, (None, abs))
    if arity != len(call.args) or any(x is not None for x in call.kwargs.values()):
        return None
    if any(isinstance(x, Tensor) and getattr(x, "formula", None) is None for x in call.args):
        return None
    operands = [x for x in map(_formula_of, call.args) if x is not None]
    if len(operands) < arity:
        return None
    is_division = call.name in ("floor_divide", "remainder")
    if is_division and (_variables_of(call.args[1:]) or not decide(operands[1] > 0)):
        return None
    formula = rule(*operands)
    terms = index.polynomial(formula).items()
    is_tame = all(len(term) <= 2 and abs(scale) <= _LARGEST_NUMBER for term, scale in terms)
    return formula if is_tame else None


def _read(call: _Call, variables: Sequence[Expr]) -> Element:
    x, key = as_tensor(call.args[0]), call.args[1]
    key = key if isinstance(key, tuple) else (key,)
    if len(key) != x.ndim or any(k is None or k is ... or isinstance(k, slice) for k in key):
        raise ShapeError(
            f"inside compute, shape {describe(x.extents)} needs an index for each axis"
        )
    if any(isinstance(k, Tensor) and not k.element.is_integer for k in key):
        raise DTypeError("inside compute, an index must be an integer")
    formulas = [_in_range(k, n, variables) for k, n in zip(key, x.extents, strict=True)]
    known = [formula for formula in formulas if formula is not None]
    if len(known) < len(key):
        # Ordinary indexing checks these when the program runs.
        return Element(call.run((x, _spread_all(key, variables)), {}), variables)

    def indices(*at: Expr) -> list[Expr]:
        return algebra.substitute_all(known, dict(zip(variables, at, strict=True)))

    return Element(reindex(x, "index", _shape_of(variables), indices), variables)


def _in_range(key: Any, length: Expr, variables: Sequence[Expr]) -> Expr | None:
    """The formula of an index, if its range can be checked now, for this call and later ones."""
    formula = _formula_of(key)
    if formula is None or ZERO in _shape_of(variables):
        return formula
    if not isinstance(key, Element) and decide(formula < 0):
        formula += length
    low = high = formula
    for name in variables:
        step = index.coefficient(formula, name)
        if step is None or not step.free.isdisjoint(variables):
            return formula if ((formula >= 0) & (formula < length)) is TRUE else None
        ends = [ZERO, name.args[0] - 1][:: 1 if decide(step >= 0) else -1]
        low, high = (
            algebra.substitute(x, {name: end}) for x, end in zip((low, high), ends, strict=True)
        )
    if not (decide(low >= 0) and decide(high < length)):
        raise BoundsError(
            f"an index runs from {hint(low)} to {hint(high)} on an axis of {hint(length)}; "
            "shrink the shape, clip the index or pad the tensor"
        )
    return formula
