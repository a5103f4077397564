"""If, Loop, Scan, sequences and a model's own functions, against onnxruntime."""

import numpy as np
import onnx.parser
import pytest

import ipusim
from support.nodes import assert_gradients_match_differences, assert_matches_onnxruntime


def parse(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> {text}')


X = np.array([0.5, -1.5, 2], np.float32)

IF = """
g (float[3] x, float[3] w) => (float[3] y) {
    total = ReduceSum <keepdims = 0> (x)
    zero = Constant <value = float {0}> ()
    positive = Greater(total, zero)
    y = If(positive) <
        then_branch = t () => (float[3] a) { p = Mul(x, w) a = Sin(p) },
        else_branch = e () => (float[3] b) { b = Neg(x) }>
}"""


@pytest.mark.parametrize("sign", [1, -1])
def test_an_if_takes_the_branch_that_the_data_chooses(sign):
    assert_matches_onnxruntime(parse(IF), {"x": sign * X, "w": X})
    feeds = {"x": sign * X.astype(float), "w": X.astype(float)}
    assert_gradients_match_differences(parse(IF.replace("float", "double")), feeds)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_if_on_one_tile_where_its_flag_could_overwrite_the_condition(sign):
    assert_matches_onnxruntime(parse(IF), {"x": sign * X, "w": X}, tiles=1, fuse=False)


def test_an_if_does_not_round_a_result_that_either_branch_keeps_in_float32():
    model = parse("""
    g (bool c, float[2] x, int64[2] n) => (float[2] y) {
        y = If(c) <then_branch = t () => (float[2] a) { a = Neg(x) },
            else_branch = e () => (float[2] b) { b = Cast <to = 1> (n) }>
    }""")
    feeds = {"c": np.array(False), "x": X[:2], "n": np.array([2049, 100_001])}
    assert_matches_onnxruntime(model, feeds, precision="float16")


def test_an_estimate_takes_the_costlier_branch_and_says_so():
    session, estimate = ipusim.Session(parse(IF)), ipusim.estimate(parse(IF)).summary()
    session.run({"x": X, "w": X})
    assert session.profile.summary() == estimate | {"exact": True}
    session.run({"x": -X, "w": X})
    assert session.profile.cycles.total < estimate["cycles"]["total"]
    assert not estimate["exact"]


def loop(limit, condition, *, scanned=False):
    return parse(f"""
    g (float[3] x, int64 n) => (float[3] y {", float[N, 3] all" * scanned})
    <int64 many = {{20}}, int64 none = {{0}}, bool yes = {{1}}, float top = {{100}}> {{
        y {", all" * scanned} = Loop({limit}, {condition}, x) <body =
            b (int64 i, bool c, float[3] v) => (bool again, float[3] next {", float[3] row" * scanned}) {{
                step = Cast <to = 1> (i)
                grown = Add(v, x)
                next = Add(grown, step)
                largest = ReduceMax <keepdims = 0> (next)
                again = {"Less(largest, top)" if condition == "yes" else "Identity(c)"}
                row = Neg(v)
            }}>
    }}""")


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize(
    ("limit", "condition"), [("many", '""'), ("n", '""'), ("n", "yes"), ('""', "yes"), ("none", '""')]
)
def test_loops_of_every_kind(limit, condition, scanned):
    model, feeds = loop(limit, condition, scanned=scanned), {"x": X, "n": np.array(7)}
    if limit == "none" and scanned:
        assert ipusim.Session(model).run(feeds)["all"].shape == (0, 3)
    else:
        assert_matches_onnxruntime(model, feeds)


def test_a_counted_loop_is_scheduled_once_and_estimated_exactly():
    profile = ipusim.estimate(loop("many", '""'))
    assert profile.exact
    assert max(step.trips for step in profile.steps) == 20
    assert len(profile.steps) < 5


def test_a_gradient_passes_through_a_counted_loop_and_is_refused_through_an_open_one():
    feeds = {"x": X, "n": np.array(7)}
    assert ipusim.Session(loop("many", '""'), gradients=["x"]).run(feeds)["x.grad"].tolist() == [21, 21, 21]
    with pytest.raises(ipusim.Error, match="passes through Loop node y, which has none"):
        ipusim.estimate(loop('""', "yes"), gradients=["x"])


def test_scan_with_axes_and_directions():
    model = parse("""
    g (float[3] s, float[3, 4] x) => (float[3] last, float[3, 4] all) {
        last, all = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[3] h, float[3] v) => (float[3] next, float[3] out) {
                p = Mul(h, v) next = Tanh(p) out = Neg(p)
            }>
    }""")
    assert_matches_onnxruntime(model, {"s": X, "x": np.arange(12, dtype=np.float32).reshape(3, 4)})


def test_sequences_inside_a_model():
    model = parse("""
    g (float[5] x) => (float[N] y, int64 n) <int64 two = {2}, int64 first = {0}, int64 last = {-1}> {
        parts = SplitToSequence(x, two)
        tail = SequenceAt(parts, last)
        longer = SequenceInsert(parts, tail, first)
        shorter = SequenceErase(longer)
        negated = SequenceMap(shorter) <body = b (float[M] v) => (float[M] w) { w = Neg(v) }>
        y = ConcatFromSequence <axis = 0> (negated)
        n = SequenceLength(longer)
    }""")
    assert_matches_onnxruntime(model, {"x": np.arange(5, dtype=np.float32)})


FUNCTIONS = """
g (float[3] x) => (float[3] y) { [first] h = local.Leaky <slope = 0.5> (x) [second] y = local.Leaky(h) }
<domain: "local", opset_import: ["": 21]>
Leaky <slope: float = 0.125> (v) => (w) { [act] w = LeakyRelu <alpha: float = @slope> (v) }
"""


def test_local_functions_take_attributes_and_name_their_rows():
    model = parse(FUNCTIONS)
    assert ipusim.Session(model).run({"x": X})["y"].tolist() == [0.5, -1.5 * 0.5 * 0.125, 2]
    assert [row["name"] for row in ipusim.estimate(model).summary()["ops"]] == ["first/act", "second/act"]


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(ipusim.Error, match="nested more than 40 deep"):
        ipusim.estimate(parse(FUNCTIONS.replace("LeakyRelu <alpha: float = @slope>", "local.Leaky")))


@pytest.mark.parametrize("gradients", [[], ["x"]])
@pytest.mark.parametrize(
    ("kind", "value", "node"),
    [
        ("bool", True, "If(choice) <then_branch = t () => (a) { TWICE }, else_branch = e () => (b) { b = Neg(x) }>"),
        ("int64", 1, 'Loop(choice, "", x) <body = b (i, c, x) => (c, a) { TWICE }>'),
    ],
    ids=["If", "Loop"],
)
def test_an_estimate_asks_for_the_input_that_would_settle_a_shape(kind, value, node, gradients):
    node = node.replace("TWICE", "a = Concat<axis = 0>(x, x)")
    model = parse(f"g (float[3] x, {kind}[1] choice) => (float[?] y) {{ y = {node} }}")
    with pytest.raises(ipusim.Error, match="the input choice; give that input"):
        ipusim.estimate(model, gradients=gradients, tiles=2)
    session = ipusim.Session(model, gradients=gradients, tiles=2)
    estimate = session.estimate({"choice": [value]})
    assert session.run({"x": X, "choice": [value]})["y"].shape == (6,)
    assert session.profile.cycles == estimate.cycles
