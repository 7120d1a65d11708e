"""The table from operators to the functions that trace them.

A lowering takes the arguments of the operator's schema, with tdsl tensors and NumPy dtypes. Layout
and device keywords are dropped, a `dtype=` left open is filled in, and results are cast to the
dtypes that PyTorch inferred.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    accepts: Callable[..., bool] | None  # asked with the same arguments, as fake tensors
    gives: tuple[int, ...] | None  # the positions of the results that it computes, if not all
    is_basic: bool  # whether modeled devices have all that it needs


# By "aten.add.Tensor" for one overload, or "aten.add" for the others.
LOWERINGS: dict[str, Lowering] = {}


def lowers(
    names: str,
    when: Callable[..., bool] | None = None,
    gives: tuple[int, ...] | None = None,
    is_basic: bool = True,
) -> Callable[[Function], Function]:
    """Register a function for operators, which are in `aten` unless they start with `prims`."""

    def register(function: Function) -> Function:
        for name in names.split():
            key = name if name.startswith("prims.") else f"aten.{name}"
            LOWERINGS[key] = Lowering(function, when, gives, is_basic)
        return function

    return register


def lowering_of(operator: Any) -> Lowering | None:
    name = str(operator)
    return LOWERINGS.get(name) or LOWERINGS.get(name.rpartition(".")[0])
