"""Where a traced graph says less than eager mode does: rounding, layout, draws and refusals."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from tests.pytorch.test_backend import whole

pytestmark = pytest.mark.filterwarnings("ignore::tdsl.pytorch.FallbackWarning")


def channels_last(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last)


def test_running_totals_do_not_drift():
    def function(x):
        return x.cumsum(0), x.flatten().cumsum(0), (1 + x / 8192).cumprod(0), x.long().cumsum(0)

    x = torch.full((100_000, 2), 0.3)
    assert_close(whole(function)(x), function(x), rtol=2e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_default_dtype(dtype):
    def function(n):
        return n / 3, n * 0.1, n.sqrt(), n.sin(), n > 2**24 + 0.5, (n % 9).logsumexp(0), n**0.5

    n, compiled = torch.tensor([1, 7, 100, 2**24 + 1]), whole(function)
    assert_close(compiled(n), function(n))
    torch.set_default_dtype(dtype)
    try:
        tolerance = 4 * torch.finfo(dtype).eps
        assert_close(compiled(n), function(n), rtol=tolerance, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_ldexp_rounds_once():
    def function(values, exponents):
        return [torch.ldexp(x, n) for x in values for n in exponents]

    x = [0, -0.0, 1.5, 2.0**-12, 3e4, 1e-42, 1e38, 5e-324, 1.7e308, torch.inf, torch.nan]
    n = [0, 1, -1, 20, -26, 140, -160, 1100, -1074, -1075, 2090, -2090, 10**6]
    x, n = torch.broadcast_tensors(torch.tensor(x, dtype=torch.float64), torch.tensor(n)[:, None])
    inputs = [x.half(), x.bfloat16(), x.float(), x], [n, n.int()]
    assert_close(whole(function)(*inputs), function(*inputs), rtol=0, atol=0, equal_nan=True)
    x, n = x[:5, :5], n[:5, :5]
    inputs = [x.half(), x.int(), x], [n.float(), n.half(), n]
    assert_close(whole(function)(*inputs), function(*inputs), equal_nan=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_strides(dynamic):
    def function(image, x):
        gapped = torch.empty_strided(x.shape, (x.shape[1] + 3, 1)).copy_(x)
        column = gapped.as_strided(x.shape[:1], gapped.stride()[:1]) + 1
        return image.roll(1, 0), image.roll((-1, 9), (1, 3)), image.roll(2), gapped, column

    compiled = whole(function, dynamic)
    for size in (3, 6) if dynamic else (3,):
        inputs = channels_last(2, 4, size, 5), torch.randn(7, size)
        assert_close(compiled(*inputs), function(*inputs), check_stride=True)


def test_strides_of_layers():
    def function(x, mean):
        return (
            functional.logsigmoid(x),
            functional.batch_norm(x, mean, mean.abs()),
            functional.batch_norm(x, None, None, training=True),
        )

    for x in channels_last(2, 4, 3, 5), torch.randn(2, 5, 4).mT:
        mean = torch.randn(4)
        assert_close(whole(function, False)(x, mean), function(x, mean), check_stride=True)


def test_as_strided_reads_the_storage():
    def function(x):
        return [each.as_strided((2, 2), (1, 2), 1) + 0 for each in (x, x.view(2, 3), (x * 2)[:2])]

    compiled, storage = whole(function), torch.arange(20.0)
    for x in storage[:6].clone(), storage[7:13], storage[:6]:
        assert_close(compiled(x), function(x))


def test_draws_follow_the_layout():
    def function(x):
        return (
            functional.dropout(x, 0.5),
            functional.alpha_dropout(x, 0.5, True),
            (x * 2).bernoulli_(0.5),
            torch.bernoulli(x, 0.5),
            x.sigmoid().bernoulli(),
            torch.rand_like(x),
        )

    for x in torch.randn(9, 6).t(), channels_last(2, 3, 4, 5):
        torch.manual_seed(3)
        expected = function(x)
        torch.manual_seed(3)
        actual = torch.compile(function, backend="tdsl", dynamic=False)(x)
        assert_close(actual, expected, check_stride=True)


@pytest.mark.parametrize("method", ["index_add", "index_copy"])
def test_a_negative_index_is_out_of_range(method):
    def function(x, index, rows):
        return getattr(x, method)(1, index, rows)

    compiled, x, rows = whole(function), torch.randn(2, 4), torch.randn(2, 2)
    assert_close(compiled(x, torch.tensor([3, 0]), rows), function(x, torch.tensor([3, 0]), rows))
    for index in -1, 4:
        with pytest.raises(IndexError):
            compiled(x, torch.tensor([0, index]), rows)


def test_probabilities_are_checked():
    compiled = whole(lambda p, y: functional.binary_cross_entropy(p, y))
    p, y = torch.tensor([0, 0.3, 1], requires_grad=True), torch.tensor([1, 0.5, 1])
    assert_close(compiled(p, y), functional.binary_cross_entropy(p, y))
    for wrong in -0.1, 1.5, torch.nan:
        bad = torch.tensor([0.5, wrong, 0.5])
        with pytest.raises(RuntimeError, match="input should be between 0 and 1"):
            compiled(bad.clone().requires_grad_(), y)
        with pytest.raises(RuntimeError, match="target should be between 0 and 1"):
            compiled(p, bad)


def test_classes_are_checked_in_training_too():
    compiled = whole(lambda w, classes: (functional.one_hot(classes, 3) * w).sum())
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        compiled(torch.ones(3, requires_grad=True), torch.tensor([1, 3]))
