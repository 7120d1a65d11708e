"""The `tdsl` command."""

from __future__ import annotations

import argparse
import ast
import importlib
import importlib.util
import json
import os
import re
import sys
import traceback
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

import tdsl
from tdsl.inspector.quantities import counted, format_table, scaled
from tdsl.lang.tracer.context import is_user_code
from tdsl.runtime import disk
from tdsl.runtime.op import Op
from tdsl.runtime.program import Program

_ARGUMENT_HELP = """one for each argument, in order or as NAME=ARG: an array such as
4096x1000:float32, rows,1000:float32 (a named extent), :int32 (0-d) or 64x64:bfloat16:tile;
or a Python value such as 0.5, None or "'same'" """


class _UsageError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit status."""
    options = _parser().parse_args(argv)
    try:
        options.run(options)
    except Exception as error:
        if getattr(options, "traceback", False):
            raise
        print(f"tdsl {options.command}: {_one_line(error)}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tdsl", description="Look into what the tdsl compiler does.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, run: Any) -> Any:
        added = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        added.set_defaults(run=run)
        return added.add_argument

    add = command("inspect", _inspect)
    add("target", help="file.py:name, module:name or model.onnx")
    add("--arg", action="append", default=[], help=_ARGUMENT_HELP)
    add("--device", help="one that `tdsl devices` lists, or a mesh; by default the op's own")
    add("--schedule", help="""a Schedule's fields in JSON, such as '{"block": [64, 64]}'""")
    add("--fidelity", help="lofi, hifi2, hifi3 or hifi4")
    add("--json", action="store_true", help="print the estimate and the kernels as JSON")
    add("--stage", action="append", default=[], help="print what this pass makes")
    add("--diff", nargs=2, metavar=("BEFORE", "AFTER"), help="compare two stages")
    add("--html", metavar="FILE", help="save the whole inspector as one file")
    add("--tt-lang", metavar="FILE", help="save the plan as a TT-Lang module, or print it for -")
    add("--traceback", action="store_true", help="show where an error was raised")
    command("devices", _devices)
    command("cache", _cache)("--clear", action="store_true", help="remove its entries")
    return parser


def _one_line(error: Exception) -> str:
    text = re.sub(r"\s*\n\s*", "; ", re.sub(r":\s*\n\s*", ": ", str(error).strip()))
    if isinstance(error, _UsageError | tdsl.Error | OSError):
        return text
    frames = traceback.walk_tb(error.__traceback__)
    places = [(frame.f_code.co_filename, line) for frame, line in frames if is_user_code(frame)]
    where = [f" ({file}, line {line})" for file, line in places if os.path.isfile(file)][-1:]
    return "".join([f"{type(error).__name__}: {text}", *where])


def _inspect(options: argparse.Namespace) -> None:
    """Compile a function or an ONNX model, and print the report or the stages."""
    args, kwargs = _arguments(options.arg)
    chosen = {"fidelity": options.fidelity} if options.fidelity else {}
    if options.device:
        kind = tdsl.Mesh if options.device in tdsl.Mesh.names() else tdsl.Device
        chosen["device"] = kind.named(options.device)
    if options.schedule:
        chosen["schedule"] = _schedule(options.schedule)
    if options.target.lower().endswith(".onnx"):
        program = _compile_model(options.target, chosen, args, kwargs)
    else:
        program = _compile_function(options.target, chosen, args, kwargs)
    for name in (*options.stage, *(options.diff or ())):
        program.ir(name)  # an unknown one fails before anything is written
    if options.tt_lang == "-":
        print(program.to_tt_lang(), end="")
    elif options.tt_lang is not None:
        Path(options.tt_lang).write_text(program.to_tt_lang(), encoding="utf-8")
        print(f"wrote {options.tt_lang}", file=sys.stderr)
    if options.html is not None:
        program.save_html(options.html)
    for stage in options.stage:
        program.show(stage)
    if options.diff:
        program.show(options.diff[1], since=options.diff[0])
    if options.json:
        print(json.dumps(_as_json(program), indent=1))
    if options.html is not None:
        print(f"wrote {options.html}", file=sys.stderr)
    elif not (options.stage or options.diff or options.json or options.tt_lang):
        program.show()


def _schedule(text: str) -> tdsl.Schedule:
    try:
        fields = json.loads(text)
        own = {name: tdsl.Schedule(**each) for name, each in fields.pop("kernels", {}).items()}
        return tdsl.Schedule(**fields, kernels=own)
    except (json.JSONDecodeError, TypeError, AttributeError) as error:
        raise _UsageError(f"--schedule takes a Schedule's fields in JSON: {error}") from None


