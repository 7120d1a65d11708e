"""Random numbers. The script draws them with the user's own generator, just before each launch.

They are then inputs like any other. A draw while tracing only shows their shape and dtype, and the
generator is put back afterwards.
"""

from __future__ import annotations

import functools
import pickle
import random
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tdsl.lang.numpy import constants
from tdsl.lang.state import ownership
from tdsl.lang.state.drawing_ahead import DrawingAhead
from tdsl.lang.state.script import Path
from tdsl.lang.state.stand_ins import is_stand_in, real_class, state_of
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.context import DomainError, add_check, current
from tdsl.lang.tracer.library import FUNCTIONS
from tdsl.lang.tracer.primitives import as_tensor
from tdsl.lang.tracer.shapes import broadcast_shapes
from tdsl.lang.tracer.symbolic import Symbolic, concrete, number
from tdsl.lang.tracer.tensor import Tensor
from tdsl.lang.tracer.unrolling import Abandoned

if TYPE_CHECKING:
    from tdsl.lang.state.outside import Outside

_NUMPY_SOURCES = ("Generator", "RandomState", "BitGenerator", "SeedSequence")


def is_source(kind: type) -> bool:
    numpy = sys.modules.get("numpy.random")  # not imported here, because that is slow
    sources = [getattr(numpy, name) for name in _NUMPY_SOURCES] if numpy else []
    return issubclass(kind, (random.Random, *sources))


def saved(source: Any) -> Callable[[], Any]:
    """A function that puts a generator back as it is now."""
    if isinstance(source, random.Random):
        is_repeatable = not isinstance(source, random.SystemRandom)
        return functools.partial(source.setstate, source.getstate()) if is_repeatable else tuple
    if hasattr(source, "get_state"):
        return functools.partial(source.set_state, source.get_state(legacy=False))
    bits = getattr(source, "bit_generator", source)
    return (
        functools.partial(setattr, bits, "state", bits.state)
        if hasattr(bits, "random_raw")
        else tuple
    )


def _shared_generator() -> Any:
    """The one behind `np.random.*`."""
    return sys.modules["numpy.random"].mtrand._rand


def _without_draws(function: Any, run: Callable[[], Any]) -> Any:
    torch = sys.modules["torch"]
    before, result = torch.get_rng_state(), run()
    if not torch.equal(before, torch.get_rng_state()):
        torch.set_rng_state(before)
        raise ownership.refusal(
            f"torch's {function.__name__} would give the same numbers on every call; draw outside "
            "the op and pass the tensor in, or use np.random"
        )
    return result


class Source:
    """Stands in for a generator. Each of its methods is a draw."""

    def __init__(self, draws: Draws, real: Any, path: Path) -> None:
        self._draws, self._real, self._path = draws, real, path

    __class__ = property(lambda self: type(self._real))

    def __getattr__(self, name: str) -> Any:
        value, path = getattr(self._real, name), self._path
        if name == "spawn":
            raise ownership.refusal(
                "spawn cannot be undone if an op compiles again; call it outside"
            )
        if callable(value):
            return functools.partial(self._draws.method, self, name)
        return self._draws.draw(lambda: value, f"{path.text}.{name}", name, [self], (), {}, False)


