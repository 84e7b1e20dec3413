"""Tests of the file permissions that atomic writes preserve.

Training writes the files `RUN_FILENAMES` to a staging directory, from which they are moved to its output directory.
"""

import os

import pytest

from latewood.core.atomic_write import open_atomic
from latewood.core.output_checks import MODEL_FILENAME, ROWS_FILENAME, RUN_FILENAMES
from latewood.runs import directory


@pytest.fixture(autouse=True)
def default_umask():
    """Set the umask under which a new file has mode 0o644."""
    original_umask = os.umask(0o022)
    yield
    os.umask(original_umask)


def get_mode(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o400])
def test_open_atomic_preserves_mode_and_is_private_while_writing(tmp_path, mode):
    path = tmp_path / "out.csv"
    with open_atomic(path) as file:
        file.write(b"old")
    assert get_mode(path) == 0o644

    path.chmod(mode)
    with open_atomic(path) as file:
        assert os.fstat(file.fileno()).st_mode & 0o077 == 0  # No access for the group or for others.
        file.write(b"new")
    assert get_mode(path) == mode
    assert path.read_bytes() == b"new"


def test_staging_directory_preserves_modes_of_replaced_files(tmp_path):
    existing_path = tmp_path / ROWS_FILENAME
    existing_path.touch(0o600)
    with directory.lock_directory(tmp_path), directory.open_staging_directory(tmp_path) as staging_directory:
        assert get_mode(staging_directory) == 0o700
        for name in RUN_FILENAMES:
            (staging_directory / name).write_text("new")
    assert existing_path.read_text() == "new"
    assert get_mode(existing_path) == 0o600
    assert get_mode(tmp_path / MODEL_FILENAME) == 0o644
