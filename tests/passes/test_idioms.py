import numpy as np
import pytest
from onnx import numpy_helper, parser

import ipusim
from support.models import onnxruntime_outputs

NUMBERS = {
    "half": 0.5,
    "one": 1,
    "two": 2,
    "three": 3,
    "root2": 2**0.5,
    "rroot2": 0.5**0.5,
    "cubic": 0.044715,
    "k": (2 / np.pi) ** 0.5,
    "eps": 1e-5,
    "minus_half": -0.5,
    "n41": 41,
}


def model(body, shape=(6, 16), dtype="float", opset=17, outputs="y"):
    """From x to y. g and b are weights along the last axis, and `last` is that axis."""
    declared = ", ".join(f"{dtype} {name}" for name in outputs.split())
    text = f'<ir_version: 9, opset_import: ["": {opset}]> m ({dtype}{list(shape)} x) => ({declared}) {{ {body} }}'
    proto, random = parser.parse_model(text), np.random.default_rng(0)
    floats = NUMBERS | {"g": random.normal(1, 0.3, shape[-1]), "b": random.normal(0, 0.3, shape[-1])}
    values = {name: np.array(value, "float32" if dtype == "float" else dtype) for name, value in floats.items()}
    read = {name for node in proto.graph.node for name in node.input}
    proto.graph.initializer.extend(
        numpy_helper.from_array(value, name)
        for name, value in (values | {"last": np.array([-1])}).items()
        if name in read
    )
    for output in proto.graph.output:
        output.type.tensor_type.ClearField("shape")
    for node in proto.graph.node:
        node.name = node.output[0]
    return proto


def mean(name, of):
    return f"{name} = ReduceMean<axes = [-1]>({of}) "


ERF = "u = Div(x, root2) e = Erf(u) p = Add(e, one) "
TANH = "c = Pow(x, three) d = Mul(c, cubic) s = Add(x, d) u = Mul(s, k) e = Tanh(u) p = Add(one, e) "
ROOT = mean("v", "q") + "ve = Add(v, eps) s = Sqrt(ve) "
CENTRED = mean("m", "x") + "d = Sub(x, m) "
SHIFTED = "t = ReduceMax<axes = [-1]>(x) z = Sub(x, t) e = Exp(z) s = ReduceSum(e, last) "
SCORES = "kt = Transpose<perm = [1, 0]>(x) s = MatMul(x, kt) "
GELU, FAST_GELU = "y = Gelu(x)", 'y = Gelu<approximate = "tanh">(x)'
RMS, LAYER = "y = RMSNormalization(x, g)", "y = LayerNormalization(x, g, b)"

# Each written form, with the type of its row and, if there is one, the operator whose cycles it must have.
FORMS = {
    "gelu of PyTorch": (ERF + "h = Mul(x, p) y = Mul(h, half)", "Gelu", GELU),
    "gelu of TensorFlow": (ERF + "h = Mul(half, p) y = Mul(x, h)", "Gelu", GELU),
    "gelu halved first": ("h = Mul(x, half) u = Mul(rroot2, x) e = Erf(u) p = Add(one, e) y = Mul(h, p)", "Gelu", GELU),
    "gelu by tanh": (TANH + "h = Mul(x, half) y = Mul(h, p)", "Gelu", FAST_GELU),
    "gelu by tanh, factored": (
        (
            "a = Mul(x, k) c = Mul(x, cubic) d = Mul(c, x) f = Add(d, one) u = Mul(a, f) e = Tanh(u) p = Add(e, one) "
            "h = Mul(x, half) y = Mul(h, p)"
        ),
        "Gelu",
        FAST_GELU,
    ),
    "rms by Pow": ("q = Pow(x, two) " + ROOT + "r = Div(one, s) n = Mul(x, r) y = Mul(g, n)", "RMSNormalization", RMS),
    "rms by Mul": ("q = Mul(x, x) " + ROOT + "n = Div(x, s) y = Mul(n, g)", "RMSNormalization", RMS),
    "rms by a power of -0.5": (
        "q = Mul(x, x) " + mean("v", "q") + "ve = Add(eps, v) r = Pow(ve, minus_half) n = Mul(r, x) y = Mul(n, g)",
        "RMSNormalization",
        RMS,
    ),
    "rms that drops its axis": (
        (
            "q = Mul(x, x) v = ReduceMean<axes = [-1], keepdims = 0>(q) ve = Add(v, eps) s = Sqrt(ve) "
            "r = Reciprocal(s) u = Unsqueeze(r, last) y = Mul(x, u)"
        ),
        "RMSNormalization",
        None,
    ),
    "layer norm of PyTorch": (
        CENTRED + "q = Pow(d, two) " + ROOT + "n = Div(d, s) h = Mul(n, g) y = Add(h, b)",
        "LayerNormalization",
        LAYER,
    ),
    "layer norm of TensorFlow": (
        CENTRED + "q = Mul(d, d) " + ROOT + "r = Reciprocal(s) f = Mul(r, g) a = Mul(x, f) c = Mul(m, f) "
        "h = Sub(b, c) y = Add(a, h)",
        "LayerNormalization",
        LAYER,
    ),
    "layer norm in one pass": (
        CENTRED + "q = Mul(x, x) " + mean("m2", "q") + "mm = Mul(m, m) v = Sub(m2, mm) ve = Add(v, eps) s = Sqrt(ve) "
        "n = Div(d, s) h = Mul(n, g) y = Add(h, b)",
        "LayerNormalization",
        LAYER,
    ),
    "length": ("q = Pow(x, two) v = ReduceSum(q, last) y = Sqrt(v)", "RootOfSquares", None),
    "log softmax": (SHIFTED + "l = Log(s) y = Sub(z, l)", "LogSoftmax", "y = LogSoftmax(x)"),
    "log softmax by log-sum-exp": (
        SHIFTED + "l = Log(s) a = Add(l, t) y = Sub(x, a)",
        "LogSoftmax",
        "y = LogSoftmax(x)",
    ),
    "log of softmax": ("p = Softmax(x) y = Log(p)", "LogSoftmax", "y = LogSoftmax(x)"),
    "softmax": (SHIFTED + "y = Div(e, s)", "Softmax", "y = Softmax(x)"),
    "attention": (SCORES + "c = Div(s, three) p = Softmax(c) y = MatMul(p, x)", "Attention", None),
    "division": ("y = Div(x, three)", "Scale", "y = Mul(x, half)"),
}
X = np.random.default_rng(1).normal(0.5, 1, (6, 16)).astype(np.float32)


