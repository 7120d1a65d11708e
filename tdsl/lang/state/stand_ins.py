"""Stand-ins for objects and classes. They follow Python's rules for attributes, step by step."""

from __future__ import annotations

import collections
import collections.abc
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, MemberDescriptorType
from typing import TYPE_CHECKING, Any

from tdsl.lang.state import ownership
from tdsl.lang.state.containers import Deque, Dict, Entries, Items, List, Spell
from tdsl.lang.state.script import MISSING, Path
from tdsl.lang.tracer.context import is_traced

if TYPE_CHECKING:
    from tdsl.lang.state.outside import Outside

_NOT_FORWARDED = {"__getattribute__", "__setattr__", "__delattr__", "__getattr__", "__del__"}
_NOT_FORWARDED |= {"__init__", "__new__", "__init_subclass__", "__class_getitem__", "__set_name__"}
_NOT_FORWARDED |= {"__subclasshook__", "__reduce__", "__reduce_ex__", "__sizeof__"}
_SEQUENCES: dict[type, type[Items]] = {list: List, collections.deque: Deque, set: Items}
_DICTS = (collections.OrderedDict, collections.defaultdict, dict)


class StandIn:
    """Its own `__dict__` is the journal, so that even `object.__setattr__` writes there."""

    __slots__ = ("__dict__", "__weakref__", "state")

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__" and _is_spent(self):
            return type(self)
        state = _live_state(self)
        if name == "__class__":  # `isinstance` needs the real one, and the user's code must not
            asker = sys._getframe(1)
            is_user = is_traced(asker) or asker.f_globals["__name__"] == "dataclasses"
            return state.outside.load_class(state.kind) if is_user else state.kind
        return state.get(name)

    def __setattr__(self, name: str, value: Any) -> None:
        state_of(self).special("__setattr__")(name, value)

    def __delattr__(self, name: str) -> None:
        state_of(self).special("__delattr__")(name)

    def __copy__(self) -> Any:
        return state_of(self).copy(lambda value: value)

    def __deepcopy__(self, memo: Any) -> Any:
        return state_of(self).copy(lambda value: copy.deepcopy(value, memo))


class ClassStandIn(type):
    """It is a type, so that it can be matched against."""

    def __getattribute__(cls, name: str) -> Any:
        outside, real = state_of(cls)
        value, owner = look_up(outside, real, name)
        if name.startswith("__") and name in vars(type) and not callable(value):
            return outside.load_fixed(getattr(real, name), real.__name__)
        if value is MISSING or (not ownership.is_users_class(owner) and not _is_python(value)):
            return getattr(real, name)
        return _bind(value, None, cls)

    def __setattr__(cls, name: str, value: Any) -> None:
        outside, real = state_of(cls)
        outside.class_entries(real).written[name] = value

    def __delattr__(cls, name: str) -> None:
        outside, real = state_of(cls)
        outside.class_entries(real).remove(name)

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        outside, real = state_of(cls)
        if real.__new__ is not object.__new__ or getattr(real, "__abstractmethods__", None):
            return outside.call_foreign(real, args, kwargs)
        made = Instance(outside, real, None, None)
        made.special("__init__")(*args, **kwargs)
        return made.stand_in

    def __getitem__(cls, parameters: Any) -> Any:
        return cls

    def __instancecheck__(cls, value: Any) -> bool:
        return is_instance(value, cls)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(real_class(other), real_class(cls))


def class_stand_in(outside: Outside, real: type) -> type:
    return ClassStandIn(real.__name__, (), {"state": (outside, real)})


def state_of(value: Any) -> Any:
    """The Instance of a StandIn, or the trace and the real class of a ClassStandIn."""
    owner: Any = type if type(value) is ClassStandIn else object
    return owner.__getattribute__(value, "state")


def _is_spent(stand_in: StandIn) -> bool:
    outside = getattr(state_of(stand_in), "outside", None)
    return outside is None or not vars(outside)


def _live_state(stand_in: StandIn) -> Any:
    if _is_spent(stand_in):
        raise ownership.refusal(
            f"a {type(stand_in).__name__} that an op gave to a library was kept, and used after "
            "the op finished; give it to the library outside the op"
        )
    return state_of(stand_in)


def is_stand_in(value: Any) -> bool:
    return issubclass(type(value), StandIn)


