import errno
import io
import os
import stat

import pytest

from ipusim.errors import Error
from ipusim.support.files import check_writable, open_input, write_whole


def write(path, data=b"new", failure=None):
    with write_whole(path) as file:
        file.write(data)
        if failure:
            raise failure


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "out.bin"
    path.write_bytes(b"old")
    return path


def test_the_old_file_stays_until_the_new_one_is_whole(old):
    with write_whole(old) as file:
        file.write(b"new")
        file.flush()
        assert old.read_bytes() == b"old"
    assert old.read_bytes() == b"new"
    assert list(old.parent.iterdir()) == [old]


@pytest.mark.parametrize(
    ("failure", "raised", "message"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt, None),
        (OSError(errno.ENOSPC, "No space left on device"), Error, r"cannot write .*out\.bin: No space left"),
    ],
)
def test_a_failed_write_spares_the_old_file_and_leaves_no_other(old, failure, raised, message):
    with pytest.raises(raised, match=message):
        write(old, failure=failure)
    assert old.read_bytes() == b"old"
    assert list(old.parent.iterdir()) == [old]


def test_a_text_wrapper_may_close_the_file(old):
    with write_whole(old) as file, io.TextIOWrapper(file, encoding="utf-8") as text:
        text.write("new")
    assert old.read_bytes() == b"new"


def test_permissions_are_those_of_a_plain_write(old):
    write(old.with_name("fresh"))
    assert old.with_name("fresh").stat().st_mode == old.stat().st_mode
    old.chmod(0o600)
    write(old)
    assert stat.S_IMODE(old.stat().st_mode) == 0o600


def test_a_link_is_written_through(old):
    link = old.with_name("link")
    link.symlink_to(old.name)
    write(link)
    assert link.is_symlink()
    assert old.read_bytes() == b"new"


def test_the_longest_file_name_works(tmp_path):
    write(tmp_path / ("n" * 255))


@pytest.mark.parametrize("action", [write, check_writable])
@pytest.mark.parametrize(
    ("name", "message"),
    [(".", "is a folder"), ("new/", "is a folder"), ("no/out", "no folder"), ("pipe", "pipe"), ("n" * 300, "too long")],
)
def test_impossible_destinations_are_refused(tmp_path, action, name, message):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Error, match=f"cannot write .*{message}"):
        action(f"{tmp_path}/{name}")
    assert (tmp_path / "pipe").is_fifo()


def test_a_read_only_file_is_not_replaced(old):
    old.chmod(0o444)
    with pytest.raises(Error, match="read-only"):
        write(old)
    assert old.read_bytes() == b"old"


def test_checking_changes_nothing(old):
    check_writable(old)
    check_writable(old.with_name("fresh"))
    assert list(old.parent.iterdir()) == [old]
    assert old.read_bytes() == b"old"


def test_reading_a_pipe_is_refused_and_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Error, match="is a pipe"), open_input(tmp_path / "pipe"):
        pass
