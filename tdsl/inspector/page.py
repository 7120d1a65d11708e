"""A program as HTML. The script only adds search and links: the page reads without it."""

from __future__ import annotations

import linecache
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

from tdsl.inspector.colour import tokens
from tdsl.inspector.dataflow import dataflow
from tdsl.inspector.diff import format_diff
from tdsl.inspector.markup import Markup, framed, joined, tag
from tdsl.inspector.pictures import core_grid, memory_budget, tile_map
from tdsl.inspector.quantities import counted, duration, scaled
from tdsl.inspector.report import headline, kernel_facts, program_facts, source_line
from tdsl.inspector.roofline import roofline
from tdsl.inspector.summary import KernelSummary, Summary, by_line
from tdsl.inspector.timeline import timeline
from tdsl.ir.graph.nodes import Source

# A notebook stores its outputs, so it gets this much of a large program.
_NOTEBOOK_LINES, _NOTEBOOK_PICTURES = 150, 8
_REST = "program.save_html(path) has"
_GRAPH_STAGES = ("traced", "inferred", "promoted", "legalized")
_CONTEXT_LINES = 2
_MOST_COLOURED_LINES = 5000  # of machine code, where more would slow the browser
_PLACE = re.compile(r"(?<=[#,] )[^#,]+?:\d+\b")


def format_fragment(summary: Summary, texts: Mapping[str, str]) -> str:
    """For a notebook, whose colours it takes. `texts` has each stage."""
    return str(_page(summary, texts, _NOTEBOOK_LINES, _NOTEBOOK_PICTURES))


def format_document(summary: Summary, texts: Mapping[str, str]) -> str:
    """A whole file, which follows the reader's light or dark theme."""
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", name="color-scheme", content="light dark"),
        tag("title", f"{summary.name} on {summary.device.name}"),
    ]
    body = tag("body", _page(summary, texts, None, None), style="margin:24px auto;max-width:1280px")
    return f"<!DOCTYPE html>\n{tag('html', tag('head', head), body, lang='en')}\n"


def _page(
    summary: Summary, texts: Mapping[str, str], most_lines: int | None, most_pictures: int | None
) -> Markup:
    seconds = [kernel.estimate.seconds for kernel in summary.kernels]
    is_long = most_lines is not None and len(seconds) > most_lines
    views = {
        "Kernels": _kernels(summary, most_pictures),
        "Timeline": tag("p.quiet", f"{_REST} the timeline.") if is_long else timeline(summary),
        "Graph": dataflow(summary),
        "Stages": _stages(summary, texts, most_lines),
        "Roofline": roofline(summary, seconds, f"estimates ({summary.estimate.basis})"),
    }
    title = tag("h3", tag("code", summary.name), " ", tag("span.quiet", headline(summary)))
    # A form keeps these radio buttons apart from those of a notebook's other programs.
    return framed(title, _facts(program_facts(summary)), tag("form", _tabs("view", views)))


def _tabs(group: str, panels: Mapping[str, Any], chosen: str | None = None) -> Markup:
    chosen = chosen or next(iter(panels))
    parts = []
    for label, panel in panels.items():
        button = tag("input", type="radio", name=group, checked="" if label == chosen else None)
        parts += [tag("label", button, label), tag("section", panel)]
    return tag("div.tabs", parts)


def _facts(facts: list[tuple[str, Any]]) -> Markup:
    return tag("dl", ([tag(f"dt.{label}", label), tag("dd", text)] for label, text in facts))


def _kernels(summary: Summary, most_pictures: int | None) -> Any:
    slowest = sorted(summary.kernels, key=lambda kernel: -kernel.estimate.seconds)
    if not slowest:
        return tag("p", "There is nothing to compute.")
    pictures = _pictures(summary, slowest[:most_pictures])
    opened = slowest[0] if len(slowest) <= _NOTEBOOK_PICTURES else None
    columns = ["kernel", "calls", "cores", "DRAM", "arithmetic", "bound", "estimate"]
    rows = [
        tag(
            "details",
            tag("summary.row", _row(kernel, slowest[0].estimate.seconds)),
            _kernel(kernel, summary, pictures.get(kernel)),
            data_kernel=kernel.info.name,
            data_seconds=f"{kernel.estimate.seconds:.4e}",
            open="" if kernel is opened else None,
        )
        for kernel in summary.kernels
    ]
    tools = tag(
        "div.tools",
        tag("input", type="search", placeholder="Find a call, a line or a tensor"),
        tag("label", tag("input", type="checkbox"), " slowest first"),
    )
    header = tag("div.row.quiet", (tag("span", each) for each in columns))
    return tools if opened is None else None, header, tag("div.kernels", rows)


