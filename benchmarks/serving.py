"""Products with 4-bit weights, and generation token by token, against PyTorch.

python -m benchmarks.serving [four-bit] [whole] [layers]
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from typing import Any

import numpy as np
import torch
import transformers

import tdsl
from benchmarks.onnx_models import medians

_SIDE, _GROUP, _TOKENS = 4096, 32, 200
_STALL_SECONDS = 0.5


def four_bit_product(x: Any, packed: Any, scales: Any) -> Any:
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(*scales.shape, _GROUP)
    weights = (codes.astype(np.float32) - 8) * scales[..., None]
    return x @ weights.reshape(len(packed), -1).T


def four_bit(rows: int) -> None:
    random = np.random.default_rng(0)
    codes = random.integers(0, 16, (_SIDE, _SIDE), np.uint8)
    x = random.standard_normal((rows, _SIDE), np.float32)
    scales = random.random((_SIDE, _SIDE // _GROUP), np.float32)
    packed, op = codes[:, ::2] | codes[:, 1::2] << 4, tdsl.op(four_bit_product)
    aten = torch.ops.aten
    theirs = aten._convert_weight_to_int4pack_for_cpu(torch.tensor(codes, dtype=torch.int32), 1)
    affine = torch.tensor(np.stack([scales.T, 0 * scales.T], -1)).contiguous()
    calls: list[Any] = [lambda: op(x, packed, scales)]
    for dtype in (torch.float32, torch.bfloat16):
        given = torch.tensor(x).to(dtype), theirs, _GROUP, affine.to(dtype)
        calls.append(lambda given=given: aten._weight_int4pack_mm_for_cpu(*given))
    np.testing.assert_allclose(calls[0](), calls[1](), atol=0.05)
    ours, *others = medians(calls, 3)
    print(
        f"4-bit product, {rows} x {_SIDE} x {_SIDE}: {ours * 1e3:.2f} ms; PyTorch "
        f"{others[0] * 1e3:.2f} ms in float32 and {others[1] * 1e3:.2f} ms in bfloat16"
    )


def generation(by_layer: bool) -> None:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    stamps: list[float] = []
    model.register_forward_hook(lambda *_: stamps.append(time.perf_counter()))

    def generate() -> tuple[Any, list[float]]:
        stamps[:] = [time.perf_counter()]
        lengths = {"min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS}
        tokens = model.generate(torch.arange(500, 516)[None], do_sample=False, **lengths)
        return tokens, np.diff(stamps).tolist()

    wanted, eager = generate()
    if by_layer:
        for layer in model.model.layers:
            layer.mlp.compile(backend="tdsl", dynamic=True)
        model.lm_head.compile(backend="tdsl", dynamic=True)
    else:
        model.forward = torch.compile(model.forward, backend="tdsl", dynamic=True)
    found, ours = generate()
    if not torch.equal(found[:, :48], wanted[:, :48]):
        raise SystemExit("the tokens differ from eager mode's")
    print(
        f"{'by layer' if by_layer else 'whole'}: {sum(ours[:3]):.0f} s for three tokens, then "
        f"{statistics.median(ours) * 1e3:.1f} ms each against {statistics.median(eager) * 1e3:.1f} "
        f"in eager mode, with {sum(each > _STALL_SECONDS for each in ours[3:])} stalls"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["four-bit", "layers", "whole"])
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TDSL_CACHE_DIR"] = folder
        for part in parser.parse_args().parts:
            if part == "four-bit":
                four_bit(1), four_bit(32)
            elif part in ("layers", "whole"):
                generation(by_layer=part == "layers")
            else:
                parser.error(f"{part} is not one of four-bit, layers and whole")


if __name__ == "__main__":
    main()
