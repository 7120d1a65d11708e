"""All that one trace reads from outside: what each value becomes, and the guard that it needs."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, Protocol

import numpy as np

from tdsl.ir.dtypes import is_numpy_number
from tdsl.ir.expr.expression import Expr
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import Argument
from tdsl.ir.specs import TensorSpec
from tdsl.lang.control.identity import require_own_identity
from tdsl.lang.numpy import constants
from tdsl.lang.state import draws, functions, libraries, ownership
from tdsl.lang.state.arrays import Arrays
from tdsl.lang.state.containers import Dict, Entries
from tdsl.lang.state.guards import Guards, Memory
from tdsl.lang.state.regions import Reach
from tdsl.lang.state.script import Path, Script
from tdsl.lang.state.stand_ins import (
    ClassEntries,
    Instance,
    class_stand_in,
    is_stand_in,
    real_class,
    state_of,
)
from tdsl.lang.tracer.context import active
from tdsl.lang.tracer.foreign import is_plain_array
from tdsl.lang.tracer.symbolic import Symbolic, SymbolicComplex, concrete, is_number, number
from tdsl.lang.tracer.tensor import Tensor

_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    property: ("fget", "fset", "fdel"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
}


class Inputs(Protocol):
    """The runtime's side: it knows what can be an array, and makes the leaves of the call."""

    sizes: Sizes

    def executor(self) -> str: ...
    def is_array(self, value: Any) -> bool: ...
    def array(self, value: Any, name: str, *, is_fixed: bool) -> Argument: ...
    def number(self, value: int | float, name: str) -> Expr: ...
    def fixed(self, value: Any, name: str) -> None: ...


