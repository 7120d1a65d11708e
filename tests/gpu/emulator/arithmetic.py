"""What PTX's arithmetic means, on an array with one value for each thread."""

import ctypes
import operator
from functools import cache

import ml_dtypes
import numpy as np

from tdsl.codegen.host import host_processor
from tdsl.codegen.loader import load_object
from tdsl.codegen.machine import compile_object

TYPES = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in zip("busf", "uuif", strict=True)
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
} | {"pred": np.dtype(bool), "bf16": np.dtype(ml_dtypes.bfloat16)}
U32, U64 = TYPES["u32"], TYPES["u64"]

_FMA = """
define void @fma_TYPE(ptr %a, ptr %b, ptr %c, i64 %count) {
entry:
  br label %step
step:
  %i = phi i64 [0, %entry], [%next, %step]
  %pa = getelementptr TYPE, ptr %a, i64 %i
  %pb = getelementptr TYPE, ptr %b, i64 %i
  %pc = getelementptr TYPE, ptr %c, i64 %i
  %x = load TYPE, ptr %pa
  %y = load TYPE, ptr %pb
  %z = load TYPE, ptr %pc
  %sum = call TYPE @llvm.fma(TYPE %x, TYPE %y, TYPE %z)
  store TYPE %sum, ptr %pc
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %step, label %done
done:
  ret void
}"""


@cache
def _fused(element):
    code = load_object(compile_object(_FMA.replace("TYPE", element), host_processor()))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 4)(code.address(f"fma_{element}")), code


def _fma(a, b, c):
    a, b, c = np.ascontiguousarray(a), np.ascontiguousarray(b), c.copy()
    function, _ = _fused({4: "float", 8: "double"}[a.itemsize])
    function(a.ctypes.data, b.ctypes.data, c.ctypes.data, c.size)
    return c


def _wide(a):
    return a.astype(f"{a.dtype.kind}{2 * a.itemsize}")


def _high_product(a, b):
    if a.itemsize < 8:
        return (_wide(a) * _wide(b) >> 8 * a.itemsize).astype(a.dtype)
    (a1, a0), (b1, b0) = (np.divmod(each.view(U64), 1 << 32) for each in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    high = (a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)).view(a.dtype)
    return high - np.where(a < 0, b, 0) - np.where(b < 0, a, 0)


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _shift(function):
    """NumPy, like PTX, clamps a count that is too large."""
    return lambda a, count: function(a, np.minimum(count, 64).astype(a.dtype))


def _funnel(parts):
    def shift(low, high, count):
        count = (count & 31 if "wrap" in parts else np.minimum(count, 32)).astype(U64)
        both = _wide(high) << 32 | low
        return (both << count >> 32 if "l" in parts else both >> count).astype(U32)

    return shift


def _permute(a, b, selector):
    both, result = _wide(b) << 32 | a, np.zeros_like(a)
    for byte in range(4):
        choice = selector >> 4 * byte
        picked = (both >> 8 * (choice & 7)).astype(U32) & 255
        result |= np.where(choice & 8, (picked >> 7) * 255, picked) << 8 * byte
    return result


def _extract(a, start, length):
    bits = 8 * a.itemsize
    length = np.minimum(length, bits - start)
    return a << (bits - start - length).astype(a.dtype) >> (bits - length).astype(a.dtype)


def _insert(field, base, start, length):
    start = start.astype(base.dtype)
    mask = (np.ones_like(base) << length.astype(base.dtype)) - 1 << start
    return base & ~mask | field << start & mask


def _compare(how):
    ordered = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(how, how[:2])

    def compare(a, b):
        if a.dtype.kind in "iu":
            return getattr(operator, ordered)(a, b)
        unordered = np.isnan(a) | np.isnan(b)
        if how in ("nan", "num"):
            return unordered == (how == "nan")
        return np.where(unordered, how.endswith("u"), getattr(operator, ordered)(a, b))

    return compare


