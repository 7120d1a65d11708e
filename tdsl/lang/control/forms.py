"""JAX's four forms, for front ends and for functions whose source cannot be read."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tdsl.ir.errors import ShapeError, TraceError
from tdsl.lang.control import sequences
from tdsl.lang.control.branches import choose, truth
from tdsl.lang.control.lists import GrowingList
from tdsl.lang.control.loops import Looping
from tdsl.lang.control.places import NO_VARIABLES, Holder
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.context import active, current, located, user_source
from tdsl.lang.tracer.library import FUNCTIONS, Eager
from tdsl.lang.tracer.primitives import as_tensor
from tdsl.lang.tracer.shapes import equate, extent, hint

Function = TypeVar("Function", bound=Callable[..., Any])


def _form(function: Function) -> Function:
    """Outside an op, a form is compiled as one."""
    compiled = functools.cache(lambda: Eager.compile(function))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (function if active.trace else compiled())(*args, **kwargs)

    FUNCTIONS[function.__name__] = call  # for the library's own loops
    return cast(Function, call)


def _followed(function: Any) -> Any:
    return current().outside.followed(function)


class _State(Holder):
    def __init__(self, carry: Any) -> None:
        self.carry = carry


@_form
def fori_loop(lower: Any, upper: Any, body: Callable[[Any, Any], Any], init: Any) -> Any:
    """`for i in range(lower, upper): init = body(i, init)`, and then `init`."""
    state = _State(init)

    def trip(position: Any) -> None:
        state.carry = _followed(body)(position, state.carry)

    items = sequences.indexed(sequences.ITERATED[range](lower, upper))
    Looping(trip, items, None, NO_VARIABLES).run(may_be_short=False)
    return state.carry


@_form
def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """`while condition(init): init = body(init)`, and then `init`."""
    state = _State(init)

    def trip(_: None) -> None:
        state.carry = _followed(body)(state.carry)

    Looping(trip, None, lambda: truth(_followed(condition)(state.carry)), NO_VARIABLES).run(
        may_be_short=False
    )
    return state.carry


@_form
def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """`carry, y = step(carry, x)` for each `x` along the first axis of the arrays in `xs`.

    The results are the last `carry`, and the `y` stacked. With no `xs`, give a `length`.
    """
    xs = nested.map_leaves(lambda x: x if x is None else as_tensor(x), xs)
    arrays = [x for x in nested.leaves(xs) if x is not None]
    if not all(x.ndim for x in arrays) or (not arrays and length is None):
        raise located(ShapeError("scan needs arrays with an axis to run along, or a length"))
    lengths = [x.extents[0] for x in arrays] + ([] if length is None else [extent(length)])
    if not all(equate(lengths[0], other) for other in lengths):
        raise located(ShapeError(f"the lengths to scan differ: {list(map(hint, lengths))}"))
    order = slice(None, None, -1 if reverse else 1)
    state, outputs = _State(init), GrowingList([], user_source())

    def item(position: Any) -> Any:
        return nested.map_leaves(lambda x: x if x is None else x[order][position], xs)

    def trip(x: Any) -> None:
        pair = _followed(step)(state.carry, x)
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise located(TraceError("the step of a scan must return a pair: the carry, and y"))
        state.carry = pair[0]
        outputs.append(
            nested.map_leaves(lambda y: y if y is None else FUNCTIONS["array"](y), pair[1])
        )

    Looping(trip, sequences.Indexed(lengths[0], item), None, NO_VARIABLES).run(may_be_short=False)
    return state.carry, nested.map_leaves(
        lambda y: y if y is None else y[order].copy(), outputs.stacked()
    )


@_form
def cond(
    predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands) if predicate else if_false(*operands)`."""
    return choose(
        predicate, lambda: _followed(if_true)(*operands), lambda: _followed(if_false)(*operands)
    )
