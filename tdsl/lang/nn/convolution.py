"""Convolution and pooling, in PyTorch's layout: batch, channels, then the spatial axes."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tdsl.ir.dtypes import INT64, DType
from tdsl.ir.errors import ShapeError
from tdsl.ir.expr import algebra
from tdsl.ir.expr.expression import ONE, ZERO, Expr, constant
from tdsl.ir.graph.nodes import Shape
from tdsl.ir.records import record
from tdsl.lang.nn.operands import pad_or_crop, per_channel
from tdsl.lang.numpy import elementwise, views
from tdsl.lang.numpy.creation import arange
from tdsl.lang.numpy.einsum import sum_of_products
from tdsl.lang.numpy.movement import flip
from tdsl.lang.numpy.padding import pad_with
from tdsl.lang.numpy.promotion import result_type
from tdsl.lang.tracer import dynamic
from tdsl.lang.tracer.context import DomainError, current, decide, located, user_source
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import (
    ArrayLike,
    arithmetic_dtype,
    as_tensor,
    cast,
    default_dtype,
    fresh,
    iota,
    reduce,
    reindex,
)
from tdsl.lang.tracer.shapes import as_sequence, count, describe, equate, extent, hint, integer
from tdsl.lang.tracer.tensor import Tensor

_LONGEST_FIXED_KERNEL = 16  # a model has few kernel sizes, and short loops are best unrolled


@record
class _Slide:
    """How a window moves along one axis."""

    length: Expr
    taps: Expr
    stride: int
    dilation: int
    before: Expr
    after: Expr
    steps: Expr

    @property
    def overhang(self) -> Expr:
        """How far past the end the last window reaches; `ceil_mode` can make it exceed `after`."""
        return self.position(self.steps - 1, self.taps - 1) + 1 - self.before - self.length

    def may_overhang(self, margin: Expr) -> bool:
        if self.overhang.is_dynamic:
            return not dynamic.is_certain(self.overhang <= margin)
        return decide(self.overhang > margin)

    def position(self, step: Expr, tap: Expr) -> Expr:
        return step * self.stride + tap * self.dilation

    def taps_within(self, step: Expr, start: Expr, stop: Expr) -> Expr:
        first, last = (
            algebra.ceil_divide(x - step * self.stride, self.dilation) for x in (start, stop)
        )
        return algebra.minimum(last, self.taps) - algebra.maximum(first, 0)


def _for_each_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    values = as_sequence(value)
    if len(values) not in (1, rank):
        raise ShapeError(f"{name} has {len(values)} values for {rank} spatial axes")
    return values * rank if len(values) == 1 else values


def _positive(name: str, value: Any, rank: int) -> list[int]:
    numbers = [operator.index(each) for each in _for_each_axis(name, value, rank)]
    if min(numbers) < 1:
        raise DomainError(f"{name} must be positive, not {tuple(numbers)}")
    return numbers


def _margins(padding: Any, length: Expr, span: Expr, stride: int) -> tuple[Expr, Expr]:
    if not isinstance(padding, str):
        before, after = map(integer, _for_each_axis("the padding of an axis", padding, 2))
        if decide(before < 0) or decide(after < 0):
            raise DomainError("padding cannot be negative")
        return before, after
    if padding not in ("same", "valid"):
        raise DomainError(f"padding must be 'same', 'valid' or numbers, not {padding!r}")
    total = algebra.maximum(span - 1 - (length - 1) % stride, 0) if padding == "same" else ZERO
    return total // 2, total - total // 2


def _slides(
    x: Tensor,
    kernel: Sequence[Expr],
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool = False,
) -> list[_Slide]:
    rank = len(kernel)
    strides, dilations = _positive("stride", stride, rank), _positive("dilation", dilation, rank)
    paddings = _for_each_axis("padding", [padding] if isinstance(padding, str) else padding, rank)
    slides = []
    for length, taps, step, gap, margin in zip(
        x.extents[-rank:], kernel, strides, dilations, paddings, strict=True
    ):
        span = (taps - 1) * gap + 1
        before, after = _margins(margin, length, span, step)
        steps = (length + before + after - span + (step - 1) * bool(ceil_mode)) // step + 1
        if steps.is_dynamic:
            steps = (
                algebra.minimum(steps, (length + before - 1) // step + 1) if ceil_mode else steps
            )
            dynamic.require(steps > 0, ShapeError, "the kernel does not fit; add padding")
        elif ceil_mode and decide((steps - 1) * step >= length + before):
            steps -= 1  # no window starts in the padding
        if taps is ZERO or (not steps.is_dynamic and decide(steps < 1)):
            raise ShapeError(
                f"a kernel of shape {describe(kernel)} does not fit in the last axes of shape "
                f"{describe(x.extents)}; add padding"
            )
        slides.append(_Slide(length, taps, step, gap, before, after, extent(steps)))
    return slides


def _padded(x: Tensor, slides: Sequence[_Slide], fill: float) -> Tensor:
    widths = [(s.before, s.overhang if s.may_overhang(s.after) else s.after) for s in slides]
    return pad_with(x, [(ZERO, ZERO)] * (x.ndim - len(slides)) + widths, constant(fill, x.element))


@library()
def conv(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate `(batch, channels, ...)` with `(outputs, channels / groups, ...)`.

    The batch axis may be left out. `padding` is "same", "valid", a number, or for each spatial
    axis a number or a (before, after) pair.
    """
    x, w = as_tensor(input), as_tensor(weight)
    rank, shapes = w.ndim - 2, f"input {describe(x.extents)} and weight {describe(w.extents)}"
    if rank < 1 or x.ndim - rank not in (1, 2):
        raise ShapeError(f"{shapes} need the same number of spatial axes, and at least one")
    (groups,) = _positive("groups", groups, 1)
    for taps in w.extents[2:]:
        if decide(taps <= _LONGEST_FIXED_KERNEL):
            current().sizes.specialize(taps)
    (*batch, channels), (outputs, depth, *kernel) = x.extents[:-rank], map(integer, w.extents)
    if not equate(channels, depth * groups) or decide((outputs % groups).differs(0)):
        raise ShapeError(
            f"{shapes} do not fit groups={groups}: the input needs {hint(depth) * groups} "
            "channels, and the groups must divide the weight's first axis"
        )
    tensors = [x, w] if bias is None else [x, w, as_tensor(bias)]
    dtype = result_type(*tensors)
    x, w, *biases = (cast(cast(each, dtype), arithmetic_dtype(dtype)) for each in tensors)
    slides = _slides(x, kernel, stride, padding, dilation)
    steps, width = [slide.steps for slide in slides], extent(outputs // groups)
    equate(outputs, width * groups)
    # With one group, or one output in each, a single axis serves and nothing needs reshaping.
    is_split = groups > 1 and width is not ONE
    leading = (*batch, *([constant(groups), width] if is_split else [outputs]))

    def read(at: Sequence[Expr], of_weight: bool) -> list[Expr]:
        places, (channel, *taps) = at[len(leading) : -rank - 1], at[-rank - 1 :]
        group = at[len(batch)] if groups > 1 else ZERO
        if of_weight:
            return [at[len(leading) - 1] + (group * width if is_split else 0), channel, *taps]
        spatial = map(_Slide.position, slides, places, taps)
        return [*at[: len(batch)], group * depth + channel, *spatial]

    shape = (*leading, *steps, depth, *kernel)
    windows = reindex(_padded(x, slides, 0), "window", shape, lambda *at: read(at, False))
    filters = reindex(w, "broadcast", shape, lambda *at: read(at, True))
    y = sum_of_products([windows, filters], rank + 1)
    for b in biases:
        if b.ndim != 1 or not equate(b.extents[0], outputs):
            raise ShapeError(
                f"the bias needs shape {describe([outputs])}, not {describe(b.extents)}"
            )
        y = y + views.reshape(b, (*y.shape[len(batch) : len(leading)], *[1] * rank))
    y = cast(y, dtype)
    if is_split:
        y = fresh(views.reshape(y, (*y.shape[: len(batch)], w.shape[0], *y.shape[-rank:])))
    return y


def spans_of(kernel: Sequence[Any], dilation: Sequence[int]) -> list[Any]:
    return [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]


def spread(
    x: Tensor, lengths: Sequence[Any], spans: Sequence[Any], stride: Any, before: Sequence[Any]
) -> Tensor:
    """Undo striding and padding, so that each window of the result has the elements of `x` whose
    own windows covered that position of an input with these `lengths`."""
    for axis, step in enumerate(stride, -len(stride)):
        if step != 1:
            gapped = pad_or_crop(views.moveaxis(x, axis, -1)[..., None], [(0, step - 1)])
            merged = gapped.reshape(*gapped.shape[:-2], x.shape[axis] * step)
            x = views.moveaxis(merged, -1, axis)
    axes = zip(x.shape[-len(stride) :], lengths, spans, before, strict=True)
    return pad_or_crop(x, [(span - 1 - pad, length + pad - n) for n, length, span, pad in axes])


def swap_within_groups(x: Tensor, groups: int) -> Tensor:
    """From `(groups * a, b, ...)` to `(groups * b, a, ...)`."""
    rows, columns, *rest = x.shape
    swapped = x.reshape(groups, rows // groups, columns, *rest).swapaxes(1, 2)
    return swapped.reshape(groups * columns, rows // groups, *rest)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lengths: Sequence[Any],
    stride: Sequence[int],
    before: Sequence[Any],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """The gradient of `conv` for an input of these `lengths`, which was padded by `before`.

    It is an ordinary convolution, of `x` spread out with zeros and the kernel reversed.
    """
    if max(stride) > 1 and max(dilation) == 1:
        y = _by_phases(x, weight, stride, groups)
        axes = zip(y.shape[-len(stride) :], lengths, before, strict=True)
        y = pad_or_crop(y, [(-pad, length + pad - n) for n, length, pad in axes])
        return fresh(y) if bias is None else y + per_channel(bias, len(stride) + 1, 0)
    filled = spread(x, lengths, spans_of(weight.shape[2:], dilation), stride, before)
    flipped = flip(swap_within_groups(weight, groups), tuple(range(2, weight.ndim)))
    return conv(filled, flipped, bias, dilation=dilation, groups=groups)


def _by_phases(x: Tensor, weight: Tensor, stride: Sequence[int], groups: int) -> Tensor:
    """An uncropped transposed convolution that multiplies none of the zeros.

    The outputs at each remainder of the stride meet their own taps, and are computed as channels.
    """
    rank, (inputs, width, *kernel) = len(stride), weight.shape
    axes = list(zip(x.shape[-rank:], kernel, stride, strict=True))
    taps = [(k + step - 1) // step for _, k, step in axes]
    w = pad_or_crop(weight, [(0, -k % step) for _, k, step in axes])
    w = w.reshape(inputs, width, *itertools.chain(*zip(taps, stride, strict=True)))
    w = views.moveaxis(w, range(3, w.ndim, 2), range(2, 2 + rank))
    w = w.reshape(inputs, width * math.prod(stride), *taps)
    lengths = [n + t - 1 for (n, _, _), t in zip(axes, taps, strict=True)]
    y = conv_transpose(x, w, None, lengths, [1] * rank, [0] * rank, [1] * rank, groups)
    leading = (*x.shape[: -rank - 1], width * groups)
    y = y.reshape(*leading, *stride, *lengths)
    y = views.moveaxis(y, range(-2 * rank, -rank), range(1 - 2 * rank, 0, 2))
    return y.reshape(*leading, *map(operator.mul, lengths, stride))


def _windows(x: Tensor, slides: Sequence[_Slide], fill: float) -> Tensor:
    """`x` with a position of the window for each spatial axis, and then a position in it."""
    rank = len(slides)
    shape = (*x.extents[:-rank], *(s.steps for s in slides), *(s.taps for s in slides))

    def indices(*at: Expr) -> list[Expr]:
        return [*at[: -2 * rank], *map(_Slide.position, slides, at[-2 * rank :], at[-rank:])]

    return reindex(_padded(x, slides, fill), "window", shape, indices)


def _pool(combiner: str, x: Tensor, slides: Sequence[_Slide], dtype: DType) -> Tensor:
    windows = _windows(x, slides, x.element.lowest if combiner == "max" else 0)
    return reduce(combiner, [windows], range(x.ndim, windows.ndim), dtype, dtype)


def _kernel(x: Tensor, kernel_size: Any) -> Shape:
    """A sequence has one size for each of the last axes; a number goes for all but two axes."""
    rank = len(kernel_size) if isinstance(kernel_size, Sequence) else x.ndim - 2
    if not 1 <= rank <= x.ndim:
        raise ShapeError(f"shape {describe(x.extents)} lacks the spatial axes to pool over")
    return tuple(map(constant, _positive("kernel_size", kernel_size, rank)))


@library()
def max_pool(
    input: ArrayLike,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window of `(batch, channels, ...)`. By default windows do not overlap."""
    x = as_tensor(input)
    stride = kernel_size if stride is None else stride
    slides = _slides(x, _kernel(x, kernel_size), stride, padding, dilation, ceil_mode)
    return cast(_pool("max", x, slides, arithmetic_dtype(x.element)), x.element)


def max_pool_with_indices(x: Tensor, kernel: Sequence[int], *options: Any) -> tuple[Tensor, Tensor]:
    """`max_pool`, and where each window's first maximum is in the flattened spatial axes."""
    peaks, slides = max_pool(x, kernel, *options), _slides(x, _kernel(x, kernel), *options)
    rank = len(slides)
    size, values = math.prod(x.shape[-rank:]), _windows(x, slides, 0)
    is_peak = (values == peaks[(..., *[None] * rank)]) | elementwise.isnan(values)
    positions = _windows(arange(size).reshape(x.shape[-rank:]), slides, INT64.highest)
    return peaks, elementwise.where(is_peak, positions, size).min(axis=tuple(range(-rank, 0)))


@library()
def avg_pool(
    input: ArrayLike,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
    *,
    dilation: Any = 1,
) -> Tensor:
    """The mean of each window of `(batch, channels, ...)`. By default windows do not overlap."""
    x = as_tensor(input)
    stride = kernel_size if stride is None else stride
    slides = _slides(x, _kernel(x, kernel_size), stride, padding, dilation, ceil_mode)
    dtype = x.element if x.element.is_inexact else default_dtype(0.0)
    total = _pool("sum", x, slides, arithmetic_dtype(dtype))

    def counted(slide: _Slide, step: Expr) -> Expr:
        margins = (slide.before, slide.after) if count_include_pad else (ZERO, ZERO)
        start, stop = slide.before - margins[0], slide.before + slide.length + margins[1]
        is_whole = start is ZERO and not slide.may_overhang(margins[1])
        return slide.taps if is_whole else slide.taps_within(step, start, stop)

    if divisor_override is None:
        counts = iota(total.extents[-len(slides) :], lambda *at: count(map(counted, slides, at)))
        divisor_override = cast(counts, total.element)
    return cast(total / divisor_override, dtype)


def _of_rank(function: Any, rank: int) -> Any:
    """`function` for exactly `rank` spatial axes, which its second argument tells."""
    name, parameter = f"{function.__name__}{rank}d", "weight" if function is conv else "kernel_size"

    @functools.wraps(function)
    def fixed(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(function).bind(*args, **kwargs)
        given = bound.arguments[parameter]
        try:
            if function is not conv:
                bound.arguments[parameter] = _for_each_axis(parameter, given, rank)
            elif np.ndim(given) != rank + 2:
                raise ShapeError(f"the weight needs {rank + 2} axes, not {np.ndim(given)}")
        except ShapeError as error:
            raise located(error, user_source(name)) from None
        return function(*bound.args, **bound.kwargs)

    fixed.__name__ = fixed.__qualname__ = name
    fixed.__doc__ = (
        f"`{function.__name__}` over the last {('axis', 'two axes', 'three axes')[rank - 1]}."
    )
    return fixed


conv1d, conv2d, conv3d = (_of_rank(conv, rank) for rank in (1, 2, 3))
max_pool1d, max_pool2d, max_pool3d = (_of_rank(max_pool, rank) for rank in (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = (_of_rank(avg_pool, rank) for rank in (1, 2, 3))


@library()
def correlate(a: ArrayLike, v: ArrayLike, mode: str = "valid") -> Tensor:
    """The cross-correlation of two vectors; `mode` is "valid", "same" or "full"."""
    a, v = views.atleast_1d(a), views.atleast_1d(v)
    if any(x.ndim != 1 or x.extents[0] is ZERO for x in (a, v)):
        raise ShapeError(
            f"{describe(a.extents)} and {describe(v.extents)} must be non-empty vectors"
        )
    if decide(v.extents[0] > a.extents[0]):
        return flip(correlate(v, a, mode)).conj()
    n = v.extents[0]
    margins = {"valid": (0, 0), "same": (n // 2, n - 1 - n // 2), "full": (n - 1, n - 1)}
    if mode not in margins:
        raise DomainError(f"mode must be 'valid', 'same' or 'full', not {mode!r}")
    return fresh(conv(a[None], v[None, None].conj(), padding=[margins[mode]])[0])


@library()
def convolve(a: ArrayLike, v: ArrayLike, mode: str = "full") -> Tensor:
    """The convolution of two vectors; `mode` is "full", "same" or "valid"."""
    a, v = views.atleast_1d(a), views.atleast_1d(v)
    a, v = (v, a) if v.size > a.size else (a, v)
    return correlate(a, flip(v).conj(), mode)
