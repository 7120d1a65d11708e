"""What ONNX Runtime's optimizer and quantizer write, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

from tdsl.onnx import UnsupportedError, load
from tests.onnx_tests.models import check, one_node, reference, sample

X, HEADS = sample(2, 5, 16) / 3, {"num_heads": 2}
SCALE, ZERO = np.float32(0.05), np.uint8(120)
CODED, RESULT = (SCALE, ZERO), (np.float32(0.11), np.uint8(131))
PADDING = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
ANGLES = np.cos(sample(16, 4)), np.sin(sample(16, 4))
PROJECTION = sample(16, 48) / 9, sample(48)
WINDOW = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "strides": [2, 1]}


def codes(*shape, dtype="uint8"):
    """Signed ones have 7 bits, since without VNNI ONNX Runtime's sums of pairs saturate."""
    low, high = (0, 256) if dtype == "uint8" else (-64, 64)
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def scales(*shape):
    return abs(sample(*shape)) / 500 + 0.001


def node(operator, x, *constants, **options):
    return one_node(operator, x, *constants, domain="com.microsoft", opset=21, **options)


def packed(bits, zeros):
    constants = [codes(6, 3, 2 * bits), scales(6 * 3), zeros, None, sample(6)]
    return (
        "MatMulNBits",
        sample(2, 3, 40),
        constants,
        {"K": 40, "N": 6, "bits": bits, "block_size": 16},
    )


# fmt: off
FLOATS = [
    ("BiasGelu", X, [sample(16)], {}),
    ("FastGelu", X, [sample(16)], {}),
    ("QuickGelu", X, [], {}),
    ("FusedMatMul", X, [sample(7, 2, 16)], {"transB": 1, "transBatchB": 1, "alpha": 0.5}),
    ("FusedGemm", X[0], [sample(16, 3)], {"activation": "LeakyRelu", "activation_alpha": 0.2}),
    ("FusedConv", X, [sample(3, 5, 3), sample(3), sample(2, 3, 14)],
     {"activation": "Clip", "activation_params": [0.0, 6.0]}),
    ("SkipLayerNormalization", X, [sample(2, 5, 16), sample(16), -sample(16), sample(16)], {}),
    ("SkipSimplifiedLayerNormalization", X, [sample(5, 16), sample(16)], {}),
    ("EmbedLayerNormalization", PADDING * 3,
     [PADDING, sample(4, 8), sample(9, 8), sample(2, 8), sample(8), -sample(8), PADDING],
     {"outputs": 3}),
    ("QEmbedLayerNormalization", PADDING * 3,
     [PADDING, codes(4, 8), codes(9, 8), codes(2, 8), codes(8), ~codes(8), PADDING,
      *[SCALE] * 5, *[ZERO] * 5], {"outputs": 2}),
    ("Attention", X, [*PROJECTION, PADDING], HEADS),
    ("Attention", X, [*PROJECTION, np.int32([5, 4, 2, 1])], HEADS),
    ("Attention", X, [*PROJECTION, np.int32([5, 2]), None, sample(1, 2, 5, 5)],
     HEADS | {"qkv_hidden_sizes": [12, 12, 24]}),
    ("Attention", X, [*PROJECTION, None, sample(2, 2, 2, 3, 8)],
     HEADS | {"unidirectional": 1, "outputs": 2}),
    ("QAttention", codes(2, 5, 16),
     [codes(16, 48, dtype="int8"), sample(48), SCALE / 9, scales(48), PADDING, ZERO], HEADS),
    ("MultiHeadAttention", X[:, :3], [X, sample(2, 5, 8), sample(40), PADDING], HEADS),
    ("MultiHeadAttention", X, [-X, X, None, None, None, sample(2, 2, 3, 8), -sample(2, 2, 3, 8)],
     HEADS | {"unidirectional": 1, "outputs": 3}),
    ("RotaryEmbedding", X, [np.array([3]), *ANGLES], {"interleaved": 1}),
    ("RotaryEmbedding", sample(2, 3, 5, 12), [np.int64(PADDING), *ANGLES],
     {"rotary_embedding_dim": 8, "num_heads": 3}),
    packed(4, None),
    packed(4, codes(6 * 2)),
    packed(4, sample(6, 3)),
    packed(8, codes(6, 3)),
    packed(2, None),
    *[("MatMulBnb4", X, [codes(24), scales(3)], dict(K=16, N=3, block_size=16, quant_type=k))
      for k in (0, 1)],
    ("DynamicQuantizeMatMul", X, [codes(16, 7, dtype="int8"), scales(7), None, sample(7)], {}),
    ("MatMulIntegerToFloat", codes(3, 16), [codes(16, 7), SCALE, scales(7), ZERO, codes(7)], {}),
    ("QGemm", codes(3, 16), [*CODED, codes(7, 16), scales(7), codes(7), np.int32(codes(7))],
     {"transB": 1, "alpha": 2.0}),
    ("NhwcMaxPool", codes(1, 5, 6, 3), [], WINDOW),
]
QUANTIZED = [
    ("QLinearAdd", codes(3, 8), [*CODED, codes(8), *RESULT, *RESULT], {}),
    ("QLinearMul", codes(3, 8), [*CODED, codes(8), *CODED, *RESULT], {}),
    ("QLinearLeakyRelu", codes(3, 8), [*CODED, *RESULT], {"alpha": 0.3}),
    ("QLinearSigmoid", codes(3, 8, dtype="int8"), [SCALE, np.int8(3), SCALE / 9, np.int8(-99)], {}),
    ("QLinearGlobalAveragePool", codes(2, 3, 4, 5), [*CODED, *CODED], {"channels_last": 1}),
    ("QLinearAveragePool", codes(2, 3, 4, 5), [*CODED, *CODED], WINDOW),
    ("QLinearConv", codes(1, 5, 6, 4),
     [*CODED, codes(6, 2, 3, 3, dtype="int8"), scales(6), np.int8(0), *RESULT, np.int32(codes(6))],
     WINDOW | {"channels_last": 1, "group": 2}),
    ("QLinearConcat", SCALE, [ZERO, codes(2, 3), *RESULT, codes(2, 4), *CODED], {"axis": 1}),
    ("QLinearWhere", X > 0, [codes(2, 5, 16), *CODED, codes(16), *RESULT, *RESULT], {}),
]
# fmt: on


