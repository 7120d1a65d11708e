"""One simulation with a loop: timed against NumPy, differentiated, and planned for a grid."""

import inspect
import time

import numpy as np

import tdsl


def misfit(rate, u, target, steps):
    u = u.copy()
    for _ in range(steps):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u[1:-1, 1:-1] += rate * (around - 4 * u[1:-1, 1:-1])
    return np.sum((u - target) ** 2)


def timed(function, *arguments):
    started = time.perf_counter()
    result = function(*arguments)
    return result, (time.perf_counter() - started) * 1e3


def main():
    u, target = np.random.default_rng(0).random((2, 512, 512))
    rate, others = 0.02, (u, target, 200)
    print(inspect.getsource(misfit))

    op = tdsl.op(misfit)
    (_, first), (value, ours) = (timed(op, rate, *others) for _ in range(2))
    expected, theirs = timed(misfit, rate, *others)
    np.testing.assert_allclose(value, expected, rtol=1e-12)
    print(f"tdsl.op    {value:.6f} in {ours:.0f} ms ({first:.0f} ms on the first call)")
    print(f"NumPy      {expected:.6f} in {theirs:.0f} ms\n")

    gradient = tdsl.grad(misfit)
    gradient(rate, *others)
    slope, ours = timed(gradient, rate, *others)
    difference = (misfit(rate + 1e-6, *others) - misfit(rate - 1e-6, *others)) / 2e-6
    np.testing.assert_allclose(slope, difference, rtol=1e-5)
    print(f"tdsl.grad  {slope:.2f} in {ours:.0f} ms; differences in NumPy give {difference:.2f}\n")

    plate = tdsl.TensorSpec(u.shape, "float32", "tile")
    planned = tdsl.op(misfit, device="wormhole_n150").compile(rate, plate, plate, 200)
    print(planned.report().partition("\n\n")[0])


if __name__ == "__main__":
    main()
