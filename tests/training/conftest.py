import numpy as np
import onnx
import pytest


@pytest.fixture
def make_model():
    """A graph in ONNX's text format, with arrays as its initializers."""

    def make(graph, **arrays):
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18, "local": 1]> {graph}')
        for name, array in arrays.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        return model

    return make


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda *shape: random.standard_normal(shape, np.float32)


@pytest.fixture
def initial(normal):
    return {"w1": normal(7, 40) / 3, "b1": normal(40), "w2": normal(40, 5) / 6}


@pytest.fixture
def mlp(make_model, initial):
    graph = "g (float[n, 7] x) => (float[n, 5] y) { a = Gemm(x, w1, b1) h = Tanh(a) y = MatMul(h, w2) }"
    return make_model(graph, **initial)


@pytest.fixture
def batch(normal):
    random = np.random.default_rng(1)
    return lambda size=6: ({"x": normal(size, 7)}, random.integers(5, size=size))
