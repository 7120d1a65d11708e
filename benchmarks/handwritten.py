"""What a user might write by hand in numba or numexpr, for the workloads where that is natural."""

import numpy as np


def numexpr_kernels():
    from numexpr import evaluate

    single = {name: np.float32(value) for name, value in {"half": 0.5, "scale": 255}.items()}

    def run(text, **arrays):
        return evaluate(text, local_dict=single | arrays)

    def bias_gelu(x, b):
        y = run("x + b", x=x, b=b)
        constants = {"c": np.float32(0.7978845608), "d": np.float32(0.044715)}
        return run("half * y * (1 + tanh(c * (y + d * y * y * y)))", y=y, **constants)

    def haversine(lat1, lon1, lat2, lon2):
        text = "sin((lat2 - lat1) / 2) ** 2 + c1 * c2 * sin((lon2 - lon1) / 2) ** 2"
        h = run(text, lat1=lat1, lon1=lon1, lat2=lat2, lon2=lon2, c1=np.cos(lat1), c2=np.cos(lat2))
        return run("2 * arcsin(sqrt(abs(h) / (1 + abs(h))))", h=h)

    def stencil(x):
        views = {"b": x[:-2, 1:-1], "c": x[2:, 1:-1], "d": x[1:-1, :-2], "e": x[1:-1, 2:]}
        return run("0.2 * (a + b + c + d + e)", a=x[1:-1, 1:-1], **views)

    return {
        "maximum_both_sides": lambda a, b: run("where(a > b, a, b)", a=a, b=b),
        "sub_alpha_reversed": lambda a, b: run("a - half * b", a=a, b=b),
        "bias_gelu": bias_gelu,
        "image_normalize": lambda x, m, s: run("(x / scale - m) * s", x=x.astype("f4"), m=m, s=s),
        "haversine": haversine,
        "transpose_add": lambda a, b: run("a + b", a=a.T, b=b),
        "stencil": stencil,
    }


def numba_kernels():
    from numba import float32, njit, prange

    kernels = {}

    def kernel(function):
        kernels[function.__name__] = njit(parallel=True, fastmath=True)(function)

    @kernel
    def sub_alpha_reversed(a, b):
        out = np.empty_like(b)
        for i in prange(b.shape[0]):
            for j in range(b.shape[1]):
                for k in range(b.shape[2]):
                    out[i, j, k] = a[i, 0, k] - float32(0.5) * b[i, j, k]
        return out

    @kernel
    def bias_gelu(x, b):
        out = np.empty_like(x)
        for i in prange(x.shape[0]):
            for j in range(x.shape[1]):
                y = x[i, j] + b[j]
                inner = float32(0.7978845608) * (y + float32(0.044715) * y * y * y)
                out[i, j] = float32(0.5) * y * (float32(1) + np.tanh(inner))
        return out

    @kernel
    def image_normalize(image, mean, scale):
        out = np.empty(image.shape, np.float32)
        for i in prange(image.shape[0]):
            for j in range(image.shape[1]):
                for c in range(3):
                    out[i, j, c] = (float32(image[i, j, c]) / float32(255) - mean[c]) * scale[c]
        return out

    @kernel
    def stencil(a):
        out = np.empty((a.shape[0] - 2, a.shape[1] - 2))
        for i in prange(out.shape[0]):
            for j in range(out.shape[1]):
                vertical = a[i + 1, j + 1] + a[i, j + 1] + a[i + 2, j + 1]
                out[i, j] = 0.2 * (vertical + a[i + 1, j] + a[i + 1, j + 2])
        return out

    @kernel
    def softmax(x):
        out = np.empty_like(x)
        for i in prange(x.shape[0]):
            largest, total = x[i, 0], float32(0)
            for j in range(x.shape[1]):
                largest = max(largest, x[i, j])
            for j in range(x.shape[1]):
                out[i, j] = np.exp(x[i, j] - largest)
                total += out[i, j]
            for j in range(x.shape[1]):
                out[i, j] /= total
        return out

    @kernel
    def layer_norm(x, gain, bias):
        out, width = np.empty_like(x), x.shape[1]
        for i in prange(x.shape[0]):
            total, squares = float32(0), float32(0)
            for j in range(width):
                total += x[i, j]
            mean = total / float32(width)
            for j in range(width):
                squares += (x[i, j] - mean) * (x[i, j] - mean)
            deviation = np.sqrt(squares / float32(width) + float32(1e-5))
            for j in range(width):
                out[i, j] = (x[i, j] - mean) / deviation * gain[j] + bias[j]
        return out

    @kernel
    def squared_error(a, b):
        total = 0.0
        for i in prange(a.shape[0]):
            total += (a[i] - b[i]) * (a[i] - b[i])
        return total

    @kernel
    def cumsum_rows(x):
        out = np.empty_like(x)
        for i in prange(x.shape[0]):
            total = float32(0)
            for j in range(x.shape[1]):
                total += x[i, j]
                out[i, j] = total
        return out

    @kernel
    def nearest_centroid(points, centres):
        out = np.empty(points.shape[0], np.int64)
        for i in prange(points.shape[0]):
            best, nearest = float32(3e38), 0
            for c in range(centres.shape[0]):
                distance = float32(0)
                for k in range(centres.shape[1]):
                    distance += (points[i, 0, k] - centres[c, k]) ** 2
                if distance < best:
                    best, nearest = distance, c
            out[i] = nearest
        return out

    return kernels
