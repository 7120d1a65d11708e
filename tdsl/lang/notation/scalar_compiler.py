"""From a Python function of numbers, through numba, to an LLVM module that stands alone."""

from __future__ import annotations

import dis
import functools
import graphlib
import hashlib
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from types import CellType, FunctionType
from typing import Any, TypeAlias

import llvmlite.binding as llvm
import numba

from tdsl.ir.dtypes import BOOL, TENSOR_DTYPES, DType
from tdsl.ir.errors import TraceError
from tdsl.ir.expr.scalar_ops import ScalarFunction

Compiled: TypeAlias = tuple[ScalarFunction, ScalarFunction | None]

# No traps on division, no reads outside a captured table, and no calls into numba's allocator.
_OPTIONS = {
    "error_model": "numpy",
    "boundscheck": True,
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
_NEEDS_PYTHON = re.compile(r"_?(numba|NRT|Py|npy)")
_C_LIBRARY = {
    f"numba_{name}{suffix}": f"{'tgamma' if name == 'gamma' else name}{suffix}"
    for name in ("gamma", "ldexp", "frexp", "nextafter")
    for suffix in ("", "f")
}
_RECURSION = "it is recursive, which could overflow the stack; write a loop"


def compile_scalar(function: Any, operands: tuple[DType, ...]) -> Compiled:
    """The function itself and, if it can raise, one that tells whether it does."""
    helpers = tuple(_in_call_order(function))
    captured = tuple(_Same(x) for helper in helpers for x in _captured(helper).values())
    return _compile(helpers, operands, captured)


class _Same:
    """Compares by identity, so that arrays can be part of a cache key."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _refusal(reason: str) -> TraceError:
    return TraceError(f"cannot compile this scalar function: {reason}")


def _captured(function: Any) -> dict[str, Any]:
    variables = inspect.getclosurevars(function)
    # Before Python 3.13 those include each global that only shares its name with an attribute.
    loaded = {x.argval for x in dis.get_instructions(function) if x.opname == "LOAD_GLOBAL"}
    values = {name: x for name, x in variables.globals.items() if name in loaded}
    values |= variables.nonlocals
    return {name: getattr(value, "scalar_function", value) for name, value in values.items()}


def _in_call_order(function: Any) -> list[Any]:
    """The Python functions that it uses, each before its callers, and last the function itself."""
    callees: dict[Any, list[Any]] = {}
    pending = [function]
    while pending:
        if (caller := pending.pop()) not in callees:
            callees[caller] = list(filter(inspect.isfunction, _captured(caller).values()))
            pending += callees[caller]
    try:
        return list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError:
        raise _refusal(_RECURSION) from None


def _jit(helpers: Sequence[Any]) -> Any:
    """numba calls only what is decorated, so each function gets a copy that sees such versions."""
    jitted: dict[int, Any] = {}
    for helper in helpers:
        values = {name: jitted.get(id(x), x) for name, x in _captured(helper).items()}
        cells = tuple(CellType(values.pop(name)) for name in helper.__code__.co_freevars)
        scope = {**helper.__globals__, **values}
        copy = FunctionType(helper.__code__, scope, helper.__name__, helper.__defaults__, cells)
        jitted[id(helper)] = numba.njit(**_OPTIONS)(copy)
    return jitted[id(helpers[-1])]


@functools.lru_cache(256)
def _compile(helpers: tuple[Any, ...], operands: tuple[DType, ...], captured: Any) -> Compiled:
    """`captured` is only part of the key: numba freezes those values into the code."""
    function, dispatcher = helpers[-1], _jit(helpers)
    signature = tuple(numba.from_dtype(dtype.numpy) for dtype in operands)
    try:
        dispatcher.compile(signature)
    except Exception as error:  # numba's errors have no common base
        plain = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip()
        raise _refusal(f"numba rejects it for arguments of type {signature}.\n{plain}") from None
    compiled = dispatcher.overloads[signature]
    returned = numba.types.unliteral(compiled.signature.return_type)
    result = next((x for x in TENSOR_DTYPES if x.numpy.name == str(returned)), None)
    if result is None:
        raise _refusal(f"it must return one real number on every path, and it returns {returned}")
    if compiled.library.has_dynamic_globals:
        raise _refusal("it captures a large array or a pointer; pass the values as arguments")
    text, can_raise = _standalone(
        dispatcher.inspect_llvm(signature), compiled.fndesc.llvm_func_name
    )

    def entry(dtype: DType, gives_status: bool) -> ScalarFunction:
        wrapper = "\n".join(_wrapper(operands, result, gives_status))
        symbol = "scalar_" + hashlib.sha256((text + wrapper).encode()).hexdigest()[:16]
        module = text + wrapper.replace("@entry", f"@{symbol}")
        reference = functools.partial(_in_python, function, gives_status)
        return ScalarFunction(function.__name__, symbol, operands, dtype, module, reference)

    return entry(result, False), entry(BOOL, True) if can_raise else None


def _in_python(function: Callable[..., Any], gives_status: bool, *args: Any) -> Any:
    try:
        value = function(*args)
    except Exception:
        return gives_status
    return not gives_status and value


def _standalone(text: str, name: str) -> tuple[str, bool]:
    """The module with private, repeatable names, and whether its function `@body` can raise."""
    module = llvm.parse_assembly(text)
    body = module.get_function(name)
    returns = [
        str(x).strip() for block in body.blocks for x in block.instructions if x.opcode == "ret"
    ]
    for value in (*module.functions, *module.global_variables):
        value.name = _C_LIBRARY.get(value.name, value.name)
        if value.is_declaration and _NEEDS_PYTHON.match(value.name):
            raise _refusal(f"it needs {value.name} from numba's run time, as lists and printing do")
    defined = [x for x in (*module.functions, *module.global_variables) if not x.is_declaration]
    for position, value in enumerate(defined):
        value.name, value.linkage = "body" if value.name == name else f"part{position}", "internal"
    calls = {x.name: re.findall(r"call [^\n]*?@(\w+)\(", str(x)) for x in module.functions}
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError:
        raise _refusal(_RECURSION) from None
    text = re.sub(r"(?m)^(; ModuleID|source_filename|target ).*\n", "", str(module))
    return text, any(line != "ret i32 0" for line in returns)


def _llvm_type(dtype: DType) -> str:
    return {4: "float", 8: "double"}[dtype.bytes] if dtype.is_float else f"i{dtype.bits}"


def _wrapper(operands: tuple[DType, ...], result: DType, gives_status: bool) -> Iterator[str]:
    """numba's functions take bools as bytes, store their result, and return 0 unless they raise."""
    stored = _llvm_type(result)
    returned = "i1" if gives_status or result is BOOL else stored
    outer = [f"{'i1' if x is BOOL else _llvm_type(x)} %x{k}" for k, x in enumerate(operands)]
    inner = [f"i8 %byte{k}" if x is BOOL else outer[k] for k, x in enumerate(operands)]
    yield f"define {returned} @entry({', '.join(outer)}) alwaysinline {{"
    yield f"  %result = alloca {stored}"
    yield "  %exception = alloca ptr"
    yield f"  store {stored} zeroinitializer, ptr %result"
    yield from (f"  %byte{k} = zext i1 %x{k} to i8" for k, x in enumerate(operands) if x is BOOL)
    arguments = ", ".join(["ptr %result", "ptr %exception", *inner])
    yield f"  %status = call i32 @body({arguments}) alwaysinline"
    yield f"  %value = load {stored}, ptr %result"
    if returned == "i1":
        yield f"  %flag = icmp ne {'i32 %status' if gives_status else 'i8 %value'}, 0"
    yield f"  ret {returned} {'%flag' if returned == 'i1' else '%value'}\n}}\n"
