"""Print a saved race as Markdown and draw its chart: python -m benchmarks.publish race.json."""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.engines import HANDWRITTEN, PEERS
from benchmarks.race import ROOF, speedups
from benchmarks.workloads import WORKLOADS


def print_table(best, ratios):
    engines = [engine for engine in ("tdsl", *PEERS, *HANDWRITTEN) if engine in best]
    rows = [
        ["Workload", *engines, "Speed-up", "Of the roof"],
        ["---", *["--:"] * (len(engines) + 2)],
    ]
    for name, ratio in ratios.items():
        results, roof = [best[engine].get(name) for engine in engines], best[ROOF][name]
        cells = [f"{result['time'] * 1e3:.3g}" if result else "" for result in results]
        share = f"{roof['time'] / results[0]['time']:.0%} {roof['bound']}"
        share = "" if WORKLOADS[name].family == "small" else share
        rows.append(
            [f"`{name}`", *cells, f"{ratio:.2f}" if ratio >= 1 else f"**{ratio:.2f}**", share]
        )
    print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n", end="\n\n")


def print_means(best, names):
    for engine in (*PEERS, *HANDWRITTEN):
        if shared := [name for name in names if name in best.get(engine, ())]:
            mean = statistics.geometric_mean(
                best[engine][name]["time"] / best["tdsl"][name]["time"] for name in shared
            )
            print(f"  {mean:.2f} times {engine}, on {len(shared)}")


def draw(ratios, path):
    names = sorted(ratios, key=ratios.get)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tdsl", "font.size": 9}
    figure, axes = plt.subplots(figsize=(7.5, 1 + 0.19 * len(names)), layout="constrained")
    colours = ["#2b7bba" if ratios[name] >= 1 else "#d1495b" for name in names]
    bars = axes.barh(names, [ratios[name] - 1 for name in names], left=1, color=colours)
    axes.bar_label(bars, [f"{ratios[name]:.2f}" for name in names], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlim(min(0.5, 0.8 * ratios[names[0]]), 1.3 * ratios[names[-1]])
    axes.set_ylim(-0.7, len(names) - 0.3)
    axes.set_xlabel("the best peer's time over tdsl's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="from benchmarks.race --json")
    parser.add_argument("--chart", type=Path, default=Path("docs/race.svg"))
    options = parser.parse_args()
    best = json.loads(options.results.read_text())
    ratios = speedups(best)
    print_table(best, ratios)
    groups = {"all": "", "core": ("elementwise", "reduction", "matmul", "small"), "further": "more"}
    groups["core elementwise and reduction"] = ("elementwise", "reduction")
    for title, families in groups.items():
        if names := [name for name in ratios if WORKLOADS[name].family.startswith(families)]:
            mean = statistics.geometric_mean(ratios[name] for name in names)
            print(f"{title}: {mean:.2f} times the best peer")
            print_means(best, names)
    draw(ratios, options.chart)


if __name__ == "__main__":
    main()
