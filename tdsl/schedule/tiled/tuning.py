"""The figures behind a modeled device's plans. Those of its cost model are in `costs`."""

from __future__ import annotations

from tdsl.ir.records import record
from tdsl.schedule.context import Tuning


@record
class TiledTuning(Tuning):
    alternates_buffers: bool = False
    lifts_any_count: bool = False

    # None of the chunks' figures depends on the device, so all of them add in the same order.
    enough_units: int = 16
    most_chunks: int = 128  # over all of a reduction's units
    long_tiles: int = 256  # one core takes about as long over these as a few launches do
    long_product_tiles: int = 512

    most_aspect: int = 8  # a result that is more oblong is split along its long side only
    block_tiles: tuple[int, ...] = (16, 8, 4, 2, 1)  # along each side of a batch's block
    most_block_tiles: int = 64
    depths: tuple[int, ...] = (4, 2, 1)  # tiles at a time along a streamed axis
    as_fast: float = 1.02  # the model cannot tell times apart that are this close
    host_lanes: int = 4  # a rough rate for the host that runs the model, to decide on threads
