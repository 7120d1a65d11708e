"""Lists that a region appends to. Their items become the rows of arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from tdsl.ir.errors import BoundsError, ShapeError
from tdsl.ir.expr.expression import Expr, constant
from tdsl.ir.graph.nodes import ENDLESS, Iota, Node, Scatter, Source, Stack, axes_of
from tdsl.ir.records import record
from tdsl.lang.control import regions
from tdsl.lang.control.joins import join
from tdsl.lang.control.mixed import Mixed, strong_dtype
from tdsl.lang.control.outlines import (
    ABSENT,
    Leaf,
    Meeting,
    Nest,
    Number,
    Optional,
    Outline,
    Same,
    is_usable,
    outline_of,
)
from tdsl.lang.control.places import Holder, Marker, Snapshot
from tdsl.lang.tracer import dynamic, nested
from tdsl.lang.tracer.context import emit
from tdsl.lang.tracer.library import FUNCTIONS
from tdsl.lang.tracer.primitives import as_tensor, reindex
from tdsl.lang.tracer.shapes import extent, integer, normalize_axis
from tdsl.lang.tracer.symbolic import is_number, number
from tdsl.lang.tracer.tensor import Tensor


@record(eq=False)
class _Rows:
    """A list's items: the first in arrays, one for each leaf, and the latest as they were given."""

    owner: GrowingList
    items: Outline
    arrays: tuple[Tensor, ...]
    latest: tuple[tuple[Any, Any], ...]  # each with its position

    def _outline(self, outline_of: Callable[[Any], Outline], meeting: Meeting) -> Outline:
        items, each = self.items, Meeting("an item of the list", meeting.site, True, set())
        for _, value in self.latest:
            items = join(items, outline_of(value), each)
        return Stacked(self.owner, items) if is_usable(items) else items

    def _held(self) -> list[Any]:
        """Each twice, since whatever reads an item gets a copy of it."""
        return [value for _, value in self.latest] * 2

    def stored(self, items: Outline, count: Expr) -> list[Tensor]:
        """For each leaf of `items`, the first rows. The arrays may be those of a finer outline."""
        rows = [_first_rows(array, count) for array in self.arrays]
        if self.items is items:
            return rows
        return list(_converted(self.items, items, iter(rows), count))


def _first_rows(array: Tensor, count: Expr) -> Tensor:
    return reindex(array, "slice", (extent(count), *array.extents[1:]), lambda *at: at)


def _converted(old: Outline, new: Outline, rows: Iterator[Tensor], count: Expr) -> Iterator[Tensor]:
    if isinstance(new, Nest) and isinstance(old, Nest):
        for pair in zip(old.items, new.items, strict=True):
            yield from _converted(*pair, rows, count)
    elif isinstance(old, Same):
        yield from (_repeated(_as_row(leaf), count) for leaf in new.pack(old.value))
    elif isinstance(new, Mixed):
        for leaf in new.converted(old, [next(rows) for _ in old.blanks()]):
            yield _repeated(_as_row(leaf), count) if isinstance(leaf, Expr) else leaf
    else:
        first, *_ = [next(rows) for _ in old.blanks()]
        yield as_tensor(first, _as_row(new.blanks()[0]).element)


def _repeated(row: Tensor, count: Any) -> Tensor:
    return reindex(row, "broadcast", (extent(count), *row.extents), lambda _, *at: at)


def _as_row(leaf: Leaf) -> Tensor:
    return Tensor(regions.node_of(leaf))


