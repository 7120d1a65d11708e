"""Calls into installed libraries, whose code is not followed.

A call on constants is made once, while tracing. What it was given is guarded by its contents, and
a call that would have to be repeated is either made again by the script or refused.
"""

from __future__ import annotations

import copy
import functools
import io
import operator
import pickle
import sys
import warnings
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from tdsl.lang.control.branches import negate
from tdsl.lang.control.calls import math_on_unknown
from tdsl.lang.control.identity import identical
from tdsl.lang.control.lists import GrowingList, call_with_list, unmarked
from tdsl.lang.control.rewriting import original
from tdsl.lang.numpy import constants, known
from tdsl.lang.numpy.dispatch import traced_version
from tdsl.lang.state import ownership
from tdsl.lang.state.draws import is_source
from tdsl.lang.state.functions import Module, class_dict, type_of
from tdsl.lang.state.script import Path, contents_of
from tdsl.lang.state.stand_ins import (
    ClassStandIn,
    Instance,
    Method,
    is_stand_in,
    real_class,
    state_of,
    with_containers,
)
from tdsl.lang.tracer.foreign import require_plain
from tdsl.lang.tracer.library import FUNCTIONS
from tdsl.lang.tracer.symbolic import concrete

if TYPE_CHECKING:
    from tdsl.lang.state.outside import Outside

# What these do is output, which like `print` happens only while tracing.
_OUTPUT = {"logging", "io", "_io", "threading", "_thread", "tqdm", "rich", "ipykernel", "_pytest"}
_PURE = {"math", "cmath"}
# These are Python over NumPy, and are followed like the user's code if they are given tensors.
_PLAIN_NUMPY = (
    "numpy.polynomial.",
    *(f"scipy.special._{name}" for name in ("basic", "spfun_stats", "spherical_bessel")),
)


class LibraryCallable:
    """A library's function, ufunc or index helper, as the user's code sees it."""

    def __init__(self, outside: Outside, real: Any) -> None:
        self._outside, self._real = outside, real

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._real is type:
            return type_of(self._outside, *args)
        return self._outside.call_foreign(self._real, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        name = next((name for name in ("r_", "c_") if getattr(np, name) is self._real), None)

        def traced(key: Any) -> Any:
            if self._real is np.mgrid or self._real is np.ogrid:
                return FUNCTIONS["mgrid"](key, self._real.sparse)
            if name and constants.holds_traced(key):
                return FUNCTIONS[name](*(key if type(key) is tuple else [key]))
            return self._real[key]

        return constants.evaluate(lambda key: self._real[key], traced, (key,), {})

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        is_method = callable(value) and name[:1] != "_" and not isinstance(value, type)
        return LibraryCallable(self._outside, value) if is_method else value

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_bound = instance is not None and hasattr(type(self._real), "__get__")
        return MethodType(self, instance) if is_bound else self

    def __eq__(self, other: object) -> bool:
        return bool(self._real == real_class(other))

    def __hash__(self) -> int:
        return hash(self._real)

    def __repr__(self) -> str:
        return repr(self._real)

    __class__ = property(lambda self: type(self._real))


def call(outside: Outside, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    module = str(getattr(function, "__module__", None))
    package = module.partition(".")[0]
    if hasattr(type(function), "_inline"):  # an op, which must not run by itself here
        return function._inline(*args, **kwargs)
    if type(function).__module__.startswith("numba.") and constants.holds_traced((args, kwargs)):
        from tdsl.lang.state.callbacks import call_numba

        return call_numba(function, args, kwargs)
    if function is np.vectorize:
        from tdsl.lang.state.equivalents import Vectorized

        return Vectorized(*args, **kwargs)
    is_plain = type(function) is FunctionType and module.startswith(_PLAIN_NUMPY)
    if is_plain and constants.holds_tensor((args, kwargs)):
        with warnings.catch_warnings(action="ignore"):  # tracing enters every side of a branch
            return outside.load_library_function(function)(*args, **kwargs)
    if function in (operator.is_, operator.is_not):
        return identical(*args) if function is operator.is_ else negate(identical(*args))
    if package in _PURE and not kwargs and (found := outside.defer(function, args)) is not None:
        return found
    if function in (np.errstate, np.seterr) and {"raise", "call", "log"} & {
        *args,
        *kwargs.values(),
    }:
        raise ownership.refusal(
            "compiled code sets no floating-point errors, so it cannot raise them; test the result "
            "with np.isfinite instead"
        )
    if not kwargs and (found := math_on_unknown(function, args)) is not NotImplemented:
        return found
    takes_arrays = package in ("numpy", "scipy") or isinstance(function, np.ufunc)
    takes_arrays = takes_arrays or (
        package == "tdsl" and bool(FUNCTIONS.get(getattr(function, "__name__", "")))
    )
    if takes_arrays and args and type(unmarked(args[0])) is GrowingList:
        return call_with_list(function, functools.partial(call, outside, function), args, kwargs)
    if outside.draws.takes(function, args, kwargs):
        return outside.draws.call(function, args, kwargs)

    def with_real_arguments(*values: Any) -> Any:
        is_cache = hasattr(function, "cache_info")  # what it keeps must outlast the trace
        values = tuple(_real_value(outside, value, is_cache) for value in values)
        positional, named = values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))
        if is_cache:
            positional, named = constants.values_of((positional, named))
        if package == "tdsl":
            return constants.evaluate(None, function, positional, named)
        run = functools.partial(constants.evaluate, function, traced_version(function))
        if package == "numpy" or package in _PURE or isinstance(function, np.ufunc):
            return run(positional, named)
        return _followed(outside, outside.draws.noticing(function, positional, named, run))

    if package == "tdsl" and not hasattr(function, "__wrapped__"):  # no function of arrays
        return function(*args, **kwargs)
    return with_containers(with_real_arguments, (*args, *kwargs.values()))


