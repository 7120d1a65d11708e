"""Loops, branches, sequences, random numbers and shapes that come from data."""

import pickle

import numpy as np
import pytest

import tdsl
from tdsl.onnx import load
from tests.onnx_tests.models import check, compiles, one_node, parse, sample

DOUBLING = """g (float[n] x, int64 most) => (float[] y, float[] totals) {
    yes = Constant<value = bool {1}>()
    y, totals = Loop(most, yes, x) <body = trip (int64 k, bool going, float[n] old)
        => (bool more, float[n] new, float total) {
        shift = Cast<to = 1>(k)
        twice = Add(old, old)
        new = Add(twice, shift)
        total = ReduceSum<keepdims = 0>(new)
        limit = Constant<value_float = 1000.0>()
        more = Less(total, limit)
    }>
}"""
GROWING = """g (float[n] x, int64 trips) => (float[] y) {
    y = Loop(trips, "", x) <body = trip (int64 k, bool going, float[] old)
        => (bool more, float[] new) { more = Identity(going) new = Concat<axis = 0>(old, x) }>
}"""
BRANCH = """g (float[n] x) => (float[] y) {{
    total = ReduceSum<keepdims = 0>(x)
    zero = Constant<value_float = 0.0>()
    above = Greater(total, zero)
    y = If(above) <then_branch = yes () => (float[] t) {{ t = Exp(x) }},
                   else_branch = no () => (float[] e) {{ e = {} }}>
}}"""
# As a speech model gives each sound its number of frames, and then upsamples those.
DURATIONS = """g (float[1, 4, n] x, float[1] speed) => (float[] y) {
    sizes = Abs(x)
    scaled = Mul(sizes, speed)
    total = ReduceSum<keepdims = 0>(scaled)
    count = Cast<to = 7>(total)
    frames = Range(zero, count, one)
    places = Cast<to = 1>(frames)
    wave = Sin(places)
    length = Shape(wave)
    target = Concat<axis = 0>(front, length)
    planes = Expand(wave, target)
    mixed = Conv<pads = [1, 1], strides = [2]>(planes, w)
    longer = ConvTranspose<pads = [1, 1], strides = [4]>(mixed, w)
    y = Reshape(longer, flat)
}"""


def test_a_loop_compiles_once_for_any_number_of_trips(caplog):
    proto = parse(DOUBLING)
    model = load(proto)
    with caplog.at_level("INFO", "tdsl"):
        for most, scale in [(3, 1), (40, 1), (40, 100)]:
            check(proto, model, x=abs(sample(5)) * scale, most=np.array(most))
    assert compiles(caplog) == 1
    assert model(x=sample(5), most=0)["totals"].shape == (0,)


def test_a_loop_whose_shapes_change_is_unrolled():
    proto = parse(GROWING)
    model = load(proto)
    for trips in (2, 3):
        check(proto, model, x=sample(3), trips=np.array(trips))


@pytest.mark.parametrize(("otherwise", "count"), [("Neg(x)", 1), ("Concat<axis = 0>(x, x)", 2)])
def test_a_branch_on_data(caplog, otherwise, count):
    proto = parse(BRANCH.format(otherwise))
    model = load(proto)
    with caplog.at_level("INFO", "tdsl"):
        for sign in (1, -1):
            check(proto, model, x=sign * abs(sample(5)))
    assert compiles(caplog) == count


def test_a_length_from_data_passes_through_convolutions(caplog):
    numbers = {"zero": 0, "one": 1, "front": [1, 4], "flat": [0, -1]}
    proto = parse(DURATIONS, w=sample(4, 4, 3), **{k: np.array(v) for k, v in numbers.items()})
    model = load(proto)
    with caplog.at_level("INFO", "tdsl"):
        for speed in (1, 0.37, 0.03):
            check(proto, model, x=sample(1, 4, 5), speed=np.float32([speed]))
    assert compiles(caplog) == 1
    with pytest.raises(tdsl.ShapeError, match="kernel does not fit"):
        model(x=sample(1, 4, 5), speed=[0.0])


def test_detections_of_any_number():
    text = """g (float[1, n, 4] boxes, float[1, 2, n] scores) => (int64[] kept, float[] best) {
        kept = NonMaxSuppression(boxes, scores, most, overlap, threshold)
        values = GatherND(scores, kept)
        count = Shape(values)
        k = Min(count, most)
        best, places = TopK(values, k)
    }"""
    limits = {"overlap": np.float32([0.1]), "threshold": np.float32([0.5])}
    proto = parse(text, most=np.array([6]), **limits)
    model = load(proto)
    for shift in (0, -5, -99):
        check(proto, model, boxes=sample(1, 30, 4), scores=sample(1, 2, 30) + shift)


