"""Micro-batches and replicas give what the whole batch gives, or name the node that would make them differ."""

import numpy as np
import pytest
from onnx import numpy_helper

import ipusim
from support.chips import text_model
from support.models import onnxruntime_outputs

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    **{name: np.array(n) for n, name in enumerate(["zero", "one", "two", "three"])},
    **{f"a{n}": np.array([n]) for n in range(5)},
    "last": np.array([-1]),
    "rows_of_4": np.array([-1, 4]),
    "six_rows": np.array([6, -1]),
    "on": np.array(True),
    "w": RANDOM.standard_normal((4, 4), np.float32),
    "six": RANDOM.standard_normal((6, 1, 1), np.float32),
    "token": RANDOM.standard_normal((1, 1, 4), np.float32),
    "lstm_w": RANDOM.standard_normal((1, 8, 4), np.float32),
    "lstm_r": RANDOM.standard_normal((1, 8, 2), np.float32),
}
SIZES = {"batch": 6, "n": 6, "m": 6, "time": 3, "steps": 4}
X, TIME_MAJOR = "float[batch, 3, 4] x", "float[steps, n, 4] x"
B = "s = Shape(x) b = Gather(s, zero) "
PLACES = B + "places = Range(zero, b, one) "
BEST = "m = ReduceMax<keepdims = 0>(x, a2) best = ArgMax<axis = 1, keepdims = 0>(m) "
PAIRS = PLACES + BEST + "p = Unsqueeze(places, a1) q = Unsqueeze(best, a1) pairs = Concat<axis = 1>(p, q) "
LSTM = "LSTM<hidden_size = 2>(x, lstm_w, lstm_r"


