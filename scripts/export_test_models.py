"""Writes tests/data/pytorch: tiny models with seeded weights, as each of PyTorch's two exporters writes them.

The files are committed, so the tests need no PyTorch. To write them again, in an environment of its own:

    pip install torch==2.13.0 onnxscript==0.7.2 transformers==5.27.1
    python scripts/export_test_models.py [MODEL ...]

distilbert_hollow.onnx is the full-size export of docs/training.md, without its weights. Make that export with
optimum-onnx==0.1.0, transformers==4.57.6 and the same PyTorch, and then:

    python scripts/export_test_models.py --distilbert distilbert/model.onnx
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch
import transformers
from torch import nn
from torch.nn import functional

FOLDER = Path(__file__).parents[1] / "tests" / "data" / "pytorch"
VOCABULARY, WIDTH, LAYERS, HEADS, KV_HEADS, CLASSES = 67, 32, 2, 4, 2, 10


@dataclass
class Example:
    module: nn.Module
    #: Each input's example, and the names of its dynamic axes.
    inputs: dict[str, tuple[torch.Tensor, dict[int, str]]]
    outputs: list[str]


class Logits(nn.Module):
    """Gives a model of transformers positional inputs and one output."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True))).logits


class Cached(nn.Module):
    """A decoder whose cache of keys and values comes and goes as plain tensors."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ids, mask, *past = inputs
        cache = transformers.DynamicCache(config=self.model.config)
        for layer, key, value in zip(cache.layers, past[::2], past[1::2], strict=True):
            layer.lazy_initialization(key, value)
            layer.keys, layer.values = key, value
        logits = self.model(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def llama() -> Example:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=48,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        max_position_embeddings=64,
    )
    cache = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
    inputs = {
        "input_ids": (torch.randint(VOCABULARY, (3, 5)), {0: "batch", 1: "tokens"}),
        "attention_mask": (torch.ones(3, 11, dtype=torch.int64), {0: "batch", 1: "total"}),
        **{f"past.{name}": (torch.randn(3, KV_HEADS, 6, WIDTH // HEADS), {0: "batch", 2: "past"}) for name in cache},
    }
    return Example(Cached(transformers.LlamaForCausalLM(config)), inputs, ["logits", *(f"present.{n}" for n in cache)])


def gpt2() -> Example:
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=64,
        n_embd=WIDTH,
        n_inner=48,
        n_layer=LAYERS,
        n_head=HEADS,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    inputs = {
        "input_ids": (torch.randint(VOCABULARY, (3, 5)), {0: "batch", 1: "tokens"}),
        "attention_mask": (torch.ones(3, 5, dtype=torch.int64), {0: "batch", 1: "tokens"}),
    }
    return Example(Logits(transformers.GPT2LMHeadModel(config), *inputs), inputs, ["logits"])


def vit() -> Example:
    config = transformers.ViTConfig(
        image_size=16,
        patch_size=4,
        hidden_size=WIDTH,
        intermediate_size=48,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_labels=CLASSES,
    )
    inputs = {"pixel_values": (torch.randn(2, 3, 16, 16), {0: "batch"})}
    return Example(Logits(transformers.ViTForImageClassification(config), *inputs), inputs, ["logits"])


def convolution(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class InvertedResidual(nn.Module):
    """MobileNetV3's block, with squeeze and excitation."""

    def __init__(self, inputs: int, inner: int, outputs: int, size: int, stride: int, activation: nn.Module) -> None:
        super().__init__()
        self.expand = nn.Sequential(convolution(inputs, inner, 1), activation)
        self.depthwise = nn.Sequential(convolution(inner, inner, size, stride, groups=inner), activation)
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(inner, 8, 1), nn.ReLU(), nn.Conv2d(8, inner, 1), nn.Hardsigmoid()
        )
        self.project = convolution(inner, outputs, 1)
        self.is_residual = stride == 1 and inputs == outputs

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.depthwise(self.expand(x))
        y = self.project(y * self.gate(y))
        return x + y if self.is_residual else y


