"""Functions that the compiled op calls as it runs: `tdsl.callback`, and the user's numba functions.

What the trace holds in place of the user's objects does not outlive it. So each value becomes a
recipe, which makes the real one from the arrays of a call.
"""

from __future__ import annotations

import dis
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any, TypeAlias

import numpy as np

from tdsl.ir.dtypes import INT64, DType
from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.ir.graph.nodes import Callee
from tdsl.ir.specs import TensorSpec
from tdsl.lang.control.rewriting import original
from tdsl.lang.numpy.foreign import traced_ufunc
from tdsl.lang.numpy.library_calls import call
from tdsl.lang.numpy.selection import data_extent
from tdsl.lang.state.script import MISSING, contents_of
from tdsl.lang.state.stand_ins import Method, is_stand_in, real_class, state_of
from tdsl.lang.tracer.context import active, current
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import as_dtype, as_number, as_tensor
from tdsl.lang.tracer.shapes import extent
from tdsl.lang.tracer.symbolic import Symbolic, is_number
from tdsl.lang.tracer.tensor import Tensor

Recipe: TypeAlias = Callable[[Iterator[Any]], Any]
# Each extent is an integer, or a name for one that only the function knows.
Declared: TypeAlias = tuple[Sequence[Any], DType]


def _recipe(value: Any, inputs: list[Tensor], is_enclosing: Sequence[Any] = ()) -> Recipe:
    """The tensors that it will take the arrays of are added to `inputs`."""
    kind, outside = type(value), current().outside

    def made_by(make: Callable[..., Any], *parts: Any) -> Recipe:
        recipes = [_recipe(each, inputs, (*is_enclosing, value)) for each in parts]
        return lambda arrays: make(*[each(arrays) for each in recipes])

    if any(value is each for each in is_enclosing):
        raise TraceError("a callback cannot hold itself; define it outside the op")
    if issubclass(kind, Tensor | Symbolic):
        inputs.append(as_tensor(value))
        if issubclass(kind, Symbolic):
            return lambda arrays: next(arrays).item()
        return (lambda arrays: next(arrays)[()]) if value.is_scalar else next
    if is_stand_in(value):
        if (state := state_of(value)).path is None:
            raise TraceError(
                f"a callback cannot use a {state.kind.__name__} that the op has made; pass its "
                "arrays and numbers"
            )
        if state.is_changed:
            raise TraceError(
                f"the op changes {state.path.name}, which a callback would see only after the "
                "call; pass the callback the values that it needs"
            )
        outside.guards.identity(real := state.real, state.path)
        return lambda arrays: real
    if kind is FunctionType and (entries := getattr(value.__builtins__, "entries", None)):
        code, names = original(value.__code__), entries.real
        stored = {x.argval for x in dis.get_instructions(code) if x.opname == "STORE_DEREF"}
        if not stored.isdisjoint(code.co_freevars):
            raise TraceError("a callback that the op defines cannot assign a nonlocal variable")

        def function(contents: list[Any], defaults: Any, named: Any) -> Any:
            cells = tuple(CellType() if each is MISSING else CellType(each) for each in contents)
            made = FunctionType(code, names, code.co_name, defaults, cells)
            made.__kwdefaults__ = named
            return made

        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        contents = [contents_of(cells[name], "") for name in code.co_freevars]
        return made_by(function, contents, value.__defaults__, value.__kwdefaults__)
    if kind is Method:
        return made_by(getattr, value.__self__, value.__name__)
    if kind is MethodType:
        return made_by(MethodType, value.__func__, value.__self__)
    if kind is functools.partial:
        return made_by(lambda f, a, k: kind(f, *a, **k), value.func, value.args, value.keywords)
    if kind is dict:
        keys = list(value)
        return made_by(lambda *items: dict(zip(keys, items, strict=True)), *value.values())
    if issubclass(kind, tuple | list):
        return made_by(lambda *items: getattr(kind, "_make", kind)(items), *value)
    real = real_class(value)
    return lambda arrays: real


def _checked(name: str, value: Any, dtype: np.dtype[Any]) -> Any:
    is_weak = is_number(value) and np.result_type(value, dtype) == dtype
    array = np.asarray(value, dtype if is_weak else None)
    if array.dtype.newbyteorder("=") != dtype:
        raise DTypeError(f"{name} returned {array.dtype}, and {dtype} was declared")
    return array


def _call(
    name: str, run: Callable[..., Sequence[Any]], inputs: list[Tensor], results: list[Declared]
) -> list[Tensor]:
    """Where extents have names, a first call tells them and a second hands over what it kept."""
    dtypes, ranks = [dtype.numpy for _, dtype in results], [len(shape) for shape, _ in results]
    places = {
        n: (k, axis)
        for k, (shape, _) in enumerate(results)
        for axis, n in enumerate(shape)
        if isinstance(n, str)
    }
    kept = threading.local()

    def values(*arrays: Any) -> list[Any]:
        if len(returned := run(*arrays)) != len(dtypes):
            raise ShapeError(f"{name} returned {len(returned)} values, not {len(dtypes)}")
        return [_checked(name, *pair) for pair in zip(returned, dtypes, strict=True)]

    def extents(*arrays: Any) -> list[Any]:
        found = values(*arrays)
        if [each.ndim for each in found] != ranks:
            raise ShapeError(f"{name} returned shapes {[x.shape for x in found]}, of other ranks")
        kept.values = found
        return [found[k].shape[axis] for k, axis in places.values()]

    callee, named = Callee(name, values, has_effects=True), {}
    if places:
        found = call(Callee(name, extents, has_effects=True), inputs, [((), INT64)] * len(places))
        named = dict(zip(places, map(data_extent, found), strict=True))
        callee, inputs = Callee("", lambda: vars(kept).pop("values"), has_effects=True), []
    shapes = [
        [named[n] if isinstance(n, str) else extent(n) for n in shape] for shape, _ in results
    ]
    return call(callee, inputs, [(tuple(s), x[1]) for s, x in zip(shapes, results, strict=True)])


