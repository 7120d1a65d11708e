"""How long one waits for tdsl: python -m benchmarks.latency [import cold warm calls growth].

`import`, `cold` and `warm` start fresh processes, with compiled bytecode as an installed wheel has.
On a busy machine, `--cpu` counts the calling thread's processor time instead of the wall clock's.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial

import numpy as np

from benchmarks.workloads import WORKLOADS, inputs

NAMES = list(WORKLOADS)
clock = time.thread_time if "--cpu" in sys.argv else time.perf_counter


def milliseconds(function, *arguments):
    start = clock()
    function(*arguments)
    return 1000 * (clock() - start)


def in_new_process(folder, cache, *job):
    """The result of a job, with the disk cache named `cache` in `folder`."""
    environment = os.environ | {"TDSL_CACHE_DIR": f"{folder}/{cache}"}
    environment.setdefault("PYTHONPYCACHEPREFIX", f"{folder}/bytecode")
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-m", "benchmarks.latency", *sys.argv[1:], "--job", *job]
    run = subprocess.run(command, stdout=subprocess.PIPE, env=environment, check=True)
    return json.loads(run.stdout)


def import_job():
    # What the benchmark has loaded would be free, so this takes a process that has only NumPy.
    timed = f"import time, numpy; t = time.{clock.__name__}; s = t(); import tdsl; print(t() - s)"
    return 1000 * float(subprocess.check_output([sys.executable, "-c", timed]))


def first_calls_job(engine_name, *names):
    """For each workload: from the function to its first result, and then the run alone."""
    from benchmarks.engines import load_engine

    engine, times = load_engine(engine_name), {}
    for name in names:
        arguments = [engine.convert(array) for array in inputs(name)]
        start = clock()
        function = engine.function(name)
        results = [function(*arguments)]
        first = 1000 * (clock() - start)
        # The first result is kept, so that this run too writes to memory that is new.
        times[name] = first, milliseconds(function, *arguments)
        results.clear()
    return times


def report_import(folder, rounds):
    times = [in_new_process(folder, "import", "import") for _ in range(rounds + 1)][1:]
    print(f"import tdsl, beyond import numpy: {statistics.median(times):.0f} ms")


def report_cold(folder, rounds):
    best = {}
    for engine in ("tdsl", "jax"):
        runs = [
            in_new_process(folder, f"cold{n}", "first_calls", engine, *NAMES) for n in range(rounds)
        ]
        best[engine] = {name: min(run[name][0] for run in runs) for name in NAMES}
    print(f"{'first call, empty cache (ms)':32}{'tdsl':>8}{'jax':>8}")
    for name in NAMES:
        print(f"{name:32}" + "".join(f"{times[name]:8.0f}" for times in best.values()))
    medians = [statistics.median(times.values()) for times in best.values()]
    print(f"{'median':32}" + "".join(f"{each:8.0f}" for each in medians))
    print(f"({NAMES[0]} comes first, so it includes building the launcher.)")


def report_warm(folder, rounds):
    in_new_process(folder, "warm", "first_calls", "tdsl", *NAMES)
    print(f"{'new process, warm cache (ms)':32}{'first':>8}{'run':>8}{'beyond':>8}")
    beyond = []
    for name in NAMES:
        runs = [in_new_process(folder, "warm", "first_calls", "tdsl", name) for _ in range(rounds)]
        first, run = map(min, zip(*[each[name] for each in runs], strict=True))
        beyond.append(first - run)
        print(f"{name:32}{first:8.1f}{run:8.1f}{first - run:8.1f}")
    print(f"{'median':48}{statistics.median(beyond):8.1f}")


class Model:
    def __init__(self):
        self.u, self.rate, self.t = np.ones(16, np.float32), 0.5, 0.0

    def step(self, b):
        self.u = self.u * self.rate + b
        self.t += self.rate


CALLS = {
    "a * b + a": (lambda a, b: a * b + a, "f(a, b)"),
    "keywords and a number": (lambda a, b, scale=1.0: a * b + scale, "f(a, b=b, scale=2.0)"),
    "two results": (lambda a, b: (a * b, a + b), "f(a, b)"),
    "a dict of results": (lambda a, b: {"product": a * b, "sum": a + b}, "f(a, b)"),
    "a tuple argument": (lambda p: p[0] * p[1] + p[0], "f((a, b))"),
    "a dict argument": (lambda p: p["a"] * p["b"] + p["a"], "f({'a': a, 'b': b})"),
    "a method with state": (Model.step, "f(model, b)"),
    "the same, flat": (lambda u, rate, b: u * rate + b, "f(a, 0.5, b)"),
    "exp outside an op": (None, "xp.exp(a)"),
    "sum outside an op": (None, "xp.sum(a, axis=0)"),
}


def report_calls(folder, rounds):
    import tdsl

    a, b = np.ones((2, 16), np.float32)
    print(f"{'whole call, 16 elements (ns)':32}{'tdsl':>8}{'numpy':>8}")
    for title, (function, statement) in CALLS.items():
        row = f"{title:32}"
        for xp, f in ((tdsl, function and tdsl.op(function)), (np, function)):
            names = {"xp": xp, "f": f, "a": a, "b": b, "model": Model()}
            timer = timeit.Timer(statement, timer=clock, globals=names)
            row += f"{min(timer.repeat(10 * rounds, 1000)) * 1e6:8.0f}"
        print(row)


def elementwise(xp, x, n):
    return x * 1.01 + (n + 0.5)


def reusing(xp, x, n):
    return x * x - x


def reducing(xp, x, n):
    return x - xp.max(x, axis=n % 2, keepdims=True)


def slicing(xp, x, n):
    return x[::-1, :] + n


def updating(xp, x, n):
    x = x if n else x.copy()
    x[n % 64] = x[(n + 1) % 64]
    return x


def chain(xp, link, operations, x):
    for n in range(operations // 2):  # each link is two operations
        x = link(xp, x, n)
    return x


def report_growth(folder, rounds):
    import tdsl

    x, lengths = np.ones((64, 64), np.float32), (500, 5000)
    print(f"{'first call of a chain (ms)':32}" + "".join(f"{n:>8}" for n in lengths) + "   ratio")
    for link in (elementwise, reusing, reducing, slicing, updating):
        times = [milliseconds(tdsl.op(partial(chain, tdsl, link, n)), x) for n in lengths]
        print(f"{link.__name__:32}{times[0]:8.0f}{times[1]:8.0f}{times[1] / times[0]:8.1f}")


REPORTS = {
    "import": report_import,
    "cold": report_cold,
    "warm": report_warm,
    "calls": report_calls,
    "growth": report_growth,
}
JOBS = {"import": import_job, "first_calls": first_calls_job}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="*", help=f"any of {', '.join(REPORTS)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--job", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return print(json.dumps(JOBS[options.job[0]](*options.job[1:])))
    if unknown := set(options.reports) - set(REPORTS):
        parser.error(f"there is no report {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TDSL_CACHE_DIR"] = f"{folder}/own"
        for name in options.reports or REPORTS:
            REPORTS[name](folder, options.rounds)
            print(flush=True)


if __name__ == "__main__":
    main()
