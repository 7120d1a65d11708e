"""The CUDA driver, through NVIDIA's bindings. Every call is checked."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from tdsl.codegen.nvptx import OLDEST_ARCHITECTURE
from tdsl.ir.errors import DeviceError
from tdsl.ir.loops.statements import BLOCK

DEFAULT_STREAM = 1  # the legacy default stream, to the driver and to DLPack alike
_KEPT_BYTES = 1 << 30  # of freed memory, for later calls
_LOG_BYTES = 8192
_REMEDY = 'without a GPU, compile() and ir("asm") still work, and device="cpu" runs the op'


def _bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError(
            f"running on a GPU needs cuda-bindings: pip install 'tdsl[cuda]'; {_REMEDY}"
        ) from error
    return driver


@cache
def driver() -> Any:
    """The bindings, once the driver has started."""
    cuda = _bindings()
    try:
        (status,) = cuda.cuInit(0)
    except RuntimeError as error:  # the driver's library is missing
        raise DeviceError(
            f"no NVIDIA driver is installed, so there is no GPU; {_REMEDY}"
        ) from error
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"no GPU can be used: the driver reports {status.name}; {_REMEDY}")
    return cuda


def checked(name: str, *args: Any) -> Any:
    """What the driver's function of this name gives, apart from its status."""
    cuda = driver()
    status, *values = getattr(cuda, name)(*args)
    if status == cuda.CUresult.CUDA_SUCCESS:
        return values[0] if values else None
    is_memory = status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    reason = (cuda.cuGetErrorString(status)[1] or b"unknown error").decode()
    raise (MemoryError if is_memory else DeviceError)(f"{name} gave {status.name}: {reason}")


def _attribute(ordinal: int, name: str) -> int:
    attribute = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked("cuDeviceGetAttribute", attribute, checked("cuDeviceGet", ordinal)))


def _architecture(ordinal: int) -> int:
    major, minor = (_attribute(ordinal, f"COMPUTE_CAPABILITY_{p}") for p in ("MAJOR", "MINOR"))
    return 10 * major + minor


@cache
def common_architecture() -> int:
    """The newest that all of this machine's GPUs can run, or Hopper's if it has none."""
    try:
        return min(map(_architecture, range(checked("cuDeviceGetCount"))), default=90)
    except DeviceError:
        return 90


def current_ordinal() -> int:
    """The GPU that this thread has chosen through another library, or else the first."""
    return int(checked("cuCtxGetDevice")) if int(checked("cuCtxGetCurrent")) else 0


