"""The whole module: an operation for each kernel, and a `run` that allocates and launches."""

from __future__ import annotations

import base64
import textwrap
import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tdsl.ir.errors import ScheduleError
from tdsl.ir.specs import TILE, Memory, TensorSpec, l1_bytes_of
from tdsl.ir.stages.program import Fused
from tdsl.schedule.context import Context
from tdsl.schedule.plan import Plan
from tdsl.schedule.tiled.planning import TiledKernel
from tdsl.tt_lang.blocks import Blocks
from tdsl.tt_lang.buffers import Masks
from tdsl.tt_lang.expressions import format_number
from tdsl.tt_lang.layouts import lay_out
from tdsl.tt_lang.operations import fitted, format_operation, parameters
from tdsl.tt_lang.source import WIDTH, Names, call, comment, indented
from tdsl.tt_lang.steps import Translator, refusal
from tdsl.tt_lang.tensors import Tensor
from tdsl.tt_lang.threads import Threads

_MOST_LITERALS = 64  # a larger constant is compressed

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
    _, height, width = planes.shape
    padded = torch.nn.functional.pad(planes, (0, -width % 32, 0, -height % 32))
    return ttnn.from_torch(padded.flatten(0, 1), dtype, layout=ttnn.TILE_LAYOUT, device=device)
''',
    "position_masks": '''
def position_masks(shape, steps, offsets, device):
    """For each offset, a block that is INF where offset + steps . (row, column) >= 0, else -INF.

    So min(x, mask) keeps x only there, and max(min(x, mask), min(y, -mask)) has y elsewhere.
    """
    rows, columns = torch.arange(32 * shape[0])[:, None], torch.arange(32 * shape[1])
    holds = torch.cat([offset + steps[0] * rows + steps[1] * columns >= 0 for offset in offsets])
    return ttnn.from_torch(
        torch.where(holds, INF, -INF),
        ttnn.bfloat16,
        layout=ttnn.TILE_LAYOUT,
        device=device,
        memory_config=ttnn.L1_MEMORY_CONFIG,
    )
''',
}


def format_module(fused: Fused, plan: Plan, context: Context) -> str:
    _check_program(fused, plan, context)
    device, names = context.device, Names()
    kernels = [each for each in plan.kernels if isinstance(each, TiledKernel)]
    layouts = fused.storage.layouts.copy()
    for each in kernels:  # a kernel's own buffers are declared as it is planned
        layouts = each.choice.streams[0].step.storage.layouts | layouts
    storage = replace(fused.storage, layouts=layouts, stored=plan.storage.stored)
    translator = Translator(storage, context.sizes.hints, names)
    steps, tensors = [*map(translator.steps, kernels)], translator.tensors
    translator.name_tensors([step for own in steps for step in own])
    tiled = lay_out([(x, k.choice.tile) for x, k in zip(steps, kernels, strict=True)], tensors)
    likes = {each: names.new(f"like_{each}") for each in ("float32", "bfloat16", "bfloat8_b")}
    titles = [names.new(each.name) for each in kernels]
    touched = [{tensors[x.buffer] for step in own for x in step.stage.accesses} for own in steps]
    built: list[Threads] = []
    for number, kernel in enumerate(kernels):
        alive = set().union(*touched[: number + 1]) & set().union(*touched[number:])
        alive.update(each for each in tensors.values() if each.is_given)
        resident = sum(l1_bytes_of(each.spec, device) for each in alive if each.planned)
        room = device.l1_bytes - device.l1_reserved_bytes - resident
        built.append(fitted(Blocks(kernel.choice, steps[number], tiled, tensors), names, room))
    arguments = [tensors[each] for each in storage.arguments]
    results = [tensors[each] for each, _ in storage.results]
    parts = [format_operation(*pair, likes) for pair in zip(titles, built, strict=True)]
    parts.append(_run(dict(zip(titles, built, strict=True)), arguments, results, likes))
    code = "\n".join(line for part in parts for line in part if not line.lstrip().startswith("#"))
    helpers = [text.strip().split("\n") for name, text in _HELPERS.items() if f"{name}(" in code]
    parts = [_header(plan.name, device.name, code, bool(helpers)), *parts[:-1], *helpers, parts[-1]]
    return "\n\n\n".join("\n".join(each) for each in parts) + "\n"


def _check_program(fused: Fused, plan: Plan, context: Context) -> None:
    device, storage = context.device, fused.storage
    if device.kind != "tiled":
        raise ScheduleError(
            f"{plan.name} is compiled for {device.name}, and TT-Lang is for modeled devices; "
            'pass one, such as device="wormhole_n150"'
        )
    if storage.chips > 1:
        raise ScheduleError(
            f"{plan.name} is spread over {storage.chips} chips, and TT-Lang's simulator runs a "
            "kernel once for a whole mesh, with no pipes between chips; export it for one chip"
        )
    for verdict in plan.verdicts if any(not isinstance(x, int) for x in plan.steps) else ():
        raise refusal("a loop or a branch around kernels", [x for x in [verdict.source] if x])
    sources = [each for stage in fused.stages for each in stage.sources]
    if any(not isinstance(each, int) for each in plan.steps):
        raise refusal("a loop, a branch or a check around kernels", sources)
    for stage in (
        each for each in fused.stages if not storage.checks.keys().isdisjoint(each.written)
    ):
        raise refusal("a check that can raise", stage.sources)
    for each in (*storage.arguments, *dict(storage.results)):
        if storage.layouts[each].size.value == 0:
            raise refusal(f"an empty tensor, such as {storage.label(each)} in {plan.name}", sources)


def _header(name: str, device: str, code: str, needs_torch: bool) -> list[str]:
    lines = [comment(f"{name} for {device}, in TT-Lang, as tdsl planned it.")]
    if "ttl.block.squeeze(" in code:
        lines += [
            "#",
            "# ttl.block.squeeze drops the leading axes of a block. TT-Lang's functionality matrix",
            "# does not list it for the compiler, where a slice can fill a 2-D block directly.",
        ]
    lines += ["", "import base64", "import zlib"] * ("decoded(" in code)
    lines += ["", *["import torch"] * needs_torch, "import ttl", "import ttnn"]
    return lines + ["", 'INF = float("inf")'] * ("INF" in code or "position_masks(" in code)


def _run(
    kernels: dict[str, Threads],
    arguments: Sequence[Tensor],
    results: Sequence[Tensor],
    likes: dict[str, str],
) -> list[str]:
    body = ['"""The tensors are in tile layout, and their padding may be anything but NaN.', ""]
    body += [f"{each.name}: {each.dtype}, {each.shape}, {each.spec.memory}" for each in arguments]
    body.append('"""')
    buffers = [x for threads in kernels.values() for x in threads.buffers.all if x.like is None]
    for dtype in dict.fromkeys(each.dtype for each in buffers):
        shapes = [each.shape for each in buffers if each.dtype == dtype]
        shape = tuple(TILE * max(side) for side in zip(*shapes, strict=True))
        body += ["# Buffers take their dtype from a tensor."] * (dtype == buffers[0].dtype)
        body += _empty(likes[dtype], TensorSpec(shape, dtype, "tile"))
    made, last_use = set(arguments), {x: name for name, each in kernels.items() for x in each.used}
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
    *head, last = call("def run(", ["device", *(each.name for each in arguments)], 1)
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
    name, shape = tensor.name, (-1, *(1 if k is None else tensor.shape[k] for k in tensor.sides))
    upload = f"{name} = tiled({name}.reshape{shape}, ttnn.{tensor.dtype}, device)"
    return [f"{name} = {head}", *indented(lines), close, upload]
