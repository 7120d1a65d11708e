"""Block expressions: a step's values over whole blocks, with their broadcasts and transposes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from tdsl.ir.dtypes import FLOAT32
from tdsl.ir.expr.expression import Expr, make
from tdsl.tt_lang.source import Names
from tdsl.tt_lang.tensors import Frame, within
from tdsl.tt_lang.values import FUNCTIONS, OPERATORS, selected

Term: TypeAlias = tuple[Expr, Frame]
Leaf: TypeAlias = Callable[[Expr, Frame], tuple[str, Frame]]  # a block, and the way that it lies

_SUM, _PRODUCT, _ATOM = range(3)
_LONGEST = 64  # characters of an expression, before its parts get names
_NOUNS = {"add": "added", "subtract": "difference", "multiply": "scaled", "divide": "quotient"}
_NOUNS |= {"matmul": "term", "constant": "number", "minimum": "capped", "maximum": "floored"}
_NOUNS |= {"select": "masked", "relu": "positive", "reduce_sum": "summed", "reduce_max": "peak"}


def framed(op: str, *terms: Term) -> Expr:
    """An operation whose operands have frames of their own: a product, or a reduction."""
    return make(op, FLOAT32, tuple(x for x, _ in terms), tuple(frame for _, frame in terms))


class Printer:
    """It names what is used twice or would make a line too long, in `lines`."""

    def __init__(self, shape: Callable[[Frame], tuple[int, ...]], leaf: Leaf, names: Names) -> None:
        self.shape, self.leaf, self.names = shape, leaf, names
        self.lines: list[str] = []
        self.stems: dict[Expr, str] = {}
        self.uses: Counter[Term] = Counter()
        self.forms: dict[Term, tuple[str, list[Term], int]] = {}
        self.texts: dict[Term, tuple[str, int]] = {}

    def format(self, roots: Sequence[Term]) -> list[str]:
        for each in roots:
            self._count(each)
        return [self._text(each)[0] for each in roots]

    def _count(self, term: Term) -> None:
        self.uses[term] += 1
        if term not in self.forms:
            self.forms[term] = self._form(*term)
            for each in self.forms[term][1]:
                self._count(each)

    def _form(self, expr: Expr, frame: Frame) -> tuple[str, list[Term], int]:
        """A template, its operands, and how tightly it binds."""
        op, shape = expr.op, self.shape(frame)
        if op == "constant":
            return f"ttl.block.fill({format_number(expr.value)}, shape={shape})", [], _ATOM
        if op in ("matmul", "reduce_sum", "reduce_max"):
            terms = list(zip(expr.args, expr.value, strict=True))
            own = (terms[0][1][0], terms[1][1][1]) if op == "matmul" else within(terms[0][1], frame)
            if own != frame:
                return "ttl.block.transpose({})", [(expr, own)], _ATOM
            if op == "matmul":
                return "{} @ {}", terms, _PRODUCT
            return (
                f"ttl.math.{op}({{}}, dims={_lost(terms[0][1], own)}, shape={shape})",
                terms,
                _ATOM,
            )
        if not _has_frames(expr):
            own = within(frame, expr.free)
            if own != frame:
                spread = f"ttl.block.broadcast({{}}, dims={_lost(frame, own)}, shape={shape})"
                return spread, [(expr, own)], _ATOM
        if op == "variable":
            return expr.name, [], _ATOM
        if op in ("read", "inequality"):
            text, own = self.leaf(expr, frame)
            self.stems[expr] = text.removeprefix("ttl.block.squeeze(").split("_blk")[0]
            return (
                (text, [], _ATOM)
                if own == frame
                else ("ttl.block.transpose({})", [(expr, own)], _ATOM)
            )
        if op == "select":
            return "{}", [(selected(*expr.args), frame)], -1
        terms = [(each, frame) for each in expr.args]
        if op == "where":
            return "ttl.block.where({}, {}, {})", terms, _ATOM
        if op == "negative":
            return "-{}", terms, _PRODUCT
        if op in OPERATORS:
            return (
                f"{{}} {OPERATORS[op]} {{}}",
                terms,
                _SUM if op in ("add", "subtract") else _PRODUCT,
            )
        return f"ttl.math.{FUNCTIONS[op]}({', '.join(['{}'] * len(terms))})", terms, _ATOM

    def _text(self, term: Term) -> tuple[str, int]:
        if term in self.texts:
            return self.texts[term]
        template, operands, level = self.forms[term]

        def joined() -> str:
            texts = []
            for place, each in enumerate(operands):
                text, own = self._text(each)
                least = 0 if level == _ATOM else level + (place == len(operands) - 1)
                texts.append(text if own >= least else f"({text})")
            return template.format(*texts)

        for each in sorted(operands, key=lambda each: -len(self._text(each)[0])):
            if len(joined()) > _LONGEST and level >= 0:
                self._bind(each)
        self.texts[term] = (joined(), level) if level >= 0 else self._text(operands[0])
        if self.uses[term] > 1:
            self._bind(term)
        return self.texts[term]

    def _bind(self, term: Term) -> None:
        text, op = self._text(term)[0], term[0].op
        if not text.isidentifier():
            if op in ("read", "inequality"):
                stem = self.stems[term[0]]
                op = f"{stem}_{'spread' if 'broadcast' in text else 'matrix'}"
            name = self.names.new(_NOUNS.get(op, op))
            self.lines.append(f"{name} = {text}")
            self.texts[term] = name, _ATOM


def _has_frames(expr: Expr) -> bool:
    """Whether it is made from totals, which have the frame that they are asked for."""
    return any(each.op == "variable" for each in expr.free)


def _lost(frame: Frame, kept: Frame) -> list[int]:
    return [side for side in (-2, -1) if frame[side] is not kept[side]]


def format_number(value: float) -> str:
    if math.isinf(value):
        return "INF" if value > 0 else "-INF"
    return "INF - INF" if math.isnan(value) else str(np.float32(value))
