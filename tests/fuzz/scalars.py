"""Random loops and branches that leave a variable a Python number or a narrow NumPy scalar.

`python -m tests.fuzz.scalars --count N --seed S` runs a campaign. Types must agree too.
"""

import sys
import warnings

import numpy as np

import tdsl
from tests.fuzz import campaign, loops

_OPENING = "def program(a, b, p, t):\n    n, out = len(a), np.zeros(len(a))\n"
_FAMILIES = {
    "uint8 int8 int16 uint16 int32": ("0", "0", "1", "-1", "100", "1000", "i", "t"),
    "float16 float32": ("0.0", "0.0", "1.0", "0.1", "-np.inf", "1e9", "t / 3"),
}


class Generator(loops.Generator):
    def __init__(self, seed):
        super().__init__(f"scalars {seed}")
        family = self.pick(*_FAMILIES)
        self.numbers, self.is_integer = _FAMILIES[family], "int8" in family
        self.dtypes = [self.pick(*family.split()) for _ in "ab"]

    def scalar(self, depth=2):
        if not depth or self.chance(0.2):
            return self.pick(
                "s", "u", "s", "u", "a[i]", "b[i]", "log[-1]", self.pick(*self.numbers)
            )
        x, y = self.pick("s", "u", "a[i]", self.scalar(depth - 1)), self.scalar(depth - 1)
        x, y = self.random.sample([x, y], 2)
        return self.pick(
            *(f"({x} + {y})", f"({x} - {y})", f"max({x}, {y})", f"min({x}, {y})", f"abs({x})"),
            *(f"({x} if {self.test()} else {y})", f"(-{x})"),
            f"({x} * 3 % 77)" if self.is_integer else f"({x} * 0.3)",
            f"({x} // 2)" if self.is_integer else f"({x} / 3)",
            self.pick(f"np.add({x}, a[i])", f"(b[:2] * {x})[1]"),
        )

    def test(self):
        return self.pick("p[i] > 2", "p[i] % 2", "p[i] > 99", "s < u", "a[i] > s", "u >= 1")

    def statement(self, depth):
        name = self.pick("s", "u")
        if depth < 2 and self.chance(0.45):
            header = self.pick(*[f"if {self.test()}:"] * 3, f"for j{depth} in range(p[i] % 3):")
            return header, [self.statement(depth + 1) for _ in range(self.pick(1, 2))]
        forms = (f"{name} = ", f"{name} = ", f"{name} += ", "out[i] = ", "b[i] = ", "log.append")
        form = self.pick(*forms)
        return f"{form}({self.scalar(self.pick(0, 1, 1, 2))})", []


def generate(seed):
    generator = Generator(seed)
    first = [generator.pick(*generator.numbers[:6]) for _ in range(3)]
    body = [generator.statement(0) for _ in range(generator.pick(2, 3, 4))]
    header = f"for i in range({generator.pick('n', 'n', 'p[0]', 't')}):"
    start = "s, u, log = {}, {}, [{}]".format(*first)
    return [(start, []), (header, body)], generator.dtypes


def text_of(statements):
    lines = loops.text_of(statements, []).splitlines()[:-1]
    return _OPENING + "\n".join(lines) + "\n    return out, b, s, u, log\n"


def check(text, dtypes, seed):
    """Raise unless the program agrees with Python. Returns what became of it, for the tally."""
    function, random = loops.function_of(text), np.random.default_rng(seed)
    op, outcome = tdsl.op(function), "overflows in Python"
    for t in (19, 0, 2):
        a, b = (random.uniform(-200, 200, 20).astype("int64" if "int" in x else x) for x in dtypes)
        args = a.astype(dtypes[0]), b.astype(dtypes[1]), random.integers(0, 6, 20), t
        with warnings.catch_warnings(action="ignore"):
            try:
                expected = function(args[0], args[1].copy(), *args[2:])
            except OverflowError:
                continue
            try:
                actual = op(*args)
            except tdsl.TraceError:
                return "refused"
        for k in (0, 1):
            np.testing.assert_array_equal(actual[k], expected[k], strict=True)
        found, wanted = (list(map(repr, [*x[2:4], *x[4]])) for x in (actual, expected))
        assert found == wanted, f"{found} is not {wanted}"
        outcome = "agrees"
    return outcome


if __name__ == "__main__":
    sys.exit(campaign.main(sys.modules[__name__]))
