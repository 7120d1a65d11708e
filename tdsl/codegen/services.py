"""All that generated code knows of the runtime: one record for each call, and its functions."""

from __future__ import annotations

from collections.abc import Iterable

from tdsl.codegen.builder import Builder, Value
from tdsl.ir.loops.statements import Call, Fail, Statement, walk

# The first words of the record, which the runtime may follow with its own.
RUN_FIELDS = (
    "services",  # the address of the functions below
    "bindings",  # the address of a word for each kernel, and then for each constant
    "is_stopped",  # the driver returns once this is set
    "scratch",  # of the calling thread
    "direct_work",  # the driver may call a kernel of less work than this itself
)
# Each takes the record, then these words, and returns a word.
SERVICES = {
    "reserve": ("bytes", "scratch_bytes", "work"),  # gives the memory of the temporaries
    "launch": ("block", "number"),  # launches are numbered as they are written
    "allocate": ("slot", "bytes", "keeps"),
    "poll": ("unit",),  # gives whether to stop
    "fail": ("unit", "number", "first", "second", "third"),
    "call": ("number", "words"),
    "read": ("address", "bytes", "word"),  # these two only where the driver cannot reach the memory
    "write": ("address", "bytes", "word"),
}
# What the runtime may pass on to Python.
REQUESTS = (*SERVICES, "no_memory", "mark_time")
LARGEST_BLOCK = 1 << 56
# The words of a launch's block. The arguments follow, so a kernel finds the record before them.
BLOCK_FIELDS = ("function", "units", "work", "scratch_bytes", "run")


def numbered(bodies: Iterable[Iterable[Statement]]) -> dict[Fail | Call, int]:
    """The numbers by which generated code names what only Python can do."""
    found = (each for body in bodies for each in walk(body) if isinstance(each, Fail | Call))
    return {each: number for number, each in enumerate(dict.fromkeys(found))}


def word_at(builder: Builder, pointer: Value, slot: int, element: str = "i64") -> Value:
    """The address is written beside its use, where LLVM's quick mode folds it into the load."""
    address = builder.instruction("ptr", 1, f"getelementptr i64, {pointer}, i64 {slot}")
    return builder.instruction(element, 1, f"load {element}, {address}")


def run_field(builder: Builder, run: Value, name: str, element: str = "i64") -> Value:
    return word_at(builder, run, RUN_FIELDS.index(name), element)


def service_address(builder: Builder, run: Value, name: str) -> Value:
    table = run_field(builder, run, "services", "ptr")
    return word_at(builder, table, list(SERVICES).index(name), "ptr")
