"""All of the onnx package's node tests, under tdsl and under ONNX Runtime.

python -m tests.onnx_tests.conformance [--engines tdsl onnxruntime] [PART_OF_A_NAME ...]
"""

import argparse
import collections
import ctypes
import functools
import os
import warnings

import numpy as np
import onnx
import onnxruntime

from tdsl.onnx import Backend, UnsupportedError

onnxruntime.set_default_logger_severity(4)


@functools.cache
def all_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def operator_of(case):
    nodes = case.model.graph.node
    return nodes[0].op_type if len(nodes) == 1 else None


def as_value(value):
    """An array, a list for a sequence, or None for an optional value that is absent."""
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return list(map(as_value, value))
    return None if value is None else np.asarray(value)


def run_tdsl(model, inputs):
    return Backend.run_model(model, inputs)


def run_onnxruntime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = {each.name: x for each, x in zip(model.graph.input, inputs, strict=True)}
    types = [each.type.tensor_type.elem_type for each in (*model.graph.input, *model.graph.output)]
    if max(types) < onnx.TensorProto.BFLOAT16:
        return session.run(None, feed)
    # Its `run` takes only NumPy's own dtypes, which should not count against it.
    results = session.run_with_ort_values(None, {k: _to_runtime(x) for k, x in feed.items()})
    return list(map(_from_runtime, results))


def _to_runtime(x):
    tensor = onnx.numpy_helper.from_array(x)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(x.shape, tensor.data_type)
    size = min(len(tensor.raw_data), value.tensor_size_in_bytes())
    ctypes.memmove(value.data_ptr(), tensor.raw_data, size)
    return value


def _from_runtime(value):
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return as_value(
        onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
    )


ENGINES = {"tdsl": run_tdsl, "onnxruntime": run_onnxruntime}


def compare(got, wanted, case):
    if wanted is None or isinstance(wanted, list):
        assert (got is None) == (wanted is None)
        for pair in zip(got or [], wanted or [], strict=True):
            compare(*pair, case)
        return
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (
        f"{got.dtype}{got.shape} is not {wanted.dtype}{wanted.shape}"
    )
    if wanted.dtype.kind in "biuO":
        np.testing.assert_array_equal(got, wanted)
        return
    # The tolerance of onnx's own runner, which allows bfloat16 two units in the last place.
    rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
    np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, case.atol)


def check(case, run=run_tdsl):
    for inputs, expected in case.data_sets:
        results = run(case.model, list(map(as_value, inputs)))
        for got, wanted in zip(results, map(as_value, expected), strict=True):
            compare(got, wanted, case)


def outcome(case, run):
    try:
        check(case, run)
    except UnsupportedError as error:
        lacks = [line.partition(" (")[0].strip(" -") for line in str(error).splitlines()[1:]]
        return "refused", ", ".join(lacks) or str(error)
    except Exception as error:
        verdict = "differs" if isinstance(error, AssertionError) else "raised"
        return verdict, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the cases whose names contain these")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    options = parser.parse_args()
    # Otherwise ONNX Runtime would not even try the cases of the newest opset.
    os.environ.setdefault("ALLOW_RELEASED_ONNX_OPSET_ONLY", "0")
    cases = [c for c in all_cases() if any(name in c.name for name in options.names or [""])]
    counts = {engine: collections.Counter() for engine in options.engines}
    for engine, count in counts.items():
        for case in cases:
            verdict, reason = outcome(case, ENGINES[engine])
            count[verdict] += 1
            if reason:
                print(f"{engine}: {verdict} {case.name}: {reason}", flush=True)
    for engine, count in counts.items():
        print(f"{engine} passes {count.pop('passed', 0)} of {len(cases)}; {dict(count)}")


if __name__ == "__main__":
    main()
