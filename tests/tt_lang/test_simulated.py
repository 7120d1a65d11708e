"""Exports on the simulator: their results against the host's, and their copies against the plan."""

import os
import re

import numpy as np
import pytest

import tdsl
from tests.tt_lang.harness import normal
from tests.tt_lang.programs import Case

TOY = tdsl.Device("toy", grid=(2, 3), l1_bytes=600 << 10)
PAIR = tdsl.Device("pair", grid=(1, 2), l1_bytes=600 << 10)
SMALL = tdsl.Device("small", grid=(2, 2), l1_bytes=100 << 10)
SEEDS = int(os.environ.get("TDSL_TT_LANG_SEEDS", 16))


def arrays(*shapes):
    return [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def attention(q, k, v):
    return tdsl.softmax(q @ k.mT * 0.125) @ v


def causal(q, k, v):
    query, key = tdsl.arange(q.shape[-2]), tdsl.arange(k.shape[-2])
    return tdsl.softmax(np.where(key <= query[:, None], q @ k.mT * 0.125, -np.inf)) @ v


def transformer_layer(x, wq, wk, wv, wo, up, down, gain):
    batch, length, width = x.shape
    h = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain * 0.125
    q, k, v = ((h @ w).reshape(batch, length, 2, -1).transpose(0, 2, 1, 3) for w in (wq, wk, wv))
    x = x + causal(q, k, v).transpose(0, 2, 1, 3).reshape(x.shape) @ wo
    return x + tdsl.gelu(tdsl.layer_norm(x, (width,)) @ up) @ down


def rotary(x, w, cos, sin):
    h = x @ w
    return h * cos + np.concatenate([-h[:, 32:], h[:, :32]], -1) * sin


def functions(x):
    composed = tdsl.erf(x) + np.cosh(x) + np.sinh(x) + x**3 + 2**x + np.logaddexp(x, 1)
    logarithms = np.log2(x * x + 1) + np.log10(abs(x) + 1) + np.log1p(abs(x)) + np.hypot(x, 2)
    compared = (x <= 0) * x + np.where((x == 0.5) ^ (x > 1) | ~(x != 0), 1, np.floor(x))
    return composed, logarithms, compared, tdsl.gelu(x, approximate="tanh") + np.clip(x, -1, 1)


WEIGHTS, LOWER = normal(40, 50) / 8, np.tri(40, dtype=bool)
PROGRAMS = {
    "every broadcast": (
        lambda x, row, column, one: (x * row + (column - x) / (one + 9), row * column, one - x),
        [(70, 40), (40,), (70, 1), ()],
    ),
    "functions": (functions, [(32, 32)]),
    "transposes": (lambda a, b: (a.T + b, np.exp(a).T), [(70, 40), (40, 70)]),
    "rows and columns": (lambda x: (x.sum(1), x.max(0), x.min(), x.var(1)), [(40, 70)]),
    "padding that makes NaN": (lambda a, b: (np.log(a * a + 1e-3) / b).sum(1), [(40, 70)] * 2),
    "a side that makes NaN": (lambda x: np.where(x > 0, np.log(x), x), [(40, 40)]),
    "any": (lambda x: np.where((x > 1).any(1, keepdims=True), x, 0), [(40, 5)]),
    "rows of a batch": (lambda x: (x.sum(-1), x.mean((1, 2))), [(3, 40, 20)]),
    "a row for each batch": (lambda x, rows: (x * rows[:, None]).max(1), [(34, 5, 20), (34, 20)]),
    "softmax": (lambda x: (tdsl.softmax(x * 30), tdsl.log_softmax(x, 0)), [(40, 170)]),
    "layer norm": (lambda x, w, b: tdsl.layer_norm(x, (70,), w, b), [(2, 40, 70), (70,), (70,)]),
    "vectors": (lambda m, v, u: (m @ v, u @ m, v @ v), [(70, 40), (40,), (70,)]),
    "batched product": (lambda a, b: a @ b, [(3, 40, 70), (3, 70, 33)]),
    "Gram matrix": (lambda x: np.tanh(x).T @ np.tanh(x), [(70, 40)]),
    "slices and joins": (rotary, [(40, 64), (64, 64), (40, 64), (40, 64)]),
    "constants": (
        lambda x: np.tril(np.where(LOWER, x, 1) @ WEIGHTS + np.arange(50, dtype="float32")),
        [(40, 40)],
    ),
    "online softmax": (causal, [(300, 32)] * 3),
    "decoding": (attention, [(1, 32), (530, 32), (530, 32)]),
    "transformer layer": (transformer_layer, [(1, 40, 64), *[(64, 64)] * 6, (64,)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_gives_the_hosts_results(simulator, name):
    function, shapes = PROGRAMS[name]
    simulator.check(function, *arrays(*shapes), device=TOY)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_programs_and_schedules(simulator, seed):
    case = Case(seed)
    run = simulator.check(case.function, *case.arrays, **case.options)
    if case.is_whole and not run.departs:
        run.check_bytes()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bfloat8_b"])
@pytest.mark.parametrize(
    ("shapes", "schedule", "kind"),
    [
        ([(192, 128), (128, 128)], tdsl.Schedule(), "2-D"),
        ([(32, 64), (64, 384)], tdsl.Schedule(), "1-D"),
    ],
)
def test_a_product_moves_the_plans_bytes(simulator, dtype, shapes, schedule, kind):
    run = simulator.check(
        lambda a, b: tdsl.relu(a @ b), *arrays(*shapes), device=TOY, dtype=dtype, schedule=schedule
    )
    estimate, tile = run.program.estimate(), run.tile_bytes()["a"]
    assert f"{kind} multicast" in run.program.ir("scheduled")
    assert run.check_bytes() == (estimate.dram_bytes,) * 2
    assert (sum(run.tiles().values()) + run.piped()) * tile == estimate.noc_bytes


@pytest.mark.parametrize("row_wise", [False, True])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [(np.multiply, [(96, 96)] * 2), (np.matmul, [(160, 64), (64, 160)])],
    ids=["split_work", "rectangles"],
)
def test_each_core_takes_its_own_units(simulator, function, shapes, row_wise):
    """The shares are uneven, so some cores drop out of the multicast."""
    schedule = tdsl.Schedule(block=(32, 32), row_wise=row_wise)
    run = simulator.check(function, *arrays(*shapes), device=TOY, schedule=schedule)
    work = run.program.kernels[0].work
    assert run.written_by_core(0) == {core: len(units) for core, units in work.items()}
    assert run.check_bytes() == (run.program.estimate().dram_bytes,) * 2


def test_buffers_have_the_plans_blocks_and_depths(simulator):
    schedule = tdsl.Schedule(block=(64, 96), depth=64)
    run = simulator.check(
        lambda a, b: a @ b, *arrays((128, 128), (128, 192)), device=TOY, schedule=schedule
    )
    assert "(a, shape=(2, 2), block_count=2)" in run.source
    assert "(b, shape=(2, 3), block_count=2)" in run.source


def test_attention_skips_the_blocks_that_the_plan_does(simulator):
    schedule = tdsl.Schedule(block=(128, 256))
    run = simulator.check(causal, *arrays(*[(768, 32)] * 3), device=PAIR, schedule=schedule)
    assert "are masked and skipped" in run.program.ir("scheduled") and not run.departs
    run.check_bytes()


def test_cores_that_share_out_masked_keys_take_their_first_block(simulator):
    schedule = tdsl.Schedule(block=(128, 256))
    run = simulator.check(causal, *arrays(*[(512, 32)] * 3), device=TOY, schedule=schedule)
    assert run.departs


def test_rows_that_outgrow_l1_stream_through_dram(simulator):
    run = simulator.check(lambda x: tdsl.softmax(x), *arrays((32, 1024)), device=SMALL)
    assert "through DRAM" in run.program.ir("scheduled")
    assert run.check_bytes() == (run.program.estimate().dram_bytes,) * 2


def test_a_last_unit_overlaps_the_one_before(simulator):
    schedule = tdsl.Schedule(block=(64, 64))
    run = simulator.check(lambda x: -x, *arrays((96, 64)), device=TOY, schedule=schedule)
    assert run.departs and run.tiles() == {("x", "read"): 8, ("out", "write"): 8}


def test_a_long_sum_takes_two_kernels(simulator):
    run = simulator.check(lambda x: x.sum(0), *arrays((8200, 20)), device=TOY)
    assert len(run.launches()) == len(run.program.kernels) == 2


def test_tensors_stay_in_l1(simulator):
    def function(x, w):
        return tdsl.place(np.exp(x), layout="tile", memory=tdsl.Memory("l1", "height")) @ w

    memory = tdsl.Memory("l1", "block", (2, 2))
    run = simulator.check(function, *arrays((128, 64), (64, 64)), device=TOY, memory=memory)
    assert re.findall(r"ShardStrategy\.(\w+)", run.source) == ["HEIGHT", "BLOCK"]


def test_only_the_listed_exceptions_are_used(simulator):
    def function(x):
        return np.where(x > 0, np.sqrt(x), 0)

    (x,), unfused = arrays((2, 32, 32)), tdsl.Schedule(fuse=False)
    assert "matrix does not" not in simulator.check(function, x, device=TOY).source
    assert "ttl.block.where(" in simulator.check(function, x, device=TOY, schedule=unfused).source
    assert "ttl.block.squeeze(" in simulator.check(lambda x: x @ x.mT, x, device=TOY).source
