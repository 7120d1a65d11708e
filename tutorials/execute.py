"""Run the notebooks and store their outputs: `python -m tutorials.execute [NOTEBOOK ...]`."""

import os
import re
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

FOLDER = Path(__file__).resolve().parent
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
_CELL_FILE = re.compile(r"""[^\s"']*ipykernel_\d+[/\\]\d+\.py""")


def execute(path):
    """The notebook with fresh outputs, from a run in an empty folder with an empty disk cache."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        client = nbclient.NotebookClient(
            notebook,
            kernel_name="python3",
            timeout=300,
            record_timing=False,
            coalesce_streams=True,
            resources={"metadata": {"path": folder}},
        )
        client.execute(env=os.environ | {"TDSL_CACHE_DIR": os.path.join(folder, "cache")})
    for output in (each for cell in notebook.cells for each in cell.get("outputs", ())):
        if output.output_type == "stream":
            output.text = _CELL_FILE.sub("<cell>", output.text)
    return notebook


if __name__ == "__main__":
    for each in sys.argv[1:] or NOTEBOOKS:
        nbformat.write(execute(each), each)
        print(f"stored {Path(each).name}")
