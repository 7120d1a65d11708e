"""Convolution, pooling and normalization against PyTorch in float64."""

import numpy as np
import pytest

import tdsl
from tests.fuzz.programs import array

torch = pytest.importorskip("torch")
F = torch.nn.functional


def assert_agrees(ours, theirs, shapes, dtype="float32", tolerance=1e-5):
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape).astype(dtype) for shape in shapes]
    expected = theirs(*[torch.tensor(each, dtype=torch.float64) for each in arrays]).numpy()
    actual = tdsl.op(ours)(*arrays)
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("conv1d", [(2, 3, 40), (5, 3, 4), (5,)], {"stride": 3, "padding": 2}),
        ("conv1d", [(3, 21), (1, 3, 4)], {"padding": "same", "dilation": 3}),
        ("conv2d", [(2, 3, 9, 20), (8, 3, 3, 3), (8,)], {"padding": 1}),
        ("conv2d", [(1, 6, 9, 11), (4, 6, 1, 1)], {"stride": 2, "padding": "valid"}),
        ("conv2d", [(2, 4, 9, 11), (6, 2, 3, 2), (6,)], {"groups": 2, "dilation": (2, 1)}),
        ("conv2d", [(2, 4, 9, 11), (4, 1, 3, 3), (4,)], {"groups": 4, "padding": (0, 2)}),
        ("conv2d", [(0, 2, 3, 3), (4, 2, 3, 3)], {}),
        ("conv3d", [(1, 2, 5, 6, 7), (3, 2, 2, 3, 2)], {"stride": (1, 2, 3), "padding": 1}),
        ("max_pool1d", [(3, 20)], {"kernel_size": 3, "stride": 2, "dilation": 2}),
        ("max_pool2d", [(2, 3, 9, 20)], {"kernel_size": 2}),
        (
            "max_pool2d",
            [(3, 8, 9)],
            {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True},
        ),
        ("max_pool3d", [(1, 2, 4, 5, 6)], {"kernel_size": (2, 1, 3)}),
        ("avg_pool1d", [(2, 3, 5)], {"kernel_size": 2, "padding": 1, "ceil_mode": True}),
        ("avg_pool2d", [(2, 3, 9, 20)], {"kernel_size": (2, 3)}),
        (
            "avg_pool2d",
            [(3, 8, 9)],
            {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True},
        ),
        ("avg_pool2d", [(3, 8, 9)], {"kernel_size": 3, "padding": 1, "count_include_pad": False}),
        ("avg_pool3d", [(1, 2, 4, 5, 6)], {"kernel_size": 2, "divisor_override": 3}),
        ("layer_norm", [(2, 5, 19)], {"normalized_shape": (5, 19), "eps": 0.1}),
    ],
)
def test_agrees_with_torch(name, shapes, options):
    ours, theirs = getattr(tdsl, name), getattr(F, name)
    assert_agrees(lambda *x: ours(*x, **options), lambda *x: theirs(*x, **options), shapes)


def test_padding_may_differ_before_and_after():
    assert_agrees(
        lambda x, w: tdsl.conv(x, w, padding=[(0, 1), (2, 0)]),
        lambda x, w: F.conv2d(F.pad(x, (2, 0, 0, 1)), w),
        [(1, 2, 5, 6), (3, 2, 2, 2)],
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 1e-3)])
def test_normalizations(dtype, tolerance):
    def ours(x, w, b):
        parts = tdsl.softmax(x * 64), tdsl.log_softmax(x, 0), tdsl.layer_norm(x, weight=w, bias=b)
        return tdsl.stack(parts)

    def theirs(x, w, b):
        return torch.stack(
            [F.softmax(x * 64, -1), F.log_softmax(x, 0), F.layer_norm(x, (19,), w, b)]
        )

    assert_agrees(ours, theirs, [(5, 19), (19,), (19,)], dtype, tolerance)


def test_padding_never_wins_a_maximum():
    x = np.full((1, 1, 4), -128, np.int8)
    assert tdsl.max_pool1d(x, [2], [2], [1]).tolist() == [[[-128] * 3]]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tdsl.conv(x, x[:, :2]), "needs 2 channels"),
        (lambda x: tdsl.conv(x, x[:, :1], groups=3), "must divide"),
        (lambda x: tdsl.conv(x, x, dilation=2), "does not fit"),
        (lambda x: tdsl.conv(x, x, x[0, 0, 0]), r"bias needs shape \(2,\)"),
        (lambda x: tdsl.conv(x, x, stride=0), "stride must be positive"),
        (lambda x: tdsl.conv1d(x, x), "needs 3 axes"),
        (lambda x: tdsl.max_pool(x, 2, (1, 1, 1)), "3 values for 2 spatial axes"),
        (lambda x: tdsl.layer_norm(x, (4,)), "normalized shape"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(ValueError, match=message):
        tdsl.op(function)(array("float32", (2, 3, 4, 5)))
