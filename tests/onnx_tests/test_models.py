import io
import pickle
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest

import tdsl
from tdsl.onnx import Backend, ModelError, UnsupportedError, load
from tests.onnx_tests.models import check, compiles, parse, reference, sample

W = sample(8, 40)
LINEAR = "linear (float[batch, 8] x) => (float[batch, 40] y) { y = MatMul(x, w) }"
HEADS = """
heads (float[batch, length, 8] x) => (float[] y) {
    shape = Shape(x)
    zero = Constant<value_int = 0>()
    front = Constant<value_ints = [0]>()
    second = Constant<value_ints = [1]>()
    third = Constant<value_ints = [2]>()
    rest = Constant<value_ints = [2, -1]>()
    scalar = Gather(shape, zero)
    batch = Unsqueeze(scalar, front)
    length = Slice(shape, second, third)
    target = Concat<axis = 0>(batch, length, rest)
    rows = Slice(table, front, length)
    placed = Add(x, rows)
    y = Reshape(placed, target)
}"""
RESHAPE = "reshape (float[n] x, int64[k] shape) => (float[] y) { y = Reshape(x, shape) }"


def test_shape_chains_fold_and_named_dimensions_stay_symbolic(caplog):
    proto = parse(HEADS, table=sample(64, 8))
    model = load(proto)
    with caplog.at_level("INFO", "tdsl"):
        for batch, length in [(20, 30), (21, 33), (19, 31)]:
            check(proto, model, x=sample(batch, length, 8))
    assert compiles(caplog) == 1
    for batch, length in [(1, 1), (2, 64)]:
        check(proto, model, x=sample(batch, length, 8))
    program = model.compile()
    assert program.output_specs == (tdsl.TensorSpec(("batch", "length", 2, 4), "float32"),)
    assert len(program.kernels) == 1
    assert "i64" not in program.ir("legalized")
    x = sample(20, 30, 8)
    np.testing.assert_array_equal(program(x=x)["y"], reference(proto, {"x": x})[0])


@pytest.mark.parametrize(
    "chain",
    [
        "a = Div(s, two) target = Add(a, one)",
        "a = ReduceProd(s) target = Concat<axis = 0>(a, one, one, two, one, one)",
        "a = Equal(wild, minus) target = Where(a, s, wild)",
        "a = Cast<to = 1>(s) b = Sqrt(a) c = Ceil(b) target = Cast<to = 7>(c)",
        "a = Size(x) b = Squeeze(one) c = Range(b, a, b) target = Gather(c, minus)",
        "a = Squeeze(minus) b = CumSum(s, a) target = Mod(b, wild)",
        "target = ScatterElements(s, one, two)",
        """a = ReduceMax(s) b = Add(two, two) c = Greater(a, b) target = If(c) <
            then_branch = yes () => (int64[] t) { t = Mul(s, two) },
            else_branch = no () => (int64[] e) { e = Identity(one) }>""",
    ],
)
def test_arithmetic_on_shapes(chain):
    numbers = {"one": [1], "two": [2], "minus": [-1], "wild": [-1, 3]}
    text = (
        f"g (float[m, n] x) => (float[] y) {{ s = Shape(x) {chain} y = ConstantOfShape(target) }}"
    )
    proto = parse(text, **{name: np.int64(value) for name, value in numbers.items()})
    model = load(proto)
    for shape in [(3, 4), (7, 10)]:
        check(proto, model, x=sample(*shape))


def test_an_input_that_decides_a_shape_is_guarded_on_its_value():
    model, x = load(parse(RESHAPE)), sample(12)
    shape = np.array([3, 4])
    assert model(x=x, shape=shape)["y"].shape == (3, 4)
    shape[:] = 2, 6
    assert model(x=x, shape=shape)["y"].shape == (2, 6)
    assert model(x=x, shape=[2, -1, 2])["y"].shape == (2, 3, 2)
    program = model.compile(x=x, shape=shape)
    np.testing.assert_array_equal(program(x, shape)["y"], x.reshape(2, 6))
    with pytest.raises(tdsl.Error, match="decides a shape"):
        program(x, np.array([6, 2]))
    with pytest.raises(tdsl.TraceError, match="pass its value"):
        model.compile()
    with pytest.raises(tdsl.ShapeError, match=r"Reshape node 'y'.*\(12,\) into \(5, 5\)"):
        model(x=x, shape=[5, 5])


def test_odd_names_defaults_and_outputs_that_need_no_kernel():
    proto = parse(
        """g (float[2] "input.1", float[2] out, float[2] self) => (float[2] y, float[2] out,
            float[2] w, float total) { y = Sum("input.1", out, self)
            total = ReduceSum<keepdims = 0>(y) }""",
        self=sample(2),
        w=sample(2),
    )
    model, inputs = load(proto), {"input.1": np.float32([1, 2]), "out": np.float32([3, 4])}
    assert model.input_names == ("input.1", "out")
    check(proto, model, **inputs)
    check(proto, model, **inputs, self=np.float32([5, 6]))
    results = model(**inputs)
    assert not np.shares_memory(results["out"], inputs["out"])
    results["w"][:] = 0
    check(proto, model, **inputs)


