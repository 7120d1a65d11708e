"""Writing LLVM IR as text, in SSA form, with each instruction as far out of loops as it can go."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from tdsl.codegen.machine import LINKED_MODULE, OPTIMIZED
from tdsl.ir.device import Processor
from tdsl.ir.expr.expression import Expr

# What LLVM may be told of a condition.
RARE, UNPREDICTABLE = ', !prof !{!"branch_weights", i32 1, i32 1000}', ", !unpredictable !{}"
_NOT_IN_A_NAME = re.compile(r"^[0-9]|[^A-Za-z0-9_]")


def linker_name(name: str) -> str:
    """`name` as LLVM can spell it. Distinct names stay distinct, and identifiers are unchanged."""
    return _NOT_IN_A_NAME.sub(lambda found: f"${ord(found[0]):x}$", name)


class Value:
    """An operand: a scalar, or a vector that fits a register. `str` gives its type and text."""

    __slots__ = ("depth", "element", "lanes", "text", "type")

    def __init__(self, element: str, text: str, lanes: int = 1, depth: int = 0) -> None:
        self.element, self.text, self.lanes = element, text, lanes
        self.depth = depth  # of the scope that defines it
        self.type = vector_type(element, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def at(self, depth: int) -> Value:
        return Value(self.element, self.text, self.lanes, depth)


# What an expression becomes: its lanes in order, in values of one type.
Parts: TypeAlias = list[Value]


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


class Module:
    """Functions and the declarations that they need."""

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self.functions: list[str] = []
        self._declarations: dict[str, None] = {}
        self._linked: dict[str, None] = {}

    def declare(self, text: str) -> None:
        """Add a declaration, a global or a helper function, unless it is there already."""
        self._declarations[text] = None

    def link(self, text: str) -> None:
        """Add another whole module, to be inlined into this one."""
        self._linked[text] = None

    def text(self) -> str:
        own = "\n\n".join([*self.functions, *self._declarations]) + "\n"
        return LINKED_MODULE.join([own, *self._linked])


@dataclass(eq=False)
class Scope:
    """The body of a function, a loop or a branch."""

    label: str  # of the block that is being written
    is_loop: bool = False
    changes: frozenset[Expr] = frozenset()  # variables assigned and buffers stored to, in a loop
    holds_loads: bool = False  # it may not run, or may be left before a load is reached
    lines: list[str] = field(default_factory=list)
    computed: dict[str, Value] = field(default_factory=dict)
    remembered: list[Expr] = field(default_factory=list)


@dataclass
class Loop:
    """The body reads `carried` and sets `updated`, and the code after it reads `carried`."""

    position: Value
    carried: list[Value]
    updated: list[Value]
    end: str  # the label after it
    breaks: list[tuple[str, list[Value]]] = field(default_factory=list)  # whence, and with what


@dataclass
class Branch:
    """The blocks that lead to the join, known once the branch is closed."""

    skipped: str = ""
    taken: str = ""


class Builder:
    """One function. Enclosing scopes stay open for writing, which is how code is hoisted."""

    def __init__(self, module: Module, optimize: bool = False) -> None:
        self.optimize = optimize  # whether LLVM's passes will run on it
        self.module, self.processor = module, module.processor
        self.scopes = [Scope("%entry")]
        self.values: dict[Expr, Parts] = {}  # of the expressions that are at hand here
        self._slots: list[str] = []
        self._count = 0

    @property
    def depth(self) -> int:
        return len(self.scopes) - 1

    def define(self, signature: str) -> None:
        """Add the finished function to the module; `signature` is like "void @f(ptr %p)"."""
        head = f"define {signature} nounwind{OPTIMIZED * self.optimize} {{"
        lines = [head, "entry:", *self._slots, *self.scopes[0].lines]
        self.module.functions.append("\n".join(lines) + "\n}")

    def continued(self, optimize: bool) -> Builder:
        """A builder for another function, whose parameters may have the names of values here."""
        other = Builder(self.module, optimize)
        other._count = self._count
        return other

    def fresh(self, hint: str = "v") -> str:
        """An unused name for a value or a block, with its "%"."""
        self._count += 1
        return f"%{_NOT_IN_A_NAME.sub('_', hint[:64])}.{self._count}"

    def line(self, text: str) -> None:
        self.scopes[-1].lines.append("  " + text)

    def start_block(self, label: str) -> None:
        """`label` has its "%". Values made so far are reused, so they must dominate the block."""
        self.scopes[-1].label = label
        self.scopes[-1].lines.append(label[1:] + ":")

    def leave(self, jump: str) -> None:
        """End the block with a jump or a return. What is written next is never reached."""
        self.line(jump)
        self.start_block(self.fresh("unreached"))
        for scope in self.scopes:
            scope.holds_loads = True

    def instruction(self, element: str, lanes: int, text: str, hint: str = "v") -> Value:
        """An instruction that stays just where it is written."""
        name = self.fresh(hint)
        self.line(f"{name} = {text}")
        return Value(element, name, lanes, self.depth)

    def compute(self, element: str, lanes: int, text: str, *operands: Value) -> Value:
        """A pure instruction that cannot trap. It is written once, outside all the loops that
        none of `operands` varies in."""
        depth = 0
        for operand in operands:
            if operand.depth > depth:
                depth = operand.depth
        scopes = self.scopes
        while (found := scopes[depth].computed.get(text)) is None:
            if depth + 1 == len(scopes) or scopes[depth + 1].is_loop:
                self._count += 1
                found = Value(element, f"%v{self._count}", lanes, depth)
                scopes[depth].lines.append(f"  {found.text} = {text}")
                scopes[depth].computed[text] = found
                break
            depth += 1  # leaving a branch alone would only waste work when it is not taken
        return found

    def stack_slot(self, size: int) -> Value:
        """Memory of `size` bytes that is private to the running function."""
        name = self.fresh("slot")
        self._slots.append(f"  {name} = alloca [{size} x i8], align 16")
        return Value("ptr", name)

    def remember(self, expr: Expr, parts: Parts) -> None:
        """Keep the value of `expr` until the scope that defines it closes."""
        self.values[expr] = parts
        depth = parts[0].depth if len(parts) == 1 else max([part.depth for part in parts])
        self.scopes[depth].remembered.append(expr)

    @contextmanager
    def hoisted(self, depth: int) -> Iterator[None]:
        """Write before the first loop that lies deeper than `depth`."""
        while depth < self.depth and not self.scopes[depth + 1].is_loop:
            depth += 1
        scopes, self.scopes = self.scopes, self.scopes[: depth + 1]
        yield
        self.scopes = scopes

    @contextmanager
    def branch(self, condition: Value, is_rare: bool = False) -> Iterator[Branch]:
        """Write code that runs if `condition` holds."""
        body, join, branch = self.fresh("then"), self.fresh("end"), Branch()
        self.scopes.append(Scope(body))
        yield branch
        inner = self._close()
        branch.skipped, branch.taken = self.scopes[-1].label, inner.label
        # LLVM would test the parts of a condition one by one, though only the whole is rare.
        weights = RARE + UNPREDICTABLE if is_rare else ""
        self.line(f"br {condition}, label {body}, label {join}{weights}")
        self.start_block(body)
        self.scopes[-1].lines += inner.lines
        self.line(f"br label {join}")
        self.start_block(join)

    def merge(self, branch: Branch, skipped: Value, taken: Value, hint: str = "v") -> Value:
        """One value or the other. This must come straight after the branch."""
        incoming = f"[{skipped.text}, {branch.skipped}], [{taken.text}, {branch.taken}]"
        return self.instruction(taken.element, taken.lanes, f"phi {taken.type} {incoming}", hint)

    @contextmanager
    def loop(
        self,
        name: str,
        start: Value,
        stop: Value | None,
        step: int = 1,
        carried: Sequence[tuple[str, Value]] = (),
        changes: frozenset[Expr] = frozenset(),
    ) -> Iterator[Loop]:
        """Write `for name in range(start, stop, step)`; `carried` has names and first values.

        With no `stop`, only a break ends the loop.
        """
        head, body, end = (self.fresh(f"{part}_{name}") for part in ("for", "do", "done"))
        depth = self.depth + 1
        position = Value("i64", self.fresh(name), 1, depth)
        phis = [Value(v.element, self.fresh(hint), v.lanes, depth) for hint, v in carried]
        loop = Loop(position, phis, phis, end)
        self.scopes.append(Scope(body, True, changes))
        yield loop
        # `freeze` hides the step from LLVM's strength reduction, which doubles the time to
        # compile a nest and has nothing to gain: addresses are split by loop already.
        following = self.instruction("i64", 1, f"add nsw {position}, {step}")
        if not self.optimize:
            following = self.instruction("i64", 1, f"freeze {following}", "next")
        inner, before = self._close(), self.scopes[-1].label
        self.line(f"br label {head}")
        self.start_block(head)
        firsts = [start, *[value for _, value in carried]]
        for phi, first, later in zip(
            [position, *phis], firsts, [following, *loop.updated], strict=True
        ):
            incoming = f"[{first.text}, {before}], [{later.text}, {inner.label}]"
            self.line(f"{phi.text} = phi {phi.type} {incoming}")
        more = Value("i1", "true")
        if stop is not None:
            test = f"icmp {'slt' if step > 0 else 'sgt'} {position}, {stop.text}"
            more = self.instruction("i1", 1, test, "more")
        self.line(f"br {more}, label {body}, label {end}")
        self.start_block(body)
        self.scopes[-1].lines += inner.lines
        self.line(f"br label {head}")
        self.start_block(end)
        loop.carried = [phi.at(self.depth) for phi in phis]
        for at, phi in enumerate(phis if loop.breaks else ()):
            incoming = ", ".join(
                f"[{v[at].text}, {way}]" for way, v in [(head, phis), *loop.breaks]
            )
            loop.carried[at] = self.instruction(
                phi.element, phi.lanes, f"phi {phi.type} {incoming}"
            )

    def _close(self) -> Scope:
        scope = self.scopes.pop()
        for expr in scope.remembered:
            self.values.pop(expr, None)
        return scope
