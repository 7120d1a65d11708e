"""The whole module: an operation for each kernel, and a `run` that allocates and launches."""

from __future__ import annotations

import base64
import textwrap
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tdsl.ir.device import Device
from tdsl.ir.errors import ScheduleError
from tdsl.ir.expr.expression import ZERO, Expr
from tdsl.ir.specs import TILE, Memory, TensorSpec, l1_bytes_of
from tdsl.ir.stages.program import Fused
from tdsl.schedule.context import Context
from tdsl.schedule.plan import Plan
from tdsl.schedule.targets import target_for
from tdsl.schedule.tiled.planning import TiledKernel
from tdsl.tt_lang.blocks import Blocks
from tdsl.tt_lang.buffers import Masks
from tdsl.tt_lang.expressions import format_number
from tdsl.tt_lang.layouts import Links, Tiled
from tdsl.tt_lang.operations import fitted, format_operation, parameters
from tdsl.tt_lang.restacking import restacked
from tdsl.tt_lang.source import WIDTH, Names, call, comment, indented, mentions
from tdsl.tt_lang.steps import Launch, Translator, refusal
from tdsl.tt_lang.tensors import FORMATS, Tensor
from tdsl.tt_lang.threads import Threads

_MOST_LITERALS = 64  # a larger constant is compressed

_EXCEPTIONS = {
    "ttl.block.squeeze": "drops the leading axes of a block",
    "ttl.block.where": "selects from a tensor that may hold NaN",
}

# The module has those of these that it calls.
_HELPERS = {
    "decoded": """
def decoded(text):
    data = bytearray(zlib.decompress(base64.b64decode(text)))
    return torch.frombuffer(data, dtype=torch.float32)
""",
    "tiled": '''
def tiled(planes, dtype, device):
    """A stack of matrices as one, with each padded to whole tiles."""
    height, width = planes.shape[-2:]
    padded = torch.nn.functional.pad(planes, (0, -width % 32, 0, -height % 32))
    stack = padded.flatten(-3, -2)
    return ttnn.from_torch(stack, dtype, layout=ttnn.TILE_LAYOUT, device=device)
''',
    "position_masks": '''
def position_masks(shape, steps, offsets, device):
    """For each offset, a block that is INF where offset + steps . (row, column) >= 0, else -INF.

    So min(x, mask) keeps x only there, and max(min(x, mask), min(y, -mask)) has y elsewhere.
    """
    rows, columns = torch.arange(32 * shape[-2])[:, None], torch.arange(32 * shape[-1])
    holds = torch.cat([offset + steps[0] * rows + steps[1] * columns >= 0 for offset in offsets])
    return ttnn.from_torch(
        torch.where(holds, INF, -INF).reshape(*shape[:-2], *holds.shape),
        ttnn.bfloat16,
        layout=ttnn.TILE_LAYOUT,
        device=device,
        memory_config=ttnn.L1_MEMORY_CONFIG,
    )
''',
}


def format_module(
    fused: Fused,
    plan: Plan,
    context: Context,
    inputs: Mapping[str, np.ndarray[Any, Any] | None],
    order: Sequence[str],
) -> str:
    """`inputs` names the plan's arguments, with the values of those that the function captures.

    `run` takes the arrays that `order` names, whether the function uses them or not.
    """
    _check_program(fused, plan, context)
    device, names = context.device, Names()
    kernels = [each for each in plan.kernels if isinstance(each, TiledKernel)]
    names.taken.update(each.name for each in kernels)
    signature = {each: names.new(each) for each in order}
    buffers = dict(zip(inputs, fused.storage.arguments, strict=True))
    captured = {
        buffers[name]: np.asarray(array) for name, array in inputs.items() if array is not None
    }
    layouts: dict[Expr, Any] = {}
    for each in kernels:  # a kernel's own buffers are declared as it is planned
        layouts |= each.choice.streams[0].step.storage.layouts
    storage = replace(
        fused.storage,
        layouts=layouts | fused.storage.layouts,
        stored=plan.storage.stored,
        arguments=[each for each in buffers.values() if each not in captured],
        constants=fused.storage.constants | captured,
    )
    translator = Translator(storage, context.sizes.hints, names)
    launches, tensors = [*map(translator.launch, kernels)], translator.tensors
    arguments = {new: tensors.get(buffers.get(old, ZERO)) for old, new in signature.items()}
    for name, tensor in arguments.items():
        if tensor is not None:
            tensor.name = name
    results = [tensors[each] for each, _ in storage.results]
    translator.name_tensors([step for each in launches for step in each.steps])
    launches = restacked(launches, tensors, names, device.grid)
    tiled = Links(launches, tensors).lay_out()
    likes = {each: names.new(f"like_{each}") for each in FORMATS}
    # Blocks have the rank that all the user's tensors have, unless one has to be transposed.
    ranks = {len(each.shape) for each in tensors.values() if each.is_given}
    for rank in dict.fromkeys([*ranks, 2] if len(ranks) == 1 else [2]):
        built = _build(launches, tiled, tensors, names, device, (1,) * (rank - 2))
        parts = [format_operation(name, threads, likes) for name, threads in built.items()]
        if not _calls(parts, "ttl.block.transpose"):
            break
    parts.append(_run(built, arguments, results, likes))
    helpers = [text.strip().split("\n") for name, text in _HELPERS.items() if _calls(parts, name)]
    parts = [*parts[:-1], *helpers, parts[-1]]
    parts.insert(0, _header(plan.name, device.name, parts, bool(helpers)))
    return "\n\n\n".join("\n".join(each) for each in parts) + "\n"


