"""The graph, the loops, and the expression language that both are written in."""

from tdsl.ir import expr as expr  # first, because it closes an import cycle with `algebra`
