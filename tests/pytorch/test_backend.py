"""What `torch.compile` promises of any backend, and the options of this one."""

import importlib
import sys
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tdsl
from tdsl.pytorch import FallbackWarning, record_programs


def whole(function, dynamic=None, **options):
    options = {"fallback": False, **options}
    return torch.compile(function, backend="tdsl", fullgraph=True, dynamic=dynamic, options=options)


def test_programs_can_be_inspected():
    x = torch.randn(8, 40)
    compiled = whole(lambda x: torch.softmax(x * 2, -1))
    with record_programs() as programs:
        compiled(x)
        assert_close(compiled(x), torch.softmax(x * 2, -1))
    (program,) = programs
    assert len(program.kernels) == 1
    assert "exp" in program.ir("legalized")
    assert program.output_specs[0].shape == (8, 40)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_the_far_tail_of_gelu_is_zero_as_in_eager_mode(approximate, dtype):
    gelu, x = torch.nn.GELU(approximate), torch.linspace(-40, -9.25, 64, dtype=dtype)
    x[:2] = torch.tensor([-torch.inf, torch.nan])
    assert_close(whole(lambda x: gelu(x))(x), gelu(x), rtol=0, atol=0, equal_nan=True)


def test_new_sizes_reuse_the_machine_code(caplog):
    def function(x, y):
        return (x.reshape(-1, 4) + y[: x.shape[1] // 4].sum()).reshape(x.shape) / x.shape[0]

    compiled = whole(function, dynamic=True)
    with caplog.at_level("INFO", "tdsl"):
        for rows, columns in (50, 80), (70, 96), (61, 120):
            x, y = torch.randn(rows, columns), torch.randn(columns + 3)
            assert_close(compiled(x, y), function(x, y))
    assert len([each for each in caplog.records if each.name == "tdsl"]) == 1


def test_results_have_eager_strides_and_aliases():
    def function(x, image):
        y = x.t() * 2
        return y, y[1:].t(), x[1], x.clone(), image.relu(), y.contiguous(), y.sum().expand(3)

    x, image = torch.randn(4, 5), torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    actual = whole(function)(x, image)
    assert_close(actual, function(x, image), check_stride=True)
    storages = [each.untyped_storage().data_ptr() for each in (x, *actual)]
    assert [storages.index(each) for each in storages] == [0, 1, 1, 0, 4, 5, 6, 7]


def test_inputs_are_updated_in_place():
    def function(x, y):
        x[1:, ::2] += y
        y.mul_(2)
        return x.sum() + y

    ours = torch.randn(4, 6), torch.randn(3)
    theirs = [each.clone() for each in ours]
    assert_close(whole(function)(*ours), function(*theirs))
    assert_close(list(ours), theirs)


def test_weights_are_neither_copied_nor_kept(monkeypatch):
    layer = torch.nn.Linear(8, 8).requires_grad_(False)
    # As in a mapped safetensors file, where the header has any length.
    odd = np.zeros(8 * 8 * 4 + 1, np.uint8)[1:].view(np.float32).reshape(8, 8)
    layer.weight.data = torch.from_numpy(odd).copy_(layer.weight)
    compiled, x = whole(layer), torch.randn(3, 8)
    compiled(x)
    monkeypatch.delattr(tdsl.runtime.calls.arguments, "is_clean")  # on the path that converts
    odd += 1
    assert_close(compiled(x), layer(x))
    layer.weight.data = torch.randn(8, 8)
    assert_close(compiled(x), layer(x))
    x.resize_(100, 8)
    gone = weakref.ref(x)
    del x
    assert gone() is None


def with_lacking_operators(x):
    values, order = torch.cummax(x * 2, -1)
    return (values + 1j).sigmoid().abs().sum() + torch.cummax(x.exp(), -1)[0] * order


def test_lacking_operators_are_named_in_one_warning():
    x = torch.randn(3, 8, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught, record_programs() as programs:
        warnings.simplefilter("always")
        actual = torch.compile(with_lacking_operators, backend="tdsl")(x)
        (gradient,) = torch.autograd.grad(actual.sum(), x)
    (message,) = [str(each.message) for each in caught if each.category is FallbackWarning]
    assert message.count("aten.cummax") == 1
    assert "aten.sigmoid.default (of complex numbers)" in message
    assert programs
    expected = with_lacking_operators(x)
    assert_close((actual, gradient), (expected, *torch.autograd.grad(expected.sum(), x)))


def test_lacking_operators_raise_without_fallback():
    with pytest.raises(Exception, match=r"UnsupportedError: tdsl cannot compile aten\.cummax"):
        whole(with_lacking_operators)(torch.randn(3, 8))


def test_other_devices_stay_in_pytorch():
    with pytest.warns(FallbackWarning, match=r"aten\.exp\.default \(on meta\)"):
        assert torch.compile(lambda x: x.exp(), backend="tdsl")(
            torch.ones(3, device="meta")
        ).is_meta


def test_dropout_draws_what_eager_draws():
    def function(x):
        return torch.dropout(torch.dropout(x.exp(), 0.5, True) + 1, 0.25, True)

    x = torch.randn(30, 20)
    torch.manual_seed(1)
    expected = function(x)
    torch.manual_seed(1)
    with pytest.warns(FallbackWarning, match="bernoulli"), record_programs() as programs:
        assert_close(torch.compile(function, backend="tdsl")(x), expected)
    assert len(programs) == 1


def test_data_dependent_sizes():
    def function(x):
        return (x[x > 0] * 2).sum() + x.max().item()

    x = torch.randn(20)
    with pytest.warns(FallbackWarning, match="index"):
        compiled = torch.compile(function, backend="tdsl", fullgraph=True)
        assert_close(compiled(x), function(x))
    assert_close(compiled(-x.abs()), function(-x.abs()))


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_out_of_range_raises(index):
    with pytest.raises(IndexError):
        whole(torch.nn.Embedding(5, 3).requires_grad_(False))(torch.tensor([0, index]))


def test_a_modeled_device():
    x, w = torch.randn(64, 96), torch.randn(96, 64)
    with record_programs() as programs:
        actual = whole(lambda x, w: (x @ w).relu(), device="wormhole_n150")(x, w)
    assert_close(actual, (x @ w).relu(), rtol=1e-4, atol=1e-4)
    assert "wormhole_n150" in programs[0].ir("scheduled")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"falback": False}, "unknown options .*falback"), ({"device": "abacus"}, "abacus")],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(Exception, match=message):
        whole(lambda x: x + 1, **options)(torch.ones(2))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "tdsl.pytorch")
    with pytest.raises(ModuleNotFoundError, match=r"tdsl\[torch\]"):
        importlib.import_module("tdsl.pytorch")
