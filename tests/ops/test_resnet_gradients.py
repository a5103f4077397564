"""The backward pass of a whole network, on every tile."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import ipusim
from ipusim.examples import load_example

# Relu and MaxPool have kinks, so the step must be far smaller than float32 could resolve.
STEP = 1e-8


def in_float64(model, fed):
    """Converts a model in place, makes inputs of these weights, and returns their values."""
    graph, values = model.graph, {}
    for tensor in graph.initializer:
        value = numpy_helper.to_array(tensor).astype(np.float64)
        tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))
        if tensor.name in fed:
            values[tensor.name] = value
            graph.input.append(helper.make_tensor_value_info(tensor.name, TensorProto.DOUBLE, value.shape))
    for info in (*graph.input, *graph.output):
        info.type.tensor_type.elem_type = TensorProto.DOUBLE
    return values


@pytest.mark.thorough
def test_resnet50_gradients_match_a_directional_difference():
    model, random = load_example("resnet50"), np.random.default_rng(0)
    layers = ("conv1", "layer2.0.conv2", "layer3.0.downsample.0", "layer3.2.bn2", "layer4.2.conv3", "fc")
    names = ["image", *(f"{layer}.weight" for layer in layers)]
    image, dy = (random.standard_normal(shape).astype(np.float32) for shape in ((1, 3, 224, 224), (1, 1000)))

    gradients = ipusim.Session(model, gradients=names).run({"image": image, "logits.grad": dy})

    feeds = in_float64(model, names) | {"image": image.astype(np.float64)}
    exact = ipusim.Session(model, tiles=16, allow_oom=True)
    logits = exact.run(feeds)["logits"]
    for name in names:
        gradient = gradients[f"{name}.grad"]
        direction = random.standard_normal(gradient.shape)
        moved = exact.run(feeds | {name: feeds[name] + STEP * direction})["logits"]
        # The product with a random direction is about as large as the gradient's norm.
        error = np.vdot(gradient, direction) - np.vdot(moved - logits, dy) / STEP
        assert abs(error) < 2e-3 * np.linalg.norm(gradient), name
