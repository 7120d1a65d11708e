"""Stand-ins for CuPy and PyTorch, whose arrays are in the emulated GPU's memory."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from tdsl.runtime.cuda.arrays import outline
from tests.gpu.emulator.memory import BASE

STREAM = 77  # the current one


class Exporter:
    """An array of no library that tdsl knows."""

    requires_grad = False

    def __init__(self, driver, view, ordinal=0):
        self.driver, self.view, self.ordinal, self.streams = driver, view, ordinal, []

    @classmethod
    def of(cls, driver, array, ordinal=0):
        array = np.asarray(array)
        span = driver.memory.span(driver.memory.allocate(max(array.nbytes, 1)), array.nbytes)
        view = span.view(array.dtype).reshape(array.shape)
        view[...] = array
        return cls(driver, view, ordinal)

    def __getitem__(self, key):
        return type(self)(self.driver, self.view[key], self.ordinal)

    def transpose(self, order):
        return type(self)(self.driver, self.view.transpose(order), self.ordinal)

    permute = transpose

    def is_neg(self):
        return False

    is_conj = is_neg

    def resolve_neg(self):
        return self

    resolve_conj = resolve_neg

    def get(self):
        """As the library would read it: after the work on its current stream."""
        self.driver.finish(STREAM)
        return self.view.copy()

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, *, stream, max_version=None):
        self.streams.append(stream)
        view = self.view
        address = BASE + view.ctypes.data - self.driver.memory.bytes.ctypes.data
        found = outline(address, view.dtype, view.shape, view.strides, view.flags.writeable)
        return found.__dlpack__(max_version=max_version)


def stand_in(name, driver):
    """A module with the little that tdsl uses of the library, and its type of array."""
    chosen = [0]

    def export(self, **options):
        if self.ordinal != chosen[0]:
            raise BufferError("the array is not on the current GPU")
        return Exporter.__dlpack__(self, **options)

    array_type = type(name, (Exporter,), {"__dlpack__": export})

    @contextmanager
    def choose(ordinal):
        before, chosen[0] = chosen[0], ordinal
        try:
            yield
        finally:
            chosen[0] = before

    def empty(shape, dtype, device=None):
        ordinal = chosen[0] if device is None else int(device.removeprefix("cuda:"))
        return array_type.of(driver, np.zeros(shape, dtype), ordinal)

    if name == "cupy":
        cuda = SimpleNamespace(
            Device=choose, get_current_stream=lambda: SimpleNamespace(ptr=STREAM)
        )
        return SimpleNamespace(ndarray=array_type, empty=empty, cuda=cuda), array_type
    cuda = SimpleNamespace(
        device=choose, current_stream=lambda ordinal: SimpleNamespace(cuda_stream=STREAM)
    )
    autograd = SimpleNamespace(graph=SimpleNamespace(increment_version=lambda tensor: None))
    members = {"Tensor": array_type, "empty": empty, "cuda": cuda, "autograd": autograd}
    return SimpleNamespace(float32="float32", **members), array_type
