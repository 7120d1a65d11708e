"""Checks the backend on the samples that PyTorch tests its own operators with.

python -m tests.pytorch.opinfo [--dtype float32] [--samples N] [--gradients] [--dynamic] [NAME...]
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


class NotCompiled(Exception):
    """PyTorch cannot trace the sample, so it never reaches a backend."""


def samples_of(name, dtype, count=None, gradients=False):
    """At most `count` samples, spread evenly over those that there are."""
    torch.manual_seed(0)
    samples = list(OPERATORS[name].sample_inputs("cpu", dtype, requires_grad=gradients))
    return samples[:: -(-len(samples) // count)] if count and samples else samples


def tensors_in(value):
    return [each for each in pytree.tree_leaves(value) if isinstance(each, torch.Tensor)]


def with_gradients(results, inputs):
    outputs = [each for each in results if each.requires_grad]
    inputs = [each for each in inputs if each.requires_grad]
    if not outputs or not inputs:
        return results
    torch.manual_seed(1)
    seeds = [torch.randn(each.shape).to(each.dtype) for each in outputs]
    gradients = torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True)
    return [*results, *gradients]


def check(name, sample, dynamic=False):
    """Compare values, shapes and dtypes with eager mode. An operator that is lacking raises."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    inputs = tensors_in(leaves)

    def function(*tensors):
        remaining = iter(tensors)
        filled = [next(remaining) if isinstance(x, torch.Tensor) else x for x in leaves]
        first, args, kwargs = pytree.tree_unflatten(filled, structure)
        return tensors_in(OPERATORS[name].op(first, *args, **kwargs))

    def copies():
        return [x if x.requires_grad or x._base is not None else x.clone() for x in inputs]

    try:
        expected = with_gradients(function(*copies()), inputs)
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
        finite = wanted.detach().double().nan_to_num(0, 0, 0).abs()
        scale = min(max(finite.max().item(), 1), 1e3) if wanted.numel() else 1
        torch.testing.assert_close(
            got, wanted, rtol=tolerance, atol=tolerance * scale / 10, equal_nan=True
        )


def outcome(name, sample, dynamic):
    try:
        check(name, sample, dynamic)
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
        for sample in samples_of(name, dtype, options.samples, options.gradients):
            kind, error = outcome(name, sample, options.dynamic)
            counts[kind] += 1
            errors.setdefault(kind, (error, sample))
            if counts["lacking"] + counts["not traced"] == 2 and not counts["passed"]:
                break
        print(name, dict(counts), flush=True)
        for kind, (error, sample) in errors.items():
            if error is not None:
                text = " ".join(itertools.islice(str(error).split(), 40))
                where = f" on {sample.summary()}" if kind == "wrong" else ""
                print(f"    {kind}: {type(error).__name__}: {text}{where}")
        totals += counts
    print(dict(totals))


if __name__ == "__main__":
    main()
