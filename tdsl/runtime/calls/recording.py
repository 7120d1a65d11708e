"""Tracing an op's function for the leaves of a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tdsl.ir.device import Device
from tdsl.ir.errors import TraceError
from tdsl.ir.records import record
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.context import current
from tdsl.lang.tracer.tracing import Traced, trace
from tdsl.runtime.calls import arguments
from tdsl.runtime.calls.parameters import Parameters
from tdsl.runtime.calls.signature import ArrayLeaf, FixedLeaf, Signature, nesting_of
from tdsl.runtime.calls.watches import Watch, find_watches
from tdsl.schedule.options import Schedule

T = TypeVar("T")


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
    watches: Sequence[Watch]

    @property
    def written(self) -> list[int]:
        updated = {update.argument for update in self.traced.graph.updates}
        leaves = enumerate(self.signature.leaves)
        return [n for n, leaf in leaves if isinstance(leaf, ArrayLeaf) and leaf.node in updated]


class Recorder:
    """The function of one op. It knows nothing of targets or machine code."""

    def __init__(self, function: Callable[..., Any], name: str, options: Options) -> None:
        self.function, self.name, self.options = function, name, options
        self.parameters = Parameters(function, name)
        self._pins = False

    def names(self, leaves: Sequence[Any]) -> list[str]:
        nesting = nesting_of(leaves[0])
        row_length = len(leaves) - 1 if nesting is None else len(nesting)
        return arguments.leaf_names(nesting, self.parameters.names(row_length))

    def owners(self, leaves: Sequence[Any]) -> list[str]:
        """What an error calls each leaf."""
        return [f"{self.name}: {name}" for name in self.names(leaves)]

    def pinned(self, given: Sequence[Any]) -> Sequence[Any]:
        return list(map(arguments.pinned, given)) if self._pins else given

    def retrying(self, given: Sequence[Any], attempt: Callable[[], T]) -> T:
        """A trace that fails may do better with the values of NumPy scalars and lists."""
        try:
            return attempt()
        except TraceError:
            if self._pins or all(arguments.pinned(value) is value for value in given):
                raise
        self._pins = True
        return attempt()

    def record(self, leaves: Sequence[Any], threads: int) -> Recording:
        signature = Signature(leaves, self.names(leaves), threads)
        fixed = [leaf.value for leaf in signature.leaves[1:] if isinstance(leaf, FixedLeaf)]
        watches = find_watches(self.function, fixed)
        stand_ins = [nesting_of(leaves[0]), *signature.stand_ins()[1:]]
        stand_ins = [s.value if type(s) is arguments.Pinned else s for s in stand_ins]
        args, kwargs = self.parameters.spread(arguments.unflatten(stand_ins))
        sizes, promotion = signature.sizes, self.options.promotion
        traced = trace(self.function, args, kwargs, sizes, name=self.name, promotion=promotion)
        # What the function itself rebinds, such as a counter, would otherwise never hold.
        return Recording(signature, traced, [w for w in watches if w.holds()])

    def inline(self, out: Any, row: Sequence[Any]) -> Any:
        """A call from inside another op's trace."""
        args, kwargs = self.parameters.spread(row)
        outer = current()
        promotion, outer.promotion = outer.promotion, self.options.promotion
        try:
            result = self.function(*args, **kwargs)
        finally:
            outer.promotion = promotion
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
