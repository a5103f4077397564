"""Real models for tests and benchmarks, and onnxruntime as their oracle."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import numpy_helper
from safetensors.numpy import load_file
from tokenizers import BertWordPieceTokenizer

from support.no_telemetry import onnxruntime

_LIGHT_FOLDER = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"

# Whole networks of opset 9 whose large weights are ConstantOfShape nodes.
LIGHT = {
    name.removeprefix("bvlc_"): _LIGHT_FOLDER / f"light_{name}.onnx"
    for name in (
        "bvlc_alexnet",
        "densenet121",
        "inception_v1",
        "inception_v2",
        "resnet50",
        "shufflenet",
        "squeezenet",
        "vgg19",
        "zfnet512",
    )
}

_SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_CLS, _SEP, _PAD = 101, 102, 0
_WORD_IDS = (1996, 29612)  # From "the" to the last whole word of BERT's uncased vocabulary.


def with_random_weights(path: Path, seed: int = 0) -> onnx.ModelProto:
    """A light network with random weights, whose one output is its logits.

    The few small trained tensors in the file are replaced too: they suit the weights that were taken out of it, and
    beside random ones a variance of 50,000 would wipe out the input.
    """
    light = onnx.load(path)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in light.graph.initializer}
    shapes = {name: value.shape for name, value in stored.items() if value.dtype == np.float32}
    nodes = []
    for node in light.graph.node:
        if node.op_type == "ConstantOfShape":
            shapes[node.output[0]] = tuple(stored[node.input[0]].tolist())
        else:
            nodes.append(node)

    output = light.graph.output[0]
    if nodes[-1].op_type == "Softmax":
        output.name = nodes.pop().input[0]
    inputs = [value for value in light.graph.input if value.name not in stored]
    graph = onnx.helper.make_graph(nodes, light.graph.name, inputs, [output])
    # IR version 4 is the first in which an initializer need not be an input too.
    model = onnx.helper.make_model(graph, ir_version=4, opset_imports=light.opset_import)

    random = np.random.default_rng(seed)
    readers = {name: node for node in nodes for name in node.input}
    for name in readers:
        if name in shapes:
            value = _random_weight(random, name, shapes[name], readers)
            model.graph.initializer.add().CopyFrom(numpy_helper.from_array(value, name))
        elif name in stored:
            model.graph.initializer.append(numpy_helper.from_array(stored[name], name))
    return model


def _random_weight(
    random: np.random.Generator, name: str, shape: tuple[int, ...], readers: Mapping[str, onnx.NodeProto]
) -> np.ndarray:
    mean, deviation = _distribution(name, shape, readers)
    value = random.random(shape, dtype=np.float32)
    is_filter = readers[name].op_type == "Conv" and len(shape) == 4
    # Filters that sum to zero ignore the offset that each Relu adds, which would otherwise drown the input.
    value -= value.mean(axis=(1, 2, 3), keepdims=True) if is_filter else 0.5
    value *= deviation * math.sqrt(12)
    value += mean
    return value


def _distribution(name: str, shape: tuple[int, ...], readers: Mapping[str, onnx.NodeProto]) -> tuple[float, float]:
    """The mean and deviation of a weight, by what it is to the node that computes with it."""
    node = readers[name]
    while node.op_type in {"Reshape", "Unsqueeze"}:
        name = node.output[0]
        node = readers[name]
    match node.op_type, list(node.input).index(name):
        case "Conv", 1 if shape[1] == 1:  # Depthwise, and followed by no Relu whose loss it must make up for.
            return 0.0, math.sqrt(1 / math.prod(shape[1:]))
        case "Conv", 1:
            return 0.0, math.sqrt(2.5 / math.prod(shape[1:]))
        case "Gemm", 1:  # All nine store it transposed.
            return 0.0, math.sqrt(1.5 / shape[-1])
        case "BatchNormalization", 1 if readers[node.output[0]].op_type == "Sum":
            return 0.5, 0.05  # At 1, each residual sum would double the variance.
        case ("BatchNormalization", 1 | 4) | ("Mul", _):
            return 1.0, 0.1
        case _:
            return 0.0, 0.02


def minilm() -> Path:
    """The real all-MiniLM-L6-v2 (90 MB), downloaded on first use."""
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def minilm_inputs(batch: int, tokens: int, seed: int = 0) -> dict[str, np.ndarray]:
    """Sentences as a tokenizer pads them: the first fills its row, and the others are shorter where they can be."""
    random = np.random.default_rng(seed)
    shortest = max(2, tokens // 4)
    lengths = random.integers(shortest, max(tokens, shortest + 1), batch).clip(max=tokens)
    lengths[0] = tokens
    mask = np.arange(tokens) < lengths[:, None]
    ids = np.where(mask, random.integers(*_WORD_IDS, (batch, tokens)), _PAD)
    ids[np.arange(batch), lengths - 1] = _SEP
    ids[:, 0] = _CLS
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def distilbert() -> onnx.ModelProto:
    """The real DistilBERT for SST-2 (268 MB): our copy of its export, filled with weights downloaded on first use."""
    hollow = Path(__file__).parents[1] / "data" / "pytorch" / "distilbert_hollow.onnx"
    model = onnx.load(hollow, load_external_data=False)
    weights = load_file(hf_hub_download(_SST2, "model.safetensors"))
    # The exporter has transposed and renamed the weights of a MatMul, but the node is named after its module.
    for node in model.graph.node:
        if node.op_type == "MatMul" and node.input[1].startswith("onnx::"):
            weights[node.input[1]] = weights[".".join([*node.name.split("/")[1:-1], "weight"])].T
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(weights[tensor.name], tensor.name))
    return model


def distilbert_inputs(sentences: Sequence[str]) -> dict[str, np.ndarray]:
    tokenizer = BertWordPieceTokenizer(hf_hub_download(_SST2, "vocab.txt"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(list(sentences))
    ids, mask = np.array([row.ids for row in rows]), np.array([row.attention_mask for row in rows])
    return {"input_ids": ids, "attention_mask": mask}


def onnxruntime_outputs(
    model: onnx.ModelProto | str | os.PathLike[str], feeds: Mapping[str, np.ndarray], *, optimize: bool = True
) -> dict[str, np.ndarray]:
    """What onnxruntime computes on one thread, by name and in the graph's order."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4  # Fatal only: other failures arrive as exceptions.
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else os.fspath(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, dict(feeds)), strict=True))
