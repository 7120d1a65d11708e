"""The difference between two stages, without the noise of renamed values."""

from __future__ import annotations

import re
from difflib import SequenceMatcher

_BINDING = re.compile(
    r"  (?P<name>\w+): \S+ = (?P<operation>\S+)(?P<operands>.*?)(?P<comment> +# .*)?"
)
_NAME = re.compile(r"(?<![\w.])[a-z]+\b(?![(=])")
_CONTEXT_LINES = 3


def format_diff(before: str, after: str, before_name: str, after_name: str) -> str:
    """A unified diff, or a line that says that there is no difference."""
    new = after.splitlines()
    old = _renamed(before.splitlines(), new)
    # Comments are aligned, so one long line would otherwise change them all.
    theirs, ours = ([re.sub(" +#", " #", s) for s in side] for side in (old, new))
    matcher = SequenceMatcher(None, theirs, ours)
    lines = []
    for group in matcher.get_grouped_opcodes(_CONTEXT_LINES):
        (_, i, _, j, _), (_, _, stop_i, _, stop_j) = group[0], group[-1]
        lines.append(f"@@ -{i + 1},{stop_i - i} +{j + 1},{stop_j - j} @@")
        for change, i, stop_i, j, stop_j in group:
            if change != "equal":
                lines += [f"-{line}" for line in old[i:stop_i]]
            lines += [f"{' ' if change == 'equal' else '+'}{line}" for line in new[j:stop_j]]
    if not lines:
        return f"# no change from {before_name} to {after_name}\n"
    return "\n".join([f"--- {before_name}", f"+++ {after_name}", *lines]) + "\n"


def _renamed(old: list[str], new: list[str]) -> list[str]:
    """A graph under the names that another gives its values.

    The printer names values in order, so one that a pass inserts renames all that follow it.
    Values correspond if the same operation makes them at the same line of source.
    """
    theirs, ours = ([m for m in map(_BINDING.fullmatch, side) if m] for side in (old, new))
    if not (theirs and ours and all(_is_graph(side) for side in (old, new))):
        return old
    a, b = ([(m["operation"], (m["comment"] or "").strip()) for m in s] for s in (theirs, ours))
    taken = {each["name"] for each in ours}
    names = {m["name"]: m["name"] + "'" * (m["name"] in taken) for m in theirs}
    for i, j, length in SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks():
        names |= {theirs[i + k]["name"]: ours[j + k]["name"] for k in range(length)}

    def rename(text: str) -> str:
        return _NAME.sub(lambda word: names.get(word[0], word[0]), text)

    def rename_line(line: str) -> str:
        if not (found := _BINDING.fullmatch(line)):
            return rename(line) if re.match(r"  \S", line) else line
        middle = line[found.end("name") : found.end("operation")]
        return (
            f"  {names[found['name']]}{middle}{rename(found['operands'])}{found['comment'] or ''}"
        )

    return list(map(rename_line, old))


def _is_graph(lines: list[str]) -> bool:
    return any(line.startswith("graph ") for line in lines[:2])
