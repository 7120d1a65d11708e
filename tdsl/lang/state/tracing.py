"""Tracing a Python function for one call: its graph, and the script that goes around it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from tdsl.ir.errors import Error, TraceError
from tdsl.ir.graph.nodes import Graph, Source
from tdsl.ir.records import record
from tdsl.lang.control.carrying import DRAWS_ON_DATA
from tdsl.lang.control.regions import require_copies_unchanged
from tdsl.lang.numpy.constants import is_evaluable, value_of
from tdsl.lang.state.arrays import Retrace
from tdsl.lang.state.guards import Memory
from tdsl.lang.state.outside import Inputs, Outside
from tdsl.lang.state.replay import Replay
from tdsl.lang.state.script import Path, Script
from tdsl.lang.tracer.context import Trace, located, user_source
from tdsl.lang.tracer.tensor import Tensor
from tdsl.lang.tracer.tracing import Slot, graph_of, recording
from tdsl.lang.tracer.unrolling import Unroll, loops_to_unroll

AnyInputs = TypeVar("AnyInputs", bound=Inputs)


class Parameters(Protocol):
    """How a row of values stands for a function's arguments."""

    @property
    def is_variadic(self) -> bool: ...
    def names(self, length: int) -> list[str]: ...
    def spread(self, row: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]: ...


@record
class Traced:
    graph: Graph
    script: Script
    structure: Any  # what a launch gives: a Slot, a tuple of them, or None
    returned_count: int  # the first results are those that the function returns
    keys: tuple[Any, ...] | None  # if it returns a dict
    has_stores: bool


def trace(
    function: Callable[..., Any],
    row: Sequence[Any],
    new_inputs: Callable[[], AnyInputs],
    *,
    parameters: Parameters,
    memory: Memory,
    name: str,
    promotion: str,
    unrolls: bool = False,
) -> tuple[Traced, AnyInputs]:
    """Nothing outside has changed when this returns, so a trace can be thrown away.

    If it `unrolls`, every loop runs as Python that can.
    """
    plain = getattr(function, "__func__", getattr(function, "func", function))
    module = getattr(plain, "__globals__", {}).get("__name__", "")
    unrolled: set[Source] = set()
    reads_contents = False
    while True:
        inputs, script = new_inputs(), Script(len(row))
        script.is_variadic = parameters.is_variadic
        with recording(inputs.sizes, promotion) as current:
            current.outside = Outside(inputs, memory, script, str(module).partition(".")[0])
            current.unrolled = None if unrolls else unrolled
            current.read_contents = value_of if reads_contents else None
            try:
                return _record(current, function, row, parameters, name), inputs
            except Retrace:
                pass
            except Unroll as again:
                if current.must_unroll(again.site):
                    raise located(
                        TraceError(DRAWS_ON_DATA.format("a random number")), again.site
                    ) from None
                unrolled.add(again.site)
            except Exception:
                # Python may have wanted a value that a loop or a captured array could give it.
                if loops := loops_to_unroll(current) - unrolled:
                    unrolled |= loops
                elif reads_contents or current.needed is None or not _could_read(current):
                    raise
                else:
                    reads_contents = True
            finally:
                current.outside.close()
                current.outside = None


def _could_read(current: Trace) -> bool:
    """Whether some dynamic number comes from nothing but numbers and captured arrays."""
    nodes = [each.node for each in current.origins.values() if each.node is not None]
    return any(is_evaluable(Tensor(node)) for node in nodes)


def _record(
    current: Trace, function: Any, row: Sequence[Any], parameters: Parameters, name: str
) -> Traced:
    outside, script = current.outside, current.outside.script
    places = zip(script.parameters, parameters.names(len(row)), strict=True)
    loaded = [
        outside.load(x, Path(*place, "argument")) for x, place in zip(row, places, strict=True)
    ]
    args, kwargs = parameters.spread(loaded)
    returned = outside.followed(function)(*args, **kwargs)
    current.raise_swallowed()
    current.needed = None
    try:
        require_copies_unchanged()
        updated = outside.arrays.updated()
        outside.guard_distinct()
        replay = Replay(outside, returned)
        arguments = tuple(outside.arrays.inputs)
        graph = graph_of(name, arguments, replay.results, [(x.node, x.tensor) for x in updated])
    except Error as error:  # the function has returned, so it is the place to point at
        code = getattr(getattr(function, "__func__", function), "__code__", None)
        raise located(
            error, Source(code.co_filename, code.co_firstlineno) if code else user_source()
        ) from None
    structure = replay.structure
    keys = tuple(structure) if type(structure) is dict else None
    if not script.is_empty:
        structure = tuple(map(Slot, range(len(graph.results))))
    return Traced(graph, script, structure, replay.returned_count, keys, replay.has_stores)
