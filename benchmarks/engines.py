"""The contestants. Each turns a workload's name into a function, or None if it has none."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks import more_workloads  # noqa: F401  (registers its workloads)
from benchmarks.workloads import WORKLOADS, library_kernels

PEERS = ("numpy", "torch", "library", "inductor", "jax")
HANDWRITTEN = ("numba", "numexpr")  # shown beside the peers, for the workloads that suit them


class Engine(NamedTuple):
    function: Callable[[str], Any]
    convert: Callable[[np.ndarray], Any] = np.asarray


def load_engine(name: str) -> Engine:
    if name == "numpy":
        return Engine(lambda workload: WORKLOADS[workload].build(np))
    if name == "tdsl":
        import tdsl

        return Engine(lambda workload: tdsl.op(WORKLOADS[workload].build(tdsl)))
    if name == "jax":
        import jax

        jax.config.update("jax_enable_x64", True)

        def jit(workload):
            compiled = jax.jit(WORKLOADS[workload].build(jax.numpy))
            return lambda *arguments: jax.block_until_ready(compiled(*arguments))

        return Engine(jit, jax.numpy.asarray)
    if name in HANDWRITTEN:
        from benchmarks import handwritten

        return Engine(getattr(handwritten, f"{name}_kernels")().get)

    import array_api_compat.torch as xp
    import torch

    torch.set_grad_enabled(False)
    functions = {
        "torch": lambda workload: WORKLOADS[workload].build(xp),
        "library": library_kernels().get,
        "inductor": lambda workload: torch.compile(WORKLOADS[workload].build(xp), dynamic=False),
    }
    return Engine(functions[name], torch.from_numpy)
