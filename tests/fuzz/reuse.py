"""LLVM takes half of a campaign's time, mostly on kernels that an earlier program had too."""

import hashlib
import re
from unittest import mock

from tdsl.codegen.loader import load_object
from tdsl.codegen.machine import LINKED_MODULE, OPTIMIZED, compile_object

_KERNEL = re.compile(r"define (?:internal )?void @(kernel\d+)[(.]")
_INCIDENTAL = re.compile(r"; .*|@kernel\d+")  # comments, and the kernel's own name
_NAME = re.compile(r'(?:%|\n(?=\S+:))("[^"]*"|[\w.$-]+)')
_SIGNATURE = "(ptr %arguments, i64 %first, i64 %stop, ptr %scratch)"


def _key(text):
    numbers = {}
    pieces = _NAME.split(_INCIDENTAL.sub("", text))
    pieces[1::2] = [f"%{numbers.setdefault(name, len(numbers))}" for name in pieces[1::2]]
    return hashlib.sha256("".join(pieces).encode()).digest()


def _call_of(name, address):
    call = f"call void inttoptr (i64 {address} to ptr){_SIGNATURE}"
    return f"define void @{name}{_SIGNATURE} nounwind {{\n{call}\nret void\n}}"


def reusing_kernels(optimize):
    """A kernel that differs from an earlier one only in its names calls that one's machine code."""
    known = {}  # for each key, an address and the object that keeps it valid

    def compiled(text, processor):
        if LINKED_MODULE in text:
            return compile_object(text, processor)
        kernels, kept, new = {}, [], {}
        for definition in re.split(r"\n\n(?=define |declare |@)", text):
            found = _KERNEL.match(definition)
            (kernels.setdefault(found[1], []) if found else kept).append(definition)
        for name, definitions in kernels.items():
            if (key := (_key("\n".join(definitions)), processor)) in known:
                kept.append(_call_of(name, known[key][0]))
            else:
                kept += definitions
                new[key] = name
        text = "\n".join(kept) if optimize else "\n".join(kept).replace(OPTIMIZED, "")
        code = compile_object(text, processor, optimize)
        loaded = load_object(code)
        known.update({key: (loaded.address(name), loaded) for key, name in new.items()})
        return code

    return mock.patch("tdsl.runtime.cpu.executor.compile_object", compiled)