@pytest.mark.parametrize(
    ("operator", "gates", "options"),
    [
        ("RNN", 1, {"activations": ["LeakyRelu", "Tanh"], "activation_alpha": [0.1]}),
        ("GRU", 3, {"linear_before_reset": 1, "clip": 0.8}),
        ("GRU", 3, {}),
        ("LSTM", 4, {"clip": 0.8}),
        ("LSTM", 4, {"input_forget": 1}),
    ],
)
def test_recurrent_layers_in_both_directions_over_padded_sequences(operator, gates, options):
    x, states = sample(6, 3, 5), 2 if operator == "LSTM" else 1
    weights = [sample(2, *shape) / 9 for shape in [(gates * 4, 5), (gates * 4, 4), (gates * 8,)]]
    others = [np.int32([6, 2, 4]), sample(2, 3, 4), -sample(2, 3, 4), sample(2, 12) / 9]
    options |= {"hidden_size": 4, "direction": "bidirectional", "outputs": 1 + states}
    check(one_node(operator, x, *weights, *others[: 2 * states], **options), x=x)


def test_draws_differ_by_node_trip_and_call_and_repeat_with_a_seed():
    text = """g (float[n] x) => (float[] a, float[] b, float[] rows) {
        a = RandomNormalLike<mean = 2.0, scale = 3.0>(x)
        b = RandomNormalLike<mean = 2.0, scale = 3.0>(x)
        rows = Loop(three, "") <body = trip (int64 k, bool going) => (bool more, float[] row) {
            more = Identity(going)
            row = RandomUniformLike<low = -1.0>(x)
        }>
    }"""
    proto, x = parse(text, three=np.array(3)), sample(20_000)
    model = load(proto, seed=1)
    twin = pickle.loads(pickle.dumps(model))
    first, second = model(x=x), model(x=x)
    draws = [first["a"], first["b"], *first["rows"], second["a"], load(proto)(x=x)["a"]]
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(7), atol=0.03)
    np.testing.assert_allclose([first["a"].mean(), first["a"].std()], [2, 3], atol=0.07)
    assert -1 <= first["rows"].min() < -0.99 and 0.99 < first["rows"].max() < 1
    np.testing.assert_array_equal(twin(x=x)["rows"], first["rows"])
    program = model.compile(x=x)
    assert (program(x, np.uint64(1))["a"] != program(x, seed=np.uint64(2))["a"]).any()


def test_the_frequencies_of_discrete_draws():
    shares = np.float32([[0.1, 0, 0.6, 0.3]])
    with np.errstate(divide="ignore"):
        logits = np.log(shares) + 5
    drawn = load(one_node("Multinomial", logits, sample_size=20_000, seed=1.0))(x=logits)["y0"]
    np.testing.assert_allclose(np.bincount(drawn[0]) / 20_000, shares[0], atol=0.015)
    x = np.repeat(shares, 20_000, 0)
    flags = load(one_node("Bernoulli", x, seed=1.0))(x=x)["y0"]
    np.testing.assert_allclose(flags.mean(0), shares[0], atol=0.015)
    training = one_node("Dropout", x, np.float32(0.25), True, outputs=2)
    y, kept = load(training, seed=0)(x=x).values()
    np.testing.assert_allclose(y, x * kept / 0.75, 1e-6)
    assert abs(kept.mean() - 0.75) < 0.01


def test_sequences_as_inputs_and_outputs():
    model = load(
        parse("""g (seq(float[]) items, optional(float[2]) extra)
            => (seq(float[]) fewer, float[] joined, bool has) {
            fewer = SequenceErase(items)
            joined = ConcatFromSequence<axis = 0>(items)
            has = OptionalHasElement(extra) }""")
    )
    fewer, joined, has = model(items=[sample(2), sample(3)]).values()
    np.testing.assert_array_equal(fewer, [sample(2)])
    np.testing.assert_array_equal(joined, [*sample(2), *sample(3)])
    assert not has
    fewer, _, has = model(items=[sample(2)], extra=sample(2)).values()
    assert fewer == [] and has
    with pytest.raises(tdsl.DTypeError, match="pass a list"):
        model(items=sample(2))
    with pytest.raises(tdsl.BoundsError, match="SequenceErase"):
        model(items=[])
