"""This machine as a device: how many threads it lends, and the lock that compiles take."""

from __future__ import annotations

import gc
import math
import operator
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llvmlite.binding import ffi

from tdsl.codegen.host import host_processor
from tdsl.ir.device import NAMED_DEVICES, Device
from tdsl.lang.tracer.context import DomainError
from tdsl.runtime.native import Runtime
from tdsl.runtime.native.pool import MOST_THREADS

_threads: int | None = None
_runtime: Runtime | None = None
_paused_collector = False
_compile_lock = threading.RLock()
_llvm_lock = ffi.lib._lock._lock  # llvmlite holds it during every call into LLVM
_fork_holds_lock = False
_FORK_PATIENCE = 10  # seconds


@contextmanager
def compiling() -> Iterator[None]:
    """One thread at a time may build expressions, because they are interned."""
    global _paused_collector
    with _compile_lock:
        if not gc.isenabled():
            yield
            return
        # A compile makes many objects and little garbage, and with PyTorch loaded one full
        # collection takes longer than all the passes.
        try:
            _paused_collector = True
            gc.disable()
            yield
        finally:
            _resume_collector()


def _resume_collector() -> None:
    global _paused_collector
    if _paused_collector:
        gc.enable()
        _paused_collector = False


def runtime() -> Runtime:
    global _runtime
    if _runtime is None:
        with compiling():
            loaded = _runtime or Runtime()
            loaded.set_threads(get_num_threads())
            _runtime = loaded
    return _runtime


def release_memory() -> None:
    if _runtime is not None:
        _runtime.release_memory()


def get_num_threads() -> int:
    """How many threads a call may use, the calling one included."""
    global _threads
    if _threads is None:
        text = os.environ.get("TDSL_NUM_THREADS", "").strip()
        if text and not text.isdecimal():
            raise DomainError(f"TDSL_NUM_THREADS must be a whole number, not {text!r}")
        _threads = _checked(int(text), "TDSL_NUM_THREADS") if text else _default_threads()
    return _threads


def _default_threads() -> int:
    """OpenMP's variable is meant for other libraries too, so one that is unusable is no error."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(outermost) if outermost.isdecimal() else 0, MOST_THREADS) or _available_cores()


def set_num_threads(threads: int) -> None:
    """Let later calls use this many threads. Results do not depend on the number.

    The default is TDSL_NUM_THREADS, or OMP_NUM_THREADS, or the cores that affinity and container
    quotas allow.
    """
    global _threads
    _threads = _checked(operator.index(threads), "the number of threads")
    if _runtime is not None:
        _runtime.set_threads(_threads)


def _checked(threads: int, what: str) -> int:
    if not 1 <= threads <= MOST_THREADS:
        raise DomainError(f"{what} must be from 1 to {MOST_THREADS}, not {threads}")
    return threads


def _available_cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    quotas = cpu_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return min(cores, MOST_THREADS, *quotas)


def cpu_quotas(membership: Path, root: Path) -> Iterator[int]:
    """The cores allowed by each control group of this process, in either version of cgroups."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(name.lstrip("/"))
        for each in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such group here, or a quota of "max"
                text = " ".join((root / controllers / each / file).read_text() for file in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _before_fork() -> None:
    """Wait until no other thread compiles, since it may hold the lock of an import or of LLVM."""
    global _fork_holds_lock
    holds = _compile_lock.acquire(timeout=_FORK_PATIENCE)  # its trace might wait for this child
    _llvm_lock.acquire()
    _fork_holds_lock = holds


def _after_fork_in_parent() -> None:
    if _fork_holds_lock:
        _compile_lock.release()
    _llvm_lock.release()


def _after_fork_in_child() -> None:
    global _compile_lock
    _compile_lock = threading.RLock()  # a thread that held it is not in this process
    _llvm_lock.release()
    _resume_collector()
    if _runtime is not None:
        _runtime.forget_workers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )

# The rates are nominal ones for estimates: nothing measures this machine.
NAMED_DEVICES["cpu"] = lambda: Device(
    "cpu",
    (get_num_threads(), 1),
    host_processor().l2_cache_bytes,
    kind="host",
    dram_gb_per_second=min(15 * get_num_threads(), 100),
    clock_ghz=3,
    launch_seconds=1e-6,
)
