"""Users' lowerings that work on the tile graph itself."""

import numpy as np
import pytest

import ipusim
from ipusim import expr, ops
from support.chips import text_model

X = np.random.default_rng(0).standard_normal((4, 6), np.float32)


def on_last_tile(node, x):
    y = ops.map(lambda x: expr.tanh(x) * x, x)
    copy = x.graph.variable(x.shape, x.dtype)
    x.graph.set_tile_mapping(copy, x.graph.target.tiles - 1)
    x.graph.add(ipusim.Copy(y, copy))
    return ops.add(y, ops.scale(copy, 0.0))


@ops.with_gradient(lambda dy, y, x: [ops.map(lambda dy, x: 3 * dy * x * x, dy, x)])
def cubed_by_vertices(x):
    y, compute_set = x.graph.variable(x.shape, x.dtype), x.graph.compute_set("cube")
    x.graph.map_blocked(y, (2, 1))
    compute_set.add_vertices(ipusim.Vertex(lambda row: row**3, 1000), x, out=y)
    x.graph.add(ipusim.Execute(compute_set))
    return y


def cube(node, x):
    return cubed_by_vertices(x)


@pytest.fixture(autouse=True)
def operators(register):
    for name, lowering in {
        "OnLastTile": on_last_tile,
        "Cube": cube,
        "Saving": saving,
        "OnSecondTile": on_second_tile,
    }.items():
        register(name, domain="opaque")(lowering)


def model_of(operator):
    model = text_model(f"g (float[4, 6] x) => (float[4, 6] y) {{ a = Sin(x) b = opaque.{operator}(a) y = Neg(b) }}")
    model.opset_import.add(domain="opaque", version=1)
    return model


@pytest.mark.parametrize("tiles", [2, 5])
def test_vertices_are_one_op_that_keeps_its_cycles_and_its_gradient(tiles):
    session = ipusim.Session(model_of("Cube"), tiles=tiles, gradients=["x"])
    outputs = session.run({"x": X})
    np.testing.assert_allclose(outputs["y"], -(np.sin(X) ** 3), atol=1e-6)
    np.testing.assert_allclose(outputs["x.grad"], -3 * np.sin(X) ** 2 * np.cos(X), atol=1e-5)
    assert sum(line.endswith("# b (Cube)") for line in session.operator_graph()) == 1
    (step,) = (step for step in session.profile.steps if step.name == "cube")
    assert np.flatnonzero(step.compute_cycles >= 2000).tolist() == [0, 1]


def test_a_mapping_that_a_lowering_sets_is_kept():
    session = ipusim.Session(model_of("OnLastTile"), tiles=3, fuse=False)
    np.testing.assert_allclose(session.run({"x": X})["y"], -np.tanh(np.sin(X)) * np.sin(X), atol=1e-6)
    assert any(step.received_bytes[2] == X.nbytes for step in session.profile.steps)


def saving(node, x):
    square = ops.map(lambda x: x * x, x)

    @ops.with_gradient(lambda dy, y, x: [ops.map(lambda dy, cube: dy * cube, dy, cubed_by_vertices(square))])
    def unchanged(x):
        return x

    return unchanged(x)


def test_a_rule_may_keep_a_tensor_of_its_lowering_and_add_vertices():
    outputs = ipusim.Session(model_of("Saving"), tiles=2, gradients=["x"]).run({"x": X})
    np.testing.assert_allclose(outputs["x.grad"], -(np.sin(X) ** 6) * np.cos(X), atol=1e-5)


def on_second_tile(node, x):
    x.graph.set_tile_mapping(x, 1)
    return x


def test_a_constant_with_a_mapping_may_decide_a_shape():
    text = "g (float[4, 6] x) => (float[8, 3] y) { s = opaque.OnSecondTile(shape) y = Reshape(x, s) }"
    model = text_model(text, shape=np.array([8, 3]))
    model.opset_import.add(domain="opaque", version=1)
    np.testing.assert_array_equal(ipusim.Session(model, tiles=4).run({"x": X})["y"], X.reshape(8, 3))
