"""Further workloads with awkward sizes: primes, long and short rows, integers and float64."""

from benchmarks.workloads import F32, F64, I32, U8, gelu, row_softmax, workload


@workload("more-elementwise", ((1_000_003,), F64), ((1_000_003,), F64), ((1_000_003,), F64))
def option_price(xp):
    def f(spot, strike, years):
        spot, strike, years = xp.abs(spot) + 1, xp.abs(strike) + 1, xp.abs(years) + 0.25
        spread = 0.3 * xp.sqrt(years)
        d = (xp.log(spot / strike) + 0.065 * years) / spread
        late = strike * xp.exp(-0.02 * years)
        return spot / (1 + xp.exp(-1.7 * d)) - late / (1 + xp.exp(-1.7 * (d - spread)))

    return f


@workload("more-elementwise", ((2003, 1009), I32))
def integer_digits(xp):
    return lambda x: (x * 7919 + 13) // 10 % 7 + (x >> 2)


@workload("more-elementwise", ((1080, 1920, 3), U8))
def grayscale(xp):
    def f(image):
        wide = xp.astype(image, xp.float32)
        return 0.299 * wide[..., 0] + 0.587 * wide[..., 1] + 0.114 * wide[..., 2]

    return f


@workload("more-elementwise", ((8, 56, 56, 96), F32), ((96,), F32))
def channels_first(xp):
    return lambda x, scale: (
        xp.permute_dims(x * scale, (0, 3, 1, 2)) + xp.permute_dims(x, (0, 3, 2, 1))
    )


@workload("more-elementwise", ((8, 12, 257, 64), F32), ((257, 32), F32), ((257, 32), F32))
def rotary_embedding(xp):
    def f(x, cos, sin):
        low, high = x[..., :32], x[..., 32:]
        return xp.concat([low * cos - high * sin, high * cos + low * sin], axis=-1)

    return f


@workload("more-elementwise", ((131, 127, 137), F32))
def laplacian_3d(xp):
    def f(u):
        around = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
        return around + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2] - 6 * u[1:-1, 1:-1, 1:-1]

    return f


@workload("more-elementwise", ((1_000_003,), F32), ((1_000_003,), F32), ((1_000_003,), F32))
def adam_step(xp):
    def f(weight, gradient, moment):
        first = 0.9 * moment + 0.1 * gradient
        second = 0.999 * xp.abs(moment) + 0.001 * gradient * gradient
        return weight - 0.001 * first / (xp.sqrt(second) + 1e-8), first, second

    return f


@workload("more-reduction", ((200_003, 10), F32))
def softmax_short_rows(xp):
    return lambda x: row_softmax(xp, x)


@workload("more-reduction", ((37, 50_257), F32))
def log_softmax_long_rows(xp):
    def f(x):
        shifted = x - xp.max(x, axis=-1, keepdims=True)
        return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))

    return f


@workload("more-reduction", ((61, 509, 127), F64))
def sum_middle_axis(xp):
    return lambda x: xp.sum(x * x, axis=1)


@workload("more-reduction", ((700_001, 3), F32))
def unit_vectors(xp):
    return lambda v: v / xp.sqrt(xp.sum(v * v, axis=1, keepdims=True))


@workload("more-reduction", ((32, 64, 29, 31), F32))
def batch_norm(xp):
    def f(x):
        mean = xp.mean(x, axis=(0, 2, 3), keepdims=True)
        return (x - mean) / xp.sqrt(xp.var(x, axis=(0, 2, 3), keepdims=True) + 1e-5)

    return f


@workload("more-reduction", ((3001, 1013), F32))
def argmax_rows(xp):
    return lambda x: xp.argmax(x, axis=1)


@workload("more-reduction", ((1999, 2003), I32))
def integer_range_columns(xp):
    return lambda x: xp.max(x, axis=0) - xp.min(x, axis=0)


@workload("more-reduction", ((1009, 1013), F64))
def cumsum_columns(xp):
    return lambda x: xp.cumulative_sum(x, axis=0)


@workload("more-reduction", ((1021, 3), F64))
def gravity_potential(xp):
    def f(position):
        apart = position[:, None, :] - position[None, :, :]
        return xp.sum(1 / xp.sqrt(xp.sum(apart * apart, axis=-1) + 0.01), axis=1)

    return f


@workload("more-matmul", ((1009, 997), F64), ((997, 1013), F64))
def matmul_odd_float64(xp):
    return lambda a, b: a @ b


@workload("more-matmul", ((1021, 1031), F32), ((1019, 1021), F32))
def matmul_both_transposed(xp):
    return lambda a, b: xp.matrix_transpose(a) @ xp.matrix_transpose(b)


@workload("more-matmul", ((50_021, 64), F32))
def gram_tall(xp):
    return lambda x: xp.matrix_transpose(x) @ x


@workload("more-matmul", ((50_021, 4, 4), F32), ((50_021, 4, 4), F32))
def matmul_tiny_batches(xp):
    return lambda a, b: a @ b


@workload("more-matmul", ((4, 2048), F32), ((2048, 2048), F32))
def matmul_few_rows(xp):
    return lambda a, b: a @ b


@workload("more-matmul", ((3001, 2003), F32), ((2003,), F32))
def matrix_vector(xp):
    return lambda a, v: a @ v


@workload("more-matmul", ((4099, 64), F32), ((64, 256), F32), ((256, 10), F32))
def two_layer_network(xp):
    return lambda x, first, second: row_softmax(xp, gelu(xp, x @ first * 0.125) @ second * 0.0625)
