"""`grad`, `vmap` and their kin. They take a function or an op, and work inside ops and outside.

What does the work is imported when it is first traced, since most programs never need it.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, cast

from tdsl.ir.device import Device
from tdsl.ir.errors import TraceError
from tdsl.lang.state.script import Path
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.context import current, is_differentiating
from tdsl.lang.tracer.tracing import is_tracing
from tdsl.runtime.calls import torch_tensors
from tdsl.runtime.calls.parameters import wrapping
from tdsl.runtime.calls.recording import Options
from tdsl.runtime.op import Op
from tdsl.schedule.targets import check_options

Function: TypeAlias = Callable[..., Any]
_DEFAULT = Options("cpu", "numpy", None, None)


def _derivatives() -> Any:
    from tdsl.lang.transforms import derivatives

    return derivatives


class _Transformed(Op):
    """It is pickled as the call that made it."""

    _recipe: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


def _unwrapped(name: str, f: Any) -> tuple[str, Function, Options]:
    """The name of the transformed `f`, its plain function, and its options."""
    if not callable(f):
        raise TraceError(f"tdsl.{name} takes a function, not {f!r}")
    name += f"_{getattr(f, '__name__', 'function')}"
    if isinstance(f, Op) and not is_tracing():
        return name, f.__wrapped__, f._recorder.options
    return name, f, _DEFAULT


def _transformed(
    transformation: Function,
    f: Function,
    device: Device | str | None,
    run: Callable[[Any, Any], Any],
    *arguments: Any,
    has_parameters: bool = True,
) -> Op:
    """An op with the parameters and the options of `f`. `run` takes its args and kwargs."""
    name, inner, options = _unwrapped(transformation.__name__, f)
    if is_tracing():  # where an op is only ever inlined
        return cast(Op, wrapping(None, name, run))
    function = wrapping(inner, name, run, has_parameters=has_parameters)
    options = options if device is None else replace(options, device=device)
    check_options(Device.named(options.device), options.schedule, options.fidelity)
    result = _Transformed(function, options)
    result._recipe = functools.partial(transformation, device=device), (f, *arguments)
    return result


def _argnums(argnums: Any) -> int | tuple[int, ...]:
    try:
        if isinstance(argnums, Sequence):
            return tuple(map(operator.index, argnums))
        return operator.index(argnums)
    except TypeError:
        raise TraceError(f"argnums must be an integer or several, not {argnums!r}") from None


def value_and_grad(
    f: Function, argnums: Any = 0, has_aux: bool = False, *, device: Device | str | None = None
) -> Op:
    """An op that gives the scalar `f(...)` and its gradient by the arguments at `argnums`.

    With `has_aux`, `f` returns `(value, aux)`, and the op `((value, aux), gradient)`.
    """
    numbers = _argnums(argnums)

    def run(args: Any, kwargs: Any) -> Any:
        return _derivatives().value_and_grad(f, args, kwargs, numbers, has_aux)

    return _transformed(value_and_grad, f, device, run, numbers, has_aux)


def grad(
    f: Function, argnums: Any = 0, has_aux: bool = False, *, device: Device | str | None = None
) -> Op:
    """An op that gives the gradient of the scalar `f(...)` by the arguments at `argnums`.

    With `has_aux`, `f` returns `(value, aux)`, and the op `(gradient, aux)`.
    """
    numbers = _argnums(argnums)

    def run(args: Any, kwargs: Any) -> Any:
        value, gradient = _derivatives().value_and_grad(f, args, kwargs, numbers, has_aux)
        return (gradient, value[1]) if has_aux else gradient

    return _transformed(grad, f, device, run, numbers, has_aux)


def jacobian(
    f: Function, argnums: Any = 0, has_aux: bool = False, *, device: Device | str | None = None
) -> Op:
    """An op that gives all derivatives of `f`, in shape `result.shape + argument.shape`."""
    numbers = _argnums(argnums)

    def run(args: Any, kwargs: Any) -> Any:
        return _derivatives().jacobian(f, args, kwargs, numbers, has_aux)

    return _transformed(jacobian, f, device, run, numbers, has_aux)


def hessian(
    f: Function, argnums: Any = 0, has_aux: bool = False, *, device: Device | str | None = None
) -> Op:
    """An op that gives the Jacobian of the Jacobian of `f`."""
    numbers = _argnums(argnums)

    def first(*args: Any, **kwargs: Any) -> Any:
        return _derivatives().jacobian(f, args, kwargs, numbers, has_aux)

    def run(args: Any, kwargs: Any) -> Any:
        return _derivatives().jacobian(first, args, kwargs, numbers, has_aux, is_forward=True)

    return _transformed(hessian, f, device, run, numbers, has_aux)


def vmap(
    f: Function, in_axes: Any = 0, out_axes: Any = 0, *, device: Device | str | None = None
) -> Op:
    """An op that applies `f` to each slice along `in_axes`, and stacks along `out_axes`.

    An axis is an integer, or None for a value that all slices share. Either parameter may be nested
    like the arguments or the results. Keyword arguments are mapped along their first axis.
    """

    def run(args: Any, kwargs: Any) -> Any:
        from tdsl.lang.transforms import mapping

        return mapping.vmap(f, args, kwargs, in_axes, out_axes)

    # The defaults of `f` are not mapped, so the op must not fill them in.
    return _transformed(vmap, f, device, run, in_axes, out_axes, has_parameters=False)


def _remembered(make: Callable[[Function, bool], Any]) -> Callable[[Function, bool], Any]:
    """So that a second call with the same function compiles nothing."""
    cached = functools.lru_cache(64)(make)

    def find(f: Function, has_aux: bool) -> Any:
        return (cached if isinstance(f, Hashable) and not is_tracing() else make)(f, has_aux)

    return find


@_remembered
def _jvp_op(f: Function, has_aux: bool) -> Op:
    return _transformed(
        jvp, f, None, lambda args, _: _derivatives().jvp(f, *args, has_aux), has_parameters=False
    )


def jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> Any:
    """`f(*primals)` and its derivative in the direction `tangents`, by forward mode."""
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise TraceError("jvp: primals and tangents must be tuples, with an item for each argument")
    return _jvp_op(f, has_aux)(tuple(primals), tuple(tangents))


@_remembered
def _vjp_op(f: Function, has_aux: bool) -> Any:
    from tdsl.runtime.backward import Vjp

    name, inner, options = _unwrapped("vjp", f)
    return Vjp(name, f, inner, has_aux, options)


def vjp(f: Function, *primals: Any, has_aux: bool = False) -> Any:
    """`f(*primals)`, and a function from its cotangent to a tuple of the primals' cotangents."""
    if is_tracing():
        return _derivatives().vjp(f, primals, has_aux)
    return _vjp_op(f, has_aux)(*primals)


