"""The Python that goes around a launch, and the watches that the launcher checks by itself.

For `self.t += dt; self.u = self.u * self.t` the script is, in short:

    def script(variants, out, _, a0, a1):
        if type(a0) is not Model: return NotImplemented
        v1 = a0.__dict__; v2 = v1["t"]; v3 = v1["u"]
        results = launch(variants, None, None, a1, v2, v3)
        if results is NotImplemented: return results
        v1["t"] = v2 + a1; v1["u"] = results[0]
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from types import CellType, CodeType, FunctionType
from typing import Any

from tdsl.ir.dtypes import FLOAT64, INDEX
from tdsl.ir.errors import WriteError
from tdsl.ir.expr.algebra import evaluate
from tdsl.ir.expr.expression import Expr, postorder
from tdsl.ir.records import record

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "nothing"})()
_FILE = f"{__file__}:script"  # in the package, so that errors look past it for the user's line
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "product": "*"}
_OPERATORS |= {"floor_divide": "//", "remainder": "%"}


def contents_of(holder: Any, key: str) -> Any:
    """An entry of a dict, the contents of a cell, or an attribute of a function."""
    if isinstance(holder, dict):
        return dict.get(holder, key, MISSING)
    try:
        return holder.cell_contents if type(holder) is CellType else getattr(holder, key)
    except ValueError:
        return MISSING


@record(eq=False)
class Watch:
    """A binding in a holder that is the same on every call, such as a module's globals."""

    holder: Any
    name: str
    expected: Any

    def holds(self) -> bool:
        return contents_of(self.holder, self.name) is self.expected


@record
class Path:
    """Where a value was found."""

    text: str  # how the script gets it
    name: str  # what the user calls it
    # "argument": it is one, or is in one's tuples, lists and dicts. "attribute": it is further
    # inside one. "captured": it was reached from a global or a cell. "made": the script made it.
    origin: str = "captured"
    watched: tuple[Any, str] | None = None  # the holder and the name, if a Watch can guard it
    is_fixed: bool = False  # it cannot change, as the getter of a property cannot

    def part(self, text: str, name: str, *, is_item: bool = False) -> Path:
        origin = "attribute" if self.origin == "argument" and not is_item else self.origin
        return Path(text, name, origin, is_fixed=self.is_fixed)


@record
class _Line:
    text: str
    name: str  # of what it reads
    is_guard: bool  # the text is a condition, under which the call does not fit


