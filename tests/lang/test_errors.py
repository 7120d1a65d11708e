"""Whatever cannot be honoured is refused, by name and with the user's line."""

import numpy as np
import pytest

import tdsl
from tdsl.ir.expr.sizes import Sizes
from tdsl.lang.tracer.tracing import recording
from tests.lang.harness import run, sample

TABLE = np.arange(4.0)
TABLE.flags.writeable = False


def assign(target, key, value):
    target[key] = value


CASES = [
    (lambda x: x + x.T, tdsl.ShapeError, r"add: shapes \(3, 4\) and \(4, 3\)"),
    (lambda x: x @ x, tdsl.ShapeError, "matmul.*inner extents 4 and 3"),
    (lambda x: x.reshape(5, -1), tdsl.ShapeError, "cannot reshape"),
    (lambda x: x.reshape(5, 2), tdsl.ShapeError, "cannot reshape"),
    (lambda x: x.sum(2), np.exceptions.AxisError, "sum: axis 2"),
    (lambda x: x.sum((0, 0)), tdsl.ShapeError, "repeated"),
    (lambda x: x.sum(0, out=x), tdsl.ShapeError, "out has shape"),
    (lambda x: x.squeeze(0), tdsl.ShapeError, "extent 1"),
    (lambda x: x[:0].argmax(), tdsl.ShapeError, "no identity"),
    (lambda x: x[x > 99].max(), tdsl.ShapeError, "no identity"),
    (lambda x: x[3], IndexError, "index 3 is out of bounds"),
    (lambda x: x[0, 0, 0], IndexError, "too many indices"),
    (lambda x: x[0.5], IndexError, "valid indices"),
    (lambda x: x[x.T > 0], IndexError, "mask of shape"),
    (lambda x: x & 1, tdsl.DTypeError, "bitwise_and.*float64"),
    (lambda x: (x > 0) - (x > 1), tdsl.DTypeError, "subtract.*bool"),
    (lambda x: tdsl.add(x.astype(int), 1, alpha=0.5), tdsl.DTypeError, "alpha"),
    (lambda x: x.astype(int).__iadd__(0.5), tdsl.DTypeError, "cannot cast float64 to int64"),
    (lambda x: np.floor(x * 1j), tdsl.DTypeError, "complex"),
    (lambda x: x.astype("m8"), tdsl.DTypeError, "timedelta64"),
    (lambda x: x + np.ma.array(TABLE), tdsl.DTypeError, "masked"),
    (lambda x: x.astype(int) ** -1, ValueError, "negative integer powers"),
    (lambda x: x[2**70], IndexError, "out of bounds"),
    (lambda x: np.exp(x, signature="d->d"), tdsl.TraceError, "signature="),
    (lambda x: np.var(x, mean=0), tdsl.TraceError, "mean="),
    (lambda x: x.ravel("K"), tdsl.TraceError, "order='K'"),
    (lambda x: np.i0(x), tdsl.TraceError, "numpy.i0"),
    (lambda x: np.linalg.inv(x), np.linalg.LinAlgError, "square"),
    (lambda x: np.isnat(x), tdsl.TraceError, "isnat"),
    (lambda x: np.subtract.reduceat(x, [0]), tdsl.TraceError, "subtract.reduceat"),
    (lambda x: x.tobytes(), AttributeError, "ndarray.tobytes"),
    (lambda x: x[x > 0] + x[x > 1], tdsl.ShapeError, "comes from data"),
    (lambda x: f"{x.sum():.3f}", tdsl.TraceError, "needs the data"),
    (lambda x: x.flags, AttributeError, "outside the op"),
    (lambda x: setattr(x, "shape", (4, 3)), AttributeError, "reshape"),
    (lambda x: assign(TABLE, ..., x[0]), ValueError, "read-only"),
    (lambda x: np.exp(x[0], out=TABLE), ValueError, "read-only"),
    (lambda x: assign(tdsl.asarray(TABLE), 0, x[0, 0]), ValueError, "read-only"),
    (lambda x: assign(np.broadcast_to(x, (2, 3, 4))[0], 0, 1), ValueError, "read-only"),
    (lambda x: assign(x, 0, x), tdsl.ShapeError, "does not broadcast"),
    (lambda x: assign(x, x > 0, TABLE[:2]), tdsl.ShapeError, "number of values"),
]


@pytest.mark.parametrize(("function", "kind", "pattern"), CASES)
def test_refusals(function, kind, pattern):
    with pytest.raises(kind, match=pattern) as caught:
        run(function, sample(3, 4))
    assert isinstance(caught.value, tdsl.Error)
    assert f'File "{__file__}", line' in str(caught.value)
    assert TABLE.tolist() == [0, 1, 2, 3]


def test_a_tensor_does_not_outlive_its_trace():
    with recording(Sizes(), "numpy"):
        kept = [tdsl.zeros(3)]
    with pytest.raises(tdsl.TraceError, match="another trace"):
        run(lambda x: x + kept[0], sample(3))
