"""One random program on one target: fenced, on several thread counts, and called again and again.

`python -m tests.trust.stress --count N --seed S` runs a campaign.
"""

import argparse
import faulthandler
import os
import random
import sys
import traceback
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from unittest import mock

import numpy as np

import tdsl
from tdsl.codegen.host import host_processor
from tdsl.schedule.cpu.target import CpuTarget
from tdsl.schedule.cpu.tuning import CpuTuning
from tests.devices.harness import Setting, check_program
from tests.fuzz.generator import generate, resized
from tests.fuzz.programs import LAYOUTS, Invalid
from tests.fuzz.runner import compare, shrink
from tests.trust.awkward import Awkward
from tests.trust.fences import Fenced, fenced_runtime

# With these, arrays of a few thousand elements get the plans, blocks and tiles of large ones.
MINIATURE = CpuTuning(
    small_work=16,
    points_per_node=0,
    columns_per_unit=16,
    fewest_chunked_terms=20,
    smallest_mirrored=4,
    strip_columns=2,
    unit_cycles=64,
    sweep_tile=(32, 2),
    folded_tile=(8, 2),
    column_tile=(256, 8),
    scan_tile=(64, 8),
    reused_rows=1,
    band_bytes=64,
    fewest_band_rows=2,
    cached_points=64,
    halo_tile=(2, 1),
    transposed_rows=16,
    transposed_columns=32,
    kc=32,
    mc=24,
    kept_mc=48,
    most_nc=16,
    product_tile_rows=32,
)


class Trial:
    """Everything about a run but the program is drawn from its seed, as the program is."""

    def __init__(self, seed):
        self.seed, self.calls = seed, 0
        choose = random.Random(f"trial {seed}").choice
        self.target = choose(["host", "host", "host", "scheduled", "modeled", "pages"])
        self.cpu = choose(self.processors())
        self.scale = choose(["small", *["miniature"] * 4, "large", "large"])
        self.points = choose([40_000, 70_000, 140_000, 280_000])
        if self.scale != "large" or self.target == "pages":
            self.points = choose([300, 1000, 3000, 9000])
        self.options = {}
        if self.target == "scheduled":
            block = choose([1, 2, 3, 7, 16, 50]), choose([1, 3, 8, 17, 64, 100])
            schedule = tdsl.Schedule(block=choose([block] * 3 + [None]), fuse=choose([True, False]))
            self.options = {"schedule": schedule}
        elif self.target == "modeled":
            setting = Setting(seed)
            self.options = {"device": setting.device, "schedule": setting.schedule}

    @staticmethod
    def processors():
        """This one, and the lesser ones whose code it can run."""
        needs = {"x86-64": "sse2", "haswell": "avx2"}
        return ["", *(name for name in needs if host_processor().has(needs[name]))]

    def __str__(self):
        return f"{self.seed} {self.target} {self.cpu or 'native'} {self.scale}"

    def program(self):
        if self.scale == "small":
            return generate(self.seed)
        return Awkward(self.seed, self.points).program()

    @contextmanager
    def surroundings(self):
        with ExitStack() as stack:
            stack.enter_context(fenced_runtime())
            stack.enter_context(mock.patch.dict(os.environ, TDSL_CPU=self.cpu))
            if self.scale == "miniature":
                stack.enter_context(mock.patch.object(CpuTarget, "tuning", MINIATURE))
            yield

    def check(self, program):
        """Raise unless it agrees with NumPy. Gives False if the device has no room for it."""
        self.random = random.Random(self.seed)
        with self.surroundings():
            if self.target == "pages":
                self.calls += 1
                return check_program(program, self.seed)
            op = tdsl.op(program.function(), **self.options)
            try:
                self._call(op, program)
                for again in range(3):
                    self._call_again(op, self._changed(program, again), may_compile=not again)
            except tdsl.ScheduleError as error:
                assert "L1" in str(error), error
                return False
        return True

    def _changed(self, program, again):
        other = resized(program, self.seed + again)
        if again or self.random.random() < 0.5:
            return other
        name = self.random.choice(list(other.inputs))
        dtype, shape, layout, *rest = other.inputs[name]
        if self.random.random() < 0.7:
            layout = self.random.choice(LAYOUTS)
        else:
            dtype = self.random.choice(["int32", "uint8", "float32", "float64"])
        return replace(other, inputs={**other.inputs, name: (dtype, shape, layout, *rest)})

    def _call_again(self, op, program, may_compile):
        """Most such calls count only if they pass the guards, because a compile is slow."""
        with ExitStack() as stack, suppress(Invalid):
            if not may_compile or self.random.random() < 0.75:
                stack.enter_context(mock.patch.object(op._recorder, "record", side_effect=Invalid))
                with suppress(tdsl.Error, IndexError):  # NumPy may refuse these arguments too
                    op(*program.arrays(), **program.numbers)
            self._call(op, program)

    def _call(self, op, program):
        """Once against each fence: alone into new results, then on threads into `out`."""
        expected, models, first = program.expected(), program.arrays(), None
        at_end, gap = self.random.random() < 0.5, int(self.random.random() < 0.1)
        note = f"called on {program.inputs} and {program.numbers}"
        for threads in (1, self.random.choice([2, 3])):
            tdsl.set_num_threads(threads)
            at_end = not at_end
            given = [Fenced(x, slot, at_end, gap) for slot, x in enumerate(models)]
            outs = [Fenced(_unlike(x), -1 - slot, at_end) for slot, x in enumerate(first or ())]
            arrays, out = [each.array for each in given], tuple(each.array for each in outs)
            results = op(*arrays, **program.numbers, out=out or None)
            self.calls += 1
            for value, (name, *wanted) in zip([*results, *arrays], expected, strict=True):
                try:
                    compare(value, *wanted)
                except AssertionError as error:
                    raise AssertionError(f"{name} {error}, {note}") from None
            for each in (*given, *outs):
                each.check_surroundings()
            for alone, shared in zip(first or (), results, strict=False):
                assert alone.tobytes() == shared.tobytes(), f"threads change the bits, {note}"
            first = [np.asarray(each) for each in results]


def _unlike(result):
    """Laid out as `result` is, with no element the same."""
    if result.dtype == bool:
        return np.asarray(~result)
    return np.asarray(~result.view(f"u{result.itemsize}")).view(result.dtype)


def _failure_of(trial, program):
    try:
        trial.check(program)
    except Invalid:
        return None
    except Exception as error:
        return error
    return None


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.trust.stress", description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="how many programs to run")
    parser.add_argument("--seed", type=int, default=0, help="the first seed; each takes the next")
    options = parser.parse_args()
    faulthandler.enable()
    failures = 0
    for trial in map(Trial, range(options.seed, options.seed + options.count)):
        print(trial, end=" ", flush=True)  # first, in case the process dies
        faulthandler.dump_traceback_later(600, exit=True)
        try:
            program = trial.program()
            print("agrees" if trial.check(program) else "refused", trial.calls)
        except Invalid:
            print("invalid")
        except Exception as error:
            print("FAILS", flush=True)
            failures += 1
            program, error = shrink(program, error, lambda p, t=trial: _failure_of(t, p))
            cause = "".join(traceback.format_exception(error, limit=-3, chain=False)[1:])
            print(program.reproducer("cpu"), trial.options, cause, sep="\n", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
