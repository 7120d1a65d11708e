"""Arrays that NumPy has made from constants while tracing, such as `np.zeros(3)`.

NumPy itself computes with them, and keeps their views, until something traced is written into one.
Then all that share its memory become ordinary tensors.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from tdsl.ir.dtypes import FROM_NUMPY
from tdsl.ir.expr import index
from tdsl.ir.expr.expression import ZERO, Expr, constant
from tdsl.ir.graph.nodes import Node, axes_of
from tdsl.lang.tracer.context import current, outermost
from tdsl.lang.tracer.primitives import CAPTURED, capture
from tdsl.lang.tracer.tensor import Doubt, Tensor, View

Array = np.ndarray[Any, Any]
_UNFOLLOWED = "it shares memory with an array of another dtype that the op has written to"


def root_of(array: Any) -> Any:
    """The array that `array` is a view of, or itself."""
    root = array
    while (array := getattr(array, "base", None)) is not None:
        root = array if isinstance(array, np.ndarray) else root
    return root


def place_of(view: Array) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """Its offset from its root in bytes, its shape and its strides."""
    return view.ctypes.data - root_of(view).ctypes.data, view.shape, view.strides


def _outermost_first(root: Array) -> list[int]:
    return sorted(range(root.ndim), key=lambda axis: -root.strides[axis])


def lies_in(view: Array, root: Array) -> bool:
    """Whether `view_like` can describe it."""
    offset, _, strides = place_of(view)
    is_dense = root.transpose(_outermost_first(root)).flags.c_contiguous
    is_aligned = all(each % root.itemsize == 0 for each in (offset, *strides))
    return root_of(view) is root and view.dtype == root.dtype and is_dense and is_aligned


def _link(view: Array, whole: Tensor) -> View:
    root, (offset, shape, strides) = root_of(view), place_of(view)
    positions = zip(axes_of(tuple(map(constant, shape))), strides, strict=True)
    flat = sum(
        (i * (step // root.itemsize) for i, step in positions), constant(offset // root.itemsize)
    )
    indices: list[Expr] = [ZERO] * root.ndim
    for count, axis in reversed(list(enumerate(_outermost_first(root)))):
        flat, indices[axis] = (
            index.divide(flat, constant(root.shape[axis])) if count else (ZERO, flat)
        )
    return View(whole, "slice", tuple(indices))


def _outline(array: Array) -> Node:
    return Node(shape=tuple(map(constant, array.shape)), dtype=FROM_NUMPY[array.dtype])


def view_like(view: Array, whole: Tensor) -> Tensor:
    """The tensor that is to `whole` what `view` is to its root."""
    with outermost():
        tensor = Tensor(
            _outline(view), _link(view, whole), None if view.flags.writeable else CAPTURED
        )
    tensor._seen = None
    return tensor


class Known(Tensor):
    def __init__(self, array: Array) -> None:
        super().__init__(_outline(array), read_only=None if array.flags.writeable else CAPTURED)
        self.array, self.is_array, self.origin = array, True, None
        self.views: Any = weakref.WeakValueDictionary()
        self._root: Known | None = None
        root, roots = root_of(array), self._trace.known_roots
        if root.dtype not in FROM_NUMPY:
            root = array
        if root is not array:
            self._root = roots.get(id(root))
            self._root = self._root if type(self._root) is Known else Known(root)
            self._root.views[id(self)] = self
        else:
            roots[id(array)] = self

    @property
    def root(self) -> Known:
        return self if self._root is None else self._root

    def __repr__(self) -> str:
        return repr(self.array)

    def __str__(self) -> str:
        return str(self.array)

    def _refresh(self) -> None:
        with outermost():
            self._node = capture(self.array).node
        self.origin = self._node

    @property
    def _state(self) -> tuple[Any, ...]:
        self._refresh()
        return super()._state

    @_state.setter
    def _state(self, state: tuple[Any, ...]) -> None:
        self.make_ordinary()
        self._state = state

    def lineage_to_write(self) -> list[Tensor]:
        self.make_ordinary()
        return self.lineage_to_write()

    def _replace(self, node: Node) -> None:
        self.make_ordinary()
        self._replace(node)

    def make_ordinary(self) -> None:
        root, whole = self.root, self.root.array
        root._refresh()
        for each in (*root.views.values(), root):
            if each is not root:
                is_followed = lies_in(each.array, whole)
                each.link, each._seen = _link(each.array, root) if is_followed else None, None
                each._doubt = None if is_followed else Doubt(_UNFOLLOWED)
            vars(object)["__class__"].__set__(each, Tensor)
            del each.array, each.views, each._root


def adopt(value: Any) -> Any:
    """What NumPy or another library returned, with its arrays ready to take traced values."""
    if type(value) is np.ndarray and value.dtype in FROM_NUMPY and value.dtype.isnative:
        found = current().known_roots.get(id(value))
        return found if type(found) is Known else Known(value)
    if (
        isinstance(value, tuple | list)
        and np.ndarray in map(type, value)
        and (type(value) in (tuple, list) or hasattr(value, "_make"))
    ):
        return getattr(value, "_make", type(value))(map(adopt, value))
    return value


def make_ordinary(tensor: Tensor) -> None:
    if type(tensor) is Known:
        tensor.make_ordinary()
