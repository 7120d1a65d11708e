"""A pretrained ONNX model under tdsl and under ONNX Runtime: agreement, speed and time to be ready.

    python -m benchmarks.onnx_models [--model REPOSITORY_OR_FILE] [--shapes 1x128 8x128]

The model is a text encoder, downloaded from Hugging Face. Both engines get the same threads.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import tdsl
import tdsl.onnx

TOLERANCE = 1e-4  # of the largest value
_TURN_SECONDS = 0.3
_SETTLE_SECONDS = 0.1  # both engines' threads spin for a while after a call


def token_inputs(names: tuple[str, ...], batch: int, length: int) -> dict[str, Any]:
    """Random tokens. Every row but the first ends in padding."""
    random = np.random.default_rng(0)
    used = np.append(length, random.integers(1, length + 1, batch - 1))
    inputs = {
        "input_ids": random.integers(1000, 20000, (batch, length)),
        "attention_mask": (np.arange(length) < used[:, None]).astype(np.int64),
        "token_type_ids": np.zeros((batch, length), np.int64),
    }
    return {name: inputs[name] for name in names}


def seconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def medians(calls: list[Callable[[], Any]], rounds: int) -> list[float]:
    """The engines take turns, so that a change in the machine's load reaches both."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, found in zip(calls, times, strict=True):
            time.sleep(_SETTLE_SECONDS)
            call()
            deadline = time.perf_counter() + _TURN_SECONDS
            while time.perf_counter() < deadline:
                found.append(seconds(call))
    return list(map(statistics.median, times))


def compare(path: str, shapes: list[str], threads: int, rounds: int) -> bool:
    tdsl.set_num_threads(threads)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    started = time.perf_counter()
    model = tdsl.onnx.load(path)
    print(f"{threads} threads; loaded in {time.perf_counter() - started:.2f} s\n")
    print("| Batch x length | First call, s | tdsl, ms | ONNX Runtime, ms | Speed | Error |")
    print("| --- | --- | --- | --- | --- | --- |")
    agrees = True
    for shape in shapes:
        inputs = token_inputs(model.input_names, *map(int, shape.split("x")))
        calls = [lambda x=inputs: model(**x), lambda x=inputs: session.run(None, x)]
        first = seconds(calls[0])
        pairs = zip(calls[0]().values(), calls[1](), strict=True)
        error = max(abs(got - wanted).max() / abs(wanted).max() for got, wanted in pairs)
        agrees &= bool(error <= TOLERANCE)
        ours, theirs = medians(calls, rounds)
        figures = f"{first:.2f} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} | {theirs / ours:.2f}x"
        print(f"| {shape} | {figures} | {error:.1e} |", flush=True)
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--shapes", nargs="+", default=["1x128", "8x128", "3x37"])
    parser.add_argument("--threads", type=int, default=tdsl.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    is_file = os.path.isfile(options.model)
    path = options.model if is_file else hf_hub_download(options.model, "onnx/model.onnx")
    with tempfile.TemporaryDirectory() as cold_cache:
        os.environ["TDSL_CACHE_DIR"] = cold_cache
        if not compare(path, options.shapes, options.threads, options.rounds):
            raise SystemExit(f"the results differ by more than {TOLERANCE} of the largest value")


if __name__ == "__main__":
    main()
