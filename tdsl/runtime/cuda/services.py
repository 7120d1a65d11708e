"""The services of a driver whose kernels and memory are on a GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from tdsl.codegen.services import BLOCK_FIELDS, LARGEST_BLOCK
from tdsl.pipeline import Compilation
from tdsl.runtime.cuda.arrays import address_of, outline
from tdsl.runtime.cuda.driver import LoadedModule, Stream
from tdsl.runtime.cuda.transfers import copy_out
from tdsl.runtime.services import Handler, array_at, words_at

_FAILURE_WORDS = 4  # its number, counted from 1, and its values


class CudaHandler(Handler):
    """For one call. The memory that it allocates lasts until the stream is released."""

    def __init__(
        self,
        compilation: Compilation,
        stream: Stream,
        module: LoadedModule,
        kernels: Sequence[tuple[str, int, bool]],
    ) -> None:
        super().__init__(compilation)
        self._stream, self._module, self._kernels = stream, module, kernels
        self._sizes = {0: 0}  # of the allocated blocks
        self._failure = ctypes.c_int64()  # where kernels leave one

    def reserve(self, size: int) -> int:
        if size >= LARGEST_BLOCK:
            self.no_memory(size)
        return self._stream.allocate(size) if size else 0

    def allocate(self, slot: int, size: int, keeps: int) -> None:
        word = ctypes.c_int64.from_address(slot)
        old, room = word.value, self._sizes[word.value]
        if size > room:
            word.value = self.reserve(max(size, 2 * room))
            self._sizes[word.value] = max(size, 2 * room)
            if old:
                self._stream.copy(word.value, old, room * keeps)
                self._stream.free(old)

    def launch(self, block: int, number: int) -> None:
        kernel, units, _, shared_bytes = words_at(block, 4)
        if units <= 0:
            return
        stream, (name, parameters, may_fail) = self._stream, self._kernels[kernel]
        slots = [block + 8 * (len(BLOCK_FIELDS) + each) for each in range(parameters)]
        failure = np.zeros(_FAILURE_WORDS, np.int64)
        if may_fail:
            if not self._failure:
                self._failure.value = stream.allocate(failure.nbytes)
                stream.upload(self._failure.value, address_of(failure), failure.nbytes)
            slots.append(ctypes.addressof(self._failure))
        stream.launch(number, self._module.kernels[name], units, shared_bytes, slots)
        if may_fail:
            stream.download(address_of(failure), self._failure.value, failure.nbytes)
            if failure[0]:
                self.fail(int(failure[0]) - 1, *failure[1:].tolist())

    def poll(self) -> None:
        """Python notices signals by itself. Waiting bounds the work that Ctrl-C has to outlast."""
        self._stream.wait()

    def read(self, address: int, size: int, word: int) -> None:
        self._stream.download(word, address, size)

    def write(self, address: int, size: int, word: int) -> None:
        self._stream.upload(address, word, size)

    def fetch(self, *place: Any) -> np.ndarray[Any, Any]:
        source = outline(*place)
        array = np.empty(source.shape, source.dtype)
        if array.size:
            copy_out(self._stream, source, array)
        return array

    shares_memory = False

    def deliver(self, array: Any, *place: Any) -> None:
        """What lies between the view's elements is fetched and sent back as it was."""
        if (target := outline(*place)).size:
            low, high = np.lib.array_utils.byte_bounds(target)
            span = np.empty(high - low, np.uint8)
            self._stream.download(address_of(span), low, (high - low) * (span.size > target.nbytes))
            np.copyto(array_at(address_of(span) + place[0] - low, *place[1:]), array)
            self._stream.upload(low, address_of(span), high - low)
