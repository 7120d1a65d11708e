"""Making the user's own loops stop for Ctrl-C, without slowing their iterations.

A variable counts iterations down, and the runtime is asked whether to go on when it runs out.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr.algebra import maximum, minimum
from tdsl.ir.expr.expression import ONE, Expr, constant, symbol, variable
from tdsl.ir.loops.statements import Assign, Break, For, If, Launch, Poll, Statement, While, walk

FUEL = variable("fuel.left", INDEX)
_ITERATIONS = constant(1 << 16)  # between polls
_ITERATIONS_A_LAUNCH = 64  # a small one; the runtime polls at the others


def with_polls(body: Sequence[Statement], everywhere: bool = False) -> Sequence[Statement]:
    """With `everywhere`, every loop that is around another polls too."""
    if not everywhere and not any(map(is_users_loop, walk(body))):
        return body

    def counted(body: Sequence[Statement], is_inside: bool) -> tuple[Statement, ...]:
        result: list[Statement] = []
        for each in body:
            if isinstance(each, If):
                inner, other = counted(each.body, is_inside), counted(each.otherwise, is_inside)
                each = If(each.condition, inner, other)
            elif isinstance(each, For) and is_users_loop(each) and _is_innermost(each):
                *before, each = _in_strips(each)
                result += before
            elif isinstance(each, For | While):
                if is_users_loop(each) or (everywhere and not _is_innermost(each)):
                    each = replace(each, body=(*_spend(ONE), *counted(each.body, True)))
                elif isinstance(each, For):
                    turns = [Assign((FUEL,), (FUEL - abs(each.stop - each.start),))]
                    result += turns if is_inside else []
                    each = replace(each, body=counted(each.body, is_inside))
            elif isinstance(each, Launch) and is_inside:
                result.append(Assign((FUEL,), (FUEL - _ITERATIONS_A_LAUNCH,)))
            result.append(each)
        return tuple(result)

    return Assign((FUEL,), (_ITERATIONS,)), *counted(body, False)


def is_users_loop(statement: Statement) -> bool:
    """The size of no array bounds such a loop."""
    is_counted = isinstance(statement, For) and statement.position.op == "symbol"
    return is_counted or isinstance(statement, While)


def _is_innermost(loop: For | While) -> bool:
    return not any(isinstance(each, For | While | Break | Launch) for each in walk(loop.body))


def _in_strips(loop: For) -> tuple[Statement, Statement]:
    """A call inside the loop would keep LLVM from holding elements in registers."""
    length = _ITERATIONS.value * loop.step
    first, stop = (symbol(f"{loop.position.name}.{part}") for part in ("strip", "stop"))
    end = first + (minimum if loop.step > 0 else maximum)(stop - first, constant(length))
    strip = *_spend(abs(end - first)), replace(loop, start=first, stop=end)
    return Assign((stop,), (loop.stop,)), For(first, stop, strip, loop.start, length)


def _spend(iterations: Expr) -> tuple[Statement, ...]:
    refill = Poll(), Assign((FUEL,), (_ITERATIONS,))
    return Assign((FUEL,), (FUEL - iterations,)), If(FUEL < 0, refill)
