"""Numbers as people read them."""

from __future__ import annotations

from collections.abc import Sequence


def scaled(value: float, unit: str) -> str:
    """Three digits and a decimal prefix, such as `32.8 MB`."""
    return _with_prefix(value, ("", "k", "M", "G", "T", "P")) + unit


def duration(seconds: float) -> str:
    return _with_prefix(seconds * 1e9, ("n", "u", "m", "")) + "s"


def _with_prefix(value: float, prefixes: Sequence[str]) -> str:
    power = 0
    while value >= 999.5 * 1000**power and power < len(prefixes) - 1:
        power += 1
    value /= 1000**power
    return f"{value:{'.3g' if value < 999.5 else ',.0f'}} {prefixes[power]}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def format_table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """`alignments` has a `<` or a `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignments, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
