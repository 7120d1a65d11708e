"""The functions of `numpy.linalg` that need no factorization."""

from tdsl.lang.numpy.linalg import (
    cross,
    diagonal,
    matrix_norm,
    multi_dot,
    norm,
    outer,
    tensordot,
    trace,
    vecdot,
    vector_norm,
)
from tdsl.lang.numpy.matmul import matmul
from tdsl.lang.numpy.views import matrix_transpose

__all__ = [
    "cross",
    "diagonal",
    "matmul",
    "matrix_norm",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]
