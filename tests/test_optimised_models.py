"""Whole models as onnxruntime's optimisers and quantiser leave them, against onnxruntime."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.linalg import norm

import ipusim
from support.contrib import normal
from support.models import distilbert, distilbert_inputs, minilm, minilm_inputs, onnxruntime_outputs
from support.onnxruntime_tools import (
    dynamic_quantiser,
    graph_optimiser,
    rewritten,
    static_quantiser,
    transformer_optimiser,
)

EXPORTS = Path(__file__).parent / "data" / "pytorch"
SENTENCES = [
    "A warm, funny and beautifully acted film.",
    "The plot is a mess and the jokes fall flat.",
    "I would gladly watch it again tomorrow.",
    "A waste of two hours.",
    "The score alone is worth the ticket.",
    "Dull, loud and far too long.",
    "It starts slowly, but the last act is wonderful.",
    "Even its talented cast cannot save the script.",
    "One of the best documentaries of the year.",
    "Nothing here feels new or honest.",
    "A small story, told with great care.",
    "The ending is lazy and insulting.",
    "Clever, tense and surprisingly moving.",
    "I nearly fell asleep twice.",
    "The children in the audience loved every minute.",
    "A sequel that nobody needed.",
]
# Weights of 7 bits, since onnxruntime's sums of pairs saturate on processors without VNNI.
NARROW = {"reduce_range": True}
BY_CHANNEL = {"per_channel": True, **NARROW}
# With its sums and masks quantised too, DistilBERT gets a third of the sentences wrong, in onnxruntime as well.
PRODUCTS = {"op_types_to_quantize": ["MatMul", "Gemm"]}


def first(outputs):
    return next(iter(outputs.values()))


def run(path, feeds, **options):
    with ipusim.Session(path, **options) as session:
        return first(session.run(feeds))


def assert_has(path, operators):
    assert set(operators.split()) <= {node.op_type for node in onnx.load(path).graph.node}


FEEDS = {
    "mobilenet": {"image": normal(2, 3, 24, 20)},
    "vit": {"pixel_values": normal(2, 3, 16, 16)},
    "gpt2": {"input_ids": np.arange(10).reshape(2, 5), "attention_mask": np.ones((2, 5), np.int64)},
    "lstm_unet": {"image": normal(2, 3, 16, 12), "sequence": normal(2, 5, 6)},
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("name", "operators"),
    [("mobilenet", "FusedConv"), slow("vit", "BiasGelu FusedMatMul"), slow("gpt2", "FastGelu FusedMatMul")],
)
def test_an_export_after_the_graph_optimiser(name, operators, tmp_path):
    path = rewritten(EXPORTS / f"{name}_torchscript.onnx", tmp_path, FEEDS[name], graph_optimiser())
    assert_has(path, operators)
    expected = first(onnxruntime_outputs(path, FEEDS[name]))
    assert norm(run(path, FEEDS[name], tiles=7) - expected) < 1e-5 * norm(expected)


@pytest.mark.parametrize(
    ("name", "tools", "operators"),
    [
        ("mobilenet", [static_quantiser("QOperator", **BY_CHANNEL)], "QLinearConv QLinearAdd QLinearMul QGemm"),
        slow("mobilenet", [static_quantiser("QDQ", **BY_CHANNEL)], "DequantizeLinear"),
        slow("vit", [static_quantiser("QOperator", **NARROW)], "QLinearMatMul QLinearSoftmax QLinearConcat"),
        slow("vit", [static_quantiser("QDQ", **NARROW), graph_optimiser()], "QLinearSoftmax"),
        slow("gpt2", [dynamic_quantiser(**NARROW), graph_optimiser()], "DynamicQuantizeMatMul"),
        slow("lstm_unet", [dynamic_quantiser(**NARROW)], "DynamicQuantizeLSTM ConvInteger"),
    ],
)
def test_an_export_after_the_quantiser(name, tools, operators, tmp_path):
    """A tie may round to another code, so the results need only be far nearer each other than to the floats'."""
    feeds, source = FEEDS[name], shutil.copy(EXPORTS / f"{name}_torchscript.onnx", tmp_path)
    assert_has(path := rewritten(source, tmp_path, feeds, *tools), operators)
    exact, expected = (first(onnxruntime_outputs(each, feeds, optimize=False)) for each in (source, path))
    assert norm(run(path, feeds, tiles=7) - expected) < 0.3 * norm(expected - exact)


@pytest.mark.thorough
@pytest.mark.parametrize(("half", "tolerance"), [(False, 1e-5), (True, 5e-3)])
def test_minilm_after_the_transformer_optimiser(half, tolerance, tmp_path):
    feeds = minilm_inputs(4, 32)
    path = rewritten(minilm(), tmp_path, feeds, transformer_optimiser(half=half))
    assert_has(path, "Attention BiasGelu EmbedLayerNormalization SkipLayerNormalization")
    expected = first(onnxruntime_outputs(path, feeds))
    assert norm(run(path, feeds) - expected) < tolerance * norm(expected)


@pytest.fixture
def folder(tmp_path):
    """For files that are too large to leave behind."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def logits_of(run, batches):
    return np.concatenate([run(feeds)["logits"] for feeds in batches])


@pytest.fixture(scope="module")
def sentiment(tmp_path_factory):
    """DistilBERT's file, eight batches, and their logits. In one batch, a single sentence makes most of the error."""
    onnx.save(distilbert(), path := tmp_path_factory.mktemp("distilbert") / "model.onnx")
    pairs = [f"{each} {SENTENCES[n - step]}" for step in range(2, 16, 2) for n, each in enumerate(SENTENCES)]
    feeds = distilbert_inputs([*SENTENCES, *pairs])
    batches = [{name: x[start : start + 16] for name, x in feeds.items()} for start in range(0, 128, 16)]
    logits = logits_of(partial(onnxruntime_outputs, path), batches)
    assert logits[:16].argmax(1).tolist() == [1, 0] * 8
    yield path, batches, logits
    path.unlink()


@pytest.mark.thorough
def test_distilbert_after_the_transformer_optimiser(sentiment, folder):
    source, (feeds, *_), _ = sentiment
    path = rewritten(source, folder, feeds, transformer_optimiser(level=1))
    assert_has(path, "Attention BiasGelu EmbedLayerNormalization SkipLayerNormalization")
    found, expected = run(path, feeds), first(onnxruntime_outputs(path, feeds))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * abs(expected).max())


QUANTISERS = {
    "dynamic": [dynamic_quantiser()],
    "dynamic and fused": [transformer_optimiser(level=1), dynamic_quantiser(), graph_optimiser()],
    "QOperator": [static_quantiser("QOperator", **PRODUCTS)],
    "QDQ": [static_quantiser("QDQ", **PRODUCTS)],
    "QDQ by channel": [static_quantiser("QDQ", **BY_CHANNEL, **PRODUCTS)],
}


@pytest.mark.thorough
@pytest.mark.parametrize("quantiser", QUANTISERS)
def test_distilbert_after_the_quantiser(quantiser, sentiment, folder):
    source, batches, exact = sentiment
    path = rewritten(source, folder, batches[1], *QUANTISERS[quantiser])
    expected = logits_of(partial(onnxruntime_outputs, path), batches)
    with ipusim.Session(path) as session:
        found, weight_bytes = logits_of(session.run, batches), session.profile.memory.resident_bytes.sum()
    np.testing.assert_array_equal(found.argmax(1), expected.argmax(1))
    assert norm(found - exact) <= 1.2 * norm(expected - exact)
    assert weight_bytes < 1.02 * path.stat().st_size
