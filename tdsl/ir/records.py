"""Immutable dataclasses that are cheap to define.

`dataclass(frozen=True)` compiles six methods for each class, which for the compiler's many small
classes would be a third of `import tdsl`. A record compiles only `__init__`. It is mypy that
keeps one from being changed, so the classes that users hold are real frozen dataclasses.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from operator import attrgetter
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
        dataclass(cls, repr=False, eq=False, kw_only=kw_only)
        if "__repr__" not in vars(cls):
            cls.__repr__ = _describe
        if eq:
            _compare_by(cls, [each.name for each in fields(cls) if each.compare])
        return cls

    return define if cls is None else define(cls)


def _describe(self: Any) -> str:
    shown = [f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr]
    return f"{type(self).__name__}({', '.join(shown)})"


def _compare_by(cls: Any, names: list[str]) -> None:
    key = attrgetter("__class__", *names)
    cls.__eq__ = lambda self, other: (
        key(self) == key(other) if type(other) is type(self) else NotImplemented
    )
    cls.__hash__ = lambda self: hash(key(self))
