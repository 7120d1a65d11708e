"""The op reference says what the code says. Run this file as a module to rewrite the page."""

import inspect
import itertools
from pathlib import Path

import numpy as np
import pytest

import tdsl
from tdsl.lang.tracer.library import FUNCTIONS

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"
MARK = "<!-- Generated from here on, by: python -m tests.lang.test_reference -->\n"
SECTIONS = {
    "Elementwise": ["elementwise", "conditioning"],
    "Reductions and scans": ["reductions", "scans"],
    "Products": ["matmul", "einsum", "linalg"],
    "Linear algebra": ["factorizations"],
    "Fourier transforms": ["fourier"],
    "Order": ["ordering", "quantiles"],
    "Shapes from data, and counting": ["compaction", "sets", "histograms"],
    "Random numbers": ["draws"],
    "Neural networks and signals": ["convolution", "normalization"],
    "Creation": ["creation"],
    "Shapes, views and dtypes": ["views", "dispatch", "limits", "namespace"],
    "Joining and movement": ["joining", "padding", "movement"],
    "Indexing and writing": ["indexing", "writing"],
    "Numerical methods": ["numerics"],
    "Loops and branches": ["forms"],
    "Writing new ops": ["formulas", "scalar", "callbacks"],
}


def home_of(function):
    """The module that defines it. Its `__module__` is the public one."""
    return inspect.unwrap(function).__globals__["__name__"]


def public_functions():
    """Each function of the language, with all its names, its own first."""
    named = [(name, getattr(tdsl, name)) for name in tdsl.__all__]
    for prefix, module in (("linalg", tdsl.linalg), ("fft", tdsl.fft), ("random", tdsl.random)):
        named += [(f"{prefix}.{name}", getattr(module, name)) for name in module.__all__]
    found = {}
    for name, value in named:
        if inspect.isfunction(value) and home_of(value).startswith("tdsl.lang."):
            found.setdefault(value, []).append(name)
    return {f: sorted(names, key=lambda name: name != f.__name__) for f, names in found.items()}


def call_of(function, name):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    plain = signature.replace(parameters=parameters, return_annotation=signature.empty)
    return f"`{name}{plain}`".replace(", /", "")


def reference():
    functions, lines = public_functions(), []
    for title, modules in SECTIONS.items():
        plain, rows = [], []
        for function, (name, *others) in functions.items():
            if home_of(function).rpartition(".")[2] not in modules:
                continue
            summary = " ".join(inspect.getdoc(function).split())
            aliases = f" (also `{'`, `'.join(others)}`)" if others else ""
            if summary == f"Elementwise `{name}`.":
                plain.append(f"`{name}`{aliases}")
            else:
                rows.append(f"| {call_of(function, name)}{aliases} | {summary} |")
        lines += ["", f"## {title}", ""]
        lines += [f"{', '.join(plain)}, and:", ""] if plain else []
        lines += ["| Function | Meaning |", "| --- | --- |", *rows]
    return "\n".join([*lines, ""])


def test_every_function_has_a_section():
    modules = {home_of(function).rpartition(".")[2] for function in public_functions()}
    assert modules == set(itertools.chain(*SECTIONS.values()))


@pytest.mark.skipif(not np.__version__.startswith("2.4."), reason="the list is of NumPy 2.4")
def test_each_of_numpys_functions_is_supported_or_listed():
    page = PAGE.read_text("utf-8")
    for module, prefix in ((np, ""), (np.linalg, "linalg."), (np.fft, "fft.")):
        for name in module.__all__:
            value = getattr(module, name, None)
            if callable(value) and not inspect.isclass(value):
                assert (
                    FUNCTIONS.get(prefix + getattr(value, "__name__", name)) or f"`{name}" in page
                ), name


def test_the_page_is_current():
    assert PAGE.read_text("utf-8").partition(MARK)[2] == reference(), MARK


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(MARK)[0] + MARK + reference(), "utf-8")
