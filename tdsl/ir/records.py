"""Immutable dataclasses that are cheap to define.

`dataclass(frozen=True)` compiles six methods for each class, which for the compiler's many small
classes would be a third of `import tdsl`. Records share the code of theirs. It is mypy that
keeps one from being changed, so the classes that users hold are real frozen dataclasses.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from operator import attrgetter
from types import CodeType, FunctionType
from typing import Any, TypeVar, dataclass_transform, overload

Class = TypeVar("Class", bound=type)


@overload
def record(cls: Class, /) -> Class: ...
@overload
def record(*, eq: bool = True, kw_only: bool = False) -> Callable[[Class], Class]: ...
@dataclass_transform(field_specifiers=(field,), frozen_default=True)
def record(cls: Any = None, /, *, eq: bool = True, kw_only: bool = False) -> Any:
    """With `eq=False`, instances are compared and hashed by identity."""

    def define(cls: Any) -> Any:
        cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` works out a signature for it
        dataclass(cls, init=False, repr=False, eq=False, kw_only=kw_only)
        cls.__init__ = _initializer(cls)
        if "__repr__" not in vars(cls):
            cls.__repr__ = _describe
        if eq:
            _compare_by(cls, [each.name for each in fields(cls) if each.compare])
        return cls

    return define if cls is None else define(cls)


def _initializer(cls: Any) -> FunctionType:
    """The template for as many fields, with their names in place of its own."""
    members = sorted(fields(cls), key=attrgetter("kw_only"))
    names = {f"_{k}": each.name for k, each in enumerate(members)}
    made = {k: x.default_factory for k, x in enumerate(members) if x.default_factory is not MISSING}
    template = _template(len(members), tuple(made), hasattr(cls, "__post_init__"))
    positional = [each.name for each in members if not each.kw_only]
    code = template.replace(
        co_varnames=("self", *names.values()),
        co_names=tuple(names.get(each, each) for each in template.co_names),
        co_argcount=1 + len(positional),
        co_kwonlyargcount=len(members) - len(positional),
        co_qualname=f"{cls.__name__}.__init__",
    )
    defaults = {
        x.name: x.default for k, x in enumerate(members) if k in made or x.default is not MISSING
    }
    last = tuple(defaults.pop(name) for name in positional if name in defaults)
    function = FunctionType(code, {"made": made, "MISSING": MISSING}, argdefs=last)
    function.__kwdefaults__ = defaults
    return function


@cache
def _template(count: int, made: tuple[int, ...], has_post_init: bool) -> CodeType:
    lines = [f"if _{k} is MISSING: _{k} = made[{k}]()" for k in made]
    lines += [f"self._{k} = _{k}" for k in range(count)]
    lines.append("self.__post_init__()" if has_post_init else "pass")
    head = f"def __init__(self, {', '.join(f'_{k}' for k in range(count))}):"
    code: CodeType = compile("\n ".join([head, *lines]), "<record>", "exec").co_consts[0]
    return code


def _describe(self: Any) -> str:
    shown = [f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr]
    return f"{type(self).__name__}({', '.join(shown)})"


def _compare_by(cls: Any, names: list[str]) -> None:
    key = attrgetter("__class__", *names)
    cls.__eq__ = lambda self, other: (
        key(self) == key(other) if type(other) is type(self) else NotImplemented
    )
    cls.__hash__ = lambda self: hash(key(self))
