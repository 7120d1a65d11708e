"""The math functions, written out in simple operations so that they vectorize on any target.

Each is within 4 ULP on its whole domain, with or without FMA. A lane's result depends on neither
its neighbours nor the vector's width. Two operations appear only in these expansions:

    fold_angle  value: quarter turns to add; reduces a huge angle, out of line
    avx512      value: (instruction, immediate or None); an AVX-512 instruction on floats
"""

from __future__ import annotations

from collections.abc import Callable

from tdsl.codegen.math import activations, exponentials, logarithms, powers, trigonometry
from tdsl.codegen.math.floats import Floats
from tdsl.ir.device import Processor
from tdsl.ir.expr.expression import Expr

EXPANSIONS: dict[str, Callable[..., Expr]] = {
    name: getattr(module, name)
    for module, names in [
        (exponentials, "exp exp2 expm1 sinh cosh tanh"),
        (logarithms, "log log2 log10 log1p logaddexp asinh acosh atanh"),
        (trigonometry, "sin cos tan asin acos atan atan2"),
        (powers, "power cbrt hypot"),
        (activations, "erf sigmoid silu gelu gelu_tanh"),
    ]
    for name in names.split()
}


def expand(op: str, args: tuple[Expr, ...], processor: Processor) -> Expr:
    """`op`, one of `EXPANSIONS`, applied to float32 or float64 `args`."""
    return EXPANSIONS[op](Floats(args[0].dtype, processor), *args)
