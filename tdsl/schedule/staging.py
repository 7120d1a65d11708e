"""From a graph to stages: which tensors are stored, and which are inlined into their readers."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence

from tdsl.ir.dtypes import INDEX, INT32
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import (
    apply,
    bitcast,
    cast,
    masked,
    read,
    substitute,
    substitute_all,
    where,
)
from tdsl.ir.expr.combiners import COMBINERS, Combiner
from tdsl.ir.expr.expression import FALSE, ONE, TRUE, ZERO, Expr, constant, make
from tdsl.ir.expr.scalar_ops import ScalarFunction
from tdsl.ir.graph.nodes import (
    Argument,
    Constant,
    Graph,
    Iota,
    Map,
    Node,
    Reduce,
    Reindex,
    Scan,
    Scatter,
    Shape,
    Source,
    axes_of,
    operand,
)
from tdsl.ir.stages.program import Staged
from tdsl.ir.stages.stage import Kind, Part, Stage, accesses, extent, live_axes
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.axes import order_by_stride, positions_in, split_divided, stride
from tdsl.schedule.context import Context
from tdsl.schedule.inlining import Inlining
from tdsl.schedule.options import cut_nodes


def build_stages(graph: Graph, context: Context) -> Staged:
    builder = _Builder(graph, context, cut_nodes(graph, context.schedule))
    return Staged(graph.name, builder.stages, builder.storage)


def _ancestors(roots: Iterable[Node]) -> set[Node]:
    found, stack = set(), list(roots)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack.extend(node.inputs)
    return found


class _Builder:
    def __init__(self, graph: Graph, context: Context, cuts: Collection[Node]) -> None:
        self.storage, self.context, self.tuning = Storage(), context, context.tuning
        self.stages: list[Stage] = []
        self.values: dict[Node, Expr] = {}  # each over the node's own axes
        self.sources: dict[Node, dict[Source, None]] = {}
        self.owners: set[Node] = set()  # nodes whose value is a whole buffer of their own

        # Checks come first, so that a call that fails one has written nothing.
        checked = _ancestors(check.failed for check in graph.checks)
        nodes = sorted(graph.nodes, key=lambda n: not (n in checked or isinstance(n, Argument)))
        self.in_place: set[Node] = set()
        for update in graph.updates:
            chain = [update.value]
            while isinstance(chain[-1], Scatter):
                chain.append(chain[-1].inputs[0])
            if chain[-1] is update.argument and checked.isdisjoint(chain[:-1]):
                self.in_place.update(chain[:-1])
        copied_back = [update for update in graph.updates if update.value not in self.in_place]

        stored = {*graph.results, *(update.value for update in copied_back)}
        flags = {check.failed: check for check in reversed(graph.checks)}
        inlining = Inlining(nodes, stored, self.storage, context)
        self.uses = dict.fromkeys(nodes, 0)
        for used in [*stored, *(each for node in nodes for each in node.inputs)]:
            self.uses[used] += 1
        row_major = {node for k, node in enumerate(graph.results) if k not in graph.any_order}
        homes = {}
        for node in nodes:
            self._add(node)
            if isinstance(node, Argument):
                homes[node] = self.values[node]
            if node in flags:
                if node not in self.owners:
                    self._store(node)
                self.storage.checks[self.values[node].buffer] = flags[node]
            elif node not in self.owners and inlining.should_store(node, self.values[node]):
                self._store(node, any_order=node not in row_major)
            if node in cuts and ZERO not in node.shape:
                if self.values[node].op != "read":
                    self._store(node)
                self.storage.cuts.add(self.values[node].buffer)
            for each in node.inputs:
                self._release(each)
        for node in graph.results:
            self._add_result(node, any_order=node not in row_major)
        for update in copied_back:
            self._store(update.value)
        for update in copied_back:
            part = Part((homes[update.argument],), (self.values[update.value],))
            if ZERO not in update.value.shape:
                self.stages.append(
                    Stage(Kind.SCATTER, tuple(live_axes(update.value.shape)), (), (part,))
                )

    def _release(self, node: Node) -> None:
        self.uses[node] -= 1
        if not self.uses[node]:
            del self.values[node], self.sources[node]

    def _add(self, node: Node) -> None:
        sources = {source: None for each in node.inputs for source in self.sources[each]}
        self.sources[node] = sources | ({node.source: None} if node.source else {})
        inputs = [self.values[each] for each in node.inputs]
        if isinstance(node, Argument):
            source = self.storage.declare(node.dtype, Layout(node.shape, node.strides), node.name)
            self.storage.arguments.append(source)
            if node.stored:
                self.storage.stored[source] = node.stored
            self.values[node] = read(source, axes_of(node.shape))
        elif ZERO in node.shape:
            self.values[node] = constant(0, node.dtype)
        elif isinstance(node, Constant):
            name = f"constant{len(self.storage.constants)}"
            source = self.storage.declare(node.dtype, Layout.dense(node.shape), name)
            self.storage.constants[source] = node.array
            self.values[node] = read(source, axes_of(node.shape))
        elif isinstance(node, Iota):
            self.values[node] = cast(node.value, node.dtype)
        elif isinstance(node, Map):
            self.values[node] = _apply_map(node, inputs)
        elif isinstance(node, Reindex):
            self.values[node] = _reindex(node, inputs)
        elif isinstance(node, Reduce):
            self._add_reduction(node, inputs)
        elif isinstance(node, Scan):
            scanned = axes_of(node.shape)[node.axis]
            if scanned is ZERO:
                self.values[node] = inputs[0]
            else:
                combiner = COMBINERS[node.combiner]
                self._add_stage(node, Kind.SCAN, inputs, live_axes(node.shape), [scanned], combiner)
        else:
            assert isinstance(node, Scatter), f"{type(node).__name__} was not expanded"
            self._add_scatter(node)

    def _store(self, node: Node, any_order: bool = False) -> None:
        value, axes = self.values[node], live_axes(node.shape)
        order = self._operand_order(value, axes) if any_order else None
        self._add_stage(node, Kind.MAP, [value], axes, order=order)

    def _operand_order(self, value: Expr, axes: list[Expr]) -> Sequence[Expr] | None:
        """The order in memory of the full-sized operands, if all run along an outer axis."""
        if len(axes) < 2 or not self.tuning.follows_operand_order:
            return None
        whole = self.storage.flatten([a for a in accesses([value]) if a.free.issuperset(axes)])
        if whole and any(all(stride(a, each) is ONE for a in whole) for each in axes[:-1]):
            regular = all(stride(a, each) is not None for a in whole for each in axes)
            return order_by_stride(axes, whole, self.context.sizes.hint) if regular else None
        return None

    def _add_stage(
        self,
        node: Node,
        kind: Kind,
        values: Sequence[Expr],
        axes: Sequence[Expr],
        serial: Sequence[Expr] = (),
        combiner: Combiner | None = None,
        order: Sequence[Expr] | None = None,
    ) -> None:
        """Store `node`, whose axes are `axes`, and make its value a read of that."""
        whole = serial if kind == Kind.SCAN else ()
        values, pieces = split_divided(values, [a for a in (*axes, *serial) if a not in whole])
        pieces |= {each: [each] for each in whole}
        kept = [piece for each in order or axes for piece in pieces[each]]
        combined = tuple(piece for each in serial for piece in pieces[each])
        target = self.storage.declare_over(node.dtype, kept)
        is_product = isinstance(node, Reduce) and node.is_product
        part = Part((read(target, kept),), tuple(values), combiner, is_product)
        parallel = tuple(each for each in kept if each not in combined)
        self.stages.append(Stage(kind, parallel, combined, (part,), tuple(self.sources[node])))
        own = dict(zip(axes, live_axes(node.shape), strict=True))
        indices = [at for each in order or axes for at in positions_in(own[each], pieces[each])]
        self.values[node] = read(target, indices)
        self.sources[node] = {}
        self.owners.add(node)

    def _add_reduction(self, node: Reduce, inputs: list[Expr]) -> None:
        shape = node.inputs[0].shape
        axes = axes_of(shape)
        kept = [each for k, each in enumerate(axes) if k not in node.axes and each is not ZERO]
        serial = [axes[k] for k in node.axes if axes[k] is not ZERO]
        combiner, terms = COMBINERS[node.combiner], index.product([shape[k] for k in node.axes])
        if not terms.is_constant or terms.value > self.tuning.unrolled_terms:
            if len(inputs) > 1 and self.context.sizes.decide(terms <= INT32.highest):
                inputs[1] = cast(inputs[1], INT32)  # positions then take half the registers
            self._add_stage(node, Kind.REDUCE, inputs, kept, serial, combiner)
            return
        state = combiner.identity(inputs[0].dtype)
        renamed = dict(zip(kept, live_axes(node.shape), strict=True))
        lengths = [extent(each).value for each in serial] if terms.value else [0]
        for point in itertools.product(*map(range, lengths)):
            positions = renamed | dict(zip(serial, map(constant, point), strict=True))
            state = combiner.combine(state, tuple(substitute_all(inputs, positions)))
        self.values[node] = state[-1]

    def _add_scatter(self, node: Scatter) -> None:
        """Write into the base's own buffer if nothing else needs it: only the update costs."""
        base, update = node.inputs[:2]
        self.values[node] = self.values[base]
        self.owners.add(node)
        still_needed = self.uses[base] > node.inputs.count(base)
        if node not in self.in_place and (
            still_needed or base not in self.owners or base in self.in_place
        ):
            self._store(node)
        if ZERO in update.shape:
            return
        home = self.values[node].buffer
        for other, value in list(self.values.items()):
            outlives = other is not node and self.uses[other] > node.inputs.count(other)
            if outlives and home in value.free and ZERO not in other.shape:
                self._store(other)
        target, value = self._scatter_target(node), self.values[update]
        repeats = len(node.inputs) > 2 or node.combiner is not None
        if any(
            each.buffer is home and not _never_conflicts(each, target, repeats)
            for each in accesses([value, *target.args])
        ):
            for each in node.inputs[1:]:
                if home in self.values[each].free:
                    self._store(each)
            target, value = self._scatter_target(node), self.values[update]
        if target.op != "read":
            return  # its mask never holds
        axes = live_axes(update.shape)
        if not repeats:
            (target, value), pieces = split_divided([target, value], axes)
            axes = [piece for each in axes for piece in pieces[each]]
        # Only an axis that has an index to itself is sure to keep its writes apart.
        parallel = [each for each in axes if not repeats or each in target.indices]
        serial = [each for each in axes if each not in parallel]
        part = Part((target,), (value,), COMBINERS[node.combiner] if node.combiner else None)
        sources = tuple({**self.sources[node], **({node.source: None} if node.source else {})})
        self.stages.append(Stage(Kind.SCATTER, tuple(parallel), tuple(serial), (part,), sources))
        self.sources[node] = {}

    def _scatter_target(self, node: Scatter) -> Expr:
        tensors = [self.values[each] for each in node.inputs[2:]]
        return _element(self.values[node], node.shape, node.indices, node.mask, tensors)[0]

    def _add_result(self, node: Node, any_order: bool) -> None:
        storage, value = self.storage, self.values[node]
        if ZERO in node.shape:
            result = storage.declare(node.dtype, Layout.dense(node.shape))
        else:
            strides = self._strides_as_result(value, node, any_order)
            if strides is None:
                self._store(node)
            result = self.values[node].buffer
            storage.result_strides[result] = strides or Layout.dense(node.shape).strides
        storage.results.append((result, node.shape))

    def _strides_as_result(self, value: Expr, node: Node, any_order: bool) -> Shape | None:
        """The strides, if `value` is the whole of a buffer that can be handed to the caller."""
        if value.op != "read" or value.mask is not TRUE:
            return None
        storage, source, dense = self.storage, value.buffer, Layout.dense(node.shape)
        layout, axes = storage.layouts[source], axes_of(node.shape)
        if source in storage.visible or layout.size is not dense.size:
            return None
        offset = layout.offset(value.indices)
        if offset is dense.offset(axes):
            return dense.strides
        if any_order and set(value.indices) == set(live_axes(node.shape)):
            steps = dict(zip(value.indices, layout.strides, strict=True))
            return tuple(steps.get(each, ONE) for each in axes)
        return None


