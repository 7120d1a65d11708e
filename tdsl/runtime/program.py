"""A compiled program, to call and to look into."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tdsl.ir.dtypes import INDEX
from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.ir.expr.algebra import substitute
from tdsl.ir.expr.expression import Expr, constant
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import Source, foreign_name
from tdsl.ir.graph.regions import all_nodes
from tdsl.ir.specs import TensorSpec, is_plain
from tdsl.lang.state.tracing import Traced
from tdsl.passes.formats import result_formats
from tdsl.pipeline import STAGES
from tdsl.runtime import host
from tdsl.runtime.calls import arguments
from tdsl.runtime.calls.signature import stored_specs
from tdsl.runtime.dispatch import Dispatcher
from tdsl.runtime.tiled.device_tensor import DeviceTensor, check_spec
from tdsl.schedule.context import Context
from tdsl.schedule.estimate import Estimate, estimate
from tdsl.schedule.text import KernelInfo, describe_kernels

if TYPE_CHECKING:
    from tdsl.inspector import Profile, Summary


def result_specs(traced: Traced, sizes: Sizes) -> tuple[TensorSpec, ...]:
    """Extents are numbers, except where they depend on the names in a TensorSpec."""
    graph = traced.graph
    known = {
        name: constant(hint)
        for name, hint in sizes.hints.items()
        if name.dtype is INDEX and name not in sizes.assumed
    }

    def extent(expr: Expr) -> int | str:
        expr = substitute(sizes.resolve(expr), known)
        is_known = sizes.assumed.isdisjoint(expr.free) and not expr.is_dynamic
        return int(sizes.hint(expr)) if is_known else str(expr)

    formats = result_formats(graph) or [TensorSpec((), n.dtype.numpy) for n in graph.results]
    pairs = list(zip(formats, graph.results, strict=True))[: traced.returned_count]
    return tuple(replace(spec, shape=tuple(map(extent, node.shape))) for spec, node in pairs)


class Program:
    """An op compiled for certain arguments, by `Op.compile`. Call it as you would the op."""

    stages = STAGES
    """The names that `ir` takes, in the order of the passes."""

    output_specs: tuple[TensorSpec, ...]
    """The shape and dtype of each result."""

    _bound: tuple[Any, ...] = ()  # the instance, if the op is a method

    def __init__(
        self, entry: Callable[..., Any], dispatcher: Dispatcher, row: Sequence[Any]
    ) -> None:
        self._entry, self._dispatcher, self._name = entry, dispatcher, dispatcher.recorder.name
        parts = self._named(row)
        self._parts = parts.keys()
        with host.compiling():
            recording, context, given = dispatcher.record(row)
            self._hints = context.sizes.hints
            self.output_specs = result_specs(recording.traced, context.sizes)
            self._variant = dispatcher.variant_for(recording, context, given, row)
            self._compilation = self._variant.compilation
        names, leaves = recording.signature.names, self._converted(given)
        self._specs = {
            name: spec or TensorSpec(leaf.shape, leaf.dtype)
            for name, leaf, spec in zip(names, leaves, stored_specs(leaves), strict=True)
            if isinstance(leaf, np.ndarray | TensorSpec)
        }
        shapes = {name: getattr(each, "shape", ()) for name, each in parts.items()}
        self._arrays = [name for name in parts if name in self._specs or shapes[name]]
        self._captured = {
            name: leaf
            for name, leaf in zip(names, given, strict=True)
            if name in self._specs and name not in parts
        }

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._checked(args, kwargs)
        return self._entry(*self._bound, *args, **kwargs)

    def _named(self, row: Sequence[Any]) -> dict[str, Any]:
        names = self._dispatcher.recorder.parameters.names(len(row))
        pairs = zip(row, names, strict=True)
        return dict(part for pair in pairs for part in arguments.named_parts(*pair))

    def _converted(self, given: Sequence[Any]) -> list[Any]:
        return self._dispatcher.convert(given, self._dispatcher.executor().owners(self._variant))

    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The row of a call, whose arrays must be what the program was compiled for."""
        _, row = self._dispatcher.recorder.parameters.row(*self._bound, *args, **kwargs)
        parts, named = self._named(row), dict[str, int]()
        # A function that stores things may well change how its arguments nest.
        if parts.keys() != self._parts and not self._variant.recording.traced.has_stores:
            raise ShapeError(f"{self!r} got arguments of another number or nesting")
        for name, spec in self._specs.items():
            if name in parts:
                self._check(parts[name], spec, f"{self._name}: {name}", named)
        return row

    def _check(self, value: Any, spec: TensorSpec, owner: str, named: dict[str, int]) -> None:
        remedy = "call the op itself, or compile it for these arguments"
        if type(value) is DeviceTensor or not is_plain(spec):
            array: Any = value
            check_spec(value, spec, owner)
        else:
            as_array = self._dispatcher.executor().as_array
            array = value if type(value) is np.ndarray else as_array(value, owner)
            if not isinstance(array, np.ndarray):
                raise DTypeError(f"{owner} is a {type(value).__name__}, not {spec}; {remedy}")
            if array.dtype != spec.dtype and array.dtype.newbyteorder("=") != spec.dtype:
                raise DTypeError(f"{owner} has dtype {array.dtype}, not {spec.dtype}; {remedy}")
        if array.shape == spec.shape:
            return
        pairs = zip(spec.shape, array.shape, strict=False)
        wanted = tuple(named.setdefault(e, n) if isinstance(e, str) else e for e, n in pairs)
        if array.shape != wanted or len(array.shape) != spec.ndim:
            known = "".join(f", {name} = {n}" for name, n in named.items() if name in spec.shape)
            raise ShapeError(f"{owner} has shape {array.shape}, not {spec.shape}{known}; {remedy}")

    def ir(self, stage: str) -> str:
        """One of `stages` as text: the very IR that the next pass consumed."""
        with host.compiling():
            return self._compilation.text(stage)

    @cached_property
    def kernels(self) -> tuple[KernelInfo, ...]:
        """One entry for each launch, in order."""
        with host.compiling():
            return describe_kernels(*self._plan())

    @cached_property
    def library_calls(self) -> tuple[str, ...]:
        """The name of each call, in order, that runs code which is not tdsl's own."""
        return tuple(name for name, _ in self._calls())

    def _calls(self) -> list[tuple[str, Source | None]]:
        with host.compiling():
            nodes = all_nodes(self._compilation.after("legalized")[0].nodes)
        return [(name, node.source) for node in nodes if (name := foreign_name(node))]

    def estimate(self) -> Estimate:
        """What a cost model predicts: `seconds`, `bound`, `dram_bytes`, `noc_bytes` and `flops`.

        Its `kernels` gives the same for each launch.
        """
        with host.compiling():
            return estimate(*self._plan())

    def report(self) -> str:
        """For each kernel: its source lines, refused fusions, tiles, cores, scratch and cost."""
        from tdsl import inspector

        return inspector.format_report(self._summary())

    def diff(self, before: str, after: str) -> str:
        """What changed from one of `stages` to another, as a unified diff."""
        from tdsl import inspector

        return inspector.format_diff(self.ir(before), self.ir(after), before, after)

    def show(self, stage: str | None = None, *, since: str | None = None) -> None:
        """Print the report, a stage, or the changes to a stage `since` another, in colour."""
        from tdsl import inspector

        if since is not None:
            inspector.show(self.diff(since, stage or STAGES[-1]), "diff")
        else:
            inspector.show(self.report() if stage is None else self.ir(stage), stage or "report")

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Run for about 0.2 s on these arguments, which stay as they are, and time each kernel."""
        from tdsl import inspector

        row = self._checked(args, kwargs)
        # Other sizes or strides may run other code, and do another amount of work.
        actual = Program(self._entry, self._dispatcher, row)
        leaves = actual._converted([None, *actual._variant.recording.traced.script.gather(row)])
        if any(isinstance(leaf, TensorSpec) for leaf in leaves):
            raise TraceError(f"{self._name}: profile needs arrays, and not a TensorSpec")
        return inspector.profile(actual._summary(), actual._variant, leaves)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write what a notebook shows, with nothing left out, as one self-contained file."""
        from tdsl import inspector

        page = inspector.format_document(self._summary(), self._texts())
        with open(path, "w", encoding="utf-8", errors="replace") as file:
            file.write(page)

    def to_tt_lang(self) -> str:
        """The plan for a modeled device, as the source of a module in Tenstorrent's TT-Lang.

        Its `run(device, *tensors)` takes tiled ttnn tensors, and returns a tuple of them.
        """
        from tdsl import tt_lang

        inputs: dict[str, Any] = dict.fromkeys(self._specs)
        for name, leaf in self._captured.items():
            inputs[name] = leaf.numpy() if type(leaf) is DeviceTensor else leaf
        with host.compiling():
            fused = self._compilation.after("fused")[0]
            return tt_lang.format_module(fused, *self._plan(), inputs, self._arrays)

    def _repr_html_(self) -> str:
        from tdsl import inspector

        return inspector.format_fragment(self._summary(), self._texts())

    def _texts(self) -> dict[str, str]:
        return {stage: self.ir(stage) for stage in STAGES}

    def _summary(self) -> Summary:
        from tdsl import inspector

        with host.compiling():
            summary = inspector.summarize(self._specs, self.output_specs, *self._plan())
        return replace(summary, calls=tuple(self._calls()))

    def _plan(self) -> tuple[Any, Context]:
        """The code may have been planned for other sizes, so the context gets this program's."""
        plan, context = self._compilation.after("scheduled")
        sizes = context.sizes.copy()
        sizes.hints |= self._hints
        return plan, replace(context, sizes=sizes)

    def __repr__(self) -> str:
        specs = ", ".join(f"{spec.dtype}{list(spec.shape)}" for spec in self._specs.values())
        return f"<Program {self._name}({specs})>"
