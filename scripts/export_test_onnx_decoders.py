"""Writes tests/data/onnx_decoders: tiny random decoders with a cache, as each exporter writes them.

The files are committed, so the tests need no PyTorch. The exporters need different versions of transformers, so each
group is written in an environment of its own, which also has torch==2.13.0 and onnxscript:

    pip install optimum-onnx==0.1.0 transformers==4.57.6
    python scripts/export_test_onnx_decoders.py optimum
    pip install optimum==1.13.2 transformers==4.33.3
    python scripts/export_test_onnx_decoders.py merged
    pip install onnxruntime-genai==0.18.0 transformers==5.27.1
    python scripts/export_test_onnx_decoders.py genai
"""

import contextlib
import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import tokenizers
import torch
import transformers

FOLDER = Path(__file__).parents[1] / "tests" / "data" / "onnx_decoders"
_NEW = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "max_position_embeddings": 160}
_NEW |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_GPT2 = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 64}
# onnxruntime turns heads only in multiples of 16 elements.
_GENAI = _NEW | {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_attention_heads": 2}
_GENAI |= {"num_key_value_heads": 1}


def random_model(family: str, **settings: object) -> torch.nn.Module:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=40, bos_token_id=1, eos_token_id=2, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        weight.data = 0.3 * torch.randn_like(weight) + (weight.ndim == 1 and name.endswith("weight"))
    return model


@contextlib.contextmanager
def checkpoint(model: torch.nn.Module) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(40)}, "0"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        yield folder


def save(name: str, path: str) -> None:
    """With short names for values, and without the notes that exporters add, which are most of so small a file."""
    model = onnx.load(path)
    names = {"": ""} | {value.name: value.name for value in (*model.graph.input, *model.graph.output)}

    def shorten(graph: onnx.GraphProto) -> None:
        attended = {node.output[0] for node in graph.node if node.op_type == "MultiHeadAttention"}
        for value in [each for each in graph.value_info if each.name not in attended]:
            graph.value_info.remove(value)
        for value in (*graph.initializer, *graph.output, *graph.value_info):
            value.name = names.setdefault(value.name, f"v{len(names)}")
            value.ClearField("metadata_props")
        for node in graph.node:
            for field in ("name", "doc_string", "metadata_props"):
                node.ClearField(field)
            for listed in (node.input, node.output):
                listed[:] = [names.setdefault(each, f"v{len(names)}") for each in listed]
            for attribute in (each for each in node.attribute if each.HasField("g")):
                shorten(attribute.g)
        graph.ClearField("metadata_props")

    shorten(model.graph)
    FOLDER.mkdir(exist_ok=True)
    onnx.save(model, FOLDER / f"{name}.onnx")


def by_optimum(name: str, model: torch.nn.Module, file: str = "model.onnx") -> None:
    from optimum.exporters.onnx import main_export

    with checkpoint(model) as source, tempfile.TemporaryDirectory() as out:
        main_export(source, out, task="text-generation-with-past", do_validation=False)
        save(name, f"{out}/{file}")


class WithCache(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, past: list) -> tuple:
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        logits = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def by_torch(name: str, model: torch.nn.Module, heads: int) -> None:
    roles = [f"{layer}.{role}" for layer in range(2) for role in ("key", "value")]
    past = [torch.zeros(2, heads, 5, 4, dtype=model.dtype) for _ in roles]
    example = torch.ones(2, 3).long(), torch.ones(2, 8).long(), torch.arange(5, 8).repeat(2, 1), past
    free = torch.export.Dim.DYNAMIC
    with tempfile.TemporaryDirectory() as out:
        torch.onnx.export(
            WithCache(model).eval(),
            example,
            f"{out}/model.onnx",
            input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{each}" for each in roles)],
            output_names=["logits", *(f"present.{each}" for each in roles)],
            dynamic_shapes=(*[{0: free, 1: free}] * 3, [{0: free, 2: free}] * len(roles)),
        )
        save(name, f"{out}/model.onnx")


def by_genai(name: str, model: torch.nn.Module, precision: str) -> None:
    builder = Path(importlib.util.find_spec("onnxruntime_genai").origin).parent / "models" / "builder.py"
    with checkpoint(model) as source, tempfile.TemporaryDirectory() as out:
        arguments = "-i", source, "-o", out, "-c", f"{out}/cache", "-p", precision, "-e", "cpu"
        options = "--extra_options", "accuracy_level=0", "hf_token=false"
        subprocess.run([sys.executable, builder, *arguments, *options], check=True)
        save(name, f"{out}/model.onnx")


if sys.argv[1] == "optimum":
    eager = functools.partial(random_model, attn_implementation="eager")
    by_optimum("llama_optimum", random_model("llama", **_NEW))
    by_optimum("mistral_optimum", random_model("mistral", **_NEW, sliding_window=40))
    by_torch("gpt2_torch", eager("gpt2", **_GPT2), 2)
    by_torch("llama_torch_float16", eager("llama", **_NEW).half(), 2)
elif sys.argv[1] == "merged":
    torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)  # That Optimum knows only this exporter.
    by_optimum("gpt2_merged", random_model("gpt2", **_GPT2), "decoder_model_merged.onnx")
    by_optimum("llama_merged", random_model("llama", **_NEW | {"num_key_value_heads": 4}), "decoder_model_merged.onnx")
else:
    by_genai("llama_genai_int4", random_model("llama", **_GENAI, tie_word_embeddings=True), "int4")
    by_genai("mistral_genai_int4", random_model("mistral", **_GENAI, sliding_window=5), "int4")
    by_genai("llama_genai_float16", random_model("llama", **_GENAI), "fp16")
