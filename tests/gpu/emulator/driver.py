"""A stand-in for `cuda.bindings.driver`, with the real one's types and enumerations.

Work on a stream is put off until something waits for it, so a missing wait shows.
"""

import ctypes
import time
from collections import defaultdict

import numpy as np
from cuda.bindings import driver as real

from tests.gpu.emulator import threads
from tests.gpu.emulator.memory import Memory
from tests.gpu.emulator.parsing import parse

OK = real.CUresult.CUDA_SUCCESS
_NEEDS_NO_CONTEXT = ("cuInit", "cuDevice", "cuCtxPush", "cuCtxGetCurrent", "cuGetError")


def _host_bytes(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Driver:
    def __init__(self, capabilities=(90, 90)):
        self.capabilities, self.memory = capabilities, Memory()
        self.has_pools = True
        self.calls = []  # (name, arguments)
        self.failures = {}  # the status that a function is to give
        self.queues = defaultdict(list)
        self.contexts, self.modules, self.kernels, self.limits = [], {}, [], {}

    def __getattr__(self, name):
        if not name.startswith("cu") or name == "cuuint64_t":
            return getattr(real, name)
        function = object.__getattribute__(self, f"_{name}")

        def call(*args):
            self.calls.append((name, args))
            if name in self.failures:
                return self.failures[name], None
            if not self.contexts and not name.startswith(_NEEDS_NO_CONTEXT):
                return real.CUresult.CUDA_ERROR_INVALID_CONTEXT, None
            result = function(*args)
            return (OK,) if result is None else result if type(result) is tuple else (OK, result)

        return call

    def count(self, name):
        return sum(called == name for called, _ in self.calls)

    def finish(self, stream):
        queue = self.queues[int(stream)]
        while queue:
            queue.pop(0)()

    def _cuInit(self, flags):
        return None if self.capabilities else (real.CUresult.CUDA_ERROR_NO_DEVICE,)

    def _cuGetErrorString(self, status):
        return status.name.removeprefix("CUDA_ERROR_").replace("_", " ").lower().encode()

    def _cuDeviceGetCount(self):
        return len(self.capabilities)

    def _cuDeviceGet(self, ordinal):
        return real.CUdevice(ordinal)

    def _cuDeviceGetAttribute(self, attribute, device):
        major, minor = divmod(self.capabilities[int(device)], 10)
        figures = {"MAJOR": major, "MINOR": minor, "OPTIN": 99 << 10, "SUPPORTED": self.has_pools}
        return figures[attribute.name.rpartition("_")[2]]

    def _cuDevicePrimaryCtxRetain(self, device):
        return real.CUcontext(int(device) + 1)

    def _cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def _cuCtxPopCurrent(self):
        return self.contexts.pop()

    def _cuCtxGetCurrent(self):
        return self.contexts[-1] if self.contexts else real.CUcontext(0)

    def _cuCtxGetDevice(self):
        return real.CUdevice(int(self.contexts[-1]) - 1)

    def _cuCtxSynchronize(self):
        pass  # the collector may call this in the middle of a kernel

    def _cuStreamSynchronize(self, stream):
        self.finish(stream)

    def _cuMemPoolCreate(self, properties):
        return real.CUmemoryPool(properties.location.id + 1)

    def _cuMemPoolSetAttribute(self, pool, attribute, value):
        pass

    def _cuMemPoolTrimTo(self, pool, kept):
        pass

    def _cuMemAlloc(self, size):
        if not size or (address := self.memory.allocate(size)) is None:
            return real.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        return real.CUdeviceptr(address)

    def _cuMemFree(self, address):
        pass  # the collector may call this in the middle of an allocation

    def _cuMemAllocFromPoolAsync(self, size, pool, stream):
        assert int(pool) == int(self.contexts[-1])
        return self._cuMemAlloc(size)

    def _cuMemFreeAsync(self, address, stream):
        if self.queues[int(stream)]:
            self.queues[int(stream)].append(lambda: self.memory.free(address))
        else:
            self.memory.free(address)

    def _cuMemcpyHtoDAsync(self, target, source, size, stream):
        staged = _host_bytes(source, size).copy()
        self.queues[int(stream)].append(lambda: np.copyto(self.memory.span(target, size), staged))

    def _cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.queues[int(stream)].append(
            lambda: np.copyto(_host_bytes(target, size), self.memory.span(source, size))
        )

    def _cuMemcpyDtoDAsync(self, target, source, size, stream):
        self.queues[int(stream)].append(
            lambda: np.copyto(self.memory.span(target, size), self.memory.span(source, size))
        )

    def _cuEventCreate(self, flags):
        return []

    def _cuEventRecord(self, event, stream):
        self.queues[int(stream)].append(lambda: event.append(time.perf_counter()))

    def _cuEventElapsedTime(self, start, stop):
        return 1000 * (stop[-1] - start[-1])

    def _cuEventDestroy(self, event):
        event.clear()

    def _cuModuleLoadData(self, image):
        assert image.endswith(b"\0")
        text = image[:-1].decode()
        architecture = int(text.partition(".target sm_")[2].split()[0])
        if architecture > self.capabilities[int(self.contexts[-1]) - 1]:
            return real.CUresult.CUDA_ERROR_INVALID_PTX, None
        handle = len(self.calls)
        self.modules[handle] = (*parse(text), int(self.contexts[-1]))
        return real.CUmodule(handle)

    def _cuModuleLoadDataEx(self, image, count, options, values):
        given = {option.name: value for option, value in zip(options, values, strict=True)}
        log, text = given["CU_JIT_ERROR_LOG_BUFFER"], b"ptxas fatal: no such target"
        assert count == len(given) and given["CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES"] == len(log)
        log[: len(text)] = text
        return self.failures.get("cuModuleLoadData") or self._cuModuleLoadData(image), None

    def _cuModuleUnload(self, module):
        self.modules.pop(int(module), None)

    def _cuModuleGetFunction(self, module, name):
        if name.decode() not in self.modules[int(module)][0]:
            return real.CUresult.CUDA_ERROR_NOT_FOUND, None
        self.kernels.append((name.decode(), *self.modules[int(module)]))
        return real.CUfunction(len(self.kernels))

    def _cuFuncSetAttribute(self, kernel, attribute, value):
        self.limits[int(kernel)] = value

    def _cuLaunchKernel(self, kernel, x, y, z, across, down, deep, shared, stream, slots, extra):
        name, functions, data, context = self.kernels[int(kernel) - 1]
        assert (y, z, down, deep, extra, context) == (1, 1, 1, 1, 0, int(self.contexts[-1]))
        if x < 1 or shared > self.limits.get(int(kernel), 48 << 10):
            return (real.CUresult.CUDA_ERROR_INVALID_VALUE,)
        sizes = [size for _, size in functions[name].parameters]
        pointers = (ctypes.c_size_t * len(sizes)).from_address(slots)
        arguments = list(map(ctypes.string_at, pointers, sizes))

        def run():
            symbols = {symbol: self.memory.allocate(len(each)) for symbol, each in data.items()}
            for symbol, each in data.items():
                self.memory.span(symbols[symbol], len(each))[:] = np.frombuffer(each, np.uint8)
            threads.launch(self.memory, functions, symbols, name, x, across, shared, arguments)
            for address in symbols.values():
                self.memory.free(address)

        self.queues[int(stream)].append(run)
        return None
