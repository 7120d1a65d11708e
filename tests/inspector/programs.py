import numpy as np

import tdsl


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def layer(x, w):
    hidden = np.tanh(x @ w)
    return softmax(hidden)


def two_kernels(device="cpu"):
    op = tdsl.op(layer, device=device, schedule=tdsl.Schedule(cut_after=["tanh"]))
    return op.compile(tdsl.TensorSpec((300, 200)), tdsl.TensorSpec((200, 500)))


def ones(*shape):
    return np.ones(shape, np.float32)
