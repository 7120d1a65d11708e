"""NPBench's programs, which other people wrote, unmodified under `tdsl.op`.

    python -m benchmarks.npbench PATH_OF_A_CHECKOUT [--preset M] [--only gemm,lu] [--peers numba]

The peers are NumPy, and the versions that the suite's authors wrote by hand for numba and JAX. Each
version runs in a process of its own, and counts only if its results pass the suite's tolerances.
"""

from __future__ import annotations

import argparse
import copy
import json
import multiprocessing
import runpy
import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

# The endings of the files that hold each engine's versions.
_ENDINGS = {
    "numpy": ["numpy"],
    "tdsl": ["numpy"],
    "numba": ["numba_n", "numba_np", "numba_npr"],
    "jax": ["jax"],
}
_SECONDS, _MOST_CALLS = 0.5, 25


@dataclass
class Timing:
    first: float
    best: float
    results: list[np.ndarray[Any, Any]]


class Benchmark:
    def __init__(self, description: Path, preset: str) -> None:
        self.facts = json.loads(description.read_text("utf-8"))["benchmark"]
        self.name, self.sizes = description.stem, self.facts["parameters"][preset]
        self.folder = next(description.parents[1].glob(f"**/{self.facts['relative_path']}/"))

    def file(self, *endings: str) -> Path:
        return self.folder / f"{'_'.join([self.facts['module_name'], *endings])}.py"

    def inputs(self) -> dict[str, Any]:
        known = dict(self.sizes)
        if setup := self.facts.get("init"):
            np.random.seed(0)
            initialize = runpy.run_path(str(self.file()))[setup["func_name"]]
            made, names = initialize(*map(known.get, setup["input_args"])), setup["output_args"]
            known |= zip(names, made, strict=False) if names[1:] else {names[0]: made}
        return {name: known[name] for name in self.facts["input_args"]}

    def time(self, engine: str, ending: str) -> Timing:
        fresh, finish = copy.deepcopy, lambda result: result
        if engine == "jax":
            import jax

            jax.config.update("jax_enable_x64", True)
            finish = jax.block_until_ready

            def fresh(x: Any) -> Any:
                return finish(jax.numpy.array(x)) if isinstance(x, np.ndarray) else x

        function = runpy.run_path(str(self.file(ending)))[self.facts["func_name"]]
        if engine == "tdsl":
            import tdsl

            function = tdsl.op(function)
        inputs = self.inputs()

        def call() -> tuple[float, list[Any]]:
            given = {name: fresh(value) for name, value in inputs.items()}
            started = time.perf_counter()
            result = finish(function(*given.values()))
            seconds = time.perf_counter() - started
            results = [*result] if isinstance(result, tuple | list) else [result]
            updated = [] if engine == "jax" else self.facts["output_args"]  # it returns them
            return seconds, [x for x in (*results, *map(given.get, updated)) if x is not None]

        (first, results), later = call(), list[float]()
        results = list(map(np.array, results))
        while sum(later) < _SECONDS and len(later) < _MOST_CALLS:
            later.append(call()[0])
        return Timing(first, min(later), results)

    def accepts(self, found: Timing, wanted: Timing) -> bool:
        def is_close(x: Any, y: Any) -> bool:
            get = self.facts.get
            if np.allclose(y, x, get("rtol", 1e-5), get("atol", 1e-8), equal_nan=True):
                return True
            return bool(np.linalg.norm(x - y) < get("norm_error", 1e-5) * np.linalg.norm(y))

        pairs = zip(found.results, wanted.results, strict=False)
        return all(x.shape == y.shape and is_close(x, y) for x, y in pairs)


def time_apart(benchmark: Benchmark, engine: str, ending: str, patience: float) -> Timing | None:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            return pool.apply_async(benchmark.time, (engine, ending)).get(patience)
        except Exception:  # a version that fails or takes too long has no time, as the table shows
            return None


def race(benchmark: Benchmark, engines: list[str], patience: float) -> dict[str, Timing]:
    """The fastest right version of each engine that has one."""
    if (reference := time_apart(benchmark, "numpy", "numpy", patience)) is None:
        return {}
    found = {"numpy": reference}
    for engine in engines:
        endings = [each for each in _ENDINGS[engine] if benchmark.file(each).exists()]
        timings = (time_apart(benchmark, engine, each, patience) for each in endings)
        if right := [each for each in timings if each and benchmark.accepts(each, reference)]:
            found[engine] = min(right, key=lambda each: each.best)
    return found


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the folder that holds bench_info")
    parser.add_argument("--preset", default="M", choices=["S", "M", "L", "paper"])
    parser.add_argument("--only", help="names, with commas between them")
    parser.add_argument("--peers", nargs="*", choices=["numba", "jax"], default=["numba", "jax"])
    parser.add_argument("--patience", type=float, default=60, help="seconds for each version")
    options = parser.parse_args()
    paths = sorted(options.checkout.glob("bench_info/*.json"))
    paths = [each for each in paths if not options.only or each.stem in options.only.split(",")]
    if not paths:
        parser.error(f"there is no such benchmark in {options.checkout / 'bench_info'}")
    columns = ["tdsl", "numpy", *options.peers]
    print(f"| Program | {' | '.join(columns)} | Speed-up | Compile (s) |")
    print("| --- |" + " --: |" * (len(columns) + 2))
    speed_ups, over_numpy, compiles = [], [], []
    for path in paths:
        found = race(Benchmark(path, options.preset), ["tdsl", *options.peers], options.patience)
        cells = [_milliseconds(found[each].best) if each in found else "" for each in columns]
        if ours := found.pop("tdsl", None):
            speed_ups.append(min(each.best for each in found.values()) / ours.best)
            over_numpy.append(found["numpy"].best / ours.best)
            compiles.append(max(ours.first - ours.best, 0))
            bold = "**" * (speed_ups[-1] < 1)
            cells += [f"{bold}{speed_ups[-1]:.2f}{bold}", f"{compiles[-1]:.2f}"]
        print(f"| `{path.stem}` | {' | '.join(cells)} |", flush=True)
    if speed_ups:
        print(
            f"\n{len(speed_ups)} of {len(paths)} right; "
            f"{statistics.geometric_mean(speed_ups):.2f} times the best peer and "
            f"{statistics.geometric_mean(over_numpy):.1f} times NumPy; compiles take "
            f"{statistics.median(compiles):.2f} s at the median and {max(compiles):.1f} s at most"
        )
    raise SystemExit(len(speed_ups) < len(paths))


if __name__ == "__main__":
    main()
