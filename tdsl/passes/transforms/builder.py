"""Adding nodes to a graph that is being traced: operands broadcast, and shapes may be stale."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial, reduce
from typing import Any, Protocol, TypeAlias, TypeVar

from tdsl.ir.dtypes import BOOL, FLOAT32, INDEX, INT64, DType, complex_of
from tdsl.ir.expr import algebra, index
from tdsl.ir.expr.expression import ONE, TRUE, ZERO, Expr, constant, dynamic
from tdsl.ir.expr.scalar_ops import SCALAR_OPS
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import (
    Bind,
    Branch,
    Carried,
    Iota,
    Loop,
    Map,
    Node,
    Reduce,
    Region,
    Reindex,
    Scan,
    Scatter,
    Shape,
    Source,
    axes_of,
)
from tdsl.ir.graph.regions import make_branch, make_loop, make_outputs
from tdsl.passes.transforms.markers import Stopped, Variable

AnyNode = TypeVar("AnyNode", bound=Node)
Operand: TypeAlias = Node | float


class Recording(Protocol):
    """The trace, as these passes see it."""

    sizes: Sizes

    @property
    def nodes(self) -> list[Node]:
        """Those of the innermost region so far."""

    def region(self) -> AbstractContextManager[list[Node]]:
        """Within it, nodes go to a new list."""


def widened(dtype: DType) -> DType:
    """16-bit floats are stored, but computed in float32."""
    return FLOAT32 if dtype.is_float and dtype.bytes == 2 else dtype


def is_inexact(dtype: DType) -> bool:
    return dtype.kind in "fc"


def is_literal(node: Operand, value: float) -> bool:
    if not isinstance(node, Node):
        return node == value
    return isinstance(node, Iota) and node.value.is_constant and node.value.value == value


class Builder:
    """There is one for each trace."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.source: Source | None = None
        self.order = 0  # how many differentiations are under way
        self._symbols = 0

    @property
    def sizes(self) -> Sizes:
        return self.recording.sizes

    def place(self, node: AnyNode) -> AnyNode:
        self.recording.nodes.append(node)
        return node

    def add(self, kind: type[AnyNode], **fields: Any) -> AnyNode:
        return self.place(kind(source=self.source, **fields))

    def derive_from(self, node: Node, word: str) -> None:
        """Give the next nodes the user's line of `node`, and a name such as `grad sum`."""
        if source := node.source:
            self.source = Source(source.file, source.line, f"{word} {source.function}".strip())

    # Shapes

    def shape(self, node: Node) -> Shape:
        return tuple(map(self.sizes.resolve, node.shape))

    def size(self, shape: Iterable[Expr]) -> int:
        """The number of elements in this call. Only a choice of equal results may rest on it."""
        return int(self.sizes.hint(index.product(shape)))

    def holds(self, condition: Expr) -> bool:
        """True only if `condition` holds in every call that uses this trace."""
        return not condition.is_dynamic and self.sizes.decide(condition)

    def positions(self, own: Shape, shape: Shape) -> tuple[Expr, ...]:
        """Where an operand of shape `own` is read, when it broadcasts to `shape`."""
        first = len(shape) - len(own)
        return tuple(
            ZERO if n is not wanted and self._is_one(n) else at
            for n, wanted, at in zip(own, shape[first:], axes_of(shape)[first:], strict=True)
        )

    def _is_one(self, extent: Expr) -> bool:
        return self.sizes.hint(extent) == 1 and self.holds(extent.equals(1))

    def common_shape(self, nodes: Iterable[Node]) -> Shape:
        shapes = list(map(self.shape, nodes))
        result = [ONE] * max(map(len, shapes))
        for shape in shapes:
            for k, extent in enumerate(shape, len(result) - len(shape)):
                if extent not in (ONE, result[k]) and self._is_one(result[k]):
                    result[k] = extent
        return tuple(result)

    # Primitives

    def iota(self, shape: Shape, value: Expr) -> Node:
        value = algebra.cast(value, INT64) if value.dtype is INDEX else value
        return self.add(Iota, shape=shape, dtype=value.dtype, value=value)

    def full(self, shape: Shape, dtype: DType, value: float = 0) -> Node:
        return self.iota(shape, constant(value, dtype))

    def zeros_like(self, node: Node) -> Node:
        return self.full(self.shape(node), node.dtype)

    def variable(self, x: Node) -> Node:
        """The same values, in a node that nothing uses yet and no one takes for a constant."""
        shape = self.shape(x)
        fields = {"name": "variable", "indices": axes_of(shape)}
        return self.add(Variable, shape=shape, dtype=x.dtype, inputs=(x,), **fields)

    def stopped(self, x: Node) -> Node:
        like: dict[str, Any] = {"shape": x.shape, "dtype": x.dtype, "source": x.source}
        return self.place(Stopped(op="cast", inputs=(x,), compute=(x.dtype,), **like))

    def numbering(self, shape: Shape) -> Node:
        """Each element's place in row-major order."""
        return self.iota(shape, flat_position(axes_of(shape), shape))

    def cast(self, x: Node, dtype: DType) -> Node:
        if x.dtype is dtype:
            return x
        shape = self.shape(x)
        return self.add(Map, op="cast", inputs=(x,), compute=(x.dtype,), shape=shape, dtype=dtype)

    def map(self, op: str, *operands: Operand) -> Node:
        """Numbers take the dtype of the nodes, which all have one, bar the condition of `where`."""
        first = int(op == "where")
        dtype = next(each.dtype for each in operands[first:] if isinstance(each, Node))
        shape = self.common_shape(each for each in operands if isinstance(each, Node))
        inputs = [x if isinstance(x, Node) else self.full((), dtype, x) for x in operands]
        if dtype.is_complex and op == "add":
            sums = [
                self.map(op, *[self.part(x, name) for x in inputs]) for name in ("real", "imag")
            ]
            return self.complex(*sums)
        if op == "multiply":
            for one, other in (inputs, inputs[::-1]):
                if is_literal(one, 1):
                    return self.broadcast(other, shape)
        compute = (BOOL, dtype, dtype) if first else (widened(dtype),) * len(inputs)
        dtype = BOOL if SCALAR_OPS[op].is_predicate else dtype
        return self.add(Map, op=op, inputs=tuple(inputs), compute=compute, shape=shape, dtype=dtype)

    def part(self, z: Node, name: str) -> Node:
        fields = {"shape": self.shape(z), "dtype": z.dtype.part, "compute": (z.dtype,)}
        return self.add(Map, op=name, inputs=(z,), **fields)

    def complex(self, real: Node, imaginary: Node) -> Node:
        fields = {"shape": self.shape(real), "dtype": complex_of(real.dtype)}
        return self.add(
            Map, op="complex", inputs=(real, imaginary), compute=(real.dtype,) * 2, **fields
        )

    def total(self, terms: Iterable[Node | None]) -> Node | None:
        """None stands for zero."""
        given = list(filter(None, terms))
        if not given:
            return None
        nonzero = [each for each in given if not is_literal(each, 0)] or given[:1]
        return self.broadcast(reduce(partial(self.map, "add"), nonzero), self.common_shape(given))

    def reindex(
        self,
        x: Node,
        name: str,
        shape: Shape,
        indices: Sequence[Expr],
        mask: Expr = TRUE,
        tensors: Sequence[Node] = (),
    ) -> Node:
        """Zero where the mask is false."""
        if mask is TRUE and shape == self.shape(x) and tuple(indices) == axes_of(shape):
            return x
        if mask is TRUE and isinstance(x, Iota) and x.value.is_constant:
            return self.iota(shape, x.value)
        fill = None if mask is TRUE else constant(0, x.dtype)
        fields = {"name": name, "indices": tuple(indices), "mask": mask, "fill": fill}
        return self.add(Reindex, shape=shape, dtype=x.dtype, inputs=(x, *tensors), **fields)

    def broadcast(self, x: Node, shape: Shape) -> Node:
        return self.reindex(x, "broadcast", shape, self.positions(self.shape(x), shape))

    def spread(self, x: Node, shape: Shape, axes: Sequence[int]) -> Node:
        """The result of a reduction over `axes` of `shape`, with a unit axis for each again."""
        kept = tuple(ONE if k in axes else n for k, n in enumerate(shape))
        indices = [at for k, at in enumerate(axes_of(kept)) if k not in axes]
        return self.reindex(x, "reshape", kept, indices)

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        shape = tuple(self.shape(x)[k] for k in order)
        indices = [axes_of(shape)[list(order).index(k)] for k in range(len(shape))]
        return self.reindex(x, "transpose", shape, indices)

    def reduce(self, combiner: str, x: Node, axes: Iterable[int], is_product: bool = False) -> Node:
        if not (axes := tuple(axes)):
            return x
        shape = tuple(n for k, n in enumerate(self.shape(x)) if k not in axes)
        fields = {"combiner": combiner, "axes": axes, "compute": widened(x.dtype)}
        return self.add(
            Reduce, is_product=is_product, shape=shape, dtype=x.dtype, inputs=(x,), **fields
        )

    def scan(self, combiner: str, x: Node, axis: int) -> Node:
        fields = {"combiner": combiner, "axis": axis, "compute": widened(x.dtype)}
        return self.add(Scan, shape=self.shape(x), dtype=x.dtype, inputs=(x,), **fields)

    def scatter(
        self,
        base: Node,
        update: Node,
        indices: Sequence[Expr],
        combiner: str | None = None,
        mask: Expr = TRUE,
        tensors: Sequence[Node] = (),
    ) -> Node:
        fields = {"indices": tuple(indices), "mask": mask, "combiner": combiner}
        inputs = (base, update, *tensors)
        return self.add(Scatter, shape=self.shape(base), dtype=base.dtype, inputs=inputs, **fields)

    def row(self, x: Node, at: Expr) -> Node:
        shape = self.shape(x)[1:]
        return self.reindex(x, "slice", shape, (at, *axes_of(shape)))

    def with_row(self, x: Node, at: Expr, row: Node) -> Node:
        return self.scatter(x, row, (at, *axes_of(self.shape(row))))

    # Control flow

    def symbol(self, lowest: int | None = 0, limit: Expr | None = None) -> Expr:
        self._symbols += 1
        return dynamic(f"trip{self._symbols}", lowest, limit)

    def bind(self, value: Node, lowest: int | None = 0, limit: Expr | None = None) -> Expr:
        symbol = self.symbol(lowest, limit)
        return self.add(Bind, shape=(), dtype=INT64, inputs=(value,), symbol=symbol).symbol

    def region(self, body: Callable[..., Iterable[Node]], like: Sequence[Node] = ()) -> Region:
        with self.recording.region() as nodes:
            parameters = tuple(self.add(Carried, shape=self.shape(x), dtype=x.dtype) for x in like)
            results = tuple(body(*parameters))
        return Region(parameters, tuple(nodes), results)

    def loop(
        self,
        trips: Expr | None,
        initial: Sequence[Node],
        body: Callable[..., Iterable[Node]],
        going: int | None = None,
    ) -> list[Node]:
        """`body(counter, *carried)` gives the next values."""
        counter, source = self.symbol(0, trips), self.source
        region = self.region(lambda *carried: body(counter, *carried), initial)
        return self._finish(make_loop(counter, initial, region, going, source))

    def branch(
        self, condition: Node, regions: Sequence[Region], side: Callable[[Region], Iterable[Node]]
    ) -> list[Node]:
        """A branch whose sides are what `side` makes of two others."""
        source = self.source
        if_true, if_false = (self.region(lambda each=each: side(each)) for each in regions)
        return self._finish(make_branch(condition, if_true, if_false, source))

    def _finish(self, control: Loop | Branch) -> list[Node]:
        return [self.place(each) for each in make_outputs(self.place(control))]


