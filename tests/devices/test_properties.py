"""Random programs on random devices, with random storage and schedules."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tdsl
from tests.devices.harness import (
    WORMHOLE,
    Setting,
    check_plan,
    check_program,
    integers,
    normal,
    poisoned,
    softmax,
    writers,
)
from tests.fuzz.generator import generate

SEEDS = st.integers(0, 1 << 30)
EXTENTS = st.sampled_from([1, 5, 32, 33, 70, 96, 130, 257])
# Each takes operands of shapes (2, m, k), (k, n) and (m, 1).
PROGRAMS = {
    "broadcast": lambda a, b, c: a * c + b[:, 0],
    "product": lambda a, b, c: np.maximum(a[0] @ b, c),
    "shared product": lambda a, b, c: a @ b,
    "batched product": lambda a, b, c: a @ a.mT,
    "centre": lambda a, b, c: a - a.max(axis=-1, keepdims=True),
    "columns": lambda a, b, c: a.sum(axis=1),
    "position": lambda a, b, c: a.argmin(axis=-1),
    "running": lambda a, b, c: a.cumsum(axis=1).mT,
    "reshape": lambda a, b, c: (a + 1).reshape(-1, 2),
}


@settings(max_examples=60)
@given(SEEDS, SEEDS)
def test_random_programs_agree_with_numpy_and_fit(program_seed, setting_seed):
    assume(check_program(generate(program_seed), setting_seed))


@settings(max_examples=60)
@given(st.sampled_from(list(PROGRAMS)), EXTENTS, EXTENTS, EXTENTS, SEEDS)
def test_each_element_is_written_by_one_core_in_the_planned_scratch(name, m, k, n, seed):
    setting, arrays = Setting(seed), [integers(2, m, k), integers(k, n), integers(m, 1)]
    op = setting.op(PROGRAMS[name])
    try:
        tensors = [setting.store(each) for each in arrays]
        program = op.compile(*tensors)
    except tdsl.ScheduleError:
        assume(False)
    check_plan(program, setting.device, tensors)
    assert (sum(writers(program, tensors).values()) == 1).all()
    result, expected = op(*tensors), PROGRAMS[name](*arrays)
    spec = result.spec
    clean = tdsl.to_device(expected, setting.device, layout=spec.layout, memory=spec.memory)
    np.testing.assert_array_equal(result.numpy(), expected, strict=True)
    if name != "broadcast" and "product" not in name:  # those may differ in the sign of a zero
        assert result.tobytes() == clean.tobytes()


@pytest.mark.parametrize(
    "function",
    [softmax, lambda x: x @ x.T, lambda x: x.sum(), lambda x: x.var(axis=0), np.cumsum],
)
def test_no_schedule_or_device_changes_a_bit(function):
    x = normal(150, 330)
    reference = tdsl.op(function, device=WORMHOLE)(x)
    np.testing.assert_allclose(reference, tdsl.op(function)(x), rtol=1e-4, atol=1e-3)
    for device, schedule in [
        ("grayskull_e150", tdsl.Schedule(grid=(3, 2), block=(64, 96), depth=32)),
        (tdsl.Device("small", (2, 3), 64 * 1024), tdsl.Schedule(row_wise=True)),
    ]:
        result = tdsl.op(function, device=device, schedule=schedule)(poisoned(x, device))
        np.testing.assert_array_equal(result.numpy(), reference)


def _updated(x):
    y = x.copy()
    y[3:40:2, 5:] += x[:19, :-5]
    return y


def _scattered(x):
    y = np.zeros_like(x)
    np.add.at(y, abs(x[:, 0]).astype(int), x)
    return y


@tdsl.scalar
def halvings(n):
    steps = 0
    while n != 1:  # would never end on a padding of zero
        n, steps = n // 2, steps + 1
    return steps


def _min_plus(x):
    k = tdsl.reduce_axis(x.shape[1])
    return tdsl.compute(x.shape[:1] * 2, lambda i, j: tdsl.min(x[i, k] + x[j, k], axis=k))


LIBRARY = {
    "gather": lambda x: x[abs(x[0]).astype(int)],
    "take along": lambda x: np.take_along_axis(x, abs(x).astype(int), axis=1),
    "join": lambda x: np.concatenate([np.pad(x, 2), np.roll(np.pad(x, 2, "reflect"), 7)], axis=1),
    "update": _updated,
    "scatter": _scattered,
    "einsum": lambda x: tdsl.einsum("abi,aci->bc", x.reshape(5, 9, 70), x.reshape(5, 9, 70)),
    "convolution": lambda x: tdsl.conv2d(x.reshape(1, 5, 18, 35), x[:4, :45].reshape(4, 5, 3, 3)),
    "pooling": lambda x: tdsl.max_pool2d(x[None, None], 3, stride=2, padding=1),
    "normalization": lambda x: tdsl.layer_norm(x, (70,)),
    "scalar function": lambda x: halvings(abs(x).astype(int) + 1),
    "index notation": _min_plus,
    "empty": lambda x: x[:0] @ x.T,
}


@pytest.mark.parametrize("name", LIBRARY)
def test_each_kind_of_library_function_agrees_with_the_host(name):
    x = integers(45, 70)
    result = tdsl.op(LIBRARY[name], device=WORMHOLE)(poisoned(x, WORMHOLE))
    np.testing.assert_allclose(result.numpy(), tdsl.op(LIBRARY[name])(x), atol=1e-5, strict=True)
