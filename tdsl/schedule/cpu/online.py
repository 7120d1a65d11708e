"""The nest for attention: an online softmax between two products, with a query in each lane.

A block of scores is K Q^T, and the result is gathered as V^T P^T. So keys and values are read one
number at a time from where they lie, only queries are packed, and nothing is reduced across lanes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cached_property, reduce

from tdsl.ir.dtypes import BOOL, FLOAT32, FLOAT64, INDEX, INT32
from tdsl.ir.expr.algebra import apply, cast, ceil_divide, load, maximum, minimum, swap, where
from tdsl.ir.expr.combiners import COMBINERS
from tdsl.ir.expr.expression import ZERO, Expr, axis, constant, lane, make, variable
from tdsl.ir.loops.statements import Assign, If
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Stage, accesses, extent
from tdsl.schedule.accumulators import across_lanes
from tdsl.schedule.attention import SOFTMAX_MEAN, finite
from tdsl.schedule.cpu.attention import features_of, inner_sum_of, queries_of
from tdsl.schedule.cpu.lanes import masked_loop
from tdsl.schedule.cpu.transposing import TRANSPOSE_BLOCK, transposing_copy
from tdsl.schedule.cpu.tuning import CpuNest, CpuTuning
from tdsl.schedule.cpu.words import runs_along
from tdsl.schedule.nest import Nest, Site, Wish
from tdsl.schedule.vectors import Lanes, Statements, at, loop, loops, store

# Below these, `exp` is exactly 0.
_UNDERFLOW = {FLOAT32: 105, FLOAT64: 750}


def plan_online_softmax(stage: Stage, site: Site) -> Nest:
    (key,), score, product = stage.serial, stage.values[0], inner_sum_of(stage)
    # A tile that is one query or one feature long has lost that axis.
    query = max(queries_of(stage), key=lambda a: site.hint(extent(a)), default=axis("query", 1))
    (feature,) = features_of(stage) or [axis("feature", 1)]
    lanes = site.context.processor.vector_bytes // score.dtype.bytes
    width = max(2 * lanes, TRANSPOSE_BLOCK)
    mr = min(site.context.processor.vector_registers * 3 // 4 * lanes // width, 8)
    block, scratch = TRANSPOSE_BLOCK * mr, dict[Expr, Expr]()
    rest = swap(score, {product: constant(0, product.dtype)})
    turned = {
        each: site.declare(scratch, INT32 if each.dtype is BOOL else each.dtype, block * width)
        for each in accesses([rest])
        if query in each.free and runs_along(each, key)
    }
    depth, features = (_padded(extent(each)) for each in (product.args[0], feature))
    buffers = (
        site.declare(scratch, product.dtype, depth * width),
        site.declare(scratch, score.dtype, block * width),
        *(site.declare(scratch, score.dtype, features * width) for _ in range(2)),
    )
    skips = key in rest.free and _is_monotonic(score, product)
    skips = skips and site.matters(extent(key) > 2 * block)
    choices = query, feature, mr, width, block, skips
    return OnlineSoftmax(
        stage, CpuTuning.of(site.context), *choices, turned, *buffers, scratch=scratch
    )


def _factors(product: Expr, key: Expr) -> tuple[Expr, Expr, Expr]:
    """The axis that the scores' product sums over, and its factors: of a query and of a key."""
    depth, term = product.args
    own, other = sorted(term.args, key=lambda each: key in each.free)
    return depth, own, other


def _padded(length: Expr) -> Expr:
    return ceil_divide(length, TRANSPOSE_BLOCK) * TRANSPOSE_BLOCK


def _is_monotonic(score: Expr, product: Expr) -> bool:
    """Whether a score lies between those that a smaller and a larger product would have."""
    (depth, _), allowed = product.args, ("add", "subtract", "multiply", "negative", "cast", "where")
    while score is not product:
        varying = [k for k, each in enumerate(score.args) if depth in each.free]
        if len(varying) != 1 or not score.args[varying[0]].dtype.is_float:
            return False
        if score.op not in allowed and (score.op, *varying) != ("divide", 0):
            return False
        score = score.args[varying[0]]
    return True


