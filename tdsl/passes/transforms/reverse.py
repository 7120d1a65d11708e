"""Reverse mode: a forward sweep notes the active nodes, and cotangents go back through them.

Maps and the linear primitives are transposed directly. For any other node, its forward rule is
applied to stand-ins, and the linear nodes that this makes are transposed. A region is computed
again on the way back, so that only what enters it has to be kept.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Self

from tdsl.ir.expr.expression import TRUE, Expr
from tdsl.ir.graph.nodes import (
    Branch,
    Iota,
    Loop,
    Map,
    Matmul,
    Node,
    Output,
    Reduce,
    Region,
    Reindex,
    Scan,
    Scatter,
    axes_of,
)
from tdsl.ir.graph.regions import captured_by, regions_of
from tdsl.passes.transforms import transposition
from tdsl.passes.transforms.activity import Activity, varies_with
from tdsl.passes.transforms.builder import Builder, Term
from tdsl.passes.transforms.checkpoints import Checkpoints
from tdsl.passes.transforms.copying import Key, key_of
from tdsl.passes.transforms.markers import Custom, CustomResult
from tdsl.passes.transforms.partials import SELECTING
from tdsl.passes.transforms.products import is_contraction
from tdsl.passes.transforms.sweeps import Differentiation, Kept, Primal
from tdsl.passes.transforms.tangents import COMPLEX_PARTS, no_rule, partial, tangent_of
from tdsl.passes.transforms.tapes import bound_lists


def linearize(
    builder: Builder, nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]
) -> Reverse:
    sweep = Reverse(builder, Activity(builder, nodes, inputs, outputs))
    bound_lists(sweep, nodes)
    sweep.run(nodes)
    return sweep


def pull_back(
    builder: Builder,
    nodes: Sequence[Node],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    cotangents: Sequence[Node],
) -> list[Node]:
    return linearize(builder, nodes, inputs, outputs).gradients(inputs, outputs, cotangents)


class Cotangents:
    """The sums so far.

    One is `sparse` if a selection may have left zeros in it. An element that was not selected must
    add nothing to the gradient, even where its own derivative is infinite or NaN.
    """

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.totals: dict[Key, Node] = {}
        self.sparse: set[Key] = set()

    def add(self, key: Key, cotangent: Node, is_sparse: bool) -> None:
        self.replace(key, self.builder.total([self.totals.get(key), cotangent]), is_sparse)

    def replace(self, key: Key, total: Node | None, is_sparse: bool) -> None:
        """`total` includes the sum so far, which is sparse only if all its terms are."""
        if total is not None:
            if not is_sparse:
                self.sparse.discard(key)
            elif key not in self.totals:
                self.sparse.add(key)
            self.totals[key] = total


class Reverse(Differentiation):
    def __init__(self, builder: Builder, active: Activity) -> None:
        super().__init__(builder, active)
        self.steps: list[Node] = []
        self.checkpoints: dict[Loop, Checkpoints] = {}
        self.firsts: dict[Hashable, Node] = {}  # of the equal maps
        self.repeats: dict[Node, Node] = {}

    def inside(self, region: Region, given: Sequence[Node] = ()) -> Self:
        inner = super().inside(region, given)
        inner.steps, inner.checkpoints, inner.firsts, inner.repeats = [], {}, {}, {}
        return inner

    def differentiate(self, node: Node) -> None:
        self.steps.append(node)
        if type(node) is Map:
            # An expression that is written twice is pulled back once.
            inputs = [
                x.value if type(x) is Iota and not x.shape else self.repeats.get(x, x)
                for x in node.inputs
            ]
            first = self.firsts.setdefault((node.op, node.dtype, node.compute, *inputs), node)
            if first is not node:
                self.repeats[node] = first
        elif isinstance(node, Loop):
            self.checkpoints[node] = Checkpoints(Primal.of(self), node)
        elif isinstance(node, Branch):
            Primal.of(self).visit(node)

    def gradients(
        self, inputs: Sequence[Node], outputs: Sequence[Node], cotangents: Sequence[Node]
    ) -> list[Node]:
        sums = Cotangents(self.builder)
        for output, cotangent in zip(outputs, cotangents, strict=True):
            sums.add(key_of(output), cotangent, False)
        self.pull(sums)
        return self._found(sums, inputs)

    def _found(self, sums: Cotangents, nodes: Iterable[Node]) -> list[Node]:
        return [sums.totals.get(key_of(each)) or self.zeros_like(each) for each in nodes]

    def pull(self, sums: Cotangents) -> None:
        for node in reversed(self.steps):
            self.builder.derive_from(node, "grad")
            if isinstance(node, Loop):
                self._loop(node, sums)
            elif isinstance(node, Branch):
                self._branch(node, sums)
            elif isinstance(node, Custom):
                self._custom(node, sums)
            elif isinstance(node, Output) and not regions_of(node.inputs[0]):
                raise no_rule(node)
            elif not isinstance(node, Output) and (cotangent := sums.totals.pop(node, None)):
                self._primitive(node, cotangent, node in sums.sparse, sums)

    def _primitive(self, node: Node, cotangent: Node, is_sparse: bool, sums: Cotangents) -> None:
        builder, new = self.builder, self.rebound(node)
        if node.dtype.kind in "iu" or getattr(node, "op", None) == "bitcast":
            raise no_rule(node, ", since it works on the bits of a float")
        positions = [
            k for k, x in enumerate(node.inputs) if x in varies_with(node) and x in self.active
        ]

        def add(k: int, terms: Node, *at: object, is_sparse: bool = is_sparse) -> None:
            """`at` says where the node reads input `k`. By default it broadcasts."""
            key, shape, dtype = (
                key_of(node.inputs[k]),
                builder.shape(new.inputs[k]),
                new.inputs[k].dtype,
            )
            at = at or (builder.positions(shape, builder.shape(terms)),)
            total = sums.totals.pop(key, None) if terms.dtype is dtype else None
            was_dense = total is not None and key not in sums.sparse
            found, has_gaps = transposition.add_reads(builder, total, terms, shape, *at)  # type: ignore[arg-type]
            if found:
                sums.sparse.discard(key) if total else None
                sums.add(key, builder.cast(found, dtype), (is_sparse or has_gaps) and not was_dense)

        if node in self.repeats:
            sums.add(self.repeats[node], cotangent, is_sparse)
        elif isinstance(node, CustomResult):
            for key in (key_of(node.inputs[0]), (node.inputs[1], node.position)):
                sums.add(key, cotangent, is_sparse)
        elif isinstance(node, Map) and node.op in COMPLEX_PARTS:
            for k in positions:
                add(k, transposition.of_part(builder, new, k, cotangent))
        elif isinstance(node, Map):
            for k in positions:
                terms = partial(builder, new, self[node], k, cotangent)
                if is_sparse and _may_make_nan(builder, new, k):
                    t, product = Term(builder, cotangent), Term(builder, terms)
                    terms = (t.equals(0) & product.differs(product))("where", 0, product).node
                add(
                    k,
                    builder.broadcast(terms, new.shape),
                    is_sparse=is_sparse or node.op == "where",
                )
        elif isinstance(node, Reindex):
            add(0, cotangent, new.indices, new.mask, new.inputs[1:])
        elif isinstance(node, Matmul):
            for k in positions:
                add(k, *transposition.matmul_terms(builder, new, k, cotangent))
        elif isinstance(node, Reduce) and node.combiner == "sum":
            shape = builder.shape(new.inputs[0])
            at = [each for k, each in enumerate(axes_of(shape)) if k not in node.axes]
            add(
                0,
                builder.reindex(
                    builder.cast(cotangent, new.inputs[0].dtype), "broadcast", shape, at
                ),
            )
        elif isinstance(node, Scan) and node.combiner == "sum":
            add(0, transposition.reversed_sums(builder, new, cotangent))
        elif isinstance(node, Scatter) and node.combiner in (None, "sum"):
            # The update comes first, so that the other can then overwrite the cotangent.
            if 1 in positions:
                overwrites = node.mask is not TRUE or len(node.inputs) > 2
                add(
                    1,
                    transposition.of_update(builder, new, cotangent),
                    is_sparse=is_sparse or overwrites,
                )
            if 0 in positions:
                add(
                    0,
                    transposition.of_base(builder, new, cotangent),
                    is_sparse=is_sparse or not node.combiner,
                )
        else:
            stand_ins = {k: builder.variable(builder.zeros_like(new.inputs[k])) for k in positions}
            nodes, start = builder.recording.nodes, len(builder.recording.nodes)
            tangents = [stand_ins.get(k) for k in range(len(node.inputs))]
            tangent = tangent_of(builder, new, self[node], tangents)
            found = pull_back(builder, nodes[start:], [*stand_ins.values()], [tangent], [cotangent])
            for k, each in zip(positions, found, strict=True):
                add(k, each, is_sparse=True)

    def _custom(self, node: Custom, sums: Cotangents) -> None:
        parameters = node.pullback.parameters
        given = [sums.totals.get((node, k)) or self.zeros_like(x) for k, x in enumerate(parameters)]
        for argument, found in zip(node.arguments, self.apply_rule(node, given), strict=True):
            sums.add(key_of(argument.inputs[0]), found, False)

    def _outside(self, node: Loop | Branch) -> list[Node]:
        """The active nodes that the regions use. Their sums go through the regions and back out."""
        used = {key_of(each): each for each in captured_by(regions_of(node))}
        return [each for each in used.values() if each in self.active]

    def _through(
        self, region: Region, positions: list[int], outside: list[Node], given: Sequence[Node]
    ) -> Cotangents:
        """`given` holds the cotangents of the region's active results, and the sums outside."""
        self.run(region.nodes)
        sums = Cotangents(self.builder)
        keys = map(key_of, [*(region.results[k] for k in positions), *outside])
        for key, cotangent in zip(keys, given, strict=True):
            sums.add(key, cotangent, True)
        self.pull(sums)
        return sums

    def _branch(self, node: Branch, sums: Cotangents) -> None:
        positions = [k for k in self.active.positions(node) if (node, k) in sums.totals]
        outside = self._outside(node)
        given = [*(sums.totals[node, k] for k in positions), *self._found(sums, outside)]

        def side(region: Region) -> list[Node]:
            return self._found(
                self.inside(region)._through(region, positions, outside, given), outside
            )

        found = self.builder.branch(self[node.inputs[0]], regions_of(node), side)
        for each, total in zip(outside, found, strict=True):
            sums.replace(key_of(each), total, True)

    def _loop(self, node: Loop, sums: Cotangents) -> None:
        positions, outside, body = self.active.positions(node), self._outside(node), node.body
        carried = [body.parameters[k] for k in positions]
        last = [
            sums.totals.get((node, k)) or self.zeros_like(body.parameters[k]) for k in positions
        ]

        def trip(counter: Expr, kept: Kept, given: Sequence[Node]) -> list[Node]:
            # What was not kept is never read.
            state = [kept[x](self) if x in kept else self.zeros_like(x) for x in body.parameters]
            inner = self.on_trip(node, counter, state)
            inner.kept = self.kept | kept
            return self._found(
                inner._through(body, positions, outside, given), [*carried, *outside]
            )

        found = self.checkpoints[node].run_backwards([*last, *self._found(sums, outside)], trip)
        for each, total in zip(outside, found[len(positions) :], strict=True):
            sums.replace(key_of(each), total, True)
        for k, total in zip(positions, found, strict=False):
            sums.add(key_of(node.initial[k]), total, True)


def _may_make_nan(builder: Builder, node: Map, position: int) -> bool:
    if node.op in SELECTING:
        return False
    if node.op != "multiply":
        return True
    other = node.inputs[1 - position]
    if isinstance(other, Iota) and other.value.is_constant and abs(other.value.value) < 1e38:
        return False
    return not is_contraction(builder, node)  # whose terms must stay plain products
