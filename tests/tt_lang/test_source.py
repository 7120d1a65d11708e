"""What the exported text says, and what is refused."""

import ast
import subprocess
import sys

import numpy as np
import pytest

import tdsl
from tdsl.inspector.cli import main

WORMHOLE = "wormhole_n150"
X = tdsl.TensorSpec((64, 96), "float32", "tile")


def exported(function, *specs, device=WORMHOLE, **options):
    return tdsl.op(function, device=device, **options).compile(*specs).to_tt_lang()


def parameters_of_run(source):
    return [each.arg for each in ast.parse(source).body[-1].args.args]


def centred(samples):
    average = samples.mean(1, keepdims=True)
    distance = samples - average
    return distance


def test_it_has_the_users_names_and_lines():
    source, first = exported(centred, X), centred.__code__.co_firstlineno
    assert parameters_of_run(source) == ["device", "samples"]
    assert "samples_dfb" in source and "return (distance,)" in source
    assert f"# test_source.py:{first + 1}: average = samples.mean(1, keepdims=True)" in source
    assert max(map(len, source.splitlines())) <= 100


def test_run_takes_the_arrays_in_argument_order():
    captured = np.ones(96, "float32")

    def function(grid, scale, weights, ttl):
        return weights["b\n'"] * scale + captured + weights["a"] * grid

    source = exported(function, X, 2.5, {"a": X, "b\n'": X}, X)
    assert parameters_of_run(source) == ["device", "grid2", "weights_a", "weights_b_n", "ttl2"]
    assert "fill(2.5," in source and "captured = " in source


def updated(x):
    x[0] += 1
    return x


def stepped(x):
    while x.max() > 1:
        x = x / 2
    return x


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: np.cumsum(x, 1) + 1, "cumsum"),
        (lambda x: np.argmax(x, 1), "argmax"),
        (lambda x: np.prod(x, 1), "prod"),
        (lambda x: np.arctan2(x, x + 1) * 2, "atan2"),
        (lambda x: np.where(np.isnan(x), 0, x), "isnan"),
        (lambda x: x[1:] * 2, "move of elements"),
        (lambda x: x[:, ::-1] * 2, "move of elements"),
        (lambda x: x.astype("int32"), "int32"),
        (lambda x: x.astype("float16"), "float16"),
        (lambda x: x > 0, "bool"),
    ],
)
def test_a_refusal_names_the_operation_and_the_line(function, name):
    with pytest.raises(tdsl.ScheduleError, match="TT-Lang cannot express") as error:
        exported(function, X)
    assert name in str(error.value)
    assert f"test_source.py:{function.__code__.co_firstlineno}" in str(error.value)


@pytest.mark.parametrize(
    ("function", "spec", "device", "cause"),
    [
        (updated, X, WORMHOLE, r"test_source.py:\d+: .* a write to some elements"),
        (stepped, X, WORMHOLE, r"test_source.py:\d+: .* a loop"),
        (np.exp, tdsl.TensorSpec((0, 4)), WORMHOLE, "empty"),
        (np.exp, tdsl.TensorSpec((4, 4)), "cpu", "for modeled devices"),
        (np.exp, X, tdsl.Mesh.named("n300"), "2 chips"),
    ],
)
def test_other_refusals(function, spec, device, cause):
    with pytest.raises(tdsl.ScheduleError, match=cause):
        exported(function, spec, device=device)


def test_too_many_buffers_are_refused():
    with pytest.raises(tdsl.ScheduleError, match="41 dataflow buffers"):
        exported(
            lambda terms: sum(terms), [tdsl.TensorSpec((64, 96), layout="tile") for _ in range(40)]
        )


def test_the_command_line(tmp_path, capsys):
    arguments = ["inspect", f"{__name__}:centred", "--arg", "64x96:float32:tile", "--tt-lang"]
    assert main([*arguments, "-", "--device", WORMHOLE]) == 0
    assert capsys.readouterr().out == exported(centred, X)
    assert main([*arguments, str(tmp_path / "kernel.py"), "--device", WORMHOLE]) == 0
    assert (tmp_path / "kernel.py").read_text("utf-8") == exported(centred, X)
    arguments[3] = "64x96:float32"  # and so for the host
    assert main([*arguments, str(tmp_path / "none.py")]) == 1
    assert not (tmp_path / "none.py").exists()


def test_nothing_is_imported_until_it_is_asked_for():
    script = """
import sys, tdsl
program = tdsl.op(lambda x: -x, device="wormhole_n150").compile(tdsl.TensorSpec((32, 32)))
assert "tdsl.tt_lang" not in sys.modules
program.to_tt_lang()
assert not {"ttl", "ttnn", "torch"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
