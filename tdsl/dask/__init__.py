"""Ops on Dask arrays. This is imported only once an op meets one.

The op is traced once, for the whole shapes. `axes` finds what can stay in chunks, `stages` cuts
the graph into Dask layers, and `blocks` turns a part of the graph into an op on one block.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np

from tdsl.dask.stages import lazy_results
from tdsl.ir.errors import WriteError
from tdsl.ir.expr.expression import constant
from tdsl.ir.graph.nodes import Graph
from tdsl.ir.specs import TensorSpec
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.tracing import Slot
from tdsl.passes.simplify import expand_composites
from tdsl.pipeline import Compilation
from tdsl.runtime.cpu import host

if TYPE_CHECKING:
    from tdsl.runtime.executor import Executor


def call_lazily(executor: Executor, out: Any, given: Sequence[Any]) -> Any:
    """What the op returns, with a lazy Dask array for each array."""
    if out is not None:
        raise WriteError(
            f"{executor.name}: out= does not go with Dask arrays; use dask.array.store"
        )
    graph, structure, arrays = executor.recorder.retrying(given, lambda: _trace(executor, given))
    if graph.updates:
        raise WriteError(
            f"{executor.name} updates {graph.updates[0].argument.name}, which a lazy call on Dask "
            "arrays cannot do; copy() it in the op and return the copy"
        )
    results = lazy_results(graph, arrays, executor.recorder.options)
    return nested.map_leaves(lambda x: results[x.position] if type(x) is Slot else x, structure)


def _trace(executor: Executor, given: Sequence[Any]) -> tuple[Graph, Any, list[Any]]:
    """A legalized graph without symbols, how its results nest, and the array for each argument."""
    leaves = executor.convert(given)[1]
    arrays = [
        original if isinstance(original, da.Array) else leaf
        for original, leaf in zip(given, leaves, strict=True)
        if isinstance(leaf, np.ndarray | TensorSpec)
    ]
    specs = [TensorSpec(x.shape, x.dtype) if isinstance(x, np.ndarray) else x for x in leaves]
    with host.compiling():
        recording, context = executor.record(specs)
        sizes = context.sizes
        sizes.replacements = {name: constant(n, name.dtype) for name, n in sizes.hints.items()}
        graph = Compilation(recording.traced.graph, context).after("legalized")[0]
        return expand_composites(graph, sizes), recording.traced.structure, arrays
