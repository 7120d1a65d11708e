"""Race tdsl against PyTorch on an NVIDIA GPU: python -m benchmarks.gpu [--only family,name].

The workloads are scaled up to fill the card. Each result is first checked against PyTorch in
float64. Calls are queued back to back and timed with CUDA events, so a figure is the card's time
unless launching takes longer.
"""

import argparse
import statistics
import sys

import tdsl
from benchmarks.race import TOLERANCE, relative_error
from benchmarks.workloads import WORKLOADS

# The extents that grow. Each memory-bound workload then moves 0.5 GB or more, far beyond any cache.
SCALED = {
    "maximum_both_sides": {16: 128, 8: 64},
    "sub_alpha_reversed": {16: 256, 256: 1024},
    "bias_gelu": {1024: 32768},
    "image_normalize": {1080: 8640, 1920: 7680},
    "haversine": {1000: 8192},
    "transpose_add": {2000: 10000},
    "stencil": {1500: 8000},
    "softmax": {4096: 131072},
    "layer_norm": {4096: 131072},
    "var_mean_columns": {8192: 65536, 512: 4096},
    "squared_error": {4_000_000: 128_000_000},
    "cumsum_rows": {2048: 131072},
    "nearest_centroid": {20000: 400_000},
    "matmul_square": {1024: 8192},
    "matmul_broadcast_batch": {31: 4096},
    "matmul_one_row": {4096: 16384},
    "linear_gelu": {256: 16384},
    "attention": {12: 384},
}
COMPUTE_BOUND = ("haversine", "nearest_centroid")
BFLOAT16_SIDE = 8192


def scaled_arguments(name):
    """The shape and dtype of each input."""
    grown = SCALED[name]
    return [(tuple(grown.get(n, n) for n in shape), dtype) for shape, dtype in WORKLOADS[name].args]


def make_inputs(torch, name):
    torch.manual_seed(0)
    return [
        torch.randn(shape, dtype=getattr(torch, dtype), device="cuda")
        if dtype.startswith("float")
        else torch.randint(0, 200, shape, dtype=getattr(torch, dtype), device="cuda")
        for shape, dtype in scaled_arguments(name)
    ]


def seconds_per_call(torch, function, *arguments, calls=20, rounds=5):
    times = []
    for _ in range(rounds + 1):  # the first warms up
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(calls):
            function(*arguments)
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) / 1000 / calls)
    return statistics.median(times[1:])


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def error_of(got, expected):
    return relative_error(*([x.cpu().numpy() for x in as_tuple(r)] for r in (got, expected)))


def copy_bandwidth(torch):
    source = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    return 2 * source.nbytes / seconds_per_call(torch, torch.empty_like(source).copy_, source)


def race(torch, name, bandwidth):
    """Print a workload's row. Returns torch.compile's time over ours, or None if we are wrong."""
    import array_api_compat.torch as xp

    workload, arguments = WORKLOADS[name], make_inputs(torch, name)
    ours, eager = tdsl.op(workload.build(tdsl), device="cuda"), workload.build(xp)
    got = ours(*arguments)
    error = error_of(got, eager(*[x.double() if x.is_floating_point() else x for x in arguments]))
    if error > TOLERANCE:
        print(f"{name:26} wrong: relative error {error:.1e}")
        return None
    functions = ours, torch.compile(eager, dynamic=False), eager
    times = [seconds_per_call(torch, function, *arguments) for function in functions]
    row = f"{name:26}" + "".join(f"{1000 * each:10.3f}" for each in times)
    row += f"{times[1] / times[0]:9.2f}x"
    if workload.family != "matmul" and name not in COMPUTE_BOUND:
        moved = sum(each.nbytes for each in (*arguments, *as_tuple(got)))
        row += f"{moved / times[0] / bandwidth:9.0%}"
    print(row, flush=True)
    return times[1] / times[0]


def bfloat16_matmul(torch):
    """Print our share of cuBLAS's speed. Returns whether the product is right."""
    side = BFLOAT16_SIDE
    a, b = (torch.randn(side, side, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    ours = tdsl.op(lambda a, b: a @ b, device="cuda")
    if (error := error_of(ours(a, b).float(), a.float() @ b.float())) > 2**-8:
        print(f"bfloat16 matmul wrong: relative error {error:.1e}")
        return False
    mine, theirs = (seconds_per_call(torch, function, a, b) for function in (ours, torch.matmul))
    rate = 2 * side**3 / mine / 1e12
    print(f"bfloat16 matmul, {side} cubed: {rate:.0f} TFLOP/s, {theirs / mine:.0%} of cuBLAS")
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="workloads or families")
    only = set(parser.parse_args().only.split(",")) - {""}
    import torch

    if not torch.cuda.is_available():
        sys.exit("this race needs an NVIDIA GPU, and a build of PyTorch with CUDA")
    torch.set_grad_enabled(False)
    bandwidth = copy_bandwidth(torch)
    print(f"{torch.cuda.get_device_name()}: a copy moves {bandwidth / 1e9:.0f} GB/s")
    print(f"{'ms':26}{'tdsl':>10}{'compiled':>10}{'eager':>10}{'speedup':>10}{'of copy':>9}")
    names = [name for name in SCALED if not only or {name, WORKLOADS[name].family} & only]
    ratios = {name: race(torch, name, bandwidth) for name in names}
    for family in dict.fromkeys(WORKLOADS[name].family for name in names):
        if found := [r for name, r in ratios.items() if r and WORKLOADS[name].family == family]:
            print(f"{family}: {statistics.geometric_mean(found):.2f}x torch.compile")
    is_right = bfloat16_matmul(torch) if not only or "matmul" in only else True
    if None in ratios.values() or not is_right:
        sys.exit("tdsl failed a workload")


if __name__ == "__main__":
    main()
