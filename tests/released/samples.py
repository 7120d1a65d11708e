"""What a user may have kept from a release. `python -m tests.released.record` stores it."""

import importlib
import inspect
import itertools

import numpy as np

import tdsl

PUBLIC_MODULES = ("tdsl", "tdsl.linalg", "tdsl.schedule", "tdsl.onnx", "tdsl.pytorch")
MADE_BY_TDSL = ("DeviceTensor", "Model", "Op", "Program", "Tensor")  # users call no constructor
CHIP = "wormhole_n150"
# Exact in float32, of many magnitudes, and with a ragged edge of tiles on both axes.
X = ((np.arange(35 * 37) * 7919 % 509 - 254) / 2.0 ** (np.arange(35 * 37) % 5)).reshape(35, 37)
X = X.astype(np.float32)
MODEL = """<ir_version: 10, opset_import: ["" : 18]>
    small (float[N, 37] x, bool wanted) => (float[N, 37] y, float[N, 1] z) <float k = {0.5}> {
        scaled = Mul(x, k)
        y = LogSoftmax(scaled)
        axes = Constant<value_ints = [1]>()
        z = If(wanted) <
            then_branch = long () => (float[N, 1] a) { a = ReduceL2(x, axes) },
            else_branch = short () => (float[N, 1] b) { b = ReduceMax(x, axes) }>
    }"""


@tdsl.scalar
def clamp(x):
    return 0.0 if x < 0 else x


def shifted(x):
    return x + 0.5


class Layer:
    @tdsl.op
    def doubled(self, x):
        return x * 2


def values():
    """Those that can be compared with `==`."""
    memory = tdsl.Memory("l1", "width", (2, 1), "column_major")
    return {
        "spec": tdsl.TensorSpec((35, 37), "bfloat4_b", "tile", memory),
        "named extents": tdsl.TensorSpec(("batch", 3), "bfloat16"),
        "block float": tdsl.TensorSpec(32, "bfloat8_b", "tile").dtype,
        "preset": tdsl.Device.named(CHIP),
        "device": tdsl.Device("small", (3, 2), 1 << 19, dram_banks=2),
        "schedule": tdsl.Schedule((2, 1), (32, 64), 32, True, ["exp"]),
        "counts": tdsl.op(shifted).cache_info(),
        "work": tdsl.schedule.split_work((3, 2), 10),
    }


def ops():
    return {
        "function": tdsl.op(shifted, promotion="torch"),
        "method": Layer().doubled,
        "scalar": tdsl.op(clamp),
        "softmax": tdsl.op(tdsl.softmax),
        "norm": tdsl.op(tdsl.linalg.norm),
        "scheduled": tdsl.op(tdsl.abs, CHIP, schedule=tdsl.Schedule(grid=(2, 2)), fidelity="lofi"),
    }


def errors():
    mistakes = {
        "shape": lambda x: x @ x,
        "axis": lambda x: x.sum(2),
        "range": lambda x: x.astype(np.int8) + 300,
        "domain": lambda x: x.astype(int) ** x.astype(int),
        "bounds": lambda x: x[x.astype(int)],
    }
    caught = {}
    for name, mistake in mistakes.items():
        try:
            tdsl.op(mistake)(X)
        except tdsl.Error as error:
            caught[name] = error
    assert caught.keys() == mistakes.keys()
    return caught


def device_tensors():
    sharded = tdsl.Memory("l1", "block", (2, 2))
    floats = itertools.product(("float32", "bfloat16", "bfloat8_b", "bfloat4_b"), (None, sharded))
    tensors = {
        f"{dtype} {'sharded' if memory else 'tile'}": tdsl.to_device(X, CHIP, dtype, "tile", memory)
        for dtype, memory in floats
    }
    return tensors | {
        "rows": tdsl.to_device(X, CHIP, "bfloat16", "row_major"),
        "padded integers": tdsl.to_device(X[0], CHIP, "int32", pad_value=-1),
        "batch": tdsl.to_device(X.reshape(5, 7, 37)[:2], CHIP, "bfloat8_b"),
    }


def public_objects(module):
    namespace = importlib.import_module(module)
    return {name: getattr(namespace, name) for name in namespace.__all__}


def interface(module):
    """Each public name and member, with the name, kind and default of any parameters."""
    found = {}
    for name, value in public_objects(module).items():
        is_ours = callable(value) and value.__module__.startswith("tdsl")
        found[name] = _parameters(value) if is_ours and name not in MADE_BY_TDSL else None
        for key in dir(value) if is_ours and inspect.isclass(value) else ():
            member = getattr(value, key, None)
            is_storage = inspect.ismemberdescriptor(member)  # a slot
            if key[0] != "_" and not (is_storage or hasattr(Exception, key)):
                found[f"{name}.{key}"] = _parameters(member) if callable(member) else None
    return found


def _parameters(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # an exception class has none
        return None
    return [[each.name, each.kind.name, _default(each)] for each in parameters]


def _default(parameter):
    if parameter.default is parameter.empty:
        return None
    is_literal = isinstance(parameter.default, str | int | float | tuple | None)
    return repr(parameter.default) if is_literal else "..."
