"""Stages: each tensor that is worth storing, as a scalar expression over named axes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tdsl.ir.dtypes import INDEX, DType
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import load, rewrite, substitute_all
from tdsl.ir.expr.expression import ONE, ZERO, Expr, buffer, postorder
from tdsl.ir.expr.scalar_ops import SCALAR_OPS
from tdsl.ir.graph.nodes import Check, Source
from tdsl.ir.loops.statements import Panels
from tdsl.ir.records import record
from tdsl.ir.specs import TensorSpec

ACCESSES = ("read", "load")
_CALL_COST = 100
_DIVISION_COST = 16


@record
class Part:
    """One thing that a stage computes. A target is the read or load of the element to write.

    With a combiner, `values` is one contribution to its state, and the targets receive the last
    parts of the combined state.
    """

    targets: tuple[Expr, ...]
    values: tuple[Expr, ...]
    combiner: str | None = None


@record(eq=False)
class Stage:
    """Points that differ along `axes` are independent; along `serial` they are combined in turn."""

    kind: str  # "map", "reduce", "scan" or "scatter"
    axes: tuple[Expr, ...]
    serial: tuple[Expr, ...]
    parts: tuple[Part, ...]
    sources: tuple[Source, ...] = ()
    apart: str = ""  # why it should not join the kernel of what it reads, if there is a reason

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
        return [target.args[0] for target in self.targets]

    @property
    def name(self) -> str:
        return ", ".join(each.name for each in self.written)

    @cached_property
    def reads(self) -> list[Expr]:
        return accesses([*self.values, *(arg for t in self.targets for arg in t.args)])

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
            )
            for part in self.parts
        ]
        return replace(self, parts=tuple(parts))

    def substitute(self, values: Mapping[Expr, Expr], **changes: Any) -> Stage:
        return replace(self.transform(lambda roots: substitute_all(roots, values)), **changes)


@record
class Layout:
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]

    @staticmethod
    def dense(shape: Sequence[Expr]) -> Layout:
        strides = [index.product(shape[after:]) for after in range(1, len(shape) + 1)]
        return Layout(tuple(shape), tuple(strides))

    @property
    def size(self) -> Expr:
        return index.product(self.shape)

    def offset(self, indices: Sequence[Expr]) -> Expr:
        terms = [(1, index.product(pair)) for pair in zip(indices, self.strides, strict=True)]
        return index.recombine(index.linear(terms))


@dataclass
class Storage:
    """The buffers of a program, and what each is for."""

    layouts: dict[Expr, Layout] = field(default_factory=dict)
    arguments: list[Expr] = field(default_factory=list)
    constants: dict[Expr, np.ndarray[Any, Any]] = field(default_factory=dict)
    packed: dict[Expr, Panels] = field(default_factory=dict)  # constants to be rearranged
    results: list[tuple[Expr, tuple[Expr, ...]]] = field(default_factory=list)  # with the shape
    result_strides: dict[Expr, tuple[Expr, ...]] = field(default_factory=dict)  # if not row-major
    checks: dict[Expr, Check] = field(default_factory=dict)
    stored: dict[Expr, TensorSpec] = field(default_factory=dict)  # those that are a device's pages
    cuts: set[Expr] = field(default_factory=set)  # after which the schedule ends a kernel
    _names: set[str] = field(default_factory=set)

    def declare(self, dtype: DType, layout: Layout, name: str = "") -> Expr:
        name = name or f"t{len(self.layouts) - len(self.arguments)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        declared = buffer(name, dtype)
        self.layouts[declared] = layout
        return declared

    def declare_over(self, dtype: DType, axes: Sequence[Expr]) -> Expr:
        return self.declare(dtype, Layout.dense([extent(each) for each in axes]))

    def flatten(self, roots: Sequence[Expr]) -> list[Expr]:
        """Turn reads of these buffers into loads at flat offsets."""

        def rule(expr: Expr) -> Expr:
            if expr.op != "read" or expr.args[0] not in self.layouts:
                return expr
            source, mask, *indices = expr.args
            return load(source, self.layouts[source].offset(indices), mask)

        return rewrite(roots, rule, lambda expr: not expr.args or expr.op == "axis")


def extent(position: Expr) -> Expr:
    return ONE if position is ZERO else position.args[0]


def volume(axes: Sequence[Expr]) -> Expr:
    """The number of points. An extent that depends on another axis counts where that is 0."""
    extents = [extent(each) for each in axes]
    inner = {name: ZERO for each in extents for name in each.free if name.op == "axis"}
    return index.product(substitute_all(extents, inner) if inner else extents)


def accesses(roots: Iterable[Expr]) -> list[Expr]:
    return [expr for expr in postorder(roots) if expr.op in ACCESSES]


def calls_user_code(roots: Iterable[Expr]) -> bool:
    """Such code may not finish on made-up input, so it never runs on padding or idle lanes."""
    return any(expr.op == "call" for expr in postorder(roots))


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
