"""From expressions to instructions, each emitted once and outside the loops it is fixed in."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tdsl.codegen.builder import Builder, Parts, Value
from tdsl.codegen.calls import emit_call
from tdsl.codegen.dots import reinterpret
from tdsl.codegen.expansions import expand
from tdsl.codegen.instructions import INSTRUCTIONS, binary, conversion
from tdsl.codegen.lanes import terms_of
from tdsl.codegen.memory import emit_load
from tdsl.codegen.vectors import (
    assemble,
    constant_vector,
    element_type,
    lanes_of,
    literal,
    part_lanes,
    regroup,
    splat,
)
from tdsl.ir.dtypes import BOOL, DType
from tdsl.ir.expr.algebra import any_lane, where
from tdsl.ir.expr.expression import NAMES, Expr, postorder


class ExpressionEmitter:
    """Emits expressions through a builder, once their names are bound."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._expansions: dict[Expr, Expr | None] = {}

    def bind(self, name: Expr, *parts: Value) -> None:
        """Give a name its value from here on: a pointer for a buffer, an i1 for a bool."""
        if name in self.builder.values:
            self.forget([name])
        self.builder.remember(name, [part.at(self.builder.depth) for part in parts])

    def forget(self, names: Iterable[Expr]) -> None:
        """Drop whatever was computed from variables or memory that are about to change."""
        values, changed = self.builder.values, frozenset(names)
        for expr in [each for each in values if not changed.isdisjoint(each.free)]:
            if expr.op not in NAMES:
                del values[expr]

    def scalar(self, expr: Expr) -> Value:
        assert expr.width == 1, f"{expr} is a vector"
        return self.emit(expr)[0]

    def parts(self, expr: Expr, width: int, lanes: int) -> Parts:
        """The value as `width` lanes in parts of `lanes`."""
        assert expr.width in (1, width), f"{expr} is not {width} lanes wide"
        return regroup(self.builder, self.emit(expr), width, lanes)

    def natural_parts(self, expr: Expr, width: int) -> Parts:
        """The value in parts that depend only on its dtype, as a variable's must."""
        return self.parts(expr, width, self._natural_lanes(expr.dtype, width))

    def emit(self, root: Expr) -> Parts:
        """The value in whatever parts come cheapest: one scalar, if all its lanes are equal."""
        values = self.builder.values
        if root in values:
            return values[root]
        stack, entered = [root], set()
        while stack:
            expr = stack[-1]
            if expr in values:
                stack.pop()
            elif expr not in entered:
                entered.add(expr)
                stack += self._needs(expr)[::-1]
            else:
                entered.remove(expr)
                self.builder.remember(expr, self._emit_one(stack.pop()))
        return values[root]

    def scaled(self, scale: int, term: Expr) -> Parts:
        """A term of an index times its coefficient."""
        parts = self.emit(term)
        return parts if scale == 1 else self._fold("mul", [parts, [Value("i64", str(scale))]], term)

    def expansion(self, expr: Expr) -> Expr | None:
        return expand(expr, self.builder.processor)

    def load(self, expr: Expr) -> Parts:
        return emit_load(self, expr)

    def _needs(self, expr: Expr) -> Sequence[Expr]:
        """What must be emitted first."""
        op = expr.op
        if op in NAMES or op in ("constant", "pattern"):
            return ()
        if expr not in self._expansions:
            self._expansions[expr] = self.expansion(expr)
        if (expansion := self._expansions[expr]) is not None:
            return (expansion,)
        if op == "rarely":
            return expr.args[0], expr.args[2]
        if op == "mask_of_bits":
            return expr.args[:-1]
        if op == "load":
            # A load asks for just the pieces it wants of its offset and mask. Emitting the loads
            # among them beforehand keeps that from recursing.
            inner = postorder(expr.args[1:], self._has_no_load_to_emit)
            return [each for each in inner if each.op == "load"]
        return expr.args

    def _has_no_load_to_emit(self, expr: Expr) -> bool:
        if expr.op in NAMES or expr in self.builder.values:
            return True
        return all(name.op != "buffer" for name in expr.free)

    def _emit_one(self, expr: Expr) -> Parts:
        op, builder = expr.op, self.builder
        if (expansion := self._expansions.get(expr)) is not None:
            return builder.values[expansion]
        if op in INSTRUCTIONS:
            return self._elementwise(expr)
        if op == "constant":
            return [Value(element_type(expr.dtype), literal(expr.value, expr.dtype))]
        if op in ("lane", "pattern"):
            numbers = range(expr.width) if op == "lane" else expr.value
            return constant_vector(numbers, expr.dtype, self._natural_lanes(expr.dtype, expr.width))
        if op == "sum":
            offset, terms = terms_of(expr)
            addends = [[Value("i64", str(offset))]] if offset else []
            return self._fold("add", addends + [self.scaled(*term) for term in terms], expr)
        if op == "product":
            return self._fold("mul", [builder.values[arg] for arg in expr.args], expr)
        if op == "shuffle":
            return self._shuffle(expr)
        if op == "mask_of_bits":
            return self._mask_of_bits([builder.values[a][0] for a in expr.args[:-1]], expr.width)
        if op == "words":
            parts = self.natural_parts(expr.args[0], expr.width)
            return [reinterpret(builder, part, expr.dtype.bits) for part in parts]
        if op == "any":
            return self._any(builder.values[expr.args[0]])
        if op in NAMES:
            raise KeyError(f"the {op} {expr.name} is used where it has no value")
        with builder.hoisted(self._least_depth(expr)):
            if op == "rarely":
                return self._rarely(expr)
            return self.load(expr) if op == "load" else emit_call(self, expr)

    def _least_depth(self, expr: Expr) -> int:
        """How far out an expression with blocks or loads of its own may go. A load or a call
        may be safe only because of a branch, so it stays inside."""
        builder = self.builder
        depth = max([builder.values[n][0].depth for n in expr.free if n in builder.values] or [0])
        buffers = [name for name in expr.free if name.op == "buffer"]
        if buffers or expr.op == "call":
            for inner in range(builder.depth, depth, -1):
                scope = builder.scopes[inner]
                if not scope.is_loop or scope.holds_loads or not scope.changes.isdisjoint(buffers):
                    return inner
        return max([depth, *[p.depth for a in expr.args for p in builder.values.get(a, ())]])

    def _natural_lanes(self, dtype: DType, width: int) -> int:
        """A mask goes with words, unless it is so wide that it must have come from bytes."""
        return part_lanes(self.builder, width, 4 if dtype is BOOL and width < 64 else dtype.bytes)

    def _elementwise(self, expr: Expr) -> Parts:
        builder, instruction = self.builder, INSTRUCTIONS[expr.op]
        if expr.width == 1:
            return [instruction(builder, expr, *[builder.values[arg][0] for arg in expr.args])]
        args = [builder.values[arg] for arg in expr.args]
        widths = [parts[0].lanes for parts in args if parts[0].lanes > 1]
        if not widths:
            return [instruction(builder, expr, *[parts[0] for parts in args])]
        sizes = [each.dtype.bytes for each in (expr, *expr.args) if each.dtype is not BOOL]
        lanes = part_lanes(builder, expr.width, max(sizes)) if sizes else min(widths)
        columns = [self.parts(arg, expr.width, lanes) for arg in expr.args]
        return [instruction(builder, expr, *row) for row in zip(*columns, strict=True)]

    def _fold(self, opcode: str, operands: list[Parts], expr: Expr) -> Parts:
        """Add or multiply indices: scalars apart from vectors, and the outermost first."""
        builder, lanes = self.builder, part_lanes(self.builder, expr.width, 8)
        scalar: Value | None = None
        vectors: list[Parts] = []
        for parts in sorted(operands, key=lambda parts: parts[0].depth):
            if parts[0].lanes > 1:
                vectors.append(regroup(builder, parts, expr.width, lanes))
            else:
                scalar = parts[0] if scalar is None else binary(builder, opcode, scalar, parts[0])
        if scalar is not None:
            if not vectors:
                return [scalar]
            vectors.append([splat(builder, scalar, lanes)] * len(vectors[0]))
        total, *others = sorted(vectors, key=lambda parts: parts[0].depth)
        for parts in others:
            total = [binary(builder, opcode, *pair) for pair in zip(total, parts, strict=True)]
        return total

    def _shuffle(self, expr: Expr) -> Parts:
        builder, width = self.builder, max(arg.width for arg in expr.args)
        args = [builder.values[arg] for arg in expr.args]
        if len(args) == 1 and args[0][0].lanes == 1:
            return args[0]
        size = max(2, *[parts[0].lanes for parts in args])
        sources = [lanes_of(regroup(builder, parts, width, size))[:width] for parts in args]
        wanted = [sources[number // width][number % width] for number in expr.value]
        return assemble(builder, wanted, self._natural_lanes(expr.dtype, expr.width))

    def _mask_of_bits(self, words: Parts, width: int) -> Parts:
        builder, lanes = self.builder, part_lanes(self.builder, width, 1)
        lows = [conversion(builder, "trunc", word, f"i{lanes}") for word in words]
        parts = [builder.compute("i1", lanes, f"bitcast {x} to <{lanes} x i1>", x) for x in lows]
        return assemble(builder, lanes_of(parts)[:width], lanes) if width % lanes else parts

    def _any(self, parts: Parts) -> Parts:
        builder, mask = self.builder, parts[0]
        for part in parts[1:]:
            mask = binary(builder, "or", mask, part)
        bits = builder.compute(f"i{mask.lanes}", 1, f"bitcast {mask} to i{mask.lanes}", mask)
        return [binary(builder, "icmp ne", bits, Value(bits.element, "0"))]

    def _rarely(self, expr: Expr) -> Parts:
        condition, slow, fast = expr.args
        usual = self.natural_parts(fast, expr.width)
        with self.builder.branch(self.scalar(any_lane(condition)), is_rare=True) as branch:
            mended = self.natural_parts(where(condition, slow, fast), expr.width)
        return [self.builder.merge(branch, *pair) for pair in zip(usual, mended, strict=True)]
