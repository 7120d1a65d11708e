import os
import re
import runpy
import shutil
import subprocess
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest

import tdsl
from tests.inspector.programs import ones, two_kernels

NASTY = "</pre></title><img src=x onerror='alert(\"&\")'>"


class Page(HTMLParser):
    """It insists that every element is closed, in order."""

    def __init__(self, html):
        super().__init__()
        self.open, self.tags, self.attributes, self.text = [], Counter(), [], ""
        self.feed(html)
        assert not self.open

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes += attributes
        if tag not in ("input", "meta"):
            self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.text += data


def saved(program, folder):
    program.save_html(folder / "page.html")
    return (folder / "page.html").read_text("utf-8")


@pytest.mark.parametrize("device", ["cpu", "wormhole_n150", "cuda"])
def test_the_file_has_everything_and_needs_nothing(device, tmp_path):
    program = two_kernels(device)
    html = saved(program, tmp_path)
    page = Page(html)
    assert all(program.ir(stage).rstrip() in page.text for stage in program.stages)
    assert "hidden = np.tanh(x @ w)" in page.text
    assert {value for key, value in page.attributes if key == "aria-label"} == {
        "cores by load",
        "tiles by core",
        "local memory by buffer",
        "kernels in time",
        "local memory in time",
        "stages by kernel",
        "roofline",
    }
    assert not {"src", "href"} & dict(page.attributes).keys()
    assert not re.search(r"url\(|@import|https?:", html)


def test_names_and_source_stay_text(tmp_path):
    path = tmp_path / "a&b'c.py"
    path.write_text(f"def f(inputs):\n    return sum(inputs.values()) * 2  # {NASTY}\n")
    function = runpy.run_path(str(path))["f"]
    function.__name__ = NASTY
    inputs = {NASTY: ones(40, 40)}
    program = tdsl.op(function, device=tdsl.Device(NASTY, (2, 2))).compile(inputs)
    pages = saved(program, tmp_path), program._repr_html_(), program.profile(inputs)._repr_html_()
    for page in map(Page, pages):
        assert NASTY in page.text
        assert (page.tags["img"], page.tags["script"]) == (0, 1)
        assert "onerror" not in dict(page.attributes)
    assert f"# {NASTY}" in Page(pages[0]).text


@pytest.mark.parametrize("device", ["cpu", "wormhole_n150", "cuda"])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: None, (3,)),
        (lambda x: x + 1, (0, 3)),
        (lambda x: x + 1, ()),
        (lambda x: x.T.copy(), (40, 70)),
        (lambda x: x.sum(), (1 << 20,)),
        (lambda x: x.cumsum(1)[x.argmax(0) % 2], (2, 3, 4, 5, 6)),
        (lambda x: x.__setitem__(0, 1), (5, 5)),
        (lambda x: x + 1, (1 << 15, 1 << 15)),
    ],
)
def test_odd_programs(function, shape, device):
    program = tdsl.op(function, device=device).compile(tdsl.TensorSpec(shape))
    assert Page(program._repr_html_()).tags["summary"] >= len(program.kernels)
    assert program.report().count("\nkernel") == len(program.kernels)


def kernel_of(function, *shapes, **options):
    program = tdsl.op(function, **options).compile(*map(tdsl.TensorSpec, shapes))
    (kernel,) = program._summary().kernels
    return kernel


def test_tiles_in_row_major_order():
    toy, schedule = tdsl.Device("toy", (2, 2)), tdsl.Schedule(block=(32, 32))
    kernel = kernel_of(np.exp, (60, 96), device=toy, schedule=schedule)
    assert kernel.owners.tolist() == [[0, 0, 1], [1, 2, 3]]


def test_a_product_gives_each_core_a_rectangle():
    toy, schedule = tdsl.Device("toy", (2, 2)), tdsl.Schedule(block=(32, 32))
    kernel = kernel_of(np.matmul, (128, 512), (512, 128), device=toy, schedule=schedule)
    assert np.array_equal(kernel.owners, np.kron([[0, 1], [2, 3]], np.ones((2, 2))))


@pytest.mark.parametrize("device", ["cpu", "wormhole_n150"])
def test_the_buffers_add_up_to_the_scratch(device):
    for kernel in two_kernels(device)._summary().kernels:
        padding = kernel.info.local_bytes - sum(kernel.scratch.values())
        assert 0 <= padding <= 63 * len(kernel.scratch)


def test_the_timeline_has_the_tensors_in_l1_and_the_links_of_a_mesh():
    shapes = [(32, 4096), (4096, 16384), (16384, 4096)]
    op = tdsl.op(lambda x, up, down: tdsl.relu(x @ up) @ down, device=tdsl.Mesh.named("t3000"))
    program = op.compile(*(tdsl.TensorSpec(shape, "bfloat16", "tile") for shape in shapes))
    page = Page(program._repr_html_())
    held = re.findall(r"tensor +(\w+: [\d,]+ bytes) of L1 from", program.ir("scheduled"))
    assert held and all(f"tensor {each}" in page.text for each in held)
    assert page.attributes.count(("r", "22.0")) == 8
    assert "3.67 MB cross the links" in page.text  # 7 chips' sums of 32 x 4096 floats


def test_extents_from_data_are_reported():
    x = np.arange(5000.0)
    program = tdsl.op(lambda x: np.tanh(x[x > 3][:, None] * x[:70]).sum(1)).compile(x)
    assert Page(program._repr_html_()).tags["summary"] >= len(program.kernels)
    assert len(program.profile(x).kernels) == len(program.kernels)


@pytest.fixture(scope="module")
def deep():
    def network(x):
        for function in [np.tanh] * 100:  # a list of layers is unrolled
            x = function(x) * 2
        return np.cos(x)

    op = tdsl.op(network, device="wormhole_n150", schedule=tdsl.Schedule(fuse=False))
    return op.compile(tdsl.TensorSpec((512, 512)))


def test_hundreds_of_kernels_stay_small(deep, tmp_path):
    assert len(deep.kernels) == 201
    fragment, whole = deep._repr_html_(), saved(deep, tmp_path)
    assert len(fragment) < 600_000 and len(whole) < 1_500_000
    assert "more lines" in fragment and "more lines" not in whole
    assert Page(fragment).tags["details"] > 201


CLICKS = """<script>
const page = document.querySelector(".tdsl"), seen = [];
const showing = (selector) =>
  [...page.querySelectorAll(selector)].filter((each) => each.checkVisibility());
const box = page.querySelector("[type=search]"), tabs = page.querySelectorAll("[name=view]");
box.value = "cos";
box.dispatchEvent(new Event("input", { bubbles: true }));
seen.push(showing("[data-kernel]").map((each) => each.dataset.kernel));
tabs[2].click();
showing("[data-places]")[1].click();
seen.push(showing("pre").length, showing(".lit").length, showing("[data-kernel]").length);
tabs[1].click();
showing("[data-open]")[7].dispatchEvent(new Event("click", { bubbles: true }));
setTimeout(() => (document.body.textContent = [...seen, showing("svg").length].join(" ")), 50);
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser(deep, tmp_path):
    path = tmp_path / "clicks.html"
    path.write_text(saved(deep, tmp_path).replace("</body>", CLICKS + "</body>"), "utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync dump-dom virtual-time-budget=1000"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split())]
    command += [f"--user-data-dir={tmp_path / 'profile'}", path.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert ">kernel200 2 2 0 3" in done.stdout, done.stdout[-300:] + done.stderr
