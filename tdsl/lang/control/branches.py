"""A branch on a traced condition: both sides are traced, and what they leave behind is merged."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from tdsl.ir.dtypes import BOOL
from tdsl.ir.errors import Error, ShapeError, TraceError
from tdsl.ir.expr.expression import FALSE, ONE, Expr
from tdsl.ir.graph.nodes import ENDLESS, Assert, Region, Source
from tdsl.ir.graph.regions import all_nodes, make_branch
from tdsl.lang.control import regions
from tdsl.lang.control.joins import join
from tdsl.lang.control.lists import GrowingList, Stacked, make_growing, unmarked
from tdsl.lang.control.outlines import (
    ABSENT,
    Leaf,
    Meeting,
    Outline,
    Partial,
    Same,
    Unusable,
    is_outside,
    is_usable,
    outline_of,
    shared_among,
)
from tdsl.lang.control.places import NO_VARIABLES, Again, Grew, Holder, Place, Snapshot, Variables
from tdsl.lang.control.regions import inside
from tdsl.lang.tracer import arithmetic, dynamic
from tdsl.lang.tracer.context import active, current, is_user_code, located, user_source
from tdsl.lang.tracer.primitives import as_number
from tdsl.lang.tracer.scopes import Scope
from tdsl.lang.tracer.shapes import describe, equate
from tdsl.lang.tracer.symbolic import Symbolic, number, unwrapped
from tdsl.lang.tracer.tensor import Tensor

Block: TypeAlias = Callable[[], Any]

_DEEPEST = 100  # unless Python's own stack runs out first
_TOO_DEEP = "branches on data nest too deeply; if a function calls itself, use a loop instead"


class Jump(NamedTuple):
    """How a block ended early. Each bool may be symbolic, and each implies those before it."""

    skips: Any  # the rest of the trip
    leaves: Any  # the loop
    returns: Any
    value: Any = ABSENT


NO_JUMP = Jump(False, False, False)
CONTINUE, BREAK = Jump(True, False, False), Jump(True, True, False)


def read(value: Any) -> Any:
    """The value of a variable that a loop or a branch may have left without one."""
    if type(value) is Unusable:
        raise regions.refusal(value.reason, value.site)
    if type(value) is not Partial:
        return value
    if value.otherwise is not None:
        dynamic.require(value.is_present, UnboundLocalError, f"{value.name} has not been assigned")
    elif not dynamic.is_certain(value.is_present):
        reason = f"{value.name} is None on some paths; test for that, or give it a value beforehand"
        if value.site in current().could_unroll or current().passes:
            raise regions.refusal(reason, value.site)
        dynamic.require(value.is_present, TraceError, reason)
    return value.value


def is_none(value: Any) -> Any:
    if type(value) is Partial and value.otherwise is None:
        return number(~value.is_present)
    return read(value) is None


def truth(value: Any) -> Any:
    """`bool(value)`, which is symbolic if it is known only as the program runs."""
    kind = type(value)
    if kind is bool or active.trace is None or active.trace.interpret is not None:
        return bool(value)
    if issubclass(kind, Tensor):
        if not all(equate(length, ONE) for length in value.extents):
            message = f"the truth of an array of shape {describe(value.extents)} is ambiguous"
            raise located(ShapeError(f"{message}; use any(), all() or np.where"))
        return truth(as_number(value if value.element is BOOL else value != 0))
    if type(value := unmarked(value)) is GrowingList:
        return truth(value.count)
    if kind is Symbolic and (value.expr.is_dynamic or active.trace.defers_comparisons):
        return number(arithmetic.as_truth(unwrapped(value)))
    return bool(value)


def decided(condition: Any) -> Any:
    """A truth value as a plain bool, if the ranges of its counters leave only one answer."""
    if type(condition) is not bool:
        for answer, claim in ((True, condition.expr), (False, ~condition.expr)):
            if dynamic.is_certain(claim, may_guard=False):
                return answer
    return condition


def negate(value: Any) -> Any:
    holds = truth(value)
    return not holds if type(holds) is bool else number(~holds.expr)


def branch(
    condition: Any,
    if_true: Block | None,
    if_false: Block | None = None,
    variables: Variables = NO_VARIABLES,
    roots: Sequence[Any] = (),
) -> Jump | None:
    """An `if` statement, whose blocks may jump."""
    if type(condition := decided(truth(condition))) is bool:
        taken = if_true if condition else if_false
        return taken() if taken else None
    sides = [lambda block=block: (block and block()) or NO_JUMP for block in (if_true, if_false)]
    jump: Jump = _merged(condition.expr, sides, [if_true, if_false, *roots], variables)
    return None if jump.skips is False else jump


def choose(
    condition: Any,
    if_true: Block,
    if_false: Block,
    variables: Variables = NO_VARIABLES,
    roots: Sequence[Any] = (),
) -> Any:
    """A conditional expression."""
    if type(condition := decided(truth(condition))) is bool:
        return if_true() if condition else if_false()
    return _merged(condition.expr, [if_true, if_false], [if_true, if_false, *roots], variables)


def then(
    jump: Jump | None, rest: Block, variables: Variables, roots: Sequence[Any] = ()
) -> Jump | None:
    """Run the rest of a block, unless the statement before it jumped."""
    if jump is None:
        return rest()

    def jumped() -> Jump:
        return Jump(True, decided(jump.leaves), decided(jump.returns), jump.value)

    return branch(jump.skips, jumped, rest, variables, roots)


class _Outcome(Holder):
    value: Any


class _Side:
    def __init__(
        self, scope: Scope, condition: Expr, block: Block, snapshot: Snapshot, outcome: _Outcome
    ) -> None:
        self.scope, self._snapshot = scope, snapshot
        try:
            with inside(self.scope):
                dynamic.assume(condition)
                refusals = len(current().refusals)
                outcome.value = block()
                current().raise_swallowed(refusals)
                self.changes = snapshot.changes()
                self.shared = shared_among(self.changes.values(), snapshot)
                self.written = regions.written_in(self.scope)
                self.doubted = regions.doubted_in(self.scope)
        finally:
            self.value = outcome.value
            snapshot.restore()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Put everything as it was at the end of this side."""
        try:
            for place, value in self.changes.items():
                self._snapshot.set(place, value)
            with inside(self.scope):
                yield
        finally:
            self._snapshot.restore()

    def holds(self, place: Place) -> Any:
        return self.changes[place] if place in self.changes else self._snapshot.initial(place)


