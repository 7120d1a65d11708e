"""A plan's stages with their accesses by logical index, and their values in TT-Lang's terms."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tdsl.ir.dtypes import BOOL, FLOAT32, INDEX
from tdsl.ir.errors import ScheduleError
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import cast, conjuncts, evaluate, read
from tdsl.ir.expr.expression import ONE, TRUE, ZERO, Expr, buffer, constant, postorder
from tdsl.ir.graph.nodes import Source
from tdsl.ir.specs import BlockFloat, TensorSpec
from tdsl.ir.stages.stage import Kind, Part, Stage, accesses
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.tiled.costs import multicast
from tdsl.schedule.tiled.geometry import length_of, logical_indices
from tdsl.schedule.tiled.planning import TiledKernel
from tdsl.schedule.tiled.search import Choice
from tdsl.tt_lang import values
from tdsl.tt_lang.source import Names, text_at
from tdsl.tt_lang.tensors import FORMATS, Tensor
from tdsl.tt_lang.values import NO, YES, both, inequality, number, operation, select

_RESULTS = {"sum": "total", "max": "largest", "min": "smallest", "softmax_mean": "attended"}
_TRUTHS = {"add": "maximum", "multiply": "minimum"}  # NumPy's arithmetic on bools


@dataclass(eq=False)
class Step:
    stage: Stage
    blocks: Mapping[Expr, int]  # the plan's
    multicast: frozenset[Expr]  # the buffers that one core fetches for several
    is_swept: bool

    @cached_property
    def axes(self) -> tuple[Expr, ...]:
        """In the order of the plan's loops, outermost first."""
        return *self.stage.axes, *self.stage.serial


@dataclass(eq=False)
class Launch:
    name: str
    choice: Choice
    steps: list[Step]


def refusal(what: str, sources: Sequence[Source], remedy: str = "", op: str = "") -> ScheduleError:
    """It names the call among `sources` that is most like `op`, or else the last."""
    like = [each for each in sources if op and op in each.function.replace("arc", "a")]
    message = f"TT-Lang cannot express {what}{'; ' * bool(remedy)}{remedy}"
    for source in (like or sources)[-1:]:
        message = f"{source.function or op} at {source.place}: {message}"
    return ScheduleError(message)


