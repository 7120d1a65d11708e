"""What every scheduling decision may consult."""

from __future__ import annotations

from dataclasses import field
from typing import Self

from tdsl.ir.device import Device, Processor
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.records import record
from tdsl.ir.specs import TensorSpec
from tdsl.schedule.options import Schedule


@record
class Tuning:
    """The figures behind a target's choices. Each target adds its own to those that all share."""

    # Below this many points any plan is quick, so small calls all share the general one.
    small_work: int = 1 << 15
    long_unit_cycles: int = 1 << 30  # a unit of work that takes more has to look for Ctrl-C
    short_axis: int = 8  # the longest that is unrolled into a vector, or reached by shuffles
    short_row: int = 8  # the same, for the innermost axis of a large array
    most_channels: int = 4  # the longest innermost axis of an intermediate that is specialized
    points_per_node: int = 80  # of the graph, that must gain if a short length is specialized
    quick_nodes: int = 64  # a graph of no more compiles quickly enough to be planned for exactly
    size_class: int = 512  # the ratio of the longest to the shortest extent that share a plan

    # Staging
    recompute_cost: int = 5  # a value that costs more is stored instead of being computed again
    largest_expression: int = 160  # LLVM's time grows faster than the size of a block
    long_window: int = 16  # terms, from which it pays to store the padded tensor under it
    most_held: int = 4  # temporaries that one inlined value may keep alive
    unrolled_terms: int = 4  # a reduction this short is written out, and fuses like arithmetic
    leaves_blanks: bool = False  # whether a buffer may start with no stage that fills it
    follows_operand_order: bool = False  # whether a result lies in memory as its operands do

    # Loops and branches
    most_repeats: int = 3  # of a trip's work, by the stages that its sums of floats become
    speculated_cost: int = 24  # of the two sides of a branch, up to which both run
    alternates_buffers: bool = True  # whether an array that a trip replaces swaps with the old one
    lifts_any_count: bool = True  # whether an axis can have a length that only the call knows
    has_routines: bool = False  # whether a kernel can hold a loop of the user's
    fewest_across: int = 16  # independent elements, for a large loop to go inside tiles of them

    # Fusion
    most_siblings: int = 4  # reductions that share one pass
    most_stages: int = 24  # in one kernel
    fuses_updates: bool = False  # whether a scatter may share a kernel
    overlaps_tiles: bool = False  # whether a stage may have a halo
    thin_product: int = 256  # a contraction with a side this short is limited by memory

    # Chunks. The thread count is not among these, because it may never change a result.
    enough_units: int = 4  # with fewer independent pieces of work, it pays to cut another way
    columns_per_unit: int = 1024
    fewest_chunked_terms: int = 1024
    most_chunks: int = 64
    chunk_multiple: int = 256  # whole vectors and whole blocks

    @classmethod
    def of(cls, context: Context) -> Self:
        """The context's record, as the type that a target's own code needs."""
        assert isinstance(context.tuning, cls)
        return context.tuning

    def fewest_units(self, device: Device) -> int:
        return self.enough_units


@record
class Context:
    sizes: Sizes
    device: Device
    processor: Processor
    tuning: Tuning
    schedule: Schedule = field(default_factory=Schedule)
    fidelity: str | None = None
    result_formats: tuple[TensorSpec, ...] = ()  # if the results are a device's pages
