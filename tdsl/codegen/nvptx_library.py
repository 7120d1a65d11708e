"""What a CPU would take from its C library. A GPU has none, and LLVM's stand-ins are inexact."""

from __future__ import annotations

import re

from tdsl.codegen import math
from tdsl.codegen.builder import Builder, Module, Value, vector_type
from tdsl.codegen.expressions import ExpressionEmitter
from tdsl.codegen.instructions import conversion
from tdsl.codegen.machine import LINKED_MODULE
from tdsl.codegen.nvptx_memory import as_vector
from tdsl.codegen.vectors import regroup
from tdsl.ir.device import Processor
from tdsl.ir.dtypes import FLOAT32, FLOAT64
from tdsl.ir.errors import ScheduleError
from tdsl.ir.expr.algebra import apply
from tdsl.ir.expr.expression import symbol
from tdsl.ir.expr.scalar_ops import SCALAR_OPS

# The scalar operation behind each of C's names.
_OPS = {name: name for name in (*math.EXPANSIONS, "fmod", "nextafter", "copysign", "sqrt")}
_OPS |= {name: name for name in ("floor", "ceil", "trunc", "rint")} | {"pow": "power"}
_DTYPES = {"float": FLOAT32, "double": FLOAT64}
# LLVM's own functions that it can only turn into calls of the C library.
_NOT_NATIVE = re.compile(
    r"llvm\.(ldexp|frexp|powi|exp10|sincos|modf|lround|llround|lrint|llrint)\."
)

_DECLARATION = re.compile(r'^declare .*?(\w+) @"?([\w.]+)"?\(.*$', re.MULTILINE)
_FREM = re.compile(
    r"= frem (?:[a-z]+ )*?(float|double|<(\d+) x (float|double)>) ([^,]+), ([^,\n]+)"
)

# Scale the divisor up until the quotient is small, and take exact steps on the way back down.
_REMAINDER = """\
define internal double @tdsl.remainder(double %dividend, double %divisor) noinline nounwind {
entry:
  %a = call double @llvm.fabs.f64(double %dividend)
  %b = call double @llvm.fabs.f64(double %divisor)
  %is_finite = fcmp olt double %a, 0x7FF0000000000000
  %is_positive = fcmp ogt double %b, 0.0
  %is_defined = and i1 %is_finite, %is_positive
  br i1 %is_defined, label %up, label %undefined
up:
  %top = phi double [%b, %entry], [%larger, %up]
  %larger = fmul double %top, 0x42F0000000000000
  %fits = fcmp ole double %larger, %a
  br i1 %fits, label %up, label %down
down:
  %unit = phi double [%top, %up], [%smaller, %down]
  %left = phi double [%a, %up], [%rest, %down]
  %quotient = fdiv double %left, %unit
  %whole = call double @llvm.trunc.f64(double %quotient)
  %minus = fneg double %whole
  %near = call double @llvm.fma.f64(double %minus, double %unit, double %left)
  %overshot = fcmp olt double %near, 0.0
  %back = fadd double %near, %unit
  %reduced = select i1 %overshot, double %back, double %near
  %is_below = fcmp olt double %left, %unit
  %rest = select i1 %is_below, double %left, double %reduced
  %smaller = fmul double %unit, 0x3CF0000000000000
  %more = fcmp ogt double %unit, %b
  br i1 %more, label %down, label %done
done:
  %signed = call double @llvm.copysign.f64(double %rest, double %dividend)
  ret double %signed
undefined:
  ret double 0x7FF8000000000000
}"""


def with_math_library(text: str, processor: Processor) -> str:
    """`text`, with definitions of the C functions that it, or a user's function in it, needs."""
    first, *linked = text.split(LINKED_MODULE)
    return LINKED_MODULE.join(
        _with_remainders(each, processor)
        for each in (first, *(_with_functions(each, processor) for each in linked))
    )


def _with_functions(text: str, processor: Processor) -> str:
    library = Module(processor)
    for found in list(_DECLARATION.finditer(text)):
        declaration, element, name = found[0], found[1], found[2]
        is_intrinsic = name.startswith("llvm.")
        stem = name.split(".")[1] if is_intrinsic else name
        op = _OPS.get(stem) or _OPS.get(stem.removesuffix("f"))
        if is_intrinsic and (op is None or SCALAR_OPS[op].is_exact) and not _NOT_NATIVE.match(name):
            continue
        if op is None or element not in _DTYPES:
            raise ScheduleError(
                f"a @tdsl.scalar function calls {stem}, which is not available on a GPU; "
                'write it in terms of other math functions, or use device="cpu"'
            )
        own = f"tdsl.{name}"
        text = re.sub(rf'@"?{re.escape(name)}"?\(', f"@{own}(", text.replace(declaration, ""))
        _define(library, own, op, element)
    return text + "\n" + library.text()


def _define(module: Module, name: str, op: str, element: str) -> None:
    builder = Builder(module)
    emitter = ExpressionEmitter(builder)
    args = [symbol(f"x{k}", _DTYPES[element]) for k in range(SCALAR_OPS[op].arity)]
    for each in args:
        emitter.bind(each, Value(element, f"%{each.name}"))
    builder.line(f"ret {emitter.scalar(apply(op, *args))}")
    builder.define(f"internal {element} @{name}({', '.join(str(emitter.scalar(a)) for a in args)})")


def _with_remainders(text: str, processor: Processor) -> str:
    """NVPTX computes `frem` as a - trunc(a / b) * b, which is wrong once the quotient is large."""
    kinds: dict[str, tuple[str, int]] = {}

    def as_call(found: re.Match[str]) -> str:
        kind, element, lanes = found[1], found[3] or found[1], int(found[2] or 1)
        name = f"tdsl.remainder.{lanes}x{element}"
        kinds[name] = element, lanes
        return f"= call {kind} @{name}({kind} {found[4]}, {kind} {found[5]})"

    text, library = _FREM.sub(as_call, text), Module(processor)
    for name, (element, lanes) in kinds.items():
        library.declare(_REMAINDER)
        builder, kind = Builder(library), vector_type(element, lanes)
        sides = [regroup(builder, [Value(element, each, lanes)], lanes, 1) for each in ("%a", "%b")]
        rests = [_remainder(builder, *pair) for pair in zip(*sides, strict=True)]
        builder.line(f"ret {as_vector(builder, rests)}")
        builder.define(f"internal {kind} @{name}({kind} %a, {kind} %b)")
    return text + "\n" + library.text() if kinds else text


def _remainder(builder: Builder, *args: Value) -> Value:
    """In float64, which holds the remainder of two float32 numbers exactly."""
    element = args[0].element
    wide = ", ".join(str(conversion(builder, "fpext", each, "double")) for each in args)
    rest = builder.instruction("double", 1, f"call double @tdsl.remainder({wide})")
    return conversion(builder, "fptrunc", rest, element)