def model_of(inputs, body, outputs="float[] y"):
    model = text_model(f"g ({inputs}) => ({outputs}) {{ {body} }}")
    used = (name for name in WEIGHTS if name in body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    model.graph.initializer.extend(numpy_helper.from_array(WEIGHTS[name], name) for name in used)
    return model


def feeds_of(model):
    dims = {size: SIZES[size] for spec in ipusim.Session(model).inputs.values() for size in spec.shape if size in SIZES}
    return ipusim.Session(model, dims=dims).random_inputs()


INDEPENDENT = {
    "time-major LSTM": (TIME_MAJOR, f"y = {LSTM})"),
    "the same, with a named batch": ("float[time, batch, 4] x", f"y = {LSTM})"),
    "the same, with fixed sizes": ("float[4, 6, 4] x", f"y = {LSTM})"),
    "the same, with a fixed time": ("float[4, n, 4] x", f"y = {LSTM})"),
    "the same, with a first state": (TIME_MAJOR + ", float[1, m, 2] h", f'all, y = {LSTM}, "", "", h)'),
    "transposed": (X, "t = Transpose<perm = [2, 0, 1]>(x) y = Softmax<axis = 0>(t)"),
    "time-major, flattened": (X, "t = Transpose<perm = [1, 0, 2]>(x) f = Reshape(t, rows_of_4) y = MatMul(f, w)"),
    "one step of that": (
        X,
        B + "t = Transpose<perm = [1, 0, 2]>(x) f = Reshape(t, rows_of_4) e = Unsqueeze(b, a0) y = Slice(f, a0, e)",
    ),
    "every third row": (
        X,
        "f = Reshape(x, rows_of_4) big = Constant<value_ints = [99]>() y = Slice(f, a1, big, a0, a3)",
    ),
    "a reshape that names the batch's size": (X, "f = Reshape(x, six_rows) y = Softmax(f)"),
    "a squeeze without axes": (X, "u = Unsqueeze(x, a3) q = Squeeze(u) y = Softmax<axis = 1>(q)"),
    "stacked twice": (X, "t = Tanh(x) c = Concat<axis = 0>(x, t) y = MatMul(c, w)"),
    "attention": (X, "k = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, k) p = Softmax(s) y = MatMul(p, x)"),
    "a class token": (
        X,
        (
            "s = Shape<end = 1>(x) to = Concat<axis = 0>(s, a1, a4) e = Expand(token, to) p = MatMul(e, w) "
            "y = Concat<axis = 1>(p, x)"
        ),
    ),
    "zeros for each sample": (X, "s = Shape(x) y = ConstantOfShape(s)"),
    "a scale by another axis": (X, "s = Shape(x) t = Gather(s, one) f = Cast<to = 1>(t) y = Div(x, f)"),
    "position embeddings": (
        X,
        "s = Shape<end = 2>(x) r = Range(zero, three, one) i = Expand(r, s) e = Gather(w, i) y = Add(x, e)",
    ),
    "only weights": (X, "y = Tanh(w)"),
    "a row of each, by flat indices": (
        X,
        PLACES + BEST + "o = Mul(places, three) i = Add(o, best) f = Reshape(x, rows_of_4) y = Gather(f, i)",
    ),
    "a row of each, by pairs": (X, PAIRS + "y = GatherND(x, pairs)"),
    "a row of each, overwritten": (X, PAIRS + "r = ReduceMin<keepdims = 0>(x, a1) y = ScatterND(x, pairs, r)"),
    "two names for the batch": ("float[n, 4] x, float[m, 4] z", "y = Add(x, z)"),
    "a table as long as the batch": ("float[m, 4] t, float[batch, 4] x", "y = Gemm<transB = 1>(x, t)"),
    "a scan over the samples": (
        X,
        "y = Scan<num_scan_inputs = 1, body = b (float[3, 4] r) => (float[3, 4] o) { o = Softmax<axis = 0>(r) }>(x)",
    ),
    "a sequence of samples": (X, "s = SplitToSequence(x) y = ConcatFromSequence<axis = 0>(s)"),
    "a branch on a switch": (
        X + ", bool c",
        "y = If(c) <then_branch = t () => (e) { e = Exp(x) }, else_branch = f () => (g) { g = Neg(x) }>",
    ),
    "a loop that starts from zeros": (
        X,
        (
            "s = Shape(x) z = ConstantOfShape(s) nine = Constant<value_int = 9>() y = Loop(nine, on, z) <body = "
            "b (int64 i, bool c, float[] h) => (bool d, float[] k) { d = Identity(c) p = Add(h, x) k = Tanh(p) }>"
        ),
    ),
    "mixing that no output needs": (X, "unused = Softmax<axis = 0>(x) y = Tanh(x)"),
}


@pytest.mark.parametrize("options", [{"micro_batches": 2}, {"micro_batches": 3, "replicas": 2, "ipus": 2}], ids=str)
@pytest.mark.parametrize("case", INDEPENDENT)
def test_independent_samples_give_what_the_whole_batch_gives(case, options):
    model = model_of(*INDEPENDENT[case])
    feeds = feeds_of(model)
    found = ipusim.Session(model, tiles=3, spread=True, **options).run(feeds)["y"]
    np.testing.assert_allclose(found, onnxruntime_outputs(model, feeds)["y"], atol=1e-5, strict=True)


@pytest.mark.parametrize("case", ["time-major LSTM", "time-major, flattened", "stacked twice", "only weights"])
def test_their_gradients_are_those_of_the_whole_batch(case):
    model = model_of(*INDEPENDENT[case])
    names = ["x", *(tensor.name for tensor in model.graph.initializer if tensor.data_type == 1)]
    plain, feeds = ipusim.Session(model, tiles=1, gradients=names), feeds_of(model)
    feeds["y.grad"] = RANDOM.standard_normal(plain.run(feeds)["y"].shape, np.float32)
    found = ipusim.Session(model, tiles=3, gradients=names, micro_batches=3, replicas=2).run(feeds)
    for name, value in plain.run(feeds).items():
        np.testing.assert_allclose(found[name], value, atol=1e-5, strict=True)


MIXING = {
    "Softmax node y mixes": (X, "y = Softmax<axis = 0>(x)"),
    "Softmax node p mixes": ("float[n, 4] x", "p = Softmax<axis = 0>(x) y = Tanh(p)"),
    "Softmax node q mixes": ("float[3, 4] x", "q = Softmax<axis = 0>(x) y = Tanh(q)"),
    "MatMul node y mixes": ("float[n, 4] x", "t = Transpose(x) y = MatMul(x, t)"),
    "MatMul node p mixes": ("float[n, n] x", "p = MatMul(x, x) y = Neg(p)"),
    "LSTM node y mixes": (X, f"y = {LSTM})"),
    "ReduceMean node m mixes": (X, "m = ReduceMean(x, a0) y = Sub(x, m)"),
    "CumSum node y mixes": (X, "y = CumSum(x, zero)"),
    "TopK node y mixes": (X, "y, i = TopK<axis = 0>(x, a1)"),
    "Slice node y picks": (X, "y = Slice(x, a0, a3)"),
    "Gather node first mixes": (X, "first = Gather(x, zero) y = Sub(x, first)"),
    "Gather node y picks": (X, "y = Gather(x, one)"),
    "Gather node g mixes": (X, PLACES + "back = Sub(places, one) g = Gather(x, back) y = Neg(g)"),
    "ReverseSequence node y mixes": ("float[batch, 3] x, int64[3] lengths", "y = ReverseSequence(x, lengths)"),
    "Softmax node z mixes": (
        X,
        "f = Reshape(x, six_rows) t = Transpose(f) r = Reshape(t, rows_of_4) z = Softmax(r) y = Neg(z)",
    ),
    "Div node y computes with the size": (X, B + "f = Cast<to = 1>(b) y = Div(x, f)"),
    "Shape node y computes with the size": (X, "y = Shape(x)"),
    "Gather node y computes with the size": ("float[batch, 9] x", B + "y = Gather<axis = 1>(x, b)"),
    "Where node y computes with the size": (
        "float[batch, 9] x",
        B + "nine = Constant<value_int = 9>() r = Range(zero, nine, one) c = Less(r, b) n = Neg(x) y = Where(c, x, n)",
    ),
    "Mul node z computes with the size": (
        "float[batch, 6] x",
        (
            "n = Shape<end = 1>(x) ones = ConstantOfShape<value = float[1] {1}>(n) to = Constant<value_ints = [6]>() "
            "c = CenterCropPad(ones, to) z = Mul(x, c) y = Neg(z)"
        ),
    ),
    "Add node z computes with the size": (
        "float[batch, 6] x, float[6] v",
        (
            "n = Shape<end = 1>(x) k = CenterCropPad(v, n) to = Constant<value_ints = [6]>() "
            "c = CenterCropPad(k, to) z = Add(x, c) y = Neg(z)"
        ),
    ),
    "Gemm node y computes with the size": (
        "float[batch, 600] x",
        (
            "s = Shape(x) to = Constant<value_ints = [6, 600]>() flat = Squeeze(six, a2) table = Expand(flat, to) "
            "large = Sin(table) k = CenterCropPad(large, s) c = CenterCropPad(k, to) y = Gemm<transB = 1>(x, c)"
        ),
    ),
    "node y/n runs or not by the size": (
        X,
        B + "c = Equal(b, three) "
        "y = If(c) <then_branch = t () => (n) { n = Neg(x) }, else_branch = f () => (g) { g = Identity(x) }>",
    ),
    "Mul node y treats a sample by its place": (X, "y = Mul(x, six)"),
    "Add node y treats a sample by its place": ("int64[batch] x", PLACES + "y = Add(x, places)"),
    "Trilu node y treats a sample by its place": ("float[batch, 4] x", "y = Trilu(x)"),
    "MaxPool node v treats a sample by its place": (X, "v, y = MaxPool<kernel_shape = [2]>(x)"),
    "depends on the values in x": (
        X,
        (
            "m = ReduceMax<keepdims = 0>(x) z = Neg(m) c = Greater(m, z) "
            "y = If(c) <then_branch = t () => (e) { e = Exp(x) }, else_branch = f () => (g) { g = Neg(x) }>"
        ),
    ),
}


@pytest.mark.parametrize("message", MIXING)
def test_what_would_change_the_result_is_refused_by_name(message):
    model = model_of(*MIXING[message])
    model.graph.output[0].ClearField("type")
    session = ipusim.Session(model, tiles=2, micro_batches=2)
    dims = {size: SIZES[size] for spec in session.inputs.values() for size in spec.shape if size in SIZES}
    with pytest.raises(ipusim.Error, match=message):
        session.run(ipusim.Session(model, dims=dims, micro_batches=2).random_inputs())


@pytest.mark.parametrize("parts", [2, 6])
def test_a_flat_index_that_leaves_its_sample_ends_the_run(parts):
    body = PLACES + "o = Mul(places, three) i = Add(o, at) f = Reshape(x, rows_of_4) y = Gather(f, i)"
    x, at = RANDOM.standard_normal((6, 3, 4), np.float32), np.array([0, 2, 1, 0, 2, 1])
    session = ipusim.Session(model_of(X + ", int64[batch] at", body), tiles=2, micro_batches=parts, gradients=["x"])
    outputs = session.run({"x": x, "at": at})
    np.testing.assert_array_equal(outputs["y"], x[np.arange(6), at])
    np.testing.assert_array_equal(outputs["x.grad"][..., 0], np.eye(3)[at])
    with pytest.raises(ipusim.Error, match=r"Gather node y: .* only its own rows"):
        session.run({"x": x, "at": at - 1})


def test_two_samples_that_go_different_ways_are_refused():
    model = model_of(X, "p, q = Split<num_outputs = 2>(x) n = Neg(q) y = Concat<axis = 0>(p, n)")
    with pytest.raises(ipusim.Error, match="Neg node n treats a sample by its place"):
        ipusim.estimate(model, dims={"batch": 2}, replicas=2)


def test_a_model_for_one_sample_is_followed_if_it_also_works_for_more():
    def run(body):
        session = ipusim.Session(model_of("float[1, 3, 4] x", body), tiles=2, micro_batches=2)
        return session.run({"x": x})["y"], " ".join(session.profile.notes)

    x = RANDOM.standard_normal((2, 3, 4), np.float32)
    y, notes = run("t = Transpose<perm = [1, 0, 2]>(x) f = Reshape(t, rows_of_4) y = Neg(f)")
    np.testing.assert_array_equal(y, -x.transpose(1, 0, 2).reshape(6, 4), strict=True)
    assert "one sample only" not in notes
    y, notes = run("row = Constant<value_ints = [1, -1]>() f = Reshape(x, row) y = Neg(f)")
    np.testing.assert_array_equal(y, -x.reshape(2, 12), strict=True)
    assert "one sample only" in notes
    assert "as on the chip: k." in run("k, scale, point = DynamicQuantizeLinear(x) y = DequantizeLinear(k, scale)")[1]


def test_a_fixed_batch_is_joined_along_the_axis_that_it_moves_to():
    model = model_of("float[2, 3, 4] x", "t = Transpose<perm = [1, 0, 2]>(x) y = Tanh(t)")
    x = RANDOM.standard_normal((6, 3, 4), np.float32)
    session = ipusim.Session(model, tiles=2, micro_batches=3)
    np.testing.assert_allclose(session.run({"x": x})["y"], np.tanh(x.transpose(1, 0, 2)), atol=1e-6, strict=True)
    with pytest.raises(ipusim.Error, match="its fixed batch of 2 for each of 3 parts"):
        session.run({"x": x[:2]})


@pytest.mark.parametrize(
    "body",
    [
        "k, mean, variance = BatchNormalization<training_mode = 1>(x, s0, s1, s2, s3) y = Neg(k)",
        "k, scale, point = DynamicQuantizeLinear(x) y = DequantizeLinear(k, scale, point)",
    ],
)
def test_statistics_stay_with_each_part_and_a_note_names_the_node(body):
    model = model_of(X, body)
    model.graph.initializer.extend(numpy_helper.from_array(np.full(3, n + 1, np.float32), f"s{n}") for n in range(4))
    x, session = feeds_of(model)["x"], ipusim.Session(model, tiles=2, micro_batches=2)
    expected = np.concatenate([onnxruntime_outputs(model, {"x": part})["y"] for part in np.split(x, 2)])
    np.testing.assert_allclose(session.run({"x": x})["y"], expected, atol=1e-5)
    assert any(note.endswith("alone, as on the chip: k.") for note in session.profile.notes)


def doubled(node, x):
    y, compute_set = x.graph.variable(x.shape, x.dtype), x.graph.compute_set("double")
    compute_set.add_vertices(ipusim.Vertex(lambda row: 2 * row, 10), x, out=y)
    x.graph.add(ipusim.Execute(compute_set))
    return y


def test_an_operator_with_vertices_of_its_own_is_trusted_with_a_note(register):
    register("Doubled", domain="parts")(doubled)
    model = model_of(X, "y = parts.Doubled(x)")
    model.opset_import.add(domain="parts", version=1)
    feeds, session = feeds_of(model), ipusim.Session(model, tiles=2, replicas=3)
    np.testing.assert_array_equal(session.run(feeds)["y"], 2 * feeds["x"])
    assert any(note.endswith("keep samples apart: y.") for note in session.profile.notes)


def test_the_rate_counts_the_samples_of_a_time_major_batch():
    profile = ipusim.estimate(model_of(TIME_MAJOR, f"y = {LSTM})"), dims={"steps": 4, "n": 10}, micro_batches=2)
    assert profile.samples == 10


def test_a_huge_batch_is_followed_without_its_elements():
    model = model_of(*INDEPENDENT["a loop that starts from zeros"])
    assert ipusim.estimate(model, dims={"batch": 10**9}, micro_batches=1000).samples == 10**9


@pytest.mark.parametrize(("declared", "said"), [("[batch, 5]", "[batch=6, 5]"), ("[2, 3, 4]", "[2, 3, 4]")])
@pytest.mark.parametrize("parts", [1, 2])
def test_an_output_that_differs_from_its_declared_shape_gets_a_note(declared, said, parts):
    def notes(shape):
        model = model_of(X, "y = Tanh(x)", f"float{shape} y")
        return [each for each in ipusim.estimate(model, dims={"batch": 6}, replicas=parts).notes if "declares" in each]

    assert notes(declared) == [f"The output y has the shape [6, 3, 4], but the model declares {said}."]
    assert notes("[batch, other, 4]") == notes("[]") == []


def test_a_field_may_be_smaller_than_its_window_before_it_is_padded():
    model = text_model(
        "g (float[n, 1, 2, 2] x) => (float[n, 1, 2, 2] y) { y = Conv <pads = [1, 1, 1, 1]> (x, w) }",
        w=np.ones((1, 1, 3, 3), np.float32),
    )
    feeds = {"x": np.arange(16, dtype=np.float32).reshape(4, 1, 2, 2)}
    outputs = ipusim.Session(model, tiles=2, replicas=2).run(feeds)
    np.testing.assert_array_equal(outputs["y"], onnxruntime_outputs(model, feeds)["y"])
