"""Expressions, which extents, indices and scalar arithmetic all share."""

# First, because it closes an import cycle with `algebra`.
from tdsl.ir.expr import expression as expression
