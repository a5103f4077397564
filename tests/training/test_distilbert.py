"""The manual's command that fine-tunes DistilBERT. scripts/export_test_models.py makes the export without weights."""

import json
import math
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from ipusim.cli import main
from support.models import minilm_inputs, onnxruntime_outputs

ROOT = Path(__file__).parents[2]
MODEL = Path("distilbert/model.onnx")


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Its arguments, in a folder with the model and one batch of 32 × 128 tokens."""
    monkeypatch.chdir(tmp_path)
    MODEL.parent.mkdir()
    shutil.copy(ROOT / "tests" / "data" / "pytorch" / "distilbert_hollow.onnx", MODEL)
    np.savez("train.npz", **minilm_inputs(32, 128), labels=np.arange(32) % 2)
    manual = (ROOT / "docs" / "training.md").read_text().replace("\\\n", "")
    (line,) = re.findall(r"^ipusim (train distilbert.*)", manual, re.MULTILINE)
    return [*shlex.split(line), "--json"]


def write_random_weights():
    random = np.random.default_rng(0)
    with (MODEL.parent / "weights").open("wb") as file:
        for tensor in onnx.load(MODEL, load_external_data=False).graph.initializer:
            is_scale = tensor.name.lower().endswith("norm.weight")
            (is_scale + 0.02 * random.standard_normal(tuple(tensor.dims), np.float32)).tofile(file)


def loss_of(path):
    data = np.load("train.npz")
    logits = onnxruntime_outputs(path, {name: data[name] for name in ("input_ids", "attention_mask")})["logits"]
    return np.mean(np.logaddexp(*logits.T) - logits[np.arange(32), data["labels"]])


def weights_of(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


@pytest.mark.thorough
def test_it_fits(command, capsys):
    save = command.index("--save")
    assert main([*command[:save], *command[save + 2 :], "--estimate"]) == 0
    assert json.loads(capsys.readouterr().out)["memory"]["fits"]
    assert sum(math.prod(each.dims) for each in onnx.load(MODEL, load_external_data=False).graph.initializer) > 66e6


@pytest.mark.thorough
def test_a_step_has_onnxruntimes_loss_and_moves_every_weight(command, capsys):
    write_random_weights()
    assert main(command) == 0
    training = json.loads(capsys.readouterr().out)["training"]
    assert (training["steps"], training["updates"], training["skipped"]) == (1, 1, 0)
    assert training["losses"] == [pytest.approx(loss_of(MODEL), abs=1e-3)]
    before, after = weights_of(MODEL), weights_of("tuned.onnx")
    assert [name for name, value in before.items() if np.array_equal(value, after[name])] == []
