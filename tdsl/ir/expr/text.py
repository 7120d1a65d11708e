"""Expressions as text that reads like Python."""

from __future__ import annotations

from collections.abc import Mapping

from tdsl.ir.dtypes import FLOAT32
from tdsl.ir.expr.expression import NAMES, TRUE, Expr, postorder

_SUM, _PRODUCT, _UNARY, _ATOM = 5, 6, 7, 8
_INFIX = {
    "less": ("<", 0),
    "less_equal": ("<=", 0),
    "equal": ("==", 0),
    "not_equal": ("!=", 0),
    "bitwise_or": ("|", 1),
    "bitwise_xor": ("^", 2),
    "bitwise_and": ("&", 3),
    "left_shift": ("<<", 4),
    "right_shift": (">>", 4),
    "add": ("+", _SUM),
    "subtract": ("-", _SUM),
    "multiply": ("*", _PRODUCT),
    "divide": ("/", _PRODUCT),
    "floor_divide": ("//", _PRODUCT),
    "remainder": ("%", _PRODUCT),
}
_PREFIX = {"negative": "-", "invert": "~"}
_SHORT = {"minimum": "min", "maximum": "max"}


def format_expr(root: Expr, names: Mapping[Expr, str] | None = None) -> str:
    """`names` gives the subexpressions that are already bound to a name."""
    names = names or {}
    done: dict[Expr, tuple[str, int]] = {}

    def text(expr: Expr, least: int = 0) -> str:
        if expr in names:
            return names[expr]
        body, precedence = done[expr]
        return body if precedence >= least else f"({body})"

    for expr in postorder([root], names.__contains__):
        op, args = expr.op, expr.args
        if op == "constant":
            number = FLOAT32.numpy.type(expr.value) if expr.dtype is FLOAT32 else expr.value
            done[expr] = str(number), _UNARY
        elif op == "lane":
            done[expr] = f"lanes({expr.value})", _ATOM
        elif op in NAMES:
            done[expr] = expr.name, _ATOM
        elif operands := _ceiling_of(expr):
            texts = [text(x) if x in done else format_expr(x, names) for x in operands]
            done[expr] = f"ceil_div({', '.join(texts)})", _ATOM
        elif op == "sum":
            offset, scales = expr.value
            terms = [
                (scale, text(term, _PRODUCT) if scale == 1 else text(term, _factor_level(term)))
                for scale, term in zip(scales, args, strict=True)
            ]
            done[expr] = _format_sum(terms, offset), _SUM
        elif op == "product":
            done[expr] = " * ".join(text(arg, _UNARY) for arg in args), _PRODUCT
        elif op in _INFIX:
            sign, level = _INFIX[op]
            done[expr] = f"{text(args[0], level or 1)} {sign} {text(args[1], level + 1)}", level
        elif op in _PREFIX:
            done[expr] = _PREFIX[op] + text(args[0], _ATOM), _UNARY
        elif op in ("read", "load"):
            mask = "" if args[1] is TRUE else f" if {text(args[1])}"
            done[expr] = f"{text(args[0])}[{', '.join(map(text, args[2:]))}{mask}]", _ATOM
        else:
            texts = [text(arg) for arg in args]
            if op == "shuffle":
                texts.append(_format_lanes(expr.value))
            done[expr] = f"{_function_name(expr)}({', '.join(texts)})", _ATOM
    return text(root)


def _ceiling_of(expr: Expr) -> tuple[Expr, Expr] | None:
    """The operands, if this is what `ceil_divide` makes of them."""
    if expr.op == "sum" and expr.value == (1, (1,)) and expr.args[0].op == "floor_divide":
        dividend, divisor = expr.args[0].args
        is_less_one = dividend.op == "sum" and dividend.value[0] == -1
        return (dividend + 1, divisor) if is_less_one else None
    if expr.op != "floor_divide" or not expr.dtype.is_integer:
        return None
    dividend, divisor = expr.args
    if dividend.op == "add" and dividend.args[1] is divisor - 1:
        return dividend.args[0], divisor
    if dividend.op == "sum" and divisor.is_constant and dividend.value[0] == divisor.value - 1 > 1:
        return dividend - (divisor - 1), divisor
    return None


def _factor_level(term: Expr) -> int:
    return _PRODUCT if term.op == "product" else _UNARY


def _format_sum(terms: list[tuple[int, str]], offset: int) -> str:
    parts = [
        (scale, body if abs(scale) == 1 else f"{abs(scale)} * {body}") for scale, body in terms
    ]
    if offset:
        parts.append((offset, str(abs(offset))))
    parts.sort(key=lambda part: part[0] < 0)
    joined = "".join(f" {'-' if scale < 0 else '+'} {body}" for scale, body in parts)
    return joined[3:] if parts[0][0] > 0 else "-" + joined[3:]


def _format_lanes(lanes: tuple[int, ...]) -> str:
    if len(lanes) > 2 and lanes == tuple(range(lanes[0], lanes[-1] + 1)):
        return f"{lanes[0]}:{lanes[-1] + 1}"
    return str(list(lanes))


def _function_name(expr: Expr) -> str:
    if expr.op == "cast":
        return expr.dtype.name
    if expr.op == "bitcast":
        return f"bits_as_{expr.dtype.name}"
    return str(expr.value.name) if expr.op in ("call", "dot") else _SHORT.get(expr.op, expr.op)
