import json
import subprocess
import sys
from pathlib import Path

import pytest

import tdsl
from tdsl.inspector.cli import main

SOURCE = """
import numpy as np
import tdsl
from neighbour_of_ops import OFFSET

def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis=axis, keepdims=True))
    return e / e.sum(axis=axis, keepdims=True)

@tdsl.op(promotion="torch")
def scale(x, y):
    return x * y + OFFSET

def broken(x):
    return missing(x)

if __name__ == "__main__":
    raise AssertionError
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    files = {"ops": SOURCE, "neighbour_of_ops": "OFFSET = 1", "bad": "def f(:", "ends": "exit(0)"}
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(text)
    (tmp_path / "junk.onnx").write_bytes(b"not a model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "stdin", None)  # which exit() closes
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ops.py:softmax --arg 4096x1000:float32", "32.8 MB through DRAM"),
        ("ops.py:softmax --arg 64x64 --device wormhole_n150 --stage legalized", "= broadcast"),
        ("ops.py:softmax --arg 64x64 --stage merge_siblings", "= max("),
        ("ops.py:softmax --arg max_rows,10:float64 --arg axis=0 --stage traced", "axes=[0]"),
        ("ops.py:softmax --arg x=nx8:float32 --diff promoted legalized", "+++ legalized"),
        ("ops.py:scale --arg 8:int32 --arg :float16 --device grayskull_e150", "returns  float16"),
        ("ops.py:scale --arg 64x64:bfloat16:tile --arg 0.5 --device wormhole_n150", "(tiles)"),
        ("tdsl:linalg.norm --arg 8x8", "kernel0: linalg.norm"),
    ],
)
def test_inspect(run, line, expected):
    status, out, errors = run(f"inspect {line}")
    assert (status, errors) == (0, "") and expected in out


def test_html(run):
    assert run("inspect ops.py:softmax --arg 8x8 --html out.html") == (0, "", "wrote out.html\n")
    assert Path("out.html").read_text("utf-8").startswith("<!DOCTYPE html>")


def test_onnx(run):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["" : 17]>
    net (float[n, 4] x, float[4] y) => (float[n, 4] z) { t = Add(x, y) z = Relu(t) }"""
    onnx.save(onnx.parser.parse_model(text), "net.onnx")
    assert "net:2  node" in run("inspect net.onnx")[1]
    assert "x: float32[9,4]" in run("inspect net.onnx --arg y=4:float32 --arg 9x4")[1]
    assert "too many --arg" in run("inspect net.onnx --arg 9x4 --arg 4:float32 --arg 4x4")[2]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "required"),
        ("inspect ops.py", "is not file.py:name"),
        ("inspect absent.py:f", "there is no file absent.py"),
        ("inspect absent_module:f", "No module named"),
        ("inspect absent.onnx", "absent.onnx"),
        ("inspect junk.onnx", ""),
        ("inspect bad.py:f", "SyntaxError"),
        ("inspect ends.py:f", "exits when imported"),
        ("inspect ops.py:scales", "its ops are ['scale']"),
        ("inspect ops.py:OFFSET", "not a function"),
        ("inspect ops.py:softmax", "give one --arg for each"),
        ("inspect ops.py:softmax --arg 4xx4:float32", "is neither an array"),
        ("inspect ops.py:softmax --arg 4x4:float31", "not a supported dtype"),
        ("inspect ops.py:softmax --arg x=4x4 --arg x=5x5", "given twice"),
        ("inspect ops.py:softmax --arg 4x4 --device tpu", "wormhole_n150"),
        ("inspect ops.py:softmax --arg 4x4 --stage best", "legalized"),
        ("inspect ops.py:softmax --arg 4x4 --html absent/out.html", "out.html"),
        ("inspect ops.py:scale --arg 4x4 --arg 3x3", 'ops.py", line 12'),
        ("inspect ops.py:broken --arg 4x4", "ops.py, line 15"),
    ],
)
def test_a_mistake_gets_one_line(run, line, expected):
    status, out, errors = run(line)
    assert status and not out
    assert errors.startswith("tdsl") and errors.count("\n") == 1 and expected in errors


def test_cache(run, tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    monkeypatch.setenv("TDSL_CACHE_DIR", str(folder))
    assert f"{folder}: 0 files" in run("cache")[1]
    run("inspect ops.py:softmax --arg 5x5")
    (folder / "notes.txt").write_text("mine")
    count = len(list(folder.glob("*/*")))
    assert count and f": {count} file" in run("cache")[1]
    assert f"removed {count} file" in run("cache --clear")[1]
    assert [each.name for each in folder.rglob("*.*")] == ["notes.txt"]


def test_python_dash_m_lists_the_devices():
    command = [sys.executable, "-m", "tdsl", "devices"]
    out = subprocess.check_output(command, text=True, cwd=Path(tdsl.__file__).parents[1])
    assert all(f"\n{name} " in out for name in tdsl.Device.names())


def test_importing_tdsl_leaves_the_inspector_out():
    code = "import sys, tdsl; assert not {'rich', 'tdsl.inspector'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(tdsl.__file__).parents[1])


def test_a_schedule_a_fidelity_and_json(run):
    line = "inspect ops.py:softmax --arg 4096x1000:float32 --device n300 --fidelity lofi --json"
    status, out, _ = run(line + ' --schedule {"kernels":{"kernel0":{"grid":[2,3]}}}')
    figures = json.loads(out)
    (kernel,) = figures["kernels"]
    assert (status, kernel["cores"], kernel["shape"], figures["link_bytes"]) == (0, 6, [2048], 0)
    assert sum(each["bytes"] for each in kernel["traffic"]) == figures["dram_bytes"]
    for wrong in ('{"blok":1}', "[1]", "{"):
        status, out, error = run(f"{line} --schedule {wrong}")
        assert (status, out) == (1, "") and "--schedule takes" in error
