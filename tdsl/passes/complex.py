"""Splitting complex tensors into pairs of real ones.

The tracer writes complex arithmetic out, so all that is left here is linear: moving, choosing,
converting and summing. Arguments and results get a last axis of two, as they lie in memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tdsl.ir.dtypes import BOOL, DType
from tdsl.ir.errors import DTypeError
from tdsl.ir.expr.expression import ONE, ZERO, Expr, constant
from tdsl.ir.graph.nodes import (
    Argument,
    Branch,
    Call,
    Graph,
    Iota,
    Loop,
    Map,
    Node,
    Output,
    Reduce,
    Region,
    Reindex,
    Scan,
    Scatter,
    Update,
    axes_of,
)
from tdsl.ir.graph.regions import all_nodes, make_branch, make_loop, regions_of
from tdsl.ir.graph.rewriting import changed

_TWO = constant(2)


def split_complex(graph: Graph) -> Graph:
    """The graph must have been promoted."""
    return _Splitter(graph).graph


def _part_of(value: Expr | None, part: int) -> Expr | None:
    if value is None:
        return None
    return constant((value.value.real, value.value.imag)[part], value.dtype.part)


def _as_complex(array: Any, dtype: DType) -> Any:
    if not dtype.is_complex:
        return array
    is_adjacent = array.strides[-1] == array.itemsize
    return (array if is_adjacent else array.copy()).view(dtype.numpy)[..., 0]


def _as_pairs(array: Any, dtype: DType) -> Any:
    return np.asarray(array, dtype.numpy)[..., None].view(dtype.part.numpy)


class _Splitter:
    def __init__(self, graph: Graph) -> None:
        self.new: dict[Node, tuple[Any, ...]] = {}  # one node, or the real and the imaginary part
        self.in_memory: dict[tuple[Node, ...], Node] = {}  # parts, as one tensor of pairs
        self.positions: dict[Node, list[int]] = {}  # where the values of each loop or branch start
        self.order: list[Node] = []
        self.complex_outputs: dict[Node, dict[int, DType]] = defaultdict(dict)
        for node in all_nodes(graph.nodes):
            if isinstance(node, Output) and node.dtype.is_complex:
                self.complex_outputs[node.inputs[0]][node.position] = node.dtype
        arguments = {each: self._argument(each) for each in graph.arguments}
        for old, new in arguments.items():
            self.new[old] = self._unpacked(new) if old.dtype.is_complex else (new,)
        self._run(graph.nodes[len(arguments) :])
        results = tuple(map(self._packed, graph.results))
        updates = tuple(self._update(each, arguments[each.argument]) for each in graph.updates)
        self.graph = replace(
            graph,
            arguments=tuple(arguments.values()),
            nodes=tuple(self.order),
            results=results,
            updates=updates,
            checks=tuple(replace(c, failed=self.new[c.failed][0]) for c in graph.checks),
            any_order=tuple(k for k in graph.any_order if not graph.results[k].dtype.is_complex),
        )

    def _place(self, node: Any) -> Any:
        self.order.append(node)
        return node

    def _make(self, kind: type[Node], like: Node, **fields: Any) -> Any:
        common: dict[str, Any] = {
            "shape": like.shape,
            "dtype": like.dtype.part,
            "source": like.source,
        }
        return self._place(kind(**common | fields))

    def _map(self, op: str, dtype: DType, *inputs: Node) -> Any:
        compute = tuple(each.dtype for each in inputs)
        return self._make(Map, inputs[0], op=op, dtype=dtype, inputs=inputs, compute=compute)

    def _argument(self, node: Argument) -> Any:
        if node.dtype.is_complex:
            strides = (*(2 * each for each in node.strides), ONE)
            node = changed(node, shape=(*node.shape, _TWO), strides=strides, dtype=node.dtype.part)
        return self._place(node)

    def _unpacked(self, pairs: Node) -> tuple[Node, ...]:
        shape = pairs.shape[:-1]
        fields = {"shape": shape, "inputs": (pairs,)}
        parts = tuple(
            self._make(Reindex, pairs, name=name, indices=(*axes_of(shape), at), **fields)
            for name, at in (("real", ZERO), ("imag", ONE))
        )
        self.in_memory[parts] = pairs
        return parts

    def _packed(self, node: Node) -> Any:
        parts = self.new[node]
        if len(parts) == 1 or parts in self.in_memory:
            return self.in_memory.get(parts, parts[0])
        shape = (*node.shape, _TWO)
        *axes, last = axes_of(shape)
        is_real = self._make(Iota, node, shape=shape, dtype=BOOL, value=last.equals(0))
        fields = {"name": "broadcast", "shape": shape, "indices": tuple(axes)}
        spread = [self._make(Reindex, node, inputs=(each,), **fields) for each in parts]
        return self._map("where", node.dtype.part, is_real, *spread)

    def _update(self, update: Update, pairs: Argument) -> Update:
        value = self._packed(update.value)
        if update.argument.dtype.is_complex:
            value = self._make(Scatter, value, inputs=(pairs, value), indices=axes_of(value.shape))
        return Update(pairs, value)

    def _flat(self, nodes: Iterable[Node]) -> tuple[Any, ...]:
        return tuple(part for each in nodes for part in self.new[each])

    def _run(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if isinstance(node, Loop | Branch):
                self.new[node] = (self._place(self._control(node)),)
            elif isinstance(node, Call):
                self.new[node] = (self._place(self._call(node)),)
            elif isinstance(node, Output) and isinstance(node.inputs[0], Call):
                self.new[node] = self._returned(node)
            elif isinstance(node, Output):
                first = self.positions[node.inputs[0]][node.position]
                fields = {"inputs": self.new[node.inputs[0]], "dtype": node.dtype.part}
                places = range(first, first + 1 + node.dtype.is_complex)
                self.new[node] = tuple(
                    self._place(changed(node, position=k, **fields)) for k in places
                )
            elif not any(each.dtype.is_complex for each in (node, *node.inputs)):
                self.new[node] = (self._place(changed(node, inputs=self._flat(node.inputs))),)
            elif isinstance(node, Map) and node.op in ("complex", "real", "imag", "cast"):
                self.new[node] = self._converted(node, self._flat(node.inputs))
            else:
                self.new[node] = self._linear(node, 0), self._linear(node, 1)

    def _call(self, node: Call) -> Node:
        given, returned = [each.dtype for each in node.inputs], self.complex_outputs[node]

        def on_pairs(*arrays: Any, **out: Any) -> list[Any]:
            out = {"out": _as_complex(out["out"], returned[0])} if out and returned else out
            values = node.callee.function(*map(_as_complex, arrays, given), **out)
            return [_as_pairs(x, returned[k]) if k in returned else x for k, x in enumerate(values)]

        inputs = tuple(map(self._packed, node.inputs))
        return changed(node, inputs=inputs, callee=replace(node.callee, function=on_pairs))

    def _returned(self, node: Output) -> tuple[Node, ...]:
        new = changed(node, inputs=self.new[node.inputs[0]], dtype=node.dtype.part)
        if not node.dtype.is_complex:
            return (self._place(new),)
        return self._unpacked(self._place(changed(new, shape=(*node.shape, _TWO))))

    def _control(self, node: Loop | Branch) -> Node:
        outside, regions = self.order, []
        for region in regions_of(node):
            self.order = []
            self._run(region.nodes)
            parameters, results = self._flat(region.parameters), self._flat(region.results)
            regions.append(Region(parameters, tuple(self.order), results))
        self.order, values = outside, regions_of(node)[0].results
        starts = self.positions[node] = [len(self._flat(values[:k])) for k in range(len(values))]
        if isinstance(node, Branch):
            return make_branch(self.new[node.inputs[0]][0], regions[0], regions[1], node.source)
        going = None if node.going is None else starts[node.going]
        return make_loop(node.counter, self._flat(node.initial), regions[0], going, node.source)

    def _converted(self, node: Map, parts: tuple[Node, ...]) -> tuple[Node, ...]:
        if node.op != "cast":
            return {"real": parts[:1], "imag": parts[1:]}.get(str(node.op), parts)
        cast = [self._map("cast", node.dtype.part, each) for each in parts]
        if node.dtype is BOOL:
            return (self._map("bitwise_or", BOOL, *cast),)
        if not node.dtype.is_complex:
            return (cast[0],)
        return (*cast, self._make(Iota, node, value=constant(0, node.dtype.part)))[:2]

    def _linear(self, node: Node, part: int) -> Any:
        """One part of the result, from the same part of the operands."""
        inputs = tuple(self.new[x][part if x.dtype.is_complex else 0] for x in node.inputs)
        fields: dict[str, Any] = {"inputs": inputs, "dtype": node.dtype.part}
        name = getattr(node, "op", None) or getattr(node, "combiner", None)
        if name not in (None, "where", "sum"):
            place = f'\n  File "{node.source.file}", line {node.source.line}' if node.source else ""
            raise DTypeError(
                f"{getattr(name, 'name', name)} is not defined for complex numbers{place}"
            )
        if isinstance(node, Iota):
            fields["value"] = _part_of(node.value, part)
        elif isinstance(node, Reindex):
            fields["fill"] = _part_of(node.fill, part)
        elif isinstance(node, Map):
            fields["compute"] = tuple(each.part for each in node.compute)
        elif isinstance(node, Reduce | Scan):
            fields["compute"] = node.compute.part
        return self._place(changed(node, **fields))
