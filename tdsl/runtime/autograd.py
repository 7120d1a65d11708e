"""An op as a node of PyTorch's autograd, for calls in which some tensor requires a gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tdsl.ir.errors import WriteError
from tdsl.ir.graph.nodes import Node
from tdsl.ir.records import record
from tdsl.lang.tracer.tensor import Tensor
from tdsl.lang.transforms import calls
from tdsl.lang.transforms.saved import Replayed
from tdsl.passes.transforms.activity import varying_nodes
from tdsl.passes.transforms.copying import key_of
from tdsl.runtime.backward import Backward, Saving, copied, save
from tdsl.runtime.cache.variants import Variant
from tdsl.runtime.calls.parameters import wrapping
from tdsl.runtime.calls.recording import Recorder
from tdsl.runtime.calls.torch_tensors import is_tensor, requires_gradient
from tdsl.runtime.dispatch import Dispatcher


class Autograd(Saving):
    def __init__(self, recorder: Recorder) -> None:
        def run(args: Any, kwargs: Any) -> Any:
            # Twice, since the way back may be differentiated too.
            with calls.at_order(2):
                save()
                return calls.call(recorder.function, *args, **kwargs)

        super().__init__(
            wrapping(recorder.function, recorder.name, run), recorder.name, recorder.options
        )
        self._varying: dict[tuple[Backward, tuple[int, ...]], Callable[[Node], bool]] = {}

    def convert(self, given: Sequence[Any], owners: Sequence[str]) -> list[Any]:
        return super().convert([x.detach() if is_tensor(x) else x for x in given], owners)

    def launch_saving(self, variant: Variant, out: Any, given: Sequence[Any]) -> Any:
        wanted = tuple(k for k, leaf in enumerate(given) if requires_gradient(leaf))
        if not wanted:
            return NotImplemented
        backward = self.backward(variant)
        if (backward, wanted) not in self._varying:
            nodes = [backward.names[k] for k in wanted if k in backward.names]
            found = varying_nodes(backward.saved.graph.nodes, nodes)
            self._varying[backward, wanted] = lambda node: key_of(node) in found
        varies, name = self._varying[backward, wanted], self.recorder.name
        remedy = "which autograd cannot follow; return the new values, or use torch.no_grad()"
        if out is not None:
            raise WriteError(
                f"{name} is given out= and a tensor that requires a gradient, {remedy}"
            )
        changed = {x.argument for x in backward.saved.graph.updates if varies(x.value)}
        for k in variant.writes.written:
            if k in wanted or (is_tensor(given[k]) and backward.names[k] in changed):
                raise WriteError(f"{name} updates {variant.writes.names[k]} in place, {remedy}")
        call = _Call(self, variant, backward, wanted, varies)
        try:
            results = _Function.apply(call, *given)
        except _DoesNotFit:
            return NotImplemented
        return results if type(variant.recording.traced.structure) is tuple else (*results, None)[0]


class _DoesNotFit(Exception):
    """The variant is not the one for this call."""


@record(eq=False)
class _Call:
    dispatcher: Dispatcher
    variant: Variant
    backward: Backward
    wanted: tuple[int, ...]  # the positions of the leaves that require a gradient
    varies: Callable[[Node], bool]  # with one of those


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Call, *given: Any) -> tuple[Any, ...]:
        # PyTorch notices if a tensor changes before the way back. Other arrays must be copied.
        written = call.variant.writes.written
        kept = [x if is_tensor(x) and k not in written else copied(x) for k, x in enumerate(given)]
        result = Dispatcher.launch(call.dispatcher, [call.variant], None, *given)
        if result is NotImplemented:
            raise _DoesNotFit
        results = result if type(result) is tuple else () if result is None else (result,)
        context.save_for_backward(*[x if is_tensor(x) else None for x in kept])
        context.call, context.others = call, [None if is_tensor(x) else x for x in kept]
        pairs = zip(results, call.backward.saved.graph.results, strict=True)
        context.mark_non_differentiable(*[x for x, node in pairs if not call.varies(node)])
        context.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        pairs = zip(context.saved_tensors, context.others, strict=True)
        given, call = [other if x is None else x for x, other in pairs], context.call
        places = " ".join(map(str, call.wanted))  # as text, which an op takes for a constant
        found = dict(
            zip(call.wanted, call.backward(_pull, given, places, *cotangents), strict=True)
        )
        return None, *map(found.get, range(len(given)))


def _pull(backward: Backward, call: Replayed, places: str, *cotangents: Any) -> tuple[Any, ...]:
    """PyTorch's complex gradients are the conjugates of ours."""
    pairs = zip(backward.saved.graph.results, cotangents, strict=True)
    used = [(node, np.conj(each)) for node, each in pairs if each is not None]
    outputs, given = [node for node, _ in used], [each for _, each in used]
    nodes = calls.matching(given, given, [call.copier[x] for x in outputs], "a gradient")
    inputs = [backward.names[int(k)] for k in places.split()]
    return tuple(np.conj(Tensor(each)) for each in call.gradients(inputs, outputs, nodes))
