"""Random nests of loops and branches that write through overlapping views, against plain NumPy.

`python -m tests.fuzz.loops --count N --seed S` runs a campaign. Every array ends at an unreadable
page, threads start for the least work, and results must have NumPy's bits.
"""

import linecache
import random
import sys
import warnings
from unittest import mock

import numpy as np

import tdsl
from tdsl.ir.graph.nodes import Loop
from tdsl.ir.graph.regions import all_nodes
from tests.fuzz import campaign
from tests.fuzz.programs import array
from tests.fuzz.runner import compare
from tests.trust.fences import Fenced, fenced_runtime

OPENING = [
    "def program(a, b, m, p, t):",
    "    n = len(a)",
    "    v, w, c, s, k, kept = a[::-1], m.T, b * 2, a[0], 0, [b[0]]",
]
_RESULT = "return a + c, s, k, np.array(kept)"


class Generator:
    """A program is a list of statements, each a line and the statements indented under it."""

    def __init__(self, seed):
        self.random = random.Random(f"loops {seed}")
        self.dtype = self.pick("int64", "int64", "int32", "float64", "float64", "float32")
        self.rebinds = self.chance(0.25)
        self.budget = self.pick(2, 3, 4, 5)

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def index(self, counters):
        """Nearly always in range. A counter is listed with how far below `n` it stays."""
        if not counters or self.chance(0.1):
            return self.pick("0", "1", "-1", "-2", "k % n")
        (i, margin), (j, _) = self.random.choices(counters, range(1, len(counters) + 1), k=2)
        plain = [i] * 6 + [f"{i} - 1"] * 2 + [f"{i} + 1"] * (2 if margin else self.chance(0.05))
        others = (f"n - 1 - {i}", f"{i} // 2", f"p[{i}]", f"({i} + {j}) % n", f"{i} - {j}")
        return self.pick(*plain, *others)

    def line_of(self, counters):
        """A vector of `n` elements."""
        at = self.index(counters)
        return self.pick("a", "a", "b", "c", "v", f"m[{at}]", f"m[{at}]", f"w[{at}]", f"m[:, {at}]")

    def shape(self, counters):
        """Slices that all give one length, or None for a scalar."""
        i, j = (self.pick(*counters)[0] if counters else "1" for _ in range(2))
        return self.pick(
            *[None] * 5,
            ("[:]", "[:]", "[::-1]"),
            ("[1:]", "[:-1]"),
            ("[1:-1]", "[2:]", "[:-2]"),
            (f"[:{i}]", f"[:{i}]", f"[1:{i} + 1]", f"[n - {i}:]"),
            (f"[{i}:]", f"[:n - {i}]"),
            (f"[{j}:{i}]",),
            (f"[{i}:{i} + 2]",),
            (f"[p[{i}]:p[{j} - 1]]",),
        )

    def place(self, counters, shape):
        if shape is not None:
            return self.line_of(counters) + self.pick(*shape)
        row, column = self.index(counters), self.index(counters)
        return self.pick(
            *[f"{x}[{row}]" for x in "aabcv"], *[f"{x}[{row}, {column}]" for x in "mmw"]
        )

    def value(self, counters, shape, depth=2):
        if depth and self.chance(0.6):
            left, right = (
                self.value(counters, x, depth - 1) for x in (shape, self.pick(shape, None))
            )
            return f"({left} {self.pick('+', '+', '-', '*')} {right})"
        if shape is None and self.chance(0.3):
            # Only sums of integers are the same in any order.
            if "int" in self.dtype and self.chance(0.4) and (part := self.shape(counters)):
                return f"({self.place(counters, part)} @ {self.place(counters, part)})"
            return self.pick("s", "s", f"max(s, {self.place(counters, None)})", "kept[-1]")
        return self.place(counters, shape)

    def condition(self, counters, depth=1):
        if depth and self.chance(0.2):
            left, right = self.condition(counters, 0), self.condition(counters, 0)
            return self.pick(f"{left} and {right}", f"{left} or {right}", f"not {left}")
        if counters and self.chance(0.4):
            (i, _), (j, _) = self.pick(*counters), self.pick(*counters)
            return self.pick(
                f"{i} % 3 == 1", f"{i} > {j}", f"0 < {i} < n - 2", f"{i} != 2", "k < 5"
            )
        return f"{self.place(counters, None)} > {self.pick('0', 's', self.place(counters, None))}"

    def assignment(self, counters):
        update = self.pick("=", "=", "+=", "+=", "-=", "*=")
        if self.rebinds and self.chance(0.4):
            whole = self.value(counters, ("[:]", "[::-1]"))
            return self.pick("a, b = b, a", "b, c = c, b", f"c = {whole} + 1", "c = b", "b = b - a")
        if self.chance(0.25):
            value = self.value(counters, None)
            count = self.pick("1", "2", f"int({self.condition(counters, 0)})")
            return self.pick(
                f"s = {value}", f"s += {value}", f"k += {count}", f"kept.append({value})"
            )
        if self.chance(0.1):
            target, source = self.pick(
                ("m[1:]", "m[:-1]"), ("m[:, :-1]", "w[:, 1:]"), ("m[:]", "w")
            )
            return f"{target} {update} {source} + {self.value(counters, None, 0)}"
        shape = self.shape(counters)
        value = self.value(counters, shape)
        # NumPy assigns a row to a column that crosses it as if the two did not overlap.
        is_crossing = shape and update == "=" and value[0] in "mw"
        return f"{self.place(counters, shape)} {update} {value}{'.copy()' if is_crossing else ''}"

    def loop(self, counters, depth):
        name = "ijl"[depth]
        headers = [
            *[("range(n)", 0), ("range(1, n)", 0), ("range(1, n - 1)", 1), ("range(n - 1)", 1)] * 2,
            *(("range(n - 2, -1, -1)", 1), ("range(0, n, 2)", 0), ("range(t)", None)),
        ]
        if counters:
            outer = self.pick(*counters)[0]
            headers += [(f"range({outer})", 1), (f"range({outer} + 1, n)", 0)] * 2
            headers += [(f"range(p[{outer}])", 1)]
        if self.chance(0.1):
            body = self.block([*counters, (name, 0)], depth + 1)
            test = f"{name} < n - 1 and ({self.condition(counters)} or {name} < 2)"
            return [(f"{name} = -1", []), (f"while {test}:", [(f"{name} += 1", []), *body])]
        if self.chance(0.07):
            body = self.block([*counters, (name, 0)], depth + 1)
            header = f"for {name}, x in enumerate({self.line_of(counters)}):"
            return [(header, [("s += x", []), *body])]
        header, margin = self.pick(*headers)
        inner = counters if margin is None else [*counters, (name, margin)]
        return [(f"for {name} in {header}:", self.block(inner, depth + 1))]

    def block(self, counters, depth):
        made = []
        while not made or (self.budget > 0 and self.chance(0.5)):
            if depth < 3 and self.budget > 0 and self.chance((1, 0.4, 0.2)[depth]):
                self.budget -= 0.5
                made += self.loop(counters, depth)
            elif self.budget > 0 and self.chance(0.2):
                self.budget -= 0.5
                made.append((f"if {self.condition(counters)}:", self.block(counters, depth)))
                if depth and self.chance(0.4):
                    made[-1][1].append((self.pick("break", "continue", "break", _RESULT), []))
                if self.chance(0.3):
                    made.append(("else:", self.block(counters, depth)))
            else:
                self.budget -= 1
                made.append((self.assignment(counters), []))
        return made


