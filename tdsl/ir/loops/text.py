"""Loop programs as text that reads like Python."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from tdsl.ir.dtypes import BOOL, INDEX
from tdsl.ir.expr.expression import NAMES, TRUE, ZERO, Expr, postorder
from tdsl.ir.expr.text import format_expr
from tdsl.ir.loops.statements import (
    Assign,
    Barrier,
    Comment,
    Exchange,
    For,
    Function,
    If,
    Launch,
    LoopProgram,
    MultiplyTiles,
    Prefetch,
    Statement,
    Store,
)

_INDENT = "    "
_STEMS = {BOOL: "mask", INDEX: "index"}
_SHORT, _LONG = 18, 56  # shared text this short is repeated, and any this long gets a name


def format_loops(program: LoopProgram) -> str:
    """Each function, and then the steps of a call."""
    return "\n\n\n".join([*map(format_function, program.functions), _format_call(program)]) + "\n"


def format_function(function: Function) -> str:
    printer = _Printer([*function.parameters, *[local.buffer for local in function.locals]])
    printer.lines.append(f"def {function.name}({_signature(function.parameters)}):")
    names: dict[Expr, str] = {}
    uses = _uses([local.offset for local in function.locals])
    for local in function.locals:
        (where,) = printer.texts([local.offset], uses, names, _INDENT)
        printer.lines.append(f"{_INDENT}{_declaration(local.buffer)} = scratch(at={where})")
    printer.lines.append(f"{_INDENT}for {function.unit.name} in units:")
    printer.block(function.body, 2, names)
    return "\n".join(printer.lines)


def _format_call(program: LoopProgram) -> str:
    launches = [step for step in program.steps if isinstance(step, Launch)]
    uses = _uses(
        [e for step in launches for e in (step.units, step.scratch_bytes, *step.arguments)]
    )
    printer = _Printer(program.arguments)
    names: dict[Expr, str] = {}

    def listed(*exprs: Expr) -> str:
        return ", ".join(printer.texts(exprs, uses, names, ""))

    lines = printer.lines
    for buffer, array in program.constants:
        lines.append(f"{_declaration(buffer)} = constant(shape={array.shape})")
    for result in program.results:
        layout = f"shape=[{listed(*result.shape)}], strides=[{listed(*result.strides)}]"
        lines.append(f"{_declaration(result.buffer)} = result({layout})")
    for temporary in program.temporaries:
        targets = " = ".join(buffer.name for buffer in temporary.buffers)
        lines.append(f"{targets} = temporary(bytes={listed(temporary.bytes)})")
    for step in program.steps:
        if isinstance(step, Launch):
            arguments, sizes = listed(*step.arguments), f"units={listed(step.units)}"
            if step.scratch_bytes is not ZERO:
                sizes += f", scratch={listed(step.scratch_bytes)}"
            lines.append(f"launch({step.function.name}, {sizes})({arguments})")
        else:
            lines.append(f"if {step.flag.name}[0]:")
            lines.append(f"{_INDENT}raise {step.error.__name__}({step.message!r})")
    lines.append(f"return {_listed(result.buffer for result in program.results)}".rstrip())
    head = f"def {program.name}({_signature(program.arguments)}):"
    return f"\n{_INDENT}".join([head, *lines])


def _listed(exprs: Iterable[Expr]) -> str:
    return ", ".join(map(format_expr, exprs))


def _signature(names: Iterable[Expr]) -> str:
    return ", ".join(map(_declaration, names))


def _declaration(name: Expr) -> str:
    if name.op == "buffer":
        return f"{name.name}: {name.dtype.name}[:]"
    if name.width > 1:
        return f"{name.name}: {name.dtype.name}x{name.width}"
    return name.name if name.dtype is INDEX else f"{name.name}: {name.dtype.name}"


def _operands(statement: Statement) -> list[Expr]:
    match statement:
        case For():
            return [statement.start, statement.stop]
        case If():
            return [statement.condition]
        case Assign():
            return list(statement.values)
        case Store():
            return [statement.offset, statement.value, statement.mask]
        case Prefetch():
            return [statement.offset]
    return []


def _changes(statement: Statement) -> set[Expr]:
    match statement:
        case For() | If():
            return set().union(*map(_changes, statement.body))
        case Assign() | Exchange() | MultiplyTiles():
            return set(statement.variables)
        case Store():
            return {statement.buffer}
    return set()


def _is_leaf(expr: Expr) -> bool:
    return expr.op in NAMES or expr.is_constant


def _uses(roots: list[Expr]) -> Counter[Expr]:
    return Counter(roots + [arg for expr in postorder(roots, _is_leaf) for arg in expr.args])


class _Printer:
    """Its `names` arguments hold the subexpressions that are bound, and have not changed since."""

    def __init__(self, taken: Iterable[Expr]) -> None:
        self.lines: list[str] = []
        self._taken = {each.name for each in taken}
        self._numbers: dict[str, Iterator[int]] = defaultdict(count)
        self._declared: set[Expr] = set()

    def texts(
        self, roots: Sequence[Expr], uses: Counter[Expr], names: dict[Expr, str], indent: str
    ) -> list[str]:
        """The text of each root, after lines that name its shared and its long parts."""
        for expr in postorder(roots, lambda expr: _is_leaf(expr) or expr in names):
            text = format_expr(expr, names)
            if len(text) > _SHORT if uses[expr] > 1 else len(text) > _LONG and expr not in roots:
                names[expr] = self._fresh(_STEMS.get(expr.dtype, "v"))
                self.lines.append(f"{indent}{names[expr]} = {text}")
        return [format_expr(root, names) for root in roots]

    def _fresh(self, stem: str) -> str:
        candidates = (f"{stem}{number}" for number in self._numbers[stem])
        return next(name for name in candidates if name not in self._taken)

    def block(self, body: Sequence[Statement], depth: int, names: dict[Expr, str]) -> None:
        uses = _uses([root for statement in body for root in _operands(statement)])
        indent = _INDENT * depth
        if not body:
            self.lines.append(indent + "pass")
        for statement in body:
            texts = self.texts(_operands(statement), uses, names, indent)
            self.lines += [indent + line for line in self._head(statement, texts)]
            changed = _changes(statement)
            for stale in [expr for expr in names if not changed.isdisjoint(expr.free)]:
                del names[stale]
            if isinstance(statement, For | If):
                self.block(statement.body, depth + 1, dict(names))

    def _head(self, statement: Statement, texts: list[str]) -> list[str]:
        match statement:
            case For(position, step=step):
                limits = texts[1:] if statement.start is ZERO and step == 1 else texts
                limits += [] if step == 1 else [str(step)]
                return [f"for {position.name} in range({', '.join(limits)}):"]
            case If():
                return [f"if {texts[0]}:"]
            case Assign():
                return self._assignments(statement, texts)
            case Store(buffer, mask=mask):
                condition = "" if mask is TRUE else f" if {texts[2]}"
                return [f"{buffer.name}[{texts[0]}{condition}] = {texts[1]}"]
            case Prefetch(buffer, level=level):
                return [f"prefetch_l{level}({buffer.name}[{texts[0]}])"]
            case Barrier():
                return ["barrier()"]
            case Exchange(variables, values, source):
                return [f"{_listed(variables)} = exchange({_listed(values)}, source={source})"]
            case MultiplyTiles(variables, left, right):
                tiles = [
                    f"tile({t.buffer.name}[{t.offset}], {t.length}, pitch={t.pitch})"
                    + ("" if t.along_terms is (t is left) else ".T")
                    for t in (left, right)
                ]
                return [f"{variables[0]} .. {variables[-1]} += {' @ '.join(tiles)}"]
            case Comment(text):
                return [f"# {line}" for line in text.splitlines()]

    def _assignments(self, statement: Assign, texts: list[str]) -> list[str]:
        """One a line, unless a value reads a variable that an earlier line would have changed."""
        variables = statement.variables
        new = [each for each in variables if each not in self._declared]
        self._declared.update(new)
        if any(not v.free.isdisjoint(variables[:at]) for at, v in enumerate(statement.values)):
            return [f"{_listed(variables)} = {', '.join(texts)}"]
        targets = [_declaration(each) if each in new else each.name for each in variables]
        return [f"{target} = {text}" for target, text in zip(targets, texts, strict=True)]
