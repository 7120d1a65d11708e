"""From a graph to stages: which tensors are stored, and which are inlined into their readers."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Container, Iterable, Sequence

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
from tdsl.ir.expr.expression import ONE, TRUE, ZERO, Expr, constant, make
from tdsl.ir.expr.scalar_ops import ScalarFunction
from tdsl.ir.graph.nodes import (
    Argument,
    Assert,
    Bind,
    Branch,
    Call,
    Check,
    Constant,
    Cut,
    Graph,
    Iota,
    Loop,
    Map,
    Node,
    Output,
    Reduce,
    Reindex,
    Scan,
    Scatter,
    Shape,
    Source,
    axes_of,
    operand,
)
from tdsl.ir.graph.regions import chain_of
from tdsl.ir.graph.rewriting import changed
from tdsl.ir.stages.stage import Kind, Part, Stage, accesses, extent, live_axes
from tdsl.ir.stages.steps import Step
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.axes import memory_order, moved, positions_in, split_divided
from tdsl.schedule.conflicts import without_overwriting
from tdsl.schedule.context import Context
from tdsl.schedule.inlining import Inlining


def _ancestors(roots: Iterable[Node]) -> set[Node]:
    found, stack = set(), list(roots)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack.extend(node.inputs)
    return found


def _final_values(graph: Graph) -> tuple[list[Node], dict[Argument, Node]]:
    """The nodes, and the value that each updated argument ends with.

    What a loop has made of an argument in place need not be scattered over it.
    """
    nodes, final = list(graph.nodes), {each.argument: each.value for each in graph.updates}
    for argument, value in final.items():
        is_whole = isinstance(value, Scatter) and value == changed(
            value, indices=axes_of(value.shape), mask=TRUE, combiner=None
        )
        if is_whole and value.inputs[0] is argument and value.inputs[1].shape == value.shape:
            chain = chain_of(value.inputs[1], nodes)
            is_used = value in graph.results or any(value in node.inputs for node in nodes)
            if chain[-1] is argument and not is_used:
                nodes.remove(value)
                final[argument] = chain[0]
    return nodes, final


class Builder:
    """Stages the nodes that compute. A subclass adds loops and branches."""

    def __init__(self, context: Context, cuts: Collection[Node]) -> None:
        self.storage, self.context, self.tuning, self.cuts = (
            Storage(),
            context,
            context.tuning,
            cuts,
        )
        self.stages: list[Step] = []
        self.values: dict[Node, Expr] = {}  # each over the node's own axes
        self.sources: dict[Node, dict[Source, None]] = {}
        self.uses: Counter[Node] = Counter()  # that are still to come
        self.owners: set[Node] = set()  # nodes whose value is a whole buffer of their own
        self.in_place: set[Node] = set()  # updates that must stay in the buffer of their base
        self.frozen: Container[Expr] = ()  # buffers that the region in hand may not write
        self.flags: dict[Node, Check] = {}
        self.any_order: set[Node] = set()

    def build(self, graph: Graph) -> None:
        nodes, final = _final_values(graph)
        # Checks come first, so that a call that fails one has written nothing. Control flow
        # keeps its order, and so writes what Python would have.
        is_ordered = any(isinstance(node, Loop | Branch | Bind | Assert | Call) for node in nodes)
        checked = set() if is_ordered else _ancestors(check.failed for check in graph.checks)
        nodes.sort(key=lambda n: not (n in checked or isinstance(n, Argument)))
        for argument, value in final.items():
            *chain, start = chain_of(value, nodes)
            if start is argument and checked.isdisjoint(chain):
                self.in_place.update(chain)
        self.flags = {check.failed: check for check in reversed(graph.checks)}
        row_major = {node for k, node in enumerate(graph.results) if k not in graph.any_order}
        self.any_order = set(nodes) - row_major
        stored = {*graph.results, *final.values()}
        self.count_uses(nodes, stored)
        self.run(nodes, stored)
        homes = dict(zip(graph.arguments, self.storage.arguments, strict=True))
        updated = [
            (read(homes[x], axes_of(x.shape)), value)
            for x, value in final.items()
            if ZERO not in x.shape
        ]
        elsewhere = [(home, value) for home, value in updated if self.values[value] is not home]
        for node in graph.results:
            self._add_result(node, any_order=node not in row_major)
        self.assign(elsewhere)

    def count_uses(self, nodes: Iterable[Node], results: Iterable[Node]) -> None:
        self.uses.update([*results, *(each for node in nodes for each in node.inputs)])

    def run(self, nodes: Sequence[Node], stored: set[Node]) -> None:
        inlining = Inlining(nodes, stored, self.storage, self.context)
        for node in nodes:
            self.add(node)
            if node in self.flags:
                if node not in self.owners or isinstance(node, Output):  # it is written once
                    self.store(node)
                self.storage.checks[self.values[node].buffer] = self.flags[node]
            elif node not in self.owners and inlining.should_store(
                node, self.values.get(node, ZERO)
            ):
                self.store(node, any_order=node in self.any_order)
            if (node in self.cuts or isinstance(node, Cut)) and ZERO not in node.shape:
                if self.values[node].op != "read" or isinstance(node, Cut):
                    self.store(node)
                self.storage.cuts.add(self.values[node].buffer)
                if isinstance(node, Cut) and node.home:
                    self.storage.placed[self.values[node].buffer] = node.home
            for each in () if isinstance(node, Loop | Branch) else node.inputs:
                self.release(each)

    def release(self, node: Node) -> None:
        self.uses[node] -= 1
        if not self.uses[node] and node in self.values:
            del self.values[node], self.sources[node]

    def define(self, node: Node, value: Expr, is_owner: bool) -> None:
        self.values[node], self.sources[node] = value, {}
        if is_owner:
            self.owners.add(node)

    def copy_of(self, node: Node) -> Expr:
        """A new buffer with the node's own axes, and its value."""
        target = self.storage.new_target(node.dtype, live_axes(node.shape))
        self.stages.append(Stage.map(target, self.values[node], tuple(self.sources[node])))
        return target

    def is_disposable(self, node: Node, uses: int) -> bool:
        """Whether whatever makes these last uses of a node may write over its buffer."""
        is_last = self.uses[node] == uses and node in self.owners and node not in self.in_place
        return is_last and all(
            self.values[node].buffer not in x for x in (self.frozen, self.storage.checks)
        )

    def evict(self, home: Expr, last: Sequence[Node]) -> dict[Expr, Expr]:
        """Store each value that reads a buffer, and has uses to come besides those in `last`.

        If one is the whole buffer, the others just read that copy, which is also returned.
        """
        copies: dict[Expr, Expr] = {}
        for other, value in list(self.values.items()):
            outlives = self.uses[other] > last.count(other)
            if outlives and home in value.free and ZERO not in other.shape:
                if copies:
                    (self.values[other],) = moved([value], copies)
                    continue
                self.store(other)
                is_whole = value is read(home, axes_of(other.shape))
                if is_whole and self.storage.layouts[home].shape == other.shape:
                    copies[value] = self.values[other]
        return copies

    def assign(self, pairs: Sequence[tuple[Expr, Node]]) -> None:
        """Give whole buffers the values of nodes, all at once."""
        pending = [(home, node) for home, node in pairs if self.values[node] is not home]
        while pending:
            home, node = pending.pop(0)
            for _, later in pending:
                if home.buffer in self.values[later].free:
                    self.store(later)
            sources = tuple(self.sources[node])
            stages = without_overwriting(
                Stage.assignment(home, self.values[node], sources), self.storage
            )
            self.stages += stages or [Stage.assignment(home, self.copy_of(node), sources)]

    def add(self, node: Node) -> None:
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

    def store(self, node: Node, any_order: bool = False) -> None:
        value, axes = self.values[node], live_axes(node.shape)
        order = self._operand_order(value, axes) if any_order else None
        self._add_stage(node, Kind.MAP, [value], axes, order=order)

    def _operand_order(self, value: Expr, axes: list[Expr]) -> Sequence[Expr] | None:
        """The order in memory of the full-sized operands, if all run along an outer axis."""
        if len(axes) < 2 or not self.tuning.follows_operand_order:
            return None
        whole = [each for each in accesses([value]) if each.free.issuperset(axes)]
        return memory_order(axes, self.storage.flatten(whole), self.context.sizes.hint)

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
        whole = serial if kind == Kind.SCAN else axes if getattr(node, "home", None) else ()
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
            if len(inputs) > 1 and self.context.sizes.never_exceeds(terms, INT32.highest):
                inputs[1] = cast(inputs[1], INT32)  # positions then take half the registers
            order = self._operand_order(inputs[0], kept) if node in self.any_order else None
            self._add_stage(node, Kind.REDUCE, inputs, kept, serial, combiner, order)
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
        if isinstance(base, Iota) and base.is_blank and self.tuning.leaves_blanks:
            self.values[node] = self._blank_for(node)
        elif node not in self.in_place and not self.is_disposable(base, node.inputs.count(base)):
            self.store(node)
        self.owners.add(node)
        if ZERO in update.shape:
            return
        written = self.values.pop(node)
        copies = self.evict(written.buffer, node.inputs)
        self.values[node] = written
        if (stages := self._scatter_stages(node)) is None:
            for each in node.inputs[1:]:
                (self.values[each],) = moved([self.values[each]], copies)
                if written.buffer in self.values[each].free:
                    self.store(each)
            stages = self._scatter_stages(node)
            assert stages is not None
        self.stages += stages
        self.sources[node] = {}

    def _blank_for(self, node: Scatter) -> Expr:
        """A buffer that no stage fills, laid out as the first piece of it is."""
        update, order = node.inputs[1], live_axes(node.shape)
        if node in self.any_order and len(live_axes(update.shape)) == len(order):
            found = self._operand_order(self.values[update], live_axes(update.shape))
            places = dict(zip(live_axes(update.shape), order, strict=True))
            order = [places[each] for each in found] if found else order
        target = self.storage.new_target(node.dtype, order)
        self.storage.blanks.add(target.buffer)
        return target

    def _scatter_stages(self, node: Scatter) -> list[Stage] | None:
        """None if its operands have to be stored first, because it would write over them."""
        tensors, update = [self.values[each] for each in node.inputs[2:]], node.inputs[1]
        target = _element(self.values[node], node.shape, node.indices, node.mask, tensors)[0]
        if target.op != "read":
            return []  # its mask never holds
        value, axes = self.values[update], live_axes(update.shape)
        repeats = len(node.inputs) > 2 or node.combiner is not None
        if not repeats:
            (target, value), pieces = split_divided([target, value], axes)
            axes = [piece for each in axes for piece in pieces[each]]
        # Only an axis that has an index to itself is sure to keep its writes apart.
        parallel = [each for each in axes if not repeats or each in target.indices]
        serial = [each for each in axes if each not in parallel]
        part = Part((target,), (value,), COMBINERS[node.combiner] if node.combiner else None)
        sources = tuple({**self.sources[node], **({node.source: None} if node.source else {})})
        stage = Stage(Kind.SCATTER, tuple(parallel), tuple(serial), (part,), sources)
        return without_overwriting(stage, self.storage)

    def _add_result(self, node: Node, any_order: bool) -> None:
        storage, value = self.storage, self.values[node]
        if ZERO in node.shape:
            result = storage.declare(node.dtype, Layout.dense(node.shape))
        else:
            strides = self._strides_as_result(value, node, any_order)
            if strides is None and any_order and _is_joined(node):
                self.store(node, any_order)
                strides = self._strides_as_result(self.values[node], node, any_order)
            if strides is None:
                self.store(node)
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


def _is_joined(node: Node) -> bool:
    """Whether it pads a tensor, or puts pieces of one end to end."""
    if not isinstance(node, Reindex):
        return False
    return node.mask is not TRUE or any(each.op == "where" for each in node.indices)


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
