"""Store what a release promises: `python -m tests.released.record 0.1`.

It records the `tdsl` that Python imports, with the manual of that checkout.
What is stored for a release is never written again.
"""

import json
import pickle
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import onnx

import tdsl
import tdsl.onnx
from tests.released import samples
from tests.test_docs import code_of

SCRIPT = """
import tdsl
from tdsl import compute, exp

@tdsl.op
def scripted(x):
    return compute(x.shape, lambda i, j: exp(x[i, j] / 256)) / tdsl.linalg.norm(x)
"""


def record(folder):
    (folder / "manual").mkdir(parents=True)
    checkout = Path(tdsl.__file__).parents[1]
    for page in [checkout / "README.md", *checkout.glob("docs/*.md")]:
        if code := code_of(page):  # as text, which no formatter or renaming touches
            lines = [line for line in code.splitlines() if line]
            (folder / "manual" / f"{page.stem}.txt").write_text("\n".join([*lines, ""]), "utf-8")

    # Errors and profiles hold the names of source files, which should not be this machine's.
    exec(compile(Path(samples.__file__).read_text("utf-8"), "samples.py", "exec"), vars(samples))
    tensors = samples.device_tensors()
    pages = {name: np.frombuffer(each.tobytes(), np.uint8) for name, each in tensors.items()}
    np.savez_compressed(folder / "pages.npz", **pages)

    program = tdsl.op(samples.shifted).compile(samples.X)
    pickled = {
        "values": samples.values(),
        "ops": samples.ops(),
        "errors": samples.errors(),
        "tensors": {name: tensors[name] for name in ("bfloat4_b sharded", "rows")},
        "profile": program.profile(samples.X),
        "model": tdsl.onnx.load(onnx.parser.parse_model(samples.MODEL)),
        **{module: samples.public_objects(module) for module in samples.PUBLIC_MODULES},
    }
    for name, value in pickled.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    script = {"__name__": "__main__"}
    exec(SCRIPT, script)
    by_value = cloudpickle.dumps(tdsl.op(script["scripted"]))
    (folder / f"script.{sys.implementation.cache_tag}.pickle").write_bytes(by_value)

    rows = [
        json.dumps([module, name, parameters])
        for module in samples.PUBLIC_MODULES
        for name, parameters in samples.interface(module).items()
    ]
    (folder / "interface.jsonl").write_text("\n".join([*rows, ""]))


if __name__ == "__main__":
    record(Path(__file__).with_name(sys.argv[1]))
