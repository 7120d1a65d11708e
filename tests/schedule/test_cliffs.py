"""Programs that take a special path once they are large, against NumPy."""

import numpy as np
import pytest

import tdsl

RANDOM = np.random.default_rng(0)


def check(function, *calls):
    op = tdsl.op(function)
    for arguments in calls:
        with np.errstate(all="ignore"):
            expected = function(*arguments)
        np.testing.assert_array_equal(op(*arguments), expected, strict=True)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "float64"])
def test_a_search_finds_the_first_of_the_best(dtype):
    x = RANDOM.integers(0, 2 if dtype == "bool" else 200, (12, 12_001)).astype(dtype)
    x[0], x[1], x[2], x[3] = 0, x.max(), np.sort(x[2]), np.sort(x[3])[::-1]
    x[4, :-1], x[4, -1] = 0, 1
    if x.dtype.kind == "f":
        x[5, [7000, 9000]], x[6], x[7], x[8, -1] = np.nan, -np.inf, np.inf, np.nan
    elif dtype != "bool":
        x[5], x[6] = np.iinfo(dtype).min, np.iinfo(dtype).max
    check(lambda x: np.stack([x.argmax(1), x.argmin(1)]), [x])
    last = np.zeros(131_075, dtype)  # its last chunk is shorter than a block
    check(lambda x: x.argmax(), [x.ravel()], [last], [np.append(last[1:], x[4, -1])])


def test_any_and_all_of_a_comparison():
    x = np.zeros((3, 20_003), np.float32)
    x[0, -1], x[1] = 1, 1
    check(lambda x: np.stack([(x > 0).any(1), (x > 0).all(1)]), [x])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "uint32"])
def test_division_by_one_number(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    calls = []
    for divisor in (0, 1, 3, 7, 49, 127, high, high - 1, *((-1, -7, low) if low else ())):
        near = RANDOM.integers(low, high, 300) // (divisor or 1) * divisor + [[-1], [0], [1]]
        calls.append((np.append(near, [low, high]).astype(dtype), np.array(divisor, dtype)))
    check(lambda x, d: np.stack([x // d, x % d]), *calls)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_remainders_of_huge_quotients(dtype):
    x = RANDOM.standard_normal(4000) * 2.0 ** np.linspace(0, 120, 4000)
    y = RANDOM.standard_normal(4000)
    calls = [(x.astype(dtype), (y * scale).astype(dtype)) for scale in (1, 1e-20, 1e30)]
    check(lambda x, y: np.stack([np.fmod(x, y), x % y, x // y]), *calls)


def test_loads_that_wrap_around():
    rows = [np.arange(n, dtype=np.int16) for n in (1000, 97, 11)]
    check(lambda x: np.pad(x, 40_000, "wrap"), *zip(rows))
    x = RANDOM.integers(0, 99, (301, 200)).astype(np.uint8)
    check(lambda x: x[:, 1:].ravel()[5:] + 1, [x], [x[:, :30]])


def test_a_long_convolution():
    a, v = (RANDOM.integers(-9, 9, n).astype(float) for n in (700, 300))
    check(np.convolve, (a, v))
    check(lambda a: np.correlate(np.tile(a, 50), np.tile(a, 50)[3:]), [a])


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_isin_of_integers_near_and_far(dtype):
    limits = np.iinfo(dtype)
    near = RANDOM.integers(0, 120, 500).astype(dtype) - np.array(9, dtype)
    far = np.append(near, np.array([limits.min, limits.max], dtype))
    check(np.isin, (far, np.abs(near[:40]) // 2 % 50), (far, far[-40:]), (far, near[:40]))


def test_masks_of_whole_rows_and_columns():
    def function(x, mask):
        x = x.copy()
        total = x[mask].sum(0) + x[:, mask].sum(1)
        x[:, mask] = -1
        return x + total

    x = RANDOM.integers(0, 9, (400, 400))
    check(function, *((x, RANDOM.random(400) < share) for share in (0, 0.01, 1)))


def test_many_pieces_share_their_code():
    pieces = [RANDOM.random(50 + k) for k in range(40)]
    check(lambda *arrays: np.concatenate(arrays), pieces, pieces[::-1])
    program = tdsl.op(lambda *arrays: np.concatenate(arrays)).compile(*pieces)
    assert program.ir("loops").count("def kernel") <= 2


def test_many_pieces_of_transposed_arrays():
    x = RANDOM.random((5, 7, 30)).T
    for axis in range(3):
        check(lambda x, axis=axis: np.concatenate([x, -x] * 3, axis), [x])
    check(lambda x: np.concatenate([x, -x] * 3, 1).reshape(-1), [x])


def laid_out(shape, dtype):
    """Dense, with gaps between its rows, with gaps between its elements, and with fewer rows."""
    x = RANDOM.integers(0, 2 if dtype == "bool" else 9, (*shape[:-1], 2 * shape[-1])).astype(dtype)
    dense = x[..., ::2].copy()
    return [dense], [x[..., 1 : shape[-1] + 1]], [x[..., ::2]], [dense[:2]]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "float64"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.stack([x, np.ones_like(x), x[::-1]], -1),
        lambda x: np.concatenate([x, x[::-1]], -2),
        lambda x: np.pad(x, 2, "edge"),
        lambda x: x[..., np.arange(x.shape[-1])[::-1] // 2 - 3],
        lambda x: np.maximum.accumulate(x, 0),
        lambda x: np.stack([x.argmin(-1), x.argmax(-1)]),
    ],
)
def test_short_rows(function, dtype):
    check(function, *laid_out((90, 11, 45), dtype), laid_out((400, 11, 10), dtype)[1])


def test_a_scan_down_a_few_columns():
    check(lambda x: x.cumsum(0), *laid_out((20_000, 3), "float64"), [np.full((20_000, 3), -0.0)])


@pytest.mark.parametrize("place", [(0, 0, 0), (7, 3, 299), (19, 9, 299), ()])
def test_a_search_of_bools_over_several_axes(place):
    x = np.zeros((40, 20, 301), bool)
    x[::2, ::2][place] = bool(place)
    check(lambda x: x.any(), [x[::2, ::2, :-1]], [x])
    check(lambda x: x.all(), [(~x)[::2, ::2, :-1]])
    check(lambda x: x.argmax(), [x[::2, ::2, :-1]], [x])
