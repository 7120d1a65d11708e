"""Race tdsl against its peers: python -m benchmarks.race [--engines a,b] [--only family,name].

Each engine runs in a process of its own, because idle thread pools spin and steal a core. The
engines take turns for several rounds, and the best round's median counts. Every result is first
checked against NumPy in float64. Each process starts with an empty tdsl cache.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.engines import HANDWRITTEN, PEERS, load_engine
from benchmarks.workloads import WORKLOADS, inputs

TOLERANCE = 1e-4
ROOF = "roof"  # takes its turn like an engine, so that it sees the same machine


def relative_error(got, expected):
    got, expected = (r if isinstance(r, (tuple, list)) else (r,) for r in (got, expected))
    worst = 0.0
    for ours, theirs in zip(map(np.asarray, got), map(np.asarray, expected), strict=True):
        if ours.shape != theirs.shape:
            return math.inf
        if theirs.dtype.kind in "iub":
            error = np.mean(ours != theirs) / 10  # near-ties may fall either way
        else:
            error = np.linalg.norm((ours - theirs).ravel()) / np.linalg.norm(theirs.ravel())
        worst = max(worst, math.inf if np.isnan(error) else float(error))
    return worst


def median_seconds(function, arguments, seconds):
    times, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end or len(times) < 5:
        start = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(engine, name, seconds):
    arrays = inputs(name)
    arguments = [engine.convert(array) for array in arrays]
    start = time.perf_counter()
    function = engine.function(name)
    if function is None:
        return None
    got = function(*arguments)
    first = time.perf_counter() - start
    wide = [array.astype("float64") if array.dtype.kind == "f" else array for array in arrays]
    error = relative_error(got, WORKLOADS[name].build(np)(*wide))
    time.sleep(0.15)  # let NumPy's BLAS threads stop spinning
    return {"time": median_seconds(function, arguments, seconds), "first": first, "error": error}


def work(engine_name, names, seconds):
    if engine_name == ROOF:
        from benchmarks.roofline import measure_roof

        run = partial(measure_roof, timed=partial(median_seconds, seconds=seconds))
    else:
        run = partial(measure, load_engine(engine_name), seconds=seconds)
    results = {}
    for name in names:
        try:
            if result := run(name):
                results[name] = result
        except Exception as error:  # a peer may lack an op; the race goes on without it
            results[name] = {"failed": f"{type(error).__name__}: {error}"[:120]}
    print(json.dumps(results))


def race(engines, rounds):
    best = {engine: {} for engine in engines}
    for engine in engines * rounds:
        command = [sys.executable, "-m", "benchmarks.race", *sys.argv[1:], "--worker", engine]
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"TDSL_CACHE_DIR": cache}
            run = subprocess.run(command, capture_output=True, text=True, env=environment)
        if run.returncode:
            sys.exit(f"{engine} did not run:\n{run.stderr}")
        for name, result in json.loads(run.stdout.splitlines()[-1]).items():
            if "failed" in result or result["error"] > TOLERANCE:
                print(f"# {engine} {name}: {result}")
            else:
                kept = best[engine].setdefault(name, result)
                kept["time"] = min(kept["time"], result["time"])
    return best


def speedups(best):
    """The best peer's time over ours, for each workload that both ran."""
    ratios = {}
    for name, ours in best.get("tdsl", {}).items():
        if times := [best[peer][name]["time"] for peer in PEERS if name in best.get(peer, ())]:
            ratios[name] = min(times) / ours["time"]
    return ratios


def report(best, names):
    ratios = speedups(best)
    print(f"{'ms (first call, s)':26}" + "".join(f"{engine:>17}" for engine in best))
    for name in names:
        cells = [results.get(name) for results in best.values()]
        row = [f"{c['time'] * 1e3:9.4f} ({c['first']:5.2f})" if c else f"{'-':>17}" for c in cells]
        print(f"{name:26}{''.join(row)}" + (f"  {ratios[name]:5.2f}x" if name in ratios else ""))
    for title, more in (("core", False), ("further", True)):
        chosen = {n: r for n, r in ratios.items() if WORKLOADS[n].family.startswith("more") == more}
        if chosen:
            mean, worst = statistics.geometric_mean(chosen.values()), min(chosen, key=chosen.get)
            print(f"{title}: {mean:.2f}x the best peer; worst {worst} {chosen[worst]:.2f}x")
    if "tdsl" in best and set(names) - set(best["tdsl"]):
        sys.exit("tdsl failed a workload")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", default=",".join(("tdsl", *PEERS, *HANDWRITTEN, ROOF)))
    parser.add_argument("--only", default="", help="workloads or families")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.25)
    parser.add_argument("--json", type=Path, help="also save the results here")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    only = set(options.only.split(",")) - {""}
    names = [name for name, each in WORKLOADS.items() if not only or {name, each.family} & only]
    if options.worker:
        return work(options.worker, names, options.seconds)
    best = race(options.engines.split(","), options.rounds)
    if options.json:
        options.json.write_text(json.dumps(best))
    return report(best, names)


if __name__ == "__main__":
    main()
