"""Checks the backend on the samples that PyTorch tests its own operators with.

python -m tests.pytorch.opinfo [--dtype float32] [--samples N] [--gradients] [--dynamic]
                               [--layout gaps|permuted] [NAME...]
"""

import argparse
import collections
import itertools
import warnings

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import tdsl.pytorch

OPERATORS = {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}
# The values are arbitrary, so there is nothing to compare.
UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty"}
UNINITIALIZED |= {"new_empty_strided", "resize_", "resize_as_"}
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
TOLERANCES |= {torch.complex128: 1e-9, torch.complex64: 1e-4}


class NotCompiled(Exception):
    """PyTorch cannot trace the sample, so it never reaches a backend."""


def samples_of(name, dtype, count=None, gradients=False, with_axes=False):
    """At most `count` samples, spread evenly; `with_axes`, over those with the most long axes."""
    torch.manual_seed(0)
    samples = list(OPERATORS[name].sample_inputs("cpu", dtype, requires_grad=gradients))
    if with_axes and count:
        most = max(map(long_axes, samples), default=0)
        samples = [each for each in samples if long_axes(each) == most]
    return samples[:: -(-len(samples) // count)] if count and samples else samples


def long_axes(sample):
    shapes = [x.shape for x in tensors_in((sample.input, sample.args)) if x.numel()]
    return max((sum(n > 1 for n in shape) for shape in shapes), default=0)


def tensors_in(value):
    return [each for each in pytree.tree_leaves(value) if isinstance(each, torch.Tensor)]


def with_gradients(results, inputs):
    outputs = [each for each in results if each.requires_grad]
    inputs = [each for each in inputs if each.requires_grad]
    if not outputs or not inputs:
        return results
    torch.manual_seed(1)
    seeds = [torch.randn(each.shape, dtype=each.dtype) for each in outputs]
    gradients = torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True)
    return [*results, *gradients]


def laid_out(x, layout):
    """The same values in every other element, or with the channels or else the rows innermost."""
    if x.layout != torch.strided or not x.ndim:
        return x
    values = x.detach()
    if layout == "gaps":
        values = torch.stack([values, values], -1)[..., 1]
    else:
        inner = 1 if x.ndim > 2 else 0
        values = values.movedim(inner, -1).contiguous().movedim(-1, inner)
    return values.requires_grad_(x.requires_grad)


def strides_of(x):
    """Those that say anything."""
    return [step for step, n in zip(x.stride(), x.shape, strict=True) if n > 1 and x.numel()]


class OtherStrides(AssertionError):
    """The values are right, but lie otherwise than in eager mode."""


def check(name, sample, dynamic=False, layout=None):
    """Compare with eager mode, strides too under a `layout`. An operator that is lacking raises."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    inputs = [laid_out(x, layout) if layout else x for x in tensors_in(leaves)]

    def function(*tensors):
        remaining = iter(tensors)
        filled = [next(remaining) if isinstance(x, torch.Tensor) else x for x in leaves]
        first, args, kwargs = pytree.tree_unflatten(filled, structure)
        return tensors_in(OPERATORS[name].op(first, *args, **kwargs))

    def copies():
        if layout:
            return [x if x.requires_grad else laid_out(x.clone(), layout) for x in inputs]
        return [x if x.requires_grad or x._base is not None else x.clone() for x in inputs]

    try:
        results = function(*copies())
        expected = with_gradients(results, inputs)
        if dynamic:
            torch.compiler.reset()
            options = {"fallback": False}
            compiled = torch.compile(function, backend="tdsl", dynamic=True, options=options)
        else:
            # Dynamo would take most of the time, and leaves some functions to eager mode.
            module = make_fx(function, tracing_mode="fake", pre_dispatch=True)(*copies())
            compiled = tdsl.pytorch.backend(module, copies(), options={"fallback": False})
    except tdsl.Error:
        raise
    except Exception as error:
        raise NotCompiled(str(error)) from error
    actual = with_gradients(compiled(*copies()), inputs)
    for got, wanted in zip(actual, expected, strict=True):
        tolerance = TOLERANCES.get(wanted.dtype, 0)
        finite = wanted.detach().to(torch.complex128).abs().nan_to_num(0, 0, 0)
        scale = min(max(finite.max().item(), 1), 1e3) if wanted.numel() else 1
        torch.testing.assert_close(
            got, wanted, rtol=tolerance, atol=tolerance * scale / 10, equal_nan=True
        )
    for got, wanted in zip(actual, results if layout else (), strict=False):  # not the gradients
        if strides_of(got) != strides_of(wanted):
            raise OtherStrides(f"{got.stride()}, not {wanted.stride()}")


def outcome(name, sample, dynamic, layout):
    try:
        check(name, sample, dynamic, layout)
    except OtherStrides as error:
        return "other strides", error
    except NotCompiled as error:
        return "not traced", error
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        return "lacking" if isinstance(cause, tdsl.pytorch.UnsupportedError) else "wrong", cause
    return "passed", None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(OPERATORS.keys() - UNINITIALIZED))
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int)
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--layout", choices=("gaps", "permuted"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    dtype, totals = getattr(torch, options.dtype), collections.Counter()
    for name in options.names:
        operator = OPERATORS[name]
        if dtype not in operator.supported_dtypes("cpu"):
            continue
        if options.gradients and not operator.supports_autograd:
            continue
        counts, errors = collections.Counter(), {}
        samples = samples_of(name, dtype, options.samples, options.gradients, bool(options.layout))
        for sample in samples:
            kind, error = outcome(name, sample, options.dynamic, options.layout)
            counts[kind] += 1
            errors.setdefault(kind, (error, sample))
            if counts["lacking"] + counts["not traced"] == 2 and not counts["passed"]:
                break
        print(name, dict(counts), flush=True)
        for kind, (error, sample) in errors.items():
            if error is not None:
                text = " ".join(itertools.islice(str(error).split(), 40))
                where = f" on {sample.summary()}" if kind in ("wrong", "other strides") else ""
                print(f"    {kind}: {type(error).__name__}: {text}{where}")
        totals += counts
    print(dict(totals))


if __name__ == "__main__":
    main()