def flat_position(positions: Sequence[Expr], extents: Sequence[Expr]) -> Expr:
    total = ZERO
    for position, extent in zip(positions, extents, strict=True):
        total = total * extent + position
    return total


def _operator(op: str, swap: bool = False) -> Callable[[Term, Term | float], Term]:
    return lambda self, other: self.of(op, other, self) if swap else self.of(op, self, other)


class Term:
    """A node with arithmetic, so that a rule reads as its formula. It is made when first used."""

    def __init__(self, builder: Builder, make: Node | Callable[[], Node]) -> None:
        self.builder, self._make = builder, make

    @cached_property
    def node(self) -> Node:
        return self._make if isinstance(self._make, Node) else self._make()

    def of(self, op: str, *operands: Term | float) -> Term:
        nodes = [each.node if isinstance(each, Term) else each for each in operands]
        return Term(self.builder, self.builder.map(op, *nodes))

    def __call__(self, op: str, *others: Term | float) -> Term:
        """`x("cos")`, `x("power", y)`, `condition("where", x, y)`."""
        return self.of(op, self, *others)

    def like(self, other: Term) -> Term:
        return Term(self.builder, self.builder.cast(self.node, other.node.dtype))

    def __neg__(self) -> Term:
        return self("negative")

    def __invert__(self) -> Term:
        return self("invert")

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    equals, differs = _operator("equal"), _operator("not_equal")
