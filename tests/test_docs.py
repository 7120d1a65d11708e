"""The manual's code runs, its links lead somewhere, and every public name is documented."""

import importlib
import inspect
import json
import re
from pathlib import Path

import pytest

import tdsl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "tutorials" / "README.md"]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def code_of(page):
    """Its `python` blocks, on the lines where they stand. Those marked `py` are only excerpts."""
    text, code = page.read_text("utf-8"), ""
    for block in FENCED.finditer(text):
        if block[1] == "python":
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


def prose_of(path):
    text = path.read_text("utf-8")
    if path.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")
    return FENCED.sub("", text)


@pytest.mark.parametrize("page", [each for each in PAGES if code_of(each)], ids=name_of)
def test_the_code_runs(page, run_example):
    run_example(code_of(page))


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("tutorials/*.ipynb"))], ids=name_of)
def test_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose_of(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], link


def public_objects(module):
    for name in module.__all__:
        value = getattr(module, name)
        if callable(value) and getattr(value, "__module__", "").startswith("tdsl"):
            yield name, value
            for key, member in vars(value).items() if inspect.isclass(value) else ():
                if key[0] != "_" and inspect.isroutine(member) | isinstance(member, property):
                    yield f"{name}.{key}", member


@pytest.mark.parametrize("name", ["", ".linalg", ".schedule", ".onnx", ".pytorch", ".inspector"])
def test_every_public_name_has_a_docstring(name):
    module = importlib.import_module(f"tdsl{name}")
    objects = dict(public_objects(module))
    assert module.__doc__ and objects
    # A dataclass without a docstring is given its signature for one.
    missing = [key for key, each in objects.items() if (each.__doc__ or "").startswith(f"{key}(")]
    assert not missing + [key for key, each in objects.items() if not each.__doc__]


def test_the_package_is_marked_as_typed():
    assert (Path(tdsl.__file__).parent / "py.typed").exists()
