"""Arrays and numbers nested in tuples, lists, dicts and the user's own objects."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tdsl.ir.dtypes import is_numpy_number
from tdsl.ir.errors import ShapeError
from tdsl.ir.graph.nodes import Node
from tdsl.lang.state import ownership
from tdsl.lang.state.stand_ins import Instance, is_stand_in, state_of
from tdsl.lang.tracer.symbolic import is_number
from tdsl.lang.tracer.tensor import Tensor


def is_array(leaf: Any) -> bool:
    return is_number(leaf) or is_numpy_number(leaf) or isinstance(leaf, Tensor | np.ndarray)


def parts_of(tree: Any) -> dict[Any, Any] | None:
    """None for a leaf."""
    if isinstance(tree, dict):
        return dict(tree.items())
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if is_stand_in(tree):
        state = state_of(tree)
        is_record = ownership.is_namespace(state.kind) or dataclasses.is_dataclass(state.kind)
        return state.fields() if is_record else None
    if dataclasses.is_dataclass(type(tree)):
        return {each.name: getattr(tree, each.name) for each in dataclasses.fields(tree)}
    return None


def with_parts(tree: Any, parts: dict[Any, Any]) -> Any:
    """A new one of its kind. No constructor runs, since it may check or convert the values."""
    if isinstance(tree, dict):
        return parts
    if isinstance(tree, tuple | list):
        kind: Any = type(tree) if hasattr(tree, "_fields") else tuple
        return [*parts.values()] if isinstance(tree, list) else tuple.__new__(kind, parts.values())
    if is_stand_in(tree):
        made = Instance(state_of(tree).outside, state_of(tree).kind, None, None)
        made.attributes.written.update(parts)
        return made.stand_in
    new = copy.copy(tree)
    for name, part in parts.items():
        object.__setattr__(new, name, part)
    return new


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if (parts := parts_of(tree)) is None:
        return function(tree)
    return with_parts(tree, {key: map_leaves(function, part) for key, part in parts.items()})


def leaves(tree: Any) -> list[Any]:
    parts = parts_of(tree)
    return [tree] if parts is None else [leaf for part in parts.values() for leaf in leaves(part)]


def arrays_in(tree: Any) -> list[Any]:
    return list(filter(is_array, leaves(tree)))


def with_arrays(tree: Any, arrays: Iterable[Any]) -> Any:
    """The same nesting around other arrays. A node stands for a tensor."""
    values = (Tensor(each) if isinstance(each, Node) else each for each in arrays)
    return map_leaves(lambda leaf: next(values) if is_array(leaf) else leaf, tree)


def paired(prefix: Any, tree: Any, owner: str) -> dict[Any, tuple[Any, Any]] | None:
    """The parts of both, by key. None if either is a leaf."""
    given = parts_of(prefix)
    if given is None or (parts := parts_of(tree)) is None:
        return None
    if parts.keys() != given.keys():
        raise ShapeError(f"{owner} has the items {list(given)}, where {list(parts)} are needed")
    return {key: (given[key], part) for key, part in parts.items()}


def leaves_for(prefix: Any, tree: Any, owner: str) -> Iterator[Any]:
    """For each array of `tree`, the part of `prefix` in its place, or the leaf above that."""
    if (pairs := paired(prefix, tree, owner)) is None:
        yield from [prefix] * len(arrays_in(tree))
    for pair in (pairs or {}).values():
        yield from leaves_for(*pair, owner)


def map_under(function: Callable[[Any, Any], Any], prefix: Any, tree: Any, owner: str) -> Any:
    """`function(item of prefix, array)`. What lies under a None stays the very same object."""
    if prefix is None:
        return tree
    if (pairs := paired(prefix, tree, owner)) is None:
        return map_leaves(lambda leaf: function(prefix, leaf) if is_array(leaf) else leaf, tree)
    return with_parts(tree, {key: map_under(function, *x, owner) for key, x in pairs.items()})