def stop_gradient(x: Any) -> Any:
    """The same values, which every derivative takes for constants."""

    if not is_tracing():
        return nested.map_leaves(lambda y: y.detach() if torch_tensors.is_tensor(y) else y, x)
    from tdsl.lang.transforms import custom

    return custom.stop_gradient(x)


class custom_vjp:
    """A decorator for a function whose derivative you give yourself, with `defvjp`.

    The arguments at `nondiff_argnums` may be anything, and are passed first to the backward rule.
    """

    def __init__(self, fun: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._function, self._fixed = fun, tuple(sorted(nondiff_argnums))
        self._rules: tuple[Function, Function] | None = None

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """`fwd(*args)` gives `(result, residuals)`, and `bwd(residuals, cotangent)` a tuple of
        gradients, one for each argument."""
        self._rules = fwd, bwd

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._inline if is_tracing() else self._function)(*args, **kwargs)

    def _inline(self, /, *args: Any, **kwargs: Any) -> Any:
        from tdsl.lang.transforms import calls, custom

        if not is_differentiating():
            return calls.call(self._function, *args, **kwargs)
        name = getattr(self._function, "__name__", "custom_vjp")
        current().outside.guards.identity(
            self._rules, Path("", name, watched=(vars(self), "_rules"))
        )
        if self._rules is None:
            raise TraceError(f"{name} has no rule yet; call {name}.defvjp(fwd, bwd)")
        bound = inspect.signature(self._function).bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.kwargs:
            raise TraceError(
                f"{name}: a function with a custom rule takes no keyword-only argument"
            )
        return custom.with_rule(name, *self._rules, bound.args, self._fixed)
