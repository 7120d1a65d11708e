"""Storing each intermediate as its readers want it: finished, and in its own dtype."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from functools import partial

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr.algebra import cast, read, substitute, swap
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, axis, postorder
from tdsl.ir.expr.scalar_ops import SCALAR_OPS
from tdsl.ir.stages.stage import Kind, Stage, accesses
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.attention import SCORES
from tdsl.schedule.context import Context
from tdsl.schedule.rewriting import (
    Redirections,
    inlined,
    pass_cut,
    private_buffers,
    redirected,
    uncast,
    updated_buffers,
)
from tdsl.schedule.tiled.arithmetic import padded_read


def narrow_intermediates(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    """What all the readers of a buffer do to an element first is done once, before it is stored.

    Arithmetic on 16-bit floats is in float32, so this is what brings a product back to 16 bits.
    """
    stages = list(stages)
    private = {x for x in private_buffers(stages, storage) if not storage.block_float(x)}
    steady = {*storage.arguments, *storage.constants} - updated_buffers(stages)
    place = 0
    while place < len(stages):
        for target in stages[place].targets:
            if target.buffer in private and target.mask is TRUE and stages[place].apart != SCORES:
                _finish_early(stages, place, target, steady, storage)
        place += 1
    return stages


def _finish_early(
    stages: list[Stage], place: int, target: Expr, steady: Container[Expr], storage: Storage
) -> None:
    writer, source = stages[place], target.buffer
    uses = [
        (number, access)
        for number in range(place + 1, len(stages))
        for access in stages[number].reads
        if access.buffer is source
    ]
    if not uses or any(source in arg.free for _, access in uses for arg in access.args[1:]):
        return
    own = [axis(f"e{k}", n) for k, n in enumerate(storage.layouts[source].shape)]
    element = read(source, own)
    chains = [_chain(stages[number], access, element, steady) for number, access in uses]
    shared = [each for each in chains[0] if all(each in chain for chain in chains)]
    if source in storage.cuts:  # the schedule keeps later arithmetic out of the writer's kernel
        shared = [each for each in shared if uncast(each) is element]
    form = min(reversed(shared), key=lambda each: each.dtype.bytes)
    stays = _follows(stages, place, uses) and source not in storage.cuts
    if writer.kind is not Kind.MAP and (form is element or stays):
        return
    value = substitute(form, dict(zip(own, target.indices, strict=True)))
    if writer.kind is Kind.MAP:
        value = swap(value, {target: writer.values[0]})
    # A value that is only widened on its way to memory is widened on its way back instead.
    sources = writer.sources
    if form is element and value.op == "cast" and _is_widening(value):
        sources = sources[:-1] or sources  # the call that widens it is a reader's
    while value.op == "cast" and _is_widening(value):
        value = value.args[0]
    if form is element and value.dtype is source.dtype:
        return
    new = storage.declare(value.dtype, storage.layouts[source])
    pass_cut(source, new, storage)
    changes: dict[int, dict[Expr, Expr]] = defaultdict(dict)
    for (number, access), chain in zip(uses, chains, strict=True):
        changes[number][chain[form]] = cast(read(new, access.indices, access.mask), form.dtype)
    for number, replacements in changes.items():
        stages[number] = stages[number].swap(replacements)
    stage = Stage.map(read(new, target.indices), value, sources)
    if writer.kind is Kind.MAP:
        stages[place] = replace(stage, apart=writer.apart)
    else:
        stages.insert(place + 1, replace(stage, sources=writer.sources[-1:]))


def _is_widening(value: Expr) -> bool:
    narrow = value.args[0].dtype
    return narrow.is_float and value.dtype.is_float and narrow.bits < value.dtype.bits


def _follows(stages: list[Stage], place: int, uses: list[tuple[int, Expr]]) -> bool:
    """Whether the only reader is the next stage, and a map that will share the kernel."""
    (number, access), reader = uses[0], stages[uses[0][0]]
    is_aligned = set(access.indices) - {ZERO} == set(reader.axes)
    return len(uses) == 1 and number == place + 1 and reader.kind is Kind.MAP and is_aligned


def _chain(stage: Stage, access: Expr, element: Expr, steady: Container[Expr]) -> dict[Expr, Expr]:
    """The values that every use of a read goes through, by their forms in terms of `element`.

    They may take in elements of `steady` buffers at the same position, such as a bias.
    """
    users: dict[Expr, set[Expr | None]] = defaultdict(set, {x: {None} for x in stage.expressions})
    for expr in postorder(stage.expressions):
        for arg in expr.args:
            users[arg].add(expr)
    positions = dict(zip(access.indices, element.indices, strict=True)) | {ZERO: ZERO}
    chain, value, forms = {element: access}, access, {access: element}
    while len(users[value]) == 1 and (user := next(iter(users[value]))) is not None:
        if user.dtype is INDEX or not (user.op == "cast" or user.op in SCALAR_OPS):
            break
        for other in accesses(arg for arg in user.args if arg is not value):
            is_beside = other.mask in (TRUE, access.mask) and positions.keys() >= {*other.indices}
            if is_beside and other.buffer in steady:
                forms[other] = read(other.buffer, [positions[at] for at in other.indices])
        form = swap(user, forms)
        is_own = all(x in element.indices for x in form.free if x.op != "buffer")
        if not is_own or not set(accesses([form])) <= set(forms.values()):
            break
        chain[form] = value = user
    return chain


def inline_padding(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    """A reader fills in the padding around a window, so a padded copy is never made."""
    private, updated = private_buffers(stages, storage) - storage.cuts, updated_buffers(stages)
    redirections: Redirections = {}
    result = []
    for stage in stages:
        stage = redirected(stage, redirections)
        kept = padded_read(uncast(stage.values[0]))
        is_copy = stage.kind is Kind.MAP and stage.written[0] in private and stage.reads == [kept]
        if is_copy and stage.reads[0].buffer not in updated:
            redirections[stage.written[0]] = partial(inlined, stage)
        else:
            result.append(stage)
    return result
