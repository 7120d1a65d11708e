import itertools

import numpy as np
import pytest

import tdsl
from tests.gpu.conftest import gpu  # noqa: F401
from tests.inspector.programs import ones, softmax, two_kernels


@pytest.fixture(autouse=True)
def few_runs(monkeypatch):
    monkeypatch.setattr("tdsl.inspector.profiling._SECONDS", 0)


def test_each_kernel_gets_the_time_between_its_two_readings(monkeypatch):
    readings = itertools.cycle([0, 900, 1000, 6100, 8200])  # a reading takes 100 ns
    monkeypatch.setattr("time.perf_counter_ns", lambda: next(readings))
    program = two_kernels()
    profile = program.profile(ones(300, 200), ones(200, 500))
    assert [each.seconds for each in profile.kernels] == pytest.approx([5e-6, 2e-6])
    assert profile.seconds == pytest.approx(7e-6)
    assert profile.kernels[1].gb_per_second == pytest.approx(2 * 300 * 500 * 4 / 2000)
    assert profile.gflops_per_second == pytest.approx(program.estimate().flops / 7000)
    assert " ".join(str(profile).splitlines()[3].split()[:7]) == "kernel1 2 us 29% 1.2 MB 600.0"
    assert "Times are measured" in profile._repr_html_()


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.T, lambda x: x[::-1, ::2], lambda x: x[:0]]
)
def test_arguments_and_counts_stay_as_they_were(view):
    @tdsl.op
    def step(x):
        x *= 2

    base = np.arange(1200.0).reshape(30, 40)
    program = step.compile(view(base))
    before = step.cache_info()
    assert len(program.profile(view(base)).kernels) == len(program.kernels)
    assert np.array_equal(base.ravel(), np.arange(1200)) and step.cache_info() == before


def test_every_run_starts_from_the_same_values():
    @tdsl.op
    def advance(table, positions):
        positions += 1
        return table[positions]

    table, positions = ones(2), np.zeros(5, int)
    program = advance.compile(table, positions)
    assert program.profile(table, positions).runs >= 3
    with pytest.raises(IndexError):
        program.profile(table, positions + 1)


def test_the_sizes_are_those_of_the_arguments():
    program = tdsl.op(softmax).compile(tdsl.TensorSpec(("rows", 10)))
    assert program.profile(ones(7, 10)).dram_bytes == 2 * 7 * 10 * 4
    with pytest.raises(tdsl.ShapeError):
        program.profile(ones(7, 11))
    with pytest.raises(tdsl.Error):
        program.profile(tdsl.TensorSpec((7, 10)))


def test_a_modeled_device_is_not_said_to_be_measured():
    @tdsl.op(device="wormhole_n150")
    def bump(x):
        x += 1

    x = tdsl.to_device(ones(40, 40), "wormhole_n150")
    assert "the host, standing in for wormhole_n150" in str(bump.compile(x).profile(x))
    assert (x.numpy() == 1).all()


@pytest.mark.usefixtures("gpu")
def test_on_a_gpu():
    @tdsl.op(device="cuda")
    def center(x):
        x -= x.mean()

    x = ones(8, 8)
    program = center.compile(x)
    profile = program.profile(x)
    assert len(profile.kernels) == len(program.kernels) > 1
    assert all(each.seconds > 0 for each in profile.kernels) and (x == 1).all()
