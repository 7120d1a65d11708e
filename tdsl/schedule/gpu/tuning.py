"""The figures behind a GPU's plans."""

from __future__ import annotations

from tdsl.ir.device import Device
from tdsl.ir.records import record
from tdsl.schedule.context import Tuning


@record
class GpuTuning(Tuning):
    columns_per_unit: int = 128
    most_chunks: int = 1024

    most_parameters: int = 512  # of a kernel: every driver takes 4 KiB of them
    least_points: int = 2048  # of a block: two vectors for each thread
    blocks_per_core: int = 32
    reserved_bytes: int = 30 << 10  # of shared memory, for the nests' own use and for alignment
    heavy_cost: int = 400  # beyond this cost of a vector, arithmetic hides the next load
    state_bytes: int = 64  # of a reduction in each thread, in registers and then in shared memory
    thinnest_square: int = 8  # with a shorter side, an ordinary reduction wastes less
    most_operand_bytes: int = 24  # of one term of a contraction

    def fewest_units(self, device: Device) -> int:
        return self.enough_units * device.cores
