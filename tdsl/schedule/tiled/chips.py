"""The name by which a stage on a mesh knows the chip that runs it."""

from __future__ import annotations

from tdsl.ir.expr.expression import Expr, dynamic

_NAME = "chip.number"


def chip_among(chips: int) -> Expr:
    return dynamic(_NAME, 0, chips)


def is_chip(name: Expr) -> bool:
    return name.op == "symbol" and name.name == _NAME
