import shutil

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
    for saves, size in enumerate((6, 2, 4), 1):
        session.step(*batch(size))
        session.save(path)
        assert_holds(path, session, initial, batch()[0])
        assert len(files(tmp_path)) == 2 + saves


@pytest.fixture
def external(mlp, tmp_path):
    onnx.save(mlp, tmp_path / "first.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    return tmp_path / "first.onnx"


def test_a_copy_of_a_saved_model_keeps_its_weights_through_later_saves(external, batch, tmp_path):
    session = TrainingSession(external, SGD(0.1), tiles=1)
    session.save(tmp_path / "m.onnx")
    best = session.weights()
    shutil.copy(tmp_path / "m.onnx", tmp_path / "best.onnx")
    for _ in range(2):
        session.step(*batch())
        session.save(tmp_path / "m.onnx")
        assert_same_bits(TrainingSession(tmp_path / "best.onnx", SGD()).weights(), best)


def test_the_name_of_a_deleted_data_file_is_not_used_again(external, tmp_path):
    session, names = TrainingSession(external, SGD()), []
    for _ in range(3):
        session.save(tmp_path / "m.onnx")
        (data,) = tmp_path.glob("*.data")
        names.append(data.name)
        data.unlink()
    assert names == ["m.onnx.data", "m.onnx.1.data", "m.onnx.2.data"]


def test_a_live_session_keeps_its_weights_when_its_model_is_saved_over(external, batch, tmp_path):
    trainer, (inputs, _) = TrainingSession(external, SGD(0.1), tiles=1), batch(2)
    trainer.save(tmp_path / "m.onnx")
    live, expected = ipusim.Session(tmp_path / "m.onnx", tiles=1), ipusim.Session(external, tiles=1).run(inputs)
    live.run(batch()[0])
    for _ in range(2):
        trainer.step(*batch())
        trainer.save(tmp_path / "m.onnx")
    assert_same_bits(live.run(inputs), expected)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_data_file_that_has_changed_is_refused_and_the_trained_weights_stay(external, batch, tmp_path, in_place):
    running, waiting = ipusim.Session(external, tiles=1), ipusim.Session(external, tiles=1)
    training = TrainingSession(external, SGD(0.1), frozen=["w1"], tiles=1)
    running.run(batch()[0])
    training.step(*batch())
    trained, data = training.weights(), tmp_path / "weights"
    written = data if in_place else tmp_path / "new"
    written.write_bytes(bytes(data.stat().st_size))
    written.replace(data)
    for use in (
        lambda: running.run(batch(2)[0]),
        lambda: waiting.run(batch()[0]),
        lambda: training.step(*batch(2)),
        lambda: training.save(tmp_path / "m.onnx"),
    ):
        with pytest.raises(ipusim.Error, match="weights has changed since the model was opened"):
            use()
    assert_same_bits(training.weights(), trained)
    assert sorted(files(tmp_path)) == ["first.onnx", "weights"]


@pytest.mark.parametrize(
    ("method", "name"), [("save", "weights"), ("save_checkpoint", "weights"), ("save_checkpoint", "first.onnx")]
)
def test_a_session_does_not_write_over_the_files_that_it_reads(external, tmp_path, method, name):
    before = files(tmp_path)
    with pytest.raises(ipusim.Error, match="are the same file"):
        getattr(TrainingSession(external, SGD()), method)(tmp_path / name)
    assert files(tmp_path) == before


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
