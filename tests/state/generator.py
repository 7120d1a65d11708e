"""Random programs with state. `python -m tests.state.generator 0 5000` runs those seeds.

A program has objects, containers, globals and cells that hold arrays and numbers. Its op reads,
rebinds, updates, aliases and draws, and between calls plain Python does the same.
"""

import random
import sys
import warnings

import tdsl
from tests.state.twins import agree

_PRELUDE = """
import collections, dataclasses, math, types
def fresh(k):
    return np.arange(3.0) * 0.5 + k
class Plain:
    gain = 1.5
    def __init__(self, k):
        self.a, self.b, self.p, self.n = fresh(k), fresh(k + 1), 0.25 * k, k
    @property
    def twice(self):
        return self.a * 2 + G_P
    def nudge(self, by):
        self.b = self.b + by
        return self.b.sum()
class Slotted:
    __slots__ = ("a", "b", "n", "p")
    gain = 2.5
    __init__, twice, nudge = Plain.__init__, Plain.twice, Plain.nudge
@dataclasses.dataclass
class Data:
    k: dataclasses.InitVar[int]
    gain = 0.5
    twice, nudge = Plain.twice, Plain.nudge
    def __post_init__(self, k):
        Plain.__init__(self, k)
def make_cell():
    held, weight = fresh(7), 0.5
    def get():
        return held * weight
    def put(value, w):
        nonlocal held, weight
        held, weight = value, w
    return get, put
get, put = make_cell()
def helper(v):
    return v * 0.5 + G_P
G_A, G_P, G_N = fresh(3), 0.75, 2
space = types.SimpleNamespace(a=fresh(4), p=1.25, child={second}(9))
table = {{"w0": fresh(5), "w1": fresh(6), "p": 0.5, "n": 1, "inner": [fresh(8), fresh(2)]}}
log = {log}
rng, legacy = np.random.default_rng(1), np.random.RandomState(2)
"""
_OBJECTS = ("obj", "other", "space.child")
_PLACES = {
    "array": [
        *(f"{each}.{name}" for each in _OBJECTS for name in "ab"),
        *("G_A", "space.a", "table['w0']", "table[f'w{G_N % 2}']", "table['inner'][0]"),
        *("table['inner'][-1]", "args['a']", "args['rows'][1]"),
    ],
    "float": [*(f"{each}.p" for each in _OBJECTS), "G_P", "space.p", "table['p']", "args['p']"],
    "int": [*(f"{each}.n" for each in _OBJECTS), "G_N", "table['n']"],
}
_DRAWS = (
    *("rng.standard_normal(3)", "rng.random(x.shape)", "rng.integers(0, 4, 3)", "legacy.randn(3)"),
    *("np.random.rand(3)", "rng.normal({array}, 2.0)", "rng.permutation({array})"),
    *("rng.uniform(0, 1 + abs({float}), 3)", "legacy.choice({array}, 3)"),
)
_EXPRESSIONS = {
    "array": (
        *("({array} + {array})", "({array} * 0.5 - {float})", "({float} * {array})", "x", "get()"),
        *("helper({array})", "{object}.twice", "({array} + {int})", "np.roll({array}, 1)"),
        *("sum(table['inner'])", "np.maximum({array}, {array})", "({array} * {object}.gain)"),
        *("getattr({object}, 'a')", "vars(space)['a']", "np.full(3, {float})", "({draw} * 1.0)"),
        "({array} if {int} % 2 else {array})",
    ),
    "float": (
        *("0.5", "({float} + 0.25)", "({float} * 0.5 + {int})", "math.cos({float})", "k"),
        *("0.9 ** ({int} % 5)", "rng.random()", "table.get('extra', 1.0)", "len(log) * 0.5"),
    ),
    "int": ("1", "({int} + 1)", "({int} * 3 % 7)", "len(table)"),
}
_STATEMENTS = (
    *("{array place} = {array}", "{array place} = {array} * 0.5", "{array place} += {array}"),
    *("{array place} *= 0.5", "{array place}[1:] = {array}[:2]", "{array place}[0] = {float}"),
    *("{array place} = {array place}", "{array place} = {array place}[::-1]"),
    *("{float place} = {float}", "{float place} += {float}", "{int place} += 1"),
    *("{int place} = {int}", "{object}.nudge({float})", "put({array}, {float})"),
    *("obj.a, other.b = other.b, obj.a", "log.append({array} * 1.0)", "log.append({float})"),
    *("table['extra'] = {float}", "table.pop('extra', None)", "table['inner'].reverse()"),
    *("table['inner'] = [{array} + 1, {array place}]", "space.child = {class}({int})"),
    *("space.child = {object}", "setattr({object}, 'b', {array})", "table.update(p={float})"),
    *("{class}.gain = {float}", "alias = {array place}; alias -= 1", "x += {array}"),
    "args['rows'] = {array} * 1.0, {array place}",
)
_BETWEEN = (
    *("obj = {class}(k2)", "other = obj", "other = {class}(k2)", "x = {array place}"),
    *("helper.__code__ = (lambda v: v * 0.25 - G_P).__code__", "np.random.seed(k2)"),
    *("rng = np.random.default_rng(k2)", "table = dict(table)", "log.clear()"),
    "x = fresh(k2).astype(np.float32)",
)