def _convert(parts, target):
    roundings = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
    (rounding,) = [roundings[each] for each in parts if each in roundings] or [None]
    assert set(parts[:-2]) <= {"rn", *roundings}, parts

    def convert(a):
        if rounding is None:
            return a.astype(target)
        if target.kind not in "iu":
            return rounding(a)
        whole, limits = np.nan_to_num(rounding(a.astype(np.float64))), np.iinfo(target)
        inside = np.clip(whole, limits.min, np.nextafter(limits.max + 1.0, 0)).astype(target)
        return np.where(whole >= limits.max + 1.0, target.type(limits.max), inside)

    return convert


def _leading_zeros(a):
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return 8 * a.itemsize - np.bitwise_count(a).astype(U32)


def _dot_bytes(parts):
    def dot(a, b, c):
        a, b = (
            np.ascontiguousarray(x).view(f"{p[0].replace('s', 'i')}1").reshape(-1, 4)
            for x, p in zip((a, b), parts, strict=True)
        )
        return c + (a.astype(np.int64) * b).sum(1).astype(c.dtype)

    return dot


_PLAIN = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "fma": _fma,
    "div": _divide,
    "rem": np.fmod,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "neg": np.negative,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "mov": lambda a: a,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "prmt": _permute,
    "popc": lambda a: np.bitwise_count(a).astype(U32),
    "clz": _leading_zeros,
}


def _in_halves(function, dtype):
    def both(*args):
        return function(*[np.ascontiguousarray(each).view(dtype) for each in args]).view(U32)

    return both


@cache
def meaning(name, parts):
    """The function of an instruction, and the type of each operand."""
    if parts[-1].endswith("x2"):
        single = (*parts[:-1], parts[-1][:-2])
        return _in_halves(meaning(name, single)[0], TYPES[single[-1]]), [U32] * 3
    dtype = TYPES[parts[-1]]
    if name == "cvt" and parts[-2].endswith("x2"):
        half = TYPES[parts[-2][:-2]]
        return lambda a, b: np.stack([b, a], 1).astype(half).view(U32)[:, 0], [dtype] * 2
    if name == "cvt":
        return _convert(parts, TYPES[parts[-2]]), [dtype]
    if name == "setp":
        return _compare(parts[0]), [dtype] * 2
    if name == "selp":
        return lambda a, b, condition: np.where(condition, a, b), [dtype, dtype, TYPES["pred"]]
    if name in ("shl", "shr"):
        return _shift(np.left_shift if name == "shl" else np.right_shift), [dtype, U32]
    if name == "shf":
        return _funnel(parts), [U32] * 3
    if name == "dp4a":
        return _dot_bytes(parts), [U32] * 3
    if name in ("bfe", "bfi"):
        return (
            (_extract, [dtype, U32, U32]) if name == "bfe" else (_insert, [dtype, dtype, U32, U32])
        )
    if parts[0] == "hi":
        return lambda a, b, c=0: _high_product(a, b) + c, [dtype] * 3
    if parts[0] == "wide":
        return lambda a, b, c=0: _wide(a) * _wide(b) + c, [
            dtype,
            dtype,
            _wide(np.zeros(0, dtype)).dtype,
        ]
    if parts[0] == "NaN":
        return (np.minimum if name == "min" else np.maximum), [dtype] * 2
    if parts[0] == "relu":
        return lambda a, b: np.maximum(_PLAIN[name](a, b), 0), [dtype] * 2
    # Without a rounding mode the assembler may contract these, and "approx" speaks for itself.
    if dtype.kind == "f" and name in ("add", "sub", "mul", "fma", "div", "rcp", "sqrt"):
        assert parts[:-1] == ("rn",), f"{name}.{'.'.join(parts)} is not exact"
    assert set(parts[:-1]) <= {"rn", "lo"}, f"{name}.{'.'.join(parts)} is not emulated"
    return _PLAIN[name], [dtype] * 3
