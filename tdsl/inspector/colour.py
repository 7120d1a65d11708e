"""Syntax colour: one table of patterns, for the terminal and for the page."""

from __future__ import annotations

import re
from collections.abc import Iterator

_IR = r"""
    (?P<comment>\#\ .*)
  | (?P<keyword>\b(?:graph|def|for|in|if|else|return|raise|local|global|over|strides|running)\b)
  | (?P<type>\b(?:bool|bf16|[fiu](?:8|16|32|64))(?:x\d+|(?=[\[(])))
  | (?P<function>(?<=\]\ =\ )[a-z_]\w*(?=\ )|\b[a-z_]\w*(?=\())
  | (?P<number>\b(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|inf|nan)\b)
"""
_PROSE = r"""
    (?P<heading>^\S[^:]*:)
  | (?P<warning>(?<=^\ \ )refused)
  | (?P<keyword>(?<=^\ \ )[a-z]+)
  | (?P<comment>\S+:\d+(?=\ \ ))
  | (?P<number>\b\d+(?:[.,]\d+)*\b)
"""
_PATTERNS = {
    "report": _PROSE,
    "scheduled": _PROSE,
    "llvm": r"(?P<comment>(?<!\S);.*) | (?P<heading>^define\ .*) | (?P<function>^\S+:$)",
    "asm": r"(?P<comment>(?:\#\ |//).* | ^\s+\.\w.*) | (?P<function>^\S+:)",
    "diff": r"""(?P<heading>^(?:---|\+\+\+)\ \w+$) | (?P<comment>^(?:@@|\#).*)
              | (?P<added>^\+.*) | (?P<removed>^-.*)""",
}
# The terminal's own palette, which its theme has made legible.
_STYLES = {
    "comment": "dim",
    "keyword": "magenta",
    "type": "cyan",
    "function": "blue",
    "number": "green",
    "heading": "bold",
    "warning": "bold yellow",
    "added": "green",
    "removed": "red",
}


def tokens(line: str, language: str) -> Iterator[tuple[str, str | None]]:
    """The pieces of a line, each with its kind. `language` is a stage, "report" or "diff"."""
    position = 0
    for found in re.finditer(_PATTERNS.get(language, _IR), line, re.VERBOSE):
        yield line[position : found.start()], None
        yield found[0], found.lastgroup
        position = found.end()
    yield line[position:], None


def show(text: str, language: str) -> None:
    """Print in colour on a terminal or in a notebook, and plainly into a file or a pipe."""
    from rich.console import Console
    from rich.text import Text

    coloured = Text()
    for line in text.splitlines():
        for piece, kind in tokens(line, language):
            coloured.append(piece, kind and _STYLES[kind])
        coloured.append("\n")
    Console(force_jupyter=False, soft_wrap=True).print(coloured, end="")
