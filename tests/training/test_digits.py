import runpy
from pathlib import Path

import numpy as np
import pytest

import ipusim

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_digits.py"


@pytest.mark.thorough
def test_a_convolutional_net_learns_the_digits_with_the_same_bits_on_both_backends(tmp_path):
    example, local, ray = runpy.run_path(str(EXAMPLE)), tmp_path / "local.onnx", tmp_path / "ray.onnx"
    profile = example["train"](local)
    assert example["accuracy"](local) > 0.95
    assert example["train"](ray, backend="ray", actors=2).summary() == profile.summary()
    assert ray.read_bytes() == local.read_bytes()


@pytest.mark.parametrize(
    "optimizer",
    [pytest.param(ipusim.SGD(0.1, momentum=0.9), marks=pytest.mark.thorough), ipusim.Adam(0.01)],
    ids=["sgd", "adam"],
)
def test_the_half_precision_optimiser_learns_the_digits_about_as_well_as_float32(optimizer, tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    (images, labels), _ = example["data"]()

    def accuracy(**options):
        random = np.random.default_rng(0)
        with ipusim.TrainingSession(example["network"](), optimizer, tiles=4, **options) as session:
            for epoch in range(4):
                rate = optimizer.learning_rate * (1 + np.cos(np.pi * epoch / 4)) / 2
                for rows in random.permutation(len(images)).reshape(-1, 100):
                    session.step({"image": images[rows]}, labels[rows], learning_rate=rate)
            session.save(tmp_path / "digits.onnx")
        return example["accuracy"](tmp_path / "digits.onnx")

    full, half = accuracy(), accuracy(precision="float16", optimizer_precision="float16", loss_scale="dynamic")
    assert full > 0.95
    assert half > full - 0.015
