"""Calls whose gradient is asked for later: by the function that `vjp` returns, or by PyTorch.

Such a call keeps only its inputs, the hidden ones too. The way back is an op of its own, which
computes again what it needs of the call, so the function's effects happen once.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tdsl.ir.graph.nodes import Graph, Node
from tdsl.lang.tracer.context import current
from tdsl.lang.tracer.tensor import Tensor
from tdsl.lang.transforms import calls, derivatives, trees
from tdsl.lang.transforms.rules import derive
from tdsl.lang.transforms.saved import Replayed, Saved
from tdsl.passes.transforms.markers import without_markers
from tdsl.runtime.cache.variants import Variant
from tdsl.runtime.calls import torch_tensors
from tdsl.runtime.calls.parameters import wrapping
from tdsl.runtime.calls.recording import Options, Recording
from tdsl.runtime.calls.signature import ArrayLeaf, NumberLeaf
from tdsl.runtime.dispatch import Dispatcher
from tdsl.runtime.op import Op

_SAVED: weakref.WeakKeyDictionary[Graph, Saved] = weakref.WeakKeyDictionary()


def save(inputs: Sequence[Node] = (), outputs: Sequence[Node] = ()) -> None:
    """Have the trace that is under way keep its graph as it is before its markers go."""
    sizes = calls.builder().sizes

    def finish(graph: Graph) -> Graph:
        plain = without_markers(graph)
        _SAVED[plain] = Saved(graph, sizes.copy(), inputs, outputs)
        return plain

    current().finish, current().derive = finish, derive


class Backward:
    """The way back from the calls of one trace."""

    def __init__(self, recording: Recording, options: Options, name: str) -> None:
        self.saved = _SAVED[recording.traced.graph]
        self.names: dict[int, Any] = {
            k: leaf.node if isinstance(leaf, ArrayLeaf) else leaf.symbol
            for k, leaf in enumerate(recording.signature.leaves)
            if isinstance(leaf, ArrayLeaf | NumberLeaf)
        }

        def function(pull: Callable[..., Any], leaves: Any, *rest: Any) -> Any:
            given = dict(zip(self.names.values(), leaves, strict=True))
            return pull(self, Replayed(self.saved, given), *rest)

        function.__name__ = function.__qualname__ = f"backward_{name}"
        self._op = Op(function, options)

    def __call__(self, pull: Callable[..., Any], given: Sequence[Any], *rest: Any) -> Any:
        """`pull` is traced, with this object, the replayed call and `rest`."""
        return self._op(pull, tuple(given[k] for k in self.names), *rest)


class Saving(Dispatcher):
    """An op whose function calls `save`. It launches one variant at a time, to know which ran."""

    def __init__(self, function: Callable[..., Any], name: str, options: Options) -> None:
        super().__init__(function, name, options)
        self._backward: weakref.WeakKeyDictionary[Graph, Backward] = weakref.WeakKeyDictionary()

    def backward(self, variant: Variant) -> Backward:
        recording, recorder = variant.recording, self.recorder
        if (graph := recording.traced.graph) not in self._backward:
            self._backward[graph] = Backward(recording, recorder.options, recorder.name)
        return self._backward[graph]

    def launch(self, variants: list[Any], out: Any, *given: Any) -> Any:
        results = (self.launch_saving(each, out, given) for each in variants)
        return next((each for each in results if each is not NotImplemented), NotImplemented)

    def launch_saving(self, variant: Variant, out: Any, given: Sequence[Any]) -> Any:
        raise NotImplementedError


def copied(leaf: Any) -> Any:
    if torch_tensors.is_tensor(leaf):
        return leaf.clone()
    return np.array(leaf) if isinstance(leaf, np.ndarray | list) else leaf


class Vjp(Saving):
    """`tdsl.vjp` outside an op."""

    def __init__(self, name: str, f: Any, inner: Any, has_aux: bool, options: Options) -> None:
        def forward(primals: Any, _: Any) -> Any:
            traced = derivatives.TracedCall(
                "vjp", f, primals, {}, tuple(range(len(primals))), has_aux
            )
            save(traced.inputs, traced.outputs)
            return traced.result, *([traced.aux] if has_aux else [])

        super().__init__(wrapping(inner, name, forward, has_parameters=False), name, options)
        self._last = threading.local()

    def launch_saving(self, variant: Variant, out: Any, given: Sequence[Any]) -> Any:
        kept = list(map(copied, given))
        result = Dispatcher.launch(self, [variant], out, *given)
        self._last.call = self.backward(variant), kept
        return result

    def __call__(self, *primals: Any) -> tuple[Any, ...]:
        value, *aux = self.call(None, *primals, None)
        (backward, kept), self._last.call = self._last.call, None
        return value, lambda cotangent: backward(_pull, kept, cotangent, value, primals), *aux


def _pull(backward: Backward, call: Replayed, cotangent: Any, value: Any, primals: Any) -> Any:
    """Only the nesting of `value` and `primals` is used."""
    inputs, outputs = backward.saved.inputs, backward.saved.outputs
    given = calls.matching(cotangent, value, [call.copier[x] for x in outputs], "vjp: a cotangent")
    found = call.gradients(inputs, outputs, given)
    return trees.with_arrays(primals, [Tensor(each).copy("C") for each in found])
