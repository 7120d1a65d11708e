import re

import numpy as np
import pytest

import tdsl
from tdsl.inspector.colour import tokens
from tdsl.inspector.quantities import duration, scaled
from tests.inspector.programs import ones, softmax, two_kernels


def test_the_report_of_one_kernel():
    program = tdsl.op(softmax).compile(ones(1000, 500))
    report = program.report()
    assert report.startswith("softmax: 1 kernel on cpu")
    assert "kernel0: max, subtract, exp, sum, divide" in report
    assert "programs.py:7  weights = np.exp(x - x.max(axis=-1, keepdims=True))" in report
    assert "4 MB through DRAM" in report
    assert f"{program.kernels[0].local_bytes:,} bytes a core" in report
    assert f"bound by {program.estimate().bound}" in report
    assert "refused" not in report


@pytest.mark.parametrize("device", ["cpu", "wormhole_n150", "cuda"])
def test_each_kernel_has_its_own_lines_and_refusals(device):
    first, *_, last = two_kernels(device).report().split("\n\n")[1:]
    assert "np.tanh(x @ w)" in first and "np.exp" not in first
    assert re.search(r"reads +x, w\n", first)
    assert "np.exp" in last and "np.tanh" not in last
    assert last.count("refused") == 1
    assert re.search(r"not fused with kernel\d: the schedule cuts between them", last)


def test_figures_are_those_of_the_program_and_not_of_the_first_call():
    op = tdsl.op(lambda x: x + 1)
    op(ones(1_000_000))
    assert "16 MB through DRAM" in op.compile(ones(2_000_000)).report()


def test_named_extents_are_said_to_be_assumed():
    report = tdsl.op(softmax).compile(tdsl.TensorSpec(("rows", 10))).report()
    assert "x: float32[rows,10]" in report and re.search(r"assumes +rows = \d+", report)


def test_code_without_source_is_reported_by_its_calls():
    program = tdsl.op(eval("lambda x: x * x + 1")).compile(ones(4))
    assert "<string>:1  multiply, add" in program.report()


def changes(diff):
    lines = diff.splitlines()[2:]
    return [re.sub(" *#.*", "", line) for line in lines if line[0] in "+-"]


def test_a_diff_ignores_the_renaming_that_an_insertion_causes():
    program = tdsl.op(lambda x, y: np.exp(np.sin(x + y))).compile(ones(3), np.ones(3))
    assert changes(program.diff("inferred", "promoted")) == [
        "-  b: f64[n0] = add x y",
        "+  a: f64[n0] = cast x",
        "+  b: f64[n0] = add a y",
    ]
    assert program.diff("promoted", "legalized") == "# no change from promoted to legalized\n"


def test_a_removed_value_keeps_a_name_of_its_own():
    program = tdsl.op(lambda x: (np.sin(x), np.cos(x))[1]).compile(ones(3))
    assert changes(program.diff("promoted", "legalized")) == ["-  a': f32[n0] = sin x"]


def test_a_diff_of_unlike_stages_holds_both():
    program = two_kernels()
    lines = program.diff("legalized", "loops").splitlines()[3:]
    assert [s[1:] for s in lines if s[0] != "+"] == program.ir("legalized").splitlines()
    assert [s[1:] for s in lines if s[0] != "-"] == program.ir("loops").splitlines()
    with pytest.raises(ValueError, match="choose from traced"):
        program.diff("traced", "optimized")


def test_colour_changes_no_text():
    program = two_kernels("wormhole_n150")
    for stage in program.stages:
        for line in program.ir(stage).splitlines()[:300]:
            assert "".join(text for text, _ in tokens(line, stage)) == line


def test_only_a_terminal_gets_colour(capsys, monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    program = two_kernels()
    program.show("fused")
    assert capsys.readouterr().out == program.ir("fused")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    program.show()
    shown = capsys.readouterr().out
    assert "\x1b[" in shown and re.sub(r"\x1b\[[\d;]*m", "", shown) == program.report()


def test_quantities():
    sizes = [scaled(n, "B") for n in (0, 999, 999.6, 32_768_000, 2e20)]
    assert sizes == ["0 B", "999 B", "1 kB", "32.8 MB", "200,000 PB"]
    assert [duration(n) for n in (0, 1.5e-6, 0.25, 4000)] == ["0 ns", "1.5 us", "250 ms", "4,000 s"]


def test_a_report_opens_with_the_slowest_kernels_and_counts_reads_again():
    def block(x, gain, w):
        h = (x * tdsl.rsqrt((x * x).mean(-1, keepdims=True))) * gain
        return ((h @ w) @ w)[::-1] @ w[:, :64]

    shapes = [(8192, 8192), (8192,), (8192, 8192)]
    specs = [tdsl.TensorSpec(each, "bfloat16", "tile") for each in shapes]
    head, norm, product, *_ = (
        tdsl.op(block, device="wormhole_n150").compile(*specs).report().split("\n\n")
    )
    assert re.match(r"  slowest  kernel[12] \(.*, 4\d%\), kernel[12] ", head.splitlines()[1])
    assert "matmul" not in norm and "@" not in norm
    assert "x: 134 MB from DRAM\n" in norm
    assert re.search(r"w: \d+ MB from DRAM, [2-9] times its size", product)


def test_a_kernel_that_only_checks_bounds_says_so():
    def assign(x, at):
        x[at] = 1

    program = tdsl.op(assign).compile(np.zeros(100_000), np.arange(50_000))
    assert program.report().count("kernel0: only checks bounds") == 1
    assert program.ir("scheduled").count("only checks") == 1


def test_tile_counts_are_printed_as_ceilings():
    text = tdsl.op(lambda a, b: a @ b).compile(*[np.ones((300, 300), np.float32)] * 2).ir("loops")
    assert "ceil_div(" in text
