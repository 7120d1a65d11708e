"""Reading the PTX that LLVM writes."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

_FUNCTION = re.compile(
    r"\.(entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)\s*\(([^)]*)\)[^{;]*\{\n(.*?)\n\}", re.S
)
_DATA = re.compile(
    r"^\.global \.align \d+ \.[bu](\d+) ([\w$]+)(?:\[(\d+)\])?(?: = \{?([^;}]*)\}?)?;",
    re.M,
)
_STATEMENT = re.compile(r"([\w$]+):\s|(?:@(!?)(%\w+)\s+)?([.\w][^;]*);")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s]+")
COLLECTIVE = ("bar", "shfl", "ldmatrix", "mma")


class Instruction(NamedTuple):
    name: str
    parts: tuple  # what follows the name, such as ("rn", "f32")
    operands: tuple  # texts, and tuples of them for what is in braces or parentheses
    guard: tuple | None  # a predicate, and the value that it must have


@dataclass
class Function:
    parameters: list  # (name, bytes)
    code: list = field(default_factory=list)
    labels: dict = field(default_factory=dict)
    local_bytes: int = 0
    ranks: dict = field(default_factory=dict)  # of each position, in reverse postorder

    def successors(self, position):
        name, _, operands, guard = self.code[position]
        following = [position + 1] if guard or name not in ("bra", "ret", "exit", "trap") else []
        return [*([self.labels[operands[0]]] if name == "bra" else []), *following]


def parse(text):
    """The functions and the bytes of the global variables, by name."""
    text = re.sub(r"//.*", "", text)
    functions = {name: _function(head, body) for _, name, head, body in _FUNCTION.findall(text)}
    data = {}
    for bits, name, count, values in _DATA.findall(text):
        size = int(bits) // 8
        given = b"".join(int(each).to_bytes(size, "little") for each in values.split(",") if each)
        data[name] = given.ljust(size * int(count or 1), b"\0")
    return functions, data


def _function(head, body):
    found = re.findall(
        r"\.[ubsf](\d+) (?:\.ptr |\.global |\.align \d+ )*([\w$]+)(?:\[(\d+)\])?", head
    )
    function = Function([(name, int(bits) // 8 * int(count or 1)) for bits, name, count in found])
    for label, negated, predicate, text in _STATEMENT.findall(
        re.sub(r"^\s*[{}]\s*$", "", body, flags=re.M)
    ):
        if label:
            function.labels[label] = len(function.code)
        elif text.startswith(".local"):
            function.local_bytes = int(re.search(r"\[(\d+)\]", text)[1])
        elif not text.startswith("."):
            opcode, *rest = text.split(None, 1)
            name, *parts = opcode.split(".")
            operands = tuple(
                tuple(re.findall(r"[^,\s]+", each[1:-1])) if each[0] in "{(" else each
                for each in _OPERAND.findall("".join(rest))
            )
            guard = (predicate, not negated) if predicate else None
            function.code.append(Instruction(name, tuple(parts), operands, guard))
    finished, seen, stack = [], {0}, [(0, function.successors(0))]
    while stack:
        waiting = stack[-1][1]
        if not waiting:
            finished.append(stack.pop()[0])
        elif (following := waiting.pop(0)) not in seen and following < len(function.code):
            seen.add(following)
            stack.append((following, function.successors(following)))
    function.ranks = {position: -rank for rank, position in enumerate(finished)}
    return function
