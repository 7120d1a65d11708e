"""Ops whose loops are written by hand, and which the ordinary runtime builds and runs."""

from dataclasses import replace

import tdsl
from tdsl.ir.dtypes import INT64
from tdsl.ir.expr.expression import ONE, axis, buffer, symbol, wrap
from tdsl.ir.loops.statements import THREAD, Function, If, Launch, LoopProgram, Result
from tdsl.ir.loops.walk import defined_by, expressions
from tdsl.pipeline import passes_for
from tdsl.schedule.targets import target_for

X, Y, A, B = (buffer(name, INT64) for name in "xyab")
LENGTH, N = symbol("n0", lowest=2), symbol("n")  # of the arguments x and n
UNIT, STEP = axis("unit", symbol("units", lowest=1)), symbol("step")


class Drivers:
    """Makes ops of an int64 vector `x` and an int `n`, which return the vector `y`."""

    def __init__(self, device, patch):
        self.device, self._patch, self._kernels = device, patch, 0

    def launch(self, body, units=1, work=1, optimize=False, locals=(), scratch=0):
        """One thread runs `body` for each unit, with the names that it does not define."""
        body, self._kernels = tuple(body), self._kernels + 1
        names = {name for expr in expressions(body) for name in expr.free}
        names -= {*defined_by(body), *UNIT.free, *(each.buffer for each in locals)}
        names = tuple(sorted((n for n in names if n.op in ("symbol", "buffer")), key=str))
        if self.device == "cuda":
            body = (If(THREAD.equals(0), body),)
        function = Function(f"kernel{self._kernels}", names, UNIT, tuple(locals), body, optimize)
        return Launch(function, names, wrap(units), wrap(scratch), wrap(work))

    def op(self, steps, length=LENGTH, temporaries=()):
        results = (Result(Y, (wrap(length),), (ONE,)),)
        program = LoopProgram("driven", (X,), (), results, tuple(temporaries), tuple(steps))
        passes = passes_for(target_for(tdsl.Device.named(self.device)))
        self._patch.setitem(passes, "loops", replace(passes["loops"], run=lambda *_: program))
        return tdsl.op(lambda x, n: x + n, device=self.device)
