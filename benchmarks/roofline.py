"""The least time that this machine allows a workload, from loops that do nothing else.

One loop moves as many bytes as the workload's arguments and results hold, so it works out of the
same level of the cache. The other does fused multiply-adds in registers. Neither is tdsl's code.
"""

import ctypes
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numba
import numpy as np

import tdsl
from benchmarks.workloads import WORKLOADS, inputs
from tdsl.codegen.host import host_processor

CHAINS = 12  # independent ones, enough to fill two pipelines
STEPS = 10_000_000


@numba.njit(parallel=True)
def stream(source, target):
    """Copy what the two have in common, then read the rest of one or fill the rest of the other."""
    common, total = min(source.size, target.size), np.uint64(0)
    unread, unwritten = source[common:], target[common:]
    for i in numba.prange(common):
        target[i] = source[i] + np.uint64(1)
    for i in numba.prange(unread.size):
        total += unread[i]
    for i in numba.prange(unwritten.size):
        unwritten[i] = i
    return total


def aligned_words(size):
    words = np.ones(size // 8 + 8, np.uint64)
    return words[-words.ctypes.data % 64 // 8 :][: size // 8]


@functools.cache
def peak_flops():
    """In float32, on all the threads that tdsl may use."""
    lanes, threads = host_processor().vector_bytes // 4, tdsl.get_num_threads()
    kind, chains = f"<{lanes} x float>", range(CHAINS)
    lines = [
        f"declare {kind} @llvm.fmuladd({kind}, {kind}, {kind})",
        "define void @spin(ptr %p) {",
        *(f"%a{k} = load volatile {kind}, ptr %p, align 4" for k in chains),
        "br label %loop",
        "loop: %i = phi i64 [0, %0], [%j, %loop]",
        *(f"%b{k} = phi {kind} [%a{k}, %0], [%c{k}, %loop]" for k in chains),
        *(
            f"%c{k} = call {kind} @llvm.fmuladd({kind} %a0, {kind} %a1, {kind} %b{k})"
            for k in chains
        ),
        f"%j = add i64 %i, 1 %more = icmp ult i64 %j, {STEPS} br i1 %more, label %loop, label %end",
        "end:",
        *(f"store volatile {kind} %c{k}, ptr %p, align 4" for k in chains),
        "ret void }",
    ]
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("\n".join(lines)), machine)
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("spin"))
    data, times = np.zeros((threads, lanes), np.float32), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            start = time.perf_counter()
            list(pool.map(spin, [row.ctypes.data for row in data]))
            times.append(time.perf_counter() - start)
    return 2 * lanes * CHAINS * STEPS * threads / min(times)


def measure_roof(name, timed):
    """`timed` gives the seconds of a function on some arguments."""
    arrays = inputs(name)
    program = tdsl.op(WORKLOADS[name].build(tdsl)).compile(*arrays)
    read = sum(array.nbytes for array in arrays)
    written = sum(spec.nbytes for spec in program.output_specs)
    width = max(4, *(array.itemsize for array in arrays))
    compute = program.estimate().flops * width / 4 / peak_flops()
    buffers = aligned_words(read), aligned_words(written)
    stream(*buffers)
    memory = timed(stream, buffers)
    bound = "memory" if memory > compute else "compute"
    return {"time": max(memory, compute), "bound": bound, "first": 0.0, "error": 0.0}
