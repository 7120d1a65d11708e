import re

import nbformat
import pytest

from tutorials.execute import FOLDER, NOTEBOOKS, execute

pytestmark = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs_of(notebook):
    return [each for cell in notebook.cells for each in cell.get("outputs", ())]


def test_it_runs(path):
    """The notebooks check their own answers."""
    outputs = outputs_of(execute(path))
    assert any("image/png" in each.get("data", ()) for each in outputs)
    assert not [each.text for each in outputs if "Warning:" in each.get("text", "")]


def test_it_is_stored_with_its_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)), "run `make tutorials`"
    assert any("image/png" in each.get("data", ()) for each in outputs_of(notebook))
    assert path.name in (FOLDER / "README.md").read_text("utf-8")
    assert path.stat().st_size < 300_000
    assert not re.search(r"""[\s"'](/\w+){2}|site-packages""", path.read_text("utf-8"))
