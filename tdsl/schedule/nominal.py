"""One plan for a whole class of sizes, where an extent keeps changing and a compile takes long.

Each of a model's hundreds of choices has its own threshold, so a growing sequence would cross one
every few calls. Most are choices of what to fuse, which no single kernel could make for itself.
"""

from __future__ import annotations

from tdsl.ir.expr.expression import Expr, constant
from tdsl.ir.expr.index import product
from tdsl.ir.graph.nodes import Graph, Matmul
from tdsl.ir.graph.regions import all_nodes
from tdsl.schedule.context import Context


def choose_nominal_sizes(graph: Graph, context: Context) -> None:
    """The class is guarded, so a result still depends on the arguments and on no earlier call."""
    sizes, tuning = context.sizes, context.tuning
    if not sizes.varying or len(nodes := list(all_nodes(graph.nodes))) <= tuning.quick_nodes:
        return
    shapes = dict.fromkeys(
        (*node.shape, node.inputs[0].shape[-1]) if isinstance(node, Matmul) else node.shape
        for node in nodes
    )
    varying = {name for each in sizes.varying for name in sizes.resolve(each).free}
    largest: dict[Expr, Expr] = {}
    for points in sorted((sizes.resolve(product(shape)) for shape in shapes), key=sizes.hint):
        largest |= dict.fromkeys(varying & points.free, points)
    price = max(len(nodes) * tuning.points_per_node, tuning.small_work)
    for name in sorted(largest, key=lambda each: each.name):
        # A few rows of much work, such as a small batch, need other kernels than many do.
        if sizes.decide((name <= tuning.short_axis) & (largest[name] >= price)):
            continue
        nominal = tuning.size_class
        while not sizes.decide(name <= nominal * tuning.short_axis):
            nominal *= tuning.size_class
        sizes.nominal[name] = constant(nominal)