def joined(profile):
    return {each.type.removesuffix("Inplace"): set(each.joined) for each in profile.operators if each.joined}


@pytest.mark.parametrize("form", FORMS)
def test_a_written_out_form_is_one_row_with_the_values_and_gradients_of_its_parts(form):
    body, kind, _ = FORMS[form]
    proto = model(body)
    feeds = {"x": X, "y.grad": np.cos(3 * onnxruntime_outputs(proto, {"x": X})["y"])}
    gradients = ["x", *(each.name for each in proto.graph.initializer if each.name in ("g", "b"))]
    apart = ipusim.Session(proto, tiles=3, gradients=gradients, idioms=False)
    expected = apart.run(feeds) | onnxruntime_outputs(proto, {"x": X})
    assert joined(apart.profile) == {}
    for tiles in (1, 7):
        session = ipusim.Session(proto, tiles=tiles, spread=True, gradients=gradients)
        for name, value in session.run(feeds).items():
            np.testing.assert_allclose(value, expected[name], rtol=1e-4, atol=2e-5, err_msg=name)
        computing = {node.name for node in proto.graph.node if node.op_type not in ("Transpose", "Unsqueeze")}
        assert joined(session.profile) == {kind: computing}


@pytest.mark.parametrize("form", [form for form, (*_, operator) in FORMS.items() if operator])
def test_an_idiom_costs_what_its_operator_does(form):
    body, _, operator = FORMS[form]
    written, single = model(body, (1024, 3072)), model(operator, (1024, 3072), opset=23)
    for fuse in (True, False):
        ours, theirs = (ipusim.estimate(each, precision="float16", fuse=fuse).cycles for each in (written, single))
        assert ours == theirs


@pytest.mark.parametrize("square", ["Pow(x, two)", "Mul(x, x)"])
@pytest.mark.parametrize(("dtype", "precision"), [("float", "float16"), ("float16", "float32")])
def test_a_written_out_norm_does_not_overflow_in_half_precision(square, dtype, precision):
    proto = model(f"q = {square} {ROOT} y = Div(x, s)", dtype=dtype)
    feeds = {"x": np.full((6, 16), 300, np.float32 if dtype == "float" else np.float16)}
    assert (ipusim.Session(proto, precision=precision, fuse=False).run(feeds)["y"] == 1).all()
    assert (ipusim.Session(proto, precision=precision, fuse=False, idioms=False).run(feeds)["y"] == 0).all()


def test_attention_scales_its_queries_so_that_the_scores_stay_finite():
    proto = model(SCORES + "c = Div(s, n41) p = Softmax(c) y = MatMul(p, x)")
    feeds = {"x": np.full((6, 16), 100, np.float32)}
    np.testing.assert_allclose(ipusim.Session(proto, precision="float16").run(feeds)["y"], 100, rtol=1e-3)
    assert np.isnan(ipusim.Session(proto, precision="float16", fuse=False, idioms=False).run(feeds)["y"]).all()