def _merged(
    condition: Expr, blocks: Sequence[Block], roots: Sequence[Any], variables: Variables
) -> Any:
    trace, site, outcome = current(), user_source(), _Outcome()
    if len(list(trace.scope.outwards())) > _DEEPEST:
        raise regions.refusal(_TOO_DEEP, site)
    outcome.value = ABSENT
    snapshot = Snapshot([*roots, outcome], variables)
    sides: list[_Side] = []
    for holds, block in zip((condition, ~condition), blocks, strict=True):
        trace.needed = None
        try:
            sides.append(_Side(scope := regions.new_scope(), holds, block, snapshot, outcome))
        except Grew as grew:
            make_growing(grew.items, snapshot, site)
            return _merged(condition, blocks, roots, variables)
        except Again as again:
            again.prepare()
            return _merged(condition, blocks, roots, variables)
        except RecursionError:
            raise regions.refusal(_TOO_DEEP, site) from None
        except Exception as error:
            if not _raise_when_running(holds, error, scope):
                raise
            break
    else:
        _Merge(condition, sides, snapshot, site).run()
        return outcome.value
    return blocks[1 - len(sides)]()


def _raise_when_running(condition: Expr, error: Exception, side: Scope) -> bool:
    """If the error is the program's own, and not the tracer's, make the call raise it."""
    trace, kind = current(), type(error)
    is_own = vars(error).get("is_explicit") or isinstance(
        error, ArithmeticError | LookupError | ValueError
    )
    if not is_own or isinstance(error, TraceError) or trace.needed is not None:
        return False
    message = str(error.args[0] if len(error.args) == 1 else error)
    try:
        kind(message)
    except Exception:  # its constructor takes more than a message
        return False
    frames = [each for each in traceback.walk_tb(error.__traceback__) if is_user_code(each[0])]
    source = Source(frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else None
    if isinstance(error, Error) and "source" in vars(error):
        message = message.rpartition("\n  File ")[0]
    if any(isinstance(node, Assert) for node in all_nodes(side.nodes)):  # those come first
        sides = Region((), tuple(side.nodes), ()), Region((), (), ())
        regions.add(make_branch(dynamic.materialize(condition), *sides, source))
    outer, trace.source = trace.source, source
    try:
        dynamic.require(~condition, kind, message)
    finally:
        trace.source = outer
    return True


class _Merge:
    """Makes the Branch node, and gives each place and array its value after it."""

    def __init__(
        self, condition: Expr, sides: list[_Side], snapshot: Snapshot, site: Source
    ) -> None:
        self.condition, self.sides, self.snapshot, self.site = condition, sides, snapshot, site
        self.written = sides[0].written | sides[1].written
        self.doubted = sides[0].doubted | sides[1].doubted

    def run(self) -> None:
        outlines = self._outlines()
        outer: dict[Hashable, Tensor] = {}
        packed, shared = [], []
        for side in self.sides:
            with side.entered():
                leaves: dict[Hashable, Leaf] = {
                    (place, k): leaf
                    for place, outline in outlines.items()
                    for k, leaf in enumerate(outline.pack(side.holds(place)))
                }
                packed.append(leaves)
                shared.append(regions.sharing(leaves, side.scope, outer))
        pairs = dict.fromkeys([*shared[0], *shared[1]])
        exact = [
            pair for pair in pairs if all(each.get(pair, FALSE) is not None for each in shared)
        ]
        for leaves, each in zip(packed, shared, strict=True):
            leaves |= {pair: each.get(pair, FALSE) for pair in exact}  # type: ignore[misc]
        merged = self._emit(packed)
        for tensor, doubt in self.doubted.values():
            tensor._set_doubt(doubt)
        arrays: dict[Hashable, Any] = merged | outer
        for pair in pairs:
            same = regions.as_condition(merged[pair]) if pair in exact else None
            regions.link(arrays[pair[0]], arrays[pair[1]], same, self.site)
        values = iter(merged.values())
        for place, outline in outlines.items():
            self.snapshot.set(place, outline.unpack(values))

    def _outlines(self) -> dict[Place, Outline]:
        outlines, snapshot = {}, self.snapshot
        places = self.sides[0].changes | self.sides[1].changes
        shared = self.sides[0].shared | self.sides[1].shared
        meetings = {p: Meeting(snapshot.name(p), self.site, False, set(), shared) for p in places}
        described = []
        for side in self.sides:
            with side.entered():
                described.append(
                    {
                        p: outline_of(side.holds(p), side.scope, snapshot, meetings[p])
                        for p in places
                    }
                )
        for place, meeting in meetings.items():
            outline = join(described[0][place], described[1][place], meeting)
            if place in snapshot.checked and not is_usable(outline):
                # After a return, nothing reads the function's variables.
                for side, own in zip(self.sides, described, strict=True):
                    if type(side.value) is Jump and side.value.returns is True:
                        side.changes[place], own[place] = ABSENT, Same(ABSENT)
                outline = join(described[0][place], described[1][place], meeting)
            regions.require_passable(outline, place, snapshot, self.site)
            if type(outline) is Stacked and not outline.owner.is_reserved:
                outline = Stacked(outline.owner, outline.items, outline.make_room(ENDLESS))
            outlines[place] = outline
        return outlines

    def _emit(self, packed: list[dict[Hashable, Leaf]]) -> dict[Hashable, Leaf]:
        merged: dict[Hashable, Any] = dict.fromkeys(packed[0])
        for key, (a, b) in ((key, (packed[0][key], packed[1][key])) for key in merged):
            if _can_be_hoisted(a, self.sides[0]) and _can_be_hoisted(b, self.sides[1]):
                merged[key] = dynamic.select(self.condition, a, b)  # type: ignore[arg-type]
        passed = [key for key, leaf in merged.items() if leaf is None]
        made, unread = [], regions.unreadable(self.written, self.doubted)
        for side, leaves in zip(self.sides, packed, strict=True):
            with side.entered():
                results = [regions.node_of(leaves[key]) for key in passed]
                results += regions.values_of(self.written, unread)
                made.append(Region((), tuple(side.scope.nodes), tuple(results)))
        if not (made[0].results or made[0].nodes or made[1].nodes):
            return merged
        node = make_branch(dynamic.materialize(self.condition), made[0], made[1], self.site)
        outputs = regions.add(node)
        regions.overwrite(self.written, outputs[len(passed) :], in_branch=True)
        for key, output in zip(passed, outputs, strict=False):
            merged[key] = regions.like(output, packed[0][key], packed[1][key])
        return merged


def _can_be_hoisted(leaf: Leaf, side: _Side) -> bool:
    """Whether a number can be worked out even where its side is not taken."""
    return isinstance(leaf, Expr) and is_outside(leaf, side.scope) and regions.cannot_trap(leaf)
