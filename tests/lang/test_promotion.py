"""Both promotion tables against the real libraries, on every dtype and kind of operand."""

import itertools
import warnings

import numpy as np
import pytest

import tdsl
from tdsl.ir.dtypes import TENSOR_DTYPES
from tests.lang.harness import Recording

DTYPES = [dtype.numpy for dtype in TENSOR_DTYPES]
TORCH_DTYPES = [dtype for dtype in DTYPES if dtype.name not in ("uint16", "uint32", "uint64")]
NUMBERS = [True, 1, 1.0]
UFUNCS = sorted(
    {
        getattr(np, name).__name__
        for name in tdsl.__all__
        if isinstance(getattr(np, name, None), np.ufunc) and not getattr(np, name).signature
    }
    - {"divmod", "conjugate"}
)


def outcome(function, operands):
    try:
        return str(function(*operands).dtype).removeprefix("torch.")
    except (TypeError, RuntimeError):
        return None


def differences(ours, theirs, cases, promotion="numpy", convert=lambda value: value):
    """Every case is evaluated inside one trace, where the operands are captured arrays."""
    found = []

    def compare():
        for case in cases:
            tensors = [tdsl.asarray(x) if isinstance(x, np.ndarray) else x for x in case]
            with warnings.catch_warnings(action="ignore"):
                got, wanted = outcome(ours, tensors), outcome(theirs, map(convert, case))
            if got != wanted:
                found.append(([getattr(x, "dtype", x) for x in case], got, wanted))

    Recording(compare, promotion=promotion)
    return found


def cases_of(arrays, arity):
    cases = itertools.product([*arrays, *NUMBERS], repeat=arity)
    return [case for case in cases if any(isinstance(each, np.ndarray) for each in case)]


@pytest.mark.parametrize("name", [*UFUNCS, "round"])
def test_numpy_elementwise(name):
    theirs = getattr(np, name)
    # For these three, ml_dtypes departs from what NumPy does with float16.
    odd = tdsl.bfloat16 if name in ("degrees", "radians", "float_power") else np.void
    arrays = [np.ones(1, dtype) for dtype in DTYPES if dtype != odd]
    cases = cases_of(arrays, getattr(theirs, "nin", 1))
    assert not differences(getattr(tdsl, name), theirs, cases)


@pytest.mark.parametrize(
    "function",
    [lambda a, b: np.where(True, a, b), lambda a, b: np.clip(a, b, b), lambda a, b: a @ b],
)
def test_numpy_joins(function):
    arrays = [np.ones(1, dtype) for dtype in DTYPES if dtype != tdsl.bfloat16]
    assert not differences(function, function, list(itertools.product(arrays, repeat=2)))


REDUCTIONS = "sum prod mean var std amax amin all any argmax argmin count_nonzero cumsum cumprod"


@pytest.mark.parametrize("name", REDUCTIONS.split())
def test_numpy_reductions(name):
    cases = [(np.ones((2, 2), dtype), 0) for dtype in DTYPES]
    assert not differences(getattr(tdsl, name), getattr(np, name), cases)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def to_torch(value):
    import torch

    if not isinstance(value, np.ndarray):
        return value
    return torch.ones(value.shape, dtype=getattr(torch, value.dtype.name))


def torch_differences(ours, theirs, cases):
    """PyTorch lacks kernels for some operands; where it has one, the dtype must be the same."""
    return [each for each in differences(ours, theirs, cases, "torch", to_torch) if each[2]]


TORCH_UNARY = (
    "abs acos acosh asin asinh atan atanh bitwise_not ceil cos cosh deg2rad erf exp exp2 expm1 "
    "floor isfinite isinf isnan log log10 log1p log2 logical_not negative positive reciprocal relu "
    "round rsqrt sigmoid sign signbit sin sinh sqrt square tan tanh trunc"
)
TORCH_BINARY = (
    "add subtract multiply divide floor_divide remainder fmod pow maximum minimum fmax fmin atan2 "
    "copysign hypot logaddexp nextafter bitwise_and bitwise_or bitwise_xor bitwise_left_shift "
    "bitwise_right_shift less less_equal greater greater_equal not_equal logical_and logical_or"
)
TORCH_ARRAYS = [np.ones(shape, dtype) for dtype in TORCH_DTYPES for shape in ((), (1,))]


@pytest.mark.parametrize("name", [*TORCH_UNARY.split(), *TORCH_BINARY.split()])
def test_torch_elementwise(torch, name):
    cases = cases_of(TORCH_ARRAYS, 1 if name in TORCH_UNARY.split() else 2)
    assert not torch_differences(getattr(tdsl, name), getattr(torch, name), cases)


def test_torch_where(torch):
    assert not torch_differences(
        lambda a, b: tdsl.where(True, a, b),
        lambda a, b: torch.where(torch.tensor(True), a, b),
        cases_of(TORCH_ARRAYS, 2),
    )


@pytest.mark.parametrize("name", [*REDUCTIONS.split(), "logsumexp", "var_mean", "std_mean"])
def test_torch_reductions(torch, name):
    def first(function):
        return lambda x: function(x, 0)[1] if name.endswith("_mean") else function(x, 0)

    cases = [(np.ones((2, 2), dtype),) for dtype in TORCH_DTYPES]
    compare = (first(getattr(tdsl, name)), first(getattr(torch, name)), cases)
    if name.startswith("arg"):
        assert not torch_differences(*compare)
    else:
        assert not differences(*compare, "torch", to_torch)


@pytest.mark.parametrize("shape", [(2, 2), (1, 2), ()])
def test_torch_sum_to_size(torch, shape):
    cases = [(np.ones((2, 2), dtype),) for dtype in TORCH_DTYPES]
    assert not differences(*[lambda x: x.sum_to_size(shape)] * 2, cases, "torch", to_torch)


def test_torch_refuses_to_subtract_bools(torch):
    assert not differences(
        tdsl.subtract, torch.subtract, cases_of(TORCH_ARRAYS, 2), "torch", to_torch
    )