def _followed(outside: Outside, result: Any) -> Any:
    """A library may hand back the user's own code or object, as a registry or a weakref does."""
    kind = type(result)
    if kind is FunctionType:
        return outside.followed(result) if ownership.is_users_function(result) else result
    is_users = ownership.is_users_class(result if kind is type else kind)
    is_held = is_users and sys.getrefcount(result) > _references_to_new(object())
    return outside.load_fixed(result, kind.__name__) if is_held else result


def _references_to_new(value: Any) -> int:
    return sys.getrefcount(value)


def _real_value(outside: Outside, value: Any, is_kept: bool = False) -> Any:
    if type(value) in (ClassStandIn, LibraryCallable, Module):
        return real_class(value)
    if is_stand_in(value) and (state := state_of(value)).path:
        is_librarys = state.is_opaque and not ownership.is_namespace(state.kind)
        if is_librarys or is_kept:
            guard_contents(outside, state)
            return state.real
    return value


class _Pickler(pickle.Pickler):
    """Code, which may have no name, and generators, which move on, go by their identity."""

    by_identity: list[Any]

    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, FunctionType | ModuleType | type)
        if value is int or not (is_code or is_source(type(value))):
            return NotImplemented
        self.by_identity.append(value)
        return int, (id(value),)


def fingerprint(value: Any, by_identity: list[Any] | None = None) -> bytes | None:
    """Bytes that change when the object's contents do, or None if they cannot be had."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.by_identity = [] if by_identity is None else by_identity
    try:
        pickler.dump(value)
    except Exception:  # pickling runs the object's own code
        return None
    return stream.getvalue()


def _is_part_of(array: np.ndarray[Any, Any], whole: Any) -> bool:
    originals: dict[int, Any] = {}
    copy.deepcopy(whole, originals)
    parts = [each for each in originals.get(id(originals), ()) if type(each) is np.ndarray]
    return any(np.may_share_memory(array, each) for each in parts)


def guard_contents(outside: Outside, state: Instance) -> None:
    """Code that is not followed may read any part of the object."""
    assert state.path is not None
    inside = [
        x for x in outside.arrays.inputs.values() if x.path.name.startswith(f"{state.path.name}.")
    ]
    if state.is_changed or any(each.is_written for each in inside):
        raise ownership.refusal(
            f"{state.path.name} was changed in the op and then given to its library's own code; "
            "change it outside the op"
        )
    functions: list[Any] = []
    script, path = outside.script, state.path
    if (contents := fingerprint(state.real, functions)) is None:
        return outside.guards.identity(state.real, path)
    script.guard(f"{script.call(fingerprint, path.text)} != {script.constant(contents)}", path.name)
    for function in functions:
        script.constant(function)  # which keeps its id from being reused
        if type(function) is FunctionType and ownership.is_users_function(function):
            guard_what_it_reads(outside, function)


def call_method(
    outside: Outside,
    state: Instance,
    name: str,
    use: Callable[[Any], Any],
    is_given_tensors: bool = False,
) -> Any:
    """`use` gets the real object, or a copy of it if it might change it."""
    assert state.path is not None
    real, described = state.real, f"{state.path.name}.{name}"
    if str(state.kind.__module__).partition(".")[0] in _OUTPUT:
        return use(real)
    repeats = ownership.refusal
    advice = "an op cannot repeat that on each call; do it outside the op, and pass in the result"
    if hasattr(state.kind, "__next__") and name in ("__next__", "__iter__", "send"):
        raise repeats(f"{described} uses up an iterator, and {advice}")
    held: list[Any] = []
    if fingerprint(real, held) is None:  # it stands for something of the system's, as a file does
        if is_given_tensors or state.kind.__module__ in ("queue", "_queue"):
            raise repeats(f"{described} may change the object in its library's code, and {advice}")
    else:
        outside.draws.watched += [each for each in held if is_source(type(each))]
        trial = copy.deepcopy(real, {id(each): each for each in held})
        before, result = fingerprint(trial), use(trial)
        if (after := fingerprint(trial)) == before:
            guard_contents(outside, state)
            if type(result) is known.Known and _is_part_of(result.root.array, trial):
                result.read_only = f"it belongs to {state.path.name}; change it outside the op"
                result.array.flags.writeable = False
            return state.stand_in if result is trial else result
        # A change that comes to rest, as filling a cache does, is guarded like any other contents.
        if after is None or (use(trial), fingerprint(trial))[1] != after:
            raise repeats(f"{described} changes the object in its library's own code, and {advice}")
    result = use(real)
    guard_contents(outside, state)
    return state.stand_in if result is real else result


def opaque_attribute(outside: Outside, state: Instance, name: str, value: Any) -> Any:
    """A method or a property that a library's class gives the object."""
    if state.kind is not np.vectorize and not state.kind.__module__.startswith("scipy.sparse."):
        return _librarys_own(outside, state, name, value)
    from tdsl.lang.state.equivalents import attribute

    return attribute(
        state.stand_in, state.kind, name, lambda: _librarys_own(outside, state, name, value)
    )


