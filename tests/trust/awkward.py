"""Random programs that are meant for the scheduler's special plans."""

import math

from tests.fuzz.generator import DTYPES, Generator
from tests.fuzz.programs import LARGEST_SIZE, LAYOUTS, Invalid, Step, array

_SHORT = [2, 2, 3, 3, 4, 5, 6, 7, 8, 9]
_MIDDLING = [15, 16, 17, 24, 31, 32, 33, 47, 48, 49, 63, 64, 65, 70, 95, 96, 97, 127, 128, 129]
_LONG = [130, 191, 255, 256, 257, 383, 511, 512, 513, 520, 1023, 1024, 1025, 1100, 2049, 4100]
_LAYOUTS = [*LAYOUTS, "fortran", "rotated", "rotated", "repeated", "field"]


class Awkward(Generator):
    """Its first argument has about `points` elements, on axes of very different lengths."""

    LINES = 1, 5

    def __init__(self, seed, points):
        super().__init__(seed)
        self.points, self.mutates = points, self.chance(0.2)

    def kinds(self):
        special = [self.gram, self.layer, self.pairs, self.window, self.across, self.channels]
        special += [self.reduction, self.normalization, self.siblings, self.scatter, self.scan]
        return super().kinds() + special * 3

    def extent(self):
        return self.choice(self.choice([_SHORT, _MIDDLING, _MIDDLING, _LONG]))

    def draw_inputs(self):
        shape = [self.extent() for _ in range(self.choice([0, 1, 1, 1, 1, 2, 2, 3]))]
        while 2 * math.prod(shape) > self.points:
            shape[self.random.randrange(len(shape))] = self.choice([1, 2, 3])
        last = self.points // math.prod(shape)
        shape.append(self.choice([last, last + 1, 1 << last.bit_length() - 1]))
        self.random.shuffle(shape)
        dtype = self.choice([*DTYPES, *["int32", "float32", "float64"] * 5])
        values = self.choice(["tame", "tame", "tame", "wild", "finite"])
        self.exact.append(self.new_input(dtype, tuple(shape), values))
        if self.chance(0.5):
            own = tuple(1 if self.chance(0.4) else n for n in shape)
            self.exact.append(self.new_input(self.choice([dtype, *DTYPES[::6]]), own, values))

    def new_input(self, dtype, shape, values):
        if math.prod(shape) > LARGEST_SIZE:
            raise Invalid
        layout = self.choice(_LAYOUTS) if self.chance(0.4) else "dense"
        name = f"x{len(self.inputs)}"
        self.inputs[name] = dtype, shape, layout, values, self.choice(range(99))
        self.values[name] = array(*self.inputs[name])
        return name

    def _affordable(self, x, rank, work):
        if x.ndim < rank or len(self.inputs) > 4 or work > 64 * self.points:
            raise Invalid

    def _product(self, code, a, b):
        requires = f"adds_exactly({a}, {b}, terms=max({a}.shape))"
        return self.define_unsigned_zero(f"({code})", self.values[a], requires)

    def layer(self, a, x):
        columns = self.extent()
        self._affordable(x, 1, x.size * columns // 2)
        if x.size // max(x.shape[-1], 1) * columns > LARGEST_SIZE:
            raise Invalid
        flipped, shape = self.chance(0.4), (x.shape[-1], columns)
        w = self.new_input(x.dtype.name, shape[::-1] if flipped else shape, "tame")
        return self._product(f"{a} @ {w}{'.T' * flipped}", a, w)

    def gram(self, a, x):
        side = self.choice([-1, -2])
        self._affordable(x, 2, x.ndim > 1 and x.size * x.shape[side] // 4)
        if x.size // max(x.shape[-3 - side], 1) * x.shape[side] > LARGEST_SIZE:
            raise Invalid
        return self._product(f"{a} @ {a}.mT" if side == -2 else f"{a}.mT @ {a}", a, a)

    def pairs(self, a, x):
        """Every row meets every row of another matrix, in something other than a product."""
        rows = self.extent()
        self._affordable(x, 2, 8 * x.size * rows)
        w = self.new_input(x.dtype.name, (rows, x.shape[-1]), "tame")
        term = self.choice(["({} + {})", "abs({} - {})", "np.square({} - {})", "({} < {})"])
        total = self.choice(["min(-1)", "max(-1)", "sum(-1)", "sum(-1).argmin(-1)"])
        code = f"{term.format(f'{a}[..., None, :]', w)}.{total} + 0"
        return self.define(code, f"adds_exactly(abs({a}) + 9, abs({a}) + 9, terms={a}.shape[-1])")

    def window(self, a, x):
        """A convolution or a pool, over the last axis."""
        width, step = self.choice([2, 3, 5]), self.choice([1, 1, 2])
        self._affordable(x, 2, 8 * x.size * width)
        padded = f"np.pad({a}, {[(0, 0)] * (x.ndim - 1) + [(1, 2)]})" if self.chance(0.5) else a
        view = f"np.lib.stride_tricks.sliding_window_view({padded}, {width}, -1)[..., ::{step}, :]"
        if self.chance(0.3):
            return self.define(f"{view}.max(-1) + 0")
        w = self.new_input(x.dtype.name, (self.choice([3, 8, 13]), x.shape[-2], width), "tame")
        code = f"np.einsum('...cnk,ock->...on', {view}, {w})"
        requires = f"adds_exactly({a}, {w}) and np.isfinite({a}).all()"
        return self.define_unsigned_zero(code, x, requires)

    def across(self, a, x):
        """An operand whose axes lie in another order."""
        self._affordable(x, 2, 0)
        order = self.random.sample(range(x.ndim), x.ndim)
        shape = tuple(x.shape[order.index(k)] for k in range(x.ndim))
        w = self.new_input(self.choice([x.dtype.name, *DTYPES[::6]]), shape, "tame")
        return self.define(f"{a} {self.choice('+*>')} {w}.transpose({order})")

    def channels(self, a, x):
        self._affordable(x, 1, 0)
        shape = tuple(n if self.chance(0.5) else 1 for n in x.shape)
        w = self.new_input(self.choice([x.dtype.name, "float32"]), shape, "tame")
        flipped = self.choice(["", "", "[..., ::-1]"])
        return self.define(f"{a}{flipped} {self.choice('+-*')} {w}")

    def siblings(self, a, x):
        axis = self.choice([None, self.axis(x), self.axis(x)])
        names = self.random.sample(["sum", "max", "min", "argmax", "argmin", "any"], 2)
        code = " + ".join(f"{a}.{name}({axis})" for name in names)
        return self.define(f"{code} + 0", f"adds_exactly({a})" if "sum" in names else "True")

    def scatter(self, a, x):
        self._affordable(x, 1, 0)
        name, combine = f"v{len(self.steps)}", self.choice(["add", "maximum"])
        rows = f"np.arange({a}.shape[0]) * 7 % 5"
        line = f"{name} = np.zeros_like({a}, shape=(5, *{a}.shape[1:])); "
        line += f"np.{combine}.at({name}, {rows}, {a}); {name} = {name} + 0"
        return Step(line, name, f"adds_exactly({a})")