def real_class(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(real_class, value))
    return state_of(value)[1] if type(value) is ClassStandIn else getattr(value, "_real", value)


def is_instance(value: Any, classes: Any) -> bool:
    return isinstance(
        real_class(value) if type(value) is ClassStandIn else value, real_class(classes)
    )


def look_up(outside: Outside, kind: type, name: str, after: Any = None) -> tuple[Any, type]:
    """An attribute of a class or of its bases, and which of them has it."""
    order = kind.__mro__
    for base in order[order.index(after) + 1 :] if after else order:
        if ownership.is_users_class(base) and not name.startswith("__dataclass"):
            value = outside.class_entries(base).get(name)
        else:
            value = vars(base).get(name, MISSING)
        if value is not MISSING:
            return value, base
    return MISSING, object


def _is_python(descriptor: Any) -> bool:
    """Whether it works on any object, as those written in C do not."""
    kind = type(descriptor)
    is_builtin = kind.__module__ == "builtins" or "cython" in kind.__name__
    return not is_builtin or kind in (FunctionType, property, classmethod, staticmethod)


def _bind(value: Any, instance: Any, owner: Any) -> Any:
    get = getattr(type(value), "__get__", None)
    return value if get is None else get(value, instance, owner)


class ClassEntries(Entries):
    """A class is changed with `setattr`, so that Python drops what it remembers of it."""

    kind: type

    def _store(self, key: Any, spelled: str, value: str) -> str:
        script = self.outside.script
        return script.call(type.__setattr__, script.constant(self.kind), spelled, value)

    def _removal(self, key: Any, spelled: str) -> str:
        script = self.outside.script
        return script.call(type.__delattr__, script.constant(self.kind), spelled)


class _Attributes(Entries):
    """The `__dict__` and the slots of an instance."""

    def __init__(self, owner: Instance) -> None:
        path, self._owner = owner.path, owner
        self._has_dict = owner.kind.__dictoffset__ != 0
        real = object.__getattribute__(owner.real, "__dict__") if path and self._has_dict else {}
        if path and path.is_fixed:
            path = Path(owner.outside.script.constant(real), path.name, is_fixed=True)
        elif path:
            path = path.part(f"{path.text}.__dict__", path.name)
        super().__init__(owner.outside, real, path, "{}.{}")

    def slot(self, name: str) -> Any:
        found = next((vars(c)[name] for c in self._owner.kind.__mro__ if name in vars(c)), None)
        return found if type(found) is MemberDescriptorType else None

    def keys(self) -> list[Any]:
        keys = super().keys() if self._has_dict else []
        return [key for key in keys if not self.slot(key)]

    def replay(self, spell: Spell) -> Iterator[str]:
        return super().replay(spell) if self.path else iter(())

    def _fetch(self, key: Any, path: Path) -> tuple[Any, Path]:
        if (slot := self.slot(key)) is None:
            return (
                super()._fetch(key, path)
                if self._has_dict
                else (MISSING, Path("", "", is_fixed=True))
            )
        text = self._slot_call(_read_slot, slot)
        return _read_slot(slot, self._owner.real), Path(text, self._name(key), path.origin)

    def _slot_call(self, function: Any, slot: Any, *rest: str) -> str:
        script, path = self.outside.script, self._owner.path
        assert path is not None
        return script.call(function, script.constant(slot), path.text, *rest)

    def _store(self, key: Any, spelled: str, value: str) -> str:
        if slot := self.slot(key):
            return self._slot_call(MemberDescriptorType.__set__, slot, value)
        return super()._store(key, spelled, value)

    def _removal(self, key: Any, spelled: str) -> str:
        if slot := self.slot(key):
            return self._slot_call(MemberDescriptorType.__delete__, slot)
        return super()._removal(key, spelled)


def _read_slot(slot: Any, instance: Any) -> Any:
    try:
        return slot.__get__(instance)
    except AttributeError:
        return MISSING


class Method:
    """A stand-in's version of a method that is not the user's, such as `history.append`."""

    def __init__(self, owner: Instance, name: str, run: Callable[..., Any]) -> None:
        self.__self__, self.__name__, self._run = owner.stand_in, name, run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)


