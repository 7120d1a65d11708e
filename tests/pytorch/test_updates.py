"""In-place operators write to the caller's tensors, and only where eager mode does."""

import copy

import pytest
import torch
from torch.testing import assert_close

from tdsl.pytorch import record_programs
from tests.pytorch.test_backend import whole

pytestmark = pytest.mark.filterwarnings("ignore::tdsl.pytorch.FallbackWarning")


def by_index_copy(cache, at, rows):
    cache.index_copy_(2, at, rows)
    return rows + 1


def by_subscript(cache, at, rows):
    cache[:, :, at] = rows
    return cache


def through_views(cache, at, rows):
    cache[0][1:].index_add_(1, at, rows[0, 1:])
    cache[0, :, 7:9] = rows[0]
    cache.view(-1, 8).index_copy_(0, at + 4000, rows[0, 2])
    cache.transpose(1, 2)[:, at + 1] = rows.transpose(1, 2)
    cache[0].unbind()[2][3] += 1
    return cache[:, :, :9]


def by_scatter(cache, at, rows):
    cache.scatter_(2, at[:, None].expand(rows.shape), rows)


def before_an_operator_of_pytorch(cache, at, rows):
    cache[:, :, at] = rows
    return (rows * 2).cummax(-1).values + cache[:, :, 4:6]


@pytest.mark.parametrize(
    "function",
    [by_index_copy, by_subscript, through_views, by_scatter, before_an_operator_of_pytorch],
)
def test_a_cache_is_not_copied(function):
    ours = torch.randn(1, 3, 4000, 8), torch.tensor([5, 77]), torch.randn(1, 3, 2, 8)
    theirs, version = copy.deepcopy(ours), ours[0]._version
    with record_programs() as programs:
        actual = torch.compile(function, backend="tdsl", fullgraph=True)(*ours)
    assert_close((actual, ours), (function(*theirs), theirs))
    assert ours[0]._version > version
    assert 0 < sum(each.estimate().dram_bytes for each in programs) < ours[0].nbytes / 10


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    return old


def old_and_new(a, b):
    before = a.t()[1:].cummax(-1).values
    b += a
    a.mul_(3)
    return before, a.cummax(-1).values + b, a[0], a.clone()


def shifted(a, b):
    a[1:] = a[:-1] + b[1:]
    a[0].zero_()
    b[:, :4].t()[1] = a[:, 0]
    a[:, :4] = b[:, :4].t()


@pytest.mark.parametrize("function", [swap, old_and_new, shifted])
@pytest.mark.parametrize("strided", [False, True])
def test_reads_come_before_or_after_as_in_eager_mode(function, strided):
    ours = torch.randn(2, 4, 10)
    theirs = ours.clone()
    key = (..., slice(1, None, 2) if strided else slice(None))
    compiled = torch.compile(function, backend="tdsl", fullgraph=True)
    for _ in range(2):
        actual, expected = compiled(*ours[key]), function(*theirs[key])
        assert_close((actual, ours), (expected, theirs))


def test_inputs_that_share_memory():
    def function(a, b):
        a.add_(1)
        return a * b

    ours = torch.randn(8)
    theirs = ours.clone()
    compiled = torch.compile(function, backend="tdsl", fullgraph=True)
    assert_close(compiled(ours[:5], ours[2:7]), function(theirs[:5], theirs[2:7]))
    assert_close(ours, theirs)


def test_what_autograd_saved_outlasts_a_later_update():
    def function(w, state):
        state.add_(1)
        return (w * state.clone()).sum()

    w, state = torch.ones(3, requires_grad=True), torch.zeros(3)
    compiled = whole(function)
    (compiled(w, state) + compiled(w, state)).backward()
    assert (w.grad.tolist(), state.tolist()) == ([3] * 3, [2] * 3)


def test_on_a_modeled_device():
    ours = torch.randn(1, 3, 40, 8), torch.tensor([5, 7]), torch.randn(1, 3, 2, 8)
    theirs = copy.deepcopy(ours)
    actual = whole(by_index_copy, device="wormhole_n150")(*ours)
    assert_close((actual, ours), (by_index_copy(*theirs), theirs))
