"""The cost model: against published times, and against counts made by hand."""

import statistics
import tracemalloc
from pathlib import Path

import pytest

import tdsl
from benchmarks.cost_model import cases, compile_product
from tests.devices.harness import PRESETS, compiled, softmax, tiled


def test_published_times():
    errors = [abs(compile_product(*case).estimate().seconds / time - 1) for case, time in cases()]
    assert len(errors) == 25
    assert statistics.median(errors) <= 0.08 and max(errors) <= 0.25
    page = (Path(__file__).parents[2] / "docs/cost-model.md").read_text(encoding="utf-8")
    assert f"Median error {statistics.median(errors):.1%}, worst {max(errors):.1%}." in page


def test_a_huge_product_needs_no_data():
    tracemalloc.start()
    estimate = compile_product((16384,) * 3, "bfloat16", "hifi3", True).estimate()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (estimate.flops, estimate.bound) == (2 * 16384**3, "compute")
    assert peak < 20 << 20


def test_fidelity_changes_the_estimate_and_nothing_else():
    programs = [
        compile_product((2048,) * 3, "bfloat16", fidelity, True)
        for fidelity in ("lofi", "hifi2", "hifi3", "hifi4")
    ]
    times = [each.estimate().seconds for each in programs]
    assert times == sorted(set(times))
    assert len({each.ir("loops") for each in programs}) == 1
    with pytest.raises(tdsl.ScheduleError, match="lofi, hifi2"):
        tdsl.op(abs, fidelity="high")


@pytest.mark.parametrize("name", [*PRESETS, "cpu"])
def test_elementwise_work_is_bound_by_memory_or_the_launch(name):
    large, small = tdsl.TensorSpec((4096, 4096)), tdsl.TensorSpec((8, 8))
    estimate = compiled(lambda a, b: a + b, large, large, device=name).estimate()
    floor = 3 * large.nbytes / (tdsl.Device.named(name).dram_gb_per_second * 1e9)
    assert (estimate.bound, estimate.dram_bytes) == ("dram", 3 * large.nbytes)
    assert estimate.flops == 4096**2 and floor <= estimate.seconds < 1.5 * floor
    assert compiled(abs, small, device=name).estimate().bound == "launch"


@pytest.mark.parametrize("device", ["cpu", "blackhole_p150"])
def test_kernels_add_up_and_fusion_pays(device):
    spec = tdsl.TensorSpec((4096, 1000))
    fused = compiled(softmax, spec, device=device).estimate()
    apart = compiled(softmax, spec, device=device, schedule=tdsl.Schedule(fuse=False)).estimate()
    assert apart.seconds == pytest.approx(sum(each.seconds for each in apart.kernels))
    assert (len(fused.kernels), len(apart.kernels)) == (1, 5)
    assert fused.flops == apart.flops and fused.dram_bytes == 2 * spec.nbytes
    assert fused.seconds < apart.seconds


def test_fewer_cores_take_longer():
    spec = tiled(2048, 2048, dtype="bfloat16")
    whole, quarter = (
        compiled(lambda a, b: a @ b, spec, spec, schedule=tdsl.Schedule(grid=grid)).estimate()
        for grid in [(8, 8), (4, 4)]
    )
    assert quarter.busy_seconds["compute"] == pytest.approx(4 * whole.busy_seconds["compute"])


def test_exp_is_bound_by_the_vector_unit_in_every_narrow_format():
    times = [
        compiled(tdsl.exp, tiled(4096, 4096, dtype=dtype)).estimate()
        for dtype in ("bfloat16", "bfloat8_b", "float32")
    ]
    assert {each.bound for each in times} == {"compute"}
    assert times[0].seconds == pytest.approx(times[1].seconds, rel=0.01)
    assert times[2].seconds > 1.5 * times[0].seconds


def test_kernel_seconds_leave_out_dispatch():
    estimate = compiled(softmax, tiled(32, 64), schedule=tdsl.Schedule(fuse=False)).estimate()
    dispatch = [each.seconds - each.kernel_seconds for each in estimate.kernels]
    assert dispatch == pytest.approx([4.35e-6] * 5)
    assert estimate.seconds - estimate.kernel_seconds == pytest.approx(sum(dispatch))


def test_weights_stream_faster_from_shards_in_the_banks():
    x, by_bank = tiled(32, 4096, dtype="bfloat16"), tdsl.Memory("dram", "width", (6, 2))
    for memory, rate in [(None, 216e9), (by_bank, 250e9)]:
        w = tiled(4096, 12288, dtype="bfloat8_b", memory=memory)
        estimate = compiled(lambda x, w: x @ w, x, w).estimate()
        assert w.nbytes / estimate.busy_seconds["dram"] == pytest.approx(rate, rel=0.03)
