import contextlib
import gzip
import os
import pickle

import numpy as np
import onnx
import pytest

from ipusim.errors import Error
from ipusim.frontend.onnx.load import load_model

TEXT = """<ir_version: 8, opset_import: ["" : 18], doc_string: "café
au lait">
# A comment: é
tiny (float[batch, 2] x) => (float[batch, 2] y) <float[2] w = {1, 2}> {
    y = Add(x, w)
}
"""


@pytest.fixture
def proto():
    return onnx.parser.parse_model(TEXT)


def refusal(path):
    with pytest.raises(Error) as caught:
        load_model(path)
    message = str(caught.value)
    assert str(path) in message
    assert len(message.replace(str(path), "")) < 500
    return message


def test_a_proto_is_neither_copied_nor_changed(proto):
    model = load_model(proto)
    assert model.proto is proto
    assert proto == onnx.parser.parse_model(TEXT)
    assert (model.name, model.folder) == ("tiny", None)


@pytest.mark.parametrize("name", ["m.onnx", "m.ONNX", "m.pb", "m", "m.json", "m.textproto"])
def test_files_load_in_the_format_of_their_suffix(proto, tmp_path, monkeypatch, name):
    onnx.save(proto, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    model = load_model(name)
    assert (model.proto, model.name, model.folder) == (proto, name, tmp_path.resolve())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["m.onnxtxt", "m.txt", "m.TXT"])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_text_reads_the_same_however_it_was_saved(proto, tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(TEXT, encoding=encoding, newline=newline)
    assert load_model(tmp_path / name).proto == proto


def test_external_data_is_left_on_disk(proto, tmp_path):
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.ones(2, np.float32), "w"))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    (tmp_path / "w.bin").unlink()
    assert not load_model(tmp_path / "m.onnx").proto.graph.initializer[0].raw_data


def test_a_linked_model_keeps_the_folder_of_its_link(proto, tmp_path):
    onnx.save(proto, tmp_path / "blob")
    link = tmp_path / "snapshot" / "m.onnx"
    link.parent.mkdir()
    link.symlink_to("../blob")
    assert load_model(link).folder == link.parent.resolve()


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    assert "does not exist" in refusal(tmp_path / "m.onnx")
    assert "is a folder" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.onnx", b"", "is empty"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        ("m.pt", b"PK\x03\x04\0\0", "zip archive"),
        ("m.pt", pickle.dumps({"weight": 1}), "pickle"),
        ("m.h5", b"\x89HDF\r\n", "HDF5"),
        ("m.bin", b'\n\0\0\0\0\0\0\0{"w":{}}', "safetensors"),
        ("m.gz", gzip.compress(b"model"), "gzip"),
        ("m.npy", b"\x93NUMPY\x01\x00", "NumPy array"),
        ("m.onnx", b"\n<!DOCTYPE html>", "web page"),
        ("m.onnx", b"not a model at all", "is not an ONNX model"),
        ("m.onnx", TEXT.encode(), "*.onnxtxt"),
        ("m.onnx", onnx.parser.parse_model(TEXT).SerializeToString()[:50], "truncated or damaged"),
        ("m.pb", onnx.numpy_helper.from_array(np.ones(2)).SerializeToString(), "has no graph"),
        ("m.txt", TEXT.encode("utf-16"), "not UTF-8"),
        ("m.txt", TEXT.replace("Add(x, w)", "Add(x w)").encode(), "line: 5"),
        ("m.txt", b"word " * 10_000, "onnxtxt format"),
        ("m.json", b'{"hidden_size": 384}', "json format"),
        ("m.textproto", b"graph {", "textproto format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model_is_named_for_what_it_is(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    assert cause in refusal(tmp_path / name).replace(str(tmp_path), "")


def test_a_file_too_large_for_a_model_is_refused_unread(tmp_path):
    path = tmp_path / "model.onnx_data"
    path.touch()
    os.truncate(path, 2**31 + 1)
    assert "2 GiB" in refusal(path)


def test_every_truncation_is_refused(proto, tmp_path):
    data = proto.SerializeToString()
    for length in range(len(data)):
        (tmp_path / "m.onnx").write_bytes(data[:length])
        refusal(tmp_path / "m.onnx")


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("form", ["onnx", "onnxtxt", "json", "textproto"])
def test_a_damaged_file_loads_or_is_refused(proto, tmp_path, form):
    path = tmp_path / f"m.{form}"
    onnx.save(proto, path)
    clean = path.read_bytes()
    random = np.random.default_rng(0)
    for position in range(len(clean)):
        path.write_bytes(clean[:position] + random.bytes(1) + clean[position + 1 :])
        with contextlib.suppress(Error):
            load_model(path)


def test_a_model_needs_outputs(proto):
    del proto.graph.output[:]
    with pytest.raises(Error, match="no graph outputs"):
        load_model(proto)


def test_a_model_needs_an_opset(proto):
    del proto.opset_import[:]
    with pytest.raises(Error, match="declares no opset"):
        load_model(proto)


@pytest.mark.parametrize("domain", ["", "ai.onnx"])
def test_only_the_default_domain_is_held_to_the_newest_opset(proto, domain):
    newest = onnx.defs.onnx_opset_version()
    proto.opset_import[0].CopyFrom(onnx.helper.make_opsetid(domain, newest))
    proto.opset_import.add(domain="com.example", version=1000)
    load_model(proto)
    proto.opset_import[0].version += 1
    with pytest.raises(Error, match=f"opset {newest + 1}, but .* up to {newest}"):
        load_model(proto)


def test_other_python_values_are_refused(proto):
    with pytest.raises(Error, match="not bytes"):
        load_model(proto.SerializeToString())
