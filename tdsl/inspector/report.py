"""The text report. The page shows the same facts."""

from __future__ import annotations

import linecache
import math
import textwrap
from collections import Counter

from tdsl.inspector.quantities import counted, duration, scaled, shortened
from tdsl.inspector.summary import KernelSummary, Summary, by_line
from tdsl.ir.device import Device
from tdsl.ir.graph.nodes import Source
from tdsl.ir.mesh import chips_in
from tdsl.ir.specs import Memory, TensorSpec
from tdsl.schedule.costs import Traffic
from tdsl.schedule.estimate import Estimate
from tdsl.schedule.targets import target_for
from tdsl.schedule.text import by, format_work

_WIDTH = 100
_MOST_LISTED = 8
_MOST_SLOWEST = 3


def format_report(summary: Summary) -> str:
    """A paragraph for the program, and one for each kernel."""
    lines = [f"{summary.name}: {headline(summary)}", *_rows(program_facts(summary))]
    for kernel in summary.kernels:
        lines += ["", shortened(f"{kernel.info.name}: {', '.join(kernel.functions)}", _WIDTH)]
        sources = by_line(kernel.info.sources)
        width = max((len(each.place) for each in sources), default=0)
        for position, (source, functions) in enumerate(sources.items()):
            code = source_line(source).strip() or ", ".join(functions)
            lines.append(f"  {'' if position else 'source':9}{source.place:{width}}  {code}")
        lines += _rows(kernel_facts(kernel, summary.device))
    return "\n".join(lines) + "\n"


def _rows(facts: list[tuple[str, str]]) -> list[str]:
    return [
        textwrap.fill(text, _WIDTH, initial_indent=f"  {label:9}", subsequent_indent=" " * 11)
        for label, text in facts
    ]


def source_line(source: Source) -> str:
    """Empty where Python keeps no source, as for `python -c`."""
    return linecache.getline(source.file, source.line).rstrip()


def headline(summary: Summary) -> str:
    device = summary.device
    modeled = ", modeled" if target_for(device).is_modeled else ""
    kernels = counted(len(summary.kernels), "kernel")
    each = " each" * (chips_in(device) > 1)
    return f"{kernels} on {device.name} ({counted(device.cores, 'core')}{each}{modeled})"


def program_facts(summary: Summary) -> list[tuple[str, str]]:
    total = summary.estimate
    facts = [
        ("slowest", _format_slowest(summary)),
        ("takes", _listed([f"{name}: {_format_spec(s)}" for name, s in summary.inputs.items()])),
        ("returns", _listed([_format_spec(each) for each in summary.outputs])),
        ("assumes", ", ".join(f"{name} = {value}" for name, value in summary.assumed.items())),
        *(("loop", each) for each in summary.loops),
        ("calls", _format_calls(summary)),
        ("moves", _format_traffic(total)),
        ("estimate", f"{_format_cost(total)} ({total.basis})"),
    ]
    return [(label, text) for label, text in facts if text]


def _format_slowest(summary: Summary) -> str:
    total = summary.estimate.seconds
    if len(summary.kernels) <= _MOST_SLOWEST or not total:
        return ""
    slowest = sorted(summary.kernels, key=lambda each: -each.estimate.seconds)[:_MOST_SLOWEST]
    return ", ".join(
        f"{each.info.name} ({duration(each.estimate.seconds)}, {each.estimate.seconds / total:.0%})"
        for each in slowest
    )


def _format_tensor(traffic: Traffic) -> str:
    direction = "to" if traffic.is_write else "from"
    times = traffic.bytes / traffic.size if traffic.size else 0
    again = f", {times:.3g} times its size" * (times > 1.05)
    return f"{traffic.tensor}: {scaled(traffic.bytes, 'B')} {direction} {traffic.memory}{again}"


def _format_calls(summary: Summary) -> str:
    calls = Counter(f"{name} at {at.place}" if at else name for name, at in summary.calls)
    listed = [name if times == 1 else f"{name} ({times} times)" for name, times in calls.items()]
    return f"{', '.join(listed)}; the estimate leaves these out" if calls else ""


def kernel_facts(kernel: KernelSummary, device: Device) -> list[tuple[str, str]]:
    info = kernel.info
    tiles = f"{by(info.shape)} in {counted(math.prod(kernel.counts), 'unit')} of {by(info.tile)}"
    memory = target_for(device).local_memory
    share = f", {info.local_bytes / device.local_memory_bytes:.1%} of {memory}"
    facts = [
        *(("refused", reason) for reason in info.refusals),
        ("reads", ", ".join(kernel.reads)),
        ("keeps", ", ".join(kernel.writes(is_local=True))),
        ("writes", ", ".join(kernel.writes(is_local=False))),
        ("tiles", tiles),
        ("cores", f"{len(info.work)} of {device.cores}: {format_work(info.work)}"),
        ("scratch", f"{info.local_bytes:,} bytes a core{share}" if info.local_bytes else "none"),
        ("moves", _format_traffic(kernel.estimate)),
        *(("tensor", _format_tensor(each)) for each in kernel.estimate.traffic),
        ("estimate", _format_cost(kernel.estimate)),
    ]
    return [(label, text) for label, text in facts if text]


def _listed(items: list[str]) -> str:
    rest = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + f" and {rest:,} more" * (rest > 0)


def _format_spec(spec: TensorSpec) -> str:
    notes = ["tiles"] * (spec.layout == "tile") + [str(spec.memory)] * (spec.memory != Memory())
    text = f"{spec.dtype.name}[{','.join(map(str, spec.shape))}]"
    return f"{text} ({', '.join(notes)})" if notes else text


def _format_traffic(cost: Estimate) -> str:
    network = f" and {scaled(cost.noc_bytes, 'B')} over the NoC" * bool(cost.noc_bytes)
    network += f" and {scaled(cost.link_bytes, 'B')} between chips" * bool(cost.link_bytes)
    return f"{scaled(cost.dram_bytes, 'B')} through DRAM{network}, for {scaled(cost.flops, 'FLOP')}"


def _format_cost(cost: Estimate) -> str:
    return f"{duration(cost.seconds)}, bound by {cost.bound}"
