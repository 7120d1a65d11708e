"""Formats and meta tensors on modeled devices."""

import pytest
import torch
from torch import nn

from tdsl.pytorch import record_programs
from tests.pytorch.test_models import Decoder, Residual, assert_matches

FORMATS = {"weights": "bfloat8_b", "activations": "bfloat16"}


def run(model, x, **options):
    options = {"device": "wormhole_n150", "fallback": False} | options
    with torch.no_grad(), record_programs() as programs:
        y = torch.compile(model, backend="tdsl", options=options)(x)
    return y, *programs


@pytest.mark.parametrize(
    ("kind", "x", "options"),
    [
        (Decoder, torch.arange(18).view(2, 9), FORMATS),
        (Residual, torch.rand(2, 3, 12, 12), {"activations": "bfloat8_b"}),
    ],
)
def test_formats_round_and_meta_tensors_get_the_same_plan(kind, x, options):
    model = kind().eval()
    y, program = run(model, x, **options)
    assert_matches(y, expected := model(x).detach(), 5e-2)
    assert not torch.allclose(y, expected, rtol=1e-5, atol=1e-5)
    assert "bfloat8_b[" in program.report()
    empty, planned = run(model.to("meta"), x.to("meta"), **options)
    assert (empty.is_meta, empty.shape, empty.dtype) == (True, y.shape, y.dtype)
    assert planned.estimate().seconds == program.estimate().seconds


@torch.no_grad()
def test_a_changed_weight_is_stored_again():
    model, x = nn.Linear(32, 32, bias=False), torch.eye(32)
    options = {"device": "wormhole_n150", "weights": "bfloat4_b"}
    compiled = torch.compile(model, backend="tdsl", options=options)
    for value, rounded in (1.1, 1.0), (2.9, 3.0):
        model.weight.fill_(value)
        assert torch.equal(compiled(x), torch.full((32, 32), rounded))


def test_weights_that_no_host_could_hold_are_planned():
    with torch.device("meta"):
        model, x = nn.Linear(1 << 16, 1 << 17, bias=False), torch.empty(32, 1 << 16)
    _, program = run(model, x, **FORMATS)
    assert program.estimate().dram_bytes == pytest.approx((1 << 33) * 17 / 16, rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "bfloat8_b"}, "need a modeled device"),
        ({"device": "wormhole_n150", "activations": "int4"}, "takes one of"),
        ({"device": "wormhole_n150", "weights": torch.bfloat16}, "no_grad"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(nn.Linear(4, 4), backend="tdsl", options=options)(torch.ones(2, 4))
