"""Small models from ONNX's text syntax, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnxruntime

import tdsl.onnx

IR_VERSION = 10
onnxruntime.set_default_logger_severity(4)


def parse(text, opset=18, **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: {IR_VERSION}, opset_import: ["" : {opset}, "own" : 1]> {text}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    return model


def one_node(operator, x, *constants, opset=19, outputs=1, domain="", **attributes):
    """A model of one node, whose first input is `x` and whose others are weights or None."""
    names = ["" if each is None else f"c{k}" for k, each in enumerate(constants)]
    results = [f"y{k}" for k in range(outputs)]
    element = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(operator, ["x", *names], results, domain=domain, **attributes)],
        operator,
        [onnx.helper.make_tensor_value_info("x", element, [None] * x.ndim)],
        list(map(onnx.helper.make_empty_tensor_value_info, results)),
        [
            onnx.numpy_helper.from_array(np.asarray(value), name)
            for name, value in zip(names, constants, strict=True)
            if name
        ],
    )
    opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets)


def sample(*shape, dtype="float32"):
    return (np.random.default_rng(shape).standard_normal(shape) * 3).astype(dtype)


def reference(proto, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, inputs)


def check(proto, model=None, /, **inputs):
    results = (model or tdsl.onnx.load(proto))(**inputs)
    assert list(results) == [each.name for each in proto.graph.output]
    for got, wanted in zip(results.values(), reference(proto, inputs), strict=True):
        assert type(got) is np.ndarray
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        tolerance = 1e-5 * abs(wanted).max(initial=0) if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance)


def compiles(caplog):
    return sum(record.msg.startswith("%s %s in") for record in caplog.records)
