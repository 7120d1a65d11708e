"""What statements hold, read and change."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tdsl.ir.expr.expression import Expr
from tdsl.ir.loops.statements import (
    Allocate,
    Assign,
    Call,
    Exchange,
    Fail,
    For,
    Foreign,
    If,
    Launch,
    MultiplyTiles,
    Prefetch,
    Statement,
    Store,
    View,
    While,
    walk,
)


def operands(statement: Statement) -> list[Expr]:
    """The expressions of a statement, without those of the statements inside it."""
    match statement:
        case For():
            return [statement.start, statement.stop]
        case If() | While():
            return [statement.condition]
        case Assign() | Fail():
            return list(statement.values)
        case Store():
            return [statement.buffer, statement.offset, statement.value, statement.mask]
        case Prefetch():
            return [statement.buffer, statement.offset]
        case Foreign(function):
            parts = ([x.buffer, x.offset] if x.op == "load" else [x] for x in statement.words)
            return [function, *(each for part in parts for each in part)]
        case Exchange():
            return [*statement.values, statement.source]
        case MultiplyTiles(variables, left, right):
            return [*variables, left.buffer, left.offset, right.buffer, right.offset]
        case Launch():
            return [statement.units, statement.work, statement.scratch_bytes, *statement.arguments]
        case Allocate():
            return [statement.bytes]
        case Call():
            given = (*statement.arguments, *statement.results)
            return [e for part in given for e in (part.words if isinstance(part, View) else [part])]
    return []


def changed_by(body: Iterable[Statement]) -> dict[Expr, None]:
    """The names that are assigned and the buffers that may be written, in order."""
    changed: dict[Expr, None] = {}
    for statement in walk(body):
        if isinstance(statement, Assign | Exchange | MultiplyTiles):
            changed |= dict.fromkeys(statement.variables)
        elif isinstance(statement, Store | Allocate):
            changed[statement.buffer] = None
        elif isinstance(statement, Launch | Call | Foreign):
            changed |= dict.fromkeys(e for e in operands(statement) if e.op == "buffer")
    return changed


def expressions(body: Iterable[Statement]) -> Iterator[Expr]:
    return (expr for statement in walk(body) for expr in operands(statement))


def defined_by(body: Iterable[Statement]) -> set[Expr]:
    """The names that get their value, or for a buffer its memory, from a statement."""
    names: set[Expr] = set()
    for statement in walk(body):
        if isinstance(statement, Assign | Exchange):
            names.update(statement.variables)
        elif isinstance(statement, Foreign) and statement.status is not None:
            names.add(statement.status)
        elif isinstance(statement, For | Allocate):
            names.add(statement.position if isinstance(statement, For) else statement.buffer)
    return names


def rewritten(
    body: Iterable[Statement],
    change: Callable[[list[Expr]], list[Expr]],
    then: Callable[[Statement], Statement] = lambda statement: statement,
) -> list[Statement]:
    """The statements with every expression changed, and `then` applied to each."""

    def visit(value: Any) -> Any:
        if isinstance(value, Expr):
            return change([value])[0]
        if isinstance(value, tuple):
            return tuple(map(visit, value))
        if not isinstance(value, Statement):
            return value
        return then(type(value)(**{name: visit(each) for name, each in vars(value).items()}))

    return list(map(visit, body))
