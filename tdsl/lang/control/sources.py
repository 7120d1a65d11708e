"""Finding the syntax tree that a code object was compiled from, and compiling one in its place."""

from __future__ import annotations
import __future__

import ast
import functools
import inspect
import linecache
import re
import warnings
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, TypeAlias

from tdsl.ir.records import record

Definition: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_IMPORT = re.compile(r"^(?:import|from +\S+ +import) +(\([^)]*\)|.*)", re.MULTILINE)


@record
class Found:
    definition: Definition
    # A call of an imported module's attribute compiles to other instructions than a method's.
    imported: Sequence[str]


def find(code: CodeType) -> Found | None:
    """The source of `code`, unless it is missing or has been edited since it was compiled."""
    lines = linecache.getlines(code.co_filename)
    if not lines:
        return None
    with warnings.catch_warnings(action="ignore"):  # the user saw them on import
        for tree, imported in _trees(code, lines):
            for definition in _definitions(tree, code):
                for names in (imported, []) if imported else ([],):
                    if _is_source_of(found := Found(definition, names), code):
                        return found
    return None


def _trees(code: CodeType, lines: list[str]) -> Iterator[tuple[ast.AST, list[str]]]:
    """The function's own lines, which are quick to parse and mostly enough; then the whole file."""
    first, text = code.co_firstlineno, "".join(lines)
    ends = [end for each in nested_codes(code) for _, end, _, _ in each.co_positions() if end]
    own = "".join(lines[first - 1 : max(ends, default=first)])
    opening = "if 1:\n" if own[:1].isspace() else ""
    if (tree := _parsed("\n" * (first - 1 - bool(opening)) + opening + own)) is not None:
        words = re.findall(r"\w+", " ".join(_IMPORT.findall(text)))
        yield tree, sorted({word for word in words if f"{word}." in own})
    if (tree := _parsed(text)) is not None:
        yield tree, sorted(set(_imported(tree)))


def _parsed(text: str) -> ast.AST | None:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return None


def _imported(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.alias) and child.name != "*":
            yield child.asname or child.name.partition(".")[0]
        elif not isinstance(child, Definition | ast.ClassDef | ast.expr):
            yield from _imported(child)


def _definitions(node: ast.AST, code: CodeType) -> Iterator[Definition]:
    line = code.co_firstlineno
    for child in ast.iter_child_nodes(node):
        opening: Any = (getattr(child, "decorator_list", None) or [child])[0]
        if not getattr(opening, "lineno", line) <= line <= getattr(child, "end_lineno", line):
            continue
        is_named = getattr(child, "name", "<lambda>") == code.co_name
        if isinstance(child, Definition) and is_named and opening.lineno == line:
            yield child
        yield from _definitions(child, code)


def _is_source_of(found: Found, code: CodeType) -> bool:
    try:
        compiled = compile_like(found, code)
    except SyntaxError:
        return False
    if any("@pytest_ar" in each.co_names for each in nested_codes(code)):
        # pytest has expanded the assertions, which only adds names.
        return {*compiled.co_names, *compiled.co_varnames} <= {*code.co_names, *code.co_varnames}
    return compiled.replace(co_flags=code.co_flags) == code


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of everything defined in it."""
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from nested_codes(each)


def compile_like(found: Found, code: CodeType) -> CodeType:
    """Compile a definition inside the classes and functions that `code` was compiled in."""
    node = found.definition
    at: dict[str, Any] = {"lineno": node.lineno, "col_offset": 0}
    statement: ast.stmt = ast.Expr(node, **at) if isinstance(node, ast.Lambda) else node
    scopes = code.co_qualname.replace(".<locals>", "()").split(".")[:-1]
    free = list(code.co_freevars)
    for scope in reversed(scopes):
        if scope.isidentifier():
            statement = _statement(ast.ClassDef)(scope, [], [], [statement], [], **at)
            continue
        name = scope.removesuffix("()")
        statement, free = function_definition(name, free, [statement], at), []
    imports = [ast.Import([ast.alias(name, **at)], **at) for name in found.imported]
    flags = code.co_flags & __future__.annotations.compiler_flag
    module = ast.Module([*imports, statement], [])
    with warnings.catch_warnings(action="ignore"):
        compiled: CodeType = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
    # Decorators and defaults are compiled before the function, and may hold lambdas too.
    for _ in range(len(scopes) + 1):
        compiled = [each for each in compiled.co_consts if inspect.iscode(each)][-1]
    return compiled


def _statement(kind: Any) -> Any:
    return functools.partial(kind, type_params=[]) if "type_params" in kind._fields else kind


def signature(names: Sequence[str], at: dict[str, Any]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name, **at) for name in names], None, [], [], None, [])


def function_definition(
    name: str, parameters: Sequence[str], body: list[ast.stmt], at: dict[str, Any]
) -> ast.stmt:
    made: ast.stmt = _statement(ast.FunctionDef)(name, signature(parameters, at), body, [], **at)
    return made
