"""Every workload becomes machine code for other processors, on whichever machine runs this."""

import re
from unittest import mock

import numpy as np
import pytest

import benchmarks.more_workloads  # noqa: F401
import tdsl
from benchmarks.workloads import WORKLOADS
from tdsl.codegen.host import AARCH64, X86_64, processor_for
from tdsl.pipeline import Compilation
from tdsl.runtime.cpu.executor import CpuExecutor


def assembly_for(processor, name):
    """Nothing is loaded, and the arrays' memory is never touched."""
    workload = WORKLOADS[name]
    arrays = [np.empty(shape, dtype) for shape, dtype in workload.args]
    with mock.patch.object(CpuExecutor, "processor", lambda self: processor):
        recording, context, _ = tdsl.op(workload.build(tdsl))._dispatcher.record(arrays)
    return Compilation(recording.traced.graph, context).text("asm")


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize(
    ("triple", "cpu", "register"),
    [(AARCH64, "generic", r"\bv\d+\.(16b|8h|4s|2d)"), (X86_64, "x86-64-v4", r"%zmm\d")],
    ids=["neon", "avx512"],
)
def test_a_workload_uses_whole_vectors(name, triple, cpu, register):
    assert re.search(register, assembly_for(processor_for(triple, cpu), name))
