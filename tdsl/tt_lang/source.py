"""Python source: its names, its comments, and one program that three threads share out."""

from __future__ import annotations

import keyword
import linecache
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from tdsl.ir.graph.nodes import Source

READER, COMPUTE, WRITER = "read", "compute", "write"
WIDTH = 100

# What the module defines or calls. The simulator takes a kernel's `grid` for the launch's own.
_RESERVED = """ttl ttnn torch base64 zlib INF grid device run read compute write pipe node_x node_y
range slice shards min max abs print float bytearray decoded tiled position_masks"""


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*keyword.kwlist, *_RESERVED.split(), *taken}

    def new(self, wanted: str) -> str:
        """An identifier that is as like `wanted` as is free."""
        stem = re.sub(r"\W+", "_", wanted, flags=re.ASCII).strip("_")
        name = stem = stem if stem[:1].isalpha() else f"tensor{stem}"
        number = 1
        while name in self.taken:
            name = f"{stem}{'_' * stem[-1].isdigit()}{(number := number + 1)}"
        self.taken.add(name)
        return name


def comment(text: str) -> str:
    return "# " + "".join(each if each.isprintable() else " " for each in text)


def text_at(source: Source) -> str:
    return linecache.getline(source.file, source.line).strip()


def quoted(sources: Iterable[Source]) -> list[str]:
    """A comment for each of the user's lines."""
    lines = {each.place: text_at(each) or each.function for each in sources}
    return [comment(f"{place}: {text}") for place, text in lines.items()]


def call(head: str, arguments: Sequence[str], indent: int) -> list[str]:
    """`head` ends in its opening brackets. It gets as few lines as fit."""
    opened = head[len(head.rstrip("([")) :]
    close, joined = opened[::-1].translate(str.maketrans("([", ")]")), ", ".join(arguments)
    if indent + len(head + joined + close) < WIDTH:
        return [head + joined + close]
    inside = [joined] if indent + 4 + len(joined) <= WIDTH else [f"{x}," for x in arguments]
    return [head, *indented(inside), close]


def indented(lines: Iterable[str]) -> list[str]:
    return [line and f"    {line}" for line in lines]


def wrapped(line: str) -> list[str]:
    """A line that is too long, broken inside its first parentheses."""
    if len(line) <= WIDTH or "(" not in line or line.lstrip().startswith("#"):
        return [line]
    start, margin = line.index("(") + 1, line[: len(line) - len(line.lstrip())]
    depths = accumulate((each == "(") - (each == ")") for each in line[start:])
    stop = next((start + k for k, depth in enumerate(depths) if depth < 0), start)
    inside = [line[:start], f"{margin}    {line[start:stop]}", margin + line[stop:]]
    return inside if stop > start else [line]


@dataclass
class Code:
    """A statement of one thread, or if it has no `thread`, of each thread that has a use for it.

    A kernel is written as one sequential program. Every thread keeps that order, so none can
    wait for a block that only a later statement would give it.
    """

    text: str
    thread: str | None = None
    body: Sequence[Code] = ()
    binds: Sequence[str] = ()  # the names that it sets
    notes: Sequence[str] = field(default=(), kw_only=True)  # above a `body` that has no `text`


def for_thread(program: Sequence[Code], thread: str) -> list[str]:
    lines: list[str] = []
    for code in reversed(program):
        if code.thread not in (None, thread):
            continue
        body = for_thread(code.body, thread)
        if not code.text:
            notes = ["", *code.notes] if code.notes and body else []
            lines = [*notes, *body, *lines]
        elif code.thread or body or (not code.body and mentions(lines, code.binds)):
            lines = [*code.text.split("\n"), *indented(body[body[:1] == [""] :]), *lines]
    return lines


def mentions(lines: Sequence[str], names: Sequence[str]) -> bool:
    text = "\n".join(each for each in lines if not each.lstrip().startswith("#"))
    return any(re.search(rf"\b{name}\b", text) for name in names)


def loop(counter: str, count: object, body: Sequence[Code]) -> Code:
    return Code(f"for {counter} in range({count}):", body=body)


def let(name: str, value: object) -> Code:
    return Code(f"{name} = {value}", binds=[name])
