"""Random programs over the whole language at once, on every target.

`python -m tests.fuzz.language --count N --seed S` runs a campaign. To the loops and overlapping
views of `loops.py` it adds state, draws, shapes from data and more dtypes. A program is then run as
it is, differentiated, or followed by arithmetic under PyTorch's promotion.
"""

import sys
import warnings
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np

import tdsl
from tests.fuzz import campaign, loops
from tests.fuzz.runner import compare
from tests.gpu.conftest import emulated_driver
from tests.trust.fences import Fenced, fenced_runtime

_OPENING = ["def program(self, a, b, m, p, t):", *loops.OPENING[1:]]
_DTYPES = "int8 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
_STEP = 2.0**-600  # so small that its square is zero
# So slow a chip, and so fast a link, that even small programs are shared out.
_CHIP = replace(tdsl.Device("toy", (2, 2)), clock_ghz=1e-4, launch_seconds=1e-9)
_DEVICES = {"mesh": tdsl.Mesh(_CHIP, (1, 2), hop_seconds=1e-9)}


class Setting(NamedTuple):
    form: str  # "plain", "gradient" or "torch"
    dtype: str
    device: str


class State:
    def __init__(self, u, seed):
        self.u, self.total, self.calls = u, u[0], 0
        self.log, self.table = [], {"last": u[1]}
        self.rng = np.random.default_rng(seed)

    def values(self):
        return [self.u, self.total, self.calls, len(self.log), *self.log, self.table["last"]]


class Generator(loops.Generator):
    def __init__(self, seed):
        super().__init__(f"language {seed}")
        form = self.pick("plain", "plain", "plain", "gradient", "torch")
        self.dtype = "float64" if form == "gradient" else self.pick(*_DTYPES.split())
        device = self.pick(*["cpu"] * 16, "wormhole_n150", "wormhole_n150", "mesh", "cuda")
        self.setting = Setting(form, self.dtype, device)
        # The oracle of a gradient computes in complex numbers too.
        self.is_ordered = form != "gradient" and "complex" not in self.dtype
        self.budget = self.pick(*[1, 2, 2, 3, 4, 6] * 16, 12, 12, 24, 60)

    def program(self):
        made = []
        while self.budget > 0:
            if self.chance(0.5):
                made += self.block([], 0)
            else:
                self.budget -= 0.5
                made.append((self.draw() if self.chance(0.1) else self.assignment([]), []))
        return made

    def block(self, counters, depth):
        """Often between a copy of something that it may change, and a use of that copy."""
        made = super().block(counters, depth)
        if self.chance(0.7):
            return made
        name, old = (
            self.pick("a", "b", "c", "self.u", "s", "k"),
            f"old{self.random.getrandbits(20)}",
        )
        keep, use = {
            "s": (f"{old} = s", f"b[0] += s - {old}"),
            "k": (f"{old} = k", f"self.calls += k - {old}"),
        }.get(name, (f"{old} = {name}.copy()", f"m[{self.index(counters)}] += {name} - {old}"))
        return [(keep, []), *made, (use, [])]

    def draw(self):
        return self.pick(
            "self.u += self.rng.integers(-2, 3, n).astype(a.dtype)",
            "c = c[self.rng.permutation(n)]",
            "k += int(self.rng.integers(3))",
        )

    def line_of(self, counters):
        return "self.u" if self.chance(0.1) else super().line_of(counters)

    def value(self, counters, shape, depth=2):
        text = super().value(counters, shape, depth)
        if "complex" in self.dtype:  # NumPy's products of arrays and of scalars round differently
            text = text.replace(" * ", " - ")
            text = f"np.conj({text})" if self.chance(0.15) else text
        return text if self.is_ordered else text.replace("max(s, ", "(s - ")

    def condition(self, counters, depth=1):
        if self.is_ordered or self.chance(0.3):
            return super().condition(counters, depth) if self.is_ordered else "k < 5"
        left, right = self.place(counters, None), self.pick("s", self.place(counters, None))
        return f"{left}.real > {self.pick('0', f'{right}.real')}"

    def assignment(self, counters):
        if self.chance(0.6):
            text = super().assignment(counters)
            return text.replace("*=", "-=") if "complex" in self.dtype else text
        x, y, scalar = self.line_of(counters), self.line_of(counters), self.value(counters, None, 1)
        if self.chance(0.5):
            return self.pick(
                f"self.u = {x} - {y}",
                f"self.total += {scalar}",
                f"self.total, s = {scalar}, self.total",
                "self.calls += 2",
                "k += self.calls % 3",
                f"self.log.append({scalar})",
                f'self.table["last"] = {scalar}',
                's -= self.table["last"]',
            )
        mask = f"{y}.real > {self.pick('0', 's.real')}"
        return self.pick(
            f"y = {x}[{mask}]; c[:len(y)] = y",
            f"y = np.repeat({x}, p % 3)[:n]; b[:len(y)] += y",
            f"k += len(np.unique({x}.real.astype('float64')))",
            f"k += int(np.nonzero({mask})[0].sum())",
            f"c[:] = {x}[np.argsort({y}.real.astype('float64'), kind='stable')]",
            f"c[{mask}] = {scalar}",
            f"b[:] = np.where({mask}, {x}, b)",
            f"np.add.at(c, p, {x}.copy())" if "16" not in self.dtype else f"c[p] = {x}.copy()",
            f"a[:] = {x}[np.bincount(p, minlength=n) % n]",
        )


