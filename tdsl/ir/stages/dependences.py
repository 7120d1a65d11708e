"""Which stages must run before which, buffer by buffer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tdsl.ir.expr.expression import Expr
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Stage
from tdsl.ir.stages.storage import Storage


@record
class Dependences:
    """The earlier stages that one stage has to follow."""

    writers: dict[Expr, Stage]  # the last to write each buffer that it reads
    hazards: list[Stage]  # those that read or write what it then overwrites


def find_dependences(stages: Sequence[Stage], storage: Storage) -> Iterator[Dependences]:
    """For each stage in turn. Distinct buffers overlap only if neither is written."""
    writers: dict[Expr, Stage] = {}
    users: dict[Expr, list[Stage]] = {}  # from the last write on
    checks: list[Stage] = []
    arguments = set(storage.arguments)
    for stage in stages:
        sources = dict.fromkeys(each.buffer for each in stage.inputs)
        hazards = [user for each in stage.written for user in users.get(each, ())]
        if not arguments.isdisjoint(stage.written):
            hazards += checks  # a call that fails one has written nothing
        yield Dependences({each: writers[each] for each in sources if each in writers}, hazards)
        for each in sources:
            users.setdefault(each, []).append(stage)
        for each in stage.written:
            writers[each], users[each] = stage, [stage]
            if each in storage.checks:
                checks.append(stage)
