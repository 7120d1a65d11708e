"""Python's own state, as far as a block can reach it: variables, items and attributes.

A region's body is traced more than once, and both sides of a branch are, so what a block changes
must be found, and undone. A *place* is one variable, item or attribute.
"""

from __future__ import annotations

import array
import collections
import contextlib
import copy
import functools
import gc
import random
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, TypeAlias

import numpy as np

from tdsl.ir.errors import Error, TraceError
from tdsl.lang.tracer.context import current, located

Place: TypeAlias = tuple[int, Hashable]  # the id of its owner, and its key there
# A statement's variables that nothing reads after it, and those of which each read is checked.
Variables: TypeAlias = tuple[tuple[str, ...], tuple[str, ...]]
NO_VARIABLES: Variables = ((), ())

UNBOUND: Any = type("Unbound", (), {})()
_ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None), range, slice, ModuleType})
_BLOBS = (set, collections.deque, bytearray, array.array, np.ndarray)
_VIEWS = map(type, ({}.keys(), {}.values(), {}.items(), vars(object)))
_WRAPPERS = {
    MethodType,
    BuiltinMethodType,
    MethodWrapperType,
    functools.partial,
    property,
    staticmethod,
    classmethod,
    *_VIEWS,
}


def _is_generator(kind: type) -> bool:
    """By name, since importing `numpy.random` is slow."""
    return issubclass(kind, random.Random) or kind.__module__.startswith("numpy.random")


class CannotCarry(TraceError):
    """A loop or a branch leaves something behind that a compiled one cannot pass on."""


def cannot_carry(reason: str) -> Error:
    return located(CannotCarry(f"this loop or branch cannot be compiled: {reason}"))


class Again(Exception):
    """The block must be traced again, with a new snapshot, after something has been prepared."""

    def __init__(self, prepare: Callable[[], object]) -> None:
        self.prepare = prepare


class Grew(Exception):
    """A list was appended to."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items


class Holder:
    """An object of the tracer's own whose attributes are places, as those of the user's are."""

    checked: tuple[str, ...] = ()  # the attributes of which each read is checked


class Marker:
    """What a list holds in place of its items, once another object stands for it."""

    growing: Holder


class Owner:
    """Something with places. This one's are its attributes."""

    def __init__(self, value: Any, name: str) -> None:
        self.value, self.name = value, name
        self.saved = self.contents()

    def contents(self) -> dict[Any, Any]:
        found = dict(getattr(self.value, "__dict__", {}))
        for kind in type(self.value).__mro__:
            if "__slots__" not in vars(kind):
                continue
            for key, member in vars(kind).items():
                if type(member) is MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        found[key] = member.__get__(self.value)
        return found

    def store(self, key: Any, value: Any) -> None:
        member = getattr(type(self.value), key, None)
        if isinstance(self.value, type) and value is UNBOUND:
            delattr(self.value, key)
        elif isinstance(self.value, type):
            setattr(self.value, key, value)
        elif type(member) is not MemberDescriptorType:
            _store(vars(self.value), key, value)
        elif value is UNBOUND:
            member.__delete__(self.value)
        else:
            member.__set__(self.value, value)

    def initial(self, key: Any) -> Any:
        return self.saved.get(key, UNBOUND)

    def describe(self, key: Any) -> str:
        if isinstance(self.value, Holder):
            return self.name or "the result"
        return f"{self.name}.{key}"

    def changes(self) -> dict[Any, Any]:
        now = self.contents()
        changed = {
            key: value for key, value in now.items() if self.saved.get(key, UNBOUND) is not value
        }
        return changed | dict.fromkeys(self.saved.keys() - now.keys(), UNBOUND)

    def restore(self) -> None:
        for key in Owner.changes(self):
            self.store(key, self.saved.get(key, UNBOUND))


def _store(mapping: Any, key: Any, value: Any) -> None:
    if value is UNBOUND:
        del mapping[key]
    else:
        mapping[key] = value


class _Cell(Owner):
    def contents(self) -> dict[Any, Any]:
        try:
            return {None: self.value.cell_contents}
        except ValueError:
            return {}

    def store(self, key: Any, value: Any) -> None:
        if value is UNBOUND:
            del self.value.cell_contents
        else:
            self.value.cell_contents = value

    def describe(self, key: Any) -> str:
        return "the list" if self.name.startswith(".") else self.name


class DictOwner(Owner):
    def __init__(self, value: Any, name: str, template: str = "{}[{!r}]") -> None:
        super().__init__(value, name)
        self._template = template

    def contents(self) -> dict[Any, Any]:
        return dict(self.value)

    def store(self, key: Any, value: Any) -> None:
        _store(self.value, key, value)

    def describe(self, key: Any) -> str:
        return self._template.format(self.name, key)

    def changes(self) -> dict[Any, Any]:
        kept = [key for key in self.value if key in self.saved]
        if kept != [key for key in self.saved if key in self.value]:
            raise cannot_carry(f"it changes the order of the keys of {self.name}")
        return super().changes()

    def restore(self) -> None:
        if Owner.changes(self) or list(self.value) != list(self.saved):
            self.value.clear()
            for key, value in self.saved.items():
                self.value[key] = value


class _List(DictOwner):
    def contents(self) -> dict[Any, Any]:
        return dict(enumerate(self.value))

    def changes(self) -> dict[Any, Any]:
        changed = Owner.changes(self)
        is_marked = [isinstance(each.get(0), Marker) for each in (self.saved, changed)]
        if len(self.value) == len(self.saved) and not is_marked[1]:
            return changed
        if is_marked[1] or (min(changed) >= len(self.saved) and not is_marked[0]):
            raise Grew(self.value)
        raise cannot_carry(
            f"the list {self.name} changes its length other than by appending; use an array and "
            "a count"
        )

    def restore(self) -> None:
        self.value[:] = self.saved.values()


