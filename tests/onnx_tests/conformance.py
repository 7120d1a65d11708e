"""The onnx package's node conformance cases. `python -m tests.onnx_tests.conformance` runs all."""

import argparse
import collections
import functools
import warnings

import numpy as np
import onnx

from tdsl.onnx import Backend, UnsupportedError

CORE = """
Abs Add And ArgMax ArgMin AveragePool BatchNormalization Cast Ceil Clip Concat Constant
ConstantOfShape Conv Cos CumSum Div Einsum Equal Erf Exp Expand Flatten Floor Gather GatherElements
Gelu Gemm GlobalAveragePool Greater GreaterOrEqual Identity LayerNormalization LeakyRelu Less
LessOrEqual Log LogSoftmax MatMul Max MaxPool Mean Min Mod Mul Neg Not Or Pad Pow Range Reciprocal
ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
ReduceSumSquare Relu Reshape Round Shape Sigmoid Sign Sin Slice Softmax Softplus Split Sqrt Squeeze
Sub Sum Tanh Tile Transpose Trilu Unsqueeze Where Xor
"""


@functools.cache
def all_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def operator_of(case):
    nodes = case.model.graph.node
    return nodes[0].op_type if len(nodes) == 1 else None


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def check(case):
    prepared = Backend.prepare(case.model)
    for inputs, expected in case.data_sets:
        results = prepared.run(list(map(as_array, inputs)))
        for got, wanted in zip(results, map(as_array, expected), strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (
                f"{got.dtype}{got.shape} is not {wanted.dtype}{wanted.shape}"
            )
            if wanted.dtype.kind in "biu":
                np.testing.assert_array_equal(got, wanted)
                continue
            # The tolerance of onnx's own runner, which allows bfloat16 two units in the last place.
            rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, case.atol)


def outcome(case):
    try:
        check(case)
    except UnsupportedError as error:
        lacks = [line.partition(" (")[0].strip(" -") for line in str(error).splitlines()[1:]]
        return "refused", ", ".join(lacks)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--group", choices=("core", "other", "expanded"), default="core")
    parser.add_argument("names", nargs="*", help="run only the cases whose names contain these")
    options, counts = parser.parse_args(), collections.Counter()
    for case in all_cases():
        operator = operator_of(case)
        group = "core" if operator in CORE.split() else "other" if operator else "expanded"
        if group == options.group and any(name in case.name for name in options.names or [""]):
            verdict, reason = outcome(case)
            counts[verdict] += 1
            if reason:
                print(f"{verdict} {case.name}: {reason}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