def generate(seed):
    generator = Generator(seed)
    return generator.program(), generator.setting


def text_of(statements):
    return loops.text_of(statements, _OPENING)


def _arguments(setting, seed, call):
    dtype = np.dtype(getattr(ml_dtypes, setting.dtype, setting.dtype))
    a, b, m, p, t = loops.arguments("float64", seed, call)
    if setting.device != "cpu":  # emulated threads are slow, and a grid unrolls triangular loops
        a, b, m, p = a[:5], b[:5], m[:5, :5], p[:5] % min(len(p), 5)

    def converted(x):
        with np.errstate(all="ignore"):
            y = (x + 1j * x[::-1] if dtype.kind == "c" else x).astype(dtype)
        return y[::-1].copy()[::-1] if x.strides[0] < 0 else y

    return [*map(converted, (a, b, m)), p, t]


def _with_tail(function):
    def with_tail(self, a, b, m, p, t):
        x, *others = function(self, a, b, m, p, t)
        return *_tail(x, p), *others

    return with_tail


def _tail(x, p):
    return x * 0.5 + p, (p + 1) / 2 - x, (x + x) * (p > 1)


def _tail_in_torch(x, p):
    import torch

    def wrapped(x):
        is_bfloat = x.dtype.name == "bfloat16"
        return torch.tensor(x.astype("float32")).bfloat16() if is_bfloat else torch.tensor(x.copy())

    return [
        y.float().numpy().astype(ml_dtypes.bfloat16) if y.dtype == torch.bfloat16 else y.numpy()
        for y in _tail(wrapped(x), wrapped(p))
    ]


def _loss_of(function):
    def loss(self, a, b, m, p, t):
        x, s, _, kept = function(self, a, b, m, p, t)
        return (x * (p + 1)).sum() + s + kept.sum() + (m * b).sum() + self.u.sum() + self.total

    return loss


