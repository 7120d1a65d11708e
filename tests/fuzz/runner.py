"""Running a program through the compiler, and shrinking it when the answer is wrong."""

from dataclasses import replace

import numpy as np

import tdsl
from tests.fuzz.generator import resized
from tests.fuzz.programs import Invalid
from tests.ir.stages import graphs_of, interpret_stages


def compare(actual, expected, tolerance):
    """Bit for bit, apart from the sign and payload of a NaN, unless there is a tolerance."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    found, wanted = ((x.dtype.name, x.shape) for x in (actual, expected))
    assert found == wanted, f"is {found}, not {wanted}"
    if expected.dtype.kind == "c":  # NumPy's own loops differ on the sign of a zero
        compare(actual.real + 0, expected.real + 0, tolerance)
        return compare(actual.imag + 0, expected.imag + 0, tolerance)
    if expected.dtype.name == "bfloat16":
        return compare(actual.astype("float32"), expected.astype("float32"), tolerance)
    right = actual == expected
    if expected.dtype.kind == "f":
        with np.errstate(all="ignore"):
            if tolerance is None:
                right &= np.signbit(actual) == np.signbit(expected)
            else:
                error = np.abs(actual.astype(np.float64) - expected)
                right |= (error <= tolerance) & np.isfinite(expected)
        right |= np.isnan(actual) & np.isnan(expected)
    for at in map(tuple, np.argwhere(~right)[:1].tolist()):
        raise AssertionError(f"has {actual[at]!r} at {at}, not {expected[at]!r}")


def check(program, device, seed=0):
    """Raise unless the program agrees with NumPy. The device "none" interprets each graph."""
    expected = program.expected()
    if device == "none":
        for stage, results, arrays in interpret_stages(program.function(), program.arrays):
            _compare_all(stage, [*results, *arrays], expected)
        return
    graphs_of(program.function(), *program.arrays())  # verifies each
    op = tdsl.op(program.function(), device=device)
    arrays = program.arrays()
    _compare_all("compiled", [*op(*arrays, **program.numbers), *arrays], expected)
    other = resized(program, seed)
    try:
        expected = other.expected()
    except Invalid:
        return
    arrays = other.arrays()
    shapes = [each.shape for each in arrays], other.numbers
    _compare_all(f"called again on {shapes}", [*op(*arrays, **other.numbers), *arrays], expected)


def _compare_all(stage, actual, expected):
    for value, (name, wanted, tolerance) in zip(actual, expected, strict=True):
        try:
            compare(value, wanted, tolerance)
        except AssertionError as error:
            raise AssertionError(f"{stage}: {name} {error}") from None


def failure_of(program, device, seed):
    try:
        check(program, device, seed)
    except Invalid:
        return None
    except Exception as error:
        return error
    return None


def shrink(program, error, failure_of):
    """The smallest program found that fails with the same kind of error, and that error."""
    while True:
        for smaller in _reductions(program):
            if type(found := failure_of(smaller)) is type(error):
                program, error = smaller, found
                break
        else:
            return program, error


def _reductions(program):
    steps, inputs = program.steps, program.inputs
    for position in reversed(range(len(steps))):
        rest = steps[:position] + steps[position + 1 :]
        defined = [*inputs, *(step.defines for step in rest if step.defines)]
        results = tuple(name for name in program.results if name in defined)
        yield replace(program, steps=rest, results=results or (defined[-1],))
    for name in program.results if len(program.results) > 1 else ():
        yield replace(program, results=tuple(other for other in program.results if other != name))
    for name, (dtype, shape, layout, *rest) in inputs.items():
        yield replace(program, inputs={key: inputs[key] for key in inputs if key != name})
        if layout != "dense":
            yield replace(program, inputs={**inputs, name: (dtype, shape, "dense", *rest)})