class Translator:
    """It collects the tensors of the steps that it makes."""

    def __init__(self, storage: Storage, scalars: Mapping[Expr, Any], names: Names) -> None:
        self.storage, self.scalars, self.names = storage, scalars, names
        self.tensors: dict[Expr, Tensor] = {}
        self.sources: Sequence[Source] = ()
        self.lowest: dict[Expr, float] = {}  # for buffers that are known not to be negative
        self.unsafe: set[Expr] = set()  # buffers that may hold NaN even if no argument does
        for each in storage.arguments:
            self._declare(each, storage.layouts[each].shape, "argument")
        for each, shape in storage.results:
            self._declare(each, shape, "result")

    def _declare(self, source: Expr, shape: Sequence[Expr], role: str) -> Tensor:
        spec: TensorSpec | None = self.storage.stored.get(source)
        extents = tuple(int(each.value) for each in shape)
        dtype = spec.dtype if spec and isinstance(spec.dtype, BlockFloat) else source.dtype.numpy
        is_truth = source.dtype is BOOL and role not in ("argument", "result")
        tensor = Tensor(source.name, extents, "bfloat16" if is_truth else dtype.name, role, spec)
        if not tensor.is_given and tensor.dtype not in FORMATS:
            is_float = role == "constant" or source.dtype.is_float
            tensor.dtype = "float32" if is_float else tensor.dtype
        return self.tensors.setdefault(source, tensor)

    def launch(self, kernel: TiledKernel) -> Launch:
        choice, steps = kernel.choice, []
        swept = choice.sweep.steps if choice.sweep else range(0)
        for place, stream in enumerate(choice.streams):
            stage, transfers = stream.step.stage, stream.step.transfers
            self.sources = stage.sources
            if stage.kind not in (Kind.MAP, Kind.REDUCE):
                what = "a running total" if stage.kind is Kind.SCAN else "a write to some elements"
                raise refusal(what, stage.sources)
            parts = tuple(self._part(each, place in swept) for each in stage.parts)
            serial = sorted(stage.serial, key=stream.step.axes.index)
            sent = (x.access.buffer for x in transfers if multicast(stream, x, choice.split) > 1)
            stage = replace(stage, serial=tuple(serial), parts=parts)
            steps.append(Step(stage, stream.blocks, frozenset(sent), place in swept))
        if swept:
            _end_sweep(steps, swept)
        return Launch(kernel.name, choice, steps)

    def _part(self, part: Part, is_swept: bool) -> Part:
        name = part.combiner.name if part.combiner else None
        if name is not None and name not in _RESULTS:
            raise refusal(f"the reduction {name}", self.sources, op=name)
        terms = _Terms(self, is_swept)
        targets = tuple(map(self.access, part.targets))
        part = replace(part, targets=targets, values=tuple(terms.of(x) for x in part.values))
        value, source = part.values[0], targets[0].buffer
        self.lowest[source] = min(values.lowest(value, self.lowest), 0)
        is_made = any(map(values.may_leave_domain, postorder([value])))
        if name is None and (is_made or not self.unsafe.isdisjoint(value.free)):
            self.unsafe.add(source)
        return part

    def access(self, access: Expr) -> Expr:
        """Without its mask, and with an index for each axis of the user's array."""
        source, storage = access.buffer, self.storage
        if any(name.op != "axis" for each in access.indices for name in each.free):
            raise refusal("an index that is known only at run time", self.sources, op="getitem")
        if source not in self.tensors:
            role = "constant" if source in storage.constants else "intermediate"
            self._declare(source, storage.layouts[source].shape, role)
            self.tensors[source].values = storage.constants.get(source)
        tensor, indices = self.tensors[source], logical_indices(access, storage)
        if tensor.dtype not in FORMATS:
            raise refusal(
                f"a tensor of {tensor.dtype}", self.sources, "use float32, bfloat16 or bfloat8_b"
            )
        if tensor.role == "result":
            indices = self._in_result(access)
        return read(source, (ZERO,) * (len(tensor.shape) - len(indices)) + tuple(indices))

    def _in_result(self, access: Expr) -> tuple[Expr, ...]:
        """A result can be a reshaped or transposed view of the buffer that its stage writes."""
        shape, own = dict(self.storage.results)[access.buffer], self.storage.layouts[access.buffer]
        strides = self.storage.result_strides.get(access.buffer, Layout.dense(shape).strides)
        flat = own.offset(access.indices)
        return tuple(
            ZERO if n is ONE else flat // s % n for n, s in zip(shape, strides, strict=True)
        )

    def table(self, expr: Expr) -> Expr:
        """A constant tensor that holds what depends only on positions and on other constants."""
        axes = sorted((each for each in expr.free if each.op == "axis"), key=lambda x: x.name)
        grids = np.meshgrid(*(np.arange(length_of(x)) for x in axes), indexing="ij", sparse=True)
        known: dict[Expr, Any] = {**self.scalars, **dict(zip(axes, grids, strict=True))}
        for each in accesses([expr]):
            array = self.storage.constants[each.buffer]
            pairs = zip(each.indices, array.shape, strict=True)
            found = array[tuple(np.clip(evaluate(at, known), 0, n - 1) for at, n in pairs)]
            known[each] = np.where(evaluate(each.mask, known), found, array.dtype.type(0))
        shape = [*map(length_of, axes)]
        array = np.broadcast_to(evaluate(expr, known), shape)
        if not axes:
            return _literal(array.item(), expr)
        source = buffer(f"table.{len(self.tensors)}", BOOL if expr.dtype is BOOL else FLOAT32)
        table = self._declare(source, [*map(constant, shape)], "constant")
        table.name, table.values = "table", array
        return read(source, axes)

    def name_tensors(self, steps: Sequence[Step]) -> None:
        """After the variable that the user's line assigns, or else after what makes each."""
        made = [(x.stage, part, t) for x in steps for part in x.stage.parts for t in part.targets]
        lines = {t.buffer: _line_of(stage) for stage, _, t in made}
        last = {line: source for source, line in lines.items()}
        named = set(self.storage.arguments)
        for stage, part, target in made:
            if (source := target.buffer) in named:
                continue
            named.add(source)
            tensor, text = self.tensors[source], text_at(stage.sources[-1]) if stage.sources else ""
            assigned = re.match(r"(\w+)\s*[-+*/]?=(?!=)", text)
            variable = assigned[1] if assigned and "lambda" not in text else ""
            if not re.fullmatch(r"t\d+_*", source.name):
                wanted = re.sub(r"^t\d+_", "", source.name)
            elif tensor.role == "result" or (variable and last[lines[source]] is source):
                wanted = variable or "out"
            else:
                wanted = f"{variable}_{_kind_of(stage, part)}"
            tensor.name = self.names.new(wanted)
        for source, tensor in self.tensors.items():
            if source not in named:
                tensor.name = self.names.new(tensor.name)


