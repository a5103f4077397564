import numpy as np
import onnx
import pytest

from support.models import LIGHT, minilm, minilm_inputs, onnxruntime_outputs, with_random_weights


def test_all_nine_light_networks_are_found():
    assert sum(path.is_file() for path in LIGHT.values()) == 9


# The other three hold hundreds of megabytes in fully connected layers, which makes them slow to load.
@pytest.mark.parametrize("name", sorted(set(LIGHT) - {"alexnet", "vgg19", "zfnet512"}))
def test_random_weights_give_moderate_logits_that_depend_on_the_input(name):
    model = with_random_weights(LIGHT[name])
    onnx.checker.check_model(model)
    assert not {"ConstantOfShape", "Softmax"} & {node.op_type for node in model.graph.node}
    (image,), (logits,) = model.graph.input, model.graph.output
    images = np.random.default_rng(0).standard_normal((2, 1, 3, 224, 224), np.float32)
    first, second = (onnxruntime_outputs(model, {image.name: x})[logits.name] for x in images)
    largest = np.abs(first).max()
    assert 0.1 < largest < 50
    assert np.abs(first - second).max() > 0.02 * largest


def test_minilm_runs_on_padded_sentences():
    inputs = minilm_inputs(4, 16)
    lengths = inputs["attention_mask"].sum(axis=1)
    assert lengths[0] == 16 > lengths[1:].max()
    np.testing.assert_array_equal(inputs["input_ids"] != 0, inputs["attention_mask"])
    states = onnxruntime_outputs(minilm(), inputs)["last_hidden_state"]
    assert states.shape == (4, 16, 384)
    assert np.isfinite(states).all()
