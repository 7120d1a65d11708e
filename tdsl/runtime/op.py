"""`tdsl.op`: a Python function that compiles itself when it is called."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

from tdsl.ir.device import Device
from tdsl.ir.errors import OptionError, TraceError
from tdsl.ir.specs import TensorSpec
from tdsl.lang.numpy.promotion import TABLES
from tdsl.runtime import host
from tdsl.runtime.cache.variants import CacheInfo
from tdsl.runtime.calls.recording import Options
from tdsl.runtime.dispatch import Dispatcher
from tdsl.runtime.program import Program, result_specs
from tdsl.schedule.options import Schedule
from tdsl.schedule.targets import check_options


class Op:
    """What `tdsl.op` returns. It takes the function's arguments, and `out=` for its results."""

    __name__: str
    __qualname__: str
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self.__name__ = self.__qualname__ = type(function).__name__  # if it has no name of its own
        functools.update_wrapper(self, function, updated=())
        self._dispatcher = dispatcher = Dispatcher(function, self.__name__, options)
        self._recorder, self._cache = dispatcher.recorder, dispatcher.cache
        self._entry = self._recorder.parameters.entry(dispatcher.direct, dispatcher.call)

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    else:
        # A method that passed `*args` on would take as long as a whole small call.
        __call__ = property(operator.attrgetter("_entry"))

    def compile(self, /, *args: Any, **kwargs: Any) -> Program:
        """Compile without running. Each array may be given as a `TensorSpec`."""
        return Program(self._entry, self._dispatcher, self._row(args, kwargs))

    def output_specs(self, /, *args: Any, **kwargs: Any) -> tuple[TensorSpec, ...]:
        """The shape and dtype of each result, from tracing alone. Takes what `compile` takes."""
        with host.compiling():
            recording, context, _ = self._dispatcher.record(self._row(args, kwargs))
            return result_specs(recording.traced, context.sizes)

    def cache_info(self) -> CacheInfo:
        """The counts `compiles`, `hits`, `disk_hits` and `variants`."""
        return self._cache.info()

    def cache_clear(self) -> None:
        """Forget all traces, machine code and counts, so that the next call starts afresh."""
        self._dispatcher.clear()

    def _inline(self, /, *args: Any, **kwargs: Any) -> Any:
        """A call from inside another op."""
        return self._recorder.inline(*self._recorder.parameters.row(*args, **kwargs))

    def _row(self, args: Any, kwargs: Any) -> list[Any]:
        out, row = self._recorder.parameters.row(*args, **kwargs)
        if out is not None:
            raise TraceError(f"{self.__name__}: pass out= when calling, not when compiling")
        return row

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Machine code stays behind: an op compiles where it lands."""
        function, found = self.__wrapped__, sys.modules.get(self.__module__)
        for name in self.__qualname__.split("."):
            found = getattr(found, name, None)
        if found is self and self.__module__ != "__main__":
            return self.__qualname__
        return Op, (self._twin if found is self else function, self._recorder.options)

    @functools.cached_property
    def _twin(self) -> Callable[..., Any]:
        """The function under a name that pickle can look up, now that the op has taken its own.

        A script's op cannot go by name, because cloudpickle must send its function by value.
        """
        f: Any = self.__wrapped__
        twin = types.FunctionType(f.__code__, f.__globals__, None, f.__defaults__, f.__closure__)
        twin.__kwdefaults__, twin.__qualname__ = f.__kwdefaults__, f"{self.__qualname__}._twin"
        return twin

    def __repr__(self) -> str:
        return f"<tdsl.op {self.__qualname__}>"


class _Method(functools.partial[Any]):
    """An op bound to an instance."""

    func: Op

    def compile(self, /, *args: Any, **kwargs: Any) -> Program:
        program = self.func.compile(*self.args, *args, **kwargs)
        program._bound = self.args
        return program

    def output_specs(self, /, *args: Any, **kwargs: Any) -> tuple[TensorSpec, ...]:
        return self.func.output_specs(*self.args, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)


@overload
def op(fn: Callable[..., Any], *args: Any, **options: Any) -> Op: ...
@overload
def op(**options: Any) -> Callable[[Callable[..., Any]], Op]: ...
def op(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    device: Device | str = "cpu",
    promotion: str = "numpy",
    schedule: Schedule | None = None,
    fidelity: str | None = None,
) -> Any:
    """Compile a function of arrays to fused machine code. Use it as a call or as a decorator.

    The function is traced at its first call, and again only when a call has other dtypes, ranks or
    layouts, or fails a guard. `device` is a `Device` or its name. `promotion` is "numpy" or "torch"
    and says whose dtype rules apply. `schedule` is a `Schedule`. `fidelity` is "lofi", "hifi2",
    "hifi3" or "hifi4", and affects only the estimate of a modeled device's matrix products.
    """
    check_options(Device.named(device), schedule, fidelity)  # here, and not at the first call
    if promotion not in TABLES:
        raise OptionError(f"promotion must be one of {', '.join(TABLES)}, not {promotion!r}")
    if fn is None:
        return lambda fn: op(fn, device, promotion, schedule, fidelity)
    if not callable(fn):
        raise TraceError(f"tdsl.op takes a function, not {fn!r}; give options by keyword")
    options = Options(device, promotion, schedule, fidelity)
    return Op(fn.__wrapped__ if isinstance(fn, Op) else fn, options)
