import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from ipusim.errors import Error
from ipusim.frontend.onnx.external import ExternalData
from ipusim.frontend.onnx.tensors import read_sparse_tensor, read_tensor

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)
NUMERIC_TYPES = sorted(set(onnx.helper.get_all_tensor_dtypes()) - {TensorProto.STRING})


def external(location="w.bin", data_type=TensorProto.FLOAT, dims=(2, 3), **entries):
    tensor = TensorProto(name="w", data_type=data_type, dims=dims, data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def beside(folder):
    return ExternalData(folder / "model.onnx")


def sparse(values, indices, dims=(2, 3)):
    return onnx.helper.make_sparse_tensor(
        numpy_helper.from_array(np.array(values, np.float32), "w"), numpy_helper.from_array(np.array(indices)), dims
    )


@pytest.fixture
def folder(tmp_path):
    """A model's folder with its data, and the same data in a file outside it."""
    (tmp_path / "model").mkdir()
    VALUES.tofile(tmp_path / "model" / "w.bin")
    VALUES.tofile(tmp_path / "outside.bin")
    return tmp_path / "model"


@pytest.mark.parametrize("data_type", NUMERIC_TYPES, ids=TensorProto.DataType.Name)
def test_every_type_reads_the_same_inline_and_external(tmp_path, data_type):
    values = np.array([1, 0, 1, 1, 0, 1, 1]).astype(onnx.helper.tensor_dtype_to_np_dtype(data_type))
    inline = numpy_helper.from_array(values)
    (tmp_path / "w.bin").write_bytes(b"head" + inline.raw_data + b"tail")
    for tensor in inline, external(data_type=data_type, dims=[7], offset=4, length=len(inline.raw_data)):
        result = read_tensor(tensor, beside(tmp_path))
        assert (result.dtype, result.tobytes()) == (values.dtype, values.tobytes())


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalars_and_empty_tensors_keep_their_shape(folder, shape):
    assert read_tensor(numpy_helper.from_array(np.zeros(shape)), None).shape == shape
    assert read_tensor(external(dims=shape), beside(folder)).shape == shape


def test_external_data_is_not_stored_in_the_proto(folder):
    tensor = external()
    np.testing.assert_array_equal(read_tensor(tensor, beside(folder)), VALUES)
    assert tensor == external()


@pytest.mark.parametrize("location", ["./w.bin", "sub/hard.bin", "sub/soft.bin", "sub/../w.bin"])
def test_any_path_within_the_folder_works(folder, location):
    (folder / "sub").mkdir()
    (folder / "sub" / "hard.bin").hardlink_to(folder / "w.bin")
    (folder / "sub" / "soft.bin").symlink_to("../w.bin")
    np.testing.assert_array_equal(read_tensor(external(location), beside(folder)), VALUES)


@pytest.mark.parametrize("location", ["../outside.bin", "{parent}/outside.bin", "link.bin", "up/outside.bin"])
def test_a_path_that_leaves_the_folder_is_refused(folder, location):
    (folder / "link.bin").symlink_to("../outside.bin")
    (folder / "up").symlink_to("..")
    with pytest.raises(Error, match="leaves the model's folder"):
        read_tensor(external(location.format(parent=folder.parent)), beside(folder))


@pytest.mark.parametrize("subfolder", ["", "onnx"])
@pytest.mark.parametrize("shared_store", [False, True])
def test_a_hugging_face_snapshot_works(tmp_path, subfolder, shared_store):
    repo = tmp_path / "models--a--b"
    folder, blob = repo / "snapshots" / "0123" / subfolder, repo / "blobs" / "4567"
    for path in folder, blob.parent, tmp_path / "blobs":
        path.mkdir(parents=True)
    if shared_store:
        blob.symlink_to("../../blobs/89ab")
    blob.write_bytes(VALUES.tobytes())
    (folder / "w.bin").symlink_to(blob)
    np.testing.assert_array_equal(read_tensor(external(), beside(folder)), VALUES)

    VALUES.tofile(repo / "other.bin")
    (folder / "other.bin").symlink_to(repo / "other.bin")
    for location in "other.bin", "../" * len(folder.relative_to(repo).parts) + "blobs/4567":
        with pytest.raises(Error, match="leaves the model's folder"):
            read_tensor(external(location), beside(folder))


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (external("gone.bin"), r"gone\.bin is missing"),
        (external(""), "not a file name"),
        (external("."), "is a folder"),
        (external("n" * 300), "is missing"),
        (external(offset=4), "has 24 bytes and needs 28"),
        (external(dims=[2**40]), "is truncated"),
        (external(length=20), r"20 bytes, but float32\[2, 3\] takes 24"),
        (external(offset=-4), "offset '-4' is not a number"),
        (external(length="many"), "length 'many' is not a number"),
        (TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[-1], float_data=[1]), "negative dimension"),
        (TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[2], float_data=[1]), r"not match .* float32\[2\]"),
        (TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[2], raw_data=b"12345"), "does not match"),
        (TensorProto(name="w", data_type=TensorProto.INT4, dims=[9], raw_data=b"1"), "does not match"),
        (TensorProto(name="w", data_type=99), "unknown element type 99"),
        (TensorProto(name="w"), "unknown element type 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tensor_is_refused_by_name(folder, tensor, message):
    with pytest.raises(Error, match=f"tensor 'w'.*{message}"):
        read_tensor(tensor, beside(folder))


def test_a_model_in_memory_does_not_read_from_the_working_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    with pytest.raises(Error, match="pass the model's path"):
        read_tensor(external(), None)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_tensors_take_flat_indices_or_coordinates(indices):
    expected = np.array([[0, 7, 0], [0, 0, 8]], np.float32)
    np.testing.assert_array_equal(read_sparse_tensor(sparse([7, 8], indices), None), expected, strict=True)


def test_a_sparse_tensor_without_values_needs_no_indices():
    tensor = sparse([], [])
    tensor.ClearField("indices")
    np.testing.assert_array_equal(read_sparse_tensor(tensor, None), np.zeros((2, 3), np.float32), strict=True)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (sparse([7], [6]), "outside its shape"),
        (sparse([7], [-1]), "outside its shape"),
        (sparse([7], [[0, 3]]), "outside its shape"),
        (sparse([7], [0, 1]), "index or coordinate for each"),
        (sparse([7], [0.5]), "float64 indices"),
        (sparse([7], [0], dims=[-1]), "negative dimension"),
        (sparse([7], [0], dims=[2**40, 2**40]), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_sparse_tensor_is_refused_by_name(tensor, message):
    with pytest.raises(Error, match=f"sparse tensor 'w'.*{message}"):
        read_sparse_tensor(tensor, None)
