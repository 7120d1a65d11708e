"""Whether to unroll a loop, compile it, or peel its first trip and compile the rest."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tdsl.ir.dtypes import BOOL
from tdsl.ir.errors import Error
from tdsl.ir.expr.expression import Expr, wrap
from tdsl.ir.graph.nodes import Source
from tdsl.lang.control import regions
from tdsl.lang.control.branches import NO_JUMP, Block, Jump, branch, choose, decided, negate, then
from tdsl.lang.control.carrying import Carrier, FirstTripDiffers, Progress
from tdsl.lang.control.places import NO_VARIABLES, CannotCarry, Snapshot, Variables
from tdsl.lang.control.sequences import Indexed, indexed, is_harmless
from tdsl.lang.tracer.context import TooLong, active, current, user_source
from tdsl.lang.tracer.symbolic import Symbolic, number, unwrapped
from tdsl.lang.tracer.unrolling import Abandoned, Unroll, depends_on_data

# A short loop is unrolled, since its trips then fuse. So are nested ones, up to a total.
_SHORT, _SHORT_NEST = 16, 64
_LONGEST_ON_CONSTANTS = 10_000  # trips that involve nothing traced take milliseconds in Python
_LONGEST_ON_BIG_INTEGERS = 256
_MOST_PEELED = 2


def for_loop(
    iterable: Any,
    body: Callable[[Any], Any],
    orelse: Block | None = None,
    variables: Variables = NO_VARIABLES,
) -> Jump | None:
    items = None if active.trace is None else indexed(iterable)
    loop = Looping(body, items, None, variables)
    if items is None:
        loop.unroll(iterable)
    else:
        loop.run()
    return loop.finish(orelse)


def while_loop(test: Block, body: Block, orelse: Block | None, variables: Variables) -> Jump | None:
    loop = Looping(lambda _: body(), None, test, variables, roots=[body])
    if active.trace is None:
        loop.unroll(itertools.repeat(None))
    else:
        loop.run()
    return loop.finish(orelse)


class Looping:
    """One run of a `for` or a `while` statement."""

    def __init__(
        self,
        body: Callable[[Any], Any],
        items: Indexed | None,
        test: Block | None,
        variables: Variables,
        roots: Iterable[Any] = (),
    ) -> None:
        self.body, self.items, self.test, self.variables = body, items, test, variables
        self.progress = Progress(self._tested() if test else True)
        self.roots = [*roots, body, test, self.progress]
        self.length = None if items is None else items.length
        self._is_endless = self.length is None and self.progress.going is True
        self._peeled_trip_failed = False

    def _tested(self) -> Any:
        assert self.test is not None
        if (trace := active.trace) is None:
            return self.test()
        outer, trace.defers_comparisons = trace.defers_comparisons, True
        try:
            return decided(self.test())
        finally:
            trace.defers_comparisons = outer

    def _trip(self, item: Any) -> None:
        jump, progress = self.body(item) or NO_JUMP, self.progress
        progress.returns, progress.value = jump.returns, jump.value
        is_same = unwrapped(jump.leaves) is unwrapped(jump.returns)
        progress.broke = False if is_same else jump.leaves
        if self.test is None:
            progress.going = negate(jump.leaves)
            return

        def tested() -> Any:
            going = self._tested()
            self._is_endless &= going is True
            return going

        progress.going = choose(jump.leaves, lambda: False, tested, self.variables, [self.test])

    def _trip_at(self, position: Any) -> None:
        self._trip(None if self.items is None else self.items.at(position))

    def _when(self, condition: Any, block: Block) -> None:
        branch(condition, block, None, self.variables, self.roots)

    def finish(self, orelse: Block | None) -> Jump | None:
        progress = self.progress
        returns = progress.returns
        if self._is_endless and progress.broke is False and returns is not False:
            returns = True
        jump = None if returns is False else Jump(returns, returns, returns, progress.value)
        if orelse is None:
            return jump
        variables = self.variables
        return then(
            jump, lambda: branch(progress.broke, None, orelse, variables), variables, [orelse]
        )

    def unroll(self, iterable: Any) -> None:
        """Run as Python does. Once a trip may have left the loop, each later one is in a branch."""
        progress = self.progress
        self._is_endless &= self.test is not None or type(iterable) is Indexed
        if self.test is not None or self._is_endless:
            for position in itertools.count():
                if type(progress.going) is Symbolic and progress.going.expr.is_dynamic:
                    return self._compile(position, _MOST_PEELED)
                if not progress.going:
                    return None
                self._trip_at(position)
        for item in iterable:
            if progress.going is True:
                self._trip(item)
            elif is_harmless(iterable):
                self._when(progress.going, lambda item=item: self._trip(item))  # type: ignore[misc]
            else:
                reason = "it leaves an iterator at a point that depends on data; make that a list"
                raise regions.refusal(reason, user_source())
            if progress.going is False:
                break
        return None

    def run(self, *, may_be_short: bool = True) -> None:
        trace, length, going = current(), self.length, self.progress.going
        self.site = user_source()
        exprs = [length, getattr(going, "expr", None)]
        can_unroll = not any(each is not None and each.is_dynamic for each in exprs)
        budget = min(_SHORT, _SHORT_NEST // trace.copies_of_code) if may_be_short else -1
        count = length.value if length is not None and length.is_constant else None
        if going is False or (can_unroll and trace.must_unroll(self.site)):
            return self.unroll(self.items)
        if count is not None and count <= budget:
            with _copied(count):
                return self.unroll(self.items)
        try:
            snapshot = Snapshot(self.roots)
        except CannotCarry:
            if can_unroll:
                return self.unroll(self.items)
            raise
        is_counted = length is None or (count is not None and count <= _LONGEST_ON_CONSTANTS)
        # Only a test that reads variables can end a loop soon without asking about the sizes.
        budget = budget if getattr(self.test, "__closure__", None) else 0
        if may_be_short and is_counted and self._ends_in_python(snapshot, count, budget // 2):
            return None
        refusals = len(trace.refusals)
        try:
            with _attempt(snapshot, self.site):
                self._compile_whole(count)
                self._require_draws_made()
        except TooLong:
            raise
        except Exception as error:
            if not can_unroll or self._peeled_trip_failed:
                raise
            failure = error
        else:
            if can_unroll:
                trace.could_unroll.add(self.site)
            return None
        trace.forget_refusals(refusals)
        self._require_draws_made()
        try:
            return self.unroll(self.items)
        except TooLong as error:
            raise TooLong(f"{error}\nThat is because of this: {failure}") from None

    def _require_draws_made(self) -> None:
        """A draw that was planned is an input of the program, whatever became of its loop."""
        if current().outside.draws.ahead.pending and not current().passes:
            raise Unroll(self.site)

    def _compile_whole(self, count: int | None) -> None:
        trace = current()
        first = len(trace.overflow_checks)
        self._compile(0, _MOST_PEELED)
        is_few = count is not None and count <= _LONGEST_ON_BIG_INTEGERS
        if is_few and not all(
            depends_on_data(check, trace.scope.nodes, trace)
            for check in trace.overflow_checks[first:]
        ):
            raise Error("its integers are constants, which may outgrow 64 bits")

    def _ends_in_python(self, snapshot: Snapshot, count: int | None, budget: int) -> bool:
        """Run trips while they are few or involve nothing traced; undo them if more remain."""
        trace, progress = current(), self.progress

        def effort() -> tuple[int, int]:
            return trace.emitted, len(trace.sizes.guards)

        with (
            contextlib.suppress(Abandoned),
            _attempt(snapshot, self.site, keeps_failure=True),
            _copied(budget),
        ):
            before, trace.scope.is_trial = effort(), True
            for position in range(_LONGEST_ON_CONSTANTS + 1):
                if progress.going is False or position == count:
                    return True
                is_traced = effort() != before or (position == 1 and snapshot.has_new(Symbolic))
                if progress.going is not True or (is_traced and position >= max(budget, 1)):
                    break
                self._trip_at(position)
            raise Abandoned
        return False

    def _compile(self, first: int, peels: int) -> None:
        """Compile the trips from `first` on. If the first differs, it is peeled."""
        trace, progress = current(), self.progress
        trips = None if self.length is None else self.length - first
        runs: Expr = wrap(unwrapped(progress.going), BOOL)
        runs = runs if trips is None else runs & (trips > 0)
        if runs.is_constant and not runs.value and first:
            return
        trace.needed, refusals = None, len(trace.refusals)

        def trip(counter: Expr) -> None:
            self._trip_at(number(counter + first))

        try:
            Carrier(trip, trips, runs, progress, self.roots, self.variables, peels > 0).run()
            return
        except TooLong:
            raise
        except Exception as error:
            wants_value = trace.needed is not None and not isinstance(error, CannotCarry)
            if not isinstance(error, FirstTripDiffers) and (wants_value or not peels):
                raise
        trace.forget_refusals(refusals)

        def peeled() -> None:
            self._peeled_trip_failed = not first
            self._trip_at(first)
            self._peeled_trip_failed = False
            self._compile(first + 1, peels - 1)

        self._when(number(runs), peeled)


@contextlib.contextmanager
def _attempt(snapshot: Snapshot, site: Source, *, keeps_failure: bool = False) -> Iterator[None]:
    """Trace what may have to be undone."""
    trace, scope = current(), regions.new_scope(is_region=False)
    copies, draws, kept = len(trace.copies), trace.outside.draws.count, False
    effects = trace.passes[-1].effects if trace.passes else []
    planned = len(effects)
    try:
        with regions.inside(scope):
            yield
        kept = True
    except Exception:
        kept = keeps_failure
        raise
    finally:
        if kept:
            regions.keep(scope)
        else:
            snapshot.restore()
            del trace.copies[copies:], effects[planned:]
            if trace.outside.draws.count != draws:
                raise Unroll(site)


@contextlib.contextmanager
def _copied(times: int) -> Iterator[None]:
    trace = current()
    outer, trace.copies_of_code = trace.copies_of_code, trace.copies_of_code * max(times, 1)
    try:
        yield
    finally:
        trace.copies_of_code = outer
