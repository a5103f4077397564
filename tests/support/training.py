"""A small training run that has every kind of state."""

import numpy as np
import onnx

import ipusim

# Master weights, Adam's moments and count, accumulated gradients and a loss scale that changes.
EVERY_KIND_OF_STATE = {
    "optimizer": ipusim.Adam(0.01),
    "precision": "float16",
    "stochastic_rounding": True,
    "loss_scale": "dynamic",
    "accumulate": 2,
    "tiles": 4,
    "spread": True,
}


def dropout_net(scale=1.0):
    """It has running statistics and a count of random draws."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        g (float[n, 3] x) => (float[n, 2] y) <float ratio = {0.25}, bool on = {1}> {
            a = MatMul(x, w1)
            b, new_mean, new_variance = BatchNormalization<training_mode = 1>(a, gain, bias, mean, variance)
            c = Dropout(b, ratio, on)
            y = MatMul(c, w2)
        }
    """)
    arrays = {"w1": (np.arange(12).reshape(3, 4) % 5 - 2) * scale, "w2": np.arange(8).reshape(4, 2) % 3 - 1}
    arrays |= {"gain": np.ones(4), "bias": np.zeros(4), "mean": np.zeros(4), "variance": np.ones(4)}
    for name, array in arrays.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    return model


def batch(number, size=6):
    x = np.random.default_rng(number).standard_normal((size, 3), np.float32)
    return {"x": x}, (x[:, 0] > 0).astype(np.int64)
