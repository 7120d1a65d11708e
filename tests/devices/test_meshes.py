"""Ops that are spread over several chips."""

import pickle
import re

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tdsl
from tests.devices.harness import (
    WORMHOLE,
    check_plan,
    check_program,
    compiled,
    integers,
    normal,
    poisoned,
    softmax,
    tiled,
)
from tests.devices.test_models import MASKS, attention, network
from tests.fuzz.generator import generate

SLOW = tdsl.Device("slow", (2, 2), 256 << 10, dram_gb_per_second=0.01, clock_ghz=0.001)
FOUR = tdsl.Mesh(SLOW, (2, 2))


def feed_forward(x, up, down):
    return x + tdsl.relu(x @ up) @ down


def collectives(program):
    return set(re.findall(r"all_gather|reduce_scatter|all_reduce", program.ir("fused")))


def test_many_rows_are_shared_out_and_nothing_crosses():
    specs = [tiled(*shape, dtype="bfloat16") for shape in [(65536, 512), (512, 2048), (2048, 512)]]
    one = compiled(feed_forward, *specs, device="wormhole_n300").estimate()
    eight = compiled(feed_forward, *specs, device=tdsl.Mesh.named("t3000")).estimate()
    assert (eight.link_bytes, eight.flops) == (0, one.flops)
    assert eight.seconds < one.seconds / 6


def test_large_weights_are_shared_out_and_partial_sums_cross():
    specs = [
        tiled(*shape, dtype="bfloat16") for shape in [(32, 4096), (4096, 16384), (16384, 4096)]
    ]
    program = compiled(feed_forward, *specs, device=tdsl.Mesh.named("t3000"))
    estimate = program.estimate()
    assert collectives(program) == {"reduce_scatter"}
    assert estimate.link_bytes == 7 * 32 * 4096 * 4
    assert estimate.dram_bytes < 1.1 * (specs[1].nbytes + specs[2].nbytes)
    assert estimate.busy_seconds["link"] == pytest.approx(7 * 65536 / 23.8e9 + 4 * 650e-9)


@pytest.mark.parametrize(
    ("function", "shapes", "collective"),
    [
        (feed_forward, [(3, 128), (128, 256), (256, 128)], "reduce_scatter"),
        (lambda x, w: x @ w, [(3, 512), (512, 5)], "all_reduce"),
        (lambda x, w: (x @ w)[:, ::-1] @ w.T, [(3, 255), (255, 256)], "all_gather"),
    ],
)
def test_collectives_run(function, shapes, collective):
    arrays = [integers(*each) % 3 for each in shapes]
    tensors = [poisoned(each, FOUR) for each in arrays]
    program = compiled(function, *tensors, device=FOUR)
    assert collective in collectives(program) and program.estimate().link_bytes > 0
    result = program(*tensors)
    assert result.tobytes() == tdsl.to_device(function(*arrays), FOUR).tobytes()
    check_plan(program, FOUR, tensors)


@pytest.mark.parametrize("heads", [1, 4])
def test_attention(heads):
    arrays = [normal(heads, 600, n) for n in (32, 32, 20)]
    expected = attention(MASKS["causal"], softmax, np.arange)(*(x.astype(float) for x in arrays))
    result = tdsl.op(attention(MASKS["causal"]), device=FOUR)(*arrays)
    np.testing.assert_allclose(result, expected, atol=3e-6)


def test_convolutions():
    shapes = (8, 3, 9, 10), (8, 3, 5, 5), (8,), (6, 4, 3, 3), (8, 6, 1, 1)
    arrays = [integers(*each) % 3 - 1 for each in shapes]
    pairs = zip(tdsl.op(network, device=FOUR)(*arrays), tdsl.op(network)(*arrays), strict=True)
    for result, expected in pairs:
        np.testing.assert_array_equal(result, expected)


def test_updates_happen_once():
    def step(cache, count, row):
        cache[:, 5] = row * 2
        count += 1
        count[::2] += count[1::2]
        for _ in range(20):
            row = (row + cache[::-1, 5]) % 5
        return cache.sum(0) + row.sum(0)

    ours, theirs = ([integers(8, 40, 70), integers(64), integers(8, 70)] for _ in range(2))
    np.testing.assert_array_equal(tdsl.op(step, device=FOUR)(*ours), step(*theirs))
    for pair in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(*pair)


@settings(max_examples=25)
@given(st.integers(0, 1 << 30), st.integers(0, 1 << 30), st.sampled_from([2, 2, 3, 4]))
def test_random_programs_agree_with_numpy_and_fit(program_seed, setting_seed, chips):
    assume(check_program(generate(program_seed), setting_seed, chips))


def test_each_chip_needs_room_only_for_its_share():
    spec = tiled(1 << 16, 1 << 15)
    with pytest.raises(tdsl.ScheduleError, match="DRAM"):
        compiled(abs, spec)
    assert compiled(abs, spec, device=tdsl.Mesh(WORMHOLE, (1, 2))).estimate().link_bytes == 0


def test_the_record():
    mesh = tdsl.Mesh.named("t3000")
    assert mesh == tdsl.Mesh("wormhole_n300", shape=(2, 4)) == pickle.loads(pickle.dumps(mesh))
    assert (mesh.chips, mesh.grid) == (8, (8, 7)) and mesh != tdsl.Mesh.named("n300")
    for attempt, message in [
        (lambda: tdsl.Mesh("cpu", (1, 2)), "modeled chips"),
        (lambda: tdsl.Mesh(mesh, (1, 2)), "modeled chips"),
        (lambda: tdsl.Mesh(WORMHOLE, 4), "pair"),
        (lambda: tdsl.Mesh(WORMHOLE, (1, 2), hop_seconds=0), "positive"),
        (lambda: tdsl.Mesh.named("t4000"), "t3000"),
    ]:
        with pytest.raises(tdsl.ScheduleError, match=message):
            attempt()
