"""One kernel as a sequential program for its reader, its compute thread and its writer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tdsl.ir.dtypes import FLOAT32, INDEX
from tdsl.ir.expr.algebra import evaluate, maximum, minimum, substitute
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, axis, variable
from tdsl.ir.specs import TILE, tiles_in
from tdsl.ir.stages.stage import Kind
from tdsl.schedule.tiled.splits import Core
from tdsl.schedule.tiled.streams import BLOCKS_DEEP
from tdsl.tt_lang.blocks import Blocks, strays
from tdsl.tt_lang.buffers import Buffer, Buffers, Masks, masks_for
from tdsl.tt_lang.expressions import Printer, Term
from tdsl.tt_lang.layouts import moves_elements, widest
from tdsl.tt_lang.reductions import edges, reduction
from tdsl.tt_lang.source import COMPUTE, READER, WRITER, Code, Names, let, loop, quoted
from tdsl.tt_lang.tensors import Frame, Tensor
from tdsl.tt_lang.values import both, guarded, select
from tdsl.tt_lang.work import Work


class Threads:
    def __init__(self, blocks: Blocks, names: Names, are_shared: bool, outputs_deep: int) -> None:
        self.blocks, self.steps, self.tensors = blocks, blocks.steps, blocks.tensors
        self.names, self.outputs_deep = names, outputs_deep
        self.buffers = Buffers(names, are_shared)
        self.used: dict[Tensor, None] = {}
        self.masks: dict[Masks, str] = {}
        self.nets: dict[tuple[tuple[Core, ...], ...], str] = {}
        self.queues: dict[Expr, str] = {}  # the dataflow buffer of each
        self.in_hand: dict[Expr, str] = {}  # blocks that stay from one step to the next
        self.products: dict[tuple[int, Expr], str] = {}  # totals that go straight to an epilogue
        self.written = {each for step in self.steps for each in step.stage.written}
        self.swept = [place for place, step in enumerate(self.steps) if step.is_swept]
        self.before_sweep: list[Code] = []
        self.after_sweep: list[Code] = []
        self.departures = list(blocks.departures())
        self._labels: dict[str, str] = {}
        self.work = Work(blocks.split, {a: self._role(a) for a in blocks.split.tile}, names)
        self.starts = {a: self._start(a, number) for a, number in self.work.numbers.items()}
        self.program = self.work.around(self._unit())

    def label(self, wanted: str) -> str:
        """A name that every step may use afresh."""
        return self._labels.get(wanted) or self._labels.setdefault(wanted, self.names.new(wanted))

    def _role(self, along: Expr) -> str:
        accesses = (each for step in self.steps for each in reversed(step.stage.accesses))
        frames = sorted(
            (self.tensors[x.buffer].frame(x) for x in accesses), key=lambda x: x.count(None)
        )
        return next((("row", "column")[x.index(along)] for x in frames if along in x), "batch")

    def _start(self, along: Expr, number: Expr) -> Expr:
        """A last unit that would be smaller moves back instead, and overlaps the one before."""
        span, count = self.blocks.spans[along], self.blocks.counts[along]
        if count % span == 0:
            return span * number
        stride = math.gcd(span, count)
        start = minimum(span // stride * number, (count - span) // stride)
        return stride * self.work.named(
            f"first_{self._role(along)}", start, (count - span) // stride + 1
        )

    def _unit(self) -> list[Code]:
        sweep, counter = self.blocks.sweep, ZERO
        if sweep is not None:
            span, count = self.blocks.spans[sweep.axis], self.blocks.counts[sweep.axis]
            counter = axis(self.names.new("key_block"), count // span)
            self.starts[sweep.axis] = span * counter
        body, last_notes = list[Code](), list[str]()
        for place, step in enumerate(self.steps):
            notes = quoted(step.stage.sources) or last_notes
            own = _StepCode(self, place).build()
            is_new = notes != last_notes or place - 1 in self.swept[-1:] or place in self.swept[:1]
            body.append(Code("", body=own, notes=notes if is_new else ()))
            last_notes = notes
        if sweep is None:
            return body
        first, stop = self.swept[0], self.swept[-1] + 1
        inside = body[first:stop]
        if (needed := self._needed(counter)) is not TRUE:
            inside = [Code(f"if {needed}:", body=inside)]
        turns = loop(counter.name, counter.args[0], inside)
        return [*body[:first], *self.before_sweep, turns, *self.after_sweep, *body[stop:]]

    def _needed(self, counter: Expr) -> Expr:
        """Whether a block of keys has a score that is not masked."""
        blocks, sweep = self.blocks, self.blocks.sweep
        assert sweep is not None
        if any(self.steps[place].multicast for place in self.swept):
            return TRUE
        starts = {each: start * blocks.granules[each] for each, start in self.starts.items()}
        needed = sweep.needed(starts, {a: n * blocks.granules[a] for a, n in blocks.spans.items()})
        axes = [*(needed.free - {counter}), counter]
        grids = np.meshgrid(*(np.arange(x.args[0].value) for x in axes), indexing="ij", sparse=True)
        found = np.atleast_1d(evaluate(needed, dict(zip(axes, grids, strict=True))))
        # What a unit holds for its sweep has to be read, so none may skip every block.
        if found.any(-1).all():
            return needed
        self.departures.append("a unit whose keys are all masked still takes its first block")
        return needed | counter.equals(0)

    def next_use(self, source: Expr, place: int) -> int | None:
        """The step that next reads what step `place` leaves in a queue."""
        later = list(range(place + 1, len(self.steps)))
        if place in self.swept:  # any turn may be the last
            again = [each for each in self.swept if each > place] + self.swept
            orders = [later, again]
        else:
            orders = [later]
        for order in orders:
            for stage, each in ((self.steps[each].stage, each) for each in order):
                if any(access.buffer is source for access in stage.reads):
                    return each
                if source in stage.written:
                    break
        return None

    def lifetime(self, first: int, last: int) -> tuple[int, int]:
        """What is alive in a part of a sweep and outside it is alive in all of it."""
        if (first in self.swept) == (last in self.swept):
            return first, last
        return min(first, self.swept[0]), max(last, self.swept[-1])


class _StepCode:
    """Each block is taken inside the last loop that changes it, and stays for the loops within."""

    def __init__(self, threads: Threads, place: int) -> None:
        self.threads, self.place, self.step = threads, place, threads.steps[place]
        self.blocks, self.tensors, self.stage = threads.blocks, threads.tensors, self.step.stage
        step, blocks = self.step, self.blocks
        self.tiled = [each for each in step.axes if each in blocks.tiled[step]]
        self.loops = blocks.loops(step)
        self.counters: dict[Expr, Expr] = {}
        for each in self.loops:
            frame = self.tensors[self.stage.written[0]].frame(self.stage.targets[0])
            role = ("row", "column")[frame.index(each)] if each in frame else "batch"
            name = "depth_block" if each in self.stage.serial else f"{role}_block"
            while threads.label(name) in (x.name for x in self.counters.values()):
                name = f"inner_{name}"
            self.counters[each] = axis(threads.label(name), blocks.turns(step, each))
        self.corner = {
            each: blocks.granule(step, each)
            * (
                threads.starts.get(each, ZERO)
                + blocks.sizes[step, each] * self.counters.get(each, ZERO)
            )
            for each in step.axes
        }
        self.taking: list[list[Code]] = [[] for _ in range(len(self.loops) + 1)]
        self.releasing: list[list[Code]] = [[] for _ in self.taking]
        self.leaves: dict[Expr | Term, tuple[str, Frame]] = {}
        self.own_names: set[str] = set()

    def build(self) -> list[Code]:
        stage, outside = self.stage, sum(each in self.stage.axes for each in self.loops)
        frames = [self.tensors[each.buffer].frame(each) for each in stage.targets]
        if any({*each} - {None} != {*self.tiled} - {*stage.serial} for each in frames):
            raise moves_elements(self.step)
        if stage.kind is Kind.MAP:
            values = [guarded(each, edges(self.tiled)) for each in stage.values]
            start, finish = list[Code](), list[Code]()
            body = self._store(list(zip(values, frames, strict=True)))
        else:
            start, body, finish = self._reduce(frames, outside < len(self.loops))
        for level in reversed(range(len(self.taking))):
            if level == outside:
                body = [*start, *body, *finish]
            body = [*self.taking[level], *body, *self.releasing[level]]
            if level:
                counter = self.counters[self.loops[level - 1]]
                body = [loop(counter.name, counter.args[0], body)]
        return body

    def _format(self, terms: Sequence[Term]) -> tuple[list[Code], list[str]]:
        printer = Printer(lambda x: self.blocks.shape(self.step, x), self._leaf, self.threads.names)
        texts = printer.format(terms)
        return [Code(each, COMPUTE) for each in printer.lines], texts

    def _reduce(
        self, frames: list[Frame], has_loop: bool
    ) -> tuple[list[Code], list[Code], list[Code]]:
        """What comes before the blocks of terms, what each does, and what follows them."""
        threads, stage, like = self.threads, self.stage, widest(self.step, self.tensors)
        totals, empty, updates, results = list[Expr](), list[Term](), list[Term](), list[Term]()
        is_product = False
        for part, frame in zip(stage.parts, frames, strict=True):
            found = reduction(self.step, part, self.tiled, frame, like)
            name, is_product = self.tensors[part.targets[0].buffer].name, found.is_product
            if has_loop or is_product or len(found.empty) > 1:
                state = [variable(threads.names.new(f"{name}_acc"), FLOAT32) for _ in found.empty]
                totals += state
                empty += [(each, frame) for each in found.empty]
                updates += [(each, frame) for each in found.combine(state)]
                result = found.finish(state)
            else:
                result = found.combine([variable("", FLOAT32)])[0].args[1]
            if not (part.is_sum or self.step.is_swept):
                result = select(both(edges(frame)), result, 0)  # infinity would soon make a NaN
            results.append((result, frame))
        lines, texts = self._format(empty)
        start = [
            *lines,
            *(Code(f"{x} = {text}", COMPUTE) for x, text in zip(totals, texts, strict=True)),
        ]
        body, texts = self._format(updates)
        for total, text in zip(totals, texts, strict=True):
            term = text.removeprefix(f"{total} + ")
            body.append(
                Code(f"{total} = {text}" if term == text else f"{total} += {term}", COMPUTE)
            )
        if is_product and len(totals) == 1 and self._is_epilogue_next():
            threads.products[self.place + 1, stage.written[0]] = totals[0].name
            return start, body, []
        return start, body, self._store(results)

    def _is_epilogue_next(self) -> bool:
        """Whether the one block of a product is read only by the next step, so needs no buffer."""
        threads, (source,), after = self.threads, self.stage.written, self.place + 1
        if source not in self.blocks.queues or any(x in self.stage.axes for x in self.loops):
            return False
        is_next = threads.next_use(source, self.place) == after
        return is_next and (
            source in threads.steps[after].stage.written or threads.next_use(source, after) is None
        )

    def _block_name(self, stem: str) -> str:
        taken = {*self.own_names, *self.threads.in_hand.values()}
        names = (self.threads.label(f"{stem}_blk{k if k > 1 else ''}") for k in itertools.count(1))
        self.own_names.add(name := next(each for each in names if each not in taken))
        return name

    def _store(self, terms: Sequence[Term]) -> list[Code]:
        threads = self.threads
        code, texts = self._format(terms)
        for target, text, (_, frame) in zip(self.stage.targets, texts, terms, strict=True):
            tensor, shape = self.tensors[target.buffer], self.blocks.shape(self.step, frame)
            block, after = self._block_name(tensor.name), list[Code]()
            if target.buffer in self.blocks.queues:
                name = self._queue(target)
            else:
                name = self._buffer(tensor, shape, threads.outputs_deep, (COMPUTE, WRITER))
                copy = Code(f"ttl.copy({block}, {self._slice(target)}).wait()", WRITER)
                after = [Code(f"with {name}.wait() as {block}:", WRITER, [copy])]
            store = Code(f"{block}.store({text})", COMPUTE)
            code += [Code(f"with {name}.reserve() as {block}:", COMPUTE, [store]), *after]
        return code

    def _buffer(
        self, tensor: Tensor, shape: tuple[int, ...], count: int, threads: tuple[str, str]
    ) -> str:
        self.threads.used[tensor] = None
        like = tensor.name if len(shape) == len(tensor.stored_shape) else None
        wanted = Buffer(tensor.name, like, tensor.dtype, shape, count, threads, self.place)
        return self.threads.buffers.add(wanted, self.place)

    def _queue(self, access: Expr) -> str:
        threads, source, tensor = self.threads, access.buffer, self.tensors[access.buffer]
        if source not in threads.queues:
            count = math.prod(
                self.blocks.turns(self.step, x) for x in self.loops if x in access.free
            )
            last = max(threads.steps.index(step) for step, _ in self.blocks.uses(source))
            first, last = threads.lifetime(self.place, last)
            shape = self.blocks.shape(self.step, tensor.frame(access))
            wanted = Buffer(tensor.name, None, tensor.dtype, shape, count, (COMPUTE, COMPUTE), last)
            wanted.count += self._is_refilled(source, count)
            threads.queues[source] = threads.buffers.add(wanted, first)
        return threads.queues[source]

    def _is_refilled(self, source: Expr, count: int) -> bool:
        """Whether a block joins a full queue, just before its first one leaves."""
        uses, blocks = self.blocks.uses(source), self.blocks
        readers = [(step, access) for step, access in uses if access in step.stage.reads]
        if count == 1:
            return len(uses) > len(readers) + 1 or any(
                source in x.stage.written for x, _ in readers
            )
        return len(readers) > 1 or any(blocks.loops(x)[0] not in each.free for x, each in readers)

    def _level(self, expr: Expr) -> int:
        return max((k + 1 for k, each in enumerate(self.loops) if each in expr.free), default=0)

    def _leaf(self, expr: Expr, frame: Frame) -> tuple[str, Frame]:
        key = expr if expr.op == "read" else (expr, frame)
        if key not in self.leaves:
            if expr.op == "inequality":
                self.leaves[key] = self._read_mask(expr, frame), frame
            else:
                take = self._read_queue if expr.buffer in self.blocks.queues else self._read_tensor
                self.leaves[key] = take(expr), self.tensors[expr.buffer].frame(expr)
        return self.leaves[key]

    def _take(self, expr: Expr, name: str, block: str, thread: str, filling: list[Code]) -> None:
        self.taking[self._level(expr)] += [
            Code(f"with {name}.reserve() as {block}:", thread, filling),
            Code(f"{block} = {name}.wait()", COMPUTE),
        ]
        self.releasing[self._level(expr)].append(Code(f"{block}.pop()", COMPUTE))

    def _read_mask(self, expr: Expr, frame: Frame) -> str:
        threads, shape = self.threads, self.blocks.shape(self.step, frame)
        masks, entry = masks_for(expr.args[0], frame, shape, self.corner)
        stem = "mask" if all(masks.steps) else "row_mask" if masks.steps[0] else "column_mask"
        if masks not in threads.masks:
            threads.masks[masks] = threads.names.new(f"{stem}s")
        table, block = threads.masks[masks], self._block_name(stem)
        wanted = Buffer(stem, table, "bfloat16", shape, 1, (READER, COMPUTE), self.place, True)
        name = threads.buffers.add(wanted, self.place)
        if entry.args and entry.op != "axis":
            self.taking[self._level(expr)].append(let(threads.label("entry"), entry))
            entry = variable(threads.label("entry"), INDEX)
        starts = *(ZERO for _ in shape[2:]), entry * shape[-2], ZERO
        where = ", ".join(map(_range, starts, shape))
        self._take(
            expr, name, block, READER, [Code(f"ttl.copy({table}[{where}], {block}).wait()", READER)]
        )
        return block

    def _read_tensor(self, access: Expr) -> str:
        tensor, source = self.tensors[access.buffer], access.buffer
        leading = len(tensor.stored_shape) - 2 - len(self.blocks.leading)
        shape = (1,) * leading + self.blocks.shape(self.step, tensor.frame(access))
        # What this kernel has written is fetched by the thread that knows it has arrived.
        thread = WRITER if source in self.threads.written else READER
        name = self._buffer(tensor, shape, BLOCKS_DEEP, (thread, COMPUTE))
        block = self._block_name(tensor.name)
        filling = [Code(f"ttl.copy({self._slice(access, is_read=True)}, {block}).wait()", thread)]
        is_term = not access.free.isdisjoint(self.stage.serial)
        if thread == READER and is_term and source in self.step.multicast:
            filling = self._multicast(access, block, filling)
        self._take(access, name, block, thread, filling)
        return f"ttl.block.squeeze({block}, dims={[*range(leading)]})" if leading else block

    def _multicast(self, access: Expr, block: str, fetch: list[Code]) -> list[Code]:
        threads, stem = self.threads, self.tensors[access.buffer].name
        if not (nets := threads.work.nets(access.free)):
            return fetch
        send, receive = threads.label(f"send_{stem}"), threads.label(f"receive_{stem}")
        code = [
            Code(f"def {send}(pipe):\n    ttl.copy({block}, pipe).wait()", READER),
            Code(f"def {receive}(pipe):\n    ttl.copy(pipe, {block}).wait()", READER),
        ]
        for net in nets:
            if net.groups not in threads.nets:
                threads.nets[net.groups] = threads.names.new(f"{stem}_net")
            name = threads.nets[net.groups]
            calls = [Code(f"{name}.if_src({send})\n{name}.if_dst({receive})", READER)]
            code += [Code(f"if {net.condition}:", READER, calls)] if net.condition else calls
        return [Code(f"if {threads.nets[nets[0].groups]}.is_src():", READER, fetch), *code]

    def _read_queue(self, access: Expr) -> str:
        """A block that is needed again stays in hand if it is the only one, or else rejoins."""
        threads, source, place = self.threads, access.buffer, self.place
        level, swept = self._level(access), threads.swept
        if (place, source) in threads.products:
            return threads.products[place, source]
        name, outlasts = (
            threads.queues[source],
            self.blocks.outlasts_sweep(source) and place in swept,
        )
        if source in threads.in_hand:
            block = threads.in_hand[source]
            self.own_names.add(block)
        else:
            block = threads.in_hand[source] = self._block_name(self.tensors[source].name)
            taking = threads.before_sweep if outlasts else self.taking[level]
            taking.append(Code(f"{block} = {name}.wait()", COMPUTE))
        if not self._is_last_access(access):
            return block
        later = None if source in self.stage.written else threads.next_use(source, place)
        is_carried = any(source in threads.steps[each].stage.written for each in swept)
        if outlasts and (later is None or later <= place):
            threads.after_sweep.append(Code(f"{block}.pop()", COMPUTE))
        elif (
            level == 0
            and later is not None
            and later > place
            and not (is_carried and (later in swept) != (place in swept))
        ):
            return block
        else:
            passes = [self.counters[x] for x in self.loops[:level] if x not in access.free]
            again = self._block_name(self.tensors[source].name)
            rejoin = Code(f"with {name}.reserve() as {again}:\n    {again}.store({block})", COMPUTE)
            if later is not None:
                self.releasing[level].append(rejoin)
            elif passes:
                test = " or ".join(f"{each} < {each.args[0] - 1}" for each in passes)
                self.releasing[level].append(Code(f"if {test}:", COMPUTE, [rejoin]))
            self.releasing[level].append(Code(f"{block}.pop()", COMPUTE))
        del threads.in_hand[source]
        return block

    def _is_last_access(self, access: Expr) -> bool:
        """Of this step's reads of one buffer, as in `x @ x.T`."""
        others = (each for each in self.stage.reads if each.buffer is access.buffer)
        return all(each is access or each in self.leaves for each in others)

    def _slice(self, access: Expr, is_read: bool = False) -> str:
        """A block that a mask leaves out is read from the nearest place inside the tensor."""
        tensor, starts = self.tensors[access.buffer], {}
        shape = self.blocks.shape(self.step, tensor.frame(access))[-2:]
        lengths = dict(zip(tensor.sides, shape, strict=True))
        for place, (position, length) in enumerate(zip(access.indices, tensor.shape, strict=True)):
            granule = TILE if place in lengths else 1
            starts[place] = substitute(position, self.corner) // granule
            if strays(position, length):
                last = tiles_in(length, granule) - lengths.get(place, 1)
                starts[place] = minimum(maximum(starts[place], 0), last)
        down, across = (ZERO if each is None else starts[each] for each in tensor.sides)
        leading = [starts[each] for each in tensor.stacked]
        if not tensor.is_given:
            plane, leading = ZERO, [ZERO for _ in tensor.leading]
            for each in tensor.stacked:
                plane = plane * tensor.shape[each] + starts[each]
            down += plane * tensor.tiles[0]
        keeps_rank = is_read or self.blocks.leading
        texts = [_range(each, 1) if keeps_rank else str(each) for each in leading]
        return f"{tensor.name}[{', '.join([*texts, *map(_range, (down, across), shape)])}]"


def _range(start: Expr, length: int) -> str:
    gap = " " * (start.op == "sum" or (start + length).op == "sum")
    return f"{start}{gap}:{gap}{start + length}"