class Gpu:
    """One card, in the primary context that CuPy and PyTorch use too."""

    def __init__(self, ordinal: int) -> None:
        cuda, architecture = driver(), _architecture(ordinal)
        if architecture < OLDEST_ARCHITECTURE:
            raise DeviceError(
                f"GPU {ordinal} has compute capability {architecture / 10}, "
                f"and tdsl needs at least {OLDEST_ARCHITECTURE / 10}"
            )
        if not _attribute(ordinal, "MEMORY_POOLS_SUPPORTED"):
            raise DeviceError(
                f"GPU {ordinal} has no memory pools, which tdsl allocates from; virtual GPUs "
                "often lack them"
            )
        self.shared_bytes = _attribute(ordinal, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._context = checked("cuDevicePrimaryCtxRetain", checked("cuDeviceGet", ordinal))
        properties = cuda.CUmemPoolProps()
        properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = ordinal
        with self.current():
            self.pool = checked("cuMemPoolCreate", properties)
            threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            checked("cuMemPoolSetAttribute", self.pool, threshold, cuda.cuuint64_t(_KEPT_BYTES))

    @contextmanager
    def current(self) -> Iterator[None]:
        checked("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            checked("cuCtxPopCurrent")


_gpus: dict[int, Gpu] = {}


def gpu(ordinal: int) -> Gpu:
    return _gpus.get(ordinal) or _gpus.setdefault(ordinal, Gpu(ordinal))


def release_memory() -> None:
    for each in list(_gpus.values()):
        with each.current():
            checked("cuCtxSynchronize")  # a block counts as in use until its freeing is waited for
            checked("cuMemPoolTrimTo", each.pool, 0)


class Stream:
    """Work on one stream of the current GPU. Memory lasts until `release`."""

    def __init__(self, card: Gpu, handle: int) -> None:
        self.card, self._handle = card, driver().CUstream(handle)
        self._blocks: list[int] = []

    def allocate(self, size: int) -> int:
        if size >= 1 << 62:
            raise MemoryError(f"{size / 2**30:,.0f} GiB cannot be allocated on a GPU")
        block = checked("cuMemAllocFromPoolAsync", max(size, 1), self.card.pool, self._handle)
        self._blocks.append(int(block))
        return int(block)

    def free(self, block: int) -> None:
        self._blocks.remove(block)
        checked("cuMemFreeAsync", block, self._handle)

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            checked("cuMemcpyDtoDAsync", target, source, size, self._handle)

    def release(self) -> None:
        while self._blocks:
            checked("cuMemFreeAsync", self._blocks.pop(), self._handle)

    def upload(self, target: int, source: int, size: int) -> None:
        if size:
            checked("cuMemcpyHtoDAsync", target, source, size, self._handle)

    def download(self, target: int, source: int, size: int) -> None:
        """Returns once the bytes are there."""
        if size:
            checked("cuMemcpyDtoHAsync", target, source, size, self._handle)
            self.wait()

    def launch(
        self, number: int, kernel: Any, blocks: int, shared_bytes: int, slots: Sequence[int]
    ) -> None:
        """`number` is the launch's; `slots` has the address of each argument's value."""
        if blocks >= 1 << 31:
            raise DeviceError(f"a kernel needs {blocks:,} blocks, which is more than a GPU can run")
        pointers = (ctypes.c_void_p * len(slots))(*slots)
        shape = blocks, 1, 1, BLOCK, 1, 1, shared_bytes
        checked("cuLaunchKernel", kernel, *shape, self._handle, ctypes.addressof(pointers), 0)

    def wait(self) -> None:
        checked("cuStreamSynchronize", self._handle)


class LoadedModule:
    """PTX that the driver has compiled for one GPU, and memory that lasts as long."""

    def __init__(self, card: Gpu, ptx: bytes, names: Sequence[str]) -> None:
        self._blocks: list[int] = []
        module = _load(ptx)
        weakref.finalize(self, _unload, card, module, self._blocks).atexit = False
        self.kernels = {
            name: checked("cuModuleGetFunction", module, name.encode()) for name in names
        }
        limit = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for kernel in self.kernels.values():
            checked("cuFuncSetAttribute", kernel, limit, card.shared_bytes)

    def allocate(self, size: int) -> int:
        self._blocks.append(int(checked("cuMemAlloc", max(size, 1))))
        return self._blocks[-1]


def _load(ptx: bytes) -> Any:
    """A failure is tried again with a log, which says what the driver's assembler objects to."""
    try:
        return checked("cuModuleLoadData", ptx + b"\0")
    except DeviceError as error:
        option, log = driver().CUjit_option, bytearray(_LOG_BYTES)
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        with suppress(DeviceError):
            return checked("cuModuleLoadDataEx", ptx + b"\0", 2, options, [log, len(log)])
        text = log.partition(b"\0")[0].decode(errors="replace")
        raise DeviceError(f"{error}\n{text}".rstrip()) from None


def _unload(card: Gpu, module: Any, blocks: list[int]) -> None:
    # A context that has failed, or belongs to the parent of a fork, has nothing left to free.
    with suppress(DeviceError), card.current():
        checked("cuCtxSynchronize")
        checked("cuModuleUnload", module)
        for block in blocks:
            checked("cuMemFree", block)
