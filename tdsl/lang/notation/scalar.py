"""`@tdsl.scalar`: functions of numbers, with real control flow, that broadcast like ufuncs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from tdsl.ir.dtypes import BOOL
from tdsl.ir.errors import DTypeError, TraceError
from tdsl.lang.numpy.promotion import operand, result_type
from tdsl.lang.tracer.context import DomainError, add_check, current
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import apply, arithmetic_dtype, as_tensor, reduce
from tdsl.lang.tracer.tensor import Tensor


def scalar(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function of numbers with numba, and apply it to each element of its arguments.

    The result's dtype is the one that numba infers. The function may call `math`, NumPy's scalar
    functions and other Python functions, but may not allocate or recurse. Division by zero acts as
    in NumPy, and if the function raises for any element, the call raises a ValueError.
    """
    if not inspect.isfunction(function):
        raise TraceError(f"tdsl.scalar takes a Python function, not a {type(function).__name__}")
    signature = inspect.signature(function)
    if not 0 < function.__code__.co_argcount == len(signature.parameters):
        raise TraceError(f"{function.__name__} must have positional parameters, and no others")

    elementwise = library(function.__name__, listed=False, elementwise=True)(_apply)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        # As an argument, the function has what it reads guarded outside an op too.
        return elementwise(function, *bound.args)

    vars(call)["scalar_function"] = function
    return call


def _apply(function: Callable[..., Any], *args: Any) -> Tensor:
    from tdsl.lang.notation.scalar_compiler import compile_scalar  # numba is slow to import

    inputs = [as_tensor(each) for each in args]
    if any(each.element.is_complex for each in inputs):
        raise DTypeError("a scalar function takes real numbers; pass the two parts")
    compute = tuple(arithmetic_dtype(each.element) for each in inputs)
    value, raises = compile_scalar(current().outside.real_function(function), compute)
    if raises is not None:
        raised = apply(raises, inputs, compute, BOOL)
        failed = reduce("max", [raised], range(raised.ndim), BOOL, BOOL)
        add_check(failed.node, DomainError, "the function raised an exception for some element")
    # A function of 16-bit floats gives them back, as a ufunc does.
    common = result_type(*map(operand, args))
    is_narrow = value.result.is_float and value.result is arithmetic_dtype(common)
    return apply(value, inputs, compute, common if is_narrow else value.result)
