"""Sessions: when they compile, what they check, and what estimates read."""

import numpy as np
import onnx
import pytest
from onnx import helper

import ipusim
import ipusim.backend
from support.nodes import Constant, model_of, one_node


def parse(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')


class Compilations:
    def __init__(self):
        self.count = 0

    def __call__(self, task, done, total):
        self.count += task == "Deriving exchanges" and done == total


def test_a_session_compiles_again_only_for_a_new_shape_or_a_new_deciding_value():
    model = parse("g (float[N, 6] x, int64[2] s) => (float[A, B] y) { d = Add(s, s) r = Reshape(x, d) y = Neg(r) }")
    session = ipusim.Session(model, tiles=4, progress=(compilations := Compilations()))
    for rows, fill, half, expected in [(4, 1, [1, 6], 1), (4, 2, [1, 6], 1), (4, 2, [2, 3], 2), (8, 3, [2, 6], 3)]:
        y = session.run({"x": np.full((rows, 6), fill, np.float32), "s": np.array(half)})["y"]
        np.testing.assert_array_equal(y, np.full(2 * np.array(half), -fill))
        assert compilations.count == expected
    with pytest.raises(ipusim.Error, match="depends on the value of the input s"):
        ipusim.estimate(model, dims={"N": 4})


def test_an_estimate_reads_no_weights(tmp_path):
    feeds = {"x": np.ones((2, 64), np.float32)}
    nodes = [helper.make_node("Neg", ["w"], ["v"]), helper.make_node("MatMul", ["x", "v"], ["y"])]
    model = model_of(nodes, feeds, constants={"w": np.ones((64, 64), np.float32)})
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    session = ipusim.Session(tmp_path / "m.onnx")
    assert (session.run(feeds)["y"] == -64).all()
    (tmp_path / "weights").unlink()

    profile = ipusim.estimate(tmp_path / "m.onnx")

    assert profile.summary() == session.profile.summary()
    assert [row["type"] for row in profile.summary()["ops"]] == ["MatMul"]
    assert profile.memory.resident_bytes.sum() == 64 * 64 * 4
    with pytest.raises(ipusim.Error, match="weights is missing"):
        ipusim.Session(tmp_path / "m.onnx").run(feeds)


def test_all_unsupported_operators_are_listed_at_once():
    model = parse(
        "g (float[2] x) => (float[2] y) { a = Foo(x) b = Foo(a) c = acme.Bar(b) y = MeanVarianceNormalization(c) }",
        opset=8,
    )
    with pytest.raises(ipusim.Error) as caught:
        ipusim.Session(model)
    assert all(
        part in str(caught.value)
        for part in ("Foo: node a and 1 more", "acme.Bar", "MeanVarianceNormalization (not in opset 8)")
    )


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (one_node("Add", np.ones(2, np.float32), np.ones(2)), "one type, but are float32 and float64"),
        (one_node("Sqrt", np.ones(2, np.int32)), "input X cannot be int32"),
        (one_node("Relu", np.ones(2), alpha=1.0), "no attribute alpha"),
        (one_node("Softmax", np.ones(2), axis=0.5), "axis must be INT, not FLOAT"),
        (one_node("Concat", np.ones(2)), "attribute axis is missing"),
        ((parse("g (float[3] x) => (int64[3] y) { y = Exp(x) }"), {}), "declared as int64, but its node gives float32"),
        (one_node("MatMul", np.ones(2)), "at least 2 input"),
        (one_node("Reshape", np.ones(6), Constant([4])), r"Reshape node node: cannot reshape \(6,\)"),
    ],
)
def test_a_malformed_node_is_named(case, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.estimate(case[0])


def test_a_model_that_does_not_fit_is_refused_and_still_has_a_profile():
    model, feeds = one_node("Neg", np.ones(200_000, np.float32))
    session = ipusim.Session(model, tiles=1)
    with pytest.raises(ipusim.DoesNotFitError, match=r"tile 0 needs 80\d,\d+ bytes"):
        session.run(feeds)
    assert session.profile.summary()["memory"]["fits"] is False
    assert (ipusim.Session(model, tiles=1, allow_oom=True).run(feeds)["y"] == -1).all()


def test_outputs_share_no_memory_with_inputs_or_with_the_next_run():
    model, feeds = one_node("Identity", np.ones(4, np.float32))
    session = ipusim.Session(model)
    session.run(feeds)["y"][:] = 7
    assert session.run(feeds)["y"].tolist() == feeds["x0"].tolist() == [1, 1, 1, 1]


def test_the_backend_api_runs_models_and_nodes():
    x = np.array([-1, 2], np.float32)
    assert ipusim.backend.run_node(helper.make_node("Relu", ["x"], ["y"]), [x])["y"].tolist() == [0, 2]
    assert ipusim.backend.run_model(one_node("Neg", x)[0], x, tiles=2)[0].tolist() == [1, -2]
    assert ipusim.backend.supports_device("CPU")
    assert not ipusim.backend.supports_device("CUDA")