class Instance:
    """What is behind a StandIn. With no `path`, the trace made it: there is no `real`."""

    def __init__(
        self, outside: Outside, kind: type, real: Any, path: Path | None, contents: Any = None
    ) -> None:
        self.outside, self.kind, self.real, self.path = outside, kind, real, path
        self.attributes = _Attributes(self)
        self.contents = self._contents() if contents is None else contents
        # Only the methods that the user wrote, or that the classes here know, can be followed.
        self.is_opaque = self.contents is None and not ownership.is_users_class(kind)
        self.stand_in: Any = object.__new__(_type_for(kind))
        object.__setattr__(self.stand_in, "state", self)
        object.__setattr__(self.stand_in, "__dict__", self.attributes.written)

    def _contents(self) -> Any:
        for base in self.kind.__mro__ if self.path else ():
            if base in _SEQUENCES:
                return _SEQUENCES[base](self.outside, self.real, self.path, base)  # type: ignore[arg-type]
            if base in _DICTS:
                ordered = base if base is collections.OrderedDict else dict
                found = Dict(Entries(self.outside, self.real, self.path), ordered)
                found.on_missing = self._on_missing  # type: ignore[method-assign]
                return found
        return None

    def _on_missing(self, key: Any) -> Any:
        missing, owner = look_up(self.outside, self.kind, "__missing__")
        if owner is collections.defaultdict and (factory := self.get("default_factory")):
            return self.contents.setdefault(key, factory())
        if missing is MISSING or owner is collections.defaultdict:
            raise KeyError(key)
        return self.special("__missing__")(key)

    @property
    def is_changed(self) -> bool:
        """Whether it has writes that the real object has yet to get."""
        journals = self.attributes, getattr(self.contents, "entries", self.contents)
        return any(each.is_changed for each in journals if hasattr(each, "is_changed"))

    def get(self, name: str) -> Any:
        try:
            return self.special("__getattribute__")(name)
        except AttributeError:
            if look_up(self.outside, self.kind, "__getattr__")[0] is MISSING:
                raise
        return self.special("__getattr__")(name)

    def special(self, name: str, after: Any = None) -> Any:
        """An attribute of the class, bound to this instance."""
        value, owner = look_up(self.outside, self.kind, name, after)
        if value is MISSING:
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        return self._bound(name, value, owner)

    def _bound(self, name: str, value: Any, owner: type) -> Any:
        is_library = not ownership.is_users_class(owner)
        if is_library and name in ("__getattribute__", "__setattr__", "__delattr__"):
            if not _is_python(value):
                return getattr(self, f"_plain{name[1:-2]}")
        elif is_library and self.contents is not None and not _is_python(value):
            if owner is not object and any(
                name in vars(c) for c in type(self.contents).__mro__[:-1]
            ):
                return Method(self, name, functools.partial(self._own_method, name))
            if hasattr(self.contents, "apply") and owner is not object:
                if not callable(value):
                    return self.contents.apply(lambda whole: getattr(whole, name))
                return Method(self, name, functools.partial(self._container_method, name))
            return getattr(self.real, name) if owner is not object else value.__get__(self.stand_in)
        if is_library and owner is not object and (self.is_opaque or not _is_python(value)):
            return self.outside.opaque_attribute(self, name, value)
        return _bind(value, self.stand_in, self.outside.load_class(self.kind))

    def _own_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.contents, name)(*args, **kwargs)
        return self.stand_in if result is self.contents else result

    def _container_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        def use(whole: Any) -> Any:
            result = with_containers(lambda *a: getattr(whole, name)(*a, **kwargs), args)
            return self.stand_in if result is whole else result

        return self.contents.apply(use)

    def _plain_getattribute(self, name: str) -> Any:
        if name == "__dict__" and self.kind.__dictoffset__:
            return Instance(self.outside, dict, None, None, Dict(self.attributes)).stand_in
        value, owner = look_up(self.outside, self.kind, name)
        is_slot = type(value) is MemberDescriptorType
        if (is_slot or not _is_data_descriptor(value)) and (
            own := self.attributes.get(name)
        ) is not MISSING:
            return own
        if value is MISSING and name in ("__copy__", "__deepcopy__"):
            return object.__getattribute__(self.stand_in, name)
        if value is MISSING or is_slot:
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        return self._bound(name, value, owner)

    def _plain_setattr(self, name: str, value: Any) -> None:
        found = self._descriptor(name)
        if found is None:
            self.attributes.written[name] = value
        else:
            type(found).__set__(found, self.stand_in, value)

    def _plain_delattr(self, name: str) -> None:
        if (found := self._descriptor(name)) is not None:
            type(found).__delete__(found, self.stand_in)
        elif self.attributes.get(name) is MISSING:
            raise AttributeError(name)
        else:
            self.attributes.remove(name)

    def _descriptor(self, name: str) -> Any:
        """What takes over a write to an attribute, if anything does."""
        found = look_up(self.outside, self.kind, name)[0]
        if type(found) is MemberDescriptorType:
            return None
        if _is_data_descriptor(found):
            if self.is_opaque or not _is_python(found):
                raise ownership.refusal(
                    f"setting {self.kind.__name__}.{name} runs a library's code, which an op "
                    "cannot repeat on each call; return the value, and set it outside the op"
                )
            return found
        if not self.kind.__dictoffset__:
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        return None

    def fields(self) -> dict[str, Any]:
        """Every attribute of its own."""
        slots = [name for each in self.kind.__mro__ for name in vars(each) if name[:2] != "__"]
        names = [*self.attributes.keys(), *filter(self.attributes.slot, slots)]
        found = {name: self.attributes.get(name) for name in names}
        return {name: value for name, value in found.items() if value is not MISSING}

    def copy(self, copied: Callable[[Any], Any]) -> Any:
        if hasattr(self.contents, "apply"):
            return self.contents.apply(lambda whole: copied(copy.copy(whole)))
        if self.kind is FunctionType:
            return self.stand_in
        if self.is_opaque and not ownership.is_namespace(self.kind):
            return self.outside.call_opaque(self, "copy", lambda real: copied(copy.copy(real)))
        made = Instance(self.outside, self.kind, None, None)
        made.attributes.written.update({k: copied(value) for k, value in self.fields().items()})
        return made.stand_in


