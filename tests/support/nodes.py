"""Small ONNX models, their oracles, and checks of their values and gradients."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import ipusim
from support.models import onnxruntime_outputs
from support.running import graph_of, run_by_the_rules


def model_of(nodes, feeds, outputs=("y",), constants=None, opset=21, functions=()):
    """A model with inputs like `feeds`. Its outputs have their inferred types."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()],
    )
    imports = [helper.make_opsetid(domain, 1) for domain in sorted({node.domain for node in nodes} - {""})]
    imports.append(helper.make_opsetid("", opset))
    model = helper.make_model(graph, opset_imports=imports, ir_version=10, functions=functions)
    return onnx.shape_inference.infer_shapes(model)


class Constant:
    """Marks an input of `one_node` as an initializer."""

    def __init__(self, value, dtype=None):
        self.value = np.asarray(value, dtype)


def one_node(op_type, *inputs, outputs=1, opset=21, domain="", **attributes):
    """A model of one node, and its feeds. An input is an array (fed as x0, x1, ...), a Constant, or None."""
    names = ["" if value is None else f"x{number}" for number, value in enumerate(inputs)]
    given = {name: value for name, value in zip(names, inputs, strict=True) if name}
    feeds = {name: np.asarray(value) for name, value in given.items() if not isinstance(value, Constant)}
    constants = {name: value.value for name, value in given.items() if isinstance(value, Constant)}
    results = ["y"] if outputs == 1 else [f"y{number}" for number in range(outputs)]
    node = helper.make_node(op_type, names, results, name="node", domain=domain, **attributes)
    return model_of([node], feeds, results, constants, opset), feeds


def run_model(model, feeds, **options):
    """The outputs on 3 tiles with `spread`, unless told otherwise, checked against the rules of the machine."""
    graph = graph_of(model, feeds, **{"tiles": 3, "spread": True, **options})
    return run_by_the_rules(graph, feeds)[0]


def assert_matches_onnxruntime(model, feeds, rtol=1e-4, atol=1e-5, **options):
    expected, outputs = onnxruntime_outputs(model, feeds), run_model(model, feeds, **options)
    assert list(outputs) == list(expected)
    for name, value in outputs.items():
        assert (value.shape, value.dtype) == (expected[name].shape, expected[name].dtype), name
        np.testing.assert_allclose(value, expected[name], rtol=rtol, atol=atol, err_msg=name)


def assert_gradients_match_differences(model, feeds, names=None, step=1e-6, rtol=1e-5, **options):
    """Checks the gradient for each float64 input against central differences, along random directions."""
    options = {"tiles": 3, "spread": True, **options}
    names = names or [name for name, value in feeds.items() if value.dtype == np.float64]
    assert names
    random = np.random.default_rng(0)

    def forward(values):
        session.close()  # random operators then start again from their first draw
        return session.run(values)

    session = ipusim.Session(model, **options)
    seeds = {f"{n}.grad": random.standard_normal(y.shape) for n, y in forward(feeds).items() if y.dtype == np.float64}
    graph = graph_of(model, feeds, gradients=names, **options)
    gradients = run_by_the_rules(graph, feeds | seeds)[0]

    def loss(values):
        return sum(float((y * seeds[f"{n}.grad"]).sum()) for n, y in forward(values).items() if f"{n}.grad" in seeds)

    for name in names:
        gradient = gradients[f"{name}.grad"]
        assert (gradient.shape, gradient.dtype) == (feeds[name].shape, np.float64)
        for _ in range(2):
            direction = random.standard_normal(gradient.shape)
            above, below = (loss(feeds | {name: np.asarray(feeds[name] + sign * step * direction)}) for sign in (1, -1))
            slope = (above - below) / (2 * step)
            np.testing.assert_allclose((gradient * direction).sum(), slope, rtol=rtol, atol=rtol / 10, err_msg=name)