class Draws:
    def __init__(self, outside: Outside) -> None:
        self.outside = outside
        self.watched: list[Any] = []  # generators that libraries' objects hold
        self._count = 0
        self._undo: dict[str, Callable[[], Any]] = {}  # by the generator's register
        self.ahead = DrawingAhead(outside)
        self.count = 0  # of the script's lines that draw, which nothing can take back

    def commit(self, loop: Any) -> None:
        self.count += 1
        self.ahead.commit(loop)

    def undo(self) -> None:
        while self._undo:
            self._undo.popitem()[1]()

    def takes(self, function: Any, args: Any, kwargs: Any) -> bool:
        """Whether a library's function makes a generator, or is given one."""
        if str(getattr(function, "__module__", "")).startswith("numpy.random"):
            return True
        if isinstance(function, type) and is_source(function):
            return True
        return any(type(each) is Source for each in (*args, *kwargs.values()))

    def call(self, function: Any, args: Any, kwargs: Any, used: Sequence[Any] = ()) -> Any:
        name = getattr(function, "__name__", "a draw")
        given = [each for each in (*args, *kwargs.values()) if type(each) is Source]
        if not (used or given or isinstance(function, type) or name == "default_rng"):
            used = [_shared_generator()]
        given += [self.outside.load_fixed(each, "a generator") for each in used]
        return self.draw(
            function, self.outside.script.constant(function), name, given, args, kwargs
        )

    def noticing(self, function: Any, args: Any, kwargs: Any, run: Callable[..., Any]) -> Any:
        """A library's function that turns out to use `np.random.*`, as SciPy's `rvs` does."""
        if str(getattr(function, "__module__", "")).startswith("torch"):
            return _without_draws(function, functools.partial(run, args, kwargs))
        sources = self.watched + ([_shared_generator()] if "numpy.random" in sys.modules else [])
        draws, before, undo = self._count, pickle.dumps(sources), list(map(saved, sources))
        result = run(args, kwargs)
        if self._count > draws or pickle.dumps(sources) == before:
            return result
        for each in undo:
            each()
        return self.call(function, args, kwargs, sources)

    def method(self, source: Source, name: str, /, *args: Any, **kwargs: Any) -> Any:
        formula = _FORMULAS.get(name)
        if isinstance(source._real, random.Random):
            formula = _FORMULAS_OF_PYTHON.get(name)
            if formula and args:
                return formula(functools.partial(self._plain, source), *args, **kwargs)
        elif formula and (name == "shuffle" or constants.holds_tensor((args, kwargs))):
            return formula(functools.partial(self._plain, source), *args, **kwargs)
        return self._plain(source, name, *args, **kwargs)

    def _plain(self, source: Source, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if (out := kwargs.pop("out", None)) is not None:
            out[...] = self._plain(source, name, *args, **{"size": out.shape} | kwargs)
            return out
        text = f"{source._path.text}.{name}"
        return self.draw(getattr(source._real, name), text, name, [source], args, kwargs)

    def draw(
        self,
        function: Any,
        text: str,
        name: str,
        sources: list[Source],
        args: Any,
        kwargs: Any,
        is_call: bool = True,
    ) -> Any:
        outside, script = self.outside, self.outside.script
        if any(scope.is_trial for scope in current().scope.outwards()):
            raise Abandoned
        values, texts = zip(
            *[self._argument(x, name) for x in (*args, *kwargs.values(), None)], strict=True
        )
        for source in sources:
            if (register := source._path.text) not in self._undo:
                self._undo[register], script.has_draws = saved(source._real), True
                script.read(f"undo.append({script.call(saved, register)})", source._path.name)
        result = function(
            *values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=False))
        )
        self.count += not current().scope.is_in_region
        if current().scope.is_in_region:
            keywords = dict(zip(kwargs, texts[len(args) :], strict=False))
            return self.ahead.draw(
                result if is_call else None, name, text, texts[: len(args)], keywords
            )
        named = [f"{key}={each}" for key, each in zip(kwargs, texts[len(args) :], strict=False)]
        text += f"({', '.join([*texts[: len(args)], *named])})" * is_call
        register = script.read(text, name, is_pure=False)
        self._count += 1
        return outside.load(result, Path(register, name, "made"))

    def _argument(self, value: Any, name: str) -> tuple[Any, str]:
        """Its value now, and how the script gets its value in each call."""
        outside, script = self.outside, self.outside.script
        if type(value) is Source:
            return value._real, value._path.text
        if type(value) is Symbolic and (text := script.expression(value.expr)):
            return outside.sizes.hint(value.expr), text
        if isinstance(value, Tensor) and (found := outside.arrays.unchanged(value)):
            return found.value, found.path.text
        if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
            values, texts = zip(*[self._argument(x, name) for x in (*value, None)], strict=True)
            kind = tuple if isinstance(value, tuple) else list
            return kind(values[:-1]), f"{kind.__name__}([{', '.join(texts[:-1])}])"
        if is_stand_in(value) and state_of(value).path:
            return state_of(value).real, state_of(value).path.text
        known = constants.values_of(concrete(real_class(value)))
        if any(isinstance(each, Tensor) for each in nested.leaves(known)):
            raise ownership.refusal(
                f"{name} draws before the op runs, so it cannot take a value that the op computes; "
                "make a plain draw and transform the result, as in rng.random(shape) < p"
            )
        known = known.copy() if isinstance(known, np.ndarray) else known
        return known, script.constant(known)


# With parameters that the op computes, NumPy's own formulas give its numbers from a plain draw.


def _size(size: Any, *parameters: Any) -> Any:
    shape = broadcast_shapes(*[as_tensor(each).extents for each in parameters])
    return tuple(map(number, shape)) if size is None else size


def _scale(value: Any) -> Tensor:
    scale = as_tensor(value).astype(np.float64)
    add_check((scale < 0).any().node, DomainError, "scale < 0")
    return scale


def _normal(draw: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return loc + _scale(scale) * draw("standard_normal", _size(size, loc, scale) or None)


def _uniform(draw: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    low, high = (as_tensor(each).astype(np.float64) for each in (low, high))
    return low + (high - low) * draw("random", _size(size, low, high) or None)


def _exponential(draw: Any, scale: Any = 1.0, size: Any = None) -> Any:
    return _scale(scale) * draw("standard_exponential", _size(size, scale) or None)


def _permutation(draw: Any, x: Any, axis: int = 0) -> Any:
    x = as_tensor(x)
    if not x.ndim:
        return draw("permutation", x)
    return FUNCTIONS["take"](x, draw("permutation", x.shape[axis]), axis)


def _shuffle(draw: Any, x: Any, axis: int = 0) -> None:
    if isinstance(x, Tensor):
        x[...] = _permutation(draw, x, axis)
    else:
        x[:] = [x[k] for k in draw("permutation", len(x)).tolist()]


def _choice(draw: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(a, Tensor) or not a.ndim:
        return draw("choice", a, *args, **kwargs)
    axis = kwargs.pop("axis", 0)
    return FUNCTIONS["take"](a, draw("choice", a.shape[axis], *args, **kwargs), axis)


def _shuffle_list(draw: Any, x: Any) -> None:
    order = list(range(len(x)))
    for k in reversed(order[1:]):
        other = concrete(draw("randrange", k + 1))
        x[k], x[other] = x[other], x[k]


_FORMULAS: dict[str, Callable[..., Any]] = {
    "normal": _normal,
    "lognormal": lambda draw, mean=0.0, sigma=1.0, size=None: np.exp(
        _normal(draw, mean, sigma, size)
    ),
    "uniform": _uniform,
    "exponential": _exponential,
    "permutation": _permutation,
    "shuffle": _shuffle,
    "choice": _choice,
}
_FORMULAS_OF_PYTHON: dict[str, Callable[..., Any]] = {
    "shuffle": _shuffle_list,
    "choice": lambda draw, items: items[draw("randrange", len(items))],
}
