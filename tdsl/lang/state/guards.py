"""The guards on what a trace read, and an op's memory of what has changed before."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tdsl.lang.state.script import MISSING, Path, Script, Watch, is_same


@dataclass
class Memory:
    """What an op has learned from its earlier traces, by the name of each thing that it read."""

    seen: dict[Any, Any] = field(default_factory=dict)  # MISSING once it has changed
    objects: set[str] = field(default_factory=set)  # they could be arrays, but are not used so
    shared: set[str] = field(default_factory=set)  # views that overlap an array that is written


class Guards:
    def __init__(self, script: Script, memory: Memory) -> None:
        self.script, self.memory = script, memory
        self._watched: set[tuple[int, str]] = set()

    def has_changed(self, path: Path, value: Any, aspect: str) -> bool:
        """Whether this is not what an earlier trace found at the same place, or ever was not."""
        key, seen = (path.name, path.watched and id(path.watched[0]), aspect), self.memory.seen
        before = seen.setdefault(key, value)
        # A Watch compares identities, so for it even an equal number is a change.
        if before is not value and (
            (aspect == "number" and path.watched) or not is_same(before, value)
        ):
            seen[key] = MISSING
        return seen[key] is MISSING and value is not MISSING

    def equality(self, value: Any, path: Path) -> None:
        if not path.is_fixed:
            script = self.script
            register, known = script.read(path.text, path.name), script.constant(value)
            is_equal = script.call(is_same, register, known)
            test = f"type({register}) is not str or {register} != {known}"
            script.guard(
                test if type(value) is str else f"{register} is not {known} and not {is_equal}",
                path.name,
            )

    def identity(self, value: Any, path: Path) -> None:
        if path.watched:
            holder, name = path.watched
            if (id(holder), name) not in self._watched:
                self._watched.add((id(holder), name))
                self.script.watches.append(Watch(holder, name, value))
        elif not path.is_fixed:
            self.script.guard(f"{path.text} is not {self.script.constant(value)}", path.name)

    def kind(self, value: Any, path: Path) -> None:
        if not path.is_fixed:
            kind = self.script.constant(type(value))
            self.script.guard(f"type({path.text}) is not {kind}", f"the type of {path.name}")

    def distinct(self, objects: Iterable[tuple[Any, Path]]) -> None:
        """Objects that had separate stand-ins must stay separate."""
        groups = collections.defaultdict(list)
        for value, path in objects:
            groups[type(value)].append(path)
        for paths in groups.values():
            name = f"which of {paths[0].name} and its like are one object"
            if len(paths) > 3 and not all(path.is_fixed for path in paths):
                identities = ", ".join(f"id({path.text})" for path in paths)
                self.script.guard(f"len({{{identities}}}) != {len(paths)}", name)
            elif len(paths) <= 3:
                for first, second in itertools.combinations(paths, 2):
                    if not (first.is_fixed and second.is_fixed):
                        self.script.guard(f"{first.text} is {second.text}", name)
