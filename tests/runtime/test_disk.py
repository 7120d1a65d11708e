"""The disk cache: what it shares, what it tells apart, and that damage only costs time."""

import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tdsl
from tdsl.runtime import disk

X = np.arange(12.0).reshape(3, 4)


def scaled(factor):
    return tdsl.op(lambda x: x * factor)


def counts(f, *arguments):
    result = f(*arguments)
    assert_array_equal(result, f.__wrapped__(*arguments), strict=True)
    assert_array_equal(np.signbit(result), np.signbit(f.__wrapped__(*arguments)))
    return f.cache_info().compiles, f.cache_info().disk_hits


def test_the_same_graph_is_loaded_with_the_same_stages(uses_disk):
    first, second = scaled(2), scaled(2)
    assert counts(first, X) == (1, 0)
    assert counts(second, X[:2]) == (0, 1)
    for stage in ("scheduled", "llvm"):
        assert second.compile(X).ir(stage) == first.compile(X).ir(stage)


def test_other_graphs_and_layouts_are_not_confused(uses_disk):
    for factor, x in [(0.0, X), (-0.0, X), (0.0, X.T), (0.0, X.astype("f4")), (np.ones(1), X)]:
        assert counts(scaled(factor), x) == (1, 0)


def test_captured_arrays_are_data(uses_disk):
    assert counts(scaled(np.ones(4)), X) == (1, 0)
    assert counts(scaled(np.arange(4.0)), X) == (0, 1)


def test_each_size_class_is_kept(uses_disk):
    arrays = [np.ones(shape) for shape in [(3, 4), (50_000, 3), (3, 50_000)]]
    first, second = (tdsl.op(lambda x: x.sum(1)) for _ in range(2))
    built = [counts(first, x) for x in arrays][-1][0]
    assert [counts(second, x) for x in arrays][-1] == (0, built)


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-200] + b"\xcc" * 200]
)
def test_damage(uses_disk, damage):
    counts(scaled(2), X)
    for path in uses_disk.rglob("*.tdsl"):
        path.write_bytes(damage(path.read_bytes()))
    assert counts(scaled(2), X) == (1, 0)
    assert counts(scaled(2), X) == (0, 1)


def test_a_directory_that_cannot_be_made(uses_disk):
    uses_disk.write_text("a file is in the way")
    assert counts(scaled(2), X) == (1, 0)


@pytest.mark.skipif(os.name == "nt", reason="permission bits")
def test_entries_are_private(uses_disk):
    counts(scaled(2), X)
    assert not any(path.stat().st_mode & 0o077 for path in [uses_disk, *uses_disk.rglob("*")])
    for path in uses_disk.rglob("*.tdsl"):
        path.chmod(0o666)
    assert counts(scaled(2), X) == (1, 0)


def test_the_size_is_bounded(uses_disk, monkeypatch):
    monkeypatch.setattr(disk, "MOST_BYTES", 4 << 20)
    for number in range(120):
        disk.write(key := disk.key_of(str(number)), bytes(100_000))
    assert sum(path.stat().st_size for path in uses_disk.rglob("*.tdsl")) <= 4 << 20
    assert disk.read(key) == bytes(100_000)


def test_a_new_process_runs_no_pass_and_imports_nothing_heavy(uses_disk, run_script):
    source = """
        import sys
        f = tdsl.op(lambda x: tdsl.softmax(x @ x.T, axis=-1))
        total = round(float(f(np.ones((20, 30), "float32")).sum()))
        heavy = {"numba", "torch", "onnx", "rich", "ml_dtypes"} & set(sys.modules)
        print(total, f.cache_info().compiles, f.cache_info().disk_hits, *heavy)
    """
    assert run_script(source, PYTHONHASHSEED="1") == "20 1 0"
    assert run_script(source, PYTHONHASHSEED="2") == "20 0 1"


def test_the_key_covers_the_package_and_nothing_around_it(monkeypatch):
    walked = []
    monkeypatch.setattr(os, "walk", lambda folder: walked.append(folder) or [])
    disk._compiler_digest()
    assert [os.fspath(each) for each in walked] == list(tdsl.__path__)
