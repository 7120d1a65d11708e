"""Operators that the standard defines by others only in later opsets."""

import pytest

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
