"""What makes a Python function a library function: a name, error locations and `out=`."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from tdsl.ir.errors import Error, TraceError
from tdsl.lang.tracer.context import active, located, user_source

Function = TypeVar("Function", bound=Callable[..., Any])


class _Registry(dict[str, Callable[..., Any]]):
    """Half of the library is imported only when a name is missed, to keep `import tdsl` quick."""

    def __missing__(self, name: str) -> Callable[..., Any]:
        importlib.import_module("tdsl.lang.numpy.catalog")
        if name not in self:
            raise KeyError(name)
        return self[name]

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


# By NumPy's name ("sum", "linalg.norm"); this is how `np.*` and methods find their function.
FUNCTIONS = _Registry()

# Keywords that many NumPy functions have, with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "casting": ("same_kind",),
    "device": (None, "cpu"),
    "dtype": (None,),
    "like": (None,),
    "order": (None, "C", "K"),
    "out": (None,),
    "subok": (True, False),
    "where": (True,),
}
# Parameters whose lists and NumPy integers describe the operation, and so are not data.
_DESCRIPTIVE = {
    *("axes", "axis", "axis1", "axis2", "source", "destination", "k", "n", "offset", "shift"),
    *("shape", "normalized_shape", "window_shape", "num", "reps", "repeats", "decimals"),
    *("indices_or_sections", "pad_width", "kernel_size", "stride", "padding", "dilation"),
    *("groups", "N", "M", "s", "kth"),
}


class Eager:
    """How a library function runs outside an op. The package sets `compile` to `tdsl.op`."""

    compile: Callable[[Callable[..., Any]], Callable[..., Any]]


def refuse_keyword(keyword: str, value: Any) -> None:
    """Raise, unless the value is one that asks for nothing."""
    if not (isinstance(value, str | bool | None) and value in _NEUTRAL.get(keyword, ())):
        raise TraceError(f"the keyword {keyword}= is not supported")


def _prepare(parameter: str, value: Any) -> Any:
    """An argument of a call outside an op, with a description made of tuples and Python ints."""
    if parameter not in _DESCRIPTIVE or (parameter == "repeats" and np.ndim(value) == 1):
        return value
    if isinstance(value, np.ndarray | np.integer):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(_prepare(parameter, item) for item in value)
    return value


def library(
    *names: str, listed: bool = True, elementwise: bool = False
) -> Callable[[Function], Function]:
    """Register a function under `names`, or under its own name if none is given.

    One that is not `listed` behaves the same, but `np.*` and methods do not find it. One that is
    `elementwise` may be applied to single elements in index notation.
    """

    def register(function: Function) -> Function:
        name = names[0] if names else function.__name__
        code = function.__code__
        positional = code.co_varnames[: code.co_argcount]
        keywords = frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        is_open = bool(code.co_flags & 0x08)  # it has **keywords

        @functools.cache
        def compiled() -> Callable[..., Any]:
            def traced(*args: Any, into: Any = None, **kwargs: Any) -> Any:
                if into is None:
                    return call(*args, **kwargs)
                call(*args, out=into, **kwargs)
                return None

            traced.__name__ = traced.__qualname__ = name.replace(".", "_")
            return Eager.compile(traced)

        def run_eagerly(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            named = dict(zip(positional, args, strict=False))
            if "out" in named:
                first = positional.index("out")
                args, kwargs = args[:first], dict(list(named.items())[first:]) | kwargs
            out = kwargs.pop("out", None)
            args = (*map(_prepare, positional, args), *args[len(positional) :])
            kwargs = {key: _prepare(key, value) for key, value in kwargs.items()}
            if out is None:
                return compiled()(*args, **kwargs)
            compiled()(*args, into=out, **kwargs)
            return out

        def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            out = None
            for keyword, value in list(kwargs.items()):
                if value is np._NoValue:
                    del kwargs[keyword]
                elif keyword == "out" and keyword not in keywords:
                    out = kwargs.pop(keyword)
                elif (keyword not in keywords and not is_open) or keyword == "device":
                    refuse_keyword(keyword, kwargs.pop(keyword))
            derive = active.trace and active.trace.derive
            result = derive(name, function, args, kwargs) if derive else function(*args, **kwargs)
            return result if out is None else FUNCTIONS["store"](out, result)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            trace = active.trace
            if trace is None:
                return run_eagerly(args, kwargs)
            if trace.source is not None:
                return run(args, kwargs)
            if trace.intercept is not None:
                result = trace.intercept(name, call, elementwise, args, kwargs)
                if result is not NotImplemented:
                    return result
            trace.source = user_source(name)
            try:
                if trace.interpret is not None:
                    return trace.interpret(name, function, elementwise, run, args, kwargs)
                return run(args, kwargs)
            except Error as error:
                located(error, trace.source)
                raise
            finally:
                trace.source = None

        if listed:
            FUNCTIONS.update(dict.fromkeys(names or (name,), call))
        return cast(Function, call)

    return register
