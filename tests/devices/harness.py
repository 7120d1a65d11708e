"""Random devices, storage and schedules, and a run that watches each core on its own."""

import ctypes
import itertools
import random
from dataclasses import replace

import numpy as np

import tdsl
from tdsl.codegen.builder import linker_name
from tdsl.codegen.functions import emit_functions
from tdsl.codegen.loader import load_object
from tdsl.codegen.machine import compile_object
from tdsl.ir.dtypes import INT64
from tdsl.ir.expr.algebra import load
from tdsl.ir.expr.expression import TRUE, buffer, lane
from tdsl.ir.loops.statements import If, Launch, Move, Store
from tdsl.ir.loops.walk import defined_by, rewritten
from tdsl.ir.specs import l1_bytes_of
from tests.fuzz.programs import Invalid
from tests.fuzz.runner import compare

WORMHOLE = "wormhole_n150"
PRESETS = ["grayskull_e150", WORMHOLE, "wormhole_n300", "blackhole_p150"]
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_POISON, _FENCE = 0xA5, 4096
TALLY = buffer("tally", INT64)


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def integers(*shape, dtype="float32"):
    """Small whole numbers, so that any order of summation gives the same bits."""
    return np.random.default_rng(sum(shape)).integers(-9, 10, shape).astype(dtype)


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, "float32")


def tiled(*shape, dtype="float32", memory=None):
    return tdsl.TensorSpec(shape, dtype, "tile", memory)


def compiled(function, *specs, device=WORMHOLE, **options):
    return tdsl.op(function, device=device, **options).compile(*specs)


def poisoned(array, device, **options):
    """On the device, with the worst that its padding could hold."""
    array = np.asarray(array)
    return tdsl.to_device(
        array, device, pad_value=np.nan if array.dtype.kind in "fV" else 99, **options
    )


class Setting:
    """A device, and ways to store tensors and to schedule ops on it, all drawn from one seed."""

    def __init__(self, seed, chips=1):
        self.random = draw = random.Random(seed)
        grid = draw.randint(1, 4), draw.randint(1, 4)
        toy = tdsl.Device("toy", grid, draw.choice([128, 256, 1024]) * 1024)
        self.device = tdsl.Device.named(draw.choice([*PRESETS, *[toy] * 4]))
        if chips > 1:
            # So slow a chip, and so fast a link, that even small programs are shared out.
            slow = replace(self.device, clock_ghz=1e-4, launch_seconds=1e-9)
            self.device = tdsl.Mesh(slow, (1, chips), hop_seconds=1e-9)
        self.schedule = draw.choice([None, self._schedule()])

    def _grid(self):
        return tuple(self.random.randint(1, n) for n in self.device.grid)

    def _schedule(self):
        choose = self.random.choice
        return tdsl.Schedule(
            grid=choose([None, self._grid()]),
            block=choose([None, (choose([32, 64]), choose([32, 64, 96]))]),
            depth=choose([None, 32, 64, 96]),
            row_wise=choose([False, True]),
            fuse=choose([True, True, False]),
        )

    def store(self, array):
        choose = self.random.choice
        orientation = choose(["row_major", "column_major"])
        sharded = tdsl.Memory("l1", choose(["height", "width", "block"]), self._grid(), orientation)
        memory = choose([tdsl.Memory(), tdsl.Memory("l1"), sharded, sharded])
        layout = choose(["tile", "tile", "tile", "row_major"])
        return poisoned(array, self.device, layout=layout, memory=memory)

    def op(self, function):
        return tdsl.op(function, device=self.device, schedule=self.schedule)


