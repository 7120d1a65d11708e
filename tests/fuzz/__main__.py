"""Compare random programs with NumPy, and print a small reproducer of each failure."""

import argparse
import faulthandler
import sys
import traceback
from functools import partial

from tests.fuzz.generator import generate
from tests.fuzz.runner import failure_of, shrink


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="how many programs to run")
    parser.add_argument("--seed", type=int, default=0, help="the first seed; each takes the next")
    parser.add_argument("--device", default="cpu", help='"none" only interprets the graphs')
    parser.add_argument("--verbose", action="store_true", help="print each seed before it runs")
    options = parser.parse_args()
    faulthandler.enable()
    failures = 0
    for seed in range(options.seed, options.seed + options.count):
        if options.verbose:
            print(f"# seed {seed}", flush=True)
        program = generate(seed)
        fails = partial(failure_of, device=options.device, seed=seed)
        if error := fails(program):
            failures += 1
            program, error = shrink(program, error, fails)
            cause = "".join(traceback.format_exception(error, limit=-2, chain=False)[1:])
            print(f"# seed {seed} fails\n{program.reproducer(options.device)}\n{cause}", flush=True)
    print(f"{options.count - failures} of {options.count} programs agree with NumPy")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
