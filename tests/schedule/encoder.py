"""A transformer encoder layer of BERT-base size, in plain NumPy."""

import numpy as np

BATCH, TOKENS, WIDTH, HEADS, HIDDEN = 8, 128, 768, 12, 3072


def layer_norm(x, gain, bias):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5) * gain + bias


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def encoder_layer(x, weights):
    """Plain NumPy code: it runs as it stands, and tdsl compiles it as it stands."""
    batch, tokens, width = x.shape

    def linear(name, value):
        matrix, bias = weights[name]
        return value @ matrix + bias

    def heads(name):
        return linear(name, x).reshape(batch, tokens, HEADS, -1).transpose(0, 2, 1, 3)

    query, key, value = heads("query"), heads("key"), heads("value")
    scores = query @ key.transpose(0, 1, 3, 2) * (WIDTH // HEADS) ** -0.5
    exponentials = np.exp(scores - scores.max(axis=-1, keepdims=True))
    attended = exponentials / exponentials.sum(axis=-1, keepdims=True) @ value
    joined = attended.transpose(0, 2, 1, 3).reshape(batch, tokens, width)
    x = layer_norm(x + linear("output", joined), *weights["norm1"])
    return layer_norm(x + linear("down", gelu(linear("up", x))), *weights["norm2"])


def random_inputs(dtype):
    generator = np.random.default_rng(0)

    def normal(*shape, scale=1.0):
        return (generator.standard_normal(shape) * scale).astype("float32").astype(dtype)

    shapes = dict.fromkeys(["query", "key", "value", "output"], (WIDTH, WIDTH))
    shapes |= {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    weights = {
        name: (normal(rows, columns, scale=rows**-0.5), normal(columns, scale=0.1))
        for name, (rows, columns) in shapes.items()
    }
    weights |= {name: (normal(WIDTH), normal(WIDTH)) for name in ("norm1", "norm2")}
    return normal(BATCH, TOKENS, WIDTH), weights
