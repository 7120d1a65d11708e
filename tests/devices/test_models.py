"""Programs of several kernels: what lies between them, attention, convolution and caches."""

import re

import numpy as np
import pytest

import tdsl
from tdsl import Schedule
from tests.devices.harness import (
    WORMHOLE,
    check_plan,
    compiled,
    integers,
    normal,
    poisoned,
    softmax,
    tiled,
)

TOY = tdsl.Device("toy", (2, 3), 256 << 10)


def layers(x, *weights):
    for w in weights:
        x = tdsl.relu(x @ w)
    return x


def halves(*shape, **options):
    return tiled(*shape, dtype="bfloat16", **options)


def traffic(program):
    return [each for kernel in program.estimate().kernels for each in kernel.traffic]


def test_intermediates_keep_their_dtype_and_stay_in_l1():
    x, w = halves(2048, 2048), halves(2048, 2048)
    program = compiled(layers, x, w, w, w)
    between = [each for each in traffic(program) if each.memory != "DRAM"]
    assert len(program.kernels) == 3 and {each.size for each in between} == {x.nbytes}
    assert program.estimate().dram_bytes == 5 * x.nbytes
    assert sum(each.memory == "own L1" for each in between) == 2
    check_plan(program, tdsl.Device.named(WORMHOLE), [])


@pytest.mark.parametrize("kilobytes", [48, 96, 160, 400])
def test_l1_is_shared_by_liveness(kilobytes):
    def residual(x, w):
        first = x @ w % 7
        return (first.T @ (first @ w % 5) % 3) @ first.T + first.T

    device, x, w = tdsl.Device("toy", (2, 2), kilobytes << 10), integers(160, 96), integers(96, 96)
    program = compiled(residual, x, w, device=device)
    check_plan(program, device, [])
    np.testing.assert_array_equal(program(x, w), residual(x, w))


def test_a_program_that_outgrows_dram_is_refused():
    spec = tiled(1 << 15, 1 << 15)
    compiled(lambda a, b: a + b, spec, spec)
    with pytest.raises(tdsl.ScheduleError, match=r"(?s)bytes of DRAM.*a: 4294967296 bytes"):
        compiled(lambda a, b: (a @ b) @ b, spec, spec)


def attention(keep, weigh=tdsl.softmax, arange=tdsl.arange):
    def attend(q, k, v):
        kept = keep(arange(q.shape[-2])[:, None], arange(k.shape[-2]))
        return weigh(np.where(kept, q @ k.mT * 0.25, -np.inf)) @ v

    return attend


MASKS = {
    "causal": lambda i, j: j <= i,
    "window": lambda i, j: (j <= i) & (j > i - 100),
    "late": lambda i, j: j > i + 300,  # the last rows have no keys, and are NaN
    "stripes": lambda i, j: (i + j) % 3 != 0,
}


@pytest.mark.parametrize(
    ("mask", "heads", "queries", "keys", "weigh"),
    [
        ("causal", 1, 700, 700, tdsl.softmax),
        ("window", 2, 600, 600, softmax),
        ("late", 1, 550, 600, tdsl.softmax),
        ("stripes", 2, 3, 1100, softmax),
        ("causal", 1, 1, 600, tdsl.softmax),
    ],
)
def test_online_softmax_agrees_with_float64(mask, heads, queries, keys, weigh):
    arrays = normal(heads, queries, 40), normal(heads, keys, 40), normal(heads, keys, 20)
    tensors = [poisoned(each, TOY) for each in arrays]
    program = compiled(attention(MASKS[mask], weigh), *tensors, device=TOY)
    with np.errstate(invalid="ignore"):
        expected = attention(MASKS[mask], softmax, np.arange)(
            *(each.astype("float64") for each in arrays)
        )
    assert ("skipped" in program.ir("scheduled")) == (mask != "stripes")
    assert "sweep" in program.ir("scheduled")
    np.testing.assert_allclose(program(*tensors).numpy(), expected, atol=3e-6)
    check_plan(program, TOY, tensors)


def test_no_device_changes_a_bit_of_attention():
    arrays, attend = [normal(600, n) for n in (32, 32, 33)], attention(MASKS["causal"])
    small = tdsl.op(attend, device=TOY, schedule=Schedule(grid=(1, 2), depth=32))
    np.testing.assert_array_equal(small(*arrays), tdsl.op(attend, device=WORMHOLE)(*arrays))


def test_attention_keeps_no_scores_and_shares_the_triangle_evenly():
    specs = [halves(8, 16384, 128)] * 3
    causal = compiled(attention(MASKS["causal"]), *specs)
    full = compiled(attention(MASKS["stripes"]), *specs).estimate()
    assert len(causal.kernels) == 1 and len(causal.kernels[0].work) == 64
    assert 0.5 < causal.estimate().flops / full.flops < 0.53
    assert causal.estimate().seconds < 0.55 * full.seconds


def test_a_softmax_that_is_also_returned_is_computed_once():
    def both(s, v):
        weights = tdsl.softmax(s)
        return weights @ v, weights

    assert "sweep" not in compiled(both, tiled(64, 600), tiled(600, 64)).ir("scheduled")


def network(x, first, bias, second, third):
    x = tdsl.max_pool2d(tdsl.relu(tdsl.conv2d(x, first, bias, stride=2, padding=2)), 3, 1, 1)
    y = tdsl.conv2d(tdsl.conv2d(x, second, padding=(1, 2), dilation=(1, 2), groups=2) % 7, third)
    return tdsl.relu(x + y).sum((2, 3)), y


