"""An op's export, run on the simulator and checked against the host and against the plan."""

import ast
import pickle
import re
import subprocess
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

import tdsl

# What TT-Lang's functionality matrix lists for both its simulator and its compiler.
_MATH = """exp log sqrt rsqrt tanh sigmoid relu floor recip sin cos tan asin acos atan expm1 exp2
ceil sign gelu silu square trunc abs min max reduce_max reduce_sum"""
_TTL = """operation compute datamovement node copy make_dataflow_buffer_like Pipe PipeNet
block.broadcast block.fill block.transpose"""
SUPPORTED = {*_TTL.split(), *(f"math.{each}" for each in _MATH.split())}
_ALLOCATING = {"empty", "from_torch", "create_sharded_memory_config", "CoreGrid"}


class Simulator:
    def __init__(self, folder):
        command = [sys.executable, str(Path(__file__).with_name("simulator.py"))]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.folder, self.count = Path(folder), 0

    def close(self):
        self.process.communicate()

    def run(self, source, arrays, l1_bytes):
        self.count += 1
        path = self.folder / f"exported{self.count}.py"
        path.write_text(source, "utf-8")
        pickle.dump((str(path), arrays, l1_bytes), self.process.stdin)
        self.process.stdin.flush()
        reply = pickle.load(self.process.stdout)
        assert not isinstance(reply, str), f"{path}\n{reply}"
        return reply

    def check(self, function, *arrays, dtype="float32", device="wormhole_n150", **options):
        """`dtype` may be a list. With `plain`, the op is compiled for NumPy arrays."""
        dtypes = [dtype] * len(arrays) if isinstance(dtype, str) else dtype
        device = tdsl.Device.named(device) if isinstance(device, str) else device
        is_plain, memory = options.pop("plain", False), options.pop("memory", None)
        stored = [
            tdsl.to_device(x, device, dtype=each, layout="tile", memory=memory or tdsl.Memory())
            for x, each in zip(arrays, dtypes, strict=True)
        ]
        arrays = [each.numpy() for each in stored]
        op = tdsl.op(function, device=device, **options)
        program = op.compile(*(arrays if is_plain else stored))
        source = program.to_tt_lang()
        check_vocabulary(source)
        given = [(_padded(x), each) for x, each in zip(arrays, dtypes, strict=True)]
        results, events = self.run(source, given, device.l1_bytes - device.l1_reserved_bytes)
        # The simulator computes every format in float32.
        with np.errstate(all="ignore"):
            wanted = _host(function, [each.astype("float32") for each in arrays])
        for (got, name), expected, spec in zip(results, wanted, program.output_specs, strict=True):
            assert name.removeprefix("torch.") == spec.dtype.name
            got = got[tuple(map(slice, np.atleast_2d(expected).shape))].reshape(expected.shape)
            # Constants in 16-bit arithmetic are rounded.
            tolerance = 2e-4 if {*dtypes} == {"float32"} else 2e-2
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(got, expected, tolerance, tolerance * scale + 2e-5)
        return Run(program, [each.shape for each in arrays], source, events)


def _host(function, arrays):
    results = tdsl.op(function)(*arrays)
    results = results if isinstance(results, tuple) else (results,)
    return [np.asarray(each, "float32") for each in results]


def _padded(array):
    """To whole tiles, with numbers that would spoil any result that they reached."""
    array = np.atleast_2d(array).astype("float32")
    shape = (*array.shape[:-2], *(-(-n // 32) * 32 for n in array.shape[-2:]))
    padded = np.random.default_rng(0).choice(np.float32([0, 1e4, -1e4]), shape)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def check_vocabulary(source):
    """It computes only in kernels, and its heading names whatever TT-Lang's compiler lacks."""
    tree, heading = ast.parse(source), source.partition("import")[0]
    imported = {
        x.name for node in ast.walk(tree) if isinstance(node, ast.Import) for x in node.names
    }
    assert imported <= {"ttl", "ttnn", "torch", "base64", "zlib"}
    for function in (each for each in tree.body if isinstance(each, ast.FunctionDef)):
        nodes = list(ast.walk(function))
        called = {ast.unparse(each.func) for each in nodes if isinstance(each, ast.Call)}
        used = {each[4:] for each in called if re.fullmatch(r"ttl\.[\w.]+", each)}
        assert used <= SUPPORTED | {x for x in ("block.squeeze", "block.where") if x in heading}
        assert {each[5:] for each in called if each.startswith("ttnn.")} <= _ALLOCATING
        if function.decorator_list:
            assert not any(each.startswith(("torch.", "ttnn.")) for each in called)
            assert not any(isinstance(each, ast.IfExp | ast.Lambda | ast.While) for each in nodes)


@dataclass
class Run:
    program: object
    shapes: list  # of the arguments
    source: str
    events: list

    def launches(self):
        """The events of each kernel."""
        found, previous = [], None
        for event in self.events:
            found += [[]] * (event[0] == "operation_start" and previous != "operation_start")
            found[-1].append(event)
            previous = event[0]
        return found

    def tiles(self):
        """That moved, by tensor and direction."""
        counts = Counter()
        for name, _, data in self.events:
            if name == "copy_end" and "tensor" in data:
                counts[data["tensor"], data["direction"]] += data["tiles"]
        return counts

    def check_bytes(self):
        """The bytes that each kernel copies of each matrix of whole tiles are the plan's."""
        program = self.program
        shapes = dict(
            zip(re.findall(r"^    (\w+): \w+, \(", self.source, re.M), self.shapes, strict=True)
        )
        planned, traced = Counter(), Counter()
        for each in (x for kernel in program.estimate().kernels for x in kernel.traffic):
            planned[each.tensor if each.tensor in shapes else "others", each.is_write] += each.bytes
        tile_bytes = self.tile_bytes()
        for (name, direction), tiles in self.tiles().items():
            traced[name if name in shapes else "others", direction == "write"] += (
                tiles * tile_bytes[name]
            )
        whole = [name for name, shape in shapes.items() if _is_whole(shape)]
        assert {x: traced[x, False] for x in whole} == {x: planned[x, False] for x in whole}
        return sum(traced.values()), sum(planned.values())

    def tile_bytes(self):
        found = re.findall(
            r"^    (\w+)(?:: | = ttnn.empty\(\s*\([\d, ]*\),\s*ttnn\.)(\w+),", self.source, re.M
        )
        sizes = {name: tdsl.TensorSpec((32, 32), dtype, "tile").nbytes for name, dtype in found}
        return defaultdict(lambda: 2048, sizes)  # masks are bfloat16

    @property
    def departs(self):
        return (
            "Unlike in the plan" in self.source.replace("\n    # ", " ") or "_stack" in self.source
        )

    def piped(self):
        return sum(data["tiles"] for name, _, data in self.events if name == "pipe_recv")

    def written_by_core(self, number):
        heights = re.findall(r"@ttl.operation\(grid=\(\d+, (\d+)\)", self.source)
        counts = defaultdict(int)
        for name, thread, data in self.launches()[number]:
            if name == "copy_end" and data.get("direction") == "write":
                node = int(re.search(r"\d+", thread)[0])
                counts[divmod(node, int(heights[number]))] += data["tiles"]
        return dict(counts)


def _is_whole(shape):
    return len(shape) > 1 and shape[-1] % 32 == shape[-2] % 32 == 0


def normal(*shape, seed=0):
    """Numbers that bfloat16 holds exactly."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, "float32")
    return np.asarray(values).astype(ml_dtypes.bfloat16).astype("float32")
