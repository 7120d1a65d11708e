"""Time at ten times each workload's size, and attention's memory: python -m benchmarks.scale."""

import resource
import sys
import timeit
from contextlib import suppress
from functools import partial

import numpy as np

import tdsl
from benchmarks import more_workloads  # noqa: F401
from benchmarks.workloads import WORKLOADS, inputs

FACTORS = 1, 10, 20  # the first step also leaves the caches, and the second does not
# Their work does not grow in step with the first axis.
LEFT_OUT = {"transpose_add", "gravity_potential", "matmul_broadcast_batch", "matmul_one_row"}
LEFT_OUT |= {"matmul_few_rows", "matmul_both_transposed"}


def enlarged(op, arrays, factor):
    """With a longer first axis in the first argument, and in as few others as must follow it."""
    for count in range(1, len(arrays) + 1):
        grown = [np.concatenate([x] * factor) for x in arrays[:count]] + arrays[count:]
        with suppress(tdsl.ShapeError):
            op.output_specs(*grown)
            return grown
    raise ValueError(f"the arguments of {op} cannot grow")


def peak_megabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def report_attention():
    op = tdsl.op(WORKLOADS["attention"].build(tdsl))
    arrays = np.random.default_rng(0).standard_normal((3, 1, 8192, 64), np.float32)
    program = op.compile(*arrays)
    before = peak_megabytes()
    program(*arrays)
    grown, scores = peak_megabytes() - before, 8192**2 * 4 / 1e6
    print(f"attention at 8,192 tokens adds {grown:.0f} MB; its scores would take {scores:.0f} MB\n")


def report_times():
    print(f"{'time (ms) and its steps':28}" + "".join(f"{f'x{n}':>10}" for n in FACTORS))
    rows = []
    for name, workload in WORKLOADS.items():
        if name in LEFT_OUT or workload.family == "small":
            continue
        op = tdsl.op(workload.build(tdsl))
        calls = (partial(op, *enlarged(op, inputs(name), factor)) for factor in FACTORS)
        times = np.array([1000 * min(timeit.repeat(call, number=1, repeat=8)) for call in calls])
        rows.append(times[1:] / times[:-1])
        print(f"{name:28}" + "".join(f"{each:10.2f}" for each in (*times, *rows[-1])), flush=True)
    print(f"{'median':58}" + "".join(f"{each:10.2f}" for each in np.median(rows, axis=0)))


if __name__ == "__main__":
    report_attention()
    report_times()
