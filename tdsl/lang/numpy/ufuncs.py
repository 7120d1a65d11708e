"""What all elementwise functions share: promotion, and the keywords of a NumPy ufunc."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tdsl.ir.dtypes import BOOL, DType
from tdsl.ir.errors import DTypeError
from tdsl.lang.numpy.promotion import (
    Operand,
    elementwise_types,
    operand,
    require_castable,
    result_type,
)
from tdsl.lang.numpy.selection import in_place
from tdsl.lang.numpy.writing import store
from tdsl.lang.tracer.context import current
from tdsl.lang.tracer.library import FUNCTIONS, library, refuse_keyword
from tdsl.lang.tracer.primitives import apply, arithmetic_dtype, as_dtype, as_tensor, cast, fresh
from tdsl.lang.tracer.tensor import Tensor

Elementwise = Callable[..., Tensor]


def ufunc(*names: str) -> Callable[[Elementwise], Elementwise]:
    """Register a function whose positional parameters are all tensors or Python numbers."""

    def register(function: Elementwise) -> Elementwise:
        arity, options = function.__code__.co_argcount, function.__kwdefaults__ or {}

        @functools.wraps(function)
        def call(
            *args: Any,
            out: Any = None,
            where: Any = True,
            dtype: Any = None,
            casting: str = "same_kind",
            **keywords: Any,
        ) -> Tensor:
            if len(args) == arity + 1:
                args, out = args[:-1], args[-1]
            if len(args) != arity:
                raise DTypeError(f"takes {arity} operands, not {len(args)}")
            for keyword in keywords.keys() - options:
                refuse_keyword(keyword, keywords.pop(keyword))
            operands = [operand(each) for each in args]
            selection = None
            # An integer power checks its exponents, so it must not see those that are left out.
            if function.__name__ != "pow" or not getattr(operands[1], "element", BOOL).is_integer:
                selection, operands = in_place(operands) or (None, operands)
            if dtype is None:
                result = function(*operands, **keywords)
            else:
                partial = functools.partial(function, **keywords)
                result = _with_dtype(partial, operands, as_dtype(dtype), casting)
            if selection is not None:
                result = selection.like(result)
            if out is not None:
                return store(out, result, where, casting)
            return fresh(result) if any(result is each for each in operands) else result

        return library(*(names or (function.__name__,)), elementwise=True)(call)

    return register


def _with_dtype(function: Elementwise, operands: list[Any], dtype: DType, casting: str) -> Tensor:
    if dtype is BOOL and (result := function(*operands)).element is BOOL:
        return result
    for each in operands:
        if isinstance(each, Tensor):
            require_castable(each.element, dtype, casting)
    result = function(*[as_tensor(each, dtype) for each in operands])
    if result.element is not dtype:
        raise DTypeError(f"cannot give a result of dtype {dtype.numpy}")
    return result


def converted(value: Operand, dtype: DType) -> Tensor:
    """A tensor that gives `value`, rounded to `dtype`, once it is read as the arithmetic dtype."""
    if isinstance(value, Tensor) and (arithmetic_dtype(dtype) is dtype or value.itemsize == 1):
        return value
    return as_tensor(value, dtype)


def scalar_op(op: str, *operands: Operand) -> Tensor:
    """One scalar operation, under the promotion rule of its name."""
    common, result = elementwise_types(op, *operands)
    if common.is_complex:
        return as_tensor(
            FUNCTIONS["complex.scalar_op"](op, *[as_tensor(x, common) for x in operands])
        )
    compute = arithmetic_dtype(common)
    # PyTorch scales a 16-bit tensor by a number that it has not rounded to 16 bits.
    exact = op in ("multiply", "divide") and current().promotion == "torch"
    inputs = [
        converted(each, compute if exact and not getattr(each, "ndim", 0) else common)
        for each in operands
    ]
    return apply(op, inputs, [compute] * len(inputs), result)


def promoted(name: str, *operands: Operand) -> list[Tensor]:
    """The operands, as tensors of the dtype that the rule of this name gives them."""
    common = elementwise_types(name, *operands)[0]
    return [as_tensor(each, common) for each in operands]


def in_common(*operands: Operand) -> list[Tensor]:
    common = result_type(*operands)
    return [as_tensor(each, common) for each in operands]


def rounded_once(name: str, formula: Elementwise, *operands: Operand) -> Tensor:
    """A formula of several steps, which for 16-bit floats all run in float32."""
    inputs = promoted(name, *operands)
    dtype = inputs[0].element
    return cast(formula(*[cast(each, arithmetic_dtype(dtype)) for each in inputs]), dtype)