def _never_conflicts(access: Expr, target: Expr, repeats: bool) -> bool:
    """Whether a scatter can read `access` while it writes `target`, at all its points at once."""
    if access.indices == target.indices:
        return not repeats
    return any(
        all(name.op == "symbol" for name in here.free | there.free) and here.equals(there) is FALSE
        for here, there in zip(access.indices, target.indices, strict=True)
    )


def _apply_map(node: Map, inputs: list[Expr]) -> Expr:
    if isinstance(node.op, ScalarFunction):
        return make("call", node.op.result, tuple(inputs), node.op)
    if node.op in ("cast", "bitcast"):
        return (cast if node.op == "cast" else bitcast)(inputs[0], node.dtype)
    return apply(node.op, *inputs)


def _reindex(node: Reindex, inputs: list[Expr]) -> Expr:
    shape = node.inputs[0].shape
    if ZERO in shape:
        return constant(0, node.dtype) if node.fill is None else node.fill
    value, mask = _element(inputs[0], shape, node.indices, node.mask, inputs[1:])
    return value if node.fill is None else where(mask, value, node.fill)


def _element(
    value: Expr, shape: Sequence[Expr], indices: Sequence[Expr], mask: Expr, tensors: list[Expr]
) -> tuple[Expr, Expr]:
    """`value` at `indices`, touching no memory unless the mask holds; and that mask."""
    operands = {operand(number): cast(each, INDEX) for number, each in enumerate(tensors)}
    mask, *indices = substitute_all([mask, *indices], operands)
    positions = {
        own: at for own, at in zip(axes_of(shape), indices, strict=True) if own is not ZERO
    }
    if mask is TRUE:
        return substitute(value, positions), mask
    # The mask is in terms of the new axes, so it goes in only once the old ones are gone.
    placeholder = make("symbol", mask.dtype, (), ("$mask", None))
    return substitute(masked([value], placeholder)[0], positions | {placeholder: mask}), mask