def _check_gradient(function, setting, seed, device):
    """Against the derivative along one direction, from a complex step in NumPy."""
    loss = _loss_of(function)
    op = tdsl.grad(loss, (1, 2, 3), device=device)
    outcome = "ill-conditioned"
    for call in range(2):
        *arrays, p, t = _arguments(setting, seed, call)
        directions = [np.random.default_rng(seed).integers(-3, 4, x.shape) for x in arrays]
        oracle = partial(_complex_step, loss, arrays, directions, (p, t), seed)
        try:
            value, wanted = oracle(_STEP)
        except (IndexError, ValueError):
            return "raises in NumPy"
        fenced = [Fenced(x, k, (seed + k + call) % 2).array for k, x in enumerate([*arrays, p])]
        gradients = op(State(arrays[0][::-1].copy(), seed), *fenced, t)
        terms = np.concatenate(
            [(g * d).ravel() for g, d in zip(gradients, directions, strict=True)]
        )
        if not (abs(value) < 1e12 and abs(wanted) < 1e12):  # beyond that, rounding takes over
            continue
        if (error := abs(terms.sum() - wanted)) <= 1e-7 * (abs(terms).sum() + 1):
            outcome = "agrees"
        else:  # if huge values have cancelled, the oracle disagrees with itself too
            noise = abs(oracle(0.7 * _STEP)[1] - wanted)
            assert error <= 100 * noise, f"has {terms.sum()}, not {wanted}"
    return outcome


def _complex_step(loss, arrays, directions, others, seed, step):
    moved = (x + step * 1j * d for x, d in zip(arrays, directions, strict=True))
    result = loss(State(arrays[0][::-1] + 0j, seed), *moved, *others)
    return result.real, result.imag / step


def _check_values(function, setting, seed, device):
    is_torch = setting.form == "torch"
    compiled = _with_tail(function) if is_torch else function
    op = tdsl.op(compiled, device=device, promotion="torch" if is_torch else "numpy")
    for call in (0, 0, 1):  # the second call finds the state that the first has left
        theirs = _arguments(setting, seed, call)
        fenced = [Fenced(x, k, (seed + k + call) % 2) for k, x in enumerate(theirs[:-1])]
        ours = [*(each.array for each in fenced), theirs[-1]]
        if call or not op.cache_info().compiles:
            their_state, our_state = (State(theirs[0][::-1].copy(), seed) for _ in range(2))
        try:
            expected = function(their_state, *theirs)
        except (IndexError, ValueError) as error:
            expected = error
        try:
            actual = op(our_state, *ours)
        except (IndexError, ValueError, SystemError) as error:
            # The fenced allocator is Python, and loses an error that is set as it frees.
            if isinstance(expected, Exception) and isinstance(error, tdsl.Error | SystemError):
                return "raises in NumPy"
            raise
        assert not isinstance(expected, Exception), f"NumPy raises {expected!r}"
        if is_torch and "complex" in setting.dtype and not np.isfinite(expected[0]).all():
            return "overflows"  # PyTorch adds by way of a product, so an infinite part spreads NaN
        if is_torch:
            expected = *_tail_in_torch(expected[0], theirs[3]), *expected[1:]
        found = [*actual, *ours, *our_state.values()]
        for got, wanted in zip(found, [*expected, *theirs, *their_state.values()], strict=True):
            compare(got, wanted, None)
        assert our_state.rng.bit_generator.state == their_state.rng.bit_generator.state
        for each in fenced:
            each.check_surroundings()
    return "agrees"


def check(text, setting, seed):
    """Raise unless the program agrees with its oracle. Returns what became of it, for the tally."""
    function, device = loops.function_of(text), _DEVICES.get(setting.device, setting.device)
    checked = _check_gradient if setting.form == "gradient" else _check_values
    quiet = mock.patch.object(sys, "unraisablehook", lambda _: None)
    driver = emulated_driver() if device == "cuda" else nullcontext()
    with fenced_runtime(), driver, quiet, warnings.catch_warnings(action="ignore"):
        try:
            outcome = checked(function, setting, seed, device)
        except (tdsl.TraceError, tdsl.ScheduleError):
            outcome = "refused"
    return f"{outcome} on {setting.device}"


if __name__ == "__main__":
    sys.exit(campaign.main(sys.modules[__name__]))
