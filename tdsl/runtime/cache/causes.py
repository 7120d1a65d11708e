"""Why an op is traced again, and the warning for one that keeps being."""

from __future__ import annotations

import collections
import logging
from collections.abc import Sequence
from typing import Any

from tdsl.ir.errors import RecompileWarning
from tdsl.ir.expr.algebra import evaluate
from tdsl.lang.tracer.context import warn
from tdsl.runtime.cache.variants import Variant
from tdsl.runtime.calls.recording import Recording
from tdsl.runtime.calls.signature import FixedLeaf

_TOO_OFTEN = 8  # traces for one cause
_log = logging.getLogger("tdsl")


class Causes:
    def __init__(self, op: str) -> None:
        self._op, self._has_warned = op, False
        self._counts = collections.Counter[str]()

    def note(self, variants: Sequence[Variant], recording: Recording, row: Sequence[Any]) -> str:
        """The cause of this trace, in words."""
        subject, cause = _cause(variants, recording, row)
        self._counts[subject] += 1
        if subject and self._counts[subject] >= _TOO_OFTEN and not self._has_warned:
            self._has_warned = True
            warn(
                RecompileWarning(
                    f"{self._op} has been compiled again {_TOO_OFTEN} times because of {subject} "
                    f"(this time, {cause}). Its value is built into the code: keep it fixed, or "
                    "use it only in arithmetic, or pass an array that is made from it"
                )
            )
        return cause


def _cause(variants: Sequence[Variant], new: Recording, row: Sequence[Any]) -> tuple[str, str]:
    """What changed, unless it can take only a few forms, and the guard that failed for it."""
    if not variants:
        return "", "first call"
    signature = new.signature
    alike = [each for each in variants if each.recording.signature.leaves == signature.leaves]
    nearest = (alike or variants)[0]
    old, script = nearest.recording.signature, nearest.recording.traced.script
    for watch in script.watches:
        if not watch.holds():
            return watch.name, f"{watch.name} was rebound"
    if not script.is_empty and isinstance(name := script.gather(row), str):
        return name, f"{name} changed"
    for name, now, before in zip(signature.names, signature.leaves, old.leaves, strict=False):
        if now != before:
            return name if type(now) is FixedLeaf and now is not signature.leaves[
                0
            ] else "", f"{name} is {now}, and was {before}"
    # The scheduler's guards may take a compile to find, and only set a few classes of size apart.
    sizes = (
        nearest.compilation.after("loops")[1].sizes
        if _log.isEnabledFor(logging.INFO)
        else old.sizes
    )
    hints = signature.sizes.hints
    for guard in sizes.guards if alike else ():
        if not evaluate(guard, hints):
            values = ", ".join(sorted(f"{name} = {hints[name]}" for name in guard.free))
            places = zip(signature.names, signature.leaves, strict=True)
            subjects = [name for name, leaf in places if not guard.free.isdisjoint(leaf.symbols)]
            subject = " and ".join(subjects) if guard in old.sizes.guards else ""
            return subject, f"the guard {guard} failed with {values}"
    return "", "the arguments differ in number or the trace differs"