@record(eq=False)
class Stacked(Outline):
    owner: GrowingList
    items: Outline
    empty: list[Node] | None = None  # room that was made before a branch, for both its sides

    def leaves(self, rows: _Rows) -> list[Leaf]:
        arrays = rows.arrays if self.owner.is_reserved else ()
        if not (arrays and rows.items is self.items):
            arrays = self._moved(rows, arrays[0].extents[0] if arrays else self.owner.room)
        nodes = [array.node for array in arrays]
        sources = [each for array in rows.arrays for each in regions.related(array).values()]
        for position, value in rows.latest:
            for k, leaf in enumerate(self.items.pack(value)):
                nodes[k] = _put(nodes[k], regions.node_of(leaf), integer(position))
                if isinstance(leaf, Tensor) and not leaf.is_scalar:
                    sources += regions.related(leaf).values()
        made = list(map(Tensor, nodes))
        # The list holds the arrays themselves, so a later write to one would have to show in it.
        held = {id(base): base for base, _ in sources if all(base is not a for a in rows.arrays)}
        for array in made:
            for base in held.values():
                regions.link(array, base, None, self.owner.site)
        return list(made)

    def make_room(self, room: Expr) -> list[Node]:
        nodes: list[Node] = []
        for blank in map(_as_row, self.items.blanks()):
            shape, zero = (room, *blank.extents), constant(0, blank.element)
            if room is ENDLESS:
                nodes.append(emit(Stack, shape=shape, dtype=zero.dtype))
            else:
                nodes.append(emit(Iota, shape=shape, dtype=zero.dtype, value=zero))
        return nodes

    def _moved(self, rows: _Rows, room: Expr) -> tuple[Tensor, ...]:
        """New arrays with this much room, which hold the rows that are stored so far."""
        nodes = self.make_room(room) if self.empty is None else self.empty
        if not (isinstance(rows.items, Same) and rows.items.value is ABSENT):
            stored = rows.stored(self.items, self.owner.count_stored(rows))
            nodes = [_put(node, old.node) for node, old in zip(nodes, stored, strict=True)]
        return tuple(map(Tensor, nodes))

    def unpack(self, leaves: Iterator[Leaf]) -> Any:
        arrays: Any = tuple(next(leaves) for _ in self.items.blanks())
        return _Rows(self.owner, self.items, arrays, ())

    def join(self, other: Stacked, meeting: Meeting) -> Outline | None:
        each = Meeting("an item of the list", meeting.site, True, set())
        items = join(self.items, other.items, each)
        if not is_usable(items):
            return items
        if isinstance(items, Optional):
            return None
        return self if items is self.items else Stacked(self.owner, items)


def _put(array: Any, value: Any, *position: Expr) -> Any:
    indices = (*position, *axes_of(value.shape))
    return emit(
        Scatter, shape=array.shape, dtype=array.dtype, inputs=(array, value), indices=indices
    )


