"""Random programs. Each line is run by NumPy as it is drawn, and kept only if it is valid."""

import math
import random
from dataclasses import replace

import numpy as np

from tests.fuzz.programs import LARGEST_SIZE, LAYOUTS, Invalid, Program, Step, array

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", "float16", *INTEGERS, *["float32"] * 6, *["float64", "int32"] * 2]
EXTENTS = [0, *[1, 2, 3, 4, 5, 7, 8, 16, 17, 33] * 3, 64, 67, 130, 300, 1031, 70001]
LITERALS = ["0", "1", "2", "3", "-1", "-2", "7", "100", "0.5", "-0.0", "0.1", "True", "np.inf"]
LITERALS += ["n", "alpha"] * 3
OPERATORS = "+ + + - - * * * / // % < <= > >= == != & | ^ << >>".split()  # noqa: SIM905
EXACT = "abs negative sqrt floor ceil trunc rint square isnan isinf isfinite invert logical_not"
APPROXIMATE = "exp log tanh sin cos expm1 log1p arctan sinh exp2 log2"


class Generator:
    LINES = 2, 9

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.choice = self.random.choice
        self.mutates = self.chance(0.35)
        self.numbers = _numbers(self.choice)
        self.inputs, self.values, self.steps = {}, dict(self.numbers), []
        self.exact = []  # the names that later lines may use

    def chance(self, probability):
        return self.random.random() < probability

    def kinds(self):
        kinds = [self.binary] * 6 + [self.view] * 4 + [self.reduction] * 4 + [self.movement] * 3
        kinds += [self.unary, self.select, self.cast, self.contraction, self.contraction]
        kinds += [self.gather, self.scan, self.approximate, self.approximate]
        kinds += [self.normalization] * 2 + [self.stencil, self.layer, self.einsum]
        return kinds + [self.mutation] * 8 * self.mutates

    def program(self):
        self.draw_inputs()
        kinds, length = self.kinds(), self.random.randint(*self.LINES)
        for _ in range(20 * length):
            name = self.pick()
            try:
                step = self.choice(kinds)(name, self.values[name])
                step.run(self.values)
            except Invalid:
                continue
            self.steps.append(step)
            if step.defines and step.tolerance is None:
                self.exact.append(step.defines)
            if len(self.steps) == length:
                break
        lines = " ".join(step.line.partition("=")[2] for step in self.steps)
        defined = [step.defines for step in self.steps if step.defines]
        results = [name for name in defined if name not in lines or self.chance(0.1)]
        return Program(
            self.inputs, self.numbers, tuple(self.steps), tuple(results or self.exact[-1:])
        )

    def draw_inputs(self):
        shape = [self.choice(EXTENTS) for _ in range(self.choice([1, 1, 2, 2, 2, 2, 3, 3, 4]))]
        while math.prod(max(n, 1) for n in shape) > LARGEST_SIZE:
            shape[self.random.randrange(len(shape))] = 2
        common, values = self.choice(DTYPES), self.choice(["tame", "tame", "wild", "finite"])
        for number in range(self.random.randint(1, 3)):
            own = shape[self.choice([0, 0, self.random.randint(0, len(shape))]) if number else 0 :]
            own = tuple(1 if number and self.chance(0.2) else n for n in own)
            dtype = common if self.chance(0.6) else self.choice(DTYPES)
            self.exact.append(self.new_input(dtype, own, values))

    def new_input(self, dtype, shape, values):
        layout = self.choice(LAYOUTS) if self.chance(0.4) else "dense"
        name, recipe = (
            f"x{len(self.inputs)}",
            (dtype, shape, layout, values, self.choice(range(99))),
        )
        self.inputs[name], self.values[name] = recipe, array(*recipe)
        return name

    def pick(self):
        return self.exact[-1] if self.chance(0.5) else self.choice(self.exact)

    def partner(self, x):
        """A literal, or a name whose value broadcasts with `x` to a modest size."""
        name = self.choice(self.exact)
        pairs = zip(reversed(x.shape), reversed(self.values[name].shape), strict=False)
        grown = math.prod(b for a, b in pairs if a == 1) * max(x.size, 1)
        is_large = grown * math.prod(self.values[name].shape[: -x.ndim or None]) > LARGEST_SIZE
        return self.choice(LITERALS) if is_large or self.chance(0.2) else name

    def axis(self, x):
        if not x.ndim:
            raise Invalid
        return self.random.randrange(-x.ndim, x.ndim)

    def axes(self, x):
        several = tuple(k for k in range(x.ndim) if self.chance(0.5))
        return self.choice([None, several, self.axis(x), self.axis(x), -1])

    def subscript(self, x, new_axes=True):
        parts = [":", ":", ":", "1:", ":-1", "1:-1", "::2", "::-1", "1::3", "-2:", ":3", "0", "-1"]
        parts += ["n:", ":n", "n"]
        chosen = [self.choice(parts) for _ in range(self.random.randint(0, x.ndim))]
        for extra in ["..."] * self.chance(0.3) + ["None"] * (new_axes and self.chance(0.3)):
            chosen.insert(self.random.randint(0, len(chosen)), extra)
        return ", ".join(chosen) or "..."

    def define(self, code, requires="True", tolerance=None):
        name = f"v{len(self.steps)}"
        return Step(f"{name} = {code}", name, requires, tolerance)

    def define_unsigned_zero(self, code, x, requires="True"):
        """For results in which the sign of a zero is not promised."""
        return self.define(f"{code} + 0" if x.dtype.kind == "f" else code, requires)

    def binary(self, a, x):
        left, right = self.random.sample([a, self.partner(x)], 2)
        if self.chance(0.85):
            return self.define(f"{left} {self.choice(OPERATORS)} {right}")
        if self.chance(0.3):
            return self.define(f"np.copysign({left}, {right})", f"has_no_nan({right})")
        return self.define(f"np.{self.choice(['maximum', 'minimum'])}({left}, {right}) + 0")

    def unary(self, a, x):
        return self.define(f"np.{self.choice([*EXACT.split(), 'sign'])}({a})")

    def select(self, a, x):
        other = self.partner(x)
        test = self.choice([f"{a} > {other}", f"{a} != 1", a])
        clipped = f"np.clip({a}, {other}, 3) + 0"
        return self.define(clipped if self.chance(0.2) else f"np.where({test}, {a}, {other})")

    def cast(self, a, x):
        dtype = self.choice(DTYPES)
        return self.define(f"{a}.astype({dtype!r})", f"casts_exactly({a}, {dtype!r})")

    def view(self, a, x):
        # Whether NumPy's reshape copies depends on the layout that it happened to choose.
        copy = ".copy()" * self.mutates
        order = tuple(self.random.sample(range(x.ndim), x.ndim))
        split = self.choice([f"{a}.shape[:1]", f"{a}.shape[-1:]", "(2,)", "(2, 2)"])
        return self.define(
            self.choice(
                [
                    *[f"{a}[{self.subscript(x)}]"] * 4,
                    f"{a}.T",
                    f"{a}.transpose({order})",
                    f"{a}.reshape(-1){copy}",
                    f"{a}.reshape(*{split}, -1){copy}",
                    f"{a}.reshape(-1, *{split}){copy}",
                    f"np.broadcast_to({a}, (3, *{a}.shape))",
                    f"{a}.copy()",
                ]
            )
        )

    def movement(self, a, x):
        axis, b, offset = self.axis(x), self.choice(self.exact), self.choice([-2, 0, 1, "n"])
        mode = self.choice(["constant", "edge", "reflect", "symmetric", "wrap"])
        widths = [(self.random.randint(0, 3), self.random.randint(0, 2)) for _ in x.shape]
        # The triangle of a vector is a square matrix.
        triangle = self.choice(["diagonal", *["tril", "triu"] * (x.ndim > 1 or x.size < 500)])
        return self.define(
            self.choice(
                [
                    f"np.concatenate([{a}, {b}], axis={axis})",
                    f"np.stack([{a}, {b}], axis={axis})",
                    f"np.pad({a}, {widths}, {mode!r})",
                    f"np.flip({a}, {axis})",
                    f"np.roll({a}, {offset}, {axis})",
                    f"np.tile({a}, 2)",
                    f"np.repeat({a}, 3, axis={axis})",
                    f"np.diff({a}, axis={axis})",
                    f"np.{triangle}({a}, {offset})",
                    f"np.lib.stride_tricks.sliding_window_view({a}, 3, {axis})",
                    f"{a} + np.arange({a}.shape[-1], dtype={self.choice(['int8', 'int64'])!r})",
                ]
            ),
            f"{a}.dtype.isnative",
        )

    def reduction(self, a, x):
        keep = ", keepdims=True" * self.chance(0.5)
        name = self.choice(["sum", "sum", "sum", "max", "min", "prod", "any", "all", "argmax"])
        if name == "argmax":
            name = self.choice(["argmax", "argmin"])
            return self.define(f"{a}.{name}(axis={self.choice([None, self.axis(x)])}{keep})")
        requires = {"sum": f"adds_exactly({a})", "prod": f"{a}.dtype.kind != 'f'"}.get(name, "True")
        return self.define_unsigned_zero(f"{a}.{name}(axis={self.axes(x)}{keep})", x, requires)

    def scan(self, a, x):
        name = "cumprod" if x.dtype.kind != "f" and self.chance(0.3) else "cumsum"
        code = f"np.{name}({a}, axis={self.choice([None, self.axis(x), self.axis(x)])})"
        return self.define_unsigned_zero(code, x, f"adds_exactly({a})")

    def contraction(self, a, x):
        b = self.choice(self.exact)
        y = self.values[b]
        if not x.ndim or not y.ndim or _rows(x) * _rows(y) * max(x.shape[-1], 30) > 1e7:
            raise Invalid
        forms = [f"({a} @ {b})", f"np.tensordot({a}, {b}, (-1, -1))", f"np.vecdot({a}, {b})"]
        forms += [f"np.einsum('...i,...i->i', {a}, {b})", *[f"({a} @ {b}.mT)"] * 3 * (y.ndim > 1)]
        code = self.choice(forms[y.ndim > 1 and _rows(x) * y.shape[-1] > LARGEST_SIZE :])
        is_float = np.result_type(x, y).kind == "f"
        return self.define(code + " + 0" * is_float, f"adds_exactly({a}, {b})")

    def normalization(self, a, x):
        """A reduction that meets its own input again, as in a softmax."""
        name = self.choice(["max", "min", "sum"])
        total = f"({a}.{name}(axis={self.axes(x)}, keepdims=True) + 0)"
        requires = f"adds_exactly({a})" if name == "sum" else "True"
        return self.define(f"{a} {self.choice(['-', '-', '*', '/', '=='])} {total}", requires)

    def stencil(self, a, x):
        axis = self.axis(x) % x.ndim
        left, middle, right = (f"{a}[{':, ' * axis}{part}]" for part in (":-2", "1:-1", "2:"))
        return self.define(f"{left} + {middle} * {right}")

    def layer(self, a, x):
        """A product with a new argument whose shape fits."""
        if not x.ndim or len(self.inputs) > 3:
            raise Invalid
        shape = x.shape[-1], self.choice(EXTENTS[:-2])
        if max(_rows(x), 30) * math.prod(shape) > 1e7:
            raise Invalid
        flipped = self.chance(0.3)
        w = self.new_input(x.dtype.name, shape[::-1] if flipped else shape, "tame")
        return self.define(f"{a} @ {w}{'.T' * flipped} + 0", f"adds_exactly({a}, {w})")

    def einsum(self, a, x):
        """A contraction whose axes are batched, kept or summed at random."""
        extents = dict(zip("abcdefgh", x.shape, strict=False)) | {"z": self.choice(EXTENTS[:-3])}
        if len(self.inputs) > 3 or math.prod(max(n, 1) for n in extents.values()) > 3e6:
            raise Invalid
        right, output = (self.random.sample(list(extents), len(extents)) for _ in range(2))
        left, right = list(extents)[:-1], [label for label in right if self.chance(0.7)]
        output = [label for label in output if label in left + right and self.chance(0.6)]
        w = self.new_input(x.dtype.name, tuple(extents[label] for label in right), "tame")
        subscripts = "{},{}->{}".format(*map("".join, (left, right, output)))
        # A factor may be summed on its own first, which matters to infinities.
        requires = f"adds_exactly({a}, {w}, terms={a}.size * {w}.size) and np.isfinite({a}).all()"
        return self.define(f"np.einsum({subscripts!r}, {a}, {w}) + 0", requires)

    def positions(self, a, axis):
        """Code for indices along an axis of `a`, from data or not."""
        b = self.choice(self.exact)
        if self.values[b].dtype.kind in "iu" and self.chance(0.7):
            return f"{b}.reshape(-1)[:9].astype('int64') % {a}.shape[{axis}]"
        return self.choice(["[0, -1, 0]", f"np.arange({a}.shape[{axis}])[::-1]", "[[1], [0]]"])

    def gather(self, a, x):
        axis = self.axis(x)
        return self.define(f"np.take({a}, {self.positions(a, axis)}, axis={axis})", f"{a}.size")

    def approximate(self, a, x):
        axis = self.axis(x)
        along, moderate = f"axis={axis}, keepdims=True", f"is_moderate({a}) and {a}.size"
        # Much of this allowance is for NumPy, which adds serially along an outer axis.
        drift = f"eps * (40 + {a}.shape[{axis}] / 4)"
        return self.define(
            *self.choice(
                [
                    (f"np.{self.choice(APPROXIMATE.split())}({a})", "True", "8 * eps * result"),
                    (f"np.{self.choice(APPROXIMATE.split())}({a})", "True", "8 * eps * result"),
                    (f"{a} - {a}.mean({along})", moderate, f"30 * {drift}"),
                    (f"{a}.var({along})", moderate, f"(result + 1e-3) * {drift}"),
                    (f"np.exp({a}) / np.exp({a}).sum({along})", moderate, f"result * {drift}"),
                ]
            )
        )

    def mutation(self, a, x):
        axis, target = self.axis(x), f"{a}[{self.subscript(x, new_axes=False)}]"
        b = self.choice(self.exact)
        value = self.choice([b, f"{b}[{self.subscript(self.values[b])}]", "1", "0"])
        line = self.choice(
            [
                f"{target} = {value}",
                f"{target} = {value}",
                f"{target} {self.choice('+-*')}= {value}",
                f"{a} {self.choice('+-*')}= {value}",
                f"{a}[1:] {self.choice(['', '+'])}= {a}[:-1]",
                f"{a}[{a} > 1] = 1",
                f"{a}[{':, ' * (axis % x.ndim)}{self.positions(a, axis)}] = 1",
            ]
        )
        # NumPy assigns a scalar through a Python number, which has rules of its own.
        return Step(line, None, f"{a}.size and np.can_cast({b}.dtype, {a}.dtype)")


def _numbers(choose):
    return {"n": choose([-3, -1, 0, 1, 2, 5, 40]), "alpha": choose([0.1, -0.0, 2.0, -1.5, 1e30])}


def _rows(x):
    return math.prod(max(n, 1) for n in x.shape[:-1])


def generate(seed):
    return Generator(seed).program()


def resized(program, seed):
    """The same code on other extents, for which it may not be valid."""
    choose = random.Random(seed).choice
    extents = sorted({n for _, shape, *_ in program.inputs.values() for n in shape})
    new = {n: choose([n, n + 1, n + 16, max(n // 2, 1)]) if n > 1 else n for n in extents}
    inputs = {
        name: (dtype, tuple(new[n] for n in shape), *rest)
        for name, (dtype, shape, *rest) in program.inputs.items()
    }
    return replace(program, inputs=inputs, numbers=choose([program.numbers, _numbers(choose)]))
