"""Tracing an op's function for a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tdsl.ir.device import Device
from tdsl.ir.errors import TraceError
from tdsl.ir.expr.expression import Expr
from tdsl.ir.graph.nodes import Argument
from tdsl.ir.records import record
from tdsl.ir.specs import TensorSpec
from tdsl.lang.state.guards import Memory
from tdsl.lang.state.tracing import Traced, trace
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.context import current
from tdsl.runtime.calls import arguments
from tdsl.runtime.calls.parameters import Parameters
from tdsl.runtime.calls.signature import ArrayLeaf, Signature, stored_specs
from tdsl.schedule.options import Schedule
from tdsl.schedule.targets import target_for

# From leaves as they were given, and what errors call them, to leaves that kernels can read.
Convert = Callable[[Sequence[Any], Sequence[str]], Sequence[Any]]


@record
class Options:
    device: Device | str
    promotion: str
    schedule: Schedule | None
    fidelity: str | None


@record
class Recording:
    """A trace, and all that it assumed."""

    signature: Signature
    traced: Traced

    @property
    def written(self) -> list[int]:
        updated = {update.argument for update in self.traced.graph.updates}
        leaves = enumerate(self.signature.leaves)
        return [n for n, leaf in leaves if isinstance(leaf, ArrayLeaf) and leaf.node in updated]


class Leaves:
    """Those of the call that is being traced. The trace adds each as it comes upon it."""

    is_array = staticmethod(arguments.is_array_like)

    def __init__(
        self, op: str, row: Sequence[Any], convert: Convert, threads: int, device: Device | str
    ) -> None:
        specs = [each for each in nested.leaves(row) if type(each) is TensorSpec]
        self.signature = Signature(specs, threads)
        self.sizes = self.signature.sizes
        self.given: list[Any] = [None]
        self._op, self._convert, self._device = op, convert, device

    def executor(self) -> str:
        """That of the call's target. A few functions are traced another way for some."""
        is_placed = self.signature.placement is not None
        return "tiled" if is_placed else target_for(Device.named(self._device)).executor

    def array(self, value: Any, name: str, *, is_fixed: bool) -> Argument:
        leaves = self._convert([None, value], [self._op, f"{self._op}: {name}"])
        self.given.append(value)
        node: Argument = self.signature.add(leaves[1], name, stored_specs(leaves)[1], is_fixed).node
        return node

    def number(self, value: int | float, name: str) -> Expr:
        self.given.append(value)
        symbol: Expr = self.signature.add(value, name).symbol
        return symbol

    def fixed(self, value: Any, name: str) -> None:
        self.given.append(value)
        self.signature.add(value, name)


class Recorder:
    """The function of one op. It knows nothing of targets or machine code."""

    def __init__(self, function: Callable[..., Any], name: str, options: Options) -> None:
        self.function, self.name, self.options = function, name, options
        self.parameters = Parameters(function, name)
        self.memory = Memory()

    def record(
        self, row: Sequence[Any], convert: Convert, threads: int, *, unrolls: bool = False
    ) -> tuple[Recording, Any]:
        """A trace, and the leaves of this call as they were given."""
        traced, leaves = trace(
            self.function,
            row,
            lambda: Leaves(self.name, row, convert, threads, self.options.device),
            parameters=self.parameters,
            memory=self.memory,
            name=self.name,
            promotion=self.options.promotion,
            unrolls=unrolls,
        )
        return Recording(leaves.signature, traced), leaves.given

    def inline(self, out: Any, row: Sequence[Any]) -> Any:
        """A call from inside another op's trace."""
        args, kwargs = self.parameters.spread(row)
        with current().promoting(self.options.promotion):
            result = current().outside.followed(self.function)(*args, **kwargs)
        if out is None:
            return result
        targets, values = nested.leaves(out), nested.leaves(result)
        if len(targets) != len(values):
            raise TraceError(
                f"{self.name} has {len(values)} results, but out= holds {len(targets)}"
            )
        for target, value in zip(targets, [value.copy() for value in values], strict=True):
            target[...] = value
        return out
