"""The built-in models, `example:NAME`, generated with seeded weights and a symbolic `batch`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx

from ipusim.errors import Error
from ipusim.examples.bert import bert_base, bert_large
from ipusim.examples.llama import llama_7b
from ipusim.examples.resnet import resnet50
from ipusim.examples.small import logsumexp, mlp

__all__ = ["EXAMPLES", "Example", "load_example"]


@dataclass(frozen=True)
class Example:
    description: str
    build: Callable[[int], onnx.ModelProto]
    """Takes the seed of the weights."""


EXAMPLES: Mapping[str, Example] = {
    "logsumexp": Example("One ReduceLogSumExp over 8,192 values, spread across tiles", logsumexp),
    "mlp": Example("A 784-512-256-10 perceptron, to logits", mlp),
    "resnet50": Example("ResNet-50 v1.5 on 224 x 224 images, to logits", resnet50),
    "bert": Example("A BERT-base encoder on 128 tokens", bert_base),
    "bert_large": Example("A BERT-large encoder on 128 tokens; in float32 it needs several chips", bert_large),
    "llama_7b": Example("A Llama 2 7B decoder on 128 tokens, in float16; for estimates with --ipus auto", llama_7b),
}


def load_example(name: str, seed: int = 0) -> onnx.ModelProto:
    """Builds an example. The same seed gives the same model."""
    if name not in EXAMPLES:
        raise Error(f"there is no example {name!r}; choose from {', '.join(EXAMPLES)}")
    if seed < 0:
        raise Error(f"the seed is {seed}; it must be 0 or more")
    return EXAMPLES[name].build(seed)