def _librarys_own(outside: Outside, state: Instance, name: str, value: Any) -> Any:
    if not hasattr(type(value), "__get__"):
        return outside.load_fixed(value, name) if name[:2] != "__" else value
    if not callable(value):
        return call_method(outside, state, name, lambda real: known.adopt(getattr(real, name)))

    def method(*args: Any, **kwargs: Any) -> Any:
        is_given_tensors = constants.holds_tensor((args, kwargs))
        if name == "__array__" or is_given_tensors:
            require_plain(state.real, state.path.name if state.path else name)
        if name == "__array__":
            guard_contents(outside, state)
            return state.real.__array__(*args, **kwargs)
        return call_method(
            outside,
            state,
            name,
            lambda real: call(outside, getattr(real, name), args, kwargs),
            is_given_tensors,
        )

    return Method(state, name, method)


def guard_what_it_reads(outside: Outside, function: Any) -> None:
    """For a user's function that another compiler, or a library, runs as it is.

    Its reads cannot be seen, so all that it names is guarded, by its contents.
    """
    if function in outside.guarded_functions:
        return
    outside.guarded_functions.add(function)
    names = _names(function.__code__)
    seen: set[int] = set()

    def visit(holder: Any, name: str) -> None:
        value = contents_of(holder, name)
        if any(
            getattr(j, "real", None) is holder and name in j.changes() for j in outside.journals
        ):
            raise ownership.refusal(
                f"the op assigns {name}, which {function.__name__} reads where the op cannot "
                "follow it; pass the value as an argument"
            )
        outside.guards.identity(value, Path("", name, watched=(holder, name)))
        value = getattr(value, "scalar_function", value) if callable(value) else value
        if id(value) in seen:
            return
        seen.add(id(value))
        inner: list[dict[str, Any]] = []
        if type(value) is FunctionType:
            if ownership.is_users_function(value):
                guard_what_it_reads(outside, value)
        elif isinstance(value, ModuleType):
            inner = [vars(value)] if ownership.is_users_module(value.__name__) else []
        elif isinstance(value, type):
            inner = [class_dict(each) for each in value.__mro__ if ownership.is_users_class(each)]
        elif ownership.is_namespace(type(value)) and hasattr(value, "__dict__"):
            inner = [vars(value)]
        elif isinstance(value, np.ndarray | list | dict | set | tuple):
            script, contents = outside.script, fingerprint(value)
            now = script.call(fingerprint, script.constant(value))
            script.guard(f"{now} != {script.constant(contents)}", name)
        for namespace in inner:
            for attribute in names & namespace.keys():
                visit(namespace, attribute)

    visit(function, "__code__")
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        visit(cell, name)
    for name in sorted(names & function.__globals__.keys()):
        visit(function.__globals__, name)


def _names(code: CodeType) -> set[str]:
    inner = [_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    return set(code.co_names).union(*inner)


def real_function(outside: Outside, function: Any) -> Any:
    """The function as the user wrote it, for numba, with all that it reads guarded."""
    if is_stand_in(function):
        state = state_of(function)
        outside.guards.identity(state.real, state.path)
        function = state.real
    elif entries := getattr(function.__builtins__, "entries", None):  # it was defined in the op
        cells = [contents_of(cell, "") for cell in function.__closure__ or ()]
        closure = tuple(CellType(_for_numba(outside, value)) for value in cells)
        code, defaults = original(function.__code__), function.__defaults__
        function = FunctionType(code, entries.real, function.__name__, defaults, closure)
    guard_what_it_reads(outside, function)
    return function


def _for_numba(outside: Outside, value: Any) -> Any:
    if isinstance(value, FunctionType) and type(value) is not LibraryCallable:
        return real_function(outside, getattr(value, "scalar_function", value))
    return constants.values_of(concrete(_real_value(outside, value)))
