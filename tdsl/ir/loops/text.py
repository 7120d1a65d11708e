"""Loop programs as text that reads like Python."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice

from tdsl.ir.dtypes import BOOL, INDEX
from tdsl.ir.expr.expression import NAMES, TRUE, ZERO, Expr, make, postorder
from tdsl.ir.expr.text import format_expr
from tdsl.ir.loops.statements import (
    Allocate,
    Assign,
    Break,
    Call,
    Comment,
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
    View,
    While,
)
from tdsl.ir.loops.walk import changed_by, defined_by, operands

_INDENT = "    "
_STEMS = {BOOL: "mask", INDEX: "index"}
_SHARED_TERMS, _RECENT = 3, 16  # so many terms are worth a name; so many sums are compared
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
    uses = _uses([root for step in program.steps for root in _printed(step)])
    defined = defined_by(program.steps)
    printer = _Printer(program.arguments)
    names: dict[Expr, str] = {}

    def listed(*exprs: Expr) -> str:
        return ", ".join(printer.texts(exprs, uses, names, _INDENT))

    def layout(result: View) -> str:
        return f"shape=[{listed(*result.shape)}], strides=[{listed(*result.strides)}]"

    def line(text: str) -> None:
        printer.lines.append(_INDENT + text)

    printer.lines.append(f"def {program.name}({_signature(program.arguments)}):")
    for buffer, array in program.constants:
        line(f"{_declaration(buffer)} = constant(shape={array.shape})")
    for result in program.results:
        if result.buffer not in defined:
            line(f"{_declaration(result.buffer)} = result({layout(result)})")
    for temporary in program.temporaries:
        targets = " = ".join(buffer.name for buffer in temporary.buffers)
        line(f"{targets} = temporary(bytes={listed(temporary.bytes)})")
    if program.steps:
        printer.block(program.steps, 1, names)
    returned = [
        f"result({each.buffer}, {layout(each)})" if each.buffer in defined else each.buffer.name
        for each in program.results
    ]
    line(f"return {', '.join(returned)}".rstrip())
    return "\n".join(printer.lines)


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


def _printed(statement: Statement) -> list[Expr]:
    """The operands whose parts may be given names."""
    if isinstance(statement, While | Exchange | MultiplyTiles):
        return []
    if isinstance(statement, Launch):
        return [statement.units, statement.scratch_bytes, *statement.arguments]
    return operands(statement)


def _view(view: View, texts: Iterator[str]) -> str:
    source, start, *sizes = islice(texts, len(view.words))
    source += "" if view.start is ZERO else f" + {start}"
    shape, strides = (
        ", ".join(each) for each in (sizes[: len(view.shape)], sizes[len(view.shape) :])
    )
    return f"view({source}, shape=[{shape}], strides=[{strides}])"


def _foreign(call: Foreign, texts: Iterator[str]) -> str:
    def text(each: Expr | tuple[Expr, ...]) -> str:
        if isinstance(each, tuple):
            return f"[{', '.join(map(text, each))}]"
        return f"address({next(texts)}[{next(texts)}])" if each.op == "load" else next(texts)

    target = "" if call.status is None else f"{call.status.name} = "
    return f"{target}foreign({next(texts)})({', '.join(map(text, call.arguments))})"


def _is_leaf(expr: Expr) -> bool:
    return expr.op in NAMES or expr.is_constant


def _uses(roots: list[Expr]) -> Counter[Expr]:
    return Counter(roots + [arg for expr in postorder(roots, _is_leaf) for arg in expr.args])


def _with_shared_terms(roots: list[Expr]) -> dict[Expr, Expr]:
    """Each expression, with the terms that several of its sums share as a sum of their own."""
    order = list(postorder(roots, _is_leaf))
    terms = {x: list(zip(x.args, x.value[1], strict=True)) for x in order if x.op == "sum"}
    shown = {root: root for root in roots}
    groups: list[tuple[set[tuple[Expr, int]], list[Expr]]] = []
    for expr, own in terms.items():
        fitting = (x for x in groups[-_RECENT:] if len(x[0].intersection(own)) >= _SHARED_TERMS)
        if (group := next(fitting, None)) is None:
            groups.append(group := (set(own), []))
        group[0].intersection_update(own)
        group[1].append(expr)
    shared = {expr: common for common, members in groups if len(members) > 1 for expr in members}

    def added(pairs: list[tuple[Expr, int]], offset: int = 0) -> Expr:
        args, scales = tuple(shown.get(x, x) for x, _ in pairs), tuple(k for _, k in pairs)
        return (
            args[0] if (offset, scales) == (0, (1,)) else make("sum", INDEX, args, (offset, scales))
        )

    for expr in order:
        if expr in shared:
            base = added([each for each in terms[expr] if each in shared[expr]])
            rest = [each for each in terms[expr] if each not in shared[expr]]
            shown[expr] = added([(base, 1), *rest], expr.value[0])
        else:
            args = tuple(shown.get(each, each) for each in expr.args)
            shown[expr] = make(expr.op, expr.dtype, args, expr.value)
    return shown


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
        shown = _with_shared_terms([root for statement in body for root in _printed(statement)])
        uses = _uses([shown[root] for statement in body for root in _printed(statement)])
        indent = _INDENT * depth
        if not body:
            self.lines.append(indent + "pass")
        for statement in body:
            texts = self.texts([shown[x] for x in _printed(statement)], uses, names, indent)
            self.lines += [indent + line for line in self._head(statement, texts)]
            changed = set(changed_by([statement]))
            for stale in [expr for expr in names if not changed.isdisjoint(expr.free)]:
                del names[stale]
            if isinstance(statement, For | While | If | Move):
                self.block(statement.body, depth + 1, dict(names))
            if isinstance(statement, If) and statement.otherwise:
                self.lines.append(indent + "else:")
                self.block(statement.otherwise, depth + 1, dict(names))

    def _head(self, statement: Statement, texts: list[str]) -> list[str]:
        match statement:
            case For(position, step=step):
                limits = texts[1:] if statement.start is ZERO and step == 1 else texts
                limits += [] if step == 1 else [str(step)]
                return [f"for {position.name} in range({', '.join(limits)}):"]
            case If():
                return [f"if {texts[0]}:"]
            case While(condition):
                return [f"while {format_expr(condition)}:"]
            case Move(kind, tensor, memory):
                return [f"with {kind}({tensor}, {memory!r}):"]
            case Break():
                return ["break"]
            case Fail(error, message):
                filled = f".format({', '.join(texts)})" if texts else ""
                return [f"raise {error.__name__}({message!r}{filled})"]
            case Launch(function, scratch_bytes=scratch):
                sizes = f"units={texts[0]}" + ("" if scratch is ZERO else f", scratch={texts[1]}")
                return [f"launch({function.name}, {sizes})({', '.join(texts[2:])})"]
            case Allocate(buffer, keeps=keeps):
                how = f"grow({buffer.name}, " if keeps else "allocate("
                return [f"{_declaration(buffer)} = {how}bytes={texts[0]})"]
            case Call(function, arguments, results):
                rest, name = iter(texts), getattr(function, "__name__", type(function).__name__)
                given = [_view(a, rest) if isinstance(a, View) else next(rest) for a in arguments]
                targets = "".join(f"{_view(each, rest)}, " for each in results)
                return [f"{targets}{'= ' if results else ''}call({name})({', '.join(given)})"]
            case Foreign():
                return [_foreign(statement, iter(texts))]
            case Assign():
                return self._assignments(statement, texts)
            case Store(buffer, mask=mask):
                only = "" if mask is TRUE else f" if {texts[3]}"
                return [f"{buffer.name}[{texts[1]}{only}] = {texts[2]}"]
            case Prefetch(buffer, level=level):
                return [f"prefetch_l{level}({buffer.name}[{texts[1]}])"]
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
        return [f"{type(statement).__name__.lower()}()"]

    def _assignments(self, statement: Assign, texts: list[str]) -> list[str]:
        """One a line, unless a value reads a variable that an earlier line would have changed."""
        variables = statement.variables
        new = [each for each in variables if each not in self._declared]
        self._declared.update(new)
        if any(not v.free.isdisjoint(variables[:at]) for at, v in enumerate(statement.values)):
            return [f"{_listed(variables)} = {', '.join(texts)}"]
        targets = [_declaration(each) if each in new else each.name for each in variables]
        return [f"{target} = {text}" for target, text in zip(targets, texts, strict=True)]
