import contextlib
import io

import ml_dtypes
import numpy as np
import onnx
import pytest

from ipusim.errors import Error
from ipusim.frontend.tensor_files import read_array, read_arrays, write_arrays

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)
OBJECTS = np.array([{"a": 1}])


def saved(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


NPY = saved(np.save, VALUES)
NPZ = saved(np.savez_compressed, x=VALUES)
PB = onnx.numpy_helper.from_array(VALUES).SerializeToString()
FILES = pytest.mark.parametrize(
    ("read", "name", "content"),
    [(read_array, "x.npy", NPY), (read_array, "x.pb", PB), (read_arrays, "x.npz", NPZ)],
    ids=["npy", "pb", "npz"],
)


@pytest.mark.parametrize(
    ("name", "content"),
    [("x.npy", NPY), ("x.pb", PB), ("x.npy", saved(np.save, np.asfortranarray(VALUES.astype(">f4"))))],
    ids=["npy", "pb", "big-endian"],
)
def test_one_array_is_read_in_native_byte_order(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    np.testing.assert_array_equal(read_array(tmp_path / name), VALUES, strict=True)


def test_any_names_are_written_under_exactly_the_given_path(tmp_path):
    names = ["file", "allow_pickle", "a/b", "/layer1/Conv_output_0", "../up", "dir/", "y:0", "é"]
    arrays = {name: VALUES + index for index, name in enumerate(names)}
    path = tmp_path / "outputs"
    write_arrays(path, arrays)
    assert list(tmp_path.iterdir()) == [path]
    with np.load(path) as by_numpy:
        for result in read_arrays(path), dict(by_numpy):
            assert list(result) == names
            np.testing.assert_equal(result, arrays)


@pytest.mark.parametrize(
    "arrays",
    [{}, {"a": VALUES, "a.npy": VALUES.T}, {"scalar": np.array(True), "empty": np.zeros((0, 2), np.float16)}],
)
def test_odd_contents_come_back_as_they_were(tmp_path, arrays):
    write_arrays(tmp_path / "y.npz", arrays)
    result = read_arrays(tmp_path / "y.npz")
    assert list(result) == list(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(result[name], array, strict=True)


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [
        (ml_dtypes.bfloat16, np.float32),
        (ml_dtypes.float8_e4m3fn, np.float32),
        (ml_dtypes.float8_e5m2, np.float32),
        (ml_dtypes.int4, np.int8),
        (object, str),
    ],
)
def test_types_that_npy_lacks_are_widened(tmp_path, dtype, stored):
    write_arrays(tmp_path / "y.npz", {"y": np.arange(6).astype(dtype)})
    result = read_arrays(tmp_path / "y.npz")["y"]
    assert np.issubdtype(result.dtype, stored)
    np.testing.assert_array_equal(result, np.arange(6).astype(stored))


@pytest.mark.parametrize(
    ("read", "name", "content", "message"),
    [
        (read_array, "x.npy", saved(np.save, OBJECTS), "holds pickled objects"),
        (read_arrays, "x.npz", saved(np.savez, x=OBJECTS), "holds pickled objects"),
        (read_array, "x.npy", saved(np.save, VALUES.astype(ml_dtypes.bfloat16)), "save it as float32"),
        (read_array, "x.npy", NPY.replace(b"(2, 3), }" + b" " * 15, b"(2, 3" + b"0" * 15 + b"), }"), "too large"),
        (read_array, "x.csv", b"1,2,3", "is not a .npy file"),
        (read_array, "x.npz", NPZ, "is an archive"),
        (read_arrays, "x.npy", NPY, "is one array"),
        (read_arrays, "x.npz", b"1,2,3", "is not an .npz file"),
        (read_arrays, "x.pt", NPZ.replace(b"x.npy", b"x.pkl"), "holds 'x.pkl'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_wrong_kind_of_file_is_refused_by_name(tmp_path, read, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Error, match=f"{name} .*{message}"):
        read(tmp_path / name)


@FILES
def test_a_missing_file_and_every_truncation_are_refused(tmp_path, read, name, content):
    for length in range(len(content) + 1):
        with pytest.raises(Error, match=name):
            read(tmp_path / name)
        (tmp_path / name).write_bytes(content[:length])


@FILES
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_read_or_refused(tmp_path, read, name, content):
    random = np.random.default_rng(0)
    for position in range(len(content)):
        (tmp_path / name).write_bytes(content[:position] + random.bytes(1) + content[position + 1 :])
        with contextlib.suppress(Error):
            read(tmp_path / name)
