"""A tensor compiler for Python."""

from importlib import import_module as _import
from math import e, inf, nan, pi
from types import ModuleType as _Module
from typing import Any as _Any

from numpy import (
    bool,
    bool_,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    iinfo,
    int8,
    int16,
    int32,
    int64,
    isdtype,
    newaxis,
    uint8,
    uint16,
    uint32,
    uint64,
)

from tdsl import released as _released
from tdsl.ir.device import Device
from tdsl.ir.dtypes import BFLOAT16 as _BFLOAT16
from tdsl.ir.errors import (
    BoundsError,
    ConversionWarning,
    DeviceError,
    DTypeError,
    Error,
    OptionError,
    RecompileWarning,
    ScheduleError,
    ShapeError,
    TraceError,
    WriteError,
)
from tdsl.ir.mesh import Mesh
from tdsl.ir.specs import Memory, TensorSpec
from tdsl.lang.control import hooks as _hooks
from tdsl.lang.control.forms import cond, fori_loop, scan, while_loop
from tdsl.lang.nn.convolution import (
    avg_pool,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    conv,
    conv1d,
    conv2d,
    conv3d,
    convolve,
    correlate,
    max_pool,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from tdsl.lang.nn.normalization import layer_norm, log_softmax, softmax
from tdsl.lang.notation.formulas import compute, reduce_axis
from tdsl.lang.notation.scalar import scalar
from tdsl.lang.numpy import methods as _methods
from tdsl.lang.numpy.conditioning import clip, isclose, nan_to_num, round, select
from tdsl.lang.numpy.creation import (
    arange,
    empty,
    empty_like,
    eye,
    full,
    full_like,
    identity,
    linspace,
    meshgrid,
    ones,
    ones_like,
    tri,
    zeros,
    zeros_like,
)
from tdsl.lang.numpy.dispatch import can_cast, result_type
from tdsl.lang.numpy.einsum import einsum
from tdsl.lang.numpy.elementwise import (
    abs,
    acos,
    acosh,
    add,
    angle,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    cbrt,
    ceil,
    conj,
    copysign,
    cos,
    cosh,
    deg2rad,
    divide,
    divmod,
    equal,
    erf,
    exp,
    exp2,
    expm1,
    fabs,
    float_power,
    floor,
    floor_divide,
    fmax,
    fmin,
    fmod,
    gelu,
    greater,
    greater_equal,
    heaviside,
    hypot,
    imag,
    invert,
    isfinite,
    isinf,
    isnan,
    isneginf,
    isposinf,
    left_shift,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    nextafter,
    not_equal,
    positive,
    pow,
    rad2deg,
    real,
    reciprocal,
    relu,
    remainder,
    right_shift,
    rint,
    rsqrt,
    sigmoid,
    sign,
    signbit,
    silu,
    sin,
    sinh,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
    where,
)
from tdsl.lang.numpy.indexing import fill_diagonal, put_along_axis, take, take_along_axis
from tdsl.lang.numpy.joining import (
    append,
    array_split,
    column_stack,
    concat,
    dstack,
    hsplit,
    hstack,
    split,
    stack,
    unstack,
    vsplit,
    vstack,
)
from tdsl.lang.numpy.limits import finfo
from tdsl.lang.numpy.linalg import (
    cross,
    dot,
    inner,
    kron,
    matvec,
    outer,
    tensordot,
    vdot,
    vecdot,
    vecmat,
)
from tdsl.lang.numpy.matmul import matmul
from tdsl.lang.numpy.movement import (
    diag,
    diagonal,
    diff,
    flip,
    fliplr,
    flipud,
    repeat,
    roll,
    rot90,
    sliding_window_view,
    tile,
    trace,
    tril,
    triu,
)
from tdsl.lang.numpy.numerics import (
    array_equal,
    bincount,
    corrcoef,
    cov,
    digitize,
    gradient,
    interp,
    isin,
    polyval,
    searchsorted,
    sinc,
    trapezoid,
)
from tdsl.lang.numpy.padding import pad
from tdsl.lang.numpy.reductions import (
    all,
    allclose,
    any,
    argmax,
    argmin,
    average,
    count_nonzero,
    logsumexp,
    max,
    mean,
    min,
    nanmax,
    nanmean,
    nanmin,
    nanprod,
    nanstd,
    nansum,
    nanvar,
    prod,
    ptp,
    std,
    std_mean,
    sum,
    sum_to_size,
    var,
    var_mean,
)
from tdsl.lang.numpy.scans import cumprod, cumsum, cumulative_prod, cumulative_sum
from tdsl.lang.numpy.views import (
    array,
    asarray,
    ascontiguousarray,
    astype,
    atleast_1d,
    atleast_2d,
    atleast_3d,
    broadcast_arrays,
    broadcast_to,
    copy,
    expand_dims,
    matrix_transpose,
    moveaxis,
    place,
    ravel,
    reshape,
    squeeze,
    swapaxes,
    transpose,
)
from tdsl.lang.numpy.writing import copyto
from tdsl.lang.tracer.library import Eager as _Eager
from tdsl.lang.tracer.tensor import Tensor
from tdsl.runtime.host import get_num_threads, set_num_threads
from tdsl.runtime.op import Op, op
from tdsl.runtime.program import Program
from tdsl.runtime.tiled.device_tensor import DeviceTensor, to_device
from tdsl.runtime.transforms import (
    custom_vjp,
    grad,
    hessian,
    jacobian,
    jvp,
    stop_gradient,
    value_and_grad,
    vjp,
    vmap,
)
from tdsl.schedule.options import Schedule

_Eager.compile = op

# Where NumPy and the array API standard spell a function differently, both spellings work.
absolute, amax, amin, around, conjugate = abs, max, min, round, conj
arccos, arccosh, arcsin, arcsinh = acos, acosh, asin, asinh
arctan, arctan2, arctanh = atan, atan2, atanh
bitwise_invert, bitwise_left_shift, bitwise_right_shift = invert, left_shift, right_shift
bitwise_not, degrees, radians = invert, rad2deg, deg2rad
mod, permute_dims, power, true_divide = remainder, transpose, pow, divide
concatenate = concat

__all__ = sorted(
    name for name, value in vars().items() if name[0] != "_" and not isinstance(value, _Module)
)

# These are imported when they are first used.
_MODULES = ("fft", "linalg", "onnx", "random")
_CATALOG = (
    *("argpartition", "argsort", "argwhere", "broadcast_shapes", "flatnonzero"),
    *("from_dlpack", "histogram", "histogram2d", "histogramdd", "lexsort", "median", "nanmedian"),
    *("nanpercentile", "nanquantile", "nonzero", "partition", "percentile", "quantile", "sort"),
    *("top_k", "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values"),
)
__all__ += ["bfloat16", "callback", *_CATALOG]
__array_api_version__ = "2024.12"

_released.publish("tdsl")
_released.keep_released_modules()


def __getattr__(name: str) -> _Any:
    if name == "bfloat16":  # from ml_dtypes, which takes longer to import than all the rest
        return _BFLOAT16.numpy.type
    if name in _MODULES:
        return _import(f"tdsl.{name}")
    if name == "callback":
        globals()[name] = _import("tdsl.lang.state.callbacks").callback
        _released.publish("tdsl")
        return globals()[name]
    if name == "special":  # where SciPy's array API code looks for its ufuncs
        return _import("tdsl.lang.numpy.foreign").Special()
    if name == "__array_namespace_info__":
        return _import("tdsl.lang.numpy.namespace").NamespaceInfo
    if name in _CATALOG:
        catalog = _import("tdsl.lang.numpy.catalog")
        globals().update({each: getattr(catalog, each) for each in _CATALOG})
        _released.publish("tdsl")
        return globals()[name]
    raise AttributeError(f"module 'tdsl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_MODULES} - {"onnx"})
