import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import ipusim
from support.running import assert_same_bits
from support.training import EVERY_KIND_OF_STATE, batch, dropout_net

# Written by `trained(3).save_checkpoint(VERSION_1, {"step": 3})`, in the middle of an accumulation.
VERSION_1 = Path(__file__).parent.parent / "data" / "dropout_net_v1.checkpoint"


def trained(steps, model=None, **changes):
    """Without fusion the gradients are stored in half precision, so that the first loss scale overflows."""
    session = ipusim.TrainingSession(model or dropout_net(), **EVERY_KIND_OF_STATE | {"fuse": False} | changes)
    for step in range(steps):
        session.step(*batch(step))
    return session


def test_a_checkpoint_goes_on_with_the_same_bits_from_any_step(tmp_path):
    calm, other, results, sizes = trained(0), trained(1), [], [6, 6, 6, 3, 6, 6, 6, 6]
    for step, size in enumerate(sizes):
        calm.save_checkpoint(tmp_path / str(step), {"step": step})
        results.append(calm.step(*batch(step, size)))
    assert any(result.skipped for result in results)
    assert any(result.updated for result in results)
    for first in (0, 3, 4, 7):
        assert other.load_checkpoint(tmp_path / str(first)) == {"step": first}
        assert [other.step(*batch(step, sizes[step])) for step in range(first, 8)] == results[first:]
        assert_same_bits(other.weights(), calm.weights())


def test_a_file_of_version_1_still_names_all_the_state():
    calm, resumed = trained(3), trained(0, tiles=3)
    assert resumed.load_checkpoint(VERSION_1) == {"step": 3}
    assert dict(resumed._runner.state()).keys() == dict(calm._runner.state()).keys()
    for step in range(3, 8):
        # Another CPU, and another count of tiles, may round differently.
        assert resumed.step(*batch(step)).loss == pytest.approx(calm.step(*batch(step)).loss, rel=0.01)


def test_where_the_weights_are_stored_does_not_matter(tmp_path):
    onnx.save(dropout_net(), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    assert trained(0, tmp_path / "model.onnx").load_checkpoint(VERSION_1) == {"step": 3}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": dropout_net(scale=2)}, "model"),
        ({"optimizer": ipusim.SGD(0.01)}, "optimiser: Adam, not SGD"),
        ({"optimizer": ipusim.Adam(0.02)}, "learning rate: 0.01, not 0.02"),
        ({"frozen": ["w1"]}, "choice of weights"),
        ({"accumulate": 3}, "accumulation: 2, not 3"),
        ({"precision": "float32"}, "precision: float16, not float32"),
        ({"seed": 1}, "seed: 0, not 1"),
    ],
)
def test_a_checkpoint_of_other_training_is_refused(changes, cause):
    with pytest.raises(ipusim.Error, match=f"is a checkpoint of training with another {cause}"):
        trained(0, **changes).load_checkpoint(VERSION_1)


def rewritten(path, change):
    with zipfile.ZipFile(VERSION_1) as old, zipfile.ZipFile(path, "w") as new:
        header = json.loads(old.read("header.json"))
        change(header)
        for name in old.namelist():
            new.writestr(name, json.dumps(header) if name == "header.json" else old.read(name))
    return path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: header.update(version=2), "version 2, but this ipusim reads version 1"),
        (lambda header: header.update(format="other"), "not an ipusim checkpoint"),
        (lambda header: header.pop("settings"), "damaged"),
        (lambda header: header["arrays"][0].update(shape=[7, 7]), "damaged"),
        (lambda header: header["arrays"][0].update(dtype="object"), "tiles cannot hold"),
    ],
)
def test_a_bad_header_is_named(tmp_path, change, message):
    with pytest.raises(ipusim.Error, match=message):
        trained(0).load_checkpoint(rewritten(tmp_path / "bad", change))


def test_a_damaged_file_is_refused_and_changes_nothing(tmp_path):
    session, good, path = trained(2), VERSION_1.read_bytes(), tmp_path / "bad"
    before, random = session.weights(), np.random.default_rng(0)
    in_an_array = good.index(b"arrays/9") + len(b"arrays/9")
    flipped = good[:in_an_array] + bytes([good[in_an_array] ^ 1]) + good[in_an_array + 1 :]
    for data in (flipped, *(good[:length] for length in random.integers(2, len(good), 20))):
        path.write_bytes(data)
        with pytest.raises(ipusim.Error, match="truncated or damaged"):
            session.load_checkpoint(path)
    onnx.save(dropout_net(), path)
    with pytest.raises(ipusim.Error, match="not an ipusim checkpoint"):
        session.load_checkpoint(path)
    assert_same_bits(session.weights(), before)


def test_a_position_that_json_cannot_hold_is_refused(tmp_path):
    with pytest.raises(ipusim.Error, match="position must be plain data"):
        trained(0).save_checkpoint(tmp_path / "file", np.zeros(2))
    assert not list(tmp_path.iterdir())
