"""Long sorts and FFTs, and factorizations: the compiled program calls PyTorch's own routine.

NumPy's, which an op would call, order ties and sign eigenvectors otherwise than eager mode does.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

import tdsl
from tdsl.lang.numpy.library_calls import call_library
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.primitives import as_dtype
from tdsl.lang.tracer.shapes import extent
from tdsl.pytorch.extents import evaluate, formula, paired_sizes
from tdsl.pytorch.tensors import DTYPES, used_results, value_of
from tdsl.runtime.calls.torch_tensors import to_array, to_tensor

_ROUTINES = """
    kthvalue median mode nanmedian sort topk
    _fft_c2c _fft_c2r _fft_r2c
    _linalg_det _linalg_eigh _linalg_eigvals _linalg_slogdet _linalg_solve_ex _linalg_svd cholesky
    cholesky_inverse cholesky_solve linalg_cholesky_ex linalg_eig linalg_householder_product
    linalg_inv_ex linalg_ldl_factor_ex linalg_ldl_solve linalg_lu linalg_lu_factor_ex
    linalg_lu_solve linalg_pinv linalg_qr linalg_solve_triangular lu_unpack ormqr triangular_solve
""".split()  # noqa: SIM905


class _Input(NamedTuple):
    """Stands for an argument that is known only as the program runs."""

    position: int
    is_number: bool


def is_routine(node: Node) -> bool:
    """Whether it is one of them, and the shapes of its results follow from its arguments."""
    if str(node.target).removeprefix("aten.").partition(".")[0] not in _ROUTINES:
        return False
    examples = list(map(value_of, node.all_input_nodes))
    try:
        _shapes(node, {expr: 2 for expr, _ in paired_sizes(examples, examples)})
    except KeyError:
        return False
    return True


def _shapes(node: Node, known: dict[Any, Any]) -> dict[int, list[Any]]:
    results = nested.leaves(value_of(node))
    return {k: [evaluate(formula(n), known) for n in results[k].shape] for k in used_results(node)}


def call_routine(node: Node, values: dict[Node, Any]) -> list[tdsl.Tensor | None]:
    """Its results, with None for each that nothing uses."""
    inputs, results = node.all_input_nodes, nested.leaves(value_of(node))
    examples, given = list(map(value_of, inputs)), [values[each] for each in inputs]
    shapes = _shapes(node, dict(paired_sizes(examples, given)))

    def placeholder(each: Node) -> Any:
        return _Input(inputs.index(each), not isinstance(value_of(each), torch.Tensor))

    args, kwargs = map_arg((node.args, node.kwargs), placeholder)
    found = call_library(
        f"torch.ops.{node.target}",
        _run,
        list(map(tdsl.asarray, given)),
        [(tuple(map(extent, n)), as_dtype(DTYPES[results[k].dtype])) for k, n in shapes.items()],
        name=str(node.target),
        args=tuple(tuple(each) if isinstance(each, list) else each for each in args),
        kwargs=tuple(kwargs.items()),
        used=tuple(shapes),
    )
    return list(map(dict(zip(shapes, found, strict=True)).get, range(len(results))))


def _run(*arrays: Any, name: str, args: Any, kwargs: Any, used: Any) -> tuple[Any, ...]:
    def filled(each: Any) -> Any:
        if not isinstance(each, _Input):
            return each
        x = np.asarray(arrays[each.position])
        is_fit = x.flags.writeable and min(x.strides, default=0) >= 0
        return x.item() if each.is_number else to_tensor(x if is_fit else x.copy())

    routine: Any = functools.reduce(getattr, name.split("."), torch.ops)
    # PyTorch watches a graph's first run in a mode under which a routine ignores lazy conjugates.
    with _disable_current_modes():
        results = nested.leaves(routine(*map(filled, args), **{k: filled(v) for k, v in kwargs}))
    return tuple(to_array(results[k], name) for k in used)
