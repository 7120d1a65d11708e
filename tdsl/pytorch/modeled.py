"""A segment for a modeled device: its tensors have the formats asked for, and may have no data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

import tdsl
from tdsl.ir.specs import block_float
from tdsl.lang.tracer import nested
from tdsl.pytorch.formats import Formats, factors_of, is_float
from tdsl.pytorch.segments import Segment, lower
from tdsl.pytorch.tensors import DTYPES, value_of
from tdsl.pytorch.updates import is_view
from tdsl.runtime.calls.torch_tensors import to_array

aten = torch.ops.aten
_PRODUCTS = (aten.bmm.default, aten._scaled_dot_product_flash_attention_for_cpu.default)


class ModeledSegment(Segment):
    def __init__(self, *args: Any, formats: Formats, **options: Any) -> None:
        super().__init__(*args, **options)
        self._formats, self._device = formats, options["device"]
        held = "bfloat16" if block_float(formats.activations) else formats.activations
        self._held = held and getattr(torch, held)
        self._stored: dict[Node, tuple[Any, Any, Any]] = {}
        examples = nested.leaves([value_of(each) for each in (*self._inputs, *self._nodes)])
        self._is_meta = any(isinstance(x, torch.Tensor) and x.is_meta for x in examples)

    def __call__(self, *given: Any) -> list[torch.Tensor]:
        if self._is_meta:
            specs = self._record(self._arguments(given)).output_specs
            results = [
                torch.empty(spec.shape, device="meta").permute(axes)
                for spec, axes in zip(specs, self._inverse_orders, strict=True)
            ]
        else:
            results = super().__call__(*given)
        return [x.to(value_of(node).dtype) for x, node in zip(results, self._outputs, strict=True)]

    def _arguments(self, given: Sequence[Any]) -> list[Any]:
        triples = zip(self._inputs, given, self._borrowers, strict=True)
        return [self._argument(*each) for each in triples]

    def _argument(self, node: Node, x: Any, borrow: Any) -> Any:
        formats = self._formats
        is_matrix, is_narrow = node in formats.matrices, node in formats.narrow
        if not isinstance(x, torch.Tensor):
            return x
        if self._is_meta:
            if is_matrix:
                return tdsl.TensorSpec(tuple(_as_matrix(x).shape), formats.weights, "tile")
            return tdsl.TensorSpec(tuple(x.shape), DTYPES[self._held if is_narrow else x.dtype])
        if not (is_matrix or (is_narrow and node in formats.parameters)):
            return borrow(x)
        # The storage is held, so that no other tensor can come to have its address.
        state = x.data_ptr(), x.shape, x.stride(), None if x.is_inference() else x._version
        if node not in self._stored or self._stored[node][0] != state:
            array: Any = to_array(_as_matrix(x) if is_matrix else x.to(self._held), "a parameter")
            stored = tdsl.to_device(array, self._device, formats.weights) if is_matrix else array
            self._stored[node] = state, stored, x.untyped_storage()
        return self._stored[node][1]

    def _received(self, node: Node, argument: Any) -> Any:
        if node not in self._formats.matrices or len(shape := value_of(node).shape) == 2:
            return argument
        outputs, inputs, *window = map(int, shape)
        return tdsl.moveaxis(argument.reshape(*window, inputs, outputs), (-1, -2), (0, 1))

    def _compute(self, node: Node, values: dict[Node, Any]) -> Any:
        """Arithmetic is in the graph's own dtypes, and its result is rounded."""
        formats, factors = self._formats, factors_of(node)
        is_narrow = node in formats.narrow
        if is_view(node) and node.target is not aten.view.dtype:
            return lower(node, values, keeps_dtype=True)
        operands = {each: values[each] for each in node.all_input_nodes}
        for each, x in operands.items():
            if not is_float(expected := value_of(each)):
                continue
            if not (is_narrow and (factors or node.target in _PRODUCTS)):
                operands[each] = x if each in factors else x.astype(DTYPES[expected.dtype])
            elif each not in formats.matrices:
                has_blocks = each in factors and not formats.matrices.isdisjoint(factors)
                operands[each] = self._rounded(x, has_blocks)
        result = lower(node, operands, keeps_dtype=is_narrow and is_float(value_of(node)))
        if not is_narrow:
            return result
        if is_float(value_of(node)):
            return self._rounded(result)
        return [self._rounded(x) if x.element.is_float else x for x in result]

    def _rounded(self, x: tdsl.Tensor, has_blocks: bool = False) -> tdsl.Tensor:
        if has_blocks and block_float(self._formats.activations):  # along the channels
            return tdsl.moveaxis(tdsl.moveaxis(x, 1, -1).astype(self._formats.activations), -1, 1)
        return x.astype(DTYPES[self._held])


def _as_matrix(weight: torch.Tensor) -> torch.Tensor:
    """A convolution's has a row for each place in the window and each channel, as in TT-NN."""
    return weight if weight.ndim == 2 else weight.movedim((0, 1), (-1, -2)).flatten(0, -2)