@record
class OnlineSoftmax(CpuNest):
    query: Expr
    feature: Expr
    mr: int  # keys, and then features, in registers
    width: int  # queries in lanes
    block: int  # keys whose scores exist at once
    skips: bool
    turned: dict[Expr, Expr]  # scratch for each mask or bias that lies along the keys
    # Scratch. The first three have a row of `width` for each term, key and feature.
    queries: Expr
    scores: Expr
    means: Expr
    results: Expr

    @property
    def wishes(self) -> list[Wish]:
        return [Wish(self.query, self.tuning.query_tile, self.width, self.width)]

    def cycles(self, lanes: int) -> float:
        return 2 / lanes

    def describe(self) -> str:
        skipping = ", skipping those that weigh nothing" if self.skips else ""
        return f"online softmax, {self.width} queries by {self.block} keys at a time{skipping}"

    def lower(self) -> Statements:
        outer = [each for each in self.stage.axes if each not in (self.query, self.feature)]
        body = loop(self.query, _Queries(self).statements(), self.width)
        nothing = *(constant(0, each.dtype) for each in self.bounds[:2]), extent(*self.stage.serial)
        return loops(outer, [Assign(self.bounds, nothing), *body] if self.skips else body)

    @property
    def bounds(self) -> tuple[Expr, ...]:
        """The largest magnitude in the keys and in the values, and from which key on that holds."""
        dtypes = {"keys": self.queries.dtype, "values": self.means.dtype, "measured": INDEX}
        return tuple(variable(f"{self.stage.name}_{name}", each) for name, each in dtypes.items())

    def measure(self) -> Statements:
        """Extend the bounds back to the block in hand."""
        (key,), (*largest, measured) = self.stage.serial, self.bounds
        depth, _, other = _factors(inner_sum_of(self.stage), key)
        further, body = axis("further", measured - key), []
        operands = at([other, self.stage.values[2]], {key: key + further})
        for bound, value, own in zip(largest, operands, (depth, self.feature), strict=True):
            outer, along = (own, further) if runs_along(value, further) else (further, own)
            held = variable(f"{bound.name}_lanes", bound.dtype, self.width)
            (vector,) = Lanes.clipped(along, self.width).of([value])
            step = loop(along, [Assign((held,), (maximum(held, abs(vector)),))], self.width)
            body += [Assign((held,), (bound,)), *loop(outer, step)]
            body.append(Assign((bound,), across_lanes(COMBINERS["max"].combine, (held,))))
        return [*body, Assign((measured,), (key,))]


