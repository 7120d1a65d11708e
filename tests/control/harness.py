"""Running a function under `tdsl.op`, and as plain Python, and demanding the same of both."""

import copy
import re

import numpy as np

import tdsl
from tests.lang.harness import assert_same


def agree(function, *calls, loops=None, rtol=0.0):
    """Each call is a tuple of arguments. `loops` is how many the first call's graph must have."""
    op = tdsl.op(function)
    for args in calls:
        theirs, ours = copy.deepcopy(args), copy.deepcopy(args)
        try:
            with np.errstate(all="ignore"):
                expected = function(*theirs)
        except Exception as error:
            assert_raises(type(error), op, ours)
            continue
        assert_same(op(*ours), expected, rtol)
        assert_same(
            *[[x for x in each if isinstance(x, np.ndarray)] for each in (ours, theirs)], rtol
        )
    if loops is not None:
        assert count_loops(op, *calls[0]) == loops
    return op


def assert_raises(kind, op, args):
    try:
        op(*args)
    except kind:
        return
    raise AssertionError(f"Python raises {kind.__name__}, and the op does not")


def count_loops(op, *args):
    return len(re.findall(r"\bfor k\d+ in ", op.compile(*args).ir("traced")))
