"""Programs as lines of NumPy code, and what NumPy makes of them."""

import warnings
from dataclasses import dataclass

import numpy as np

LAYOUTS = ("dense", "fortran", "reversed", "strided", "padded", "swapped")
LARGEST_SIZE = 300_000


def array(dtype, shape, layout="dense", values="tame", seed=0):
    """Tame values are small and add up exactly; wild ones include every extreme."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        data = random.random(shape) < 0.5
    elif values == "tame":
        data = random.integers(0 if dtype.kind == "u" else -4, 6, shape)
    elif dtype.kind == "f":
        info = np.finfo(dtype)
        extremes = [np.nan, np.inf, -np.inf, 0.0, -0.0, info.max, info.smallest_subnormal, 2.5]
        data = random.standard_normal(shape) * 10.0 ** random.integers(-2, 3, shape)
        if values == "wild":
            data = np.where(random.random(shape) < 0.2, random.choice(extremes, shape), data)
    else:
        info = np.iinfo(dtype)
        extremes = np.array([info.min, info.max, 0, 1, info.bits, -1 if info.min else 2], dtype)
        data = random.integers(info.min, info.max, shape, dtype, endpoint=True)
        data = np.where(random.random(shape) < 0.4, random.choice(extremes, shape), data)
    if layout == "repeated" and shape:
        return np.broadcast_to(data[:1].astype(dtype), shape)
    result = _empty(dtype, shape, layout)
    result[...] = data
    return result


def _empty(dtype, shape, layout):
    if layout == "dense" or not shape:
        return np.zeros(shape, dtype)
    if layout == "fortran":
        return np.zeros(shape, dtype, order="F")
    if layout == "reversed":
        return np.flip(np.zeros(shape, dtype))
    if layout == "rotated":
        return np.moveaxis(np.zeros((*shape[1:], shape[0]), dtype), -1, 0)
    if layout == "field":
        return np.zeros(shape, [("tag", "u1"), ("value", dtype)])["value"]
    if layout == "swapped":
        return np.zeros(shape, dtype.newbyteorder())
    wide = np.zeros((*shape[:-1], 2 * shape[-1] + 1), dtype)
    return wide[..., 1::2] if layout == "strided" else wide[..., 1 : shape[-1] + 1]


def adds_exactly(*factors, terms=None):
    """Whether every sum of products of these is exact, in whatever order it is taken."""
    dtype = np.result_type(*factors)
    if dtype.kind != "f":
        return True
    total = float(terms or max(np.size(factor) for factor in factors))
    for factor in factors:
        finite = np.nan_to_num(np.asarray(factor, np.float64), posinf=0, neginf=0)
        if np.any(finite % 1):
            return False
        total *= max(np.abs(finite).max(initial=0), 1)
    return total < 2 ** np.finfo(dtype).nmant


def casts_exactly(value, dtype):
    if value.dtype.kind != "f" or np.dtype(dtype).kind in "bf":
        return True
    info, wide = np.iinfo(dtype), np.asarray(value, np.float64)
    return bool(np.all((wide >= info.min) & (wide < info.max)))


def is_moderate(value):
    return value.dtype in (np.float32, np.float64) and bool(np.all(np.abs(value) < 30))


def has_no_nan(value):
    return not np.isnan(value).any()


class Invalid(Exception):
    """NumPy refuses the program, or promises nothing about its result."""


@dataclass(frozen=True)
class Step:
    """A line of code. It is exact, unless it has a `tolerance`, an expression in `eps`."""

    line: str
    defines: str | None = None
    requires: str = "True"
    tolerance: str | None = None

    def run(self, names):
        """Run the line on the NumPy arrays in `names`, and return the error allowed in it."""
        scope = {**globals(), **names}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                if not eval(self.requires, scope):
                    raise Invalid(self.requires)
                exec(self.line, scope)
            except (ArithmeticError, IndexError, NameError, TypeError, ValueError) as error:
                raise Invalid(self.line) from error
            if self.defines is None:
                return None
            value = scope[self.defines]
            if value.size > LARGEST_SIZE:
                raise Invalid(self.line)
            names[self.defines] = value
            if self.tolerance is None or value.dtype.kind != "f":
                return None
            info = np.finfo(value.dtype)
            scope.update(eps=float(info.eps), result=np.abs(value.astype(np.float64)))
            return eval(self.tolerance, scope) + 4 * float(info.smallest_subnormal)


@dataclass(frozen=True)
class Program:
    inputs: dict  # each name's arguments to `array`
    numbers: dict  # Python numbers, which an op takes as run-time values
    steps: tuple
    results: tuple

    def arrays(self):
        return [array(*recipe) for recipe in self.inputs.values()]

    def source(self):
        body = [*(step.line for step in self.steps), f"return {', '.join(self.results)},"]
        parameters = [*self.inputs, *(f"{name}={x}" for name, x in self.numbers.items())]
        return "\n    ".join([f"def program({', '.join(parameters)}):", *body])

    def function(self):
        scope = {"np": np}
        exec(compile(self.source(), "<program>", "exec"), scope)
        return scope["program"]

    def expected(self):
        """For each result and then each argument: its name, value and tolerance."""
        names = dict(zip(self.inputs, self.arrays(), strict=True)) | self.numbers
        tolerances = {step.defines: step.run(names) for step in self.steps}
        if not names.keys() >= set(self.results):
            raise Invalid("a result is not defined")
        return [(name, names[name], tolerances.get(name)) for name in (*self.results, *self.inputs)]

    def reproducer(self, device):
        arrays = ", ".join(f"array{recipe}" for recipe in self.inputs.values())
        imports = "import numpy as np, tdsl\nfrom tests.fuzz.programs import array"
        call = f"tdsl.op(program, device={device!r})({arrays}, **{self.numbers})"
        return f"{imports}\n{self.source()}\n{call}"