class GrowingList(Holder):
    """Stands for a list whose length is known only as the program runs."""

    def __init__(self, items: Sequence[Any], site: Source) -> None:
        self.count: Any = len(items)
        self.rows = _Rows(self, Same(ABSENT), (), tuple(enumerate(items)))
        self.plan = _Plan(site, tuple(items))

    site = property(lambda self: self.plan.site)
    room = property(lambda self: self.plan.room)
    is_reserved = property(lambda self: self.plan.is_reserved)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def count_stored(self, rows: _Rows) -> Expr:
        return integer(rows.latest[0][0] if rows.latest else self.count)

    def has(self, count: int) -> bool:
        """Whether it is sure to have this many items."""
        return dynamic.is_certain(integer(self.count) >= count)

    def append(self, value: Any) -> None:
        rows = self.rows
        self.rows = _Rows(self, rows.items, rows.arrays, (*rows.latest, (self.count, value)))
        self.count = number(integer(self.count) + 1)

    def extend(self, values: Any) -> None:
        for value in list(values):
            self.append(value)

    def __iadd__(self, values: Any) -> GrowingList:  # type: ignore[misc]
        self.extend(values)
        return self

    def _leaves(self) -> tuple[Outline, list[Tensor]]:
        """The outline of the items, and for each of its leaves an array of all the rows."""
        rows, scope, snapshot = self.rows, regions.new_scope(), Snapshot(())
        meeting = Meeting("an item of the list", self.site, False, set())
        whole = rows._outline(lambda value: outline_of(value, scope, snapshot, meeting), meeting)
        if not isinstance(whole, Stacked):
            raise regions.refusal(whole.unpack(iter(())).reason, self.site)
        parts = [[each] for each in rows.stored(whole.items, self.count_stored(rows))]
        for _, value in rows.latest:
            for part, leaf in zip(parts, whole.items.pack(value), strict=True):
                part.append(_as_row(leaf)[None])
        return whole.items, [p[0] if len(p) == 1 else FUNCTIONS["concat"](p) for p in parts]

    def stacked(self) -> Any:
        """The items' own nesting, with an array of all the rows for each number or array."""
        items, arrays = self._leaves()
        rest, count = iter(arrays), self.count
        # NumPy takes a Python number in a list for an int64 or a float64.
        given = [*self.plan.first_items, *(value for _, value in self.rows.latest)]
        is_varied = any(map(is_number, nested.leaves(given)))

        def build(outline: Outline) -> Any:
            if isinstance(outline, Nest):
                return outline.build(list(map(build, outline.items)))
            if isinstance(outline, Mixed):
                rows, *_ = [next(rest) for _ in outline.blanks()]
                return as_tensor(rows, strong_dtype(outline.cases)) if is_varied else rows
            if not isinstance(outline, Same):
                return next(rest)

            def repeated(value: Any) -> Any:
                if value is None or value is ABSENT:
                    return None if value is None else FUNCTIONS["zeros"](count)
                return _repeated(as_tensor(value), count)

            return nested.map_leaves(repeated, outline.value)

        return build(items)

    def spelled(self, spell: Callable[[Any], str], result: Callable[[Tensor], str]) -> str:
        """Python that makes the list, given how to write a value and an array of rows."""
        items, arrays = self._leaves()

        def item(outline: Outline, rest: Iterator[Tensor]) -> str:
            if isinstance(outline, Same):
                return spell(None if outline.value is ABSENT else outline.value)
            if isinstance(outline, Mixed):
                leaves = [next(rest) for _ in outline.blanks()]
                texts = [item(c, iter([outline.payload(c, leaves)])) for c in outline.cases]
                tests = [f" if {result(flag)}[row] else " for flag in leaves[1 : len(texts)]]
                return f"({''.join(map(operator.add, texts, [*tests, '']))})"
            if not isinstance(outline, Nest):
                return f"{result(next(rest))}[row]" + ".item()" * isinstance(outline, Number)
            parts = [item(each, rest) for each in outline.items]
            if outline.kind is dict:
                pairs = zip(map(spell, outline.keys), parts, strict=True)
                return "{" + ", ".join(map(": ".join, pairs)) + "}"
            if not issubclass(outline.kind, tuple | list):
                self._refuse("keeping objects in it")
            make = "._make" if hasattr(outline.kind, "_make") else ""
            return f"{spell(outline.kind)}{make}([{', '.join(parts)}])"

        return f"[{item(items, iter(arrays))} for row in range({spell(self.count)})]"

    def as_array(self) -> Tensor:
        def joined(value: Any) -> Tensor:
            if isinstance(value, tuple | list):
                return FUNCTIONS["stack"](list(map(joined, value)), 1)
            return value if isinstance(value, Tensor) else self._refuse("making an array of it")

        return joined(self.stacked())

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            items, arrays = self._leaves()
            result = GrowingList([], self.site)
            result.rows = _Rows(
                result, items, tuple(self._part(array[key]) for array in arrays), ()
            )
            result.count = FUNCTIONS["zeros"](self.count)[key].shape[0]
            return result
        if type(key) is int and -len(self.rows.latest) <= key < 0:
            return self.rows.latest[key][1]
        items, arrays = self._leaves()
        if not arrays:
            position, count = integer(key), integer(self.count)
            within = (position >= -count) & (position < count)
            dynamic.require(within, BoundsError, "list index out of range")
        return items.unpack(iter([self._part(array[key]) for array in arrays]))

    def _part(self, rows: Tensor) -> Tensor:
        """In Python it is the very array that was appended, which a write to a row would miss."""
        part = Tensor(rows.node)
        latest = [x for _, item in self.rows.latest for x in nested.leaves(item)]
        held = [x for x in (*self.rows.arrays, *latest) if isinstance(x, Tensor) and x.ndim]
        bases = {key: base for x in held for key, (base, _) in regions.related(x).items()}
        for base in bases.values() if part.ndim else ():
            regions.link(part, base, None, self.site)
        return part

    def item_of(self, count: Expr, position: Any) -> Any:
        """For a loop that began when the list had `count` items."""
        if integer(self.count) is not count:
            self._refuse("running over it meanwhile")
        return self[position]

    def __len__(self) -> int:
        return operator.index(self.count) if type(self.count) is int else self._refuse("this use")

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def _refuse(self, what: str) -> NoReturn:
        raise regions.refusal(
            f"it appends to a list, and {what} needs the list's items one by one. Make the list "
            "an array with np.array first",
            self.site,
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(list, name):
            raise AttributeError(f"'list' object has no attribute {name!r}")
        self._refuse(f"{name}()")

    def _as_python(self, *_: Any) -> NoReturn:
        self._refuse("this operation")

    __setitem__ = __delitem__ = __add__ = __radd__ = __mul__ = __rmul__ = __imul__ = _as_python
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __copy__ = __deepcopy__ = _as_python
    __hash__ = None  # type: ignore[assignment]


class _Plan:
    """How much room a list's arrays get. It is the compiler's choice, and so not a place."""

    def __init__(self, site: Source, first_items: tuple[Any, ...]) -> None:
        self.site, self.first_items = site, first_items
        self.room: Expr = ENDLESS
        self.is_reserved = False  # a loop around this point has made room for all that it appends


class _Marker(Marker, Tensor):
    """It is a tensor so that NumPy's functions find it, and refuse."""

    growing: GrowingList

    def __init__(self, growing: GrowingList, items: list[Any]) -> None:
        self.growing, self.items = growing, items

    node = extents = element = property(lambda self: self.growing._as_python())


def make_growing(items: list[Any], snapshot: Snapshot, site: Source) -> None:
    growing = GrowingList(items, site)
    snapshot.replace(items, growing)
    items[:] = [_Marker(growing, items)] * (len(items) + 1)  # so that an iterator over it meets one


def unmarked(value: Any) -> Any:
    """What stands for a list, if it was reached by a name that the region could not see."""
    if type(value) is not list or not value or type(value[0]) is not _Marker:
        return value
    growing = value[0].growing
    if value is not value[0].items:
        growing._refuse("copying it by another name")
    markers = sum(type(item) is _Marker for item in value)
    growing.extend(value[markers:])
    del value[markers:]
    return growing


_JOINING = ("stack", "concatenate", "concat", "vstack", "hstack", "column_stack", "dstack", "block")


def call_with_list(function: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A library's function of arrays, whose first argument is a GrowingList."""
    growing, name, kwargs = unmarked(args[0]), getattr(function, "__name__", ""), dict(kwargs)
    rows = growing.as_array()
    if name not in _JOINING:
        return call((rows, *args[1:]), kwargs)
    dynamic.require(integer(growing.count) > 0, ShapeError, "there must be at least one array")
    axis = args[1] if len(args) > 1 else kwargs.pop("axis", 0)
    if axis is None:
        result = rows.ravel()
    elif name == "stack" or (name in ("vstack", "column_stack") and rows.ndim == 2):
        result = FUNCTIONS["moveaxis"](rows, 0, 1 if name == "column_stack" else axis)
    elif name == "hstack" and rows.ndim == 1:
        result = rows
    elif rows.ndim > 1 and name in ("concatenate", "concat", "vstack", "hstack"):
        axis = min(rows.ndim - 2, 1) if name == "hstack" else normalize_axis(axis, rows.ndim - 1)
        before, after = rows.shape[1 : axis + 1], rows.shape[axis + 2 :]
        length = number(rows.extents[0] * rows.extents[axis + 1])
        result = FUNCTIONS["moveaxis"](rows, 0, axis).reshape((*before, length, *after))
    else:
        growing._refuse(name)
    return FUNCTIONS["array"](result, **kwargs)