def _calls(parts: Sequence[Sequence[str]], function: str) -> bool:
    return mentions([line for part in parts for line in part], [function])


def _build(
    launches: Sequence[Launch],
    tiled: Tiled,
    tensors: Mapping[Expr, Tensor],
    names: Names,
    device: Device,
    leading: tuple[int, ...],
) -> dict[str, Threads]:
    """Each kernel's buffers share L1 with the tensors that lie there while it runs."""
    for each in tensors.values():
        each.leading = leading
    touched = [
        {tensors[x.buffer] for step in each.steps for x in step.stage.accesses} for each in launches
    ]
    given, built = {each for each in tensors.values() if each.is_given}, {}
    for number, launch in enumerate(launches):
        alive = given.union(*touched[: number + 1]) & given.union(*touched[number:])
        resident = sum(l1_bytes_of(each.spec, device) for each in alive if each.planned)
        room = device.l1_bytes - device.l1_reserved_bytes - resident
        built[launch.name] = fitted(Blocks(launch, tiled, tensors, leading), names, room)
    return built


def _check_program(fused: Fused, plan: Plan, context: Context) -> None:
    device, storage = context.device, fused.storage
    if not target_for(device).is_modeled:
        raise ScheduleError(
            f"{plan.name} is compiled for {device.name}, and TT-Lang is for modeled devices; "
            'pass one, such as device="wormhole_n150"'
        )
    if storage.chips > 1:
        raise ScheduleError(
            f"{plan.name} is spread over {storage.chips} chips, and TT-Lang's simulator runs a "
            "kernel once for a whole mesh, with no pipes between chips; export it for one chip"
        )
    sources = [each for stage in fused.stages for each in stage.sources]
    for stage in fused.stages:
        if not storage.checks.keys().isdisjoint(stage.written):
            raise refusal("a check that can raise an error", stage.sources)
    if any(not isinstance(each, int) for each in plan.steps) or any(
        x.routine for x in fused.groups
    ):
        loops = [each.source for each in plan.verdicts if each.source]
        raise refusal("a loop or a branch that is compiled as one", loops or sources)
    for each in (*storage.arguments, *dict(storage.results)):
        if storage.layouts[each].size.value == 0:
            raise refusal(f"an empty tensor, such as {storage.label(each)} in {plan.name}", sources)


def _header(name: str, device: str, parts: Sequence[Sequence[str]], needs_torch: bool) -> list[str]:
    lines = [comment(f"{name} for {device}, in TT-Lang, as tdsl planned it.")]
    for function, use in _EXCEPTIONS.items():
        note = (
            f"{function} {use}. TT-Lang's functionality matrix does not list it for the compiler."
        )
        lines += ["#", *map(comment, textwrap.wrap(note, WIDTH - 2))] * _calls(parts, function)
    lines += ["", "import base64", "import zlib"] * _calls(parts, "decoded")
    lines += ["", *["import torch"] * needs_torch, "import ttl", "import ttnn"]
    return lines + ["", 'INF = float("inf")'] * _calls(parts, "INF")


