"""One kernel as a `ttl.operation` whose buffers fit a core."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator

from tdsl.ir.errors import ScheduleError
from tdsl.ir.expr.expression import Expr
from tdsl.ir.specs import TILE
from tdsl.schedule.text import by
from tdsl.schedule.tiled.geometry import length_of
from tdsl.schedule.tiled.streams import BLOCKS_DEEP
from tdsl.tt_lang.blocks import Blocks
from tdsl.tt_lang.source import (
    COMPUTE,
    READER,
    WIDTH,
    WRITER,
    Names,
    call,
    for_thread,
    indented,
    wrapped,
)
from tdsl.tt_lang.steps import refusal
from tdsl.tt_lang.threads import Threads
from tdsl.tt_lang.work import format_net

MOST_BUFFERS = 32  # on Wormhole


def fitted(blocks: Blocks, names: Names, room: int) -> Threads:
    """The threads that depart least from the plan, among those whose buffers fit."""
    for are_shared, outputs_deep in _attempts(blocks):
        threads = Threads(blocks, Names(names.taken), are_shared, outputs_deep)
        if threads.buffers.bytes <= room and len(threads.buffers.all) <= MOST_BUFFERS:
            return threads
    raise _overflow(threads, room)


def _attempts(blocks: Blocks) -> Iterator[tuple[bool, int]]:
    """Each changes `blocks`, and says whether steps share buffers and how deep the outputs are."""
    largest = max((blocks.span(x, each) for x in blocks.steps for each in x.axes), default=1)
    blocks.choose(largest, largest, ())
    yield False, BLOCKS_DEEP
    yield True, BLOCKS_DEEP
    movable = [x for x in blocks.queues if not any(step.is_swept for step, _ in blocks.uses(x))]
    movable.sort(key=lambda each: -_held_tiles(blocks, each))
    halves = [max(blocks.sizes.values(), default=1) >> k for k in range(largest.bit_length())]
    halves, tried = [each for each in halves if each], []
    for count in range(len(movable) + 1):
        for limits in [*((x, largest) for x in halves), *((1, x) for x in halves)]:
            blocks.choose(*limits, movable[:count])
            if (state := (dict(blocks.sizes), [*blocks.queues])) not in tried:
                tried.append(state)
                yield True, 1


def _held_tiles(blocks: Blocks, source: Expr) -> int:
    step, access = blocks.uses(source)[0]
    return math.prod(blocks.span(step, each) for each in step.axes if each in access.free)


def _overflow(threads: Threads, room: int) -> ScheduleError:
    buffers = threads.buffers
    return refusal(
        f"a kernel with {len(buffers.all)} dataflow buffers of {buffers.bytes} bytes in all, since "
        f"a core has room for {MOST_BUFFERS} and {room} bytes",
        threads.steps[-1].stage.sources,
        "cut it with Schedule(cut_after=...) or Schedule(fuse=False)",
    )


def parameters(threads: Threads, likes: dict[str, str]) -> list[str]:
    """The tensors that an operation takes. `likes` names one for the buffers of each dtype."""
    models = (likes[each.dtype] for each in threads.buffers.all if each.like is None)
    return [*(each.name for each in threads.used), *threads.masks.values(), *dict.fromkeys(models)]


def format_operation(name: str, threads: Threads, likes: dict[str, str]) -> list[str]:
    body = [f"# {line}" for line in textwrap.wrap(_summary(threads), WIDTH - 6)]
    for each in threads.buffers.all:
        arguments = (
            each.like or likes[each.dtype],
            f"shape={each.shape}",
            f"block_count={each.count}",
        )
        body += call(f"{each.name} = ttl.make_dataflow_buffer_like(", arguments, 4)
    for groups, net in threads.nets.items():
        body += format_net(net, groups)
    for thread in (READER, COMPUTE, WRITER):
        lines = for_thread(threads.program, thread) or ["pass"]
        decorator = f"@ttl.{'compute' if thread == COMPUTE else 'datamovement'}()"
        body += ["", decorator, f"def {thread}():", *indented(lines[lines[0] == "" :])]
    is_wide = any(each.dtype == "float32" for each in threads.buffers.all) or threads.products
    options = f"grid={threads.work.grid}" + ", fp32_dest_acc_en=True" * bool(is_wide)
    *head, last = call(f"def {name}(", parameters(threads, likes), 1)
    lines = [each for line in indented(body) for each in wrapped(line)]
    return [f"@ttl.operation({options})", *head, f"{last}:", *lines]


def _summary(threads: Threads) -> str:
    blocks, split = threads.blocks, threads.blocks.split
    whole, part = by([*map(length_of, split.tile)]), by([*split.tile.values()])
    text = f"{whole} in units of {part}, on " if split.tile else "One unit, on "
    text += f"{len(threads.work.work)} of {by(split.grid)} cores. "
    text += f"Shapes and slices count {TILE} x {TILE} tiles. "
    text += f"The buffers take {threads.buffers.bytes:,} bytes of L1."
    if not blocks.planned.streams:
        text += " The plan has no such kernel: TT-Lang needs it to move single rows of tiles."
    if departures := "; ".join(dict.fromkeys(threads.departures)):
        text += f" Unlike in the plan, {departures}."
    return text