@record
class _Queries:
    """The loops for one vector of queries."""

    nest: OnlineSoftmax

    @cached_property
    def inside(self) -> dict[Expr, Expr]:
        """The axes within a block, by those that step from block to block."""
        steps = {self.nest.query: self.nest.width, self.nest.stage.serial[0]: self.nest.block}
        return {a: axis(f"{a.name}_in", minimum(extent(a) - a, n)) for a, n in steps.items()}

    @cached_property
    def expressions(self) -> list[Expr]:
        """The target, the score, the value, the product in the score, and what is turned."""
        stage = self.nest.stage
        roots = [*stage.targets, *stage.values[::2], inner_sum_of(stage), *self.nest.turned]
        return at(roots, {each: each + within for each, within in self.inside.items()})

    def variable(self, name: str, like: Expr | None = None) -> Expr:
        dtype = (self.expressions[1] if like is None else like).dtype
        return variable(f"{self.nest.stage.name}_{name}", dtype, self.nest.width)

    def row(self, scratch: Expr, number: Expr) -> Expr:
        return load(scratch, number * self.nest.width + lane(self.nest.width))

    def factors(self) -> tuple[Expr, Expr, Expr]:
        return _factors(self.expressions[3], [*self.inside.values()][1])

    def statements(self) -> Statements:
        nest, (query, _), target = self.nest, self.inside.values(), self.expressions[0]
        (depth, own, _), feature = self.factors(), nest.feature
        largest, total = self.variable("largest"), self.variable("total")
        body = self._in_lanes(own, depth, nest.queries)
        body += loop(feature, store(self.row(nest.means, feature), ZERO))
        body.append(Assign((largest, total), nest.stage.parts[0].identity[:2]))
        step = [*self._scores(), *self._weights()]
        if nest.skips:
            size = self.variable("size", own)
            body.append(Assign((size,), (constant(0, own.dtype),)))
            body += loop(depth, [Assign((size,), (size + abs(self.row(nest.queries, depth)),))])
            step = self._unless_idle(step, size)
        for value, scratch in zip(self.expressions[4:], nest.turned.values(), strict=True):
            turn = self._in_lanes(cast(value, scratch.dtype), [*self.inside.values()][1], scratch)
            step = turn + step
        body += loop(nest.stage.serial[0], step, nest.block)

        mean = self.row(nest.means, feature)
        if nest.stage.parts[0].combiner is SOFTMAX_MEAN:  # masked throughout, it is 0 / 0
            body += loop(feature, store(mean, where(total.equals(0), math.nan, mean)))
        result = load(nest.results, query * _padded(extent(feature)) + feature)
        mean = load(nest.means, feature * nest.width + query)
        body += transposing_copy(mean, query, feature, extent(feature), result)
        copy = masked_loop(feature, nest.width // 2, lambda x: store(*x.of([target, result])))
        return body + loop(query, copy)

    def _in_lanes(self, value: Expr, along: Expr, scratch: Expr) -> Statements:
        """Copy `value` to a row of `scratch` for each position `along`."""
        width, (query, _) = self.nest.width, self.inside.values()
        if runs_along(value, along):
            place = load(scratch, along * width + query)
            return transposing_copy(value, along, query, constant(width), place)
        return loop(along, store(self.row(scratch, along), self._vector(value, {})))

    def _vector(self, value: Expr, positions: dict[Expr, Expr]) -> Expr:
        query, _ = self.inside.values()
        return Lanes.clipped(query, self.nest.width, ZERO).of([value], positions)[0]

    def _score(self, product: Expr, number: Expr) -> Expr:
        """Of the block's key `number`, given its product with the queries."""
        (query, key), (_, score, _, inner_sum, *turned) = self.inside.values(), self.expressions
        known = {
            each: cast(load(scratch, key * self.nest.width + query), each.dtype)
            for each, scratch in zip(turned, self.nest.turned.values(), strict=True)
        }
        return self._vector(swap(score, known | {inner_sum: product}), {key: number})

    def _micro_kernel(
        self,
        rows: Expr,
        terms: Expr,
        factor: Expr,
        scratch: Expr,
        finish: Callable[[list[tuple[Expr, Expr]]], Statements],
    ) -> Statements:
        """For `mr` of `rows` at a time, sum `factor` times the rows of `scratch` over `terms`."""
        # Rows past the end repeat the last one: they give the same values to the same place.
        numbers = [minimum(rows + k, extent(rows) - 1) if k else rows for k in range(self.nest.mr)]
        sums = tuple(
            self.variable(f"{scratch.name[-1]}_row{k}", factor) for k in range(len(numbers))
        )
        added = tuple(
            make("fma", factor.dtype, (*at([factor], {rows: n}), self.row(scratch, terms), total))
            for n, total in zip(numbers, sums, strict=True)
        )
        body = [Assign(sums, (constant(0, factor.dtype),) * len(sums))]
        done = finish(list(zip(numbers, sums, strict=True)))
        return loop(rows, [*body, *loop(terms, [Assign(sums, added)]), *done], self.nest.mr)

    def _scores(self) -> Statements:
        nest, peak, (depth, _, other) = self.nest, self.variable("peak"), self.factors()

        def finish(rows: list[tuple[Expr, Expr]]) -> Statements:
            scores = [self._score(product, number) for number, product in rows]
            # A NaN may be passed over, since its weight makes the total NaN.
            top = reduce(lambda old, new: where(new > old, new, old), scores, peak)
            pairs = zip(rows, scores, strict=True)
            stores = [x for (n, _), score in pairs for x in store(self.row(nest.scores, n), score)]
            return [Assign((peak,), (top,)), *stores]

        products = self._micro_kernel(
            [*self.inside.values()][1], depth, other, nest.queries, finish
        )
        return [Assign((peak,), (self.variable("largest"),)), *products]

    def _weights(self) -> Statements:
        """The mean is kept, and not the weighted sum, which could overflow where NumPy does not."""
        nest, (_, key) = self.nest, self.inside.values()
        names = "largest", "total", "peak", "weight", "added", "kept", "share"
        largest, total, peak, weight, added, kept, share = map(self.variable, names)
        scale = 1 << (nest.block - 1).bit_length()
        raised = [
            Assign((weight,), (apply("exp", self.row(nest.scores, key) - finite(peak)),)),
            Assign((added,), (added + weight,)),
            *store(self.row(nest.scores, key), weight * (1 / scale)),
        ]
        earlier = total * apply("exp", largest - finite(peak))
        divisor = where((earlier + added).equals(0), 1, earlier + added)

        def finish(rows: list[tuple[Expr, Expr]]) -> Statements:
            means = [self.row(nest.means, number) for number, _ in rows]
            sums = tuple(each for _, each in rows)
            new = tuple(a * kept + b * share for a, b in zip(means, sums, strict=True))
            return [
                Assign(sums, new),
                *(x for pair in zip(means, sums, strict=True) for x in store(*pair)),
            ]

        return [
            Assign((added,), (constant(0, added.dtype),)),
            *loop(key, raised),
            Assign(
                (kept, share, total, largest),
                (earlier / divisor, scale / divisor, earlier + added, peak),
            ),
            *self._micro_kernel(nest.feature, key, self.expressions[2], nest.scores, finish),
        ]

    def _unless_idle(self, step: Statements, size: Expr) -> Statements:
        """Skip a block that would change nothing: every weight is 0, and every value finite.

        A product is at most the `size` of its query times the largest number in the keys.
        If either is not finite, nor is that bound, and only a mask that drops the product holds.
        """
        nest, (query, key) = self.nest, self.inside.values()
        largest, width = self.variable("largest"), nest.width
        cutoff = largest - (abs(largest) / 1024 + _UNDERFLOW[largest.dtype])
        is_spare = lane(width) >= extent(query)
        is_idle = variable(f"{nest.stage.name}_idle", BOOL)
        quiet = variable(f"{nest.stage.name}_quiet", BOOL, width)

        def conclude() -> Statements:
            return [Assign((is_idle,), across_lanes(COMBINERS["min"].combine, (quiet,)))]

        def are_quiet(products: list[Expr], number: Expr) -> Expr:
            tests = (self._score(each, number) <= cutoff for each in products)
            return is_spare | reduce(operator.and_, tests)

        keys, values, measured = nest.bounds
        bound = size * keys * 2
        thorough = [
            If(nest.stage.serial[0] < measured, tuple(nest.measure())),
            Assign((quiet,), (values < math.inf,)),
            *loop(key, [Assign((quiet,), (quiet & are_quiet([bound, -bound], key),))]),
            *conclude(),
        ]
        # One key tells cheaply of most blocks that they are needed.
        glance = Assign((quiet,), (are_quiet([constant(0, size.dtype)], ZERO),))
        return [glance, *conclude(), If(is_idle, tuple(thorough)), If(~is_idle, tuple(step))]
