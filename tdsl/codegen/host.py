"""Records of processors: this machine's own, and others that code can be generated for."""

from __future__ import annotations

import ctypes
import os
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from tdsl.ir.device import Processor
from tdsl.ir.errors import OptionError

X86_64, AARCH64 = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"

_SSE4 = "sse2 ssse3 sse4.1 sse4.2"
_AVX2 = f"{_SSE4} avx avx2 fma f16c bmi bmi2"
_AVX512 = f"{_AVX2} avx512f avx512vl avx512bw avx512dq"
# By architecture and LLVM's name for the CPU, the features that the generated code depends on.
_FEATURES = {
    "x86_64": {
        "x86-64": "sse2",
        "x86-64-v2": _SSE4,
        "x86-64-v3": _AVX2,
        "x86-64-v4": _AVX512,
        "nehalem": _SSE4,
        "sandybridge": f"{_SSE4} avx",
        "haswell": _AVX2,
        "skylake": _AVX2,
        "znver2": _AVX2,
        "znver3": _AVX2,
        "alderlake": f"{_AVX2} avxvnni",
        "skylake-avx512": _AVX512,
        "icelake-server": f"{_AVX512} avx512vnni",
        "znver4": f"{_AVX512} avx512vnni",
    },
    "aarch64": {
        "generic": "neon",
        "apple-m1": "neon dotprod",
        "neoverse-n1": "neon dotprod",
        "neoverse-v2": "neon dotprod i8mm",
    },
}


def processor_for(triple: str, name: str) -> Processor:
    """The record of a well-known CPU, such as `processor_for(X86_64, "haswell")`."""
    known = _FEATURES.get(architecture(triple), {})
    if name not in known:
        raise OptionError(f"unknown CPU {name!r} for {triple}; choose from {', '.join(known)}")
    return _describe(triple, name, dict.fromkeys(known[name].split(), True))


def host_processor() -> Processor:
    """This machine's CPU, or the lesser one that the environment variable TDSL_CPU names."""
    return _host_as(os.environ.get("TDSL_CPU", ""))


def architecture(triple: str) -> str:
    return triple.partition("-")[0].replace("arm64", "aarch64")


@cache
def _host_as(name: str) -> Processor:
    triple = llvm.get_process_triple()
    host = _describe(triple, llvm.get_host_cpu_name(), llvm.get_host_cpu_features())
    chosen = processor_for(triple, name) if name else host
    if name:
        wanted = _FEATURES[architecture(triple)][name].split()
        if missing := [feature for feature in wanted if not host.has(feature)]:
            raise OptionError(f"TDSL_CPU={name} needs {', '.join(missing)}, which this CPU lacks")
    sizes = _cache_sizes()
    return replace(
        chosen,
        l1_cache_bytes=sizes.get(1) or chosen.l1_cache_bytes,
        l2_cache_bytes=sizes.get(2) or chosen.l2_cache_bytes,
    )


def _describe(triple: str, name: str, features: dict[str, bool]) -> Processor:
    has = {feature for feature, present in features.items() if present}
    if architecture(triple) == "aarch64":
        has.update(["neon", "dotprod"] if name.startswith("apple-m") else ["neon"])
    if "avx2" in has:
        # LLVM otherwise unrolls a masked gather into one branch for each lane.
        has.add("fast-gather")
    if name.startswith("znver"):  # their microcode takes longer than a load for each lane
        has |= {"prefer-no-gather", "prefer-no-scatter"}
    flags = ",".join("-+"[each in has] + each for each in sorted(has | set(features)))
    is_avx512 = has.issuperset(_AVX512.split())
    return Processor(
        triple,
        name,
        flags,
        vector_bytes=64 if is_avx512 else 32 if "avx" in has else 16,
        vector_registers=32 if is_avx512 or "neon" in has else 16,
        has_fma="fma" in has or "neon" in has,
        has_masked_memory="avx" in has,
    )


def _cache_sizes() -> dict[int, int]:
    """Bytes of data cache at each level, as far as the operating system tells."""
    if sys.platform == "darwin":
        return {1: _sysctl(b"hw.l1dcachesize"), 2: _sysctl(b"hw.l2cachesize")}
    sizes = {}
    for entry in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            kind, level, size = ((entry / name).read_text() for name in ("type", "level", "size"))
            if kind.strip() != "Instruction":
                sizes[int(level)] = int(size.strip().removesuffix("K")) << 10
        except (OSError, ValueError):
            continue  # virtual machines leave entries out
    return sizes


def _sysctl(name: bytes) -> int:
    value, size = ctypes.c_int64(0), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(value), ctypes.byref(size), None, 0)
    return value.value