def with_containers(use: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Call code that needs real containers. What it does to them goes into their journals."""
    for k, value in enumerate(args):
        contents = state_of(value).contents if is_stand_in(value) else None
        if hasattr(contents, "apply") and not ownership.is_users_class(state_of(value).kind):

            def rest(whole: Any, k: int = k, value: Any = value) -> Any:
                result = with_containers(use, (*args[:k], whole, *args[k + 1 :]))
                return value if result is whole else result

            return contents.apply(rest)  # type: ignore[union-attr]
    return use(*args)


def _is_data_descriptor(value: Any) -> bool:
    return hasattr(type(value), "__set__") or hasattr(type(value), "__delete__")


def _forward(name: str) -> Callable[..., Any]:
    def method(self: StandIn, /, *args: Any, **kwargs: Any) -> Any:
        if name in ("__eq__", "__hash__") and _is_spent(self):  # as a key in a library's cache
            return getattr(object, name)(self, *args)
        return _live_state(self).special(name)(*args, **kwargs)

    return method


def _type_for(kind: type) -> type:
    """Python looks for operators in the type, so a stand-in's has those of the real one."""
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__[:-1]):
        found |= {name: value for name, value in vars(base).items() if name[:2] == "__"}
    methods = {
        name: value and _forward(name)
        for name, value in ((name, None if v is None else callable(v)) for name, v in found.items())
        if value is not False and name not in _NOT_FORWARDED and name != "__doc__"
    }
    # `dataclasses` and NumPy look for these in the type too.
    data = {k: v for k, v in found.items() if k.startswith(("__dataclass", "__array_priority"))}
    is_sequence = issubclass(kind, list | collections.deque)
    if is_sequence and "__bool__" not in found and not ownership.is_users_class(kind):
        methods["__bool__"] = lambda self: state_of(self).contents.is_true()
    if is_sequence:
        methods.setdefault("__radd__", lambda self, other: _added_to(other, self))
    made = type(kind.__name__, (StandIn,), {"__slots__": (), **methods, **data})
    if is_sequence or issubclass(kind, dict):  # for `match`
        (collections.abc.Sequence if is_sequence else collections.abc.Mapping).register(made)
    return made


def _added_to(other: Any, stand_in: StandIn) -> Any:
    is_list = type(other) is list
    return state_of(stand_in).contents.apply(other.__add__) if is_list else NotImplemented