NEAR_MISSES = {
    "another slope": ("u = Mul(x, half) e = Erf(u) p = Add(e, one) h = Mul(x, p) y = Mul(h, half)", ()),
    "another factor": ("z = Sin(x) u = Mul(x, rroot2) e = Erf(u) p = Add(e, one) h = Mul(z, p) y = Mul(h, half)", ()),
    "a rounding inside": (
        (
            "u = Mul(x, rroot2) e = Erf(u) c = Cast<to = 10>(e) f = Cast<to = 1>(c) p = Add(f, one) h = Mul(x, p) "
            "y = Mul(h, half)"
        ),
        (),
    ),
    "the norm of another value": ("q = Mul(x, x) " + ROOT + "z = Sin(x) y = Div(z, s)", ["RootOfSquares"]),
    "statistics spread along the other axis": (
        "q = Mul(x, x) v = ReduceMean<axes = [1], keepdims = 0>(q) s = Sqrt(v) y = Div(x, s)",
        ["RootOfSquares"],
    ),
    "a mean along the other axis": (
        "m = ReduceMean<axes = [0]>(x) d = Sub(x, m) q = Mul(d, d) " + ROOT + "y = Div(d, s)",
        ["RMSNormalization"],
    ),
    "a sum spread along the other axis": (
        "e = Exp(x) s = ReduceSum<keepdims = 0>(e, last) l = Log(s) y = Sub(x, l)",
        (),
    ),
    "a quotient that is rounded": ("c = Ceil(x) m = Mul(c, n41) d = Div(m, n41) y = Floor(d)", ()),
    "a quotient that is rounded later": (
        "c = Ceil(x) m = Mul(c, n41) d = Div(m, n41) t = ReduceMax<axes = [-1]>(d) y = Floor(t)",
        (),
    ),
    "other work between two products": (
        SCORES + "p = Softmax(s) l = LogSoftmax(s) w = Mul(p, l) y = MatMul(w, x)",
        (),
    ),
    "a norm of the scores": (SCORES + "p = Softmax(s) l = LayerNormalization(s, g) y = MatMul(p, l)", ()),
    "a constant that is divided": ("c = Div(g, three) y = Mul(x, c)", ()),
    "a softmax between weights": ("w = Expand(g, shape) s = MatMul(x, w) p = Softmax(s) y = MatMul(p, w)", ()),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_what_only_resembles_an_idiom_keeps_its_values(case):
    body, kinds = NEAR_MISSES[case]
    proto, feeds = model(f"shape = Shape(x) {body}", (6, 6)), {"x": X[:, :6]}
    session = ipusim.Session(proto, tiles=5)
    np.testing.assert_allclose(session.run(feeds)["y"], onnxruntime_outputs(proto, feeds)["y"], rtol=1e-3, atol=1e-6)
    assert list(joined(session.profile)) == list(kinds)


@pytest.mark.parametrize("form", ["layer norm of PyTorch", "gelu by tanh", "attention", "log softmax"])
def test_each_part_of_an_idiom_can_still_be_an_output(form):
    body = FORMS[form][0]
    for node in model(body).graph.node[:-1]:
        proto = model(body, outputs=f"y {node.name}")
        found = ipusim.Session(proto, tiles=3).run({"x": X})
        for name, value in onnxruntime_outputs(proto, {"x": X}).items():
            np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-5, err_msg=f"{name} beside {node.name}")


def test_an_idiom_in_a_loop_reads_what_the_last_trip_left():
    norm = "q = Mul(c, c) " + ROOT + "n = Div(c, s) z = Mul(n, g)"
    trip = f"t (int64 i, bool on, float[6, 16] c) => (bool go, float[6, 16] z) {{ go = Identity(on) {norm} }}"
    proto = model(f"trips = Constant<value_int = 3>() y = Loop<body = {trip}>(trips, , x)")
    proto.graph.initializer.extend(model(FORMS["rms by Mul"][0]).graph.initializer)
    session = ipusim.Session(proto, tiles=3)
    np.testing.assert_allclose(session.run({"x": X})["y"], onnxruntime_outputs(proto, {"x": X})["y"], rtol=1e-4)
    assert list(joined(session.profile)) == ["RMSNormalization"]


def test_the_summary_names_what_was_joined_and_its_nodes_can_still_be_named():
    proto = model(FORMS["attention"][0])
    summary = ipusim.estimate(proto, tiles=4, splits={"s": {"rows": 2}, "y": {"columns": 4}}).summary()
    assert [(row["name"], row["type"], row["joined"]) for row in summary["ops"]] == [("y", "Attention", [*"scpy"])]
    assert "joined into 1 Attention" in summary["notes"][0]
    assert {step.chips for step in ipusim.estimate(proto, tiles=4, ipus=2, pins={"?": 1}).steps} == {(1,)}
    parted = ipusim.estimate(proto, tiles=4, ipus=2, pins={"s": 0, "p": 1})
    assert "Attention" not in joined(parted)
    assert {step.chips for step in parted.steps} == {(0,), (0, 1), (1,)}


def test_a_pin_on_one_product_of_an_attention_does_not_move_the_other():
    proto = model(SCORES + "p = Softmax(s) v = Tanh(x) y = MatMul(p, v)")
    profile = ipusim.estimate(proto, tiles=4, ipus=2, pins={"s": 0, "v": 1})
    assert {step.chips for step in profile.steps if profile.operators[step.operator].name == "y"} == {(1,)}
