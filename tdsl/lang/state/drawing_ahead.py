"""Random draws inside compiled loops. The script makes all of them before the launch, in order.

Each draw in a loop's body is an input with a row for each trip. That needs the number of trips
beforehand, and a draw that is made on every one.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from tdsl.ir.dtypes import FROM_NUMPY
from tdsl.ir.expr import algebra
from tdsl.ir.expr.expression import ZERO, Expr
from tdsl.ir.records import record
from tdsl.lang.control.carrying import DRAWS_ON_DATA
from tdsl.lang.state.script import Path
from tdsl.lang.tracer.context import current, needs_value, user_source
from tdsl.lang.tracer.primitives import as_number, reindex
from tdsl.lang.tracer.tensor import Tensor

if TYPE_CHECKING:
    from tdsl.lang.state.outside import Outside

# One draw of many rows gives the numbers that many draws of one row do.
_STREAMS = ("random", "standard_normal", "normal", "uniform", "exponential", "standard_exponential")


@record(eq=False)
class _Draw:
    key: str
    rows: Tensor
    arguments: str  # of `_Rows`, as the script writes them


class _Rows:
    """One draw of a loop's body, in one call."""

    def __init__(self, key: str, is_stream: bool, draw: Any, args: Any, kwargs: Any) -> None:
        self.key, self.is_stream = key, is_stream
        self.draw, self.args, self.kwargs = draw, args, kwargs
        self.drawn: list[Any] = []


def _fill(inputs: dict[str, Any], loop: Any, examples: dict[str, Any]) -> None:
    """A loop is its number of trips, and the loops and `_Rows` of its body."""
    found: dict[_Rows, int] = {}

    def count(item: Any, times: int) -> None:
        if type(item) is _Rows:
            found[item] = times
        else:
            for inner in item[1]:
                count(inner, times * max(item[0], 0))

    def run(item: Any) -> None:
        if type(item) is _Rows:
            item.drawn.append(item.draw(*item.args, **item.kwargs))
            return
        for _ in range(item[0]):
            for inner in item[1]:
                run(inner)

    count(loop, 1)
    (first, times), *others = found.items()
    is_numpy = type(getattr(first.draw, "__self__", None)).__module__.startswith("numpy")
    run(first if not others and is_numpy and first.is_stream and times > 2 else loop)
    if len(first.drawn) < times:
        shape = np.shape(first.drawn[0])
        rest = first.draw(*first.args[:2], **first.kwargs | {"size": (times - 1, *shape)})
        first.drawn = np.concatenate([first.drawn, rest])  # type: ignore[assignment]
    for rows in found:
        array = np.asarray(rows.drawn) if len(rows.drawn) else examples[rows.key]
        # An extent of 0 or 1 would need a program of its own.
        inputs[rows.key] = array if len(array) > 1 else np.concatenate([array, array])


class DrawingAhead:
    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self.pending: dict[Any, _Draw] = {}  # the passes over a body share each draw's input
        self._examples: dict[str, Any] = {}

    def draw(
        self, example: Any, name: str, function: str, args: Sequence[str], kwargs: dict[str, str]
    ) -> Any:
        trace, script = current(), self._outside.script
        passes = trace.passes
        is_direct = bool(passes) and trace.scope.region is passes[-1].scope
        is_direct = is_direct and all(b.entry.region is a.scope for a, b in pairwise(passes))
        is_counted = all(each.trips is not None and not each.trips.is_dynamic for each in passes)
        is_array = np.asarray(example).dtype in FROM_NUMPY and not isinstance(example, list | tuple)
        if not (is_direct and is_counted and is_array) or passes[0].entry.is_in_region:
            raise needs_value(user_source(), DRAWS_ON_DATA.format(name))
        named = ", ".join(f"{key!r}: {text}" for key, text in kwargs.items())
        is_stream = name in _STREAMS and (len(args) < 3 if name in _STREAMS[2:4] else not args)
        call = f"{is_stream}, {function}, [{', '.join(args)}], {{{named}}}"
        place = call, user_source(), tuple(len(each.effects) for each in passes)
        if place not in self.pending:
            key = str(len(self._examples))
            rows = self._examples[key] = np.stack([example, example])
            holder = script.read("dict()", "the draws")
            tensor = self._outside.arrays.load(rows, Path(f"{holder}[{key!r}]", name, "made"))
            self.pending[place] = _Draw(key, tensor, f"{key!r}, {call}")
        passes[-1].effects.append(found := self.pending[place])
        position: Expr = ZERO
        for each in passes:
            position = position * algebra.maximum(each.trips, 0) + each.counter
        row = reindex(found.rows, "element", found.rows.extents[1:], lambda *at: (position, *at))
        return as_number(row) if type(example) in (bool, int, float) else row

    def commit(self, loop: Any) -> None:
        """The outermost loop has been compiled: its trips, and the effects of its body."""
        script, used = self._outside.script, set()

        def spelled(item: Any) -> str:
            if type(item) is _Draw:
                used.add(item)
                return script.call(_Rows, item.arguments)
            return f"({script.expression(item[0])}, [{', '.join(map(spelled, item[1]))}])"

        parts = script.read("dict()", "the draws"), spelled(loop), script.constant(self._examples)
        script.read(script.call(_fill, *parts), "the draws", is_pure=False)
        self.pending = {place: draw for place, draw in self.pending.items() if draw not in used}