def _run(
    kernels: dict[str, Threads],
    arguments: Mapping[str, Tensor | None],
    results: Sequence[Tensor],
    likes: dict[str, str],
) -> list[str]:
    body = ['"""The tensors are in tile layout, and their padding holds finite numbers.', ""]
    for name, each in arguments.items():
        body.append(
            f"{name}: " + (f"{each.dtype}, {each.shape}, {each.spec.memory}" if each else "unused")
        )
    body.append('"""')
    buffers = [x for threads in kernels.values() for x in threads.buffers.all if x.like is None]
    for dtype in dict.fromkeys(each.dtype for each in buffers):
        shapes = [each.shape for each in buffers if each.dtype == dtype]
        *leading, down, across = map(max, zip(*shapes, strict=True))
        shape = *leading, TILE * down, TILE * across
        body += ["# Buffers take their dtype from a tensor."] * (dtype == buffers[0].dtype)
        body += _empty(likes[dtype], TensorSpec(shape, dtype, "tile"))
    made, last_use = (
        set(arguments.values()),
        {x: name for name, each in kernels.items() for x in each.used},
    )
    for name, threads in kernels.items():
        body += [""] * (body[-1] != '"""')
        for tensor in (each for each in threads.used if each not in made):
            body += _empty(tensor.name, tensor.spec) if tensor.values is None else _constant(tensor)
        made.update(threads.used)
        for masks, table in threads.masks.items():
            body += _masks(table, masks)
        body += call(f"{name}(", parameters(threads, likes), 4)
        done = (x for x in threads.used if last_use[x] == name and not x.is_given)
        freed = [*(each.name for each in done), *threads.masks.values()]
        body += [f"del {', '.join(freed)}"] * (bool(freed) and name != [*kernels][-1])
    returned = [each.name for each in results]
    body += [f"return ({returned[0]},)"] if len(returned) == 1 else call("return (", returned, 4)
    *head, last = call("def run(", ["device", *arguments], 1)
    return [*head, f"{last}:", *indented(body)]


def _empty(name: str, spec: TensorSpec) -> list[str]:
    lines, memory = list[str](), spec.memory
    arguments = [str(spec.shape), f"ttnn.{spec.dtype.name}", "ttnn.TILE_LAYOUT", "device"]
    if memory.is_sharded and memory.buffer == "l1":
        assert memory.grid is not None
        order = "ROW_MAJOR" if memory.orientation == "row_major" else "COL_MAJOR"
        shard = spec.shard_shape
        config = [
            str(shard),
            f"ttnn.CoreGrid(x={memory.grid[0]}, y={memory.grid[1]})",
            f"ttnn.ShardStrategy.{memory.sharding.upper()}",
            f"ttnn.ShardOrientation.{order}",
            "use_height_and_width_as_shard_shape=True",
        ]
        lines = call("shards = ttnn.create_sharded_memory_config(", config, 4)
        arguments.append("shards")
    elif memory == Memory("l1"):
        arguments.append("ttnn.L1_MEMORY_CONFIG")
    return lines + call(f"{name} = ttnn.empty(", arguments, 4)


def _masks(name: str, masks: Masks) -> list[str]:
    offsets = [*masks.offsets] if len(masks.offsets) < 4 else masks.offsets
    arguments = (
        f"shape={masks.shape}",
        f"steps={masks.steps}",
        f"offsets={offsets}",
        "device=device",
    )
    return call(f"{name} = position_masks(", arguments, 4)


def _constant(tensor: Tensor) -> list[str]:
    assert tensor.values is not None
    array = np.asarray(tensor.values).reshape(tensor.shape)
    array = np.where(array, np.inf, -np.inf) if array.dtype == bool else array
    order = [*tensor.stacked, *(each for each in tensor.sides if each is not None)]
    flat = array.transpose(order).astype("<f4").ravel()
    if flat.size <= _MOST_LITERALS:
        head, close, joined = (
            "torch.tensor([",
            "], dtype=torch.float32)",
            ", ".join(map(format_number, flat.tolist())),
        )
        lines = textwrap.wrap(joined, WIDTH - 8, break_on_hyphens=False)
    else:
        head, close, text = (
            "decoded(",
            ")",
            base64.b64encode(zlib.compress(flat.tobytes())).decode(),
        )
        lines = [f'"{text[at : at + WIDTH - 10]}"' for at in range(0, len(text), WIDTH - 10)]
    name, shape = (
        tensor.name,
        (*tensor.leading, -1, *(1 if k is None else tensor.shape[k] for k in tensor.sides)),
    )
    upload = f"{name} = tiled({name}.reshape{shape}, ttnn.{tensor.dtype}, device)"
    return [f"{name} = {head}", *indented(lines), close, upload]
