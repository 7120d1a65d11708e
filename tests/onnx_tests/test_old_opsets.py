"""Opsets before 11, and operators that the standard defines by others only in later ones."""

import numpy as np
import pytest

import tdsl.onnx
from tests.onnx_tests.models import check, one_node, sample


@pytest.mark.parametrize(
    ("operator", "dtype", "attributes"),
    [
        ("Selu", "float32", {}),
        ("ThresholdedRelu", "float32", {"alpha": 0.5}),
        ("Shrink", "float32", {}),
        ("Shrink", "int32", {"bias": 1.5, "lambd": 1.5}),
    ],
)
def test_activations_load_before_opset_18(operator, dtype, attributes):
    x = sample(2, 3, 4, dtype=dtype)
    check(one_node(operator, x, opset=13, **attributes), x=x)


X = sample(2, 3, 4, 5)


@pytest.mark.parametrize(
    ("operator", "constants", "options"),
    [
        ("Clip", [], {"opset": 7, "min": -1.0, "max": 2.0}),
        ("Pad", [], {"opset": 9, "pads": [0, 0, 1, 2, 0, 0, 0, 1], "value": 1.5}),
        ("Slice", [], {"opset": 9, "starts": [1], "ends": [-1], "axes": [3]}),
        ("TopK", [], {"opset": 9, "k": 2, "outputs": 2}),
        ("Upsample", [], {"opset": 7, "scales": [1.0, 1.0, 2.0, 1.5], "mode": "linear"}),
        ("Resize", [np.float32([1, 1, 0.6, 2.5])], {"opset": 10}),
        ("BatchNormalization", [abs(sample(3))] * 4, {"opset": 7, "spatial": 1}),
    ],
)
def test_old_forms(operator, constants, options):
    check(one_node(operator, X, *constants, **options), x=X)


@pytest.mark.parametrize(
    ("operator", "constants", "options", "expected"),
    [
        ("Add", [sample(3, 4)], {"broadcast": 1, "axis": 1}, X + sample(3, 4)[..., None]),
        ("PRelu", [sample(3)], {}, np.where(X < 0, X * sample(3)[:, None, None], X)),
        ("Reshape", [], {"opset": 1, "shape": [0, -1], "consumed_inputs": [0]}, X.reshape(2, -1)),
        ("Cast", [], {"opset": 1, "to": "INT32"}, X.astype("i4")),
    ],
)
def test_forms_older_than_onnx_runtime_takes(operator, constants, options, expected):
    proto = one_node(operator, X, *constants, **{"opset": 6} | options)
    np.testing.assert_array_equal(tdsl.onnx.load(proto)(x=X)["y0"], expected, strict=True)
