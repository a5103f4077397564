"""Collectives in tile graphs."""

import numpy as np
import pytest

import ipusim
from ipusim import ops
from support.chips import check_rules, text_model

REDUCTIONS = {"sum": np.sum, "product": np.prod, "max": np.max, "min": np.min, "and": np.all, "or": np.any}


def run(graph, **feeds):
    session = ipusim.Session(graph)
    outputs = session.run(feeds)
    check_rules(session, feeds, outputs)
    return outputs, session.profile


@pytest.mark.parametrize(("chips", "tiles"), [(1, 2), (2, 1), (3, 4)])
@pytest.mark.parametrize("operation", REDUCTIONS)
def test_collectives_give_what_numpy_does(chips, tiles, operation):
    values = np.random.default_rng(0).integers(-3, 4, (chips, 5, 6)).astype(np.int32)
    values = values > 0 if operation in ("and", "or") else values
    graph = ipusim.Graph(tiles=tiles, spread=True, tensor_parallel=chips)
    own = ops.shard(graph.input("x", values.shape, values.dtype))[0]
    graph.output("reduced", ops.all_reduce(own.transpose(), operation))
    graph.output("first", share := ops.reduce_scatter(own, operation, axis=1))
    graph.output("joined", ops.all_gather(share, axis=-1))
    graph.output("rows", ops.all_gather(own))
    outputs, _ = run(graph, x=values)
    expected = REDUCTIONS[operation](values, axis=0).astype(values.dtype)
    np.testing.assert_array_equal(outputs["reduced"], expected.T, strict=True)
    np.testing.assert_array_equal(outputs["first"], expected[:, : 6 // chips], strict=True)
    np.testing.assert_array_equal(outputs["joined"], expected, strict=True)
    np.testing.assert_array_equal(outputs["rows"], values.reshape(-1, 6), strict=True)


def test_a_chip_holds_only_its_shard_of_a_constant():
    x, first, second = (
        np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((4, 8), (8, 12), (12, 8))
    )
    graph = ipusim.Graph(tiles=3, spread=True, tensor_parallel=4)
    hidden = ops.matmul(graph.input("x", x.shape), ops.shard(graph.constant(first), axis=1))
    graph.output("y", ops.all_reduce(ops.matmul(hidden, ops.shard(graph.constant(second)))))
    outputs, profile = run(graph, x=x)
    np.testing.assert_allclose(outputs["y"], x @ first @ second, atol=1e-4)
    assert [chip["resident_bytes"] for chip in profile.summary()["chips"]] == [(first.nbytes + second.nbytes) // 4] * 4


def test_chips_loop_in_step_on_a_condition_that_they_agree_on():
    graph = ipusim.Graph(tiles=2, spread=True, tensor_parallel=2)
    x = ops.shard(graph.constant(np.array([1, 5], np.int32)))
    goes_on = ops.map(lambda x: x < 100, ops.all_reduce(x, "max"))
    with graph.record() as body:
        ops.map(lambda x: 2 * x, x, out=x)
        ops.map(lambda x: x < 100, ops.all_reduce(x, "max"), out=goes_on)
    graph.add(ipusim.RepeatWhile(goes_on, body))
    graph.output("x", ops.all_gather(x))
    assert ipusim.Session(graph).run()["x"].tolist() == [32, 160]


def test_chips_that_disagree_on_a_condition_are_an_error():
    graph = ipusim.Graph(tiles=2, spread=True, tensor_parallel=2)
    x = ops.shard(graph.constant(np.array([1, 5], np.int32)))
    with graph.record() as body:
        ops.map(lambda x: 2 * x, x, out=x)
    graph.add(ipusim.If(ops.map(lambda x: x < 3, x), body))
    graph.output("x", ops.all_gather(x))
    with pytest.raises(ipusim.Error, match="same path"):
        ipusim.Session(graph).run()


def test_misuse_is_named(register):
    graph = ipusim.Graph(tensor_parallel=4)
    x = graph.input("x", (6, 4))
    with pytest.raises(ipusim.Error, match=r"axis 0 .* is 6 long, so 4 chips cannot share it evenly"):
        ops.reduce_scatter(x)
    with pytest.raises(ipusim.Error, match="one of sum, product"):
        ops.all_reduce(x, "mean")
    with pytest.raises(ipusim.Error, match="which has none"):
        ops.gradients(ops.shard(x, axis=1), [x])
    register("Mine", domain="local")(lambda node, x: ops.all_reduce(x))
    model = text_model("g (float[4] x) => (float[4] y) { y = local.Mine(x) }")
    model.opset_import.add(domain="local", version=1)
    with pytest.raises(ipusim.Error, match="all_reduce is for tile graphs"):
        ipusim.estimate(model)


def test_a_branch_on_a_scattered_sum_is_refused():
    graph = ipusim.Graph(tiles=4, tensor_parallel=2)
    is_positive, y = ops.map(lambda x: x > 0, ops.reduce_scatter(graph.input("x", 2))), graph.variable(1)
    with graph.record() as body:
        ops.map(lambda y: y + 1, y, out=y)
    graph.add(ipusim.If(is_positive.reshape(()), body))
    graph.output("y", y)
    with pytest.raises(ipusim.Error, match="same path"):
        ipusim.estimate(graph)
