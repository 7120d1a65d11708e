"""The operations that are one or two instructions on a register.

Each entry takes the expression and one part of each argument. Whatever needs more is expanded
into these first.
"""

from __future__ import annotations

from collections.abc import Callable

from tdsl.codegen.builder import RARE, UNPREDICTABLE, Builder, Value, vector_type
from tdsl.codegen.dots import emit_dot
from tdsl.codegen.math.instructions import MATH_INSTRUCTIONS
from tdsl.codegen.vectors import element_type, splat
from tdsl.ir.dtypes import FLOAT16, INDEX
from tdsl.ir.expr.expression import Expr

Instruction = Callable[..., Value]


def binary(builder: Builder, opcode: str, left: Value, right: Value) -> Value:
    element = "i1" if "cmp" in opcode else left.element
    return builder.compute(element, left.lanes, f"{opcode} {left}, {right.text}", left, right)


def select(
    builder: Builder, condition: Value, if_true: Value, if_false: Value, hint: str = ""
) -> Value:
    text = f"select {condition}, {if_true}, {if_false}{hint}"
    return builder.compute(if_true.element, if_true.lanes, text, condition, if_true, if_false)


def _where(builder: Builder, expr: Expr, condition: Value, *sides: Value) -> Value:
    """In a loop on numbers, LLVM is told whether a branch would be predicted."""
    hint = ""
    if builder.optimize and condition.lanes == 1:
        test, new, old = expr.args
        is_carried = [any(name.op == "variable" for name in each.free) for each in (test, new)]
        # An index is seldom negative, and a running minimum is seldom beaten.
        is_wrap = expr.dtype is INDEX and test is (old < 0)
        is_record = old.op == "variable" and is_carried == [True, False]
        hint = RARE if is_wrap or is_record else UNPREDICTABLE
    return select(builder, condition, sides[0], sides[1], hint)


def conversion(builder: Builder, opcode: str, value: Value, element: str) -> Value:
    if value.element == element:
        return value
    text = f"{opcode} {value} to {vector_type(element, value.lanes)}"
    return builder.compute(element, value.lanes, text, value)


def call(builder: Builder, name: str, *args: Value) -> Value:
    """A pure function that returns the type of its first argument. LLVM's parser declares its
    own intrinsics, and works out their suffixes."""
    text = f"call {args[0].type} @{name}({', '.join(map(str, args))})"
    return builder.compute(args[0].element, args[0].lanes, text, *args)


def _opcodes(boolean: str, signed: str, unsigned: str, floating: str) -> Instruction:
    opcodes = {"b": boolean, "i": signed, "u": unsigned, "f": floating}
    return lambda builder, expr, *args: binary(builder, opcodes[expr.args[0].dtype.kind], *args)


def _intrinsic(name: str) -> Instruction:
    return lambda builder, expr, *args: call(builder, f"llvm.{name}", *args)


def _extreme(builder: Builder, expr: Expr, left: Value, right: Value) -> Value:
    is_maximum, kind = expr.op == "maximum", expr.dtype.kind
    if kind == "b":
        return binary(builder, "or" if is_maximum else "and", left, right)
    wins = "gt" if is_maximum else "lt"
    if kind != "f":  # not the intrinsic, which takes LLVM's quick mode several times as long
        compare = f"icmp {'s' if kind == 'i' else 'u'}{wins}"
        return select(builder, binary(builder, compare, left, right), left, right)
    if builder.processor.has("neon"):
        return call(builder, f"llvm.{expr.op}", left, right)
    # This is x86's instruction, which gives `right` for a tie or a NaN.
    left_is_number, right_is_number = (a.is_constant and a.value == a.value for a in expr.args)
    order = "u" if right_is_number else "o"
    result = select(builder, binary(builder, f"fcmp {order}{wins}", left, right), left, right)
    if left_is_number or right_is_number:
        return result
    return select(builder, binary(builder, "fcmp ord", left, left), result, left)


def _negative(builder: Builder, expr: Expr, value: Value) -> Value:
    if expr.dtype.is_float:
        return builder.compute(value.element, value.lanes, f"fneg {value}", value)
    return binary(builder, "sub", splat(builder, Value(value.element, "0"), value.lanes), value)


