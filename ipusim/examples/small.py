"""Examples small enough to follow superstep by superstep."""

import math

import numpy as np
import onnx

from ipusim.examples.builder import Builder


def logsumexp(seed: int) -> onnx.ModelProto:
    net = Builder("logsumexp", seed)
    axes = net.constant("", "axes", np.array([1], np.int64))
    net.node("", "ReduceLogSumExp", net.input("x", [8192]), axes, keepdims=0)
    net.output("y", [])
    return net.model


def mlp(seed: int) -> onnx.ModelProto:
    net = Builder("mlp", seed)
    x = net.input("x", [784])
    x = net.node("/fc1", "Relu", net.gemm("/fc1", x, 784, 512, gain=math.sqrt(2)))
    x = net.node("/fc2", "Relu", net.gemm("/fc2", x, 512, 256, gain=math.sqrt(2)))
    net.gemm("/fc3", x, 256, 10)
    net.output("logits", [10])
    return net.model
