"""From the graph that Dynamo captured to a function that runs it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

import tdsl
from tdsl.ir.specs import format_named
from tdsl.pytorch.decompositions import decompositions, keep_meta_attention, mark_fresh_draws
from tdsl.pytorch.formats import Formats
from tdsl.pytorch.modeled import ModeledSegment
from tdsl.pytorch.partition import Partition
from tdsl.pytorch.segments import Segment
from tdsl.pytorch.tensors import value_of
from tdsl.pytorch.updates import update_early
from tdsl.schedule.targets import target_for

_DEFAULTS = {"device": "cpu", "fallback": True} | dict.fromkeys(
    ["weights", "activations", "fidelity", "schedule"]
)


class FallbackWarning(UserWarning):
    """Names the operators of a graph that run in PyTorch."""


class UnsupportedError(tdsl.Error, NotImplementedError):
    """A graph has operators that tdsl lacks, and `options={"fallback": False}` was given."""


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="tdsl", options=...)` calls for each graph.

    The options are `device`, `fidelity` and `schedule`, as for `tdsl.op`; `fallback`, which if
    False makes an unsupported operator an error; and on a modeled device the formats of the
    `weights` and the `activations`. All of `torch.compile`'s modes give the same code.
    """
    settings: dict[str, Any] = {**_DEFAULTS, **(options or {})}
    if unknown := sorted(settings.keys() - _DEFAULTS.keys()):
        raise tdsl.OptionError(f"unknown options {unknown}; tdsl takes {', '.join(_DEFAULTS)}")
    device = settings["device"]
    is_modeled = target_for(tdsl.Device.named(device)).is_modeled
    weights, activations = (format_named(key, settings[key]) for key in ("weights", "activations"))
    if (weights or activations) and not is_modeled:
        raise tdsl.ScheduleError("weights= and activations= need a modeled device as device=")
    shared = {key: settings[key] for key in ("device", "fidelity", "schedule")}
    shared["default_float"] = torch.get_default_dtype()  # Dynamo compiles again if it changes
    reported: set[str] = set()

    def report(lacking: Sequence[str]) -> None:
        names = ", ".join(each for each in lacking if each not in reported)
        if names and not settings["fallback"]:
            raise UnsupportedError(
                f'tdsl cannot compile {names}. Without options={{"fallback": False}}, what it '
                "cannot compile runs in PyTorch"
            )
        if names:
            message = f"tdsl cannot compile these operators, so they run in PyTorch: {names}"
            warnings.warn(message, FallbackWarning, stacklevel=1)
        reported.update(lacking)

    def split(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        if weights or activations:
            raise UnsupportedError(
                "weights= and activations= are for inference; call the model under torch.no_grad()"
            )
        # Both directions at once: one warning, and no error half way through a step.
        graphs = min_cut_rematerialization_partition(joint, *args, **kwargs)
        report(
            list(
                dict.fromkeys(
                    name for each in graphs for name in Partition(each, is_modeled).lacking
                )
            )
        )
        return graphs

    def compile_graph(
        name: str, graph: GraphModule, inputs: Sequence[Any], keeps_results: bool = True
    ) -> Any:
        update_early(graph.graph, keeps_results)
        formats = Formats(graph.graph, example_inputs, weights, activations) if is_modeled else None
        partition = Partition(graph, is_modeled, formats.matrices if formats else ())
        report(partition.lacking)
        kind = functools.partial(ModeledSegment, formats=formats) if formats else Segment
        built = partition.build(
            functools.partial(kind, name, routines=partition.routines, **shared)
        )
        _resolve_gradients(built)
        return make_boxed_func(built.forward)

    compile_both = aot_autograd(
        inference_compiler=functools.partial(compile_graph, "forward", keeps_results=False),
        fw_compiler=functools.partial(compile_graph, "forward"),
        bw_compiler=functools.partial(compile_graph, "backward"),
        partition_fn=split,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    mark_fresh_draws(module)
    if is_modeled:
        keep_meta_attention(module)
    return compile_both(module, example_inputs)


def _resolve_gradients(module: GraphModule) -> None:
    """No guard says whether a gradient arrives as a lazy conjugate or negation."""
    for node in module.graph.find_nodes(op="placeholder"):
        if node.name.startswith("tangents") and isinstance(value_of(node), torch.Tensor):
            with module.graph.inserting_after(module.graph.find_nodes(op="placeholder")[-1]):
                resolved = module.graph.call_function(_resolved)
            node.replace_all_uses_with(resolved)
            resolved.args = (node,)
    module.recompile()


def _resolved(x: torch.Tensor) -> torch.Tensor:
    return x.resolve_conj().resolve_neg()