def _as_json(program: Program) -> dict[str, Any]:
    total = asdict(program.estimate())
    del total["traffic"]
    for kernel, info in zip(total["kernels"], program.kernels, strict=True):
        del kernel["kernels"]
        kernel |= {name: getattr(info, name) for name in ("name", "shape", "tile", "local_bytes")}
        kernel |= {"cores": len(info.work), "sources": [*map(asdict, info.sources)]}
    return total


def _arguments(texts: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = [], {}
    for text in texts:
        if not (named := re.fullmatch(r"""([^='"]+)=(.*)""", text)):
            args.append(_argument(text))
        elif named[1] in kwargs:
            raise _UsageError(f"--arg {named[1]} is given twice")
        else:
            kwargs[named[1]] = _argument(named[2])
    return args, kwargs


def _argument(text: str) -> Any:
    if re.fullmatch(r"\d+(x\d+)+|[\w,]*(:\w+){1,2}", text):
        shape, dtype, layout = (text + ":" * (2 - text.count(":"))).split(":")
        extents = shape.split("," if "," in shape else "x") if shape else []
        if all(extents):
            sizes = [int(n) if n.isdecimal() else n for n in extents]
            return tdsl.TensorSpec(sizes, dtype or "float32", layout or "row_major")
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise _UsageError(
            f"--arg {text!r} is neither an array, such as 4096x1000:float32, nor a Python value"
        ) from None


def _compile_model(path: str, chosen: Any, args: list[Any], kwargs: dict[str, Any]) -> Program:
    from tdsl.onnx import load

    model = load(path, **chosen)
    names = [name for name in model.input_names if name not in kwargs]
    if len(args) > len(names):
        raise _UsageError(f"too many --arg: the inputs of {path} are {list(model.input_names)}")
    return model.compile(**dict(zip(names, args, strict=False)), **kwargs)


def _compile_function(target: str, chosen: Any, args: list[Any], kwargs: dict[str, Any]) -> Program:
    found = _find(target)
    if not callable(found):
        raise _UsageError(f"{target} is a {type(found).__name__}, not a function")
    op = found if isinstance(found, Op) else tdsl.op(found)
    if chosen:
        op = tdsl.op(op, **vars(replace(op._recorder.options, **chosen)))
    try:
        op._recorder.parameters.row(*args, **kwargs)
    except TypeError as error:
        raise _UsageError(f"{error}; give one --arg for each, such as 4096x1000:float32") from None
    return op.compile(*args, **kwargs)


def _find(target: str) -> Any:
    where, _, name = target.rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise _UsageError(f"{target!r} is not file.py:name, module:name or model.onnx")
    try:
        found = _import(where)
    except SystemExit:
        raise _UsageError(
            f'{where} exits when imported; put its script under `if __name__ == "__main__":`'
        ) from None
    for part in name.split("."):
        if not hasattr(found, part):
            ops = [key for key, value in vars(found).items() if isinstance(value, Op)]
            raise _UsageError(f"{where} has no {name!r}" + f"; its ops are {ops}" * bool(ops))
        found = getattr(found, part)
    return found


def _import(where: str) -> Any:
    """A file finds its neighbours, as it does when Python runs it."""
    if not where.endswith(".py"):
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(where)
    path = Path(where).resolve()
    if not path.is_file():
        raise _UsageError(f"there is no file {where}")
    spec = importlib.util.spec_from_file_location("__inspected__", path)
    assert spec is not None and spec.loader is not None
    sys.path.insert(0, str(path.parent))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _devices(options: argparse.Namespace) -> None:
    """List the devices that ops can be compiled for."""
    kinds = {"host": "this machine", "tiled": "modeled", "gpu": "NVIDIA GPU"}
    rows = [["device", "kind", "grid", "cores", "local bytes", "DRAM GB/s", "GHz"]]
    for each in map(tdsl.Device.named, tdsl.Device.names()):
        figures = each.cores, each.l1_bytes, each.dram_gb_per_second, each.clock_ghz
        grid = "{} x {}".format(*each.grid)
        rows.append([each.name, kinds[each.kind], grid, *(f"{n:,}" for n in figures)])
    print(format_table(rows, "<<>>>>>"))
    print("\nRates are nominal figures for estimates, and not measurements.")


def _cache(options: argparse.Namespace) -> None:
    """Say where the disk cache of machine code is, and how full."""
    entries = disk.entries()
    held = f"{counted(len(entries), 'file')}, {scaled(sum(entries.values()), 'B')}"
    if options.clear:
        for path in entries:
            path.unlink(missing_ok=True)
        print(f"{disk.directory()}: removed {held}")
    else:
        print(f"{disk.directory()}: {held} of at most {scaled(disk.MOST_BYTES, 'B')}")
