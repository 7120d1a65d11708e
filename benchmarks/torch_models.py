"""Pretrained models through `torch.compile(backend="tdsl")`, against eager PyTorch.

    python -m benchmarks.torch_models [NAME ...] [--rounds N] [--inductor]

Each model must compile whole, with no fallback, and match eager to 1e-4 of the largest value.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import tdsl
import tdsl.pytorch

TOLERANCE = 1e-4


def tokens(batch: int, length: int) -> dict[str, torch.Tensor]:
    return {"input_ids": torch.randint(1000, 30000, (batch, length))}


def images(batch: int) -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


# The repository, the class that loads it, and the inputs.
MODELS: dict[str, tuple[str, str, Callable[[], dict[str, torch.Tensor]]]] = {
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM", lambda: tokens(1, 128)),
    "resnet-50": ("microsoft/resnet-50", "AutoModelForImageClassification", lambda: images(1)),
    "bert": ("google-bert/bert-base-uncased", "AutoModel", lambda: tokens(1, 128)),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification", lambda: images(1)),
    "t5-small": (
        "google-t5/t5-small",
        "AutoModelForSeq2SeqLM",
        lambda: tokens(1, 128) | {"decoder_input_ids": tokens(1, 32)["input_ids"]},
    ),
    "whisper-tiny": (
        "openai/whisper-tiny",
        "AutoModel",
        lambda: {
            "input_features": torch.randn(1, 80, 3000),
            "decoder_input_ids": tokens(1, 32)["input_ids"],
        },
    ),
}


def seconds_of(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def medians(calls: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """The engines take turns, so that a busy moment hurts all of them."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()  # the previous engine's threads spin for a while
            times[name] += [seconds_of(call) for _ in range(3)]
    return {name: statistics.median(each) for name, each in times.items()}


@torch.no_grad()
def measure(name: str, rounds: int, with_inductor: bool) -> bool:
    """Print a row, and return whether the results match."""
    repository, loader, make_inputs = MODELS[name]
    torch.manual_seed(0)
    torch.compiler.reset()
    model, inputs = getattr(transformers, loader).from_pretrained(repository).eval(), make_inputs()
    engines = {
        "eager": model,
        "tdsl": torch.compile(model, backend="tdsl", options={"fallback": False}),
        **({"inductor": torch.compile(model)} if with_inductor else {}),
    }
    calls = {key: lambda engine=engine: engine(**inputs)[0] for key, engine in engines.items()}
    first = {key: seconds_of(call) for key, call in calls.items()}
    with tdsl.pytorch.record_programs() as programs:
        actual, expected = calls["tdsl"](), calls["eager"]()
    error = float((actual - expected).abs().max() / expected.abs().max())
    times = medians(calls, rounds)
    cells = [
        name,
        f"{error:.1e}",
        f"{sum(len(program.kernels) for program in programs)}",
        f"{first['tdsl']:.1f}",
        f"{1000 * times['eager']:.1f}",
        f"{1000 * times['tdsl']:.1f}",
        f"{times['eager'] / times['tdsl']:.2f}",
    ]
    if with_inductor:
        cells += [f"{first['inductor']:.1f}", f"{1000 * times['inductor']:.1f}"]
    print_row(cells)
    return error <= TOLERANCE


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--inductor", action="store_true", help="time the default backend too")
    options = parser.parse_args()
    if unknown := set(options.names) - MODELS.keys():
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(tdsl.get_num_threads())
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, cold caches\n")
    titles = ["Model", "Error", "Kernels", "First call, s", "Eager, ms", "tdsl, ms", "Speed-up"]
    titles += ["Inductor's first call, s", "Inductor, ms"] * options.inductor
    print_row(titles)
    print_row(["---"] * len(titles))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TDSL_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        names = options.names or ["distilgpt2", "resnet-50"]
        matched = [measure(name, options.rounds, options.inductor) for name in names]
    if not all(matched):
        sys.exit(f"a model differs from eager by more than {TOLERANCE} of its largest value")


if __name__ == "__main__":
    main()
