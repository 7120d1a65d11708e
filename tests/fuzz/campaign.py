"""Runs many seeds of a generator of nested statements, and shrinks those that fail."""

import argparse
import collections
import faulthandler
import gc
import signal
import traceback

from tests.fuzz.reuse import reusing_kernels

_PATIENCE = 60  # seconds of CPU time, after which a program is given up


class _TooSlow(BaseException):
    pass


def _give_up(signal_number, frame):
    raise _TooSlow


def _without_one(statements):
    for k, (line, inner) in enumerate(statements):
        if not line.endswith(("= -1", "+= 1")):  # a while loop needs those to end
            yield statements[:k] + statements[k + 1 :]
        for smaller in _without_one(inner):
            yield [*statements[:k], (line, smaller), *statements[k + 1 :]]


def shrink(fuzzer, statements, setting, seed, error):
    for smaller in _without_one(statements):
        try:
            fuzzer.check(fuzzer.text_of(smaller), setting, seed)
        except Exception as found:
            if type(found) is type(error):
                return shrink(fuzzer, smaller, setting, seed, found)
    return statements, error


def main(fuzzer):
    """`fuzzer` is a module with `generate`, `text_of` and `check`."""
    parser = argparse.ArgumentParser(description=fuzzer.__doc__)
    parser.add_argument("--count", type=int, default=100, help="how many programs to run")
    parser.add_argument("--seed", type=int, default=0, help="the first seed; each takes the next")
    parser.add_argument("--verbose", action="store_true", help="print each seed and its outcome")
    parser.add_argument("--quick", action="store_true", help="turn off LLVM's optimizations")
    options = parser.parse_args()
    faulthandler.enable()
    signal.signal(signal.SIGPROF, _give_up)
    gc.disable()  # it runs between programs
    with reusing_kernels(not options.quick):
        tally = _run(fuzzer, range(options.seed, options.seed + options.count), options.verbose)
    print(", ".join(f"{outcome}: {count}" for outcome, count in tally.most_common()))
    return 1 if tally["fails"] or tally["too slow"] else 0


def _run(fuzzer, seeds, verbose):
    tally = collections.Counter()
    for seed in seeds:
        if seed % 100 == 0:
            gc.collect()
            gc.freeze()  # or the collector walks PyTorch's objects again and again
        statements, setting = fuzzer.generate(seed)
        signal.setitimer(signal.ITIMER_PROF, _PATIENCE)
        try:
            outcome = fuzzer.check(fuzzer.text_of(statements), setting, seed)
        except _TooSlow as error:
            outcome = "too slow"
            print(f"# seed {seed} is too slow, on {setting}", flush=True)
            traceback.print_exception(error, limit=-8)
        except Exception as error:
            signal.setitimer(signal.ITIMER_PROF, 0)
            outcome, (statements, error) = "fails", shrink(fuzzer, statements, setting, seed, error)
            cause = "".join(traceback.format_exception(error, limit=-2, chain=False)[1:])
            print(f"# seed {seed} fails, on {setting}", flush=True)
            print(fuzzer.text_of(statements) + cause, flush=True)
        if verbose:
            print(f"# seed {seed}: {outcome}", flush=True)
        tally[outcome] += 1
    signal.setitimer(signal.ITIMER_PROF, 0)
    return tally