class _Blob(Owner):
    """A collection whose items are not places, so it must not change."""

    def contents(self) -> dict[Any, Any]:
        self._copy = copy.copy(self.value)
        return (
            dict(enumerate(self.value)) if isinstance(self.value, set | collections.deque) else {}
        )

    def _is_same(self) -> bool:
        if isinstance(self.value, set | collections.deque):
            return list(map(id, self.value)) == list(map(id, self.saved.values()))
        return np.asarray(self.value).tobytes() == np.asarray(self._copy).tobytes()

    def changes(self) -> dict[Any, Any]:
        if not self._is_same():
            kind = type(self.value).__name__
            raise cannot_carry(f"the {kind} {self.name} changes; make it an array with tdsl.array")
        return {}

    def restore(self) -> None:
        if self._is_same():
            return
        if isinstance(self.value, set | collections.deque):
            self.value.clear()
            (self.value.update if isinstance(self.value, set) else self.value.extend)(self._copy)
        else:
            self.value[... if isinstance(self.value, np.ndarray) else slice(None)] = self._copy


def _is_own(kind: type) -> bool:
    return (kind.__module__ or "").partition(".")[0] == "tdsl"


class Snapshot:
    """The places that some functions can reach, and what they hold now."""

    def __init__(self, roots: Iterable[Any], variables: Variables = NO_VARIABLES) -> None:
        self._owners: dict[int, Owner] = {}
        self.reached: dict[int, Any] = {}
        self.names: dict[Any, str] = {}  # of what it reached, by its id
        self.dead: set[Place] = set()
        self.checked: set[Place] = set()
        pending = [(root, "") for root in roots]
        for root, _ in pending:
            for cell, name in _cells(root) if type(root) is FunctionType else ():
                for places, names in zip((self.dead, self.checked), variables, strict=True):
                    if name in names:
                        places.add((id(cell), None))
        self.reach = current().outside.reach
        self._journals = self.reach.count()
        pending += self.reach.enter_journals(self)
        while pending:
            value, name = pending.pop()
            if type(value) not in _ATOMS and id(value) not in self.reached:
                self.reached[id(value)], self.names[id(value)] = value, name
                pending += self._enter(value, name)

    def _enter(self, value: Any, name: str) -> Iterable[tuple[Any, str]]:
        kind = type(value)
        if kind is FunctionType:
            defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            attributes = self.add(Owner(value, value.__name__))
            return [*_cells(value), *((each, name) for each in defaults), *attributes]
        if kind in _WRAPPERS:
            return [(each, name) for each in gc.get_referents(value)]
        if issubclass(kind, tuple | frozenset):
            return [(each, f"{name}[{k}]") for k, each in enumerate(value)]
        if issubclass(kind, Marker):
            return [(value.growing, name)]
        if _is_own(kind) and not issubclass(kind, Holder):
            is_op = hasattr(kind, "_inline")
            return [(value.__wrapped__, name)] if is_op else self.reach.enter(value, name, self)
        if issubclass(kind, type) and "<locals>" not in value.__qualname__:
            return []
        if hasattr(kind, "__next__") or _is_generator(kind):
            raise cannot_carry(
                f"{name} is a {kind.__name__}, whose state a compiled loop or branch cannot "
                "advance; make an array of its values first"
            )
        if issubclass(kind, np.ndarray) and not (value.flags.writeable and value.ndim):
            return []
        if issubclass(kind, Holder):
            self.checked.update((id(value), key) for key in value.checked)
        kinds = {CellType: _Cell, list: _List, dict: DictOwner, _BLOBS: _Blob, object: Owner}
        make = next(each for base, each in kinds.items() if issubclass(kind, base))  # type: ignore[arg-type]
        return [*self.add(make(value, name)), (kind, name)]

    def add(self, owner: Owner) -> list[tuple[Any, str]]:
        """Returns what its places hold, and their names."""
        self._owners[id(owner.value)], self.reached[id(owner.value)] = owner, owner.value
        pairs = ((each, key) for key, value in owner.saved.items() for each in (key, value))
        return [(each, owner.describe(key)) for each, key in pairs if type(each) not in _ATOMS]

    def name(self, place: Place) -> str:
        return self._owners[place[0]].describe(place[1])

    def initial(self, place: Place) -> Any:
        return self._owners[place[0]].initial(place[1])

    def set(self, place: Place, value: Any) -> None:
        owner = self._owners[place[0]]
        if value is not UNBOUND or place[1] in owner.contents():
            owner.store(place[1], value)

    def changes(self) -> dict[Place, Any]:
        """What the places that have changed hold now, unless nothing will read them."""
        self.reach.require_unwritten_since(self._journals)
        return {
            (number, key): value
            for number, owner in self._owners.items()
            for key, value in owner.changes().items()
            if (number, key) not in self.dead
        }

    def has_new(self, kind: type) -> bool:
        """Whether a variable has been given a value of this type."""
        cells = [owner for owner in self._owners.values() if type(owner) is _Cell]
        return any(type(value) is kind for cell in cells for value in cell.changes().values())

    def restore(self) -> None:
        self.reach.undo_since(self._journals)
        for owner in self._owners.values():
            owner.restore()

    def replace(self, old: Any, new: Any) -> None:
        for owner in self._owners.values():
            for key in [key for key, value in owner.saved.items() if value is old]:
                if not isinstance(owner, _Blob):
                    owner.store(key, new)


def _cells(function: FunctionType) -> Iterator[tuple[CellType, str]]:
    return zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