class _Filler:
    def __init__(self, generator, depth):
        self.generator, self.depth = generator, depth

    def fill(self, template):
        return template.format_map(self)

    def __getitem__(self, kind):
        choose = self.generator.choice
        if kind in ("object", "class"):
            return choose(_OBJECTS if kind == "object" else ("Plain", "Slotted", "Data"))
        if kind.endswith(" place"):
            return choose(_PLACES[kind.split()[0]])
        inner = _Filler(self.generator, self.depth - 1)
        if kind == "draw":
            return inner.fill(choose(_DRAWS))
        if self.depth <= 0 or self.generator.random() < 0.4:
            return choose(_PLACES[kind])
        return inner.fill(choose(_EXPRESSIONS[kind]))


def generate(seed):
    generator = random.Random(seed)
    filler, choose = _Filler(generator, 2), generator.choice
    log = choose(["[]", "collections.deque(maxlen=3)"])
    body = [filler.fill(choose(_STATEMENTS)) for _ in range(generator.randint(1, 6))]
    if generator.random() < 0.2:
        body.append(filler.fill("if {int} % 3 == 1: " + choose(_STATEMENTS)))
    results = ("{array} * 1.0", "{array} + 0, {float}", "None", "dict(y={array} - 1, n={int})")
    names = "global G_A, G_P, G_N, rng, table"
    lines = [
        _PRELUDE.format(second=filler["class"], log=log),
        "@op\ndef step(obj, other, args, x, k):",
        *(f"    {line}" for line in (names, *body, "return " + filler.fill(choose(results)))),
        "def main():",
        f"    {names}",
        filler.fill("    obj, other, x = {class}(1), {class}(2), fresh(0)"),
        "    args = {'a': fresh(1), 'p': 0.125, 'rows': (fresh(2), fresh(3))}",
    ]
    state = "obj, other, args, x, G_A, G_P, G_N, space, table, log, rng, legacy"
    for call in range(generator.randint(3, 5)):
        lines += [f"    k, k2 = {call}.5, {call}", "    yield step(obj, other, args, x, k)"]
        lines.append(f"    yield {state}, get(), Plain.gain, Slotted.gain, np.random.rand()")
        for _ in range(generator.randint(0, 2)):
            lines.append("    " + filler.fill(choose(choose([_STATEMENTS, _BETWEEN]))))
    # A tuple's item cannot be assigned, though its array can be updated.
    source = "\n".join(lines).replace("args['rows'][1] =", "args['a'] =")
    for operator in "+*":
        source = source.replace(f"args['rows'][1] {operator}=", f"args['rows'][1][:] {operator}=")
    return source


def check(seed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tdsl.RecompileWarning)
        agree(generate(seed), has_source=seed % 4 > 0, tolerance=1e-6)


if __name__ == "__main__":
    failures = 0
    for seed in range(*map(int, sys.argv[1:3])):
        try:
            check(seed)
        except Exception as error:
            failures += 1
            print(seed, type(error).__name__, " ".join(str(error).split())[:300], flush=True)
    print(f"{failures} failures")