def test_inputs_as_users_have_them():
    model, x = load(parse(LINEAR, w=W)), sample(5, 8)
    for given in (x.tolist(), x.astype(">f4"), np.asfortranarray(x), x[:0]):
        np.testing.assert_allclose(model(x=given)["y"], np.float32(given) @ W, 1e-5, 1e-5)


def test_wrong_inputs():
    model, x = load(parse(LINEAR, w=W)), sample(5, 8)
    with pytest.raises(tdsl.TraceError, match="no input 'z'; input 'x' is missing"):
        model(z=x)
    with pytest.raises(tdsl.DTypeError, match="'x' has dtype float64, but the model takes float32"):
        model(x=x.astype("f8"))
    with pytest.raises(tdsl.ShapeError, match=r"\(5, 7\), but the model takes \('batch', 8\)"):
        model(x=x[:, :7])
    lookup = load(parse("g (int64[n] i) => (float[] y) { y = Gather(w, i) }", w=W))
    with pytest.raises(IndexError, match="Gather"):
        lookup(i=[0, 8])


def test_every_kind_of_source_and_pickling(tmp_path):
    proto, x = parse(LINEAR, w=W), sample(5, 8)
    onnx.save(proto, tmp_path / "m.onnx")
    data = proto.SerializeToString()
    models = [load(each) for each in (tmp_path / "m.onnx", data, io.BytesIO(data))]
    for model in (*models, pickle.loads(pickle.dumps(models[0]))):
        check(proto, model, x=x)
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent.onnx")


def test_external_weights(tmp_path):
    path, weights, x = tmp_path / "m.onnx", tmp_path / "weights.bin", sample(5, 8)
    onnx.save(parse(LINEAR, w=W), path, save_as_external_data=True, location=weights.name)
    assert weights.stat().st_size == W.nbytes
    check(parse(LINEAR, w=W), load(str(path)), x=x)
    with pytest.raises(ModelError, match="load the model by its path"):
        load(onnx.load(path, load_external_data=False))
    weights.write_bytes(W.tobytes()[:100])
    with pytest.raises(ModelError, match="weight 'w'"):
        load(path)
    weights.unlink()
    with pytest.raises(ModelError, match=r"weights\.bin"):
        load(path)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"not a model at all",
        parse(LINEAR, w=W).SerializeToString()[:-200],
        parse(LINEAR).SerializeToString(),
        parse("g (float[2] x) => (float[2] y) { y = Add(x) }").SerializeToString(),
        parse("g (float[2] x) => (float[2] y) { y = Concat(x, x) }").SerializeToString(),
        parse("g (float[2] x) => (float[2] y) { y = Abs(z) z = Abs(y) }").SerializeToString(),
    ],
    ids=["empty", "text", "cut short", "no weight", "no input", "no attribute", "cycle"],
)
def test_a_damaged_file_is_named(tmp_path, data):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(ModelError, match=r"m\.onnx is damaged"):
        load(tmp_path / "m.onnx")


def test_a_refusal_lists_all_that_is_lacking():
    proto = parse(
        """g (float[n, n] x, string[1] s) => (float[] y) {
            a = StringConcat(s, s)
            b = StringConcat(s, s)
            c = own.Secret(x)
            d = Cast<to = 14>(x)
            y = DepthToSpace<blocksize = 2, mode = "new">(x)
        }""",
        opset=20,
    )
    with pytest.raises(UnsupportedError) as caught:
        load(proto)
    assert str(caught.value).splitlines()[1:] == [
        "  - element type string (input 's')",
        "  - operator StringConcat (node 'a' and 1 more)",
        "  - operator own.Secret (node 'c')",
        "  - element type complex64 (node 'd')",
        "  - DepthToSpace with mode='new' (node 'y')",
    ]
    assert not Backend.is_compatible(proto)


def test_an_opset_of_the_future():
    with pytest.raises(UnsupportedError, match="opset 999"):
        load(parse("g (float[2] x) => (float[2] y) { y = Clip(x) }", 999))


def test_functions_are_inlined():
    text = """g (float[n, 8] x) => (float[n, 40] y) { a = MatMul(x, w) y = own.Twice(a) }
        <domain: "own", opset_import: ["" : 18]> Twice (p) => (q) { r = Selu(p) q = Add(r, r) }"""
    check(parse(text, w=W), x=sample(3, 8))


