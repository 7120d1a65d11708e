"""Formats and splits that an op chooses for its own tensors."""

import ml_dtypes
import numpy as np
import pytest

import tdsl
from tests.devices.harness import WORMHOLE, check_plan, compiled, integers, normal, poisoned, tiled
from tests.devices.test_meshes import FOUR, SLOW, collectives, feed_forward

BFLOAT16 = ml_dtypes.bfloat16


def rounded(x, dtype="bfloat8_b"):
    return tdsl.to_device(x, WORMHOLE, dtype=dtype).numpy()


def written(program):
    steps = (s.step for kernel in program._plan()[0].kernels for s in kernel.choice.streams)
    return [t.spec for step in steps for t in step.transfers if t.is_write and t.spec]


@pytest.mark.parametrize("device", ["cpu", WORMHOLE, FOUR])
@pytest.mark.parametrize(
    ("shape", "source", "dtype"),
    [
        ((2, 40, 70), "float32", "bfloat8_b"),
        ((8, 128), BFLOAT16, "bfloat4_b"),
        ((37,), "float64", "bfloat8_b"),
        ((40, 1), "float32", "bfloat4_b"),
    ],
)
def test_astype_rounds_as_to_device_does(device, shape, source, dtype):
    x = (normal(*shape) * 10.0 ** integers(*shape).clip(-1, 1)).astype(source)
    x.flat[[0, 17, 18, 35]] = np.nan, -0.0, 1e-40, -np.inf
    result = tdsl.op(lambda x: x.astype(dtype), device=device)(x)
    assert result.dtype == BFLOAT16
    assert result.astype("float32").tobytes() == rounded(x, dtype).tobytes()


@pytest.mark.parametrize("source", ["float32", BFLOAT16])
def test_a_result_of_astype_is_pages_of_that_format(source):
    x = normal(40, 70).astype(source)
    program = compiled(lambda x: x.astype("bfloat8_b"), poisoned(x, WORMHOLE))
    expected = tdsl.to_device(x, WORMHOLE, dtype="bfloat8_b")
    result = program(poisoned(x, WORMHOLE))
    assert (result.spec, result.tobytes()) == (expected.spec, expected.tobytes())
    assert len(program.kernels) == 1


def updating(x):
    h = x.astype("bfloat8_b")
    h[:, 3] = 1000
    return h


def looping(x):
    h = x.astype("bfloat8_b")
    for _ in range(50):
        h = (h * 0.75 + x.astype(BFLOAT16)).astype("bfloat8_b")
    return h


def pooled(x):
    image = tdsl.conv2d(x.reshape(2, 4, 18, 20), np.eye(3, 4, dtype="f")[..., None, None])
    by_pixel = image.transpose(0, 2, 3, 1).astype("bfloat8_b").transpose(0, 3, 1, 2)
    return tdsl.max_pool2d(image.astype("bfloat4_b"), 2) + tdsl.max_pool2d(by_pixel, 2)


USES = {
    "view": lambda x: x.astype("bfloat4_b").reshape(-1, 8),
    "turned": lambda x: x.astype("bfloat4_b").T,
    "heads": lambda x: x.reshape(2, 20, 72).transpose(2, 0, 1).reshape(72, 40).astype("bfloat4_b"),
    "twice": lambda x: (h := x.astype("bfloat4_b"), h + h[::-1])[1] + h.astype("float32"),
    "batched": lambda x: tdsl.vmap(lambda row: row.astype("bfloat4_b"), 1, 1)(x),
    "constant": lambda x: x + tdsl.astype(np.linspace(0, 9, 72), "bfloat4_b"),
    "image": pooled,
    "update": updating,
    "loop": looping,
}


@pytest.mark.parametrize("name", USES)
def test_later_uses_see_the_rounded_values(name):
    x = normal(40, 72)
    expected = tdsl.op(USES[name])(x).astype("float32")
    for given in (x, poisoned(x, WORMHOLE)):
        result = tdsl.op(USES[name], device=WORMHOLE)(given)
        np.testing.assert_array_equal(np.asarray(result).astype("float32"), expected)


def test_derivatives_pass_through_the_rounding():
    x = normal(5, 40)
    slope = tdsl.grad(lambda x: (x.astype("bfloat4_b").astype("float32") ** 2).sum())(x)
    np.testing.assert_array_equal(slope, 2 * rounded(x, "bfloat4_b"))


@pytest.mark.parametrize("memory", [None, tdsl.Memory("l1", "block")])
def test_an_intermediate_is_stored_as_blocks(memory):
    def layers(x, w):
        h = (x @ w).astype("bfloat8_b")
        return (tdsl.place(h, memory=memory) if memory else h) @ w

    x, w = integers(130, 70), integers(70, 70)
    program = compiled(layers, x, w)
    np.testing.assert_array_equal(program(x, w), rounded(x @ w) @ w)
    (spec,) = written(program)
    assert (spec.dtype, spec.memory.buffer, len(program.kernels)) == ("bfloat8_b", "l1", 2)
    check_plan(program, tdsl.Device.named(WORMHOLE), [])


def test_split_pins_the_parallelism():
    def by_rows(x, up, down):
        return feed_forward(tdsl.place(x, split=0), up, down)

    def by_columns(x, up, down):
        return x + tdsl.place(tdsl.relu(x @ tdsl.place(up, split=1)), split=-1) @ down

    arrays = [integers(*each) % 3 for each in [(256, 64), (64, 128), (128, 64)]]
    for function, crosses in [(by_rows, False), (by_columns, True)]:
        program = compiled(
            function, *arrays, device=tdsl.Mesh(SLOW, (1, 4), link_gb_per_second=1e-3)
        )
        assert bool(collectives(program)) == crosses
        np.testing.assert_array_equal(program(*arrays), feed_forward(*arrays))
    alone = [len(compiled(f, *arrays).kernels) for f in (feed_forward, by_rows, by_columns)]
    assert len(set(alone)) == 1


def test_mistakes_are_named():
    for function, error, message in [
        (lambda x: tdsl.place(x, split=1) + 1, tdsl.ScheduleError, "multiple of 4"),
        (lambda x: tdsl.place(x, split=2), tdsl.Error, "axis"),
        (lambda x: tdsl.place(x.astype("bfloat8_b"), layout="row_major"), tdsl.Error, "tile"),
        (lambda x: (x * 1j).astype("bfloat8_b"), tdsl.DTypeError, "real"),
    ]:
        with pytest.raises(error, match=message):
            compiled(function, tiled(64, 70), device=FOUR)
