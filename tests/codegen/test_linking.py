"""Objects for every operating system link wherever their outside symbols are, and load safely."""

import ctypes
import math
import struct
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tdsl
from tdsl.codegen.host import architecture, host_processor, processor_for
from tdsl.codegen.linker import ObjectFile
from tdsl.codegen.loader import load_object
from tdsl.codegen.machine import compile_object
from tdsl.pipeline import Compilation
from tdsl.runtime.cpu.executor import CpuExecutor
from tdsl.runtime.frame import lay_out
from tdsl.runtime.native import compile_runtime, interfaces

PROCESSORS = {
    "macos-arm": processor_for("arm64-apple-darwin24.0.0", "apple-m1"),
    "macos-x86": processor_for("x86_64-apple-darwin24.0.0", "haswell"),
    "windows": processor_for("x86_64-pc-windows-msvc", "haswell"),
    "linux-arm": processor_for("aarch64-unknown-linux-gnu", "generic"),
}
BASE, FAR = 0x1_0000_0000, 0x7F00_0000_0000
DATA = {*interfaces._OBJECTS, "default_allocator"}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's own limits")


@tdsl.scalar
def factorial(x):
    return math.gamma(x + 1)


def built(kind, processor):
    """An object, and some of the names that it must reach."""
    if kind == "runtime":
        return compile_runtime(processor), {"tdsl_Py_IncRef", "tdsl_ndarray", "tdsl_yield"}
    op = tdsl.op(lambda x, y: factorial(x) if kind == "scalar" else np.exp(x) % np.fmod(y, 3))
    with mock.patch.object(CpuExecutor, "processor", lambda self: processor):
        recording, context, _ = op._dispatcher.record([np.ones(99), 2.5])
    compilation = Compilation(recording.traced.graph, context)
    if kind == "driver":
        loops, context = compilation.after("loops")
        leaves = recording.signature.leaves
        _, text = lay_out(leaves, compilation.graph, loops, context.sizes, is_remote=False)
        return compile_object(text, processor, optimize=False), set()
    called = "tgamma" if kind == "scalar" else "fmod"
    return compile_object(compilation.text("llvm"), processor), {called}


def jumps_in(image, is_arm):
    """Where each call leads, by decoding it and the jump that it lands on."""
    if is_arm:
        words = np.frombuffer(image[: len(image) // 4 * 4], "<i4")
        calls = []
        for at in np.flatnonzero(words >> 26 & 31 == 5):  # b and bl
            calls.append(4 * (at + (int(words[at]) + (1 << 25)) % (1 << 26) - (1 << 25)))
        jump = struct.pack("<II", 0x58000050, 0xD61F0200)  # ldr x16, 8; br x16
    else:
        starts = [at for at in range(len(image) - 5) if image[at] in (0xE8, 0xE9)]
        calls = [at + 5 + struct.unpack_from("<i", image, at + 1)[0] for at in starts]
        jump = b"\xff\x25\x02\0\0\0"  # jmp [rip + 2]
    landings = [at for at in calls if at >= 0 and image[at : at + len(jump)] == jump]
    return {struct.unpack_from("<Q", image, at + 8)[0] for at in landings}


@pytest.mark.parametrize("kind", ["runtime", "driver", "kernel", "scalar"])
@pytest.mark.parametrize("system", PROCESSORS)
def test_each_kind_of_object_links_to_symbols_terabytes_away(system, kind):
    code, needed = built(kind, PROCESSORS[system])
    far = {}
    linked = ObjectFile(code, 16 << 10)
    image = linked.image(BASE, lambda name: far.setdefault(name, FAR + (len(far) << 33)))
    assert needed <= far.keys()
    assert all(BASE <= at < BASE + linked.size for at in linked.exports(BASE).values())
    data = {far[name] for name in far if name.removeprefix("tdsl_") in DATA}
    assert jumps_in(image, "arm" in system) == set(far.values()) - data
    assert all(struct.pack("<Q", address) in image[linked.fixed_bytes :] for address in data)


@pytest.mark.skipif(sys.platform == "win32", reason="macOS passes arguments as Linux does")
def test_code_for_macos_runs_where_the_calling_convention_is_the_same():
    triple = f"{architecture(host_processor().triple)}-apple-darwin24.0.0"
    with mock.patch.object(
        CpuExecutor, "processor", lambda _: replace(host_processor(), triple=triple)
    ):
        x = np.linspace(0.5, 9, 77)
        got = tdsl.op(lambda x: factorial(x) + np.fmod(np.exp(x), 3))(x)
    np.testing.assert_allclose(got, [math.gamma(v + 1) + math.exp(v) % 3 for v in x], 1e-9)


def test_a_frame_of_many_pages():
    """Windows wants each page of a stack touched in turn, by a function of its own."""
    body = "%p = alloca [99999 x i8]\nstore volatile i32 7, ptr %p\n%v = load volatile i32, ptr %p"
    loaded = load_object(
        compile_object(f"define i32 @f() {{\n{body}\nret i32 %v}}", host_processor())
    )
    assert ctypes.CFUNCTYPE(ctypes.c_int32)(loaded.address("f"))() == 7


def test_a_missing_symbol_is_an_error():
    text = "declare void @absent()\ndefine void @f() {\ncall void @absent()\nret void\n}"
    with pytest.raises(tdsl.DeviceError, match="calls absent"):
        load_object(compile_object(text, host_processor()))


@on_linux
def test_thousands_of_objects_take_few_mappings_and_their_pages_are_reused():
    def mappings():
        with open("/proc/self/maps") as listing:
            return len(listing.readlines())

    code = compile_object("define i64 @f() {\nret i64 7\n}", host_processor())
    before, loaded = mappings(), [load_object(code) for _ in range(3000)]
    assert mappings() < before + 50
    used = {each.address("f") for each in loaded}
    loaded.clear()
    assert load_object(code).address("f") in used


@on_linux
def test_running_out_of_mappings_is_a_memory_error(run_script):
    if int(Path("/proc/sys/vm/max_map_count").read_text()) > 1 << 20:
        pytest.skip("too many mappings to use up")
    source = """
        import ctypes, mmap
        from tdsl.codegen import host, loader, machine
        code = machine.compile_object("@v = global i64 1", host.host_processor())
        held = [loader.load_object(code)]
        limit = int(open("/proc/sys/vm/max_map_count").read())
        pages = mmap.mmap(-1, 2 * limit * mmap.PAGESIZE, mmap.MAP_PRIVATE, 0)
        start, size = np.frombuffer(pages, np.uint8).ctypes.data, ctypes.c_size_t(mmap.PAGESIZE)
        protect = ctypes.CDLL(None).mprotect
        for page in range(limit):
            if protect(ctypes.c_size_t(start + 2 * page * mmap.PAGESIZE), size, mmap.PROT_READ):
                break
        try:
            held += [loader.load_object(code) for _ in range(9)]
        except MemoryError:
            pages.close()
            print("MemoryError")
        assert tdsl.op(lambda x: x + 1)(np.ones(3))[0] == 2
    """
    assert run_script(source).strip() == "MemoryError"


@on_linux
def test_forbidden_executable_memory_is_a_device_error(run_script):
    source = """
        import ctypes
        if ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))):  # PR_SET_MDWE
            raise SystemExit(print("unsupported"))
        try:
            tdsl.op(lambda x: x + 1)(np.ones(3))
        except tdsl.DeviceError as error:
            print(error)
    """
    if (printed := run_script(source).strip()) == "unsupported":
        pytest.skip("this kernel cannot forbid it")
    assert "may not make executable memory" in printed
