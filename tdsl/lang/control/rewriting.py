"""The code that a trace runs in place of the user's: the same, but with hooks for control flow."""

from __future__ import annotations

import ast
import dis
import inspect
import sys
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any

from tdsl.lang.control import sources
from tdsl.lang.control.expressions import Rewriter
from tdsl.lang.control.statements import GENERATED, HOOKS, location

_HOOKED = frozenset(
    number
    for name, number in dis.opmap.items()
    if any(word in name for word in ("CALL", "JUMP", "IS_OP", "CONTAINS", "SUBSCR", "NOT", "RAISE"))
)
_INSPECTING = frozenset({"locals", "eval", "exec", "_getframe", "currentframe"})
_SUSPENDING = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _ByIdentity:
    """Equal code objects may come from different files, so they cannot be the keys themselves."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Any, CodeType | None]] = {}

    def get(self, code: CodeType) -> CodeType | None:
        entry = self._entries.get(id(code))
        return entry and (entry[1] or code)

    def set(self, code: CodeType, value: CodeType) -> None:
        key, entries = id(code), self._entries
        reference = weakref.ref(code, lambda _: entries.pop(key, None))
        entries[key] = reference, None if value is code else value


_rewritten, _originals = _ByIdentity(), _ByIdentity()


def rewritten(code: CodeType) -> CodeType:
    """It has the same parameters, free variables, globals, file and lines as `code`.

    It is `code` itself if there is nothing to rewrite, or no source.
    """
    result = _rewritten.get(code)
    if result is None:
        result = _rewrite(code)
        _rewritten.set(code, result)
    return result


def original(code: CodeType) -> CodeType:
    """What the user wrote, given the code of a function that rewritten code has defined."""
    return _originals.get(code) or code


def _rewrite(code: CodeType) -> CodeType:
    codes = list(sources.nested_codes(code))
    if all(_HOOKED.isdisjoint(each.co_code[::2]) for each in codes):
        return code
    if any(_INSPECTING.intersection(each.co_names) for each in codes):
        return code
    try:
        found = sources.find(code)
        if found is None:
            return code
        suspends = {each.co_firstlineno for each in codes if _is_generator(each)}
        _keep_free(Rewriter(suspends).function(found.definition), code)
        result = _finished(sources.compile_like(found, code), code.co_name)
    except (RecursionError, SyntaxError):  # it was near Python's limits on nesting already
        return code
    if result.co_freevars != code.co_freevars:
        return code
    for each in sources.nested_codes(result):
        _rewritten.set(each, each)
    inner = [list(_defined_in(each)) for each in (result, code)]
    for new, old in zip(*[sorted(each, key=_start) for each in inner], strict=False):
        if (new.co_name, new.co_freevars) == (old.co_name, old.co_freevars):
            _originals.set(new, old)
    return result


def _is_generator(code: CodeType) -> bool:
    return bool(code.co_flags & _SUSPENDING) and code.co_name != "<genexpr>"


def _keep_free(definition: sources.Definition, code: CodeType) -> None:
    """Mention each free variable, since its only use may have been in an annotation."""
    if code.co_freevars and not isinstance(definition, ast.Lambda):
        at = location(definition)
        names = [ast.Expr(ast.Name(name, ast.Load(), **at), **at) for name in code.co_freevars]
        definition.body.append(ast.If(ast.Constant(False, **at), [*names], [], **at))


def _is_generated(code: CodeType) -> bool:
    return code.co_name.startswith(GENERATED) or GENERATED in code.co_varnames


def _finished(code: CodeType, name: str) -> CodeType:
    """With the hooks in place. In a traceback, a block has the name of its function."""
    name = name if _is_generated(code) else code.co_name

    def finish(value: Any) -> Any:
        if isinstance(value, CodeType):
            return _finished(value, name)
        is_hooks = isinstance(value, str) and value == HOOKS
        return sys.modules["tdsl.lang.control.hooks"] if is_hooks else value

    parts = code.co_qualname.split(".<locals>.")
    qualified = ".<locals>.".join(part for part in parts if not part.startswith(GENERATED))
    return code.replace(
        co_consts=tuple(map(finish, code.co_consts)),
        co_name=name,
        co_qualname=GENERATED + qualified if _is_generated(code) else qualified,
    )


def _defined_in(code: CodeType) -> Iterator[CodeType]:
    for each in list(sources.nested_codes(code))[1:]:
        is_function = each.co_name == "<lambda>" or each.co_name.isidentifier()
        if is_function and not each.co_qualname.startswith(GENERATED):
            yield each


def _start(code: CodeType) -> tuple[int, str, int]:
    columns = [column for _, _, column, _ in code.co_positions() if column]
    return code.co_firstlineno, code.co_name, min(columns, default=0)
