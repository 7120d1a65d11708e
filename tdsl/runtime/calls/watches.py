"""The bindings that a function reads from outside, so that rebinding one traces it again.

They are found from the bytecode of the user's own functions: the globals and closure cells that
those load, and on whatever they reach, the attributes and string keys that they mention.
"""

from __future__ import annotations

import dis
import functools
import gc
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from tdsl.ir.records import record

_UNBOUND = object()
_LONGEST_CONTAINER = 256  # a longer one holds data, not layers or settings
_ATOMS = frozenset({int, float, bool, str, type(None)})
_PARTS = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
}


@record(eq=False)
class Watch:
    holder: dict[str, Any] | types.CellType
    name: str
    expected: Any

    def holds(self) -> bool:
        return _bound_value(self.holder, self.name) is self.expected


def _bound_value(holder: dict[str, Any] | types.CellType, name: str) -> Any:
    if isinstance(holder, dict):
        return dict.get(holder, name, _UNBOUND)
    try:
        return holder.cell_contents
    except ValueError:
        return _UNBOUND


def find_watches(function: Any, arguments: Iterable[Any]) -> list[Watch]:
    search = _Search(getattr(function, "__module__", None) or "")
    search.pending += [function, *arguments]
    while search.pending:
        while search.pending:
            search.visit(search.pending.pop())
        search.look_up_names()
    return list(search.watches.values())


class _Search:
    def __init__(self, module: str) -> None:
        self.package = module.partition(".")[0]
        self.pending: list[Any] = []
        self.watches: dict[tuple[int, str], Watch] = {}
        self._seen: dict[int, Any] = {}
        self._attributes, self._keys = {"__call__", "__wrapped__"}, set[str]()
        self._namespaces: list[tuple[dict[str, Any], set[str]]] = []  # and names to look up

    def visit(self, value: Any) -> None:
        kind = type(value)
        if kind in _ATOMS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if kind is types.FunctionType:
            self._visit_function(value)
        elif kind in _PARTS:
            self.pending += [getattr(value, part) for part in _PARTS[kind]]
        elif issubclass(kind, types.ModuleType):
            if self._is_users(value.__name__):
                self._namespaces.append((vars(value), self._attributes))
        elif issubclass(kind, type):
            classes = [each for each in value.__mro__ if self._is_users(each.__module__)]
            # The launcher needs the dict itself, and `vars` of a class gives only a proxy of it.
            self._namespaces += [(gc.get_referents(vars(c))[0], self._attributes) for c in classes]
        elif issubclass(kind, dict | list | tuple):
            if issubclass(kind, dict):
                self._namespaces.append((value, self._keys))
            if len(value) <= _LONGEST_CONTAINER:
                self.pending += value.values() if issubclass(kind, dict) else value
        else:
            self.pending.append(kind)
            if kind.__dictoffset__:
                self._namespaces.append((vars(value), self._attributes))

    def look_up_names(self) -> None:
        for namespace, names in self._namespaces:
            for name in [name for name in names if name in namespace]:
                self._watch(namespace, name)

    def _visit_function(self, function: types.FunctionType) -> None:
        self.pending.append(vars(function).get("__wrapped__"))
        if not self._is_users(function.__globals__.get("__name__")):
            return
        code = function.__code__
        self.pending += [function.__defaults__, function.__kwdefaults__]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._watch(cell, name)
        for instruction in _instructions(code):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                self._watch(function.__globals__, name)
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                self._attributes.add(name)
            elif instruction.opname == "LOAD_CONST" and isinstance(name, str):
                self._keys.add(name)

    def _watch(self, holder: Any, name: str) -> None:
        value = _bound_value(holder, name)
        if value is not _UNBOUND and (id(holder), name) not in self.watches:
            self.watches[id(holder), name] = Watch(holder, name, value)
            self.pending.append(value)

    def _is_users(self, module: Any) -> bool:
        """Installed libraries are taken not to change, except the one that defines the op."""
        package = str(module).partition(".")[0]
        if package == self.package or package == "tdsl":
            return package != "tdsl"
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package not in sys.stdlib_module_names and "-packages" not in file


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)
