"""Checks that a loop program is well formed. The tests run them on every program."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tdsl.ir.dtypes import BOOL, INDEX
from tdsl.ir.expr.expression import NAMES, Expr, postorder
from tdsl.ir.loops.statements import (
    THREAD,
    Allocate,
    Assign,
    Barrier,
    Break,
    Call,
    Exchange,
    Fail,
    For,
    Foreign,
    Function,
    If,
    Launch,
    LoopProgram,
    Move,
    MultiplyTiles,
    Prefetch,
    Statement,
    Store,
    While,
    walk,
)
from tdsl.ir.loops.walk import defined_by, operands


def verify_loops(program: LoopProgram, symbols: Iterable[Expr]) -> None:
    """`symbols` are those that have values when a call begins."""
    launched = {id(each.function) for each in walk(program.steps) if isinstance(each, Launch)}
    _require(len(launched) == len(program.functions), program.name, "two functions have one name")
    for function in program.functions:
        verify_function(function)
    driver, defined = _Verifier(program.name, program), defined_by(program.steps)
    known = {*symbols, *program.arguments, *dict(program.constants)}
    early = [each for each in program.results if each.buffer not in defined]
    driver.check_uses([each.bytes for each in program.temporaries], known)
    driver.check_uses([word for each in early for word in each.words[1:]], known)
    known.update(each.buffer for each in early)
    known.update(name for each in program.temporaries for name in each.buffers)
    _require(known.isdisjoint(driver.allocated), program.name, "a buffer gets its memory twice")
    known = driver.block(program.steps, known | driver.allocated, False)
    driver.check_uses([word for each in program.results for word in each.words], known)


def verify_function(function: Function) -> None:
    verifier, known = _Verifier(function.name, None), set(function.parameters)
    verifier.check_uses([each.offset for each in function.locals], known)
    known |= {THREAD, function.unit, *(each.buffer for each in function.locals)}
    verifier.block(function.body, known, False)


def _require(holds: bool, place: str, problem: str) -> None:
    if not holds:
        raise AssertionError(f"in the loops of {place}: {problem}")


class _Verifier:
    def __init__(self, name: str, driven: LoopProgram | None) -> None:
        self.name, self.is_driver = name, driven is not None
        steps = walk(driven.steps if driven else ())
        self.allocated = {each.buffer for each in steps if isinstance(each, Allocate)}
        self.constants = dict(driven.constants if driven else ())

    def require(self, holds: bool, problem: str) -> None:
        _require(holds, self.name, problem)

    def check_uses(self, roots: Sequence[Expr], known: set[Expr]) -> None:
        def is_name(expr: Expr) -> bool:
            """The extent of an axis is not a use."""
            if expr.op in NAMES and expr.op != "lane" and expr not in known:
                self.require(False, f"{expr.name} is used where it has no value")
            return expr.op in NAMES

        for expr in (*roots, *postorder(roots, is_name)):
            self.require(expr.op != "read", "a tensor is read by its indices")
            self.require(expr.width == 1 or not self.is_driver, "the driver has a vector")

    def block(self, body: Sequence[Statement], known: set[Expr], in_loop: bool) -> set[Expr]:
        """Gives the names that have values at its end."""
        known = set(known)
        for each in body:
            self.check_uses(operands(each), known)
            self._statement(each, known, in_loop)
        return known

    def _statement(self, statement: Statement, known: set[Expr], in_loop: bool) -> None:
        kind, require = type(statement).__name__, self.require
        if isinstance(statement, Launch | Allocate | Call):
            require(self.is_driver, f"only the driver may have a {kind}")
        if isinstance(statement, Barrier | Exchange | MultiplyTiles | Move | Prefetch | Foreign):
            require(not self.is_driver, f"only a kernel may have a {kind}")
        match statement:
            case For(position, stop, body, start, step):
                require(position.op in ("axis", "symbol") and step != 0, "a For cannot count")
                require(all(map(_is_index, (start, stop))), f"{position} has no index for a limit")
                self.block(body, known | {position}, True)
            case While(condition) | If(condition):
                require(condition.dtype is BOOL and condition.width == 1, f"{kind} needs one bool")
                self.block(statement.body, known, in_loop or isinstance(statement, While))
                self.block(getattr(statement, "otherwise", ()), known, in_loop)
            case Move():
                self.block(statement.body, known, False)
            case Break():
                require(in_loop, "a Break is outside every loop")
            case Fail(values=values):
                are_integers = all(each.dtype.is_integer and each.width == 1 for each in values)
                require(are_integers and len(values) <= 3, "a Fail takes up to three integers")
            case Assign(names, values) | Exchange(names, values):
                self._check_assignment(names, values, known)
                known.update(names)
            case Store(target, offset, value):
                fits = value.dtype.numpy == target.dtype.numpy and offset.dtype is INDEX
                require(
                    fits, f"{target}, of {target.dtype}, is given {value.dtype}[{offset.dtype}]"
                )
                require(target not in self.constants, f"the constant {target} is written")
            case Foreign(status=status) if status is not None:
                known.add(status)
            case Launch(function, arguments):
                wanted, given = (map(_type, each) for each in (function.parameters, arguments))
                require(list(wanted) == list(given), f"{function.name} gets the wrong arguments")
                require(all(map(_is_index, operands(statement)[:3])), "a launch needs indices")

    def _check_assignment(
        self, names: Sequence[Expr], values: Sequence[Expr], known: set[Expr]
    ) -> None:
        require = self.require
        require(len(set(names)) == len(names) == len(values), "names and values do not pair up")
        for name, value in zip(names, values, strict=True):
            fits = _type(name) == _type(value) and value.width in (1, name.width)
            require(fits, f"{name} is given a value of another type")
            if name.op == "buffer":
                require(self.is_driver and name not in self.constants, f"{name} cannot be rebound")
            elif name.op != "variable":
                require(name.op == "symbol" and name not in known, f"{name} cannot be set again")
        moved = [value for name, value in zip(names, values, strict=True) if name in self.allocated]
        is_trade = set(moved) == self.allocated.intersection(names)
        require(is_trade, "allocated buffers may only trade places")


def _is_index(expr: Expr) -> bool:
    return expr.dtype is INDEX and expr.width == 1


def _type(expr: Expr) -> tuple[object, ...]:
    return expr.op == "buffer", expr.dtype.numpy  # an index may stand for an int64