def check_plan(program, device, tensors):
    """The work covers each unit once, on real cores, and everything fits L1."""
    specs = [*(each.spec for each in tensors), *program.output_specs]
    resident = sum(l1_bytes_of(spec, device) for spec in specs)
    plan, _ = program._plan()
    for kernel, planned in zip(program.kernels, plan.kernels, strict=True):
        units = sorted(unit for share in kernel.work.values() for unit in share)
        blocks = np.prod([-(-n // tile) for n, tile in zip(kernel.shape, kernel.tile, strict=True)])
        assert units == list(range(int(blocks)))
        assert all(x < device.grid[0] and y < device.grid[1] for x, y in kernel.work)
        taken = sorted(planned.addresses.values(), key=lambda each: each.start)
        assert all(a.stop <= b.start for a, b in itertools.pairwise(taken))
        room = device.l1_bytes - device.l1_reserved_bytes - resident
        starts, stops = [*(x.start for x in taken), room], [0, *(x.stop for x in taken)]
        assert stops[-1] <= room
        assert kernel.local_bytes <= max(a - b for a, b in zip(starts, stops, strict=True))
        for transfer in (each for s in planned.choice.streams for each in s.step.transfers):
            if not transfer.in_dram and transfer.access.buffer in planned.addresses:
                assert len(planned.addresses[transfer.access.buffer]) >= l1_bytes_of(
                    transfer.spec, device
                )
    for each in {x for planned in plan.kernels for x in planned.addresses}:
        users = [
            k
            for k, x in enumerate(plan.kernels)
            if any(each is a.buffer for s in x.group.members for a in s.accesses)
        ]
        assert len({x.addresses[each] for x in plan.kernels[users[0] : users[-1] + 1]}) == 1


def check_program(program, seed, chips=1):
    """Whether a fuzzer's program could be laid out; if so, it agrees with NumPy."""
    setting = Setting(seed, chips)
    try:
        expected = program.expected()
        tensors = [setting.store(each) for each in program.arrays()]
        op = setting.op(program.function())
        results = op(*tensors, **program.numbers)
    except Invalid:
        return False
    except tdsl.ScheduleError as error:
        assert "L1" in str(error)
        return False
    for tensor, (_, wanted, tolerance) in zip([*results, *tensors], expected, strict=True):
        compare(tensor.numpy(), wanted, tolerance)
    built = op.compile(*tensors, **program.numbers)
    assert built.output_specs == tuple(each.spec for each in results)
    assert built.estimate().seconds >= 0
    check_plan(built, setting.device, tensors)
    return True


def run_alone(program, tensors, change):
    """Run each launch on this thread, in just the planned scratch, which is fenced on both sides.

    `change` gives the body to run instead of a function's, and may use the buffer `TALLY`. This
    yields each kernel, its launch, and a function that runs it with an array for `TALLY`.
    """
    loops, context = program._compilation.after("loops")
    memory = {
        a: np.frombuffer(t.tobytes(), "u1").copy()
        for a, t in zip(loops.arguments, tensors, strict=True)
    }
    memory |= {x.buffer: _aligned(x.shape[0].value * x.buffer.dtype.bytes) for x in loops.results}
    memory |= dict(loops.constants)
    for temporary in loops.temporaries:
        memory |= dict.fromkeys(temporary.buffers, _aligned(temporary.bytes.value))
    launches = [step for step in loops.steps if isinstance(step, Launch)]
    for launch, kernel in zip(launches, program._plan()[0].kernels, strict=True):
        own = launch.function
        body, parameters = tuple(change(own.body)), (*own.parameters, TALLY)
        function = replace(own, parameters=parameters, body=body, polls=False)  # no runtime is here
        text = emit_functions([function], context.processor)
        code = load_object(compile_object(text, context.processor))
        size = launch.scratch_bytes.value
        assert size <= kernel.choice.bytes * len(kernel.choice.split.work())

        def run(tally, launch=launch, code=code, size=size):
            given = [*map(memory.__getitem__, launch.arguments), tally]
            arguments = np.array([each.ctypes.data for each in given], np.uint64)
            fenced, name = _aligned(size + 2 * _FENCE), linker_name(launch.function.name)
            _KERNEL(code.address(name))(
                arguments.ctypes.data, 0, launch.units.value, fenced.ctypes.data + _FENCE
            )
            assert (fenced[:_FENCE] == _POISON).all() and (fenced[-_FENCE:] == _POISON).all()

        yield kernel, launch, run


def writers(program, tensors):
    """For each core, which elements of the one result's pages it wrote."""
    (result,) = program._compilation.after("loops")[0].results
    length, wrote = result.shape[0].value, {}

    def mark(body):
        names = defined_by(body)
        (core,) = (each for each in names if each.name == "core")

        def marked(statement):
            if not (isinstance(statement, Store) and statement.buffer is result.buffer):
                return statement
            offset = core * length + statement.offset
            more = load(TALLY, offset, statement.mask) + 1
            return If(TRUE, (statement, Store(TALLY, offset, more, statement.mask)))

        return rewritten(body, list, marked)

    for kernel, launch, run in run_alone(program, tensors, mark):
        work = kernel.choice.split.work()
        run(tally := np.zeros((len(work), length), np.int64))
        if result.buffer in launch.arguments:
            wrote = dict(zip(work, tally > 0, strict=True))
    return wrote


def moves(program, tensors):
    """Each kernel, with what its stores really copy, by kind of move, tensor and memory."""
    keys = {}

    def count(body):
        def counted(move):
            if not isinstance(move, Move):
                return move
            slot = 32 * keys.setdefault((move.kind, move.tensor, move.memory), len(keys))

            def tallied(store):
                if not isinstance(store, Store):
                    return store
                # A block float is held decoded, so a read of one counts its elements.
                size = store.buffer.dtype.bytes if move.kind == "write" else 1
                offset = slot + lane(max(store.offset.width, store.value.width))
                more = load(TALLY, offset, store.mask) + size
                return If(TRUE, (store, Store(TALLY, offset, more, store.mask)))

            return replace(move, body=tuple(rewritten(move.body, list, tallied)))

        return rewritten(body, list, counted)

    for kernel, _, run in run_alone(program, tensors, count):
        run(tally := np.zeros((len(keys), 32), np.int64))
        yield kernel, {key: int(tally[slot].sum()) for key, slot in keys.items()}
        keys.clear()


def _aligned(size):
    block = np.full(size + 64, _POISON, np.uint8)
    return block[-block.ctypes.data % 64 :][:size]
