"""`is` and `id` on traced values, which are other objects than Python would have."""

from __future__ import annotations

from typing import Any

import numpy as np

from tdsl.ir.dtypes import BOOL
from tdsl.ir.errors import TraceError
from tdsl.ir.expr import algebra
from tdsl.ir.expr.expression import FALSE, TRUE, Expr, wrap
from tdsl.ir.graph.nodes import Carried, Map, Output
from tdsl.lang.control.branches import truth
from tdsl.lang.control.lists import unmarked
from tdsl.lang.tracer import dynamic
from tdsl.lang.tracer.context import active, current, needs_value
from tdsl.lang.tracer.symbolic import (
    Symbolic,
    SymbolicComplex,
    is_dynamic,
    is_number,
    number,
    unwrapped,
)
from tdsl.lang.tracer.tensor import Tensor

_SHARED_INTEGERS = range(-5, 257)  # CPython has one object for each
_UNKNOWN = (
    "which object this is, as `is` and `id` ask, is not known for {}; compare values instead, "
    "or keep a bool that says which it is"
)


def identical(left: Any, right: Any) -> Any:
    """`left is right`, which may be a symbolic bool."""
    if left is right or active.trace is None:
        return left is right
    left, right = unmarked(left), unmarked(right)
    pair = left, right
    if left is right:
        return True
    if all(is_number(x) or _is_scalar(x) for x in pair):
        return _identical_scalars(left, right)
    if all(isinstance(x, Tensor) and hasattr(x, "_aliases") for x in pair):
        return _identical_arrays(_original(left), _original(right))
    for each in filter(_is_rebuilt, pair if left.__class__ is right.__class__ else ()):
        raise _unknown(each, f"a {each.__class__.__name__} that a loop or a branch assigns")
    return False


def require_own_identity(value: Any) -> None:
    """Raise if the value may stand for another object."""
    is_aliased = isinstance(value, Tensor) and vars(value).get("_aliases")
    if is_aliased or _is_rebuilt(value) or _is_chosen(value):
        raise _unknown(value, "what a loop or a branch assigns")


def _unknown(value: Any, what: str) -> Exception:
    """Unrolling the loops that the value comes from may settle it."""
    if _is_rebuilt(value):
        return needs_value(current().rebuilt[id(value)][1], _UNKNOWN.format(what))
    source = value.expr if type(value) is Symbolic else getattr(value, "_node", FALSE)
    return needs_value(source, _UNKNOWN.format(what))


def _is_rebuilt(value: Any) -> bool:
    return id(value) in current().rebuilt


def _is_scalar(value: Any) -> bool:
    is_tensor = isinstance(value, Tensor) and hasattr(value, "_aliases")
    return value.is_scalar if is_tensor else isinstance(value, np.generic)


def _is_chosen(value: Any) -> bool:
    """Whether a scalar is one of several, by the way that the program went."""
    if not isinstance(value, Tensor):
        return is_dynamic(value)
    node = value._node
    is_choice = isinstance(node, Map) and node.op in ("where", "minimum", "maximum")
    return _is_scalar(value) and (is_choice or isinstance(node, Carried | Output))


def _identical_scalars(left: Any, right: Any) -> Any:
    pair = left, right
    kinds = {x.numpy_type if isinstance(x, Tensor) else x.__class__ for x in pair}
    if kinds == {bool} or kinds == {np.bool_}:
        return left == right
    if kinds == {int} and any(type(x) is int and x in _SHARED_INTEGERS for x in pair):
        return left == right
    # A region may have changed the type too: `0` may have become a float. A bool stays one.
    is_number_chosen = any(_is_chosen(x) and x.__class__ is not bool for x in pair)
    if is_number_chosen and (bool not in kinds or np.bool_ in kinds):
        equal, *nans = (_holds(x) for x in (left == right, left != left, right != right))
        message = _UNKNOWN.format("equal numbers that a loop, a branch or data gives")
        dynamic.require(~(equal | algebra.all_of(nans)), TraceError, message)
        return False
    if len(kinds) > 1:
        return False
    if SymbolicComplex in map(type, pair):
        raise _unknown(left, "a complex number that may change between calls")
    if kinds == {int} and left == right and left >= _SHARED_INTEGERS.start:
        return left < _SHARED_INTEGERS.stop or current().outside.are_identical(left, right)
    if all(isinstance(x, Tensor) for x in pair):
        return current().outside.arrays.are_identical(left, right)
    return Symbolic in map(type, pair) and current().outside.are_identical(left, right)


def _holds(comparison: Any) -> Expr:
    return wrap(unwrapped(truth(comparison)), BOOL)


def _original(x: Tensor) -> Tensor:
    """The array itself, where NumPy would have found no need for a copy in another order."""
    while x._reordered is not None:
        source, is_in_order = x._reordered
        if (holds := is_in_order()) is None:
            raise _unknown(x, "an array that is copied or not by its layout")
        if not holds:
            break
        x = source
    return x


def _identical_arrays(left: Tensor, right: Tensor) -> Any:
    if left is right or left.ndim != right.ndim:
        return left is right
    are_identical = current().outside.arrays.are_identical
    result = TRUE if are_identical(left, right) else FALSE
    for this, other in ((left, right), (right, left)):
        for alias in this.lineage()[-1]._aliases:
            if are_identical(alias.other, other.lineage()[-1]):
                if alias.condition is None or this.link or other.link:
                    raise needs_value(alias.site, _UNKNOWN.format("an array that may be a view"))
                result |= alias.condition
    return number(result)
