import math

import numpy as np
import onnx
import pytest

from ipusim.errors import Error
from ipusim.examples import load_example
from support.models import onnxruntime_outputs

BATCH = 2
MILLIONS_OF_WEIGHTS = {"logsumexp": 0.0, "mlp": 0.5, "resnet50": 25.6, "bert": 109.5}


def shape(value):
    first, *rest = value.type.tensor_type.shape.dim
    assert first.dim_param == "batch"
    return (BATCH, *(dim.dim_value for dim in rest))


def random_input(value, random):
    if value.type.tensor_type.elem_type == onnx.TensorProto.INT64:
        return random.integers(0, 2, shape(value))
    return random.standard_normal(shape(value), np.float32)


@pytest.mark.parametrize("name", MILLIONS_OF_WEIGHTS)
def test_an_example_is_valid_and_its_values_suit_float16(name):
    model = load_example(name)
    graph = model.graph
    onnx.checker.check_model(model)
    assert len({node.name for node in graph.node}) == len(graph.node)
    assert round(sum(math.prod(tensor.dims) for tensor in graph.initializer) / 1e6, 1) == MILLIONS_OF_WEIGHTS[name]

    shapes = {output.name: shape(output) for output in graph.output}
    products = {node.output[0] for node in graph.node if node.op_type in {"Conv", "Gemm", "MatMul"}} - set(shapes)
    graph.output.extend(onnx.ValueInfoProto(name=product) for product in products)
    random = np.random.default_rng(0)
    values = onnxruntime_outputs(model, {value.name: random_input(value, random) for value in graph.input})

    for output, expected in shapes.items():
        assert values[output].shape == expected
        assert not np.allclose(values[output][0], values[output][1], rtol=1e-4)
    for value_name, value in values.items():
        assert 0.1 < np.abs(value).max() < 100, value_name


def test_llama_has_its_published_number_of_weights_and_holds_none():
    model = load_example("llama_7b")
    onnx.checker.check_model(model, full_check=True)
    shapes = (onnx.numpy_helper.to_array(each) for each in model.graph.initializer if "weight_shape" in each.name)
    assert sum(math.prod(shape.tolist()) for shape in shapes) == 6_738_415_616
    assert model.ByteSize() < 1e6


def test_the_seed_decides_the_weights():
    assert load_example("mlp") == load_example("mlp", seed=0) != load_example("mlp", seed=1)


def test_an_unknown_name_lists_the_examples():
    with pytest.raises(Error, match=r"'resnet'.*logsumexp, mlp, resnet50, bert"):
        load_example("resnet")


def test_a_negative_seed_is_refused():
    with pytest.raises(Error, match="seed is -1"):
        load_example("mlp", seed=-1)
