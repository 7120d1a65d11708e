"""The chips of a mesh: how a stage knows which one runs it, and what their links cost."""

from __future__ import annotations

from tdsl.ir.expr.algebra import substitute
from tdsl.ir.expr.expression import ZERO, Expr, dynamic
from tdsl.ir.mesh import Mesh

_NAME = "chip.number"


def chip_among(chips: int) -> Expr:
    return dynamic(_NAME, 0, chips)


def is_chip(name: Expr) -> bool:
    return name.op == "symbol" and name.name == _NAME


def chip_offset(position: Expr) -> Expr:
    """The part of an index that says where a chip's own share starts."""
    chip = next(filter(is_chip, position.free), None)
    return ZERO if chip is None else position - substitute(position, {chip: ZERO})


def exchange_seconds(received: float, mesh: Mesh) -> float:
    """For each chip to get so many bytes from the others, both ways round the ring."""
    rate = min(mesh.chips - 1, 2) * mesh.link_gb_per_second * 1e9
    return received / rate + mesh.chips // 2 * mesh.hop_seconds
