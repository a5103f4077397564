"""Random operators: their distributions, and when draws repeat."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import ipusim
from support.nodes import Constant, assert_gradients_match_differences, model_of, one_node, run_model

ONES = np.ones((100, 201), np.float32)
DROPOUT = one_node("Dropout", ONES, Constant(0.25, np.float32), Constant(True), outputs=2)


def drawn(*arguments, **attributes):
    return run_model(*one_node(*arguments, **attributes))["y"]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_uniform_and_normal_draws_have_their_distributions(dtype):
    uniform = drawn("RandomUniformLike", ONES.astype(dtype), low=-1.0, high=3.0)
    normal = drawn("RandomNormalLike", ONES.astype(dtype), mean=2.0, scale=3.0)
    assert uniform.dtype == normal.dtype == dtype
    assert -1 <= uniform.min() < uniform.max() <= 3
    np.testing.assert_allclose(np.quantile(uniform, [0.1, 0.5, 0.9]), [-0.6, 1, 2.6], atol=0.05)
    np.testing.assert_allclose(np.quantile(normal, [0.0228, 0.1587, 0.5, 0.9772]), [-4, -1, 2, 8], atol=0.2)
    for y in (uniform, normal, uniform.T, normal.T):
        assert abs(np.corrcoef(y[1:].ravel(), y[:-1].ravel())[0, 1]) < 0.03


def test_bernoulli_and_multinomial_follow_their_chances():
    chances = np.array([0, 0.1, 0.9, 1], np.float32)
    np.testing.assert_allclose(drawn("Bernoulli", np.tile(chances, (5000, 1))).mean(0), chances, atol=0.02)
    logits = np.array([[0, np.log(3), -np.inf], [50, 50, 50]], np.float32)
    shares = [np.bincount(row, minlength=3) / 5000 for row in drawn("Multinomial", logits, sample_size=5000)]
    np.testing.assert_allclose(shares, [[0.25, 0.75, 0], [1 / 3] * 3], atol=0.025)


def test_dropout_scales_what_it_keeps():
    y, mask = run_model(*DROPOUT).values()
    assert mask.mean() == pytest.approx(0.75, abs=0.01)
    np.testing.assert_allclose(y, mask / 0.75)


def test_a_gradient_passes_through_dropout_and_beside_noise():
    x = np.linspace(1, 2, 20)
    assert_gradients_match_differences(*one_node("Dropout", x, Constant(0.25), Constant(True)))
    nodes = [helper.make_node("RandomNormalLike", ["x"], ["noise"]), helper.make_node("Mul", ["x", "noise"], ["y"])]
    assert_gradients_match_differences(model_of(nodes, {"x": x}), {"x": x})


@pytest.mark.parametrize("case", [DROPOUT, one_node("RandomNormal", shape=[7, 11, 13])])
def test_draws_do_not_depend_on_tiles(case):
    first, *others = (ipusim.Session(case[0], tiles=tiles, spread=True).run(case[1]) for tiles in (1, 7, None))
    np.testing.assert_equal(others, [first] * 2)


@pytest.mark.parametrize(
    "case", [one_node("RandomUniform", shape=[9]), one_node("Bernoulli", Constant(ONES[0] / 2), seed=1.0)]
)
def test_each_run_draws_afresh_and_a_new_session_repeats_them(case):
    def two_runs(seed):
        session = ipusim.Session(case[0], tiles=2, seed=seed)
        return [session.run({})["y"].tolist() for _ in range(2)]

    first, second = two_runs(0)
    assert first != second
    assert two_runs(0) == [first, second]
    assert two_runs(1)[0] not in (first, second)


@pytest.mark.parametrize(("seeds", "alike"), [((None, None), False), ((1.0, 2.0), False), ((1.0, 1.0), True)])
def test_two_nodes_draw_alike_only_with_one_seed(seeds, alike):
    pairs = zip("ab", seeds, strict=True)
    nodes = [helper.make_node("RandomUniform", [], [name], shape=[4], seed=seed) for name, seed in pairs]
    a, b = run_model(model_of(nodes, {}, "ab"), {}).values()
    assert np.array_equal(a, b) == alike


@pytest.mark.parametrize("trips", [2, 9])
def test_each_trip_of_a_loop_draws_what_a_run_would(trips):
    draw = helper.make_node("RandomUniform", [], ["noise"], shape=[3])
    types = {"i": TensorProto.INT64, "go": TensorProto.BOOL, "sum": TensorProto.FLOAT}
    body = helper.make_graph(
        [draw, helper.make_node("Add", ["sum", "noise"], ["next"])],
        "body",
        [helper.make_tensor_value_info(name, kind, None) for name, kind in types.items()],
        [helper.make_empty_tensor_value_info(name) for name in ("go", "next")],
    )
    looped, feeds = one_node("Loop", Constant(trips), None, np.zeros(3, np.float32), body=body)
    session = ipusim.Session(model_of([draw], {}, ["noise"]), tiles=1)
    expected = sum(session.run({})["noise"] for _ in range(trips))
    np.testing.assert_allclose(ipusim.Session(looped, tiles=3).run(feeds)["y"], expected, rtol=1e-6)


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalars_and_empty_tensors(shape):
    assert drawn("RandomNormalLike", np.ones(shape, np.float32)).shape == shape


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (one_node("Dropout", ONES, Constant(1, np.float32), Constant(True)), "ratio is 1.0"),
        (one_node("RandomUniformLike", np.ones(2, np.int32)), "not int32"),
        (one_node("RandomUniform", shape=[-1]), "negative size"),
        (one_node("Multinomial", ONES[0]), r"\(batch, classes\)"),
    ],
)
def test_bad_nodes_are_named(case, message):
    with pytest.raises(ipusim.Error, match=message):
        run_model(*case)
