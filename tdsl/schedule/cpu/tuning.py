"""The figures behind a CPU's plans."""

from __future__ import annotations

from tdsl.ir.records import record
from tdsl.schedule.context import Tuning
from tdsl.schedule.nest import Nest


@record
class CpuTuning(Tuning):
    follows_operand_order: bool = True
    leaves_blanks: bool = True
    has_routines: bool = True
    short_row: int = 16

    # Fusion
    fuses_updates: bool = True
    overlaps_tiles: bool = True
    memory_bytes_per_cycle: int = 8  # of one core, against which work in halos is weighed
    halo_row: int = 256  # about how long the rows of a tile with halos are
    strip_columns: int = 64  # the narrowest useful tile across the rows of an array
    smallest_mirrored: int = 128  # side of a symmetric product of which just half is computed

    # Tiles. A pair is the length that a nest does best with, and the least that it accepts.
    tiled_axes: int = 3  # along any further ones, a loop inside the tile would gain nothing
    unit_cycles: int = 1 << 13  # enough to hide what a unit costs to start
    few_units: int = 16  # a thread; with more, an odd one out costs less than shorter tiles do
    sweep_tile: tuple[int, int] = (1024, 64)
    folded_tile: tuple[int, int] = (256, 64)
    column_tile: tuple[int, int] = (8192, 256)
    scan_tile: tuple[int, int] = (2048, 256)
    halo_tile: tuple[int, int] = (16, 4)  # in halos
    shortest_sliding_row: int = 256  # points; shorter rows do not repay starting a loop for each
    reused_rows: int = 8  # of a reduction, that stay in the cache while they meet the others
    columns_across: int = 512  # of a tile that a whole loop runs in
    rows_across: int = 8  # the same, if each element has a cache line to itself

    # Maps
    heavy_cost: int = 16  # of a body that is slow to compile twice, and needs the registers
    heavy_vectors: int = 4  # in one turn of such a body, whose instructions wait for each other
    skipped_cost: int = 64  # of a side of a `where` that is worth a look at every lane's test
    most_selects: int = 8  # of one statement, that are considered for that
    most_pieces: int = 4  # of a joined row, that each get a loop
    most_split_cost: int = 64  # of a body that is copied even for a piece shorter than a vector
    shortest_piece: int = 16  # elements, if a vector has more
    longest_joined_row: int = 256  # rows this short run on as one within a piece
    transposed_rows: int = 128  # of the block that is turned at a time
    transposed_columns: int = 256
    most_transposed: int = 4  # operands

    # Reductions
    columns_per_unit: int = 4096
    summed_in_a_row: int = 16  # terms of a float sum, before they join a compensated total
    rows_at_once: int = 8  # as many streams as a hardware prefetcher follows well
    band_bytes: int = 1 << 19  # of a matrix, that stay in the cache for a second reduction
    fewest_band_rows: int = 32  # each band leaves a row of partial results in memory
    fewest_searched_blocks: int = 8  # of an argmax, for it to find its position afterwards
    few_terms: int = 64  # a column this short keeps its total in registers

    # Contractions, in the terms of BLIS. The micro-kernel holds MR x NR results in registers, and
    # runs over packed blocks of MC x KC and KC x NC. NR follows from the processor.
    mr: int = 6
    narrow_mr: int = 8  # if the columns fill half of NR, or less
    kc: int = 512  # terms of four bytes; it also bounds the rounding error
    mc: int = 96  # these rows stay in the L2 cache beside the packed columns
    most_nc: int = 512
    kept_mc: int = 1056  # these do not, but are packed once for `kept_blocks` blocks of columns
    kept_blocks: int = 8
    product_tile_rows: int = 1024
    few_rows: int = 8  # with so few, an operand is streamed instead of packed, and these apply:
    few_rows_mr: int = 4
    streamed_kc: int = 16
    streamed_blocks: int = 12
    small_side: int = 32  # nor is anything packed for no more rows and terms than this
    fewest_dot_terms: int = 64  # from here on, a thin product is better as dot products
    thin_rows: int = 32  # the most that such a product has
    thin_rows_with_tables: int = 256  # the same, if four-bit weights are decoded by look-ups
    thin_block: int = 4  # its rows and its columns in registers
    decoding_cost: int = 16  # up to which a quantized operand is decoded by the product itself
    fewest_queries: int = 24  # and keys, for a softmax to be taken online
    query_tile: int = 256  # these share one look at the keys that they skip
    most_idle_share: int = 16  # more than one idle lane in this many is worth a narrow kernel

    # Prefetches
    prefetch_distance: int = 8192  # bytes: what memory delivers during a few requests
    followed_bytes: int = 20 << 20  # of arrays, up to which AMD's own prefetchers do better
    cached_points: int = 1 << 19  # with fewer, a loop's arrays stay in the cache between trips
    packing_distance: int = 4  # rows
    page_bytes: int = 4096
    most_prefetches: int = 32  # in one turn of a loop


@record
class CpuNest(Nest):
    tuning: CpuTuning