@pytest.mark.parametrize(("batch", "dtype"), [(1, "float32"), (3, "bfloat16")])
def test_convolutions_agree_with_the_host(batch, dtype):
    shapes = (batch, 3, 13, 18), (8, 3, 5, 5), (8,), (6, 4, 3, 3), (8, 6, 1, 1)
    tensors = [poisoned(integers(*each) % 3 - 1, TOY, dtype=dtype) for each in shapes]
    expected = tdsl.op(network)(*(each.numpy() for each in tensors))
    for result, wanted in zip(tdsl.op(network, device=TOY)(*tensors), expected, strict=True):
        np.testing.assert_array_equal(result.numpy(), wanted)


def test_a_convolution_never_writes_its_windows():
    def two(x, w):
        return tdsl.conv2d(tdsl.relu(tdsl.conv2d(x, w, padding=1)), w, padding=1).sum((2, 3))

    written = traffic(compiled(two, halves(8, 64, 28, 28), halves(64, 64, 3, 3)))
    assert max(each.size for each in written if each.is_write) == 8 * 64 * 28 * 28 * 2


@pytest.mark.parametrize("dtype", ["bfloat8_b", "bfloat4_b"])
def test_whole_rows_of_block_floats_are_updated_in_place(dtype):
    def remember(cache, row, position):
        cache[:, position] = row
        return cache.sum(1, dtype="float32")

    values, row = normal(3, 40, 70), tdsl.to_device(9 * normal(3, 70), TOY, "bfloat16")
    cache = tdsl.to_device(values, TOY, dtype)
    total = tdsl.op(remember, device=TOY)(cache, row, np.array(-3))
    values[:, -3] = row.numpy()
    assert cache.tobytes() == tdsl.to_device(values, TOY, dtype).tobytes()
    np.testing.assert_allclose(total.numpy(), cache.numpy().sum(1), atol=1e-5)


def test_a_schedule_addresses_one_kernel():
    own = Schedule(grid=(2, 2), block=(64, 32), fidelity="lofi")
    specs, cut = [halves(1024, 1024)] * 3, {"cut_after": "relu"}
    plain = compiled(layers, *specs, schedule=Schedule(**cut))
    tuned = compiled(layers, *specs, schedule=Schedule(kernels={"kernel1": own}, **cut))
    assert tuned.kernels[0] == plain.kernels[0]
    assert (len(tuned.kernels[1].work), tuned.kernels[1].tile) == (4, (64, 32))
    fast = compiled(
        layers, *specs, schedule=Schedule(kernels={"kernel1": Schedule(fidelity="lofi")}, **cut)
    )
    before, after = (
        [k.busy_seconds["compute"] for k in x.estimate().kernels] for x in (plain, fast)
    )
    assert after[0] == before[0] and after[1] < 0.8 * before[1]
    for device, kernels, message in [
        (WORMHOLE, {"kernel7": own}, "has kernel0 to kernel1"),
        (WORMHOLE, {"kernel0": Schedule(grid=(9, 9))}, re.escape("grid=(8, 8) would")),
        (WORMHOLE, {"kernel0": Schedule(fuse=False)}, "can set only"),
        (WORMHOLE, [own], "a Schedule for each name"),
        ("cpu", {"kernel0": own}, "no meaning"),
    ]:
        with pytest.raises(tdsl.ScheduleError, match=message):
            compiled(layers, *specs, device=device, schedule=Schedule(kernels=kernels, **cut))


def placing(layout, memory):
    def two(x, w):
        h = tdsl.place(x @ w % 5, layout=layout, memory=memory)
        return h @ w + tdsl.place(h.sum(0), layout=layout, memory=memory)

    return two


@pytest.mark.parametrize(
    ("device", "layout", "memory"),
    [
        (TOY, "tile", tdsl.Memory("l1", "block")),
        (TOY, "row_major", tdsl.Memory()),
        (tdsl.Mesh(TOY, (1, 2)), "tile", tdsl.Memory("l1", "height", (1, 2))),
        ("cpu", "tile", None),
    ],
)
def test_place_says_where_an_intermediate_lies(device, layout, memory):
    x, w = integers(130, 70), integers(70, 70)
    program, h = compiled(placing(layout, memory), x, w, device=device), x @ w % 5
    np.testing.assert_array_equal(program(x, w), h @ w + h.sum(0))
    if device != "cpu":
        steps = (s.step for kernel in program._plan()[0].kernels for s in kernel.choice.streams)
        homes = [t.spec for step in steps for t in step.transfers if t.is_write and t.spec]
        found = [(each.layout, each.memory.buffer, each.memory.sharding) for each in homes]
        assert found.count((layout, memory.buffer, memory.sharding)) == 2
        check_plan(program, device, [])


@pytest.mark.parametrize(
    ("memory", "message"),
    [(tdsl.Memory("l1"), "tdsl.place puts there"), (tdsl.Memory("l1", "block", (9, 9)), "grid")],
)
def test_a_place_that_cannot_be(memory, message):
    with pytest.raises(tdsl.ScheduleError, match=message):
        compiled(placing("tile", memory), tiled(1024, 512), tiled(512, 512), device=TOY)


def test_numpys_place_is_another_function():
    def both(x):
        y = tdsl.place(x)
        np.place(y, x > 0, [1, 2])
        return y

    x, expected = integers(4, 5), integers(4, 5)
    np.place(expected, x > 0, [1, 2])
    np.testing.assert_array_equal(tdsl.op(both)(x), expected)
    np.testing.assert_array_equal(x, integers(4, 5))


def test_a_nan_under_the_mask_reaches_the_result_as_in_numpy():
    q, k, v = normal(1, 600, 40), normal(1, 600, 40), normal(1, 600, 20)
    v[0, -1, 3] = np.nan
    got = tdsl.op(attention(MASKS["causal"]), device=TOY)(q, k, v)
    assert np.isnan(got[..., 3]).all() and np.isnan(got).sum() == 600