class Script:
    def __init__(self, parameters: int) -> None:
        self.parameters = [f"a{k}" for k in range(parameters)]
        self.constants: dict[str, Any] = {}
        self.watches: list[Watch] = []
        self.leaves: list[str] = []  # what the launcher gets
        self.symbols: dict[Expr, str] = {}  # those that the script can get the values of
        self.epilogue: list[str] = []
        self.returned = ""  # left empty if the launcher's own result will do
        self.is_shared = ""  # a condition under which a WriteError calls for another trace
        self.has_draws = self.is_variadic = False
        self._prologue: list[_Line] = []
        self._names: dict[Any, str] = {}

    @property
    def is_empty(self) -> bool:
        """Whether the launcher can take a call as it comes."""
        has_lines = self._prologue or self.epilogue or self.returned
        return not has_lines and self.leaves == self.parameters

    @property
    def is_current(self) -> bool:
        return all(watch.holds() for watch in self.watches)

    def constant(self, value: Any) -> str:
        if value is None or type(value) in (bool, str):
            return repr(value)
        name = self._names.setdefault(id(value), f"k{len(self.constants)}")
        self.constants[name] = value
        return name

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def read(self, text: str, name: str, *, is_pure: bool = True) -> str:
        """A register that holds the value of `text` before the launch."""
        if text.isidentifier():
            return text
        if not is_pure or text not in self._names:
            self._names[text] = f"v{len(self._prologue)}"
            self._prologue.append(_Line(f"{self._names[text]} = {text}", name, False))
        return self._names[text]

    def guard(self, fails: str, name: str) -> None:
        if self._names.setdefault(("guard", fails), "") == "":
            self._names["guard", fails] = name or "?"
            self._prologue.append(_Line(fails, name, True))

    def after(self, text: str) -> str:
        """A register that holds the value of `text` after the launch."""
        register = f"w{len(self.epilogue)}"
        self.epilogue.append(f"{register} = {text}")
        return register

    def expression(self, root: Expr) -> str | None:
        """A register for an int or a float, unless it depends on what only the kernels know."""
        if not root.free <= self.symbols.keys():
            return None
        texts: dict[Expr, str] = {}
        for expr in postorder([root]):
            parts, is_python = [texts[each] for each in expr.args], expr.dtype in (INDEX, FLOAT64)
            if expr.op in ("symbol", "constant"):
                text = self.symbols.get(expr) or self.constant(expr.value)
            elif expr.op == "sum":
                terms = [f"{n} * {part}" for n, part in zip(expr.value[1], parts, strict=True)]
                text = " + ".join([*terms, str(expr.value[0])]).removeprefix("1 * ")
            elif is_python and expr.op in _OPERATORS:
                text = f" {_OPERATORS[expr.op]} ".join(parts)
            elif expr.op == "cast" and expr.dtype is FLOAT64:
                text = f"float({parts[0]})"
            else:
                pairs = [f"{self.constant(n)}: {self.symbols[n]}" for n in expr.free]
                text = self.call(evaluate, self.constant(expr), f"{{{', '.join(pairs)}}}")
            texts[expr] = self.read(text, "a number")
        return texts[root]

    @cached_property
    def source(self) -> str:
        row, leaves = ", ".join(self.parameters), ", ".join(self.leaves)
        reads = [f"[{row}] = row"] if self.is_variadic else []
        for line in self._prologue:
            reads.append(f"if {line.text}: return NotImplemented" if line.is_guard else line.text)
        launch = [
            f"if out is None: results = launch(variants, None, None, {leaves})",
            f"else: results = launch_into(launch, variants, out, {leaves})",
        ]
        if self.is_shared:
            retrace = f"if {self.is_shared}: return NotImplemented"
            launch = [*_block("try", launch), *_block("except WriteError", [retrace, "raise"])]
        body = [*_block("try", reads or ["pass"]), "except Exception: return NotImplemented"]
        body += [*launch, "if results is NotImplemented: return results"]
        if self.has_draws:  # a call that does not run leaves the generators as they were
            body = ["undo = []", *_block("try", [*body, "undo.clear()"])]
            body += _block("finally", ["while undo: undo.pop()()"])
        head = f"def script(_variants, out, _, {'*row' if self.is_variadic else row})"
        return "\n".join(_block(head, [*body, *self.epilogue, f"return {self.returned}"]))

    @cached_property
    def _code(self) -> CodeType:
        return next(c for c in compile(self.source, _FILE, "exec").co_consts if type(c) is CodeType)

    def bind(self, launch: Any, variants: Any, launch_into: Any = None) -> Callable[..., Any]:
        """The function, which is called as the launcher is."""
        names = {"launch": launch, "variants": variants, "launch_into": launch_into}
        names |= {"WriteError": WriteError, "__builtins__": builtins}
        return FunctionType(self._code, self.constants | names)

    def is_like(self, other: Script) -> bool:
        """Whether the two do the same, given that the watches of both hold."""
        return (
            (self.is_empty, self.source) == (other.is_empty, other.source)
            and len(self.watches) == len(other.watches)
            and all(map(is_same, self.constants.values(), other.constants.values()))
        )

    def gather(self, row: Sequence[Any]) -> list[Any] | str:
        """The leaves of a call, or the name of what makes it not fit. It changes nothing."""
        if len(row) != len(self.parameters):
            return "the number of arguments"
        undo: list[Callable[[], None]] = []
        names = self.constants | dict(zip(self.parameters, row, strict=True)) | {"undo": undo}
        try:
            for line in self._prologue:
                if not line.is_guard:
                    exec(line.text, names)
                elif eval(line.text, names):
                    return line.name
        except Exception:
            return line.name
        finally:
            while undo:
                undo.pop()()
        return [eval(each, names) for each in self.leaves]


def is_same(value: Any, other: Any) -> bool:
    """For immutable values. It tells apart what `==` does not: 1 and 1.0, 0.0 and -0.0."""
    if value is other:
        return True
    kind = type(value)
    if kind is not type(other) or not isinstance(value, Hashable | slice) or kind is Expr:
        return False
    if isinstance(value, tuple):
        return len(value) == len(other) and all(map(is_same, value, other))
    if kind in (str, bytes, int):
        return bool(value == other)
    return (value == other or value != value) and repr(value) == repr(other)


def _block(head: str, lines: Sequence[str]) -> list[str]:
    return [f"{head}:", *(f"    {line}" for line in lines)]
