"""Values nested in tuples, named tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """The same nesting, with `function` applied to everything else in depth-first order."""
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if not isinstance(value, tuple | list):
        return function(value)
    items = [map_leaves(function, item) for item in value]
    if isinstance(value, list):
        return items
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found