def _line_of(stage: Stage) -> str:
    return stage.sources[-1].place if stage.sources else ""


def _kind_of(stage: Stage, part: Part) -> str:
    if part.combiner is not None:
        return "product" if part.is_product else _RESULTS[part.combiner.name]
    op = part.values[0].op
    called = stage.sources[-1].function if stage.sources else ""
    return op if op in values.FUNCTIONS else called or "value"


def _literal(value: Any, like: Expr) -> Expr:
    return (YES if value else NO) if like.dtype is BOOL else number(float(value))


def _end_sweep(steps: list[Step], swept: range) -> None:
    """Adapt the step after a sweep, which divides the weighted sum by the sum of the weights."""
    stage = steps[swept.stop].stage
    value, later = stage.values[0], [x for each in steps[swept.stop :] for x in each.stage.reads]
    carried = [each for place in swept for each in steps[place].stage.targets]
    before = (each for step in steps[: swept.start] for each in step.stage.targets)
    unread = [each for each in before if each in carried and each not in later]
    if not unread:  # the keys come in chunks, and all of this one's may be masked
        value = values.divide(value.args[0], operation("maximum", value.args[1], 1))
    for each in unread:  # this changes nothing, but a block has to be read before it is popped
        value = operation("maximum", value, operation("minimum", each, NO))
    steps[swept.stop].stage = replace(stage, parts=(replace(stage.parts[0], values=(value,)),))


class _Terms:
    """Values are float32 throughout, so a cast between floats does nothing."""

    def __init__(self, owner: Translator, is_swept: bool) -> None:
        self.owner, self.is_swept = owner, is_swept
        self.done: dict[tuple[Expr, Expr], Expr] = {}

    def of(self, expr: Expr, known: Expr = TRUE) -> Expr:
        """`known` holds wherever the value is used."""
        if (expr, known) not in self.done:
            self.done[expr, known] = self._translated(expr, known)
        return self.done[expr, known]

    def _translated(self, expr: Expr, known: Expr) -> Expr:
        owner, op, args = self.owner, expr.op, expr.args
        if op == "constant":
            return _literal(expr.value, expr)
        if op == "read":
            mask = both(self.of(x) for x in conjuncts(expr.mask) if x not in conjuncts(known))
            return select(mask, owner.access(expr), NO if expr.dtype is BOOL else 0)
        if op in ("less", "equal") and args[0].dtype is INDEX and _is_affine(args[1] - args[0]):
            gap = args[1] - args[0]
            return inequality(gap - 1) if op == "less" else both(map(inequality, (gap, -gap)))
        foreign = [x.dtype for x in (expr, *args) if not (x.dtype.is_float or x.dtype is BOOL)]
        read_from = [each for each in expr.free if each.op == "buffer"]
        is_known = all(each in owner.storage.constants for each in read_from)
        if is_known and (foreign or not read_from):
            return owner.table(expr)
        if foreign:
            for each in accesses([expr]):
                owner.access(each)
            what = f"arithmetic in {foreign[0].numpy.name}"
            raise refusal(what, owner.sources, "use float32 or bfloat16", op)
        if (
            op == "where"
            and self.is_swept
            and args[0] is args[2].equals(constant(-np.inf, FLOAT32))
        ):
            return values.finite(self.of(args[2], known))
        if op == "where":
            sides = self.of(args[1], known & args[0]), self.of(args[2], known)
            if owner.unsafe.isdisjoint(args[1].free | args[2].free):
                return select(self.of(args[0]), *sides)
            # Only TT-Lang's own `where` can leave out a NaN that is stored already.
            return operation("where", select(self.of(args[0]), 1, 0), *sides)
        if op == "cast" and expr.dtype is BOOL:
            return self.of(cast(args[0], FLOAT32).differs(0), known)
        operands = [self.of(each, known) for each in args]
        if op == "cast":
            return select(operands[0], 1, 0) if args[0].dtype is BOOL else operands[0]
        op = _TRUTHS.get(op, op) if args[0].dtype is BOOL else op
        if op in values.FUNCTIONS or op in values.OPERATORS or op == "negative":
            return values.marked(operation(op, *operands), owner.lowest)
        if op in values.COMPOSED and (composed := values.COMPOSED[op](*operands)) is not None:
            return composed
        name = (
            expr.value.name if op == "call" else "isnan" if args[0] is args[-1] and args[1:] else op
        )
        raise refusal(f"the function {name}", owner.sources, op=name)


def _is_affine(position: Expr) -> bool:
    return all(len(x) < 2 and all(y.op == "axis" for y in x) for x in index.polynomial(position))
