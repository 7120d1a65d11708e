"""Running a copy of the user's function, with the trace's own globals, builtins and cells."""

from __future__ import annotations

import builtins
import functools
import gc
import importlib
import sys
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from tdsl.lang.control.calls import length
from tdsl.lang.control.mixed import MixedScalar
from tdsl.lang.control.rewriting import rewritten
from tdsl.lang.control.splitting import by_cases
from tdsl.lang.state import ownership
from tdsl.lang.state.containers import Entries, Spell
from tdsl.lang.state.script import MISSING, Path, contents_of
from tdsl.lang.state.stand_ins import (
    ClassStandIn,
    is_instance,
    is_stand_in,
    look_up,
    real_class,
    state_of,
)
from tdsl.lang.tracer.symbolic import Symbolic
from tdsl.lang.tracer.tensor import Tensor

if TYPE_CHECKING:
    from tdsl.lang.state.outside import Outside

_IDENTITY = ("__name__", "__package__", "__spec__", "__file__")  # Python reads these by itself


class Globals(Entries):
    """A module's names. The copies have the journal for their globals, so that it gets their
    writes, and a name that is not there is then looked for in the builtins, which is a `Names`."""

    def __init__(self, outside: Outside, real: dict[str, Any]) -> None:
        super().__init__(outside, real, Path(outside.script.constant(real), "", is_fixed=True))
        self.written |= {name: real[name] for name in _IDENTITY if name in real}
        self.written["__builtins__"] = Names(self)

    def changes(self) -> dict[Any, Any]:
        return {name: value for name, value in super().changes().items() if name[:2] != "__"}

    def _name(self, key: Any) -> str:
        return str(key)


class Names(dict[str, Any]):
    def __init__(self, entries: Globals) -> None:
        super().__init__(entries.outside.builtins)
        self.entries = entries

    def __missing__(self, name: str) -> Any:
        if (found := self.entries.get(name)) is not MISSING:
            return found
        if name == "globals":
            return lambda: self.entries.outside.stand_in_for(self.entries)
        if name == "type":
            return self.entries.outside.library_callable(type)
        given = self.entries.real.get("__builtins__", builtins)
        return _BUILTINS.get(name) or getattr(given, "__dict__", given)[name]


class Module:
    """A user's module is its globals. A library's is taken not to change."""

    def __init__(self, outside: Outside, real: ModuleType) -> None:
        is_users = ownership.is_users_module(real.__name__)
        entries = outside.globals_of(vars(real)) if is_users else None
        object.__setattr__(self, "state", (outside, real, entries, {}))

    def __getattribute__(self, name: str) -> Any:
        outside, real, entries, found = object.__getattribute__(self, "state")
        if name == "_real":
            return real
        if entries and (value := entries.get(name)) is not MISSING:
            return value
        if name not in found:
            value, described = getattr(real, name), f"{real.__name__}.{name}"
            is_indexed = hasattr(type(value), "__getitem__") and not isinstance(
                value, str | dict | tuple
            )
            if is_indexed and described.startswith("numpy."):  # as `np.r_` and `np.mgrid` are
                value = outside.library_callable(value)
            elif name[:2] != "__":
                value = outside.load_fixed(value, described)
            found[name] = value
        return found[name]

    def __setattr__(self, name: str, value: Any) -> None:
        outside, real, *_ = object.__getattribute__(self, "state")
        outside.globals_of(vars(real)).written[name] = value
        object.__getattribute__(self, "state")[3][name] = value

    def __repr__(self) -> str:
        return repr(self._real)


class Cell:
    def __init__(self, outside: Outside, real: CellType, path: Path) -> None:
        self.path, self.copy = path, CellType()
        self._loaded = MISSING
        outside.journals.append(self)

    def fill(self, outside: Outside, real: CellType) -> None:
        path, value = self.path, contents_of(real, "")
        if value is MISSING:
            text = outside.script.call(contents_of, path.text, "''")
        else:
            text = f"{path.text}.cell_contents"
        watched = (real, path.name) if path.is_fixed else None
        self._loaded = outside.load(value, Path(text, path.name, watched=watched))
        if value is not MISSING:
            self.copy.cell_contents = self._loaded

    def replay(self, spell: Spell) -> Iterator[str]:
        if (value := contents_of(self.copy, "")) is not self._loaded:
            target = f"{self.path.text}.cell_contents"
            yield f"del {target}" if value is MISSING else f"{target} = {spell(value)}"


