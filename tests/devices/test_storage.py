"""Specs, pages and block floats, against loops written from the format's description."""

import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tdsl
from tdsl import Memory, TensorSpec, to_device
from tests.devices.harness import WORMHOLE, compiled, integers, normal, poisoned, tiled

BLOCK = Memory("l1", "block", (4, 2))
HEIGHT = Memory("l1", "height", (2, 2))


def face_rows(x):
    """Each row of each face of each tile, in page order."""
    x = np.atleast_2d(x)
    x = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -n % 32) for n in x.shape[-2:]])
    x = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return [
        x[top + down + row, left + across :][:16]
        for top in range(0, x.shape[0], 32)
        for left in range(0, x.shape[1], 32)
        for down, across in [(0, 0), (0, 16), (16, 0), (16, 16)]
        for row in range(16)
    ]


def block_coded(row, bits):
    """The shared exponent, the codes and the values that they stand for."""
    exponents = (row.view("u4") >> 23 & 255).tolist()
    step = Fraction(2) ** (max(exponents) - 127) / 2 ** (bits - 2)
    sizes = [
        min(round(Fraction(abs(float(x))) / step), 2 ** (bits - 1) - 1) if e else 0
        for x, e in zip(row, exponents, strict=True)
    ]
    signs = [int(x < 0 and size > 0) for x, size in zip(row, sizes, strict=True)]
    codes = [sign << bits - 1 | size for sign, size in zip(signs, sizes, strict=True)]
    values = [float((-1) ** sign * size * step) for sign, size in zip(signs, sizes, strict=True)]
    return max(exponents), codes, values


@pytest.mark.parametrize(
    ("spec", "padded", "nbytes"),
    [
        (tiled(2, 3, 33, 5, dtype="bfloat16"), (2, 3, 64, 32), 24576),
        (tiled(5), (32, 32), 4096),
        (tiled(), (32, 32), 4096),
        (tiled(0, 5), (0, 32), 0),
        (tiled(64, 32, dtype="bfloat8_b"), (64, 32), 2 * 1088),
        (tiled(64, 32, dtype="bfloat4_b"), (64, 32), 2 * 576),
        (TensorSpec((3, 5), "int16"), (3, 5), 30),
    ],
)
def test_sizes(spec, padded, nbytes):
    assert (spec.padded_shape, spec.nbytes) == (padded, nbytes)
    assert pickle.loads(pickle.dumps(spec)) == spec


@pytest.mark.parametrize(
    ("memory", "shard"),
    [
        (Memory("l1", "height", (4, 2)), (64, 224)),
        (Memory("l1", "width", (4, 2)), (320, 32)),
        (BLOCK, (160, 64)),
        (Memory("l1", "block", (4, 2), "column_major"), (96, 128)),
        (Memory("l1"), None),
    ],
)
def test_shards(memory, shard):
    assert tiled(2, 130, 200, memory=memory).shard_shape == shard


@given(st.lists(st.sampled_from([0, 1, 2, 17, 33, 64]), max_size=3), st.sampled_from("?hfq"))
def test_pages_hold_tiles_of_faces(shape, dtype):
    x = integers(*shape[::-1], dtype=dtype).T
    tensor = to_device(x, WORMHOLE)
    assert tensor.tobytes() == b"".join(row.tobytes() for row in face_rows(x))
    assert len(tensor.tobytes()) == tensor.spec.nbytes
    np.testing.assert_array_equal(tensor.numpy(), x, strict=True)
    assert to_device(tensor, WORMHOLE, layout="row_major").tobytes() == x.tobytes()


@pytest.mark.parametrize("bits", [8, 4])
def test_block_floats(bits):
    x = normal(33, 40) * 2.0 ** np.arange(-132, 126, 8, "float32")[:, None]
    x[5, :8] = [1.9999, -0.0, 1e-45, 1 + 1 / 128, 1 + 3 / 128, 1.125, 1.375, -1e-9]
    coded = [block_coded(row, bits) for row in face_rows(x)]
    expected = b""
    for tile in range(0, len(coded), 64):
        exponents, codes, _ = zip(*coded[tile : tile + 64], strict=True)
        codes = np.array(codes, "u1").ravel()
        expected += bytes(exponents) + bytes(codes if bits == 8 else codes[::2] | codes[1::2] << 4)
    tensor = to_device(x, WORMHOLE, f"bfloat{bits}_b")
    assert tensor.tobytes() == expected
    np.testing.assert_array_equal(face_rows(tensor.numpy()), [values for _, _, values in coded])


@pytest.mark.parametrize("dtype", ["bfloat8_b", "bfloat4_b"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * x + x,),
        lambda x: (x @ x.T, x.max(axis=1, keepdims=True), x.max()),
        lambda x: (x * 3, x * 3 - x, x[3:, 7:].T, x.reshape(-1)),
    ],
)
def test_kernels_read_and_write_block_floats(dtype, function):
    tensor = to_device(integers(40, 50) / 4, WORMHOLE, dtype)
    expected = tdsl.op(function)(tensor.numpy().astype(tdsl.bfloat16))
    for result, wanted in zip(tdsl.op(function, device=WORMHOLE)(tensor), expected, strict=True):
        assert result.dtype == dtype
        assert result.tobytes() == to_device(wanted, WORMHOLE, dtype).tobytes()


