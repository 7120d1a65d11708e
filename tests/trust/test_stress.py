"""A quick slice of the stress campaign, and checks that its instruments work."""

import mmap
import signal
import subprocess
import sys

import numpy as np
import pytest

if not hasattr(mmap, "MAP_PRIVATE"):
    pytest.skip("fences need mprotect", allow_module_level=True)

import tdsl
from tests.fuzz.programs import Program, Step
from tests.trust.fences import Fenced
from tests.trust.stress import Trial

ROWS_OF_SHARDS = 300069, 301692, 400020, 402377  # a kernel's tiles are parts of storage tiles
MASKED_OFF_PREFETCHES = 500350, 503831


@pytest.mark.parametrize("seed", [*range(70), *ROWS_OF_SHARDS, *MASKED_OFF_PREFETCHES])
def test_a_random_program_on_a_random_target(seed):
    trial = Trial(seed)
    trial.check(trial.program())


PROCESSORS = pytest.mark.parametrize("cpu", ["", "x86-64"])


def miniature(code, shape, cpu):
    trial = Trial(0)
    if cpu not in trial.processors():
        pytest.skip("not an x86-64 machine")
    vars(trial).update(target="host", scale="miniature", cpu=cpu, options={})
    inputs = {"x": ("float32", shape, "dense", "tame", 0)}
    steps = (Step(f"y = ({code}) + 0", "y"),)
    return trial, Program(inputs, {"n": 0, "alpha": 0.0}, steps, ("y",))


@PROCESSORS
@pytest.mark.parametrize(
    ("code", "shape", "plan"),
    [
        ("x * x[:1, ::-1]", (67, 3), "rows of 3 at a time"),
        ("x + x.T", (37, 37), "transposed in registers"),
        ("x.sum(0)", (701, 5), "chunk"),
        ("x.sum(0)", (67, 131), "results at a time"),
        ("x @ x.T", (29, 70), "32 terms deep"),
        ("x[:3, :41] @ x", (41, 70), "16 terms deep"),
    ],
)
def test_small_arrays_reach_the_plans_of_large_ones(code, shape, plan, cpu):
    trial, program = miniature(code, shape, cpu)
    with trial.surroundings():
        compiled = tdsl.op(program.function()).compile(*program.arrays())
        assert plan in compiled.ir("fused") + compiled.ir("scheduled")
    assert trial.check(program)


@PROCESSORS
@pytest.mark.parametrize(
    "code",
    [
        "x @ x[x[:9, 0].astype(int) % 96].T",
        "x[:, :9] @ x[x[:9, 0].astype(int) % 96]",
        "x[x[:67, 0].astype(int) % 96].sum(0)",
    ],
)
def test_prefetches_do_not_read_past_an_array_of_indices(code, cpu):
    trial, program = miniature(code, (96, 94), cpu)
    assert trial.check(program)


@PROCESSORS
@pytest.mark.parametrize(
    ("code", "shape"),
    [
        ("(x.astype('uint16').cumsum(2) + x[:1, :, :1]).any()", (32, 2, 3)),
        ("(x[:, :, :1] * x[0]).sum((0, 1))", (301, 9, 17)),
    ],
)
def test_chunks_of_unequal_length_are_not_put_in_lanes(code, shape, cpu):
    trial, program = miniature(code, shape, cpu)
    assert trial.check(program)


@pytest.mark.parametrize(("at_end", "step"), [(True, 8), (False, -8)])
def test_a_kernel_that_strays_by_one_element_is_killed(at_end, step):
    source = f"""if True:
        import numpy as np, resource, tdsl
        from tests.trust.fences import Fenced
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        x = Fenced(np.ones(9)[::{step // 8}], 0, {at_end}).array
        print(tdsl.sum(x), flush=True)
        tdsl.sum(np.lib.stride_tricks.as_strided(x, (10,), ({step},)))
    """
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.stdout == "9.0\n" and -done.returncode in (signal.SIGSEGV, signal.SIGBUS)


def test_a_write_between_elements_is_noticed():
    fenced = Fenced(np.ones(9)[::2], 0, at_end=True)
    fenced.array[...] = 2
    fenced.check_surroundings()
    np.lib.stride_tricks.as_strided(fenced.array, (2,), (8,))[1] = 2
    with pytest.raises(AssertionError):
        fenced.check_surroundings()
