"""The time of each kernel on a GPU, by the driver's events."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tdsl.runtime.cuda import driver as cuda_driver
from tdsl.runtime.cuda.arrays import Outline, address_of, outline
from tdsl.runtime.cuda.driver import Gpu, Stream, checked
from tdsl.runtime.cuda.variant import CudaVariant


class _TimedStream(Stream):
    def __init__(self, card: Gpu) -> None:
        super().__init__(card, cuda_driver.DEFAULT_STREAM)
        self.events: list[Any] = []  # before and after each launch
        self.numbers: list[int] = []

    def launch(self, number: int, *args: Any) -> None:
        self.numbers.append(number)
        self.events += [checked("cuEventCreate", 0) for _ in range(2)]
        checked("cuEventRecord", self.events[-2], self._handle)
        super().launch(number, *args)
        checked("cuEventRecord", self.events[-1], self._handle)

    def seconds(self, launches: int) -> list[float]:
        self.wait()
        seconds = [0.0] * launches
        for number, *pair in zip(self.numbers, self.events[::2], self.events[1::2], strict=True):
            seconds[number] += checked("cuEventElapsedTime", *pair) / 1000
        return seconds

    def release(self) -> None:
        while self.events:
            checked("cuEventDestroy", self.events.pop())
        super().release()

    def copy_of(self, array: Any) -> Outline:
        """From the host or from any GPU, with the same strides."""
        low, high = byte_bounds(array) if array.size else (address_of(array),) * 2
        start = self.allocate(high - low)
        if not isinstance(array, Outline):
            self.upload(start, low, high - low)
        else:
            self.copy(start, low, high - low)
        return outline(start + address_of(array) - low, array.dtype, array.shape, array.strides)


def timed_gpu_runs(
    variant: CudaVariant, leaves: Sequence[Any], launches: int
) -> Iterator[list[float]]:
    """The seconds of each kernel, for one call after another, each on copies of the arrays."""
    card = cuda_driver.gpu(cuda_driver.current_ordinal())
    while True:
        with card.current():
            checked("cuCtxSynchronize")  # whichever streams are still making the arguments
            stream = _TimedStream(card)
            try:
                frame = variant.frame_for(leaves)
                copies = [stream.copy_of(x) if isinstance(x, np.ndarray) else x for x in leaves]
                results = [
                    outline(stream.allocate(each.nbytes), each.dtype, each.shape, each.strides)
                    for each in variant.results(frame)
                ]
                variant.launch(stream, frame, copies, results)
                seconds = stream.seconds(launches)
            finally:
                stream.release()
        yield seconds
