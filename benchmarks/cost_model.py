"""The cost model against Tenstorrent's published matmul times: python -m benchmarks.cost_model"""

import statistics

import tdsl

FORMATS = [
    ("bfloat16", "hifi2"),
    ("bfloat16", "hifi4"),
    ("bfloat8_b", "hifi2"),
    ("bfloat8_b", "lofi"),
    ("bfloat4_b", "lofi"),
]
# Nanoseconds on Wormhole's 8 x 8 grid for each (M, K, N), from tt-metal's GEMM FLOPS report. B is
# in DRAM. So is everything in the first so many formats; in the rest A and the result are in L1.
PUBLISHED = {
    (512, 512, 512): (0, [13_051, 13_452, 10_929, 10_769, 10_183]),
    (512, 1024, 2048): (0, [52_824, 55_108, 34_583, 32_320, 26_031]),
    (2048, 2048, 2048): (0, [218_179, 326_509, 171_468, 119_739, 90_451]),
    (4096, 4096, 4096): (4, [1_982_960, 2_719_920, 1_431_360, 999_753, 682_909]),
    (16384, 16384, 16384): (5, [101_918_000, 161_645_000, 85_585_800, 54_022_400, 43_645_600]),
}


def compile_product(shape, dtype, fidelity, in_dram):
    m, k, n = shape
    memory = tdsl.Memory() if in_dram else tdsl.Memory("l1", "block", (8, 8))
    product = tdsl.op(lambda a, b: a @ b, device="wormhole_n150", fidelity=fidelity)
    return product.compile(
        tdsl.TensorSpec((m, k), dtype, "tile", memory), tdsl.TensorSpec((k, n), dtype, "tile")
    )


def cases():
    """(shape, dtype, fidelity, whether everything is in DRAM) and the published seconds."""
    for shape, (dram_formats, times) in PUBLISHED.items():
        for number, (settings, time) in enumerate(zip(FORMATS, times, strict=True)):
            yield (shape, *settings, number < dram_formats), time * 1e-9


def main():
    print("| M, K, N | Format | A and result | Published, µs | Predicted, µs | Error | Bound |")
    print("| --- | --- | --- | ---: | ---: | ---: | --- |")
    errors = []
    for case, published in cases():
        shape, dtype, fidelity, in_dram = case
        estimate = compile_product(*case).estimate()
        errors.append(estimate.seconds / published - 1)
        print(
            f"| {', '.join(map(str, shape))} | {dtype} {fidelity} | {'DRAM' if in_dram else 'L1'} "
            f"| {published * 1e6:,.1f} | {estimate.seconds * 1e6:,.1f} | {errors[-1]:+.1%} "
            f"| {estimate.bound} |"
        )
    sizes = [abs(each) for each in errors]
    print(f"\nMedian error {statistics.median(sizes):.1%}, worst {max(sizes):.1%}.")


if __name__ == "__main__":
    main()