def test_ops_chain_in_device_layout_and_update_in_place():
    @tdsl.op(device=WORMHOLE)
    def bump(x, by):
        x[1:, ::2] += by
        return {"twice": 2 * x}

    x = integers(40, 50)
    tensor = poisoned(x, WORMHOLE, memory=BLOCK)
    result = tdsl.negative(bump(tensor, 3)["twice"])
    x[1:, ::2] += 3
    assert (result.spec, result.device) == (tensor.spec, tensor.device)
    np.testing.assert_array_equal(tensor, x)
    np.testing.assert_array_equal(result, -2 * x)
    bump(poisoned(x, WORMHOLE, memory=BLOCK), 4)
    assert bump.cache_info().compiles + bump.cache_info().disk_hits == 1
    with pytest.raises(tdsl.DTypeError, match="share exponents"):
        bump(to_device(x, WORMHOLE, "bfloat8_b"), 1)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [(BLOCK, HEIGHT, BLOCK), (Memory(), HEIGHT, HEIGHT), (Memory("l1"), Memory(), Memory("l1"))],
)
def test_a_result_takes_the_first_sharding(first, second, expected):
    add = tdsl.op(lambda a, b: a + b, device=WORMHOLE)
    specs = tiled("rows", 1, memory=first), tiled(70, dtype="float64", memory=second)
    assert add.output_specs(*specs) == (tiled("rows", 70, dtype="float64", memory=expected),)
    assert add.cache_info().compiles == 0


def test_conversions_show_in_the_ir():
    def legalized(other):
        return compiled(lambda a, b: a + b, tiled(64, 64, memory=BLOCK), other).ir("legalized")

    assert "convert" not in legalized(tiled(64, 64, memory=BLOCK))
    assert "convert_sharding" in legalized(tiled(64, 64, memory=HEIGHT))
    assert "convert_layout" in legalized(TensorSpec((64, 64), "float32", memory=BLOCK))


def test_a_preallocated_output_is_checked():
    double, x = tdsl.op(lambda x: x + x.T, device=WORMHOLE), integers(40, 40)
    tensor = to_device(x, WORMHOLE)
    for error, out in [
        (tdsl.ShapeError, to_device(x[:39], WORMHOLE)),
        (tdsl.DTypeError, to_device(x, WORMHOLE, "bfloat16")),
        (tdsl.DTypeError, x.copy()),
        (tdsl.ScheduleError, to_device(x, WORMHOLE, layout="row_major")),
        (tdsl.ScheduleError, to_device(x, WORMHOLE, memory=BLOCK)),
        (tdsl.ScheduleError, to_device(x, "blackhole_p150")),
    ]:
        before = out.tobytes()
        with pytest.raises(error, match="out"):
            double(tensor, out=out)
        assert out.tobytes() == before
    assert double(tensor, out=tensor) is tensor
    np.testing.assert_array_equal(tensor, x + x.T)


def test_a_program_takes_what_it_was_compiled_for():
    program, x = compiled(lambda x: x + 1, tiled("rows", 40)), integers(7, 40)
    np.testing.assert_array_equal(program(to_device(x, WORMHOLE)), x + 1)
    for wrong in (x, to_device(x, WORMHOLE, memory=HEIGHT), to_device(x.T, WORMHOLE)):
        with pytest.raises(tdsl.Error):
            program(wrong)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tdsl.Device.named("wormhole"), "wormhole_n150"),
        (lambda: tdsl.Device("toy", grid=(0, 3)), "at least 1"),
        (lambda: tdsl.Device("toy", l1_bytes=1.5), "l1_bytes"),
        (lambda: tdsl.Device("toy", clock_ghz=float("nan")), "clock_ghz"),
        (lambda: Memory("sram"), "'dram', 'l1'"),
        (lambda: Memory("l1", grid=(2, 2)), "sharding="),
        (lambda: TensorSpec((4,), "bfloat8_b"), "tile layout"),
        (lambda: TensorSpec((4,), "m8"), "not a supported dtype"),
        (lambda: TensorSpec((-1,), "float32"), "extent"),
        (lambda: tiled("rows").nbytes, "named extents"),
        (lambda: to_device([1.0], WORMHOLE, layout="tiles"), "'tile'"),
        (lambda: to_device(["a"], WORMHOLE), "not supported"),
        (lambda: to_device([1.0], WORMHOLE, memory=Memory("l1", "block", (9, 8))), "8 x 8"),
        (lambda: to_device(np.zeros((1024, 1024)), WORMHOLE, memory=HEIGHT), "2097152 bytes"),
        (lambda: compiled(abs, to_device([1.0], "grayskull_e150")), "is on grayskull_e150"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(tdsl.Error, match=message):
        make()
