"""ResNet-50 v1.5, which strides in a block's 3 × 3 convolution where v1 strides in its first 1 × 1."""

import math

import onnx

from ipusim.examples.builder import Builder

_STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))  # width, blocks, stride
_EXPANSION = 4
_RELU_GAIN = math.sqrt(2)  # Relu halves the mean square.
_BRANCH_GAIN = 0.25  # At 1, each of the 16 residual sums would double the variance.


def resnet50(seed: int) -> onnx.ModelProto:
    net = Builder("resnet50", seed)
    channels = 64
    x = _conv(net, "/conv1", net.input("image", [3, 224, 224]), 3, channels, kernel=7, stride=2)
    x = net.node("/relu", "Relu", _batch_norm(net, "/bn1", x, channels, gain=1.0))
    x = net.node("/maxpool", "MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, (width, blocks, stride) in enumerate(_STAGES, start=1):
        for block in range(blocks):
            x = _bottleneck(net, f"/layer{stage}.{block}", x, channels, width, stride if block == 0 else 1)
            channels = width * _EXPANSION
    x = net.node("", "Flatten", net.node("/avgpool", "GlobalAveragePool", x), axis=1)
    net.gemm("/fc", x, channels, 1000)
    net.output("logits", [1000])
    return net.model


def _bottleneck(net: Builder, scope: str, x: str, inputs: int, width: int, stride: int) -> str:
    outputs = width * _EXPANSION
    y = _conv(net, f"{scope}/conv1", x, inputs, width, kernel=1)
    y = net.node(f"{scope}/relu1", "Relu", _batch_norm(net, f"{scope}/bn1", y, width, _RELU_GAIN))
    y = _conv(net, f"{scope}/conv2", y, width, width, kernel=3, stride=stride)
    y = net.node(f"{scope}/relu2", "Relu", _batch_norm(net, f"{scope}/bn2", y, width, _RELU_GAIN))
    y = _conv(net, f"{scope}/conv3", y, width, outputs, kernel=1)
    y = _batch_norm(net, f"{scope}/bn3", y, outputs, _BRANCH_GAIN)
    if inputs != outputs:
        x = _conv(net, f"{scope}/downsample.0", x, inputs, outputs, kernel=1, stride=stride)
        x = _batch_norm(net, f"{scope}/downsample.1", x, outputs, gain=1.25)
    return net.node(f"{scope}/relu3", "Relu", net.node(scope, "Add", y, x))


def _conv(net: Builder, scope: str, x: str, inputs: int, outputs: int, kernel: int, stride: int = 1) -> str:
    weight = net.weight(scope, "weight", (outputs, inputs, kernel, kernel), 1 / math.sqrt(inputs * kernel**2))
    return net.node(scope, "Conv", x, weight, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=[kernel // 2] * 4)


def _batch_norm(net: Builder, scope: str, x: str, channels: int, gain: float) -> str:
    scale = net.weight(scope, "weight", (channels,), 0.1 * gain, mean=gain)
    bias = net.weight(scope, "bias", (channels,), 0.05)
    mean = net.weight(scope, "running_mean", (channels,), 0.05)
    variance = net.weight(scope, "running_var", (channels,), 0.1, mean=1.0)
    return net.node(scope, "BatchNormalization", x, scale, bias, mean, variance, epsilon=1e-5)
