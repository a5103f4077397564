"""Models as PyTorch's two exporters write them. scripts/export_test_models.py makes the files."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import ipusim
from support.models import onnxruntime_outputs

FOLDER = Path(__file__).parent / "data" / "pytorch"
VOCABULARY = 67
STEP = 1e-3


def normal(random, *shape):
    return random.standard_normal(shape).astype(np.float32)


def text(random, batch, tokens, past=0):
    """Rows after the first are padded on the left, as for generation, so their first tokens attend to nothing."""
    mask = np.arange(past + tokens) >= np.arange(batch)[:, None]
    return {"input_ids": random.integers(VOCABULARY, size=(batch, tokens)), "attention_mask": mask.astype(np.int64)}


def cached_text(random, batch, tokens, past):
    names = (f"past.{layer}.{part}" for layer in range(2) for part in ("key", "value"))
    return text(random, batch, tokens, past) | {name: normal(random, batch, 2, past, 8) for name in names}


def image_and_sequence(random, batch, tokens):
    return {"image": normal(random, batch, 3, 16, 12), "sequence": normal(random, batch, tokens, 6)}


# What makes each model's inputs, and two sets of dimensions other than those that it was exported with.
MODELS = {
    "llama": (cached_text, (1, 1, 9), (2, 7, 0)),
    "gpt2": (text, (1, 3), (2, 13)),
    "vit": (lambda random, batch: {"pixel_values": normal(random, batch, 3, 16, 16)}, (1,), (3,)),
    "mobilenet": (lambda random, *sizes: {"image": normal(random, sizes[0], 3, *sizes[1:])}, (1, 32, 32), (3, 17, 23)),
    "lstm_unet": (image_and_sequence, (1, 2), (3, 7)),
}

each_model = pytest.mark.parametrize("name", MODELS)
each_exporter = pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])


def load(name, exporter):
    return onnx.load(FOLDER / f"{name}_{exporter}.onnx")


def feeds_of(name):
    make, *dimensions = MODELS[name]
    return [make(np.random.default_rng(0), *sizes) for sizes in dimensions]


def assert_close(outputs, expected, tolerance):
    assert list(outputs) == list(expected)
    for name, value in expected.items():
        assert (outputs[name].shape, outputs[name].dtype) == (value.shape, value.dtype), name
        assert np.abs(outputs[name] - value).max() < tolerance * np.abs(value).max(), name


@each_model
@each_exporter
@pytest.mark.parametrize(
    "options", [{}, pytest.param({"tiles": 5, "spread": True}, marks=pytest.mark.thorough)], ids=["chip", "spread"]
)
def test_outputs_match_onnxruntime(name, exporter, options):
    model = load(name, exporter)
    session = ipusim.Session(model, **options)
    for feeds in feeds_of(name):
        assert_close(session.run(feeds), onnxruntime_outputs(model, feeds), 1e-4)


@each_model
@each_exporter
@pytest.mark.thorough
def test_half_precision_stays_close(name, exporter):
    model, feeds = load(name, exporter), feeds_of(name)[-1]
    assert_close(ipusim.Session(model, precision="float16").run(feeds), onnxruntime_outputs(model, feeds), 0.02)


def onnxruntime_with_fed(model, weights):
    """A session in which these initializers can be fed."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.graph.input.extend(helper.make_tensor_value_info(n, TensorProto.FLOAT, x.shape) for n, x in weights.items())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(copy.SerializeToString(), options, providers=["CPUExecutionProvider"])


# Differences in float32 need a long step, which crosses some of the kinks of Relu, Clip and HardSwish.
@pytest.mark.parametrize(("name", "tolerance"), [("llama", 0.01), ("vit", 0.01), ("mobilenet", 0.05)])
@each_exporter
def test_the_gradient_of_every_weight_matches_a_directional_difference(name, tolerance, exporter):
    model, feeds, random = load(name, exporter), feeds_of(name)[-1], np.random.default_rng(0)
    floats = (tensor for tensor in model.graph.initializer if tensor.data_type == TensorProto.FLOAT and tensor.dims)
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in floats}
    seeds = {f"{output}.grad": normal(random, *y.shape) for output, y in onnxruntime_outputs(model, feeds).items()}
    if "attention_mask" in feeds:
        # At padding, a mask of the lowest float rounds the scores away: differences miss what the gradient sees.
        for dy in seeds.values():
            dy[1:, ..., 0, :] = 0

    results = ipusim.Session(model, gradients=weights).run(feeds | seeds)

    oracle = onnxruntime_with_fed(model, weights)

    def loss(moved):
        outputs = oracle.run(None, feeds | moved)
        return sum(np.vdot(y.astype(np.float64), dy) for y, dy in zip(outputs, seeds.values(), strict=True))

    # The product with a random direction is about as large as the gradient's norm. That of a key's bias is zero.
    norms = {weight: np.linalg.norm(results[f"{weight}.grad"]) for weight in weights}
    for weight, value in weights.items():
        direction = normal(random, *value.shape)
        slope = (loss({weight: value + STEP * direction}) - loss({weight: value - STEP * direction})) / (2 * STEP)
        error = np.vdot(results[f"{weight}.grad"], direction) - slope
        assert abs(error) < tolerance * norms[weight] + 1e-4 * max(norms.values()), weight
