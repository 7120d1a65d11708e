"""The PTX, as NVIDIA's own assembler sees it. None of this needs a GPU."""

import re
import subprocess
import sys
from importlib.metadata import files

import numpy as np
import pytest

import tdsl
from benchmarks import more_workloads  # noqa: F401  (registers its workloads)
from benchmarks.gpu import SCALED, scaled_arguments
from benchmarks.workloads import WORKLOADS
from tdsl.ir.expr.algebra import load
from tdsl.ir.loops.statements import Fail, If, Store, While
from tests.gpu.conftest import emulated_driver
from tests.runtime.drivers import UNIT, Drivers, N, Y
from tests.trust.fences import no_disk_cache

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="NVIDIA has no wheels for macOS")


@pytest.fixture(scope="module", autouse=True)
def no_gpu():
    with emulated_driver(()):
        yield


def ptx_of(function, *arguments):
    """Arrays and not specs, so that extents are arguments as they are in a call. Their memory is
    never touched."""
    arrays = [np.empty(shape, dtype) for shape, dtype in arguments]
    return tdsl.op(function, device="cuda").compile(*arrays).ir("asm")


def assemble(ptx, directory, architecture="sm_90", spills=False):
    (ptxas,) = [each.locate() for each in files("nvidia-cuda-nvcc") if each.stem == "ptxas"]
    (directory / "in.ptx").write_text(ptx)
    command = [ptxas, f"-arch={architecture}", "-v", "in.ptx", "-o", "out.cubin"]
    run = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    spilled = re.findall(r"(\d+) bytes spill", run.stderr)
    assert spills or set(spilled) == {"0"}, run.stderr


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_assembles_with_no_spills(name, tmp_path):
    arguments = scaled_arguments(name) if name in SCALED else WORKLOADS[name].args
    ptx = ptx_of(WORKLOADS[name].build(tdsl), *arguments)
    assert ".target sm_90" in ptx
    assert not re.search(r"^\s*(atom|red)\.", ptx, re.MULTILINE)
    assemble(ptx, tmp_path)


@pytest.mark.parametrize(("dtype", "spelling"), [("float16", "f16"), (tdsl.bfloat16, "bf16")])
def test_a_16_bit_matmul_is_one_kernel_on_the_tensor_cores(dtype, spelling, tmp_path):
    ptx = ptx_of(lambda a, b: np.maximum(a @ b, 0), *[((4096, 4096), dtype)] * 2)
    assert f"mma.sync.aligned.m16n8k16.row.col.f32.{spelling}.{spelling}.f32" in ptx
    assert ptx.count(".entry") == 1
    assemble(ptx, tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_assembler_may_not_contract(dtype):
    """It leaves alone a multiply and an add that name their rounding."""
    ptx = ptx_of(lambda a, b, c: a * b + c / a - np.sqrt(b), *[((5000,), dtype)] * 3)
    found = set(re.findall(r"\b((?:add|sub|mul|fma|mad|div|sqrt)[.a-z]*)\.f\d\d", ptx))
    assert found == {"mul.rn", "add.rn", "div.rn", "sub.rn", "sqrt.rn"}


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
def test_accesses_are_16_bytes(dtype):
    ptx = ptx_of(lambda a, b: a + b, ((300, 1001), dtype), ((1001,), dtype))
    for kind in (r"ld\.global\.nc", r"st\.global"):
        assert re.search(kind + r"\.(v4\.b32|v2\.b64)", ptx)


def test_an_older_card_gets_ptx_that_it_can_run(tmp_path):
    with emulated_driver((90, 86)):
        ptx = ptx_of(lambda a: (a @ a).sum(0), ((70, 70), tdsl.bfloat16))
    assert ".target sm_80" in ptx
    assemble(ptx, tmp_path, "sm_86")


def test_a_spec_compiles_and_reports():
    op = tdsl.op(lambda x: x / x.sum(-1, keepdims=True), device="cuda")
    program = op.compile(tdsl.TensorSpec(("rows", 1000), "float32"))
    assert all(program.ir(stage) for stage in program.stages)
    assert "barrier()" in program.ir("loops") and "shfl.sync" in program.ir("asm")
    assert len(program.kernels) == 1 and program.estimate().seconds > 0
    with pytest.raises(tdsl.DeviceError, match=r"no GPU.*compile\(\)"):
        program(np.ones((3, 1000), "float32"))


def test_a_kernel_that_loops_and_fails_assembles(tmp_path, monkeypatch):
    drivers, check = Drivers("cuda", monkeypatch), Fail(IndexError, "{}", (N,))
    loop = While(load(Y, UNIT) > 0, (If(N > UNIT, (check,)), Store(Y, UNIT, load(Y, UNIT) >> 1)))
    with no_disk_cache():
        ptx = drivers.op([drivers.launch([loop], 2)]).compile(np.arange(3), 1).ir("asm")
    assert "atom." in ptx
    assemble(ptx, tmp_path)


def test_fusion_keeps_within_the_limit_on_parameters(tmp_path):
    def total(*arrays):
        return sum(arrays[1:], arrays[0])

    arrays = [np.empty((5, 5, 5, 5, 5), np.float32)[::2, ::2, ::2, ::2, ::2] for _ in range(120)]
    ptx = tdsl.op(total, device="cuda").compile(*arrays).ir("asm")
    counts = [head.count(".param") for head in re.findall(r"\.entry [^)]*", ptx)]
    assert sum(counts) > 544 and max(counts) <= 512
    assemble(ptx, tmp_path, spills=True)
