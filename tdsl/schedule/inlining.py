"""Which tensors are stored, and which are inlined into their readers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import all_of
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, postorder
from tdsl.ir.graph.nodes import Map, Node, Reduce, Reindex
from tdsl.ir.stages.stage import cost, extent, live_axes, volume
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.context import Context


class Inlining:
    """Inlining is the default. It stops where it would repeat work, or hold on to memory."""

    def __init__(
        self, nodes: Sequence[Node], results: set[Node], storage: Storage, context: Context
    ) -> None:
        self.results, self.storage, self.context = results, storage, context
        self.shared = _used_in_several_places(nodes, results)
        self.readers: dict[Node, list[Reindex]] = {}  # through any views of all its elements
        for node in reversed(nodes):
            if isinstance(node, Reindex):
                later = self.readers.pop(node, []) if _is_rearrangement(node) else []
                self.readers.setdefault(node.inputs[0], []).extend([node, *later])
        self.merged = _with_axes_merged(nodes)
        self.size_bounds: dict[Node, int] = {}  # on the terms of each expression

    def should_store(self, node: Node, value: Expr) -> bool:
        """To be asked of each node in turn, with its value in terms of what is stored so far."""
        is_computed = isinstance(node, Map | Reduce | Reindex) and ZERO not in node.shape
        stores = is_computed and (self._is_too_large(node, value) or self._pays(node, value))
        if stores:
            self.size_bounds[node] = 1
        return stores

    def _is_too_large(self, node: Node, value: Expr) -> bool:
        limit = self.context.tuning.largest_expression
        size = 1 + sum(self.size_bounds.get(each, 1) for each in node.inputs)
        if size > limit or isinstance(node, Reduce):
            size = sum(1 for _ in postorder([value]))
        self.size_bounds[node] = size
        return size > limit and not _is_view(node)

    def _pays(self, node: Node, value: Expr) -> bool:
        tuning, axes = self.context.tuning, live_axes(node.shape)
        if not _is_view(node):
            is_result = node in self.results and not isinstance(node, Reindex)
            if is_result or value.op == "call" or self._holds_too_much(node, value):
                return True
            if node in self.shared and axes and cost([value], axes[-1]) > tuning.recompute_cost:
                return True
        if node not in self.readers or value.op == "read" or not axes:
            return False
        if cost(self.storage.flatten([value])) > tuning.recompute_cost:
            return any(self._repeats(each) for each in self.readers[node])
        # Even a border's cheap tests add up under a long window.
        is_padded = isinstance(node, Reindex) and node.mask is not TRUE
        return is_padded and any(self._is_long_window(each) for each in self.readers[node])

    def _is_long_window(self, reader: Reindex) -> bool:
        axes, tuning = set(live_axes(reader.shape)), self.context.tuning
        slid = [axes & each.free for each in reader.indices if len(axes & each.free) == 2]
        if len(slid) != 1:
            return False
        lengths = [extent(each) for each in live_axes(reader.shape) if each in slid[0]]
        is_large = index.product(reader.shape) >= tuning.small_work
        are_long = all_of(length >= tuning.long_window for length in lengths)
        return self.context.sizes.prefer(are_long & is_large)

    def _holds_too_much(self, node: Node, value: Expr) -> bool:
        """Whether it keeps alive many temporaries as large as itself, as a long sum does."""
        most, storage = self.context.tuning.most_held, self.storage
        held = [each for each in value.free if each in storage.layouts]
        if len(held) <= most:
            return False
        size = index.product(node.shape)
        return sum(storage.layouts[each].size is size for each in {*held} - storage.visible) > most

    def _repeats(self, reader: Reindex) -> bool:
        """Whether it would compute each element of its source several times."""
        source, axes = reader.inputs[0], live_axes(reader.shape)
        if not axes or ZERO in reader.shape:
            return False
        positions = frozenset().union(*(each.free for each in reader.indices))
        used = [each in positions for each in axes]
        points, elements = index.product(reader.shape), index.product(source.shape)
        if len(reader.inputs) == 1 and reader not in self.merged:
            if used != sorted(used, reverse=True):
                return True
            # Repeats along the last axes alone are free: the value is hoisted out of those loops.
            points = volume(axes[: sum(used)])
            if sum(used) > len(live_axes(source.shape)) and points is not elements:
                return True  # windows
        if points is elements or reader.mask is not TRUE:
            return False
        is_large = points >= self.context.tuning.small_work
        return self.context.sizes.prefer(is_large & (points >= 2 * elements))


def _is_view(node: Node) -> bool:
    return isinstance(node, Reindex) and len(node.inputs) == 1


def _is_rearrangement(node: Node) -> bool:
    return _is_view(node) and index.product(node.shape) is index.product(node.inputs[0].shape)


def _with_axes_merged(nodes: Sequence[Node]) -> set[Node]:
    """Nodes whose axes a later reshape runs together, which leaves no inner loop to hoist from."""
    merged: set[Node] = set()
    for node in reversed(nodes):
        divides = isinstance(node, Reindex) and any(
            x.op == "floor_divide" for x in postorder(node.indices)
        )
        if divides or (node in merged and isinstance(node, Map | Reindex)):
            merged.update(node.inputs)
    return merged


def _used_in_several_places(nodes: Sequence[Node], stored: set[Node]) -> set[Node]:
    """Nodes that, if inlined, would be computed by several stages or at several positions."""
    places: dict[Node, set[Hashable]] = defaultdict(set)
    several = set()
    for node in reversed(nodes):
        if len(places[node]) > 1:
            several.add(node)
        inlined = isinstance(node, Map) and len(places[node]) == 1 and node not in stored
        for number, each in enumerate(node.inputs):
            is_gathered = isinstance(node, Reindex) and number == 0
            places[each] |= places[node] if inlined else {(node, is_gathered)}
    return several
