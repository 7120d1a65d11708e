"""NumPy's operators, methods and protocols, attached to the tracer's tensors and numbers."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from tdsl.ir.dtypes import BOOL
from tdsl.ir.errors import DTypeError, ShapeError
from tdsl.ir.expr.expression import ONE, Expr, constant, wrap
from tdsl.ir.graph.nodes import Argument, Iota, Map, Node
from tdsl.lang.numpy.constants import evaluate, value_of, values_of
from tdsl.lang.numpy.dispatch import call_function, call_ufunc, call_ufunc_on_numbers, overrides
from tdsl.lang.numpy.known import Known
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.context import Unsupported, active, current, located, needs_value
from tdsl.lang.tracer.library import FUNCTIONS, refuse_keyword
from tdsl.lang.tracer.primitives import as_number, known_value
from tdsl.lang.tracer.shapes import equate
from tdsl.lang.tracer.symbolic import UNKNOWN_TEXT, Symbolic, concrete, is_dynamic, unwrapped
from tdsl.lang.tracer.tensor import Tensor


def _attach_to(target: type) -> Callable[[type], None]:
    def attach(methods: type) -> None:
        for name, value in vars(methods).items():
            if callable(value) or isinstance(value, property) or name == "__hash__":
                setattr(target, name, _for_users(name, value) if target is Tensor else value)

    return attach


_PURE = ("__getitem__", "__add__", "__sub__", "__mul__", "__truediv__", "__matmul__")


def _for_users(name: str, traced: Any) -> Any:
    """On constants, a method is NumPy's own."""
    if isinstance(traced, property) and name in ("T", "mT", "real", "imag"):
        return traced.getter(_for_users(name, traced.fget))
    is_ours = name.startswith("__array") or name in ("__len__", "__iter__", "__hash__")
    if is_ours or not (callable(traced) and hasattr(np.ndarray, name)):
        return traced

    def original(array: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = getattr(array, name)
        return found(*args, **kwargs) if callable(found) else found

    original.__name__ = name

    @functools.wraps(traced)
    def method(*args: Any, **kwargs: Any) -> Any:
        return evaluate(original, traced, args, kwargs, is_pure=name in _PURE)

    return method


def _method(name: str) -> Any:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return FUNCTIONS[name](self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"As `numpy.ndarray.{name}`."
    return method


def _in_place(name: str) -> Any:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> None:
        self[...] = FUNCTIONS[name](self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"As `numpy.ndarray.{name}`."
    return method


def _part(name: str) -> property:
    def assign(self: Tensor, value: Any) -> None:
        if name == "imag" and not self.element.is_complex:
            raise located(DTypeError("a real array has no imaginary part to set"))
        FUNCTIONS[name](self)[...] = value

    return property(_method(name), assign)


def _variadic(name: str) -> Any:
    """A method that takes a tuple, or its items one by one."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return FUNCTIONS[name](self, *([args] if len(args) > 1 else args), **kwargs)

    method.__name__, method.__doc__ = name, f"As `numpy.ndarray.{name}`."
    return method


def _library_function() -> str:
    """The public name of the function of another library that the user's code has called."""
    frame, name = inspect.currentframe(), "function"
    while frame is not None and not hasattr(frame.f_builtins, "entries"):
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] != "tdsl":
            name = f"{module.partition('._')[0]}.{frame.f_code.co_name}"
        frame = frame.f_back
    return name if frame else "function"


def _operators(name: str) -> tuple[Any, Any, Any]:
    """The plain, reflected and in-place forms."""

    def plain(self: Tensor, other: Any) -> Any:
        if getattr(other, "__array_ufunc__", True) is None:
            return NotImplemented
        if name == "matmul" and other.__class__.__module__.startswith("scipy.sparse."):
            return other.__rmatmul__(self)
        if overrides(other, "__array_ufunc__"):
            return getattr(np, name)(self, other)
        return FUNCTIONS[name](self, other)

    def reflected(self: Tensor, other: Any) -> Any:
        return FUNCTIONS[name](other, self)

    def in_place(self: Tensor, other: Any) -> Any:
        return FUNCTIONS[name](self, other, out=None if self.is_scalar else self)

    return plain, reflected, in_place


_NOT_REWRITTEN = (
    "It compiles where it is written in a function whose source can be read, but not inside a "
    "library, a generator, or code from exec or a prompt; there, use tdsl.where, tdsl.cond, "
    "tdsl.while_loop or @tdsl.scalar"
)
_NOT_AN_ARRAY = (
    "Data can index and slice arrays, but not lists, tuples or dicts, so make those arrays with "
    "np.array. Sizes and axes can be passed as Python ints"
)


def _is_scalar_argument(node: Node) -> bool:
    """Whether it comes from 0-d arguments alone. A call can be traced again with their values."""
    if isinstance(node, Map):
        return all(map(_is_scalar_argument, node.inputs))
    return not node.shape and isinstance(node, Argument | Iota)


def _needs_value(convert: Callable[..., Any], what: str, advice: str = _NOT_REWRITTEN) -> Any:
    def method(self: Tensor, *args: Any) -> Any:
        value = known_value(self)
        if value is None:
            raise needs_value(
                self.node,
                f"{what} needs the data of a tensor, which is not known while tracing. {advice}",
            )
        return convert(value, *args)

    method.__doc__ = "As NumPy's, for a tensor whose value is known while tracing."
    return method


_formatted = _needs_value(format, "formatting", "Return the value, and format it outside the op")


class UnsupportedAttribute(Unsupported, AttributeError):
    """Something that an ndarray has and a tensor does not."""


def _reshape_in_place(x: Tensor, shape: Any) -> None:
    """It becomes a view of what it was, so nothing else may depend on its old shape."""
    is_own = x._scope is current().scope and not (x.is_argument or x.read_only)
    if not is_own or x._has_views or x._aliases or type(x) is not Tensor:
        _refuse_attribute("assigning to the shape of this array", "write x = x.reshape(shape)")
    old = Tensor(x.node)
    vars(old).update(vars(x))
    new = old.reshape(shape)
    if new.link.is_shared() is False:
        _refuse_attribute("a shape that needs a copy", "write x = x.reshape(shape)")
    vars(x).update(vars(new), link=replace(new.link, is_shared=None))


def _set_shape(self: Tensor, shape: Any) -> None:
    if type(self) is not Known:
        return _reshape_in_place(self, shape)
    self.array.shape = values_of(shape)
    self._refresh()


def _refuse_attribute(name: str, remedy: str) -> NoReturn:
    raise located(UnsupportedAttribute(f"{name} is not supported inside an op; {remedy}"))


@_attach_to(Tensor)
class _TensorMethods:
    shape = Tensor.shape.setter(_set_shape)  # type: ignore[attr-defined]
    itemsize = property(lambda self: self.element.bytes, doc="The bytes of one element.")
    nbytes = property(lambda self: self.size * self.itemsize, doc="The bytes of all elements.")
    device = property(lambda self: "cpu", doc="As `numpy.ndarray.device`.")
    T, mT = property(_method("transpose")), property(_method("matrix_transpose"))
    real, imag = _part("real"), _part("imag")

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __rpow__, __ipow__ = _operators("pow")[1:]
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __divmod__, __rdivmod__ = _operators("divmod")[:2]
    __lt__, __le__ = _operators("less")[0], _operators("less_equal")[0]
    __gt__, __ge__ = _operators("greater")[0], _operators("greater_equal")[0]
    __eq__, __ne__ = _operators("equal")[0], _operators("not_equal")[0]
    __neg__, __pos__ = _method("negative"), _method("positive")
    __abs__, __invert__ = _method("abs"), _method("invert")
    __getitem__, __setitem__ = _method("getitem"), _method("setitem")

    def __hash__(self: Any) -> int:
        known = values_of(self) if active.trace and not self.extents else self
        if not isinstance(known, np.generic):
            raise located(DTypeError("an array cannot be hashed, nor can a number from data"))
        return hash(known)

    __bool__ = _needs_value(bool, "a branch (if, while, and, or, not, min, max)")
    __int__, __float__ = _needs_value(int, "int()"), _needs_value(float, "float()")
    __complex__ = _needs_value(complex, "complex()")
    __index__ = _needs_value(operator.index, "use as a Python integer", _NOT_AN_ARRAY)

    def item(self: Any, *at: Any) -> Any:
        """One element as a Python number."""
        if len(at) == 1 and not isinstance(at[0], tuple):
            return as_number(self.ravel()[at[0]])
        if not at and not all(equate(length, ONE) for length in self.extents):
            raise located(ShapeError("only an array of size 1 can be converted to a Python number"))
        return as_number(self[at[0] if len(at) == 1 else at] if at else self)

    def tolist(self: Any, *args: Any) -> Any:
        """A 0-d tensor as a Python number."""
        if self.extents:
            raise needs_value(
                self.node, "tolist() needs the data of a tensor; use the array itself"
            )
        return as_number(self)

    def _as_index(self: Any) -> Expr:
        is_integer = self.element.is_integer and not self.extents
        if not is_integer or (not current().scope.is_in_region and _is_scalar_argument(self.node)):
            return constant(operator.index(self))
        return wrap(unwrapped(as_number(self)))

    all, any = _method("all"), _method("any")
    argmax, argmin = _method("argmax"), _method("argmin")
    astype, clip, round = _method("astype"), _method("clip"), _method("round")
    cumprod, cumsum = _method("cumprod"), _method("cumsum")
    diagonal, trace, dot = _method("diagonal"), _method("trace"), _method("dot")
    max, min, prod, sum = _method("max"), _method("min"), _method("prod"), _method("sum")
    mean, std, var = _method("mean"), _method("std"), _method("var")
    ravel, squeeze, swapaxes = _method("ravel"), _method("squeeze"), _method("swapaxes")
    repeat, take = _method("repeat"), _method("take")
    argsort, argpartition = _method("argsort"), _method("argpartition")
    sort, partition = _in_place("sort"), _in_place("partition")
    nonzero, searchsorted = _method("nonzero"), _method("searchsorted")
    choose, put = _method("choose"), _method("put")
    reshape, transpose = _variadic("reshape"), _variadic("transpose")
    sum_to_size, view = _variadic("sum_to_size"), _method("view")
    __round__ = round

    def __pow__(self: Any, exponent: Any) -> Any:
        # NumPy's operator squares, and the square of a bool has another dtype than its power.
        if self.element is BOOL and isinstance(exponent, int) and exponent == 2:
            return FUNCTIONS["square"](self)
        return FUNCTIONS["pow"](self, exponent)

    def conj(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        """The complex conjugate. Unlike the function, it gives a real array back as it is."""
        is_itself = not (self.element.is_complex or args or kwargs)
        result: Tensor = self if is_itself else FUNCTIONS["conj"](self, *args, **kwargs)
        return result

    conjugate = conj

    def copy(self: Any, order: str = "C") -> Tensor:
        """A tensor with the same values that later writes to this one do not reach."""
        result: Tensor = FUNCTIONS["copy"](self, order)
        return result

    def __deepcopy__(self: Any, memo: Any = None) -> Tensor:
        return self.copy("K")

    __copy__ = __deepcopy__

    def flatten(self: Any, order: str = "C") -> Tensor:
        """A copy with one axis."""
        result: Tensor = self.ravel(order).copy()
        return result

    def compress(self: Any, condition: Any, axis: int | None = None) -> Any:
        """The slices along an axis where a condition holds."""
        return FUNCTIONS["compress"](condition, self, axis)

    def to_device(self: Any, device: Any, /, *, stream: Any = None) -> Any:
        """The tensor itself: an op's device is chosen by `tdsl.op`."""
        refuse_keyword("device", device)
        return self

    def fill(self: Any, value: Any) -> None:
        """Set every element."""
        self[...] = value

    def __len__(self: Any) -> int:
        if not self.extents:
            raise located(DTypeError("a 0-d tensor has no length, and cannot be iterated"))
        return operator.index(self.shape[0])

    def __iter__(self: Any) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def __format__(self: Any, specification: str) -> str:
        if active.trace and active.trace.is_describing and known_value(self) is None:
            return repr(self) if self.extents else UNKNOWN_TEXT
        return _formatted(self, specification) if specification else repr(self)

    def __getattr__(self: Any, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            if name[0] != "_" and active.trace and "is_argument" in vars(self):
                active.trace.outside.arrays.check_attribute(self, name)
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        if name in ("flat", "strides"):
            return _for_users(name, FUNCTIONS[f"ndarray.{name}"])(self)
        remedy = "use it outside the op"
        method = _for_users(name, lambda *_, **__: _refuse_attribute(f"ndarray.{name}", remedy))
        if name == "sort" and active.trace:  # which a list has too
            active.trace.outside.arrays.check_attribute(self, name)
        return (
            functools.partial(method, self) if callable(getattr(np.ndarray, name)) else method(self)
        )

    def __array__(self: Any, dtype: Any = None, copy: Any = None) -> Any:
        if (value := value_of(self)) is None:
            raise needs_value(
                self.node,
                "a tensor has no data while tracing, so it cannot go to a library's own code, nor "
                "into an array that a library holds.\n"
                "  For array[x] or array[...] = x, first make the array a tensor with np.array\n"
                "  For a function of another library, use tdsl's, or have the op call it:\n"
                f"    y = tdsl.callback({_library_function()}, tdsl.TensorSpec(shape, dtype), x)",
            )
        value.flags.writeable &= type(self) is Known  # a write to a copy would be lost
        return np.asarray(value, dtype, copy=copy or None)

    def __array_namespace__(self: Any, *, api_version: str | None = None) -> Any:
        return __import__("tdsl")

    def __array_ufunc__(self: Any, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(overrides(each, "__array_ufunc__") for each in (*inputs, *kwargs.get("out", ()))):
            return NotImplemented

        def traced(*inputs: Any, **kwargs: Any) -> Any:
            return call_ufunc(ufunc, method, inputs, kwargs)

        return evaluate(getattr(ufunc, method), traced, inputs, kwargs)

    def __array_function__(self: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if len(types) > 1 and any(
            overrides(x, "__array_function__") for x in nested.leaves((args, kwargs))
        ):
            return NotImplemented
        return evaluate(function, lambda *a, **k: call_function(function, a, k), args, kwargs)


@_attach_to(Symbolic)
class _NumberMethods:
    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return call_ufunc_on_numbers(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(each is not Symbolic and not issubclass(each, np.ndarray) for each in types):
            return NotImplemented
        if any(map(is_dynamic, nested.leaves((args, kwargs)))):
            return call_function(function, args, kwargs)
        args, kwargs = nested.map_leaves(concrete, (args, kwargs))
        return function(*args, **kwargs)
