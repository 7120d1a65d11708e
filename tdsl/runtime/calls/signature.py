"""What a variant assumes about its arguments, and the symbols that stand for the rest."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any, NamedTuple

import numpy as np

from tdsl.ir.device import Device
from tdsl.ir.dtypes import FLOAT64, FROM_NUMPY, INDEX, DType
from tdsl.ir.errors import TraceError
from tdsl.ir.expr.expression import ONE, ZERO, Expr, constant, symbol
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import Argument
from tdsl.ir.loops.statements import THREADS
from tdsl.ir.records import record
from tdsl.ir.specs import TensorSpec, element_of, page_element
from tdsl.runtime.tiled.paging import flat_form

# Plans for a named extent are made for this size. Other sizes compile again if they need to.
ASSUMED_EXTENT = 1024
# The simplifier proves little about longer products, so with more axes the extents are constants.
_MOST_SYMBOLIC_AXES = 8


@record
class ArrayLeaf:
    dtype: DType
    shape: tuple[Expr, ...]
    strides: tuple[Expr | None, ...]  # None where the stride does not matter
    node: Argument = field(compare=False)

    def __repr__(self) -> str:
        strides = ", ".join("any" if each is None else str(each) for each in self.strides)
        return f"{self.dtype}{list(self.shape)} with strides [{strides}]"


@record
class NumberLeaf:
    symbol: Expr

    def __repr__(self) -> str:
        return "an int" if self.symbol.dtype is INDEX else "a float"


@record(eq=False)
class FixedLeaf:
    """Anything else. If it cannot be hashed it may change, so only the same object will do."""

    value: Any
    is_hashable: bool

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, FixedLeaf) or type(self.value) is not type(other.value):
            return False
        return self.value is other.value or (self.is_hashable and self.value == other.value)

    def __repr__(self) -> str:
        return repr(self.value)


Leaf = ArrayLeaf | NumberLeaf | FixedLeaf


class Placement(NamedTuple):
    """Takes the place of the first leaf in a call whose other leaves include pages."""

    nesting: Any
    device: Device
    specs: tuple[TensorSpec | None, ...]  # for each leaf


def nesting_of(first_leaf: Any) -> Any:
    return first_leaf.nesting if type(first_leaf) is Placement else first_leaf


def stored_specs(leaves: Sequence[Any]) -> Sequence[TensorSpec | None]:
    return leaves[0].specs if type(leaves[0]) is Placement else [None] * len(leaves)


class Signature:
    """One leaf for each of the call's, with the values of their symbols as hints in `sizes`."""

    def __init__(self, values: Sequence[Any], names: Sequence[str], threads: int) -> None:
        self.names = names
        self.sizes = Sizes()
        self.sizes.hints[THREADS] = threads
        specs = [value for value in values if isinstance(value, TensorSpec)]
        self._taken = {THREADS.name, *(n for s in specs for n in s.shape if isinstance(n, str))}
        self._counters = {"n": itertools.count(), "s": itertools.count()}
        self.leaves: list[Leaf] = [FixedLeaf(values[0], True)]
        for value, name, spec in zip(values[1:], names[1:], stored_specs(values)[1:], strict=True):
            self.leaves.append(self._pages(spec, name) if spec else self._leaf(value, name))

    def stand_ins(self) -> list[Any]:
        """What the tracer gets in place of each leaf."""
        return [
            leaf.node
            if isinstance(leaf, ArrayLeaf)
            else (leaf.symbol if isinstance(leaf, NumberLeaf) else leaf.value)
            for leaf in self.leaves
        ]

    def _leaf(self, value: Any, name: str) -> Leaf:
        if isinstance(value, np.ndarray):
            is_fixed = sum(n > 1 for n in value.shape) > _MOST_SYMBOLIC_AXES
            shape = tuple(
                constant(n) if is_fixed or n < 2 else self._numbered("n", n, 2) for n in value.shape
            )
            steps = [stride // value.itemsize for stride in value.strides]
            return self._array(name, FROM_NUMPY[value.dtype], shape, self._strides(shape, steps))
        if isinstance(value, TensorSpec):
            shape = tuple(map(self._declared_extent, value.shape))
            strides = list(itertools.accumulate(shape[:0:-1], Expr.__mul__, initial=ONE))
            return self._array(name, element_of(value), shape, strides[::-1][: len(shape)])
        if type(value) is float or (type(value) is int and -(1 << 63) <= value < 1 << 63):
            number = symbol(self._unique(name), INDEX if type(value) is int else FLOAT64)
            self.sizes.hints[number] = value
            return NumberLeaf(number)
        return _fixed(value, name)

    def _pages(self, spec: TensorSpec, name: str) -> ArrayLeaf:
        """The launcher sees a flat array, and the trace sees the tensor that it holds."""
        logical = self._leaf(spec, name)
        assert isinstance(logical, ArrayLeaf)
        node = replace(logical.node, stored=spec)
        if any(isinstance(each, str) for each in spec.shape):
            return replace(logical, node=node)  # for its plan alone: no call has such a spec
        return ArrayLeaf(page_element(spec), (constant(flat_form(spec)[1][0]),), (None,), node)

    def _array(
        self, name: str, element: DType, shape: tuple[Expr, ...], strides: Sequence[Expr]
    ) -> ArrayLeaf:
        checked = tuple(
            None if extent is ONE or ZERO in shape else stride
            for extent, stride in zip(shape, strides, strict=True)
        )
        known = tuple(ZERO if stride is None else stride for stride in checked)
        node = Argument(shape=shape, dtype=element, name=self._unique(name), strides=known)
        return ArrayLeaf(element, shape, checked, node)

    def _declared_extent(self, extent: int | str) -> Expr:
        if isinstance(extent, int):
            return constant(extent)
        named = symbol(extent, lowest=2)
        self.sizes.hints[named] = ASSUMED_EXTENT
        self.sizes.assumed.add(named)
        return named

    def _strides(self, shape: tuple[Expr, ...], steps: Sequence[int]) -> list[Expr]:
        """An axis that is dense over another has a product for a stride, so that they collapse."""
        strides = [ZERO] * len(shape)
        if ZERO in shape:
            return strides
        regular = {0: ZERO, 1: ONE, -1: -ONE}
        for axis in sorted(range(len(shape)), key=lambda axis: abs(steps[axis])):
            extent, step = shape[axis], steps[axis]
            if extent is ONE:
                continue
            if step in regular:
                strides[axis] = regular[step]
            else:
                strides[axis] = self._numbered("s", step, None)
                # Arrays that could have a better variant must not settle for this one.
                for other in regular.values():
                    self.sizes.decide(strides[axis].differs(other))
            span = step * self.sizes.hint(extent)
            regular.setdefault(span, strides[axis] * extent)
            regular.setdefault(-span, -strides[axis] * extent)
        return strides

    def _numbered(self, prefix: str, hint: int, lowest: int | None) -> Expr:
        fresh = symbol(self._unique(f"{prefix}{next(self._counters[prefix])}"), lowest=lowest)
        self.sizes.hints[fresh] = hint
        return fresh

    def _unique(self, name: str) -> str:
        name = re.sub(r"\W+", "_", name).strip("_") or "x"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def _fixed(value: Any, name: str) -> FixedLeaf:
    try:
        hash(value)
    except TypeError:
        if not (hasattr(value, "__dict__") or isinstance(value, slice)):
            raise TraceError(
                f"{name} is a {type(value).__name__}, which an op cannot take; pass arrays, "
                "numbers, hashable values, or tuples, lists and dicts of them"
            ) from None
        return FixedLeaf(value, isinstance(value, slice))
    return FixedLeaf(value, True)
