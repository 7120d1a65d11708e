"""Calls on a GPU: arrays in and out, streams, caches and the driver's errors."""

import gc
import pickle
import subprocess
import sys

import numpy as np
import pytest

import tdsl
from tdsl.runtime.cuda.arrays import address_of, borrow
from tests.gpu.conftest import ON_HARDWARE, emulated_driver

real = pytest.importorskip("cuda.bindings.driver", reason="NVIDIA has no wheels for this platform")

from tests.gpu.libraries import STREAM, Exporter, stand_in  # noqa: E402

X = np.arange(35, dtype="float32").reshape(5, 7)
assert_equal = np.testing.assert_array_equal


def on_gpu(function):
    return tdsl.op(function, device="cuda")


def scale(x, alpha=2.0):
    return x * alpha


def add_to(x, y):
    x += y


@pytest.fixture(params=["cupy", "torch"])
def resident(request, driver, monkeypatch):
    """Puts an array on the GPU, as one of a library's."""
    module, array_type = stand_in(request.param, driver)
    monkeypatch.setitem(sys.modules, request.param, module)
    return lambda array, ordinal=0: array_type.of(driver, array, ordinal)


@pytest.mark.parametrize(
    "x",
    [X, X.T, X[::-1, ::2], np.broadcast_to(X[0], (3, 7)), X.astype(">f4"), X[:0], X[1, 2], [1.5]],
    ids=["dense", "transposed", "strided", "broadcast", "swapped", "empty", "scalar", "list"],
)
def test_host_arrays_are_copied_in_and_out(driver, x):
    result, expected = on_gpu(scale)(x), np.asarray(x) * 2
    assert type(result) is type(expected) and result.dtype == expected.dtype
    assert_equal(result, expected)
    assert not driver.memory.blocks and not driver.contexts


def test_sizes_and_numbers_do_not_compile_again(driver):
    op = on_gpu(scale)
    op.cache_clear()
    assert_equal(op(X), X * 2)
    assert_equal(op(X[:3], alpha=0.5), X[:3] * 0.5)
    assert op.cache_info()[:2] == (1, 1) and driver.count("cuModuleLoadData") == 1
    assert op(X.astype("int32"), 3).dtype == "int32"
    twin = pickle.loads(pickle.dumps(op))
    assert_equal(twin(X), X * 2)
    assert twin.cache_info().disk_hits == 1


def test_an_axis_is_guarded(driver):
    op = on_gpu(lambda x, axis: {"sum": x.sum(axis)})
    for axis in (0, 1, np.int64(0)):
        assert_equal(op(X, axis)["sum"], X.sum(axis))


def test_updates_and_out_leave_the_gaps_alone(driver):
    x, out = X.copy(), np.zeros((5, 14), ">f4")
    on_gpu(add_to)(x[:, ::2], X[:, :4])
    expected = X.copy()
    expected[:, ::2] += X[:, :4]
    assert_equal(x, expected)
    on_gpu(scale)(X, out=out[:, ::2])
    assert_equal(out[:, ::2], X * 2)
    assert not out[:, 1::2].any()


def test_captured_arrays_go_up_once_and_are_freed(driver):
    frozen = X.copy()
    frozen.flags.writeable = False
    op = on_gpu(lambda x: x + frozen)
    assert_equal(op(op(X)), 3 * X)
    assert driver.count("cuMemAlloc") == 1
    op.cache_clear()
    gc.collect()
    assert driver.count("cuModuleUnload") >= 1 and driver.count("cuMemFree") >= 1


def test_resident_arrays_stay_there_on_the_current_stream(driver, resident):
    x = resident(X, ordinal=1)
    for view, expected in [(x, X), (x[::2, 1:], X[::2, 1:]), (x.transpose((1, 0)), X.T)]:
        result = on_gpu(scale)(view)
        assert type(result) is type(x) and result.ordinal == 1 and set(view.streams) == {STREAM}
        assert len(driver.queues[STREAM]) == 1  # one kernel, which nothing has waited for
        assert_equal(result.get(), expected * 2)
    assert not any(name.startswith(("cuMemcpy", "cuMemAlloc")) for name, _ in driver.calls)


def test_resident_arrays_are_updated_and_mix_with_host_arrays(driver, resident):
    x = resident(X)
    on_gpu(add_to)(x[1:], X[0])
    assert_equal(x.get(), np.vstack([X[0], X[1:] + X[0]]))
    assert_equal(on_gpu(scale).compile(x)(x).get(), x.get() * 2)
    with pytest.raises(tdsl.Error, match="shares memory"):
        on_gpu(add_to)(x[1:], x[:-1])
    with pytest.raises(tdsl.DeviceError, match="move them to one"):
        on_gpu(add_to)(x, resident(X, ordinal=1))


def test_out_may_be_strided_or_an_argument(driver, resident):
    x, wide = resident(X), resident(np.zeros((5, 14), "float32"))
    assert on_gpu(lambda x: x[::-1] + 1)(x, out=x) is x
    assert_equal(x.get(), X[::-1] + 1)
    on_gpu(scale)(X, out=wide[:, 1::2])
    assert_equal(wide.get(), np.stack([0 * X, 2 * X], -1).reshape(5, 14))
    with pytest.raises(tdsl.ShapeError):
        on_gpu(scale)(x, out=wide)


