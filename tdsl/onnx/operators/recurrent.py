"""RNN, GRU and LSTM: one product for the inputs of all steps, and then a loop over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.operands import widened
from tdsl.onnx.errors import UnsupportedError
from tdsl.onnx.operators import elementwise
from tdsl.onnx.operators.table import operator

# Each with the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (tdsl.relu, ()),
    "tanh": (tdsl.tanh, ()),
    "sigmoid": (tdsl.sigmoid, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (lambda x: tdsl.logaddexp(x, 0), ()),
    "affine": (lambda x, a, b: a * x + b, (1.0, 0.0)),
    "scaledtanh": (lambda x, a, b: a * tdsl.tanh(b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, a, b: elementwise.hard_sigmoid(x, alpha=a, beta=b), (0.2, 0.5)),
    "leakyrelu": (lambda x, a: elementwise.leaky_relu(x, alpha=a), (0.01,)),
    "thresholdedrelu": (lambda x, a: elementwise.thresholded_relu(x, alpha=a), (1.0,)),
    "selu": (lambda x, a, b: elementwise.selu(x, alpha=a, gamma=b), (1.6732632, 1.050701)),
    "clip": (tdsl.clip, (-tdsl.inf, tdsl.inf)),
    "elu": (lambda x, a: elementwise.elu(x, alpha=a), (1.0,)),
}


def activation_named(name: str, parameters: Sequence[Any]) -> Callable[[Any], Any]:
    """It takes its first and second parameters, if it has them, from two iterators."""
    if name.lower() not in _ACTIVATIONS:
        raise UnsupportedError(f"tdsl lacks the activation {name!r}")
    function, defaults = _ACTIVATIONS[name.lower()]
    taken = [next(given, default) for default, given in zip(defaults, parameters, strict=False)]
    return lambda x: function(x, *taken)


def recur(
    x: Tensor,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    width: Any,
    defaults: Sequence[str],
    make_cell: Callable[..., Any],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int = 0,
    layout: Literal[0, 1] = 0,
) -> Any:
    """`make_cell(direction, x, limit, *activations)` gives each step's input, and a function from
    that and the states to new states, of which the first is the output."""
    if layout:
        x, initial = x.swapaxes(0, 1), [s if s is None else s.swapaxes(0, 1) for s in initial]
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    parameters = iter(activation_alpha), iter(activation_beta)
    functions = [
        activation_named(name, parameters) for name in activations or [*defaults, *defaults]
    ]
    wide = widened(x)
    is_used = None if lengths is None else tdsl.arange(x.shape[0])[:, None, None] < lengths[:, None]

    def limit(gates: Any) -> Any:
        return gates if clip is None else tdsl.clip(gates, -clip, clip)

    def run(k: int) -> Any:
        inputs, cell = make_cell(k, wide, limit, *functions[k * len(defaults) :][: len(defaults)])

        def step(states: Any, item: Any) -> Any:
            new, used = cell(item[0], *states), item[1]
            if used is None:
                return new, new[0]
            kept = tuple(tdsl.where(used, *pair) for pair in zip(new, states, strict=True))
            return kept, tdsl.where(used, new[0], 0)

        blank = tdsl.zeros((x.shape[1], width), wide.dtype)
        states = tuple(tdsl.array(blank if s is None else widened(s[k])) for s in initial)
        states, y = tdsl.scan(step, states, (inputs, is_used), reverse=backwards[k])
        return y, *states

    ys, *finals = zip(*map(run, range(len(backwards))), strict=True)
    y, states = tdsl.stack(ys, 1), [tdsl.stack(each, layout) for each in finals]
    return [each.astype(x.dtype) for each in (y.transpose(2, 0, 1, 3) if layout else y, *states)]


def _product(weights: Tensor) -> Callable[[int, Any], Any]:
    return lambda k, x: x @ widened(weights[k]).T


def _biases(bias: Tensor | None, k: int) -> Any:
    return (0, 0) if bias is None else tdsl.split(widened(bias[k]), 2)


@operator("RNN", like=recur)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    **options: Any,
) -> Any:
    def make_cell(k: int, x: Any, limit: Any, f: Any) -> Any:
        inputs = _product(w)(k, x) + sum(_biases(bias, k))
        return inputs, lambda given, h: (f(limit(given + _product(r)(k, h))),)

    return recur(x, lengths, [h], r.shape[2], ["Tanh"], make_cell, **options)


@operator("GRU", like=recur)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> Any:
    n = r.shape[2]

    def make_cell(k: int, x: Any, limit: Any, f: Any, g: Any) -> Any:
        of_input, of_state = _biases(tdsl.zeros((2, 6 * n), x.dtype) if bias is None else bias, k)

        def cell(given: Any, h: Any) -> Any:
            rows = slice(None if linear_before_reset else 2 * n)
            own = _product(r[:, rows])(k, h) + of_state[rows]
            update, reset = tdsl.split(f(limit(given[:, : 2 * n] + own[:, : 2 * n])), 2, 1)
            if linear_before_reset:
                recalled = reset * own[:, 2 * n :]
            else:
                recalled = _product(r[:, 2 * n :])(k, reset * h) + of_state[2 * n :]
            return ((1 - update) * g(limit(given[:, 2 * n :] + recalled)) + update * h,)

        return _product(w)(k, x) + of_input, cell

    return recur(x, lengths, [h], n, ["Sigmoid", "Tanh"], make_cell, **options)


def long_short_term(
    x: Tensor, products: Any, width: Any, others: Any, input_forget: int, options: Any
) -> Any:
    """`products` multiply by the weights of the input and of the state, for a direction."""
    bias, lengths, *initial, peepholes = others

    def make_cell(k: int, x: Any, limit: Any, f: Any, g: Any, squash: Any) -> Any:
        def cell(given: Any, h: Any, c: Any) -> Any:
            gates = tdsl.split(given + products[1](k, h), 4, 1)

            def gate(number: int, c: Any) -> Any:
                if peepholes is None:
                    return f(limit(gates[number]))
                return f(limit(gates[number] + tdsl.split(peepholes[k], 3)[number] * c))

            admitted = gate(0, c)
            c = (1 - admitted if input_forget else gate(2, c)) * c + admitted * g(limit(gates[3]))
            return gate(1, c) * squash(c), c

        return products[0](k, x) + sum(_biases(bias, k)), cell

    return recur(x, lengths, initial, width, ["Sigmoid", "Tanh", "Tanh"], make_cell, **options)


@operator("LSTM", like=recur)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> Any:
    products, others = (_product(w), _product(r)), (bias, lengths, h, c, peepholes)
    return long_short_term(x, products, r.shape[2], others, input_forget, options)
