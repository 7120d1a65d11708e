"""Small models with random weights, compiled whole."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from tdsl.pytorch import record_programs


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(50, 16), nn.Embedding(40, 16)
        self.norm, self.mix, self.feed = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, ids):
        batch, length = ids.shape
        x = self.tokens(ids) + self.places(torch.arange(length))
        heads = self.mix(self.norm(x)).view(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + functional.gelu(self.feed(attended.transpose(1, 2).reshape(x.shape)))
        return x @ self.tokens.weight.T


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
        )
        self.branch = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.Hardswish())
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))

    def forward(self, image):
        x = self.stem(image)
        return self.head(x + self.branch(x))


def whole(model, **settings):
    return torch.compile(
        model, backend="tdsl", fullgraph=True, options={"fallback": False}, **settings
    )


def assert_matches(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=tolerance * expected.abs().max().item()
    )


@torch.no_grad()
def test_decoder_at_any_batch_and_length():
    model = Decoder()
    compiled = whole(model, dynamic=True)
    for shape in (3, 17), (4, 23):
        ids = torch.randint(50, shape)
        with record_programs() as programs:
            assert_matches(compiled(ids), model(ids))
        assert len(programs) == 1


@torch.no_grad()
def test_a_growing_cache_keeps_its_plan(caplog):
    layers = nn.ModuleList(nn.Linear(256, 768) for _ in range(2))

    def step(x, caches):
        grown = []
        for layer, cache in zip(layers, caches, strict=True):
            mixed = layer(functional.layer_norm(x, [256])).view(3, 1, 4, 1, 64)
            grown.append(torch.cat([cache, mixed[1:]], 3))
            x = x + functional.scaled_dot_product_attention(mixed[0], *grown[-1]).view(1, 256)
        return x, grown

    compiled, plans = whole(step), []
    caplog.set_level("INFO", "tdsl")
    for length in 3, 9, 70, 130, 600, 1100, 4096, 4100:
        x, caches = torch.randn(1, 256), [torch.randn(2, 1, 4, length, 64) for _ in layers]
        for cache in caches:
            torch._dynamo.mark_dynamic(cache, 3)
        torch.testing.assert_close(compiled(x, caches), step(x, caches), rtol=1e-4, atol=1e-4)
        plans.append(len(caplog.records))
    assert plans == [1] * 7 + [2]


@torch.no_grad()
def test_channels_last_bfloat16_images():
    model = Residual().eval()
    model.stem[1].running_var.uniform_(0.5, 2)
    model.stem[1].running_mean.normal_()
    model = model.to(torch.bfloat16, memory_format=torch.channels_last)
    image = torch.randn(2, 3, 19, 16).to(torch.bfloat16, memory_format=torch.channels_last)
    assert_matches(whole(model)(image), model(image), 2e-2)


@torch.no_grad()
def test_the_fused_inference_paths_of_stock_layers():
    after = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    before = nn.TransformerEncoderLayer(16, 2, 32, 0, "gelu", batch_first=True, norm_first=True)
    before.eval()

    def function(x, padding, causal):
        x = before(after(x, src_key_padding_mask=padding), causal)
        y, weights = after.self_attn(x, x, x, key_padding_mask=padding, attn_mask=causal)
        return torch.cat([y, weights], -1)

    x, padding = torch.randn(2, 7, 16), torch.arange(7) >= torch.tensor([[7], [4]])
    inputs = x, padding, torch.ones(7, 7, dtype=torch.bool).triu(1)
    assert_matches(whole(function)(*inputs), function(*inputs))


@pytest.mark.parametrize(
    ("kind", "make_input"),
    [(Decoder, lambda: torch.randint(50, (2, 9))), (Residual, lambda: torch.randn(4, 3, 15, 12))],
)
def test_training_follows_eager(kind, make_input):
    ours, x = kind(), make_input()
    theirs = copy.deepcopy(ours)
    for model, forward in (ours, whole(ours)), (theirs, theirs):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            forward(x).log_softmax(-1)[..., 0].mean().neg().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)
