import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_digits.py"


@pytest.mark.thorough
def test_a_convolutional_net_learns_the_digits_with_the_same_bits_on_both_backends(tmp_path):
    example, local, ray = runpy.run_path(str(EXAMPLE)), tmp_path / "local.onnx", tmp_path / "ray.onnx"
    profile = example["train"](local)
    assert example["accuracy"](local) > 0.95
    assert example["train"](ray, backend="ray", actors=2).summary() == profile.summary()
    assert ray.read_bytes() == local.read_bytes()
