"""What a variant assumes about its arguments, and the symbols that stand for the rest."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import field, replace
from typing import Any, NamedTuple

import numpy as np

from tdsl.ir.device import Device
from tdsl.ir.dtypes import FLOAT64, FROM_NUMPY, INDEX, DType
from tdsl.ir.expr.expression import ONE, ZERO, Expr, constant, symbol
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import Argument
from tdsl.ir.loops.statements import THREADS
from tdsl.ir.records import record
from tdsl.ir.specs import TensorSpec, element_of, page_element
from tdsl.lang.state.script import is_same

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

    symbols = property(lambda self: self.shape)

    def __repr__(self) -> str:
        strides = ", ".join("any" if each is None else str(each) for each in self.strides)
        return f"{self.dtype}{list(self.shape)} with strides [{strides}]"


@record
class NumberLeaf:
    symbol: Expr

    symbols = property(lambda self: (self.symbol,))

    def __repr__(self) -> str:
        return "an int" if self.symbol.dtype is INDEX else "a float"


@record(eq=False)
class FixedLeaf:
    """An immutable value, which is compiled in."""

    value: Any

    symbols = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FixedLeaf) and is_same(self.value, other.value)

    def __repr__(self) -> str:
        return repr(self.value)


Leaf = ArrayLeaf | NumberLeaf | FixedLeaf


class Placement(NamedTuple):
    """Takes the place of the first leaf in a call whose other leaves include pages."""

    device: Device
    specs: tuple[TensorSpec | None, ...]  # for each leaf


def stored_specs(leaves: Sequence[Any]) -> Sequence[TensorSpec | None]:
    return leaves[0].specs if type(leaves[0]) is Placement else [None] * len(leaves)


class Signature:
    """The leaves of a call, with the values of their symbols as hints in `sizes`.

    The first leaf is the Placement of the others, or None if they are plain arrays.
    """

    def __init__(self, specs: Iterable[TensorSpec], threads: int) -> None:
        self.names = ["where the arrays are"]
        self.leaves: list[Leaf] = [FixedLeaf(None)]
        self.sizes = Sizes()
        self.sizes.hints[THREADS] = threads
        self._taken = {THREADS.name, *(n for s in specs for n in s.shape if isinstance(n, str))}
        self._counters = {"n": itertools.count(), "s": itertools.count()}

    @property
    def placement(self) -> Any:
        return self.leaves[0].value  # type: ignore[union-attr]

    def add(
        self, value: Any, name: str, stored: TensorSpec | None = None, is_fixed: bool = False
    ) -> Any:
        """A leaf for one more value. The extents of an array that `is_fixed` are compiled in."""
        self.names.append(name)
        self.leaves.append(
            self._pages(stored, name) if stored else self._leaf(value, name, is_fixed)
        )
        return self.leaves[-1]

    def _leaf(self, value: Any, name: str, is_fixed: bool = False) -> Leaf:
        if isinstance(value, np.ndarray):
            is_fixed |= sum(n > 1 for n in value.shape) > _MOST_SYMBOLIC_AXES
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
        return FixedLeaf(value)

    def _pages(self, spec: TensorSpec, name: str) -> ArrayLeaf:
        """The launcher sees a flat array, and the trace sees the tensor that it holds."""
        logical = self._leaf(spec, name)
        assert isinstance(logical, ArrayLeaf)
        node = replace(logical.node, stored=spec)
        if any(isinstance(each, str) for each in spec.shape):
            return replace(logical, node=node)  # for its plan alone: no call has such a spec
        element = page_element(spec)
        return ArrayLeaf(element, (constant(spec.nbytes // element.bytes),), (None,), node)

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
