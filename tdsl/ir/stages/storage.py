"""The buffers that stages read and write."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tdsl.ir.dtypes import DType
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import all_of, load, read, rewrite
from tdsl.ir.expr.expression import ACCESSES, TRUE, ZERO, Expr, buffer
from tdsl.ir.graph.nodes import Check
from tdsl.ir.loops.statements import Panels
from tdsl.ir.records import record
from tdsl.ir.specs import BlockFloat, Home, TensorSpec
from tdsl.ir.stages.stage import extent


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
    pinned: set[Expr] = field(default_factory=set)  # that control flow reads, or passes values in
    blanks: set[Expr] = field(default_factory=set)  # that only scatters write, all of each
    # Buffers that are a stretch of another, with the element at which each starts.
    aliases: dict[Expr, tuple[Expr, Expr]] = field(default_factory=dict)
    labels: dict[Expr, str] = field(default_factory=dict)  # what the user calls some of them
    users: dict[Expr, int] = field(default_factory=dict)  # stages, where a target has counted them
    placed: dict[Expr, Home] = field(default_factory=dict)  # where the user wants them
    chips: int = 1  # on a mesh, each has its own copy of every buffer that is not visible
    exchanged: set[Expr] = field(default_factory=set)  # that carry a collective between chips
    _names: set[str] = field(default_factory=set)

    def copy(self) -> Storage:
        return Storage(**{name: copy(each) for name, each in vars(self).items()})

    @property
    def visible(self) -> set[Expr]:
        """The buffers that exist outside the kernels."""
        given = (self.arguments, self.constants, self.checks, dict(self.results))
        return self.pinned.union(self.aliases, self.exchanged, *given)

    def label(self, named: Expr) -> str:
        return self.labels.get(named) or named.name

    def block_float(self, tensor: Expr) -> BlockFloat | None:
        """The format that its values are rounded to as they are written, if any."""
        spec, home = self.stored.get(tensor), self.placed.get(tensor, Home())
        return spec.dtype if spec and isinstance(spec.dtype, BlockFloat) else home.blocks

    def block_of(self, part: Expr) -> Expr:
        """The buffer whose memory this one is in."""
        return self.aliases[part][0] if part in self.aliases else part

    def declare(self, dtype: DType, layout: Layout, name: str = "") -> Expr:
        name = name or f"t{len(self.layouts) - len(self.arguments)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        declared = buffer(name, dtype)
        self.layouts[declared] = layout
        return declared

    def declare_over(self, dtype: DType, axes: Sequence[Expr], name: str = "") -> Expr:
        return self.declare(dtype, Layout.dense([extent(each) for each in axes]), name)

    def new_target(self, dtype: DType, axes: Sequence[Expr], mask: Expr = TRUE) -> Expr:
        """The element at `axes` of a new buffer that they span."""
        return read(self.declare_over(dtype, axes), axes, mask)

    def holds(self, source: Expr, indices: Sequence[Expr]) -> Expr:
        """Whether a position is inside a buffer."""
        pairs = zip(indices, self.layouts[source].shape, strict=True)
        return all_of((at >= 0) & (at < length) for at, length in pairs)

    def new_alias(self, block: Expr, start: Expr, axes: Sequence[Expr]) -> Expr:
        target = self.new_target(block.dtype, axes)
        self.aliases[target.buffer] = block, start
        return target

    def flatten(self, roots: Sequence[Expr], keeps_aliases: bool = False) -> list[Expr]:
        """Turn reads into loads at flat offsets. Until fusion, dependences need the aliases."""
        aliases = {} if keeps_aliases else self.aliases

        def rule(expr: Expr) -> Expr:
            if expr.op not in ACCESSES or expr.buffer not in self.layouts:
                return expr
            block, start = aliases.get(expr.buffer, (expr.buffer, ZERO))
            layout = self.layouts[expr.buffer]
            offset = layout.offset(expr.indices) if expr.op == "read" else expr.offset
            return load(block, start + offset, expr.mask)

        return rewrite(roots, rule, lambda expr: not expr.args or expr.op == "axis")
