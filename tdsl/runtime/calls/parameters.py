"""Binding a call to a function's parameters, as fast as Python itself does it.

Each op gets a generated function with the same parameters, so keywords and defaults cost nothing
and every way to spell a call reaches the launcher as the same row of values. For `f(x, scale=2)`:

    def f(x, scale=2, *, out=None):
        result = run(variants, out, None, x, scale)
        return result if result is not NotImplemented else miss(out, x, scale)
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

_ANYTHING = (
    Parameter("args", Parameter.VAR_POSITIONAL),
    Parameter("kwargs", Parameter.VAR_KEYWORD),
)
_SPELLINGS: dict[Any, str] = {Parameter.VAR_POSITIONAL: "*{}", Parameter.VAR_KEYWORD: "{} or None"}
_FILE = f"{__file__}:entry"  # in the package, so that errors look past it for the user's line
_TEMPLATE = """\
def make_entry(_tdsl_variants, _tdsl_miss):
    def entry{signature}:
        _tdsl_result = _tdsl_run(_tdsl_variants, {out}, None, {row})
        return _tdsl_result if _tdsl_result is not NotImplemented else _tdsl_miss({out}, {row})
    return entry
def row{signature}:
    return {out}, [{row}]
"""


class Parameters:
    """A row holds the positional values, the keyword-only ones, and `**kwargs` or None if empty."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._all: tuple[Parameter, ...] = _ANYTHING  # a ufunc, for one, rejects its own defaults
        if inspect.isfunction(function) or inspect.ismethod(function):
            self._all = tuple(inspect.signature(function, follow_wrapped=False).parameters.values())
        self._keywords = [p.name for p in self._all if p.kind is Parameter.KEYWORD_ONLY]
        self._has_kwargs = any(p.kind is Parameter.VAR_KEYWORD for p in self._all)
        self._name = name
        self._globals: dict[str, Any] = {"_tdsl_run": lambda *_: NotImplemented}
        exec(compile(self._source(), _FILE, "exec"), self._globals)
        self.row: Callable[..., tuple[Any, list[Any]]] = self._finish(self._globals.pop("row"))

    def entry(self, variants: list[Any], miss: Callable[..., Any]) -> Callable[..., Any]:
        """Every call of it is a miss until `connect` gives it the launcher or a script."""
        return self._finish(self._globals.pop("make_entry")(variants, miss))

    def connect(self, run: Callable[..., Any]) -> None:
        self._globals["_tdsl_run"] = run

    def _source(self) -> str:
        declared = [Parameter(p.name, p.kind) for p in self._all]
        has_own_out = any(p.name == "out" for p in self._all)
        if not has_own_out:
            declared.insert(
                len(declared) - self._has_kwargs, Parameter("out", Parameter.KEYWORD_ONLY)
            )
        row = ", ".join(_SPELLINGS.get(p.kind, "{}").format(p.name) for p in self._all)
        out = "None" if has_own_out else "out"
        return _TEMPLATE.format(signature=inspect.Signature(declared), out=out, row=row)

    def _finish(self, generated: Any) -> Any:
        defaults = {p.name: p.default for p in self._all if p.default is not Parameter.empty}
        keywords = {key: defaults.pop(key) for key in self._keywords if key in defaults}
        generated.__defaults__ = tuple(defaults.values())
        generated.__kwdefaults__ = keywords if "out" in self._keywords else {"out": None} | keywords
        generated.__name__ = generated.__qualname__ = self._name
        return generated

    @property
    def is_variadic(self) -> bool:
        return any(each.kind is Parameter.VAR_POSITIONAL for each in self._all)

    def names(self, length: int) -> list[str]:
        """A name for each value in a row."""
        extra = range(length - len(self._all) + 1)
        return [
            name
            for p in self._all
            for name in (
                [f"{p.name}{n}" for n in extra] if p.kind is p.VAR_POSITIONAL else [p.name]
            )
        ]

    def spread(self, row: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """The `args` and `kwargs` that a row stands for."""
        positional = len(row) - len(self._keywords) - self._has_kwargs
        kwargs = dict(zip(self._keywords, row[positional:], strict=False))
        return row[:positional], kwargs | (row[-1] or {} if self._has_kwargs else {})


def wrapping(
    function: Any, name: str, run: Callable[[Any, Any], Any], *, has_parameters: bool = True
) -> Callable[..., Any]:
    """A function that passes its args and kwargs to `run`, and that an op takes for `function`."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return run(args, kwargs)

    wrapper.__name__ = wrapper.__qualname__ = name
    # As for a partial function, this says whose package is the user's.
    vars(wrapper)["func"] = getattr(function, "__func__", getattr(function, "func", function))
    if has_parameters and (inspect.isfunction(function) or inspect.ismethod(function)):
        vars(wrapper)["__signature__"] = inspect.signature(function, follow_wrapped=False)
    return wrapper
