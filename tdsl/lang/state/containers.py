"""What is inside a dict, a list, a deque or a set from outside, with the journal of its writes.

The public methods are those of the container. The few that can do without reading all of it are
written here, so that a list that only grows, or a dict that gains keys, does not compile again.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from tdsl.ir.errors import WriteError
from tdsl.lang.control.calls import length
from tdsl.lang.control.lists import GrowingList
from tdsl.lang.state.script import MISSING, Path, is_same
from tdsl.lang.tracer.context import located
from tdsl.lang.tracer.symbolic import Symbolic, concrete, is_dynamic
from tdsl.lang.tracer.tensor import Tensor

if TYPE_CHECKING:
    from tdsl.lang.state.outside import Outside

Spell = Callable[[Any], str]  # how the script makes a value of the trace after the launch
_ATOMS = frozenset({int, float, bool, str, type(None)})
_MOST_NUMBERS = 64  # a longer list of numbers is a table, and is guarded as a whole


class Entries:
    """A dict, read key by key. `path` is None for one that the trace made."""

    def __init__(
        self, outside: Outside, real: Any, path: Path | None, template: str = "{}[{!r}]"
    ) -> None:
        self.outside, self.real, self.path = outside, real, path
        self.written: dict[Any, Any] = {}
        self.removed: dict[Any, None] = {}
        self._loaded: dict[Any, Any] = {}
        self._template = template  # the name of an entry, from the dict's name and the key
        outside.journals.append(self)

    def get(self, key: Any) -> Any:
        if key in self.written:
            return self.written[key]
        return MISSING if key in self.removed else self.original(key)

    def original(self, key: Any) -> Any:
        if self.path is None:
            return MISSING
        if key not in self._loaded:
            self._loaded[key] = self.outside.load(*self._fetch(key, self.path))
        return self._loaded[key]

    def has(self, key: Any) -> bool:
        if key in self.written or key in self.removed or key in self._loaded or not self.path:
            return self.get(key) is not MISSING
        found = dict.__contains__(self.real, self.outside.key(key))
        test = f"{self.outside.spell_key(key)} {'not in' if found else 'in'} {self._holder()}"
        self.outside.script.guard(test, self._name(key))
        return found

    def remove(self, key: Any) -> None:
        self.written.pop(key, None)
        self.removed[key] = None

    def keys(self) -> list[Any]:
        keys: Any = ()
        if self.path is not None:
            text = f"tuple({self._holder()})"
            path = Path(text, f"the keys of {self.path.name}", self.path.origin)
            keys = self.outside.load_keys(tuple(dict.keys(self.real)), path)
            if isinstance(self.real, collections.OrderedDict):  # it keeps an order of its own
                keys = self.outside.load_keys(tuple(self.real), path)
        kept = [key for key in keys if key not in self.removed]
        return list(dict.fromkeys([*kept, *self.written]))

    def changes(self) -> dict[Any, Any]:
        return {
            key: value
            for key, value in self.written.items()
            if key in self.removed or self._loaded.get(key, MISSING) is not value
        }

    @property
    def is_changed(self) -> bool:
        return bool(self.removed or self.changes())

    def replay(self, spell: Spell) -> Iterator[str]:
        for key in self.removed:
            yield self._removal(key, spell(key))
        for key, value in self.changes().items():
            yield self._store(key, spell(key), spell(value))

    def _holder(self) -> str:
        assert self.path is not None
        return self.outside.script.read(self.path.text, self.path.name)

    def _name(self, key: Any) -> str:
        return self._template.format(self.path and self.path.name, self.outside.key(key))

    def _fetch(self, key: Any, path: Path) -> tuple[Any, Path]:
        outside, script, real_key = self.outside, self.outside.script, self.outside.key(key)
        value, spelled = dict.get(self.real, real_key, MISSING), outside.spell_key(key)
        if type(self.real) is dict and value is not MISSING:
            text = f"{self._holder()}[{spelled}]"
        else:
            text = script.call(dict.get, self._holder(), spelled, script.constant(MISSING))
        if path.is_fixed:
            return value, Path(text, self._name(key), watched=(self.real, real_key))
        return value, path.part(text, self._name(key), is_item=self._template[-1] == "]")

    def _method(self, name: str) -> Any:
        """The container's own, since a subclass's version has already run in the trace."""
        is_ordered = isinstance(self.real, collections.OrderedDict)
        return getattr(collections.OrderedDict if is_ordered else dict, name)

    def _store(self, key: Any, spelled: str, value: str) -> str:
        if type(self.real) is dict:
            return f"{self._holder()}[{spelled}] = {value}"
        return self.outside.script.call(self._method("__setitem__"), self._holder(), spelled, value)

    def _removal(self, key: Any, spelled: str) -> str:
        return self.outside.script.call(self._method("pop"), self._holder(), spelled, "None")


class Dict:
    def __init__(self, entries: Entries, kind: type = dict) -> None:
        self.entries, self._kind = entries, kind

    def __getitem__(self, key: Any) -> Any:
        value = self.entries.get(_key(key))
        return self.on_missing(key) if value is MISSING else value

    def on_missing(self, key: Any) -> Any:
        raise KeyError(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.written[_key(key)] = value

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        self.entries.remove(_key(key))

    def __contains__(self, key: Any) -> bool:
        return self.entries.has(_key(key))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.entries.keys())

    def __len__(self) -> int:
        return len(self.entries.keys())

    def keys(self) -> Any:
        return dict.fromkeys(self).keys()

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if self.entries.get(_key(key)) is not MISSING else default

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if self.entries.get(_key(key)) is MISSING:
            self[key] = default
        return self[key]

    def update(self, other: Any = (), /, **named: Any) -> None:
        for key, value in dict(other, **named).items():
            self[key] = value

    def pop(self, key: Any, default: Any = MISSING) -> Any:
        if (value := self.get(key, default)) is MISSING:
            raise KeyError(key)
        self.entries.remove(_key(key))
        return value

    def apply(self, use: Callable[[Any], Any]) -> Any:
        """`use` gets all the items in a real container, and may change it."""
        before = {key: self[key] for key in self}
        whole = self._kind(before)
        try:
            return use(whole)
        finally:
            kept = [key for key in before if key in whole]
            for key in before:
                if key not in whole or kept != list(whole)[: len(kept)]:
                    self.entries.remove(key)
            self.update({key: x for key, x in whole.items() if self.get(key, MISSING) is not x})


def _key(key: Any) -> Any:
    return tuple(map(_key, key)) if type(key) is tuple else concrete(key)


class Items:
    """A set, or the part of a sequence that needs all its items."""

    def __init__(self, outside: Outside, real: Any, path: Path, kind: Any) -> None:
        self.outside, self.real, self.path, self.kind = outside, real, path, kind
        self.appended: list[Any] = []
        self._before: list[Any] = []
        self._whole: Any = None
        outside.journals.append(self)

    def whole(self) -> Any:
        """All the items in a real container, which from now on is the journal."""
        if self._whole is None:
            outside, path, items = self.outside, self.path, tuple(self.kind.__iter__(self.real))
            text = f"tuple({outside.script.call(self.kind.__iter__, path.text)})"
            is_table = self.kind is set or len(items) > _MOST_NUMBERS
            if is_table and _ATOMS.issuperset(map(type, items)):
                test = outside.script.call(is_same, text, outside.script.constant(items))
                outside.script.guard(f"not {test}", path.name)
                self._before = list(items)
            else:
                outside.script.guard(f"{self._length()} != {len(items)}", f"len({path.name})")
                if self.kind is set:
                    keys = Path(text, path.name, path.origin)
                    self._before = list(outside.load_keys(items, keys))
                else:
                    self._before = [self._item(k, str(k)) for k in range(len(items))]
            self._whole = self._make(self._before + self.appended)
            self.appended.clear()
        return self._whole

    @property
    def is_changed(self) -> bool:
        after = self._before if self._whole is None else self._whole
        return bool(self.appended) or list(map(id, after)) != list(map(id, self._before))

    def apply(self, use: Callable[[Any], Any]) -> Any:
        return use(self.whole())

    def replay(self, spell: Spell) -> Iterator[str]:
        def call(method: str, *arguments: str) -> str:
            return self.outside.script.call(getattr(self.kind, method), self.path.text, *arguments)

        if type(self._whole) is GrowingList:
            yield from (call("clear"), call("extend", spell(self._whole)))
            return
        if type(self.appended) is GrowingList:
            yield call("extend", spell(self.appended))
        else:
            yield from [call("append", spell(each)) for each in self.appended]
        after = self._before if self._whole is None else list(self._whole)
        if self.kind is set and set(after) == set(self._before):
            return
        if self.kind is not set and len(after) == len(self._before):
            changed = [k for k, each in enumerate(after) if each is not self._before[k]]
            yield from [call("__setitem__", str(k), spell(after[k])) for k in changed]
        else:
            items = f"[{', '.join(map(spell, after))}]"
            yield from (call("clear"), call("update" if self.kind is set else "extend", items))

    def _make(self, items: list[Any]) -> Any:
        return self.kind(items)

    def _length(self) -> str:
        return self.outside.script.call(self.kind.__len__, self.path.text)

    def _item(self, position: int, spelled: str) -> Any:
        outside, path, get = self.outside, self.path, self.kind.__getitem__
        text = outside.script.call(get, path.text, spelled)
        if type(self.real) is self.kind:
            text = f"{path.text}[{spelled}]"
        name = f"{path.name}[{position}]"
        return outside.load(get(self.real, position), path.part(text, name, is_item=True))


class List(Items):
    def append(self, item: Any) -> None:
        (self.appended if self._whole is None else self._whole).append(item)

    def extend(self, items: Any) -> None:
        for item in list(items):
            self.append(item)

    def __iadd__(self, items: Any) -> Any:
        if self.path.origin == "argument" and isinstance(items, Tensor):
            raise located(
                WriteError(f"{self.path.name} is a list, so += would append; pass a NumPy array")
            )
        self.extend(items)
        return self

    def __getitem__(self, key: Any) -> Any:
        if self._whole is not None:
            return self._whole[key]
        if (
            type(self.appended) is GrowingList
            and type(key) is int
            and key < 0
            and self.appended.has(-key)
        ):
            return self.appended[key]
        sizes, script = self.outside.sizes, self.outside.script
        key = concrete(key) if is_dynamic(key) else key
        position = sizes.hint(key.expr) if type(key) is Symbolic else key
        if type(position) is int and self.appended and position < 0:
            position = key = concrete(key)
            if position >= -len(self.appended):
                return self.appended[position]
            position = key = position + len(self.appended)
        if type(position) is int and -len(self.real) <= position < len(self.real):
            if type(key) is int:
                return self._item(position, str(position))
            if not self.appended and (spelled := script.expression(key.expr)):
                return self._item(position, spelled)
        if type(key) is slice and self.kind is list and not self.appended:
            key = slice(*[concrete(each) for each in (key.start, key.stop, key.step)])
            text = script.call(list.__getitem__, self.path.text, script.constant(key))
            name = f"a slice of {self.path.name}"
            path = self.path.part(script.read(text, name), name)
            return Items(self.outside, list.__getitem__(self.real, key), path, list).whole()[:]
        return self.whole()[key]

    def length(self) -> Any:
        if self._whole is not None:
            return length(self._whole)
        path = self.path.part(self._length(), f"len({self.path.name})")
        return self.outside.load_number(self.kind.__len__(self.real), path) + length(self.appended)

    def __len__(self) -> int:
        return operator.index(self.length())

    def is_true(self) -> bool:
        if self._whole is not None or self.appended:
            return bool(self.appended or self._whole)
        test = f"{self._length()} {'==' if len(self.real) else '!='} 0"
        self.outside.script.guard(test, f"len({self.path.name})")
        return len(self.real) > 0


class Deque(List):
    """Appending may drop items from the other end, so any read after that needs all of them."""

    def __getitem__(self, key: Any) -> Any:
        return self.whole()[key] if self.appended else super().__getitem__(key)

    def length(self) -> Any:
        return len(self.whole()) if self.appended else super().length()

    def _make(self, items: list[Any]) -> Any:
        most = self.real.maxlen
        self.outside.script.guard(f"{self.path.text}.maxlen != {most}", self.path.name)
        return collections.deque(items, most)