def test_a_bad_index_raises_and_writes_nothing(driver, resident):
    out, op = resident(X[:2]), on_gpu(lambda x, rows: x[rows])
    with pytest.raises(IndexError):
        op(resident(X), np.array([1, 5]), out=out)
    assert_equal(out.get(), X[:2])
    op(resident(X), np.array([4, -2]), out=out)
    assert_equal(out.get(), X[[4, 3]])


def test_any_other_exporter_is_read_in_place(driver):
    x = Exporter.of(driver, X)
    assert_equal(on_gpu(scale)(x), X * 2)
    assert set(x.streams) == {1} and not driver.count("cuMemcpyHtoDAsync")
    with pytest.raises(tdsl.Error, match="read-only"):
        on_gpu(add_to)(x, X)


def test_a_read_only_array_is_read_and_never_written(driver, resident):
    x = resident(X)
    x.view.flags.writeable = False
    assert_equal(on_gpu(scale)(x).get(), X * 2)
    with pytest.raises(tdsl.WriteError, match="read-only"):
        on_gpu(add_to)(x, X)


def test_an_exporter_from_before_versioned_capsules(driver):
    class Old(Exporter):
        def __dlpack__(self, *, stream):
            return super().__dlpack__(stream=stream)

    assert_equal(on_gpu(scale)(Old.of(driver, X)), X * 2)


def test_the_pool_is_trimmed_once_its_frees_are_done(driver):
    op = on_gpu(scale)
    op(X)
    op.cache_clear()
    names = [name for name, _ in driver.calls]
    assert names[names.index("cuMemPoolTrimTo") - 1] == "cuCtxSynchronize"


def test_capsules_are_read_as_pytorch_writes_them():
    torch = pytest.importorskip("torch")
    for name in ("bool", "uint8", "int16", "float16", "bfloat16", "float64", "complex128"):
        tensor = torch.zeros(4, 6, dtype=getattr(torch, name))[1:, ::2].T
        found = borrow(tensor, None, "x")
        assert (found.dtype.name, found.shape, address_of(found)) == (
            name,
            (3, 3),
            tensor.data_ptr(),
        )
        assert found.strides == tuple(each * found.itemsize for each in tensor.stride())
    with pytest.raises(tdsl.DTypeError):
        borrow(torch.zeros(2, dtype=torch.float8_e4m3fn), None, "x")


def _calls_of_a_whole_life(driver):
    driver.contexts.append(real.CUcontext(1))
    op = on_gpu(lambda x: x + X)
    op(X)
    driver.contexts.pop()
    op.cache_clear()
    gc.collect()
    return dict(driver.calls)


def test_every_failure_of_the_driver_is_reported(driver):
    cleanup = {"cuCtxSynchronize", "cuModuleUnload", "cuMemFree", "cuDeviceGetCount"}
    for name in _calls_of_a_whole_life(driver).keys() - cleanup - {"cuInit"}:
        with emulated_driver() as failing, pytest.raises(tdsl.DeviceError, match=f"{name} gave"):
            failing.failures[name] = real.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
            _calls_of_a_whole_life(failing)


def test_the_real_bindings_take_the_arguments_of_every_call(driver):
    """They convert their arguments before they look for the driver's library."""
    try:
        real.cuInit(0)
    except RuntimeError as error:
        missing = type(error)
    else:
        pytest.skip("made-up handles must not reach a real driver")
    calls = _calls_of_a_whole_life(driver)
    driver.failures["cuModuleLoadData"] = real.CUresult.CUDA_ERROR_INVALID_PTX
    with pytest.raises(tdsl.DeviceError, match="INVALID_PTX"):
        on_gpu(scale)(X)
    for name, args in (dict(driver.calls) | calls).items():
        with pytest.raises(missing):
            getattr(real, name)(*args)


def test_running_out_of_memory_is_a_memory_error(driver):
    with pytest.raises(MemoryError):
        on_gpu(lambda x: x[:, None] + x)(np.ones(6000, "float32"))
    driver.finish(1)
    assert not driver.memory.blocks


def test_refused_ptx_is_reported_with_the_assemblers_log(driver):
    driver.failures["cuModuleLoadData"] = real.CUresult.CUDA_ERROR_INVALID_PTX
    with pytest.raises(tdsl.DeviceError, match=r"INVALID_PTX.*\nptxas fatal: no such target$"):
        on_gpu(scale)(X)


def test_a_card_without_memory_pools_is_refused(driver):
    driver.has_pools = False
    with pytest.raises(tdsl.DeviceError, match="no memory pools"):
        on_gpu(scale)(X)


def test_a_card_that_is_too_old_is_refused():
    with emulated_driver((75,)), pytest.raises(tdsl.DeviceError, match=r"at least 8\.0"):
        on_gpu(scale)(X)


def test_without_the_extra_only_a_call_fails():
    script = """
import sys, numpy, tdsl
tdsl.op(lambda x: x.sum())(numpy.ones(3))
assert not [name for name in sys.modules if "cuda" in name or "gpu" in name or "nvptx" in name]
sys.modules["cuda"] = None
op = tdsl.op(lambda x: x + 1, device="cuda")
assert "sm_90" in op.compile(numpy.ones(3)).ir("asm")
op(numpy.ones(3))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "DeviceError" in run.stderr and "tdsl[cuda]" in run.stderr, run.stderr


@pytest.mark.skipif(not ON_HARDWARE, reason="needs a card: make gpu")
def test_pytorch_on_a_side_stream():
    import torch

    op = on_gpu(scale)
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(4096, 4096, device="cuda")
        for _ in range(5):
            x = op(x @ x, 1 / 4096)
        assert x.is_cuda and bool((x == 1).all())