class Outside:
    def __init__(self, inputs: Inputs, memory: Memory, script: Script, package: str) -> None:
        self.sizes, self.inputs, self.memory, self.script = inputs.sizes, inputs, memory, script
        self.guards = Guards(script, memory)
        self.package = package  # of the op's function
        self.arrays, self.draws = Arrays(self), draws.Draws(self)
        self.journals: list[Any] = []
        self.reach = Reach(self)
        self.guarded_functions: set[Any] = set()
        self.builtins = functions.statement_builtins(self)
        self._objects: dict[int, tuple[Any, Any, Path]] = {}  # each with what the function sees
        self._namespaces: dict[int, Any] = {}
        self._numbers: dict[str, Any] = {}
        self._given: dict[str, Any] = {}  # the real ones, by register too

    def load(self, value: Any, path: Path) -> Any:
        """What the function sees of a value from outside."""
        kind = type(value)
        if kind in (int, float):
            return self.load_number(value, path)
        if kind is complex and not path.is_fixed:
            path = self._in_register(path)
            self.guards.kind(value, path)
            parts = [
                self.load(getattr(value, n), path.part(f"{path.text}.{n}", f"{path.name}.{n}"))
                for n in ("real", "imag")
            ]
            return SymbolicComplex(*parts) if Symbolic in map(type, parts) else value
        if kind in ownership.SINGLETONS or kind is MemberDescriptorType:
            return self._constant(value, path)
        if issubclass(kind, Tensor):  # it has outlived another trace, and says so if it is used
            return value
        if issubclass(kind, Symbolic):
            return self.load(concrete(value), path)
        if self._is_array(value, path):
            return self._load_array(value, path)
        if isinstance(value, tuple):
            return self._load_tuple(value, path)
        if kind in _WRAPPERS or isinstance(value, functools.partial | functools.cached_property):
            return self._load_wrapper(value, path)
        if isinstance(value, ModuleType):
            self.guards.identity(value, path)
            return self._once(value, lambda: functions.Module(self, value))
        if isinstance(value, type):
            self.guards.identity(value, path)
            return self.load_class(value)
        if kind is FunctionType and ownership.is_users_function(value):
            return self._load_function(value, path)
        if kind is BuiltinFunctionType and not isinstance(value.__self__, ModuleType | None):
            return self._load_wrapper(value, path)
        if ownership.is_library_callable(value):
            self.guards.identity(value, path)
            return self.library_callable(value)
        if ownership.is_immutable(value):
            return self._constant(value, path)
        return self._load_object(value, path, self._instance)

    def load_fixed(self, value: Any, name: str) -> Any:
        return self.load(value, Path(self.script.constant(value), name, is_fixed=True))

    def load_library_function(self, function: FunctionType) -> Any:
        path = Path(self.script.constant(function), function.__name__, is_fixed=True)
        return self._load_function(function, path)

    def load_number(self, value: Any, path: Path) -> Any:
        """One that was captured is compiled in, until it is seen to change."""
        if path.is_fixed or (type(value) is int and not -(1 << 63) <= value < 1 << 63):
            return self._constant(value, path)
        if path.origin == "captured" and not self.guards.has_changed(path, value, "number"):
            return self._constant(value, path)
        register = self.script.read(path.text, path.name)
        if register not in self._numbers:
            symbol = self.inputs.number(value, path.name)
            self.script.leaves.append(register)
            self.script.symbols[symbol] = register
            self._numbers[register], self._given[register] = number(symbol), value
            if register not in self.script.parameters:  # the script may compute with it
                self.guards.kind(value, Path(register, path.name))
        return self._numbers[register]

    def load_class(self, kind: type) -> Any:
        if draws.is_source(kind) or kind in (np.errstate, np.vectorize):
            return self.library_callable(kind)
        if not ownership.is_users_class(kind):
            return kind
        if not issubclass(kind, BaseException | enum.Enum | tuple | np.ndarray):
            return self._once(kind, lambda: class_stand_in(self, kind))
        # Python needs these as they are, so their methods run without being followed.
        for member in [
            x for c in kind.__mro__ if ownership.is_users_class(c) for x in vars(c).values()
        ]:
            function = getattr(member, "fget", getattr(member, "__func__", member))
            if type(function) is FunctionType and ownership.is_users_function(function):
                libraries.guard_what_it_reads(self, function)
        return kind

    def load_keys(self, keys: tuple[Any, ...], path: Path) -> Sequence[Any]:
        """Numbers among them are constants, since they have to be hashed."""
        if all(map(ownership.is_deeply_immutable, keys)):
            self.guards.equality(keys, path)
            return keys
        register = self.script.read(path.text, path.name)
        self.script.guard(f"len({register}) != {len(keys)}", path.name)
        places = [Path(f"{register}[{k}]", path.name) for k in range(len(keys))]
        return [self.load(key, place) for key, place in zip(keys, places, strict=True)]

    def _is_array(self, value: Any, path: Path) -> bool:
        if isinstance(value, np.ndarray):
            return path.origin == "argument" or is_plain_array(value)
        if is_numpy_number(value):
            is_captured = path.origin == "captured" or path.is_fixed
            return not is_captured or (
                not path.is_fixed and self.guards.has_changed(path, value, "number")
            )
        if path.origin not in ("argument", "attribute") or path.name in self.memory.objects:
            return False
        is_exporter = hasattr(type(value), "__dlpack__") or type(value).__module__ == "tdsl"
        return (path.origin == "argument" or is_exporter) and self.inputs.is_array(value)

    def _load_array(self, value: Any, path: Path) -> Any:
        is_parameter = path.text in self.script.parameters
        if id(value) in self._objects and not is_parameter and not isinstance(value, np.generic):
            return self._load_object(value, path, None)
        origin = "captured" if path.is_fixed else path.origin
        path = Path(self.script.read(path.text, path.name), path.name, origin, path.watched)
        if origin != "argument" and not isinstance(value, TensorSpec):
            self.guards.kind(value, path)
        loaded = self.arrays.load(value, path)
        self._objects.setdefault(id(value), (value, loaded, path))
        return loaded

    def _load_tuple(self, value: tuple[Any, ...], path: Path) -> Any:
        kind = type(value)
        if (
            path.origin == "captured"
            and ownership.is_deeply_immutable(value)
            and (path.is_fixed or not self.guards.has_changed(path, value, "number"))
        ):
            self.load_class(kind)
            return self._constant(value, path)
        if path.watched and not self.guards.has_changed(path, id(value), "identity"):
            self.guards.identity(value, path)
            path = Path(self.script.constant(value), path.name, is_fixed=True)
        path = self._in_register(path)
        self.guards.kind(value, path)
        self.load_class(kind)
        if not path.is_fixed:
            self.script.guard(f"len({path.text}) != {len(value)}", f"len({path.name})")
        parts = [
            path.part(f"{path.text}[{k}]", f"{path.name}[{k}]", is_item=True)
            for k in range(len(value))
        ]
        items = list(map(self.load, value, parts))
        return tuple.__new__(kind, items) if hasattr(kind, "_fields") else tuple(items)

    def _load_wrapper(self, value: Any, path: Path) -> Any:
        """A method, a property or a partial function, made again from its loaded parts."""
        path, kind = self._settled(value, path), type(value)
        self.guards.kind(value, path)

        def part(name: str) -> Any:
            return self.load(getattr(value, name), path.part(f"{path.text}.{name}", path.name))

        if kind in _WRAPPERS and not draws.is_source(type(getattr(value, "__self__", None))):
            return kind(*map(part, _WRAPPERS[kind]))
        if isinstance(value, functools.partial):
            keywords = part("keywords")
            return functools.partial(part("func"), *part("args"), **keywords)
        if isinstance(value, functools.cached_property):
            cached = functools.cached_property(part("func"))
            cached.attrname = value.attrname
            return cached
        name = path.part(f"{path.text}.__name__", path.name)
        return getattr(part("__self__"), self._constant(value.__name__, name))

    def _load_function(self, value: Any, path: Path) -> Any:
        def make(value: Any, path: Path) -> Any:
            contents = functions.Function(self, value, path)
            contents.stand_in = Instance(self, FunctionType, value, path, contents).stand_in
            return contents.stand_in

        return self._load_object(value, self._settled(value, path), make)

    def _settled(self, value: Any, path: Path) -> Path:
        """Code is guarded by its identity, which is quickest, until it is seen to be rebound."""
        if path.watched and not self.guards.has_changed(path, id(value), "identity"):
            self.guards.identity(value, path)
            return Path(self.script.constant(value), path.name, is_fixed=True)
        return self._in_register(path)

    def _in_register(self, path: Path) -> Path:
        if path.is_fixed:
            return path
        return Path(self.script.read(path.text, path.name), path.name, path.origin)

    def _load_object(self, value: Any, path: Path, make: Any) -> Any:
        """One object has one stand-in, by however many paths it is reached."""
        if path.is_fixed:
            path = Path(self.script.constant(value), path.name, is_fixed=True)
        if id(value) in self._objects:
            _, loaded, first = self._objects[id(value)]
            if path.text != first.text and not (path.is_fixed and first.is_fixed):
                self.script.guard(f"{path.text} is not {first.text}", path.name)
            return loaded
        path = self._in_register(path)
        self.guards.kind(value, path)
        if path.is_fixed and type(value) not in (FunctionType, CellType):
            path = Path(path.text, path.name)  # it is the same object, but its contents may change
        self._objects[id(value)] = value, (loaded := make(value, path)), path
        return loaded

    def _instance(self, value: Any, path: Path) -> Any:
        if type(value) in (set, bytearray) and path.text in self.script.parameters:
            kind = type(value).__name__
            raise ownership.refusal(
                f"{path.name} is a {kind}, which an op cannot take; pass a tuple"
            )
        if draws.is_source(type(value)):
            return draws.Source(self.draws, value, path)
        return Instance(self, type(value), value, path).stand_in

    def _once(self, value: Any, make: Callable[[], Any]) -> Any:
        if id(value) not in self._namespaces:
            self._namespaces[id(value)] = make()
        return self._namespaces[id(value)]

    def cell(self, real: CellType, path: Path) -> CellType:
        is_new = id(real) not in self._objects
        cell = self._load_object(real, path, functools.partial(functions.Cell, self))
        if is_new:
            cell.fill(self, real)
        found: CellType = cell.copy
        return found

    def globals_of(self, real: dict[str, Any]) -> functions.Globals:
        found: functions.Globals = self._once(real, lambda: functions.Globals(self, real))
        return found

    def class_entries(self, kind: type) -> Entries:
        real = functions.class_dict(kind)

        def make() -> Entries:
            path = Path(self.script.constant(real), kind.__name__, is_fixed=True)
            entries = ClassEntries(self, real, path, "{}.{}")
            entries.kind = kind
            return entries

        found: Entries = self._once(real, make)
        return found

    def library_callable(self, real: Any) -> Any:
        if id(real) not in self._namespaces:
            inner = getattr(real, "py_func", None) or getattr(real, "__wrapped__", None)
            if (
                type(inner) is FunctionType
                and ownership.is_users_function(inner)
                and not hasattr(type(real), "_inline")
                and type(real) is not FunctionType
            ):
                libraries.guard_what_it_reads(self, inner)
        return self._once(real, lambda: libraries.LibraryCallable(self, real))

    def stand_in_for(self, entries: Entries) -> Any:
        return Instance(self, dict, None, None, Dict(entries)).stand_in

    def _constant(self, value: Any, path: Path) -> Any:
        if isinstance(value, enum.Enum):
            self.load_class(type(value))
        if path.text in self.script.parameters and isinstance(value, Hashable | slice):
            self.inputs.fixed(value, path.name)
            self.script.leaves.append(path.text)
        elif path.watched and not self.guards.has_changed(path, value, "number"):
            self.guards.identity(value, path)
        elif type(value) in ownership.SINGLETONS:
            self.guards.identity(value, Path(path.text, path.name, is_fixed=path.is_fixed))
        else:
            self.guards.equality(value, path)
        return value

    def guard_distinct(self) -> None:
        """Arrays are left out, since what matters of them is whether their memory overlaps."""
        objects = self._objects.values()
        self.guards.distinct(
            (x, path) for x, seen, path in objects if not isinstance(seen, Tensor | np.ndarray)
        )

    def key(self, value: Any) -> Any:
        """The real key of a dict that a value of the trace stands for."""
        if type(value) is tuple:
            return tuple(map(self.key, value))
        if is_stand_in(value) and state_of(value).path:
            return state_of(value).real
        return constants.values_of(real_class(value))

    def spell_key(self, value: Any) -> str:
        if type(value) is tuple:
            return f"({''.join(f'{self.spell_key(item)}, ' for item in value)})"
        if is_stand_in(value) and state_of(value).path:
            return str(state_of(value).path.text)
        return self.script.constant(self.key(value))

    def identity_of(self, value: Any) -> int:
        """`id(value)`, which may be the key of something in a dict from outside."""
        for real, loaded, path in self._objects.values():
            if loaded is value:
                self.script.guard(f"id({path.text}) != {id(real)}", f"id({path.name})")
                return id(real)
        require_own_identity(value)
        return id(real_class(value))

    def are_identical(self, *numbers: Any) -> bool:
        """Of two numbers that are known before the launch. One that is computed is a new object."""
        texts, values = [], []
        for each in numbers:
            if type(each) is Symbolic:
                register = self.script.symbols.get(each.expr, "")
                if register not in self._given:
                    return False
                texts.append(register)
                values.append(self._given[register])
            else:
                texts.append(self.script.constant(each))
                values.append(each)
        is_same = values[0] is values[1]
        test = f"{texts[0]} {'is not' if is_same else 'is'} {texts[1]}"
        self.script.guard(test, "which object a number is")
        return is_same

    def defer(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """A pure function of run-time numbers, which the script calls. None if it cannot.

        A function of extents alone is left to be compiled in, as kernels gain from knowing them.
        """
        exprs = [each.expr for each in operands if type(each) is Symbolic]
        registers = {self.script.symbols.get(name) for expr in exprs for name in expr.free}
        if not (
            all(is_number(x) and type(x) is not SymbolicComplex for x in operands)
            and registers & self._numbers.keys()
        ):
            return None
        script, texts, values = self.script, [], []
        for each in operands:
            is_symbolic = type(each) is Symbolic
            texts.append(script.expression(each.expr) if is_symbolic else script.constant(each))
            values.append(self.sizes.hint(each.expr) if is_symbolic else each)
        if None in texts:
            return None
        for register in registers & self._numbers.keys():
            example = self._numbers[str(register)].__class__()
            self.guards.kind(example, Path(str(register), "a number"))
        try:
            result = function(*values)
        except (ArithmeticError, ValueError):  # the caller raises it, with the operands guarded
            return None
        name = getattr(function, "__name__", "number")
        return self.load(result, Path(script.call(function, *map(str, texts)), name, "made"))

    def call_foreign(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return libraries.call(self, function, args, kwargs)

    def call_opaque(self, state: Instance, name: str, use: Callable[[Any], Any]) -> Any:
        return libraries.call_method(self, state, name, use)

    def opaque_attribute(self, state: Instance, name: str, value: Any) -> Any:
        return libraries.opaque_attribute(self, state, name, value)

    def real_function(self, function: Any) -> Any:
        return libraries.real_function(self, function)

    def followed(self, function: Any) -> Any:
        """The trace's own version of a callable, which may have come from anywhere."""
        is_copy = hasattr(getattr(function, "__builtins__", None), "entries")
        if is_copy or is_stand_in(function) or type(function) is libraries.LibraryCallable:
            return function
        return self.load_fixed(function, getattr(function, "__name__", "the function"))

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        trace, active.trace = active.trace, None
        try:
            yield
        finally:
            active.trace = trace

    def close(self) -> None:
        """Let go of the user's objects at once, without waiting for the collector."""
        self.draws.undo()
        for journal in self.journals:
            vars(journal).clear()
        for _, loaded, _ in self._objects.values():
            if is_stand_in(loaded):
                vars(state_of(loaded)).clear()
        vars(self.arrays).clear()
        vars(self).clear()
