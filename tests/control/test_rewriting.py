"""On plain values, rewritten code must do exactly what the user's does."""

import ast
import contextlib
import inspect
import linecache
import textwrap
import traceback
import types

import numpy as np
import pytest

import tdsl
from tdsl.lang.control.rewriting import rewritten
from tests.control.harness import agree

COUNT = 0


def jumps(n):
    log = []
    for i in range(n):
        try:
            if i == 1:
                continue
            with contextlib.suppress(ZeroDivisionError):
                log.append(6 // (i - 2))
            if i == 4:
                break
        except KeyError:
            raise
        else:
            log.append("else")
        finally:
            log.append("finally")
    else:
        return log, "ran out"
    while (n := n - 2) > 0:
        match n % 3:
            case 0 if n > 2:
                return log, n
            case other:
                log.append(other)
    return log


def scopes(n):
    global COUNT
    kept: list = []
    late = [lambda: i for i in range(n)]  # noqa: B023
    for k in range(n):
        import math

        COUNT += 1
        step: int = k

        def bump(by=step):
            nonlocal n
            n += by

        class Box:
            value = step

        bump()
        kept.append((Box.value, math.floor(k / 2), bump.__qualname__))
        del step
    total, COUNT = COUNT, 0
    return kept, n, total, [f() for f in late], [(a, b) for a in range(n % 4) for b in "xy" if a]


def expressions(n):
    calls = []

    def noted(value):
        calls.append(value)
        return value

    def numbers():
        for i in range(n):
            if i % 2:
                yield i

    chained = noted(1) < noted(n) <= noted(3) is not None
    joined = noted(n - 1) and noted([]) or noted("last")  # noqa: RUF021
    folded = any(noted(i) > 1 for i in range(n)), sum(i for i in numbers()), max(i for i in (n, 2))
    return chained, joined, not n, n not in (1, 2), folded, calls


class Base:
    def scale(self, n):
        return n * 2


class Derived(Base):
    __offset = 3

    def scale(self, n):
        for __k in range(n):
            if __k == 2:
                return super().scale(n) + self.__offset
        return [super(Derived, self).scale(k) for k in range(n)]


def copied(function):
    code = rewritten(function.__code__)
    assert code is not function.__code__
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)


@pytest.mark.parametrize("n", range(9))
def test_it_means_what_python_means(n):
    for function in (jumps, scopes, expressions):
        assert copied(function)(n) == function(n)
        seen = []
        tdsl.op(lambda x, f=function: seen.append(repr(f(n))) or x)(np.ones(2))  # noqa: B023
        assert seen == [repr(function(n))]
    assert copied(Derived.scale)(Derived(), n) == Derived().scale(n)


@pytest.mark.parametrize("module", [ast, inspect, textwrap])
def test_the_standard_library_can_be_rewritten(module):
    functions = [f for f in vars(module).values() if type(f) is types.FunctionType]
    functions = [f for f in functions if f.__code__.co_filename == module.__file__]
    branching = [f for f in functions if "\n    if " in inspect.getsource(f)][:12]
    assert sum(rewritten(f.__code__) is not f.__code__ for f in branching) >= len(branching) - 1


def defined(text, name):
    names = {}
    exec(compile(text, name, "exec"), names)
    return names["f"]


def test_a_notebook_cell_is_found_unless_it_has_been_edited():
    text = "import numpy as np\ndef f(x):\n    return np.abs(x) if x[0] > 0 else -x\n"
    for name, shown in (("<cell 1>", text), ("<cell 2>", text.replace("-x", "+x"))):
        linecache.cache[name] = len(shown), None, shown.splitlines(keepends=True), name
    agree(defined(text, "<cell 1>"), (np.ones(2),), (-np.ones(2),))
    with pytest.raises(tdsl.TraceError, match="whose source can be read"):
        tdsl.op(defined(text, "<cell 2>"))(np.ones(2))


def test_a_function_with_no_source_is_unrolled():
    text = "def f(x, n):\n    for i in range(n):\n        x = x + i\n    return x"
    agree(defined(text, "<string>"), (np.ones(2), 30), (np.ones(2), 3), loops=0)


def test_each_lambda_on_a_line_is_its_own():
    pair = (lambda x: x if x[0] > 0 else x * 2), (lambda x: x if x[0] > 0 else x * 3)
    for function in pair:
        agree(function, (-np.ones(2),))


def test_a_traceback_has_the_users_names_and_lines():
    def run(x):
        for _ in range(len(x)):
            if x[0] > 0:
                x = x.no_such_thing
        return x

    with pytest.raises(AttributeError) as caught:
        tdsl.op(run)(np.ones(3))
    ours = [f for f in traceback.extract_tb(caught.tb) if f.filename == __file__][-1]
    assert (ours.name, ours.line) == ("run", "x = x.no_such_thing")


def test_numba_gets_a_function_as_it_was_written():
    pytest.importorskip("numba")

    def run(x):
        def folded(v):
            while v > 1:
                v = v / 2
            return v

        return tdsl.scalar(folded)(x)

    assert tdsl.op(run)(np.array([0.5, 6.0])).tolist() == [0.5, 0.75]
