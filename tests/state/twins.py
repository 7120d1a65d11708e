"""Running one program twice, as plain Python and as an op, and comparing all that it leaves."""

import collections
import itertools
import linecache
import random
import textwrap
import types

import numpy as np

import tdsl

_files = itertools.count()


def load(source, decorator, has_source=True):
    """The globals of a fresh copy of a program, in which `op` is `decorator`."""
    source, name = textwrap.dedent(source), f"<program {next(_files)}>"
    if has_source:
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    names = {"__name__": "program", "op": decorator, "np": np, "tdsl": tdsl}
    exec(compile(source, name, "exec"), names)
    return names


def snapshot(value, seen):
    """Plain data that is equal for equal state, with the same objects shared. `seen` is by id."""
    if isinstance(value, np.generic):
        return type(value).__name__, value.item()
    if isinstance(value, int | float | complex | str | bytes | None):
        return type(value).__name__, value
    if isinstance(value, tuple):
        return type(value).__name__, [snapshot(item, seen) for item in value]
    if id(value) in seen:
        return "again", seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if isinstance(value, np.ndarray):
        return "array", str(value.dtype), value.shape, value.tolist()
    if isinstance(value, np.random.Generator):
        return "generator", repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState | random.Random):
        state = value.getstate() if isinstance(value, random.Random) else value.get_state()
        return "generator", [x.tolist() if isinstance(x, np.ndarray) else x for x in state]
    if isinstance(value, set):
        return "set", sorted(value)
    if callable(value) and not isinstance(value, type) and hasattr(value, "__name__"):
        return "function", value.__name__
    parts = []
    if isinstance(value, dict):
        parts += [(snapshot(k, seen), snapshot(x, seen)) for k, x in value.items()]
    elif isinstance(value, list | collections.deque):
        parts += [snapshot(item, seen) for item in value]
    slots = [n for c in type(value).__mro__ for n in vars(c).get("__slots__", ())]
    fields = {n: getattr(value, n) for n in slots if hasattr(value, n) and n[:2] != "__"}
    fields |= {
        n: x
        for n, x in getattr(value, "__dict__", {}).items()
        if n[:1] != "_" or not isinstance(value, type)
    }
    fields = {
        n: x for n, x in fields.items() if not isinstance(x, types.MemberDescriptorType | property)
    }
    return type(value).__name__, parts, [(n, snapshot(x, seen)) for n, x in fields.items()]


def assert_close(got, wanted, where="", tolerance=1e-12):
    if isinstance(wanted, list | tuple):
        assert type(got) is type(wanted) and len(got) == len(wanted), f"{where}: {got} != {wanted}"
        for k, pair in enumerate(zip(got, wanted, strict=True)):
            label = wanted[0] if k and isinstance(wanted[0], str) else k
            assert_close(*pair, f"{where}/{label}", tolerance)
    elif isinstance(wanted, float | complex) and got != wanted:
        is_close = abs(got - wanted) <= tolerance * (1 + abs(wanted))
        assert is_close or (got != got and wanted != wanted), f"{where}: {got} != {wanted}"
    else:
        assert got == wanted, f"{where}: {got} != {wanted}"


def history(source, decorator, has_source=True):
    """A snapshot of each thing that the program's `main` yields, taken at once."""
    np.random.seed(0)
    random.seed(0)
    names = load(source, decorator, has_source)
    return [snapshot(each, {}) for each in names["main"]()]


def agree(source, has_source=True, tolerance=1e-12):
    """Returns the ops that the program made."""
    ops = []

    def decorator(function):
        ops.append(tdsl.op(function))
        return ops[-1]

    wanted = history(source, lambda function: function, has_source)
    assert wanted
    assert_close(history(source, decorator, has_source), wanted, tolerance=tolerance)
    return ops
