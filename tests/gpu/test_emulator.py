"""The emulator must notice what would be wrong on a card, or the other tests prove little."""

import numpy as np
import pytest

import tdsl
from tests.gpu.emulator.memory import Fault


def row_sums(x):
    return x / x.sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("bar.sync \t0;", "", "race"),
        (", 15;", ", 0;", "not aligned"),
        ("add.rn.f32", "add.f32", "not exact"),
    ],
)
def test_a_damaged_kernel_is_caught(driver, monkeypatch, old, new, complaint):
    load = driver._cuModuleLoadData

    def damaged(image):
        assert old.encode() in image
        return load(image.replace(old.encode(), new.encode()))

    monkeypatch.setattr(driver, "_cuModuleLoadData", damaged)
    with pytest.raises(AssertionError, match=complaint):
        tdsl.op(row_sums, device="cuda")(np.ones((9, 301), "float32"))


def test_an_access_past_the_end_is_caught(driver, monkeypatch):
    allocate = driver._cuMemAlloc
    monkeypatch.setattr(driver, "_cuMemAlloc", lambda size: allocate(size - 4 * (size == 400)))
    with pytest.raises(Fault, match="out of bounds"):
        tdsl.op(lambda x: x[:, None] + x, device="cuda")(np.ones(10, "float32"))
