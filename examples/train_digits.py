"""Trains a small convolutional net on simulated tiles, on the 8 × 8 handwritten digits that scikit-learn ships.

pip install scikit-learn
python examples/train_digits.py [--backend ray] [--precision float16] [--save digits.onnx]
"""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
import onnx
from sklearn.datasets import load_digits

import ipusim

EPOCHS, BATCH, TRAINING_SAMPLES, TILES = 4, 128, 1400, 16

NETWORK = """
<ir_version: 9, opset_import: ["": 18]>
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] logits) {
    conv1 = Conv <pads = [1, 1, 1, 1]> (image, conv1_weight, conv1_bias)
    relu1 = Relu(conv1)
    conv2 = Conv <pads = [1, 1, 1, 1]> (relu1, conv2_weight, conv2_bias)
    relu2 = Relu(conv2)
    pool = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (relu2)
    features = Flatten(pool)
    logits = Gemm <transB = 1> (features, fc_weight, fc_bias)
}
"""
LAYERS = {"conv1": (8, 1, 3, 3), "conv2": (16, 8, 3, 3), "fc": (10, 256)}


def network():
    model, random = onnx.parser.parse_model(NETWORK), np.random.default_rng(0)
    for name, shape in LAYERS.items():
        weight = random.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"{name}_weight"))
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(shape[0], np.float32), f"{name}_bias"))
    return model


def data():
    """The images and labels for training, and those held out for the test."""
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    parts = np.split(np.random.default_rng(0).permutation(len(images)), [TRAINING_SAMPLES])
    return [(images[part], digits.target[part]) for part in parts]


def train(path, **options):
    """Saves the trained model, and returns the profile of a step."""
    (images, labels), _ = data()
    random, optimizer = np.random.default_rng(0), ipusim.AdamW(0.02)
    with ipusim.TrainingSession(network(), optimizer, tiles=TILES, **options) as session:
        for epoch in range(EPOCHS):
            rate = optimizer.learning_rate * (1 + math.cos(math.pi * epoch / EPOCHS)) / 2
            batches = np.split(random.permutation(len(images)), range(BATCH, len(images), BATCH))
            losses = [session.step({"image": images[rows]}, labels[rows], learning_rate=rate).loss for rows in batches]
            print(f"Epoch {epoch + 1}: loss {np.mean(losses):.4f}")
        session.save(path)
        return session.estimate({"image": images[:BATCH]})


def accuracy(path):
    _, (images, labels) = data()
    with ipusim.Session(path, tiles=TILES) as session:
        return np.mean(session.run({"image": images})["logits"].argmax(axis=1) == labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["local", "ray"], default="local")
    parser.add_argument("--precision", choices=["float32", "float16"], default="float32")
    parser.add_argument("--save", metavar="F.onnx")
    arguments = parser.parse_args()
    loss_scale = "dynamic" if arguments.precision == "float16" else 1
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.save or Path(folder) / "digits.onnx"
        profile = train(path, backend=arguments.backend, precision=arguments.precision, loss_scale=loss_scale)
        print(f"Test accuracy: {accuracy(path):.1%}")
    print(
        f"A step takes {profile.cycles.total:,} cycles and {profile.memory.max_tile_bytes:,} bytes on the fullest tile."
    )


if __name__ == "__main__":
    main()