@pytest.mark.parametrize(("operator", "x", "constants", "options"), FLOATS)
def test_fused_operators(operator, x, constants, options):
    check(node(operator, x, *constants, **options), x=np.ascontiguousarray(x))


@pytest.mark.parametrize(("operator", "x", "constants", "options"), QUANTIZED)
def test_quantized_results_differ_at_most_where_they_tie(operator, x, constants, options):
    proto, x = node(operator, x, *constants, **options), np.asarray(x)
    got, (wanted,) = load(proto)(x=x)["y0"], reference(proto, {"x": x})
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    assert abs(np.int32(got) - wanted).max() <= 1 and (got == wanted).mean() > 0.9


@pytest.mark.parametrize(
    ("shape", "room", "lasts", "options"),
    [
        ((2, 5), 0, [4, 4], {"softcap": 2.0}),
        ((2, 1), 6, [6, 3], {"do_rotary": 1, "smooth_softmax": 1}),
        ((1, 3), 9, [6], {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3}),
    ],
)
def test_group_query_attention(shape, room, lasts, options):
    x, past = sample(*shape, 128) / 3, sample(shape[0], 2, room, 16) / 3
    lengths = np.int32(lasts), np.int32(max(lasts) + 1)
    angles = (np.cos(sample(16, 8)), np.sin(sample(16, 8))) * options.get("do_rotary", 0)
    constants = None, None, past, -past, *lengths, *angles
    options |= {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    check(node("GroupQueryAttention", x, *constants, **options), x=x)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.uint8])
def test_a_table_quantized_in_blocks(dtype):
    table = codes(5, 16) if dtype is np.uint8 else (codes(5, 32) % 8).astype(dtype)
    proto = node("GatherBlockQuantized", PADDING, table, scales(5, 2), block_size=16)
    inputs = proto.graph.node[0].input
    inputs[0], inputs[1] = inputs[1], inputs[0]
    check(proto, x=PADDING * 3)


def test_a_form_that_is_lacking_is_refused_by_load():
    operator, x, constants, options = packed(4, None)
    constants[3] = np.zeros(40, np.int32)
    with pytest.raises(UnsupportedError, match="MatMulNBits with an input at position 4"):
        load(node(operator, x, *constants, **options))
