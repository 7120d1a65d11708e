"""One stage, and what can be asked of its expressions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import Any

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import cast, substitute_all, swap_all
from tdsl.ir.expr.combiners import COMBINERS, Combiner, State
from tdsl.ir.expr.expression import ACCESSES, ONE, REMEMBERED, ZERO, Expr, postorder
from tdsl.ir.expr.scalar_ops import SCALAR_OPS
from tdsl.ir.graph.nodes import Source, axes_of
from tdsl.ir.records import record

_CALL_COST = 100
_DIVISION_COST = 16


class Kind(StrEnum):
    MAP = "map"  # writes each element of a new buffer once
    REDUCE = "reduce"  # combines the terms along the serial axes
    SCAN = "scan"  # and writes the running total, along one serial axis
    SCATTER = "scatter"  # updates some elements of a buffer that exists already


@record
class Part:
    """One thing that a stage computes. A target is the read or load of the element to write.

    With a combiner, `values` is one contribution to its state, and the targets receive the last
    parts of the combined state.
    """

    targets: tuple[Expr, ...]
    values: tuple[Expr, ...]
    combiner: Combiner | None = None
    is_product: bool = False  # as in Reduce

    @property
    def identity(self) -> State:
        assert self.combiner is not None
        pairs = zip(self.combiner.identity(self.values[0].dtype), self.values, strict=True)
        return tuple(cast(each, value.dtype) for each, value in pairs)

    def combine(self, left: State, right: State, in_order: bool = False) -> State:
        """`in_order` promises that the right side comes after the left, which can be cheaper."""
        assert self.combiner is not None
        return (self.combiner.follow if in_order else self.combiner.combine)(left, right)

    @property
    def is_sum(self) -> bool:
        return self.combiner is COMBINERS["sum"]

    @property
    def rounds(self) -> bool:
        """Whether it is a float sum, whose error grows with the terms that are added in a row."""
        return self.is_sum and self.values[0].dtype.is_float

    @property
    def is_compensated(self) -> bool:
        """Whether even the nest for contractions has to carry its rounding errors along."""
        return self.rounds and not self.is_product

    @property
    def is_ordered(self) -> bool:
        """A float product taken in another order can overflow where the running one does not."""
        return self.combiner is COMBINERS["prod"] and self.values[0].dtype.is_float

    @property
    def stored_value(self) -> Expr:
        """What a map or a scatter leaves in its target."""
        return (self.values if self.combiner is None else self.combine(self.targets, self.values))[
            0
        ]


@record(eq=False)
class Stage:
    """Points that differ along `axes` are independent; along `serial` they are combined in turn."""

    kind: Kind
    axes: tuple[Expr, ...]
    serial: tuple[Expr, ...]
    parts: tuple[Part, ...]
    sources: tuple[Source, ...] = ()
    apart: str | None = None  # why it is better out of the kernel of what it reads
    beside: Expr | None = None  # the target of a stage that reads the same memory, to fuse with

    @staticmethod
    def map(target: Expr, value: Expr, sources: tuple[Source, ...] = ()) -> Stage:
        """Over the axes that index `target`."""
        axes = tuple(each for each in target.indices if each is not ZERO)
        return Stage(Kind.MAP, axes, (), (Part((target,), (value,)),), sources)

    @staticmethod
    def assignment(target: Expr, value: Expr, sources: tuple[Source, ...] = ()) -> Stage:
        """As a map, but over a buffer that exists already."""
        return replace(Stage.map(target, value, sources), kind=Kind.SCATTER)

    @property
    def targets(self) -> list[Expr]:
        return [target for part in self.parts for target in part.targets]

    @property
    def values(self) -> list[Expr]:
        return [value for part in self.parts for value in part.values]

    @property
    def expressions(self) -> list[Expr]:
        return [*self.targets, *self.values]

    @property
    def written(self) -> list[Expr]:
        return [target.buffer for target in self.targets]

    @property
    def name(self) -> str:
        return ", ".join(each.name for each in self.written)

    @cached_property
    def reads(self) -> list[Expr]:
        return accesses([*self.values, *(arg for t in self.targets for arg in t.args)])

    @property
    def inputs(self) -> list[Expr]:
        """What fusion takes it to read."""
        return self.reads if self.beside is None else [*self.reads, self.beside]

    @property
    def accesses(self) -> list[Expr]:
        return [*self.reads, *self.targets]

    @property
    def streamed(self) -> list[Expr]:
        """The reads that move along a serial axis."""
        return [each for each in self.reads if not each.free.isdisjoint(self.serial)]

    @cached_property
    def points(self) -> Expr:
        return volume([*self.axes, *self.serial])

    def is_ragged(self, along: Expr) -> bool:
        """Whether the number of terms varies along an axis, so that it cannot be in lanes."""
        return any(along in extent(each).free for each in self.serial)

    def transform(self, change: Callable[[list[Expr]], list[Expr]]) -> Stage:
        """The stage with all its expressions changed together. Its axes stay."""
        changed = change(self.expressions)
        targets, values = iter(changed), iter(changed[len(self.targets) :])
        parts = [
            Part(
                tuple(next(targets) for _ in part.targets),
                tuple(next(values) for _ in part.values),
                part.combiner,
                part.is_product,
            )
            for part in self.parts
        ]
        return replace(self, parts=tuple(parts))

    def substitute(self, values: Mapping[Expr, Expr], **changes: Any) -> Stage:
        return replace(self.transform(lambda roots: substitute_all(roots, values)), **changes)

    def swap(self, replacements: Mapping[Expr, Expr]) -> Stage:
        """The stage with whole subexpressions replaced."""
        return self.transform(lambda roots: swap_all(roots, replacements)) if replacements else self

    def renamed(self, names: Mapping[Expr, Expr]) -> Stage:
        """With other axes or buffers. An axis that becomes 0 is dropped."""
        if not names:
            return self
        axes = tuple(each for each in substitute_all(self.axes, names) if each is not ZERO)
        return self.substitute(names, axes=axes, serial=tuple(substitute_all(self.serial, names)))


def live_axes(shape: Sequence[Expr]) -> list[Expr]:
    """Those that are longer than 1."""
    return [each for each in axes_of(shape) if each is not ZERO]


def extent(position: Expr) -> Expr:
    return ONE if position is ZERO else position.args[0]


def volume(axes: Sequence[Expr]) -> Expr:
    """The number of points. An extent that depends on another axis counts where that is 0."""
    extents = [extent(each) for each in axes]
    inner = {name: ZERO for each in extents for name in each.free if name.op == "axis"}
    return index.product(substitute_all(extents, inner) if inner else extents)


def accesses(roots: Iterable[Expr]) -> list[Expr]:
    return list(dict.fromkeys(each for root in roots for each in _accesses_in(root)))


@lru_cache(REMEMBERED)
def _accesses_in(root: Expr) -> list[Expr]:
    return [expr for expr in postorder([root]) if expr.op in ACCESSES]


def calls_user_code(roots: Iterable[Expr]) -> bool:
    """Such code may not finish on made-up input, so it never runs on padding or idle lanes."""
    return any(map(_has_call, roots))


@lru_cache(REMEMBERED)
def _has_call(root: Expr) -> bool:
    return any(expr.op == "call" for expr in postorder([root]))


def cost(roots: Iterable[Expr], along: Expr | None = None) -> int:
    """Roughly the instructions for one vector; with `along`, only those that vary along it."""
    total = 0
    for expr in postorder(roots, lambda expr: along is not None and along not in expr.free):
        if expr.dtype is INDEX:
            total += _DIVISION_COST * (expr.op in ("floor_divide", "remainder"))
        elif expr.op in SCALAR_OPS:
            total += SCALAR_OPS[expr.op].cost
        elif expr.args:
            total += _CALL_COST if expr.op == "call" else 1
    return total
