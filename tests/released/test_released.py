"""What each release wrote still loads, and what it documented still works."""

import json
import pickle
import pickletools
import sys
from pathlib import Path

import numpy as np
import pytest

import tdsl
from tests.released import samples
from tests.released.samples import X

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.jsonl"))
PAGES = [page for release in RELEASES for page in sorted(release.glob("manual/*.txt"))]


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


def load(release, name):
    return pickle.loads((release / f"{name}.pickle").read_bytes())


def test_pickled_values(release):
    stored, fresh = load(release, "values"), samples.values()
    assert stored == fresh
    assert [*map(type, stored.values())] == [*map(type, fresh.values())]


def test_pickled_ops(release):
    weights = np.exp(X - X.max(-1, keepdims=True))
    expected = {
        "function": X + 0.5,
        "method": X * 2,
        "scalar": np.maximum(X, 0),
        "softmax": weights / weights.sum(-1, keepdims=True),
        "norm": np.linalg.norm(X),
        "scheduled": abs(X),
    }
    ops = load(release, "ops")
    assert ops.keys() == expected.keys()
    for name, op in ops.items():
        np.testing.assert_allclose(op(X), expected[name], rtol=1e-5, atol=1e-30, err_msg=name)
    assert ops["function"](np.ones(2, np.int8)).dtype == np.float32  # as PyTorch promotes
    assert samples.CHIP in ops["scheduled"].compile(X).report()


def test_an_op_that_cloudpickle_wrote_by_value(release):
    name = f"script.{sys.implementation.cache_tag}"
    if not (release / f"{name}.pickle").exists():
        pytest.skip("bytecode loads only in the version of Python that wrote it")
    expected = np.exp(X / 256) / np.linalg.norm(X)
    np.testing.assert_allclose(load(release, name)(X), expected, rtol=1e-5)


def test_pickled_errors(release):
    stored, fresh = load(release, "errors"), samples.errors()
    assert [*map(type, stored.values())] == [*map(type, fresh.values())]
    assert stored["shape"].source.function == "matmul"


def test_a_pickled_profile(release):
    assert "kernel0" in str(load(release, "profile"))


def test_a_pickled_model(release):
    outputs = load(release, "model")(x=X, wanted=True)
    half = X.astype(np.float64) / 2
    expected = half - np.log(np.exp(half).sum(-1, keepdims=True))
    np.testing.assert_allclose(outputs["y"], expected, atol=1e-4)
    np.testing.assert_allclose(outputs["z"][:, 0], np.linalg.norm(X, axis=1), rtol=1e-5)


def test_device_tensors_keep_their_bytes(release):
    fresh = samples.device_tensors()
    with np.load(release / "pages.npz") as pages:
        assert set(pages) == set(fresh)
        for name, tensor in fresh.items():
            assert tensor.tobytes() == pages[name].tobytes(), name
    for name, stored in load(release, "tensors").items():
        assert (stored.spec, stored.tobytes()) == (fresh[name].spec, fresh[name].tobytes())
        assert np.array_equal(tdsl.negative(stored).numpy(), -fresh[name].numpy())


@pytest.mark.parametrize("module", samples.PUBLIC_MODULES)
def test_pickled_classes_and_functions(release, module):
    fresh = samples.public_objects(module)
    for name, stored in load(release, module).items():
        if callable(stored):
            # A name that was an alias may have become a function of its own.
            assert stored is fresh[name] or stored is fresh[stored.__name__], name


@pytest.mark.parametrize("module", ["tdsl", "tdsl.linalg", "tdsl.onnx", "tdsl.pytorch"])
def test_new_pickles_name_only_public_modules(module):
    pickled = pickle.dumps(samples.public_objects(module))
    strings = {each for _, each, _ in pickletools.genops(pickled) if isinstance(each, str)}
    assert {each for each in strings if each.startswith("tdsl")} <= set(samples.PUBLIC_MODULES)


def test_a_released_module_gives_no_other_names():
    with pytest.raises(ImportError):
        from tdsl.lang.views import reindex  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        import tdsl.lang.never_released  # noqa: F401


def accepts(new, old):
    """Whether every call that fitted the old parameters means the same under the new."""
    named = {name: (kind, default) for name, kind, default in new}
    for position, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR"):
            if kind not in [each[1] for each in new]:
                return False
            continue
        if kind != "KEYWORD_ONLY":
            if position >= len(new) or not new[position][1].startswith("POSITIONAL"):
                return False
            name, former = new[position][0], name
            if kind != "POSITIONAL_ONLY" and name != former:
                return False
        now, given = named.pop(name, (None, None))
        if now not in (kind, "POSITIONAL_OR_KEYWORD") or default not in (None, given):
            return False
    return all(default or kind.startswith("VAR") for kind, default in named.values())


@pytest.mark.parametrize("module", samples.PUBLIC_MODULES)
def test_public_names_and_parameters(release, module):
    rows = map(json.loads, (release / "interface.jsonl").read_text().splitlines())
    old = {name: parameters for owner, name, parameters in rows if owner == module}
    new = samples.interface(module)
    assert old and not old.keys() - new.keys()
    assert not {name: new[name] for name in old if old[name] and not accepts(new[name], old[name])}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parts[-3]}-{page.stem}")
def test_the_manual_runs(page, run_example):
    run_example(page.read_text("utf-8"))
