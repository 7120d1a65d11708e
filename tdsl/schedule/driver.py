"""The driver: control flow around the launches, and the memory that they use."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import all_of, load, maximum
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, postorder
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import ENDLESS
from tdsl.ir.loops.statements import Allocate, Fail, For, Function, If, Launch, Statement, Temporary
from tdsl.ir.loops.walk import defined_by, operands
from tdsl.ir.stages.steps import Invoke, Reserve, Step, transformed
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.control.statements import lower_call, lower_steps
from tdsl.schedule.liveness import share_memory
from tdsl.schedule.plan import Kernel, Plan
from tdsl.schedule.vectors import Statements


def lower_driver(plan: Plan, launch: Callable[[Kernel], Launch], sizes: Sizes) -> Statements:
    storage, functions = plan.storage, dict[Function, Function]()

    def allocations(buffers: Iterable[Expr]) -> Statements:
        """Buffers whose size the call does not know as it begins get memory when it does."""
        shapes = {each: storage.layouts[each].shape for each in buffers if each in storage.layouts}
        wanted = {x: _bytes(x, shape, sizes) for x, shape in shapes.items() if ENDLESS not in shape}
        return [Allocate(each, size, True) for each, size in wanted.items() if size.is_dynamic]

    def lower_leaf(step: Step) -> Statements:
        if isinstance(step, Reserve):
            shape = (step.rows, *storage.layouts[step.buffer].shape[1:])
            return [Allocate(step.buffer, _bytes(step.buffer, shape, sizes), True)]
        if isinstance(step, Invoke):
            call = lower_call(step, f"rows{len(functions)}")
            if isinstance(call, Launch):
                function = functions.setdefault(replace(call.function, name=""), call.function)
                call = replace(call, function=function)
            return [*allocations(step.written), call]
        kernel = plan.kernels[step]
        written = [each for stage in kernel.group.members for each in stage.written]
        launched = launch(kernel)
        extents = (sizes.resolve(each.extent) for each in kernel.grid)
        has_tiles = all_of(n > 0 for n in extents if n.is_dynamic or kernel.group.routine)
        checks = {each: storage.checks[each] for each in written if each in storage.checks}
        return [
            *allocations(x for x in map(storage.block_of, written) if x in launched.arguments),
            launched if has_tiles is TRUE else If(has_tiles, (launched,)),
            *(
                If(load(x, ZERO), (Fail(check.error, check.message),))
                for x, check in checks.items()
            ),
        ]

    steps = transformed(plan.steps, lambda roots: [*map(sizes.resolve, storage.flatten(roots))])
    body = lower_steps(steps, lower_leaf)
    late = [each for each, shape in storage.results if any(n.is_dynamic for n in shape)]
    return body + [Allocate(x, _bytes(x, storage.layouts[x].shape, sizes), True) for x in late]


def _bytes(held: Expr, shape: Iterable[Expr], sizes: Sizes) -> Expr:
    """The count of a loop can be negative, and then nothing uses its buffers."""
    return index.product(maximum(sizes.resolve(each), 0) for each in shape) * held.dtype.bytes


def share_temporaries(body: Statements, storage: Storage, sizes: Sizes) -> tuple[Temporary, ...]:
    others = {*storage.arguments, *storage.constants, *dict(storage.results), *defined_by(body)}
    seen: set[Expr] = set()

    def uses_of(statements: Iterable[Statement]) -> Iterator[list[Expr]]:
        for statement in statements:
            roots = statement.arguments if isinstance(statement, Launch) else operands(statement)
            named = postorder(roots, lambda expr: all(x.op != "buffer" for x in expr.free))
            used = [each for each in named if each.op == "buffer" and each not in others]
            seen.update(used)
            yield used
            if isinstance(statement, If):
                yield from uses_of(statement.body + statement.otherwise)
            elif isinstance(statement, For):
                # What comes from before a loop is needed again by the next trip.
                earlier, inside = set(seen), list(uses_of(statement.body))
                yield from inside
                yield [each for used in inside for each in used if each in earlier]

    uses = list(uses_of(body))
    wanted = {each: _bytes(each, storage.layouts[each].shape, sizes) for each in seen}
    return tuple(Temporary(*block) for block in share_memory(uses, wanted).items())
