import numpy as np
import onnx
import pytest

import ipusim
from ipusim import SGD, TrainingSession
from support.models import onnxruntime_outputs
from support.running import assert_same_bits


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_holds(path, session, initial, inputs):
    weights = initial | session.weights()
    assert_same_bits(TrainingSession(path, SGD()).weights(), weights)
    expected = np.tanh(inputs["x"] @ weights["w1"] + weights["b1"]) @ weights["w2"]
    np.testing.assert_allclose(onnxruntime_outputs(path, inputs)["y"], expected, atol=1e-5)


def test_the_saved_model_has_the_trained_weights_and_the_original_is_untouched(mlp, initial, batch, tmp_path):
    before, session = mlp.SerializeToString(), TrainingSession(mlp, SGD(0.1), tiles=3, precision="float16")
    session.step(*batch())
    session.save(tmp_path / "m.onnx")
    assert list(files(tmp_path)) == ["m.onnx"]
    assert_holds(tmp_path / "m.onnx", session, initial, batch()[0])
    assert mlp.SerializeToString() == before


def test_a_model_with_external_data_can_be_saved_over_itself_again_and_again(mlp, initial, batch, tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(mlp, path, save_as_external_data=True, location="m.onnx.data", size_threshold=0)
    session = TrainingSession(path, SGD(0.1), frozen=["w1"], tiles=3)
    for size in (6, 2, 4):
        session.step(*batch(size))
        session.save(path)
        assert_holds(path, session, initial, batch()[0])
        assert len(files(tmp_path)) == 3


def test_a_model_over_protobufs_limit_gets_external_data(mlp, initial, batch, tmp_path, monkeypatch):
    monkeypatch.setattr("ipusim.training.saving._MAX_INLINE_BYTES", 1000)
    session = TrainingSession(mlp, SGD())
    session.save(tmp_path / "m.onnx")
    assert sorted(files(tmp_path)) == ["m.onnx", "m.onnx.data"]
    assert_holds(tmp_path / "m.onnx", session, initial, batch()[0])


@pytest.mark.parametrize("failing_file", [1, 2])
def test_a_failed_save_leaves_the_earlier_one(mlp, batch, tmp_path, monkeypatch, failing_file):
    monkeypatch.setattr("ipusim.training.saving._MAX_INLINE_BYTES", 1000)
    session, synced = TrainingSession(mlp, SGD(0.1), tiles=1), []
    session.save(tmp_path / "m.onnx")
    before = files(tmp_path)
    session.step(*batch())

    def sync(descriptor):
        synced.append(descriptor)
        if len(synced) == failing_file:
            raise OSError("the disk is full")

    monkeypatch.setattr("os.fsync", sync)
    with pytest.raises(ipusim.Error, match="the disk is full"):
        session.save(tmp_path / "m.onnx")
    assert files(tmp_path) == before


def test_a_name_that_would_be_read_as_text_is_refused(mlp, tmp_path):
    with pytest.raises(ipusim.Error, match="binary format"):
        TrainingSession(mlp, SGD()).save(tmp_path / "m.onnxtxt")