def _row(kernel: KernelSummary, longest: float) -> list[Markup]:
    cost = kernel.estimate
    return [
        tag("b", kernel.info.name),
        tag("span", ", ".join(kernel.functions)),
        tag("span", len(kernel.info.work)),
        tag("span", scaled(cost.dram_bytes, "B")),
        tag("span", scaled(cost.flops, "FLOP")),
        tag("span", cost.bound),
        tag("span.bar", duration(cost.seconds), style=f"--share:{cost.seconds / longest:.0%}"),
    ]


def _kernel(kernel: KernelSummary, summary: Summary, pictures: Markup | None) -> Markup:
    sources = [
        tag(
            "div", tag("span.quiet", line.place), " ", source_line(line).strip() or ", ".join(calls)
        )
        for line, calls in by_line(kernel.info.sources).items()
    ]
    facts: list[tuple[str, Any]] = [("source", sources)] if sources else []
    facts += kernel_facts(kernel, summary.device)
    missing = tag("p.quiet", f"{_REST} this kernel's pictures.")
    return tag("div.kernel", _facts(facts), pictures or missing)


def _pictures(summary: Summary, kernels: list[KernelSummary]) -> dict[KernelSummary, Markup]:
    """A model repeats its layers, so each split is drawn once, and the script copies it."""
    pictures = {}
    first: dict[object, str] = {}
    for kernel in kernels:
        info = kernel.info
        split = info.shape, info.tile, tuple(info.work.items()), kernel.owners.tobytes()
        if split in first:
            shared = tag(
                "div.split", f"Split over the cores as {first[split]} is.", data_like=first[split]
            )
        else:
            first[split] = info.name
            shared = tag("div.split", core_grid(kernel, summary.device), tile_map(kernel))
        pictures[kernel] = tag("div.pictures", shared, memory_budget(kernel, summary))
    return pictures


def _stages(summary: Summary, texts: Mapping[str, str], most_lines: int | None) -> Markup:
    panels: dict[str, Any] = {s: _listing(text, s, most_lines) for s, text in texts.items()}
    for before, after in pairwise(_GRAPH_STAGES):
        changes = _listing(
            format_diff(texts[before], texts[after], before, after), "diff", most_lines
        )
        panels[after] = (
            panels[after],
            tag("details", tag("summary", f"Changes since {before}"), changes),
        )
    source = tag("div", tag("h4", "Source"), _source(summary))
    return tag("div.beside", source, _tabs("stage", panels, _GRAPH_STAGES[-1]))


def _listing(text: str, language: str, most_lines: int | None) -> Markup:
    lines = text.splitlines()
    is_uncoloured = language in ("llvm", "asm") and len(lines[:most_lines]) > _MOST_COLOURED_LINES
    shown = [f"{line}\n" if is_uncoloured else _line(line, language) for line in lines[:most_lines]]
    if rest := len(lines) - len(shown):
        shown.append(tag("span.comment", f"... {_REST} {counted(rest, 'more line')}"))
    return tag("pre", shown)


def _line(line: str, language: str) -> Markup:
    coloured = [_coloured(line, language), "\n"]
    places = _PLACE.findall(line, line.find("# ")) if "# " in line else None
    return tag("span", coloured, data_places="|".join(places)) if places else joined(coloured)


def _coloured(line: str, language: str) -> Markup:
    return joined(tag(f"i.{kind}", text) if kind else text for text, kind in tokens(line, language))


def _source(summary: Summary) -> Markup:
    """The lines that became kernels, with a few around them, and the kernels beside each."""
    users: dict[Source, list[str]] = {}
    for kernel in summary.kernels:
        for line in by_line(kernel.info.sources):
            users.setdefault(line, []).append(kernel.info.name.removeprefix("kernel"))
    parts = []
    for first in {line.file: line for line in users}.values():
        text = linecache.getlines(first.file)
        parts.append(tag("span.heading", first.place.rpartition(":")[0], "\n"))
        if not text:
            parts.append(tag("span.comment", "Python kept no source for this code.\n"))
        used = [line.line for line in users if line.file == first.file]
        near = {n + step for n in used for step in range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)}
        for number in sorted(near.intersection(range(1, len(text) + 1))):
            if number - 1 not in near and number > min(near):
                parts.append(tag("span.comment", "   ...\n"))
            line = replace(first, line=number)
            parts.append(_source_row(line, users.get(line, [])))
    return tag("pre.wrapped", parts)


def _source_row(line: Source, kernels: list[str]) -> Markup:
    listed = ", ".join(kernels[:4] + ["..."] * (len(kernels) > 4))
    badge = tag("i.badge", f"kernel {listed}") if kernels else None
    row = tag("i.comment", f"{line.line:4} "), _coloured(source_line(line), "source"), badge, "\n"
    return tag("span", row, data_places=line.place if kernels else None)
