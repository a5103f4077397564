"""The models that scripts/bench.py measures, as files with their inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

import ipusim
from ipusim.examples import load_example
from support.models import minilm, minilm_inputs

# A residual layer of ten nodes, from x{n} to x{next}.
_LAYER = """
    a{n} = MatMul(x{n}, w{n})  b{n} = Add(a{n}, bias)  c{n} = Tanh(b{n})  d{n} = Transpose(c{n})
    e{n} = Softmax(d{n})  f{n} = Transpose(e{n})  g{n} = Mul(f{n}, c{n})  h{n} = Add(g{n}, x{n})
    i{n} = ReduceMean<axes = [1]>(h{n})  x{next} = Sub(h{n}, i{n})
"""


@dataclass(frozen=True)
class Workload:
    path: Path
    inputs: dict[str, np.ndarray]


def _saved(model: onnx.ModelProto, path: Path) -> Workload:
    onnx.save(model, path)
    return Workload(path, ipusim.Session(path).random_inputs())


def _parsed(graph: str) -> onnx.ModelProto:
    return parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')


def resnet50(folder: Path) -> Workload:
    path = folder / "resnet50.onnx"
    if not path.exists():
        onnx.save(load_example("resnet50"), path)
    return Workload(path, ipusim.Session(path, dims={"batch": 1}).random_inputs())


def with_external_data(folder: Path, example: str) -> Path:
    """An estimate of this file reads hardly any weights."""
    path = folder / f"{example}_external.onnx"
    onnx.save(load_example(example), path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def minilm_8x128(_folder: Path) -> Workload:
    return Workload(minilm(), minilm_inputs(8, 128))


def pytorch_minilm_step(inputs: dict[str, np.ndarray], targets: np.ndarray) -> Callable[[], None]:
    """A training step on one thread, of PyTorch's own layers in MiniLM's sizes. The export has no dropout either."""
    import torch
    from torch import nn

    torch.set_num_threads(1)
    tables, norm = nn.ModuleList(nn.Embedding(rows, 384) for rows in (30522, 2, 512)), nn.LayerNorm(384)
    layer = nn.TransformerEncoderLayer(384, 12, 1536, dropout=0, activation="gelu", batch_first=True)
    encoder = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)
    optimizer = torch.optim.Adam(nn.ModuleList([tables, norm, encoder]).parameters())
    tokens, types, mask = (torch.from_numpy(inputs[name]) for name in ("input_ids", "token_type_ids", "attention_mask"))

    def step() -> None:
        x = norm(tables[0](tokens) + tables[1](types) + tables[2](torch.arange(tokens.shape[1])))
        optimizer.zero_grad()
        nn.functional.mse_loss(encoder(x, src_key_padding_mask=mask == 0), torch.from_numpy(targets)).backward()
        optimizer.step()

    return step


def log_sum_exp(folder: Path, axis: int) -> Workload:
    graph = f"g (float[4096, 4096] x) => (float[m, n] y) {{ y = ReduceLogSumExp<axes = [{axis}]>(x) }}"
    return _saved(_parsed(graph), folder / "logsumexp.onnx")


def _residual(path: Path, count: int, rows: int, width: int) -> Workload:
    body = "".join(_LAYER.format(n=n, next=n + 1) for n in range(count))
    model = _parsed(f"g (float[{rows}, {width}] x0) => (float[{rows}, {width}] x{count}) {{ {body} }}")
    random = np.random.default_rng(0)
    for name, shape in {"bias": (width,), **{f"w{n}": (width, width) for n in range(count)}}.items():
        model.graph.initializer.append(numpy_helper.from_array(random.normal(0, 0.1, shape).astype(np.float32), name))
    return _saved(model, path)


def layers(folder: Path, nodes: int) -> Workload:
    """Many small layers, each with weights of its own."""
    return _residual(folder / "layers.onnx", nodes // 10, 16, 16)


def equal_layers(folder: Path, count: int, width: int = 1024) -> Path:
    """Layers of a matmul, a softmax and a residual add. Their weights are zeros, in a file beside the model."""
    body = "".join(f"p{n} = MatMul(x{n}, w{n}) s{n} = Softmax(p{n}) x{n + 1} = Add(s{n}, x{n}) " for n in range(count))
    model = _parsed(f"g (float[{width}, {width}] x0) => (float[{width}, {width}] x{count}) {{ {body} }}")
    path, size_bytes = folder / f"equal{count}.onnx", 4 * width * width
    for n in range(count):
        weight = model.graph.initializer.add(name=f"w{n}", dims=(width, width), data_type=onnx.TensorProto.FLOAT)
        weight.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": f"{path.name}.data", "offset": n * size_bytes, "length": size_bytes}.items():
            weight.external_data.add(key=key, value=str(value))
    with Path(f"{path}.data").open("wb") as file:
        file.truncate(count * size_bytes)
    path.write_bytes(model.SerializeToString())
    return path


def elements(folder: Path, count: int) -> Workload:
    """One layer, with so many elements in each tensor."""
    return _residual(folder / "elements.onnx", 1, count // 100, 100)
