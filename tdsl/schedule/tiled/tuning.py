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

    keys_at_once: int = 256  # in a block of an online softmax
    least_sweep_bytes: int = 96 << 10  # with less L1, a softmax goes through whole rows

    most_idle: int = 4  # a fusion that leaves fewer cores busy by this factor has to be costed
    few_tiles: int = 32  # unless a unit has no more tiles than these
    l1_share: float = 0.4  # the most of the free L1 that one intermediate takes
    most_padding: float = 2  # an intermediate that tiles would enlarge more stays row-major

    beam_width: int = 48  # of the search for how to share out a program over a mesh

    most_aspect: int = 8  # a result that is more oblong is usually split along one side only
    block_tiles: tuple[int, ...] = (16, 8, 4, 2, 1)  # along each side of a batch's block
    most_block_tiles: int = 64
    depths: tuple[int, ...] = (4, 2, 1)  # tiles at a time along a streamed axis
    # A long product may go deeper, to wait for fewer blocks, as long as it has this many steps.
    long_depths: tuple[int, ...] = (8, 16)
    fewest_deep_steps: int = 32
    as_fast: float = 1.02  # the model cannot tell times apart that are this close
    host_lanes: int = 4  # a rough rate for the host that runs the model, to decide on threads
