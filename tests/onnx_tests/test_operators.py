import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tdsl.onnx
from tdsl.onnx import narrow
from tdsl.onnx.operators import OPERATORS
from tests.onnx_tests import conformance
from tests.onnx_tests.models import check, one_node, sample

# Their cases expect NumPy's random numbers.
DRAWING = ("Bernoulli",)
X = sample(2, 3, 4)
INTEGERS = np.array([-7, -1, 0, 1, 7, np.iinfo("i4").max], "i4")


@pytest.mark.parametrize(
    "operator", [n for n in (*sorted(OPERATORS), "Attention", "Celu") if onnx.defs.has(n)]
)
def test_first_conformance_case(operator):
    cases = [c for c in conformance.all_cases() if conformance.operator_of(c) == operator]
    if not cases or operator in DRAWING:
        pytest.skip("onnx has no case with a definite answer")
    conformance.check(cases[0])


@pytest.mark.parametrize("name", sorted(narrow._HOLDERS))
def test_a_cast_to_a_narrow_type_rounds_as_ml_dtypes_does(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    values = np.unique(np.arange(256, dtype="u1").view(dtype).astype("f4"))
    x = np.concatenate([values, values[1:] / 2 + values[:-1] / 2, values * 0.9, values * 1.01])
    x = x[x > 2**-126] if "e8m0" in name else x[np.isfinite(x)]
    options = {"to": onnx.helper.np_dtype_to_tensor_dtype(dtype), "round_mode": "nearest"}
    proto = one_node("Cast", x, opset=onnx.defs.onnx_opset_version(), saturate=0, **options)
    proto.graph.output[0].type.tensor_type.elem_type = options["to"]
    y = tdsl.onnx.load(proto)(x=x)["y0"]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(y.astype("f4"), x.astype(dtype).astype("f4"))
    assert y.dtype == dtype


@pytest.mark.parametrize(
    ("operator", "x", "constants", "options"),
    [
        ("Softmax", X, [], {"opset": 11}),
        ("LogSoftmax", X, [], {"opset": 12, "axis": -2}),
        ("ReduceSum", X, [], {"opset": 11, "axes": [0, -1], "keepdims": 0}),
        ("ReduceMean", X, [], {"opset": 17, "axes": [1]}),
        ("Squeeze", X[:1, :1], [], {"opset": 11, "axes": [1]}),
        ("Unsqueeze", X, [], {"opset": 11, "axes": [-1, 0]}),
        ("Split", X, [], {"opset": 11, "axis": -1, "split": [1, 0, 3], "outputs": 3}),
        ("Split", X, [], {"opset": 13, "axis": 2, "outputs": 2}),
        ("Dropout", X, [], {"opset": 11, "ratio": 0.5}),
        ("Relu", X, [], {"opset": 7}),
        ("Clip", X, [None, np.float32(1)], {"opset": 11}),
        ("Div", INTEGERS, [np.int32(-2)], {}),
        ("Mod", INTEGERS, [np.int32(-3)], {"fmod": 1}),
        ("Pow", INTEGERS[:5], [np.float32(2)], {}),
        ("Pow", INTEGERS[[0, 1, 3, 4]], [np.int32([-1, -3, -2, 3])], {}),
        ("Pow", X[0, 0], [np.float32([[3]])], {}),
        ("ReduceMean", INTEGERS[:2], [], {}),
        ("ReduceSum", INTEGERS[:5], [], {}),
        ("ReduceMax", X > 0, [[1]], {"opset": 20}),
        ("Cast", X, [], {"to": 9}),
        ("Expand", X[:, :1], [[3, 1, 2, 1]], {}),
        ("Flatten", X[:, :0], [], {"axis": 2}),
        ("Reshape", X, [[0, -1]], {}),
        ("Gather", X, [-1], {"axis": 1}),
        ("GatherElements", X, [[[[1, -1]]]], {"axis": 2}),
        ("Pad", X, [[0, 1, -1, 0, -2, 2]], {}),
        ("Pad", X, [[0, 0, -1, 0, 0, 2]], {"mode": "reflect"}),
        ("Slice", X, [[-9], [-(2**63)], [1], [-1]], {}),
        ("Hardmax", X, [], {"opset": 11}),
        ("MaxRoiPool", X[None], [np.float32([[0, 0, 1, 3, 2.5]])], {"pooled_shape": [2, 3]}),
        ("ConvTranspose", X, [sample(3, 2, 2), sample(2)], {"strides": [3], "output_padding": [2]}),
        ("SimplifiedLayerNormalization", X, [sample(4)], {"opset": 14}),
        ("LayerNormalization", X, [sample(4), sample(4)], {"opset": 11}),
        ("Trilu", X, [-1], {"upper": 0}),
        ("Gemm", X[0], [X[1], X[0, 0]], {"transA": 1, "alpha": 0.5, "beta": 2.0}),
    ],
)
def test_forms_that_the_conformance_cases_leave_out(operator, x, constants, options):
    check(one_node(operator, x, *constants, **options), x=x)


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


@st.composite
def windows(draw):
    kernel = draw(pairs(2, 3))
    attributes = {"kernel_shape": kernel, "strides": draw(pairs(1, 2))}
    auto_pad = draw(st.sampled_from(["NOTSET", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]))
    if auto_pad == "NOTSET":
        attributes |= {
            "pads": draw(pairs(0, 1)) + draw(pairs(0, 1)),
            "dilations": draw(pairs(1, 2)),
        }
    return sample(2, 4, *draw(pairs(5, 8))), attributes | {"auto_pad": auto_pad}


@settings(max_examples=8)
@given(windows(), st.sampled_from(["Conv", "ConvTranspose"]), st.sampled_from([1, 2, 4]))
def test_convolutions(window, operator, group):
    x, attributes = window
    weight = sample(4, 4 // group, *attributes["kernel_shape"])
    check(one_node(operator, x, weight, sample(4), group=group, **attributes), x=x)


@settings(max_examples=6)
@given(windows(), st.integers(0, 1), st.integers(0, 1))
def test_pooling(window, ceil_mode, flag):
    x, attributes = window
    attributes["ceil_mode"] = ceil_mode if "pads" in attributes else 0
    check(one_node("AveragePool", x, count_include_pad=flag, **attributes), x=x)
    check(one_node("MaxPool", x, outputs=2, storage_order=flag, **attributes), x=x)


@settings(max_examples=8)
@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]),
    st.sampled_from(["floor", "round_prefer_floor"]),
    st.sampled_from([(np.float32([1, 1, 2, 0.7]),), (None, [1, 2, 3, 16]), (None, [1, 2, 8, 1])]),
)
def test_resize(mode, coordinates, rounding, target):
    x = sample(1, 2, 4, 10)
    attributes = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    check(one_node("Resize", x, None, *target, mode=mode, **attributes), x=x)


@pytest.mark.parametrize(
    ("operator", "x", "expected"),
    [
        ("ReduceL2", np.int32([50_000, 120_000]), 130_000),
        ("ReduceL2", np.int64([3 << 40, -4 << 40]), 5 << 40),
        ("ReduceL2", np.uint32([3 << 20, 4 << 20]), 5 << 20),
        ("ReduceL2", np.int32([2**31 - 1] * 3), 2**31 - 1),
        ("ReduceMean", np.int64([2**63 - 1] * 3), 2**63 - 1),
        ("ReduceMean", np.int32([]), 0),
        ("ReduceLogSum", np.int64([1 << 62] * 4), 44),
        ("ReduceLogSumExp", np.int32([2_000_000_000] * 3), 2_000_000_001),
        ("ReduceMean", np.int32([2_000_000_000] * 3), 2_000_000_000),
    ],
)
def test_an_integer_reduction_whose_sum_would_overflow(operator, x, expected):
    y = tdsl.onnx.load(one_node(operator, x))(x=x)["y0"]
    assert (y.dtype, y.tolist()) == (x.dtype, [expected])