def text_of(statements, opening=OPENING):
    def lines(block, indent):
        for line, inner in block:
            yield indent + line
            yield from lines(inner, indent + "    ")

    return "\n".join([*opening, *lines(statements, "    "), f"    {_RESULT}\n"])


def function_of(text):
    name, names = f"<loops {hash(text)}>", {"np": np}
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), names)
    return names["program"]


def arguments(dtype, seed, call):
    choose = random.Random(f"arguments {seed}").choice
    layouts = [choose(["dense"] * 4 + ["reversed", "strided", "fortran"]) for _ in range(3)]
    n, t = (
        (choose([3, 5, 9, 17, 21]), 3)
        if call == 0
        else (choose([2, 4, 11, 19, 34]), choose([0, 1, 4]))
    )
    shapes = (n,), (n,), (n, n)
    arrays = [
        array(dtype, *each, "tame", seed + k)
        for k, each in enumerate(zip(shapes, layouts, strict=True))
    ]
    return [*arrays, np.random.default_rng(seed).integers(0, n, n), t]


def check(text, dtype, seed):
    """Raise unless the program agrees with NumPy. Returns what became of it, for the tally."""
    function = function_of(text)
    quiet = mock.patch.object(sys, "unraisablehook", lambda _: None)
    with fenced_runtime(), quiet, warnings.catch_warnings(action="ignore"):
        op = tdsl.op(function)
        for call in range(2):
            theirs = arguments(dtype, seed, call)
            fenced = [Fenced(x, k, (seed + k + call) % 2) for k, x in enumerate(theirs[:-1])]
            ours = [*(each.array for each in fenced), theirs[-1]]
            try:
                expected = function(*theirs)
            except (IndexError, ValueError) as error:
                expected = error
            try:
                actual = op(*ours)
            except tdsl.TraceError:
                return "refused"
            except (IndexError, ValueError, SystemError) as error:
                # The fenced allocator is Python, and loses an error that is set as it frees.
                is_ours = isinstance(error, tdsl.Error | SystemError)
                if not (isinstance(expected, Exception) and is_ours):
                    raise
                outcome = "raises as NumPy does"
            else:
                assert not isinstance(expected, Exception), f"NumPy raises {expected!r}"
                for got, wanted in zip([*actual, *ours], [*expected, *theirs], strict=True):
                    compare(got, wanted, None)
                nodes = all_nodes(op._cache.variants[0].recording.traced.graph.nodes)
                is_compiled = any(isinstance(node, Loop) for node in nodes)
                outcome = "agrees" if is_compiled else "agrees, unrolled"
            for each in fenced:
                each.check_surroundings()
    return outcome


def generate(seed):
    generator = Generator(seed)
    return generator.block([], 0), generator.dtype


if __name__ == "__main__":
    sys.exit(campaign.main(sys.modules[__name__]))
