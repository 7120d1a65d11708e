"""From LLVM text to an object file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tdsl.ir.device import Processor

# A line that starts another module in the same text, to be linked into the first and inlined.
LINKED_MODULE = "\n; ---- linked module ----\n"
# The attribute of a function that LLVM's scalar passes are to run on.
OPTIMIZED = ' "tdsl-optimize"'


def compile_object(text: str, processor: Processor, optimize: bool = True) -> bytes:
    """An ELF object. Without `optimize` it is made several times sooner, and runs slower."""
    machine = _shared_machine(processor, optimize)
    if not optimize:  # or LLVM may fold the load of one float into a blend, which reads 16 bytes
        text = re.sub(r"= load (?=float,|double,)", "= load volatile ", text)
    with _parsed(text, machine) as module:
        return bytes(machine.emit_object(module))


def assembly(text: str, processor: Processor) -> str:
    """The code of `compile_object`, to read."""
    machine = _shared_machine(processor, True)
    with _parsed(text, machine) as module:
        return str(machine.emit_assembly(module))


@contextmanager
def _parsed(text: str, machine: Any) -> Iterator[Any]:
    """The module, in a context of its own so that its types and constants are freed with it."""
    first, *others = text.split(LINKED_MODULE)
    with llvm.create_context() as context, llvm.parse_assembly(first, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()  # the back end would end the process instead of raising
        if others:
            _link_and_inline(module, others, context, machine)
        elif OPTIMIZED in first:
            _simplify(module, machine)
        yield module


def _simplify(module: Any, machine: Any) -> None:
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    for function in module.functions:
        if any(OPTIMIZED[1:].encode() in each for each in function.attributes):
            with llvm.create_pass_builder(machine, tuning) as passes:
                passes.getFunctionPassManager().run(function, passes)


def _link_and_inline(module: Any, texts: list[str], context: Any, machine: Any) -> None:
    own = (*module.functions, *module.global_variables)
    exported = {each.name for each in own if not each.is_declaration}
    for text in texts:
        other = llvm.parse_assembly(text, context)
        other.triple, other.data_layout = module.triple, module.data_layout
        module.link_in(other)
    for each in (*module.functions, *module.global_variables):
        if not each.is_declaration and each.name not in exported and each.name[:5] != "llvm.":
            each.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    with llvm.create_pass_builder(machine, tuning) as passes:
        passes.getModulePassManager().run(module, passes)


@cache
def _shared_machine(processor: Processor, optimize: bool) -> Any:
    """Threads may share one, because llvmlite lets one call into LLVM at a time."""
    name, features = processor.name, processor.features
    if name.startswith("znver"):
        # The model of these adds a second scheduling pass: a tenth more time, for no faster code.
        name = "x86-64-v4" if processor.vector_bytes == 64 else "x86-64-v3"
    if processor.has("sse4a"):
        features += ",-sse4a"  # LLVM takes `insertq` for a cheap shuffle, and it can cost 100 ns
    if processor.has("sse2"):
        features += ",-idivq-to-divl"  # or each division becomes four blocks, to save a few cycles
    return _new_machine(processor.triple, name, features, 2 if optimize else 0)


def _new_machine(triple: str, name: str, features: str, level: int) -> Any:
    _initialize(triple == llvm.get_process_triple())
    if "windows" in triple or "apple" in triple:
        triple += "-elf"  # their calling conventions, in the one format that the linker reads
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(name, features, level, reloc="pic", codemodel="small")


@cache
def _initialize(only_native: bool) -> None:
    """Setting up every target would be a good part of a first call that finds its code on disk."""
    if only_native:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
