"""Which of a model's inputs are compiled in by value, since they decide shapes.

A shape may also come from data as the model runs, but then it is known to no pass, does not
broadcast, and cannot differ between the sides of a branch or the trips of a loop.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tdsl.onnx.network import Input, Network, Step
from tdsl.onnx.operators import OPERATORS

_CONTROLLING = {"If": 1, "Loop": 2}  # how many of their first inputs say what runs


def with_deciding_marked(network: Network, inputs: Mapping[str, Input]) -> dict[str, Input]:
    steps = list(network.all_steps())
    # Every new value compiles, which is fine for a list of extents and not for a matrix.
    large = {name for name, each in inputs.items() if len(each.shape or ()) > 1}
    data = _reached(steps, large, with_reductions=False)
    measured = _reached(steps, large, with_reductions=True)
    shapes = {name for step in steps for name in _shapes_of(step)}
    conditions = {step.inputs[0] for step in steps if step.operator == "If"}
    controls = {
        name for step in steps for name in step.inputs[: _CONTROLLING.get(step.operator, 0)]
    }
    flags = {name for name, each in inputs.items() if _is_flag(each)}
    always = _sources(steps, shapes, measured) | _sources(steps, conditions, measured) & flags
    if_needed = _sources(steps, shapes | controls, data)
    return {
        name: replace(each, decides=name in always, may_decide=name in if_needed)
        if not each.is_sequence
        else each
        for name, each in inputs.items()
    }


def _is_flag(declared: Input) -> bool:
    is_single = all(n == 1 for n in declared.shape or ())
    return is_single and (declared.dtype is None or declared.dtype.kind in "biu")


def _shapes_of(step: Step) -> Iterator[str]:
    return (name for k, name in enumerate(step.inputs) if k in OPERATORS[step.operator].deciding)


def _read_by(step: Step) -> list[str]:
    """The values whose elements its results depend on."""
    inner = [name for each in step.branches.values() for name in each.outputs]
    return [*step.inputs[: OPERATORS[step.operator].inputs_read], *inner]


def _reached(steps: list[Step], sources: set[str], *, with_reductions: bool) -> set[str]:
    found = set(sources)
    for step in steps:
        is_total = with_reductions and step.operator.startswith(("Reduce", "Arg", "NonZero"))
        if is_total or OPERATORS[step.operator].draws or not found.isdisjoint(_read_by(step)):
            found.update(filter(None, step.outputs))
    return found


def _sources(steps: list[Step], wanted: set[str], data: set[str]) -> set[str]:
    found = wanted - data - {""}
    for step in reversed(steps):
        if not found.isdisjoint(step.outputs):
            found.update(name for name in _read_by(step) if name and name not in data)
    return found