def mobilenet() -> Example:
    module = nn.Sequential(
        convolution(3, 8, 3, stride=2),
        nn.Hardswish(),
        InvertedResidual(8, 16, 8, 3, 1, nn.ReLU6()),
        InvertedResidual(8, 24, 12, 5, 2, nn.Hardswish()),
        InvertedResidual(12, 36, 12, 3, 1, nn.Hardswish()),
        nn.BatchNorm2d(12),  # Both exporters fold away those that follow a convolution.
        convolution(12, 48, 1),
        nn.Hardswish(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(48, 32),
        nn.Hardswish(),
        nn.Dropout(0.2),
        nn.Linear(32, CLASSES),
    )
    inputs = {"image": (torch.randn(2, 3, 24, 20), {0: "batch", 2: "height", 3: "width"})}
    return Example(module, inputs, ["logits"])


class LstmUnet(nn.Module):
    """A U-Net whose bottom is conditioned on a sequence. It goes up in each of the three usual ways."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(6, 8, batch_first=True, bidirectional=True)
        self.top = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.SiLU())
        self.middle = nn.Sequential(nn.MaxPool2d(2), convolution(8, 8, 3), nn.LeakyReLU(0.1))
        self.bottom = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(8, 16, 3, padding=1), nn.InstanceNorm2d(16), nn.ELU())
        self.up = nn.ConvTranspose2d(16, 8, 2, stride=2)
        self.head = nn.Conv2d(40, 2, 1)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        image, sequence = inputs
        states, _ = self.lstm(sequence)
        top = self.top(image)
        middle = self.middle(top)
        bottom = self.bottom(middle) + states[:, -1, :, None, None]
        smooth = functional.interpolate(torch.cat([middle, self.up(bottom)], 1), scale_factor=2, mode="bilinear")
        coarse = functional.interpolate(bottom, size=top.shape[2:], mode="nearest")
        return self.head(torch.cat([top, smooth, coarse], 1)), states


def lstm_unet() -> Example:
    inputs = {
        "image": (torch.randn(2, 3, 16, 12), {0: "batch"}),
        "sequence": (torch.randn(2, 5, 6), {0: "batch", 1: "tokens"}),
    }
    return Example(LstmUnet(), inputs, ["mask", "states"])


MODELS = {build.__name__: build for build in (llama, gpt2, vit, mobilenet, lstm_unet)}


@torch.no_grad()
def randomise(module: nn.Module) -> None:
    """Fresh biases, scales and statistics are all 0 or 1, and fresh attention is uniform, which would hide mistakes."""
    for name, value in module.state_dict(keep_vars=True).items():
        if not value.is_floating_point():
            continue
        if value.ndim > 1:
            value.normal_(0, value[0].numel() ** -0.5)
        elif name.endswith(("weight", "running_var")):
            value.uniform_(0.5, 1.5)
        else:
            value.normal_(0, 0.2)


def export(example: Example, *, dynamo: bool) -> onnx.ModelProto:
    values = tuple(value for value, _ in example.inputs.values())
    axes = {name: dynamic for name, (_, dynamic) in example.inputs.items()}
    # Inputs that `forward` takes as *inputs count as one argument.
    shapes = tuple(axes.values()) if isinstance(example.module, nn.Sequential) else (tuple(axes.values()),)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        torch.onnx.export(
            example.module,
            values,
            path,
            input_names=list(example.inputs),
            output_names=example.outputs,
            dynamo=dynamo,
            **({"dynamic_shapes": shapes} if dynamo else {"dynamic_axes": axes}),
        )
        return onnx.load(path)


def strip(message) -> None:
    """Doc strings and metadata hold stack traces, with the paths of the machine that exported."""
    for field, value in message.ListFields():
        if field.name in {"doc_string", "metadata_props"}:
            message.ClearField(field.name)
        elif field.message_type:
            for part in value if field.is_repeated else [value]:
                strip(part)


def hollow(path: Path) -> onnx.ModelProto:
    """The model with its weights in the external file `weights`, one after another. That file is not written."""
    model, offset = onnx.load(path), 0
    for tensor in model.graph.initializer:
        length = len(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, "weights", offset, length)
        tensor.ClearField("raw_data")
        offset += length
    model.graph.ClearField("value_info")
    strip(model)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--distilbert", type=Path, metavar="F.onnx", help="only take the weights out of this export")
    arguments = parser.parse_args()
    if arguments.distilbert:
        (FOLDER / "distilbert_hollow.onnx").write_bytes(hollow(arguments.distilbert).SerializeToString())
        return
    names = arguments.models or list(MODELS)
    if unknown := set(names) - set(MODELS):
        parser.error(f"there is no model called {min(unknown)}")
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in names:
        for exporter in ("torchscript", "dynamo"):
            torch.manual_seed(0)
            example = MODELS[name]()
            randomise(example.module.eval())
            model = export(example, dynamo=exporter == "dynamo")
            strip(model)
            onnx.save(model, FOLDER / f"{name}_{exporter}.onnx")


if __name__ == "__main__":
    main()