def callback(function: Callable[..., Any], result: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function(*args, **kwargs)` on NumPy arrays, each time that the op runs.

    `result` describes what it returns: a `TensorSpec`, an array, a tuple of these, or None.
    """
    if not callable(function):
        raise TraceError(f"tdsl.callback takes a function, not a {type(function).__name__}")
    if active.trace is None:
        return function(*args, **kwargs)
    return _callback(function, result, args, kwargs)


@library("callback", listed=False)
def _callback(function: Callable[..., Any], result: Any, args: Any, kwargs: Any) -> Any:
    inputs: list[Tensor] = []
    recipe = _recipe((function, args, kwargs), inputs)
    is_several = isinstance(result, tuple | list)
    specs = list(result) if is_several else [result] * (result is not None)
    count = len(specs)

    def run(*arrays: Any) -> Any:
        real, positional, named = recipe(iter(arrays))
        returned = real(*positional, **named)
        return returned if is_several else [returned] * count

    if not all(isinstance(x, TensorSpec | Tensor | np.ndarray | np.generic) for x in specs):
        raise TraceError(
            "the result must be described by a TensorSpec, an array of its shape and dtype, a "
            "tuple of these, or None"
        )
    name = f"callback {getattr(function, '__name__', function.__class__.__name__)}"
    outputs = _call(name, run, inputs, [(each.shape, as_dtype(each.dtype)) for each in specs])
    return tuple(outputs) if is_several else outputs[0] if outputs else None


def call_numba(function: Any, args: Any, kwargs: Any) -> Any:
    """Its own machine code runs, since numba's types and overflow are not Python's."""
    if hasattr(function, "ufunc"):  # of `numba.vectorize`, which compiles a loop as it is needed
        function(*[_example(each, 1) for each in args[: function.nin]])
        return traced_ufunc(function.ufunc, f"numba {function.__name__}")(*args, **kwargs)
    bound = inspect.signature(function.py_func).bind(*args, **kwargs)
    bound.apply_defaults()
    return _call_dispatcher(function, bound.args)


def _example(value: Any, rank: int | None = None, is_writable: bool = True) -> Any:
    """Something that numba gives the same type."""
    if isinstance(value, Symbolic):
        return value.__class__()
    if not isinstance(value, Tensor):
        return tuple(map(_example, value)) if isinstance(value, tuple) else value
    if rank is None and value.is_scalar:
        return value.dtype.type(0)
    array = np.zeros((0,) * (value.ndim if rank is None else rank), value.dtype)
    array.flags.writeable = is_writable
    return array


@library("numba", listed=False)
def _call_dispatcher(function: Any, args: tuple[Any, ...]) -> Any:
    import numba

    arrays = [k for k, x in enumerate(args) if isinstance(x, Tensor) and not x.is_scalar]

    def returned_type(written: Sequence[int]) -> Any:
        """None if it does not compile with the other arrays read-only."""
        types = [numba.typeof(_example(x, None, k in written)) for k, x in enumerate(args)]
        try:
            return (
                function.get_call_template(tuple(types), {})[0](function.typingctx)
                .apply(types, {})
                .return_type
            )
        except (numba.core.errors.NumbaError, AttributeError):
            return None

    written: list[int] = []
    if (kind := returned_type(())) is None:
        if (kind := returned_type(arrays)) is None:
            raise TraceError(f"numba cannot compile {function.__name__} for these arguments")
        written = [k for k in arrays if returned_type([n for n in arrays if n != k]) is None]
        written = written if returned_type(written) is not None else arrays
    is_several = isinstance(kind, numba.types.BaseTuple)
    kinds = list(kind) if is_several else [kind] * (kind != numba.types.none)
    results: list[Declared] = []
    for each in map(numba.types.unliteral, kinds):
        if not isinstance(each, numba.types.Array | numba.types.Number | numba.types.Boolean):
            raise TraceError(f"{function.__name__} returns a {each}; call it with tdsl.callback")
        shape = [f"{len(results)}.{axis}" for axis in range(getattr(each, "ndim", 0))]
        results.append((shape, as_dtype(str(getattr(each, "dtype", each)))))
    inputs: list[Tensor] = []
    recipe, dtypes = _recipe(args, inputs), [dtype.numpy for _, dtype in results]

    def run(*given: Any) -> list[Any]:
        real = recipe(iter(given))
        for k in arrays:
            real[k].flags.writeable = k in written
        returned = function(*real)
        values = zip(returned if is_several else [returned], dtypes, strict=False)
        return [*(np.asarray(*pair) for pair in values), *(real[k] for k in written)]

    updated = [(args[k].extents, args[k].element) for k in written]
    outputs = _call(f"numba {function.__name__}", run, inputs, [*results, *updated])
    for k, value in zip(written, outputs[len(results) :], strict=True):
        args[k][...] = value
    found = [x if x.ndim else as_number(x) for x in outputs[: len(results)]]
    return tuple(found) if is_several else found[0] if found else None