def test_backend():
    proto, x = parse(LINEAR, w=W), sample(5, 8)
    assert issubclass(Backend, onnx.backend.base.Backend)
    assert Backend.supports_device("CPU") and not Backend.supports_device("CUDA")
    for inputs in (x, [x], {"x": x}):
        results = Backend.run_model(proto, inputs)
        assert results["y"] is results[0]
        np.testing.assert_allclose(results[0], x @ W, 1e-5, 1e-5)
    (y,) = Backend.run_node(onnx.helper.make_node("Clip", ["x", "", "top"], ["y"]), [x, x[0, 0]])
    np.testing.assert_array_equal(y, np.minimum(x, x[0, 0]))


def test_on_a_modeled_device():
    proto = parse(LINEAR, w=W)
    check(proto, load(proto, device="wormhole_n150"), x=sample(33, 8))


def test_a_missing_extra_is_named():
    code = (
        "import sys, tdsl; assert 'onnx' not in sys.modules; sys.modules['onnx'] = None; tdsl.onnx"
    )
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "pip install 'tdsl[onnx]'" in error


@pytest.mark.parametrize("opset", [11, 17])
def test_a_model_exported_by_pytorch(opset):
    import torch
    from torch import nn

    class Hybrid(nn.Module):
        def __init__(self):
            super().__init__()
            stem = [nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
            self.stem, self.norm, self.qkv = nn.Sequential(*stem), nn.LayerNorm(8), nn.Linear(8, 24)

        def forward(self, image):
            x = self.stem(image).flatten(2).transpose(1, 2)
            batch, length, width = x.shape
            parts = self.qkv(self.norm(x)).chunk(3, -1)
            q, k, v = (each.view(batch, length, 2, width // 2).transpose(1, 2) for each in parts)
            later = torch.arange(length)[:, None] < torch.arange(length)
            weights = (q @ k.transpose(2, 3)).masked_fill(later, -1e9).softmax(-1)
            return nn.functional.gelu(x + (weights @ v).transpose(1, 2).reshape(x.shape)).mean(1)

    torch.manual_seed(0)
    file, axes = io.BytesIO(), {"image": {0: "batch", 2: "height", 3: "width"}}
    options = {"input_names": ["image"], "dynamic_axes": axes, "opset_version": opset}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Hybrid(), (torch.randn(2, 3, 8, 8),), file, dynamo=False, **options)
    check(onnx.load_from_string(file.getvalue()), image=sample(3, 3, 13, 18))


def model_with_external_weights(folder, location="weights.bin"):
    folder.mkdir(parents=True)
    path = folder / "m.onnx"
    onnx.save(parse(LINEAR, w=W), path, save_as_external_data=True, location="weights.bin")
    proto = onnx.load(path, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location
    path.write_bytes(proto.SerializeToString())
    return path, folder / "weights.bin"


def move_behind_a_link(path, target):
    target.parent.mkdir(exist_ok=True)
    path.rename(target)
    try:
        path.symlink_to(target)
    except OSError:
        pytest.skip("this user may not make symbolic links")


def test_weights_behind_links_as_in_a_download_cache(tmp_path):
    path, weights = model_with_external_weights(tmp_path / "snapshots" / "main")
    move_behind_a_link(path, tmp_path / "blobs" / "1f")
    move_behind_a_link(weights, tmp_path / "blobs" / "2e")
    check(parse(LINEAR, w=W), load(path), x=sample(5, 8))


def test_weights_behind_a_link_within_the_folder(tmp_path):
    path, weights = model_with_external_weights(tmp_path / "model")
    move_behind_a_link(weights, path.parent / "store" / "w")
    check(parse(LINEAR, w=W), load(path), x=sample(5, 8))


def test_weights_outside_the_folder_are_not_read(tmp_path):
    path, weights = model_with_external_weights(tmp_path / "model")
    outside = tmp_path / "elsewhere" / "w"
    move_behind_a_link(weights, outside)
    with pytest.raises(ModelError, match=r"symbolic link .* put a copy") as caught:
        load(path)
    assert "damaged" not in str(caught.value)
    for number, location in enumerate(["../elsewhere/w", str(outside), "linked/w"]):
        path, _ = model_with_external_weights(tmp_path / f"model{number}", location)
        (path.parent / "linked").symlink_to(outside.parent, target_is_directory=True)
        with pytest.raises(ModelError, match="weight 'w'"):
            load(path)


@pytest.mark.parametrize(
    ("part", "name", "message"),
    [
        ("output", "", "output '' needs a name"),
        ("input", "", "input '' needs a name"),
        ("input", "x", "input 'x' is defined twice"),
        ("initializer", "", "weight '' needs a name"),
        ("initializer", "w", "weight 'w' is defined twice"),
        ("initializer", "y", "value 'y' is defined twice"),
    ],
)
def test_every_value_has_a_name_of_its_own(part, name, message):
    proto = parse("g (float[8, 4] x) => (float[8, 4] y) { y = Add(x, w) }", w=sample(8, 4))
    entries = getattr(proto.graph, part)
    entries.append(entries[0])
    entries[-1].name = name
    with pytest.raises(ModelError, match=message):
        load(proto)
