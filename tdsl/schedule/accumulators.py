"""The running state of a reduction or a scan, on any target.

A float sum adds only a short block of terms in a row. The blocks are then added with their rounding
errors carried along, which is at least as accurate as pairwise summation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tdsl.ir.expr.algebra import rebuild, shuffle, where
from tdsl.ir.expr.combiners import State
from tdsl.ir.expr.expression import Expr, constant, make, variable
from tdsl.ir.loops.statements import Assign
from tdsl.ir.stages.stage import Part
from tdsl.schedule.vectors import Statements, store


def accumulate(part: Part, state: State, values: Sequence[Expr], in_order: bool = False) -> State:
    """Add one term. A product joins a float sum in a single instruction."""
    value = values[0]
    if part.rounds and value.op == "multiply":
        return (make("fma", value.dtype, (*value.args, state[0])),)
    if value.op == "dot":
        return (rebuild(value, (*value.args[:2], state[0])),)
    return part.combine(state, tuple(values), in_order)


def across_lanes(combine: Callable[[State, State], State], state: State) -> State:
    """Combine all the lanes of a state, whose width is a power of two."""
    while (half := state[0].width // 2) > 0:
        low, high = (tuple(shuffle(range(k, k + half), v) for v in state) for k in (0, half))
        state = combine(low, high)
    return state


def scan_identity(part: Part) -> Expr:
    """What leaves every first term as it is, even a negative zero."""
    return constant(-0.0, part.values[0].dtype) if part.rounds else part.identity[0]


def scan_step(part: Part, earlier: Expr, later: Expr) -> Expr:
    return part.combine((earlier,), (later,))[0]


def scan_lanes(part: Part, terms: Expr) -> Expr:
    """The running totals within one vector, in a logarithmic number of steps."""
    width = terms.width
    for distance in doublings(width):
        earlier = shuffle(range(width - distance, 2 * width - distance), scan_identity(part), terms)
        terms = scan_step(part, earlier, terms)
    return terms


def doublings(stop: int) -> list[int]:
    return [1 << bit for bit in range(stop.bit_length() - 1)]


def empty_total(part: Part) -> State:
    """The state that gathers whole blocks: for a float sum, the total and its error."""
    return part.identity * (2 if part.rounds else 1)


def add_block(part: Part, total: State, block: State) -> State:
    """For a float sum this is TwoSum, which finds the exact error of an addition."""
    if not part.rounds:
        return part.combine(total, block)
    (high, low), (term,) = total, block
    rounded = high + term
    counted = rounded - high
    error = (high - (rounded - counted)) + (term - counted)
    # Once the sum is infinite its error is NaN, which must not reach the result.
    return rounded, low + where(error.equals(error), error, 0)


def total_result(part: Part, total: State) -> State:
    return (total[0] + total[1],) if part.rounds else total


def state_variables(name: str, like: Sequence[State], width: int) -> list[State]:
    return [
        tuple(
            variable(f"{name}{number}{'abc'[k]}", each.dtype, width) for k, each in enumerate(state)
        )
        for number, state in enumerate(like)
    ]


def assign_states(variables: Sequence[State], values: Sequence[State]) -> Statements:
    flat = [tuple(each for state in states for each in state) for states in (variables, values)]
    return [Assign(*flat)] if flat[0] else []


def store_state(targets: Sequence[Expr], state: State) -> Statements:
    pairs = zip(targets, state[-len(targets) :], strict=True)
    return [statement for target, value in pairs for statement in store(target, value)]
