"""What the values that meet in one place have in common, and passing them on as tensors.

A variable has one value at the end of each side of a branch, or at the start of each trip of a
loop. Their *outline* is fixed while tracing, and its *leaves* are what the region passes on.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from tdsl.ir.dtypes import BOOL, FLOAT64, INDEX, DType
from tdsl.ir.expr.expression import FALSE, TRUE, Expr, constant, wrap
from tdsl.ir.graph.nodes import Shape, Source, axes_of
from tdsl.ir.records import record
from tdsl.lang.control.places import Snapshot
from tdsl.lang.numpy.promotion import result_type
from tdsl.lang.numpy.selection import data_extent
from tdsl.lang.tracer import arithmetic, dynamic, shapes
from tdsl.lang.tracer.context import current
from tdsl.lang.tracer.dynamic import WIDEST, Interval
from tdsl.lang.tracer.primitives import as_dtype, as_tensor, iota, reindex, view
from tdsl.lang.tracer.scopes import Scope
from tdsl.lang.tracer.symbolic import Symbolic, SymbolicComplex, is_number, number, unwrapped
from tdsl.lang.tracer.tensor import Tensor, View

Leaf: TypeAlias = Tensor | Expr

# Where no value will be read, as for the result of a function that has not returned.
ABSENT: Any = type("Absent", (), {})()

# An integer that a loop carries is taken to stay below _REACH if it starts there and no trip adds
# more than _CREEP, since no loop lives for the 2**53 trips that would double it.
_REACH, _CREEP = (1 << 61) - 1, 256


@record(eq=False)
class Partial:
    """What a variable holds if it has a value on some paths, and on others None or nothing."""

    value: Any
    is_present: Expr
    otherwise: Any  # None or UNBOUND
    name: str
    site: Source


@record(eq=False)
class Unusable:
    """What a variable holds if its values could not be passed on. Reading it is an error."""

    reason: str
    site: Source


@record(eq=False)
class Meeting:
    """Where values meet. It notes what joining did to them."""

    name: str
    site: Source
    is_loop: bool
    notes: set[str]
    shared: Collection[int] = ()  # the ids of new containers that more than one place reaches


class Outline:
    def pack(self, value: Any) -> list[Leaf]:
        return self.blanks() if value is ABSENT else self.leaves(value)

    def leaves(self, value: Any) -> list[Leaf]:
        return []

    def blanks(self) -> list[Leaf]:
        return []

    def unpack(self, leaves: Iterator[Leaf]) -> Any:
        raise NotImplementedError

    def join(self, other: Any, meeting: Meeting) -> Outline | None:
        """With an outline of the same class: this one if it covers the other, None if none does."""
        return None


@record(eq=False)
class Same(Outline):
    """One object, which exists outside the region."""

    value: Any

    def unpack(self, leaves: Iterator[Leaf]) -> Any:
        return self.value


@record(eq=False)
class Number(Outline):
    dtype: DType  # BOOL, INDEX or FLOAT64
    interval: Interval = WIDEST

    def leaves(self, value: Any) -> list[Leaf]:
        convert = {BOOL: arithmetic.as_truth, INDEX: arithmetic.as_integer}
        return [convert.get(self.dtype, arithmetic.as_real)(unwrapped(value))]

    def blanks(self) -> list[Leaf]:
        return [constant(max(self.interval[0], 0), self.dtype)]

    def unpack(self, leaves: Iterator[Leaf]) -> Any:
        leaf = next(leaves)
        return number(
            leaf if isinstance(leaf, Expr) else dynamic.from_node(leaf.node, self.interval)
        )

    def join(self, other: Number, meeting: Meeting) -> Outline:
        dtype = max(self.dtype, other.dtype, key=[BOOL, INDEX, FLOAT64].index)
        (a, b), (c, d) = self.interval, other.interval
        low, high = (min(a, c), max(b, d)) if dtype is INDEX else WIDEST
        if meeting.is_loop:
            low = 0 if low >= 0 else -_REACH if low >= -_REACH - _CREEP else WIDEST[0]
            high = _REACH if high <= _REACH + _CREEP else WIDEST[1]
        is_same = dtype is self.dtype and (dtype is not INDEX or (low, high) == self.interval)
        return self if is_same else Number(dtype, (low, high))


@record(eq=False)
class Array(Outline):
    shape: Shape
    dtype: DType
    is_0d_array: bool = False  # which `+=` updates in place, as it does no scalar

    def leaves(self, value: Any) -> list[Leaf]:
        tensor = as_tensor(value, self.dtype)
        pairs = zip(tensor.extents, self.shape, strict=True)
        if any(n is not m and (n.is_dynamic or m.is_dynamic) for n, m in pairs):
            return [tensor.reshape(self.shape)]
        return [tensor]

    def blanks(self) -> list[Leaf]:
        return [iota(self.shape, lambda *_: constant(0, self.dtype))]

    def unpack(self, leaves: Iterator[Leaf]) -> Any:
        leaf: Any = next(leaves)
        leaf.is_array = leaf.is_array or self.is_0d_array
        return leaf

    def join(self, other: Array, meeting: Meeting) -> Outline | None:
        if len(self.shape) != len(other.shape) or not all(map(_are_equal, self.shape, other.shape)):
            return None
        if self.dtype is other.dtype:
            return self if other.is_0d_array >= self.is_0d_array else Array((), self.dtype)
        if self.shape:
            return None
        dtype = result_type(example(self), example(other))
        return self if dtype is self.dtype else Array((), dtype)


@record(eq=False)
class Bounded(Array):
    """An array whose length comes from data. It is passed on padded to `shape`, with its length."""

    def leaves(self, value: Any) -> list[Leaf]:
        tensor = as_tensor(value, self.dtype)
        # As a view, it is known to overlap whatever the array does.
        link = View(tensor, "pad", axes_of(self.shape), derive=self._padded)
        return [Tensor(self._padded(tensor).node, link), tensor.extents[0]]

    def _padded(self, x: Tensor) -> Tensor:
        mask, zero = (lambda i, *_: i < x.extents[0]), constant(0, self.dtype)
        return reindex(x, "pad", self.shape, lambda *at: at, mask=mask, fill=zero, is_spare=True)

    def blanks(self) -> list[Leaf]:
        return [*super().blanks(), constant(0)]

    def unpack(self, leaves: Iterator[Leaf]) -> Any:
        padded, count = next(leaves), next(leaves)
        assert isinstance(padded, Tensor)
        length = data_extent(
            as_tensor(number(count) if isinstance(count, Expr) else count), self.shape[0]
        )
        return view(
            padded, "slice", (length, *self.shape[1:]), lambda *at: at, inverse=self._padded
        )

    def join(self, other: Array, meeting: Meeting) -> Outline | None:
        if self.dtype is not other.dtype or len(self.shape) != len(other.shape):
            return None
        pairs = itertools.product(_bounds(self.shape[0]), _bounds(other.shape[0]))
        bound = next((a for a, b in pairs if shapes.integer(a) is shapes.integer(b)), None)
        if bound is None or not all(map(_are_equal, self.shape[1:], other.shape[1:])):
            return None
        return self if bound is self.shape[0] else Bounded((bound, *self.shape[1:]), self.dtype)


def _bounds(length: Expr) -> Iterator[Expr]:
    """It, and then the length of each array that it was selected from in turn."""
    yield length
    if length.op == "symbol" and length.args and dynamic.uses_data(length):
        yield from _bounds(length.args[0] - 1)


def _bounded(value: Tensor, scope: Scope) -> Bounded | None:
    """If its first extent alone comes from data in the scope, and has a bound outside it."""
    length, *others = value.extents
    bound = next((each for each in _bounds(length) if is_outside(each, scope)), None)
    if bound is None or not all(is_outside(each, scope) for each in others):
        return None
    return Bounded((bound, *others), value.element)


def _are_equal(left: Expr, right: Expr) -> bool:
    if (shapes.integer(left) - shapes.integer(right)).is_dynamic:
        return dynamic.is_certain(left.equals(right))
    return shapes.equate(left, right)


def example(scalar: Number | Array) -> Any:
    zero = constant(0, scalar.dtype)
    return iota((), lambda: zero) if isinstance(scalar, Array) else zero.value


@record(eq=False)
class Nest(Outline):
    """A tuple, list, dict or dataclass, which is made anew from its items."""

    kind: type
    like: Any
    keys: tuple[Any, ...]
    items: tuple[Outline, ...]
    shared: tuple[Any, ...]  # mutable ones that it stands for, and that other names may reach
    site: Source

    def leaves(self, value: Any) -> list[Leaf]:
        contents = contents_of(value) or {}
        return [
            x for k, item in zip(self.keys, self.items, strict=True) for x in item.pack(contents[k])
        ]

    def blanks(self) -> list[Leaf]:
        return [leaf for item in self.items for leaf in item.blanks()]

    def unpack(self, leaves: Iterator[Leaf]) -> Any:
        made = self.build([item.unpack(leaves) for item in self.items])
        current().rebuilt[id(made)] = made, self.site
        if self.shared:
            current().copies += [
                (each, contents_of(each), self.site) for each in (made, *self.shared)
            ]
        return made

    def build(self, items: Sequence[Any]) -> Any:
        kind = self.kind
        if issubclass(kind, tuple | list):
            return kind(*items) if hasattr(kind, "_fields") else kind(items)
        if kind is dict:
            return dict(zip(self.keys, items, strict=True))
        fields = dict(zip(self.keys, items, strict=True))
        if (made := current().outside.reach.build(self.like, fields)) is not None:
            return made
        made = copy.copy(self.like)
        for key, item in fields.items():
            object.__setattr__(made, key, item)
        return made


def contents_of(value: Any) -> dict[Any, Any] | None:
    parts = current().outside.reach.parts(value)
    return _plain_contents(value) if parts is None else parts[1]


def _nest(
    value: Any, outline_of: Callable[[Any], Outline], is_shared: bool, site: Any
) -> Nest | None:
    kind, contents = current().outside.reach.parts(value) or (type(value), _plain_contents(value))
    if contents is None:
        return None
    shared = (value,) if is_shared and not issubclass(kind, tuple) else ()
    return Nest(
        kind, value, tuple(contents), tuple(map(outline_of, contents.values())), shared, site
    )


def _plain_contents(value: Any) -> dict[Any, Any] | None:
    kind = type(value)
    if kind in (tuple, list) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(kind) and not kind.__module__.startswith("tdsl"):
        names = [field.name for field in dataclasses.fields(kind)]
        return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})
    return dict(value) if kind is dict else None


@record(eq=False)
class Optional(Outline):
    present: Outline
    otherwise: Any
    name: str
    site: Source

    def leaves(self, value: Any) -> list[Leaf]:
        if type(value) is Partial:
            flag = (
                TRUE if dynamic.is_certain(value.is_present, may_guard=False) else value.is_present
            )
            return [*self.present.pack(value.value), flag]
        return self.blanks() if value is self.otherwise else [*self.present.pack(value), TRUE]

    def blanks(self) -> list[Leaf]:
        return [*self.present.blanks(), FALSE]

    def unpack(self, leaves: Iterator[Leaf]) -> Any:
        value = self.present.unpack(leaves)
        flag = wrap(unwrapped(Number(BOOL).unpack(leaves)), BOOL)
        if flag.is_constant:
            return value if flag is TRUE else self.otherwise
        return Partial(value, flag, self.otherwise, self.name, self.site)


def is_array(value: Any) -> bool:
    return issubclass(type(value), Tensor | np.ndarray | np.generic)


def is_outside(expr: Expr, scope: Scope) -> bool:
    return all(origin.scope.number < scope.number for origin in dynamic.origins(expr))


def _is_old(value: Any, snapshot: Snapshot) -> bool:
    return id(value) in snapshot.reached or snapshot.reach.is_outside(value)


def shared_among(values: Iterable[Any], snapshot: Snapshot) -> set[int]:
    """What is reached by two routes. Each route would get a copy of its own."""
    pending, visits = list(values), Counter[int]()
    while pending:
        value = pending.pop()
        visits[id(value)] += 1
        if visits[id(value)] > 2 or is_array(value) or _is_old(value, snapshot):
            continue
        if type(value) is Partial:
            pending.append(value.value)
        elif hasattr(type(value), "_outline"):
            pending += value._held()
        else:
            pending += (contents_of(value) or {}).values()
    return {key for key, count in visits.items() if count > 1}


def outline_of(value: Any, scope: Scope, snapshot: Snapshot, meeting: Meeting) -> Outline:
    """For a value at the end of a scope."""

    def inner(item: Any) -> Outline:
        return outline_of(item, scope, snapshot, meeting)

    def refuse(reason: str) -> Outline:
        return Same(Unusable(f"{meeting.name} {reason}", meeting.site))

    kind = type(value)
    if hasattr(kind, "_outline"):
        return value._outline(inner, meeting)
    if kind is Partial:
        present = inner(value.value)
        if not is_usable(present):
            return present
        return Optional(present, value.otherwise, value.name, value.site)
    if issubclass(kind, Tensor):
        if not hasattr(value, "_scope"):
            return refuse("is an item of a list that a loop appends to, reached by another name")
        if value._scope.number < scope.number:
            return Same(value)
        if doubts := [each._doubt for each in value.lineage() if each._doubt]:
            return refuse(f"is not known: {doubts[0].reason}")
        if not all(is_outside(length, scope) for length in value.extents):
            return _bounded(value, scope) or refuse(
                "has a shape that changes; use an array of the largest shape, and a count"
            )
    elif kind is SymbolicComplex:
        pass
    elif kind is Symbolic:
        if is_outside(value.expr, scope):
            return Same(value)
    else:
        if (
            _is_old(value, snapshot)
            or (nest := _nest(value, inner, id(value) in meeting.shared, meeting.site)) is None
        ):
            return Same(value)
        if unusable := [item for item in nest.items if not is_usable(item)]:
            return unusable[0]
        is_fixed = issubclass(kind, tuple) and all(type(item) is Same for item in nest.items)
        return Same(value) if is_fixed else nest
    return opened(Same(value)) or refuse("has no dtype that can be compiled")


def opened(outline: Outline, site: Source | None = None) -> Outline | None:
    """What one object has in common with others of its kind."""
    if type(outline) is not Same:
        return outline
    value = outline.value
    if is_array(value):
        if isinstance(value, Tensor):
            plain = Array(value.extents, value.element, not (value.extents or value.is_scalar))
            return vars(value).get("outline", plain)  # a mixed scalar has its own
        is_real = value.dtype.kind in "biufc"
        return Array(tuple(map(constant, value.shape)), as_dtype(value.dtype)) if is_real else None
    if isinstance(value, complex):
        return Array((), as_dtype(complex))
    if is_number(value):
        operand = unwrapped(value)
        dtype = arithmetic.kind_of(operand)
        if dtype is not INDEX:
            return Number(dtype, (0, 1) if dtype is BOOL else WIDEST)
        if isinstance(operand, Expr):
            return Number(INDEX, dynamic.interval(operand))
        return Number(INDEX, (operand, operand)) if WIDEST[0] <= operand <= WIDEST[1] else None
    return _nest(value, Same, True, site)


def is_usable(outline: Outline) -> bool:
    return not (type(outline) is Same and type(outline.value) is Unusable)
