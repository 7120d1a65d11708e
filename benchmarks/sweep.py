"""Look for cliffs: ordinary programs, drawn over kinds, dtypes, shapes and layouts, against NumPy.

`python -m benchmarks.sweep --count 1000 --seed 0` prints the worst ratios and compile times.
Results that NumPy returns as views are left out, since it then does no work.
"""

import argparse
import os
import random
import tempfile
import time
import warnings

import numpy as np

import tdsl

PROGRAMS = {
    "elementwise": [
        *("x + x", "x * 3 - x", "np.maximum(x, x[:1])", "x + x[..., :1]", "np.where(x > 9, x, 1)"),
        *("x == x[..., ::-1]", "np.clip(x, 3, 50)", "x.astype('float32')", "x.astype('int16')"),
        *("np.sqrt(x)", "np.exp(x / 99)", "x // 7", "x % 7", "x / 7", "x**2", "x * x[::-1]"),
    ],
    "reduction": [
        *("x.sum(axis)", "x.max(axis)", "x.argmin(axis)", "x.mean(axis)", "x.var(axis)"),
        *("x.any(axis)", "x.sum()", "x.min()", "x.argmax()", "np.count_nonzero(x, axis)"),
        *("x.cumsum(axis)", "np.maximum.accumulate(x, axis)", "x / x.max(axis, keepdims=True)"),
    ],
    "movement": [
        *("x.copy()", "x.T.copy()", "np.flip(x, axis).copy()", "np.roll(x, 3, axis)"),
        *("np.concatenate([x, x], axis)", "np.concatenate([x, x[::-1]] * 3, axis)"),
        *("np.stack([x, x], axis)", "np.stack([x, x, x], -1)", "np.repeat(x, 3, axis)"),
        *("np.tile(x, 2)", "np.pad(x, 1)", "np.pad(x, 2, 'edge')", "np.diff(x, axis=axis)"),
        *("np.take(x, np.arange(x.shape[axis])[::-1] // 2, axis)", "x.flatten()"),
    ],
}
DTYPES = ["bool", "uint8", "int16", "int32", "int64", "float16", "float32", "float64"]
SHAPES = [
    *[(1_000_003,), (1000, 1000), (300_000, 3), (3, 300_000), (50_000, 20), (20, 50_000)],
    *[(600, 500, 3), (100, 101, 102), (16, 32, 45, 45), (10,) * 6],
]
LAYOUTS = {
    "C": lambda make, shape: make(shape),
    "F": lambda make, shape: make(shape[::-1]).T,
    "every other": lambda make, shape: make((*shape[:-1], 2 * shape[-1]))[..., ::2],
    "cropped": lambda make, shape: make((*shape[:-1], shape[-1] + 1))[..., 1:],
    "reversed": lambda make, shape: make(shape)[::-1],
}


def draw(seed):
    """A description, a function and its argument."""
    choose, generator = random.Random(seed).choice, np.random.default_rng(seed)
    code, dtype, shape = choose(choose([*PROGRAMS.values()])), choose(DTYPES), choose(SHAPES)
    layout = choose(["C", "C", "C", *LAYOUTS])
    code = code.replace("axis=axis", "axis=#").replace("axis)", "#)").replace("axis,", "#,")
    code = code.replace("[axis]", "[#]").replace("#", str(choose(range(len(shape)))))

    def make(shape):
        return generator.integers(dtype != "bool", 2 if dtype == "bool" else 99, shape).astype(
            dtype
        )

    function = eval(f"lambda x: {code}", {"np": np})
    return f"{code} of {dtype}{list(shape)}, {layout}", function, LAYOUTS[layout](make, shape)


def measure(function, x, clock):
    """NumPy's time over tdsl's, and the seconds to compile; None if there is nothing to race."""

    def seconds(call):
        start = clock()
        call(x)
        return clock() - start

    try:
        expected = function(x)
    except TypeError:  # such as the difference of bools
        return None
    if np.may_share_memory(expected, x):
        return None
    op = tdsl.op(function)
    first, got = seconds(op), op(x)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if got.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected)
    elif got.dtype != np.float16:  # whose sums NumPy rounds at every step
        np.testing.assert_allclose(got, expected, rtol=1e-2, atol=1e-4)
    ours, theirs = (min(seconds(call) for _ in range(5)) for call in (op, function))
    return theirs / ours, first - ours


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="the first seed; each takes the next")
    parser.add_argument("--worst", type=int, default=20, help="how many to list")
    parser.add_argument("--cpu-time", action="store_true", help="on one thread, for a busy machine")
    options = parser.parse_args()
    if options.cpu_time:
        tdsl.set_num_threads(1)
    clock, rows = time.process_time if options.cpu_time else time.perf_counter, []
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as os.environ["TDSL_CACHE_DIR"]:
        for seed in range(options.seed, options.seed + options.count):
            name, function, x = draw(seed)
            try:
                if (figures := measure(function, x, clock)) is not None:
                    rows.append((*figures, f"seed {seed}: {name}"))
            except Exception as error:
                error.add_note(f"seed {seed}: {name}")
                raise
    for ratio, _, name in sorted(rows)[: options.worst]:
        print(f"{ratio:6.2f}x  {name}")
    for _, seconds, name in sorted(rows, key=lambda row: -row[1])[:5]:
        print(f"{seconds:5.2f} s  {name}")
    ratios = np.array([row[0] for row in rows])
    print(
        f"{len(rows)} programs: {np.exp(np.log(ratios).mean()):.2f} times NumPy; "
        f"{np.mean(ratios >= 1):.1%} at least level, and {np.sum(ratios < 0.5)} under half"
    )


if __name__ == "__main__":
    main()