class Function:
    """The contents of the stand-in for a user's function. It is copied when it is first called."""

    def __init__(self, outside: Outside, real: Any, path: Path) -> None:
        self.outside, self.real, self.path = outside, real, path
        self.stand_in: Any = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.copy(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self.stand_in if instance is None else MethodType(self.stand_in, instance)

    @functools.cached_property
    def copy(self) -> FunctionType:
        outside, real, path = self.outside, self.real, self.path
        name = real.__name__

        def part(attribute: str, called: str) -> Path:
            watched = (real, attribute) if path.is_fixed else None
            return Path(f"{path.text}.{attribute}", called, watched=watched)

        outside.guards.identity(real.__code__, part("__code__", f"the code of {name}"))
        if not path.is_fixed:
            outside.guards.identity(real.__globals__, part("__globals__", name))
        cells = []
        for k, variable in enumerate(real.__code__.co_freevars):
            place = Path(f"{path.text}.__closure__[{k}]", variable, is_fixed=path.is_fixed)
            cells.append(outside.cell(real.__closure__[k], place))
        defaults = outside.load(real.__defaults__, part("__defaults__", f"the defaults of {name}"))
        names = outside.globals_of(real.__globals__).written
        copy = FunctionType(rewritten(real.__code__), names, name, defaults, tuple(cells))
        if real.__code__.co_kwonlyargcount:
            named = outside.load(
                real.__kwdefaults__, part("__kwdefaults__", f"the defaults of {name}")
            )
            copy.__kwdefaults__ = named and {key: named[key] for key in named}
        copy.__qualname__ = real.__qualname__
        return copy


def class_dict(kind: type) -> dict[str, Any]:
    """A Watch needs the dict itself, and `vars` of a class gives only a proxy of it."""
    found: dict[str, Any] = gc.get_referents(vars(kind))[0]
    return found


class _Super:
    def __init__(self, kind: Any = None, instance: Any = None) -> None:
        if kind is None:
            caller = sys._getframe(1)
            kind, instance = (
                caller.f_locals[n] for n in ("__class__", caller.f_code.co_varnames[0])
            )
        object.__setattr__(self, "state", (real_class(kind), instance))

    def __getattribute__(self, name: str) -> Any:
        kind, instance = object.__getattribute__(self, "state")
        if is_stand_in(instance):
            return state_of(instance).special(name, kind)
        if type(instance) is ClassStandIn:
            outside, real = state_of(instance)
            value, owner = look_up(outside, real, name, kind)
            if ownership.is_users_class(owner):
                return type(value).__get__(value, None, instance)
        return getattr(super(kind, real_class(instance)), name)


def type_of(outside: Outside, value: Any, *rest: Any) -> Any:
    if rest:
        return type(value, real_class(rest[0]), *rest[1:])
    if type(value) is MixedScalar:
        return by_cases(lambda each: type_of(outside, each), value)
    if isinstance(value, Tensor):
        return value.numpy_type
    if type(value) is ClassStandIn:
        return type(real_class(value))
    is_disguised = is_stand_in(value) or isinstance(value, Symbolic) or type(value) is Module
    return outside.load_class(value.__class__ if is_disguised else type(value))


def _isinstance(value: Any, classes: Any) -> Any:
    if type(value) is MixedScalar:
        return by_cases(_isinstance, value, classes)
    if isinstance(value, Tensor):
        return issubclass(value.numpy_type, real_class(classes))
    return is_instance(value, classes)


def _len(value: Any) -> Any:
    """The length of a list that grows is a run-time value."""
    state = state_of(value) if is_stand_in(value) else None
    if state and hasattr(state.contents, "length") and not ownership.is_users_class(state.kind):
        return state.contents.length()
    return length(value)


def _getattr(value: Any, name: str, *default: Any) -> Any:
    """What a tensor lacks must not look like something that an array lacks."""
    is_special = default and isinstance(value, Tensor) and name.startswith("__")
    if is_special and not hasattr(value.numpy_type, name):  # as a scalar has no `__len__`
        return default[0]
    try:
        return getattr(value, name)
    except AttributeError as error:
        if not default or hasattr(error, "source"):
            raise
        return default[0]


def _build_class(body: Any, name: str, *bases: Any, **keywords: Any) -> Any:
    return builtins.__build_class__(body, name, *real_class(bases), **keywords)


_BUILTINS: dict[str, Callable[..., Any]] = {
    "super": _Super,
    "isinstance": _isinstance,
    "issubclass": lambda kind, classes: issubclass(real_class(kind), real_class(classes)),
    "len": _len,
    "getattr": _getattr,
    "hasattr": lambda value, name: _getattr(value, name, MISSING) is not MISSING,
    "id": lambda value: ownership.current().outside.identity_of(value),
}


def statement_builtins(outside: Outside) -> dict[str, Any]:
    """Those that statements use, which Python expects to find without `__missing__`."""

    def import_(name: str, *args: Any, **kwargs: Any) -> Any:
        with outside.suspended():  # a module's own code is no part of the op
            module = importlib.__import__(name, *args, **kwargs)
        return outside.load_fixed(module, name)

    return {"__import__": import_, "__build_class__": _build_class}