def _invert(builder: Builder, expr: Expr, value: Value) -> Value:
    return binary(builder, "xor", value, splat(builder, Value(value.element, "-1"), value.lanes))


def _abs(builder: Builder, expr: Expr, value: Value) -> Value:
    if expr.dtype.is_float:
        return call(builder, "llvm.fabs", value)
    if expr.dtype.kind == "i":
        return call(builder, "llvm.abs", value, Value("i1", "false"))
    return value


def _convert(builder: Builder, expr: Expr, value: Value) -> Value:
    opcode, element = expr.value, element_type(expr.dtype)
    if expr.args[0].dtype is FLOAT16:
        value = conversion(builder, "bitcast", value, "half")
    if expr.dtype is FLOAT16:
        return conversion(builder, "bitcast", conversion(builder, opcode, value, "half"), element)
    result = conversion(builder, opcode, value, element)
    if opcode == "fptosi":  # out of range it is poison, and frozen it is what the hardware gives
        return builder.compute(element, result.lanes, f"freeze {result}", result)
    return result


def _bitcast(builder: Builder, expr: Expr, value: Value) -> Value:
    return conversion(builder, "bitcast", value, element_type(expr.dtype))


def _integer_power(builder: Builder, expr: Expr, base: Value, exponent: Value) -> Value:
    """Square and multiply, until no lane has a bit of its (unsigned) exponent left."""
    kind, bits = base.type, vector_type("i1", base.lanes)
    name = f"tdsl.power.{base.lanes}x{base.element}"
    one = splat(builder, Value(base.element, "1"), base.lanes)
    builder.module.declare(f"""define internal {kind} @{name}({kind} %base, {kind} %exponent) {{
entry:
  br label %step
step:
  %result = phi {kind} [{one.text}, %entry], [%next, %step]
  %square = phi {kind} [%base, %entry], [%squared, %step]
  %left = phi {kind} [%exponent, %entry], [%halved, %step]
  %odd = trunc {kind} %left to {bits}
  %factor = select {bits} %odd, {kind} %square, {one}
  %next = mul {kind} %result, %factor
  %squared = mul {kind} %square, %square
  %halved = lshr {kind} %left, {one.text}
  %unfinished = icmp ne {kind} %halved, zeroinitializer
  %lanes = bitcast {bits} %unfinished to i{base.lanes}
  %more = icmp ne i{base.lanes} %lanes, 0
  br i1 %more, label %step, label %done
done:
  ret {kind} %next
}}""")
    return call(builder, name, base, exponent)


INSTRUCTIONS: dict[str, Instruction] = {
    "add": _opcodes("or", "add", "add", "fadd"),
    "subtract": _opcodes("xor", "sub", "sub", "fsub"),
    "multiply": _opcodes("and", "mul", "mul", "fmul"),
    "divide": _opcodes("", "", "", "fdiv"),
    "bitwise_and": _opcodes("and", "and", "and", ""),
    "bitwise_or": _opcodes("or", "or", "or", ""),
    "bitwise_xor": _opcodes("xor", "xor", "xor", ""),
    "less": _opcodes("icmp ult", "icmp slt", "icmp ult", "fcmp olt"),
    "less_equal": _opcodes("icmp ule", "icmp sle", "icmp ule", "fcmp ole"),
    "equal": _opcodes("icmp eq", "icmp eq", "icmp eq", "fcmp oeq"),
    "not_equal": _opcodes("icmp ne", "icmp ne", "icmp ne", "fcmp une"),
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "rint")},
    "copysign": _intrinsic("copysign"),
    "fma": _intrinsic("fma"),
    "maximum": _extreme,
    "minimum": _extreme,
    "negative": _negative,
    "invert": _invert,
    "abs": _abs,
    "where": _where,
    "bitcast": _bitcast,
    "convert": _convert,
    "instruction": lambda builder, expr, *args: binary(builder, expr.value, *args),
    "dot": emit_dot,
    "lookup": _intrinsic("x86.avx512.permvar.sf.512"),
    "unsigned_power": _integer_power,
    **MATH_INSTRUCTIONS,
}
