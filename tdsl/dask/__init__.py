"""Ops on Dask arrays. This is imported only once an op meets one.

The op is traced once, for the whole shapes. `axes` finds what can stay in chunks, `stages` cuts
the graph into Dask layers, and `blocks` turns a part of the graph into an op on one block.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import dask.array as da

from tdsl.dask.stages import lazy_results
from tdsl.ir.errors import TraceError, WriteError
from tdsl.ir.expr.expression import constant
from tdsl.ir.graph.nodes import Assert, Bind, Branch, Loop
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.context import located
from tdsl.passes.simplify import expand_composites
from tdsl.pipeline import Compilation
from tdsl.runtime.calls.arguments import as_array, cleaned
from tdsl.runtime.calls.signature import ArrayLeaf

if TYPE_CHECKING:
    from tdsl.runtime.calls.recording import Recorder, Recording
    from tdsl.schedule.context import Context


def lazy_launch(recorder: Recorder, recording: Recording, context: Context, out: Any) -> Any:
    """What stands for the launcher in one call. It gives a lazy Dask array for each result."""
    if out is not None:
        raise WriteError(
            f"{recorder.name}: out= does not go with Dask arrays; use dask.array.store"
        )
    sizes = context.sizes
    sizes.replacements = {name: constant(n, name.dtype) for name, n in sizes.hints.items()}
    graph = Compilation(recording.traced.graph, context).after("legalized")[0]
    graph = expand_composites(graph, sizes)
    for node in graph.nodes:
        if isinstance(node, Loop | Branch | Bind | Assert):
            message = "a loop, a branch or an index that depends on data does not go with Dask"
            raise located(TraceError(f"{message} arrays; use the op in map_blocks"), node.source)
    if graph.updates:
        raise WriteError(
            f"{recorder.name} updates {graph.updates[0].argument.name}, which a lazy call on Dask "
            "arrays cannot do; copy() it in the op and return the copy"
        )

    def launch(variants: None, out: None, *given: Any) -> Any:
        leaves = zip(given, recording.signature.leaves, recording.signature.names, strict=True)
        arrays = [
            value if isinstance(value, da.Array) else cleaned(as_array(value, name), name)
            for value, leaf, name in leaves
            if isinstance(leaf, ArrayLeaf)
        ]
        results, structure = (
            lazy_results(graph, arrays, recorder.options),
            recording.traced.structure,
        )
        return nested.map_leaves(lambda slot: slot and results[slot.position], structure)

    return launch
