"""Atomic file replacement: write to a temporary file in the same directory, sync it, then rename it."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from latewood.core.errors import LatewoodError

_STDOUT_DESCRIPTOR = 1
_MAX_NAME_PREFIX_LENGTH = 100  # Characters. File systems limit the length of the temporary file's name.


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a binary file that replaces `path` only if the block ends without an exception.

    Missing parent directories are created, symbolic links are followed, and an existing file's permissions are
    preserved. Standard output, devices and pipes are written directly, and so not atomically.

    Raises:
        LatewoodError: If `path` is a directory.
    """
    if path.is_dir():
        raise LatewoodError(f'"{path}" is a directory.', "Name a file.")
    if _is_stdout(path):  # Replacing it would discard the content that a shell's `>>` appends to.
        with open(_STDOUT_DESCRIPTOR, "wb", closefd=False) as stream:
            yield stream
        return
    if path.exists() and not path.is_file():  # A device or a pipe cannot be replaced.
        with path.open("wb") as device:
            yield device
        return

    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name[:_MAX_NAME_PREFIX_LENGTH]}.{uuid.uuid4().hex[:8]}.partial")
    # A replacement stays private until it gets the permissions of the existing file, which may be restrictive.
    mode = 0o600 if path.exists() else 0o666
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            copy_permissions(path, temporary_path)
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _is_stdout(path: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(_STDOUT_DESCRIPTOR))
    except OSError:
        return False


def copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode, group and owner of `source`, if it exists, to `destination`, as far as this process may."""
    try:
        source_stat = source.stat()
    except FileNotFoundError:
        return
    mode = stat.S_IMODE(source_stat.st_mode)
    if hasattr(os, "chown"):
        with suppress(OSError):  # The group comes first, since changing the owner needs more privileges.
            os.chown(destination, -1, source_stat.st_gid)
            os.chown(destination, source_stat.st_uid, -1)
    if destination.stat().st_gid != source_stat.st_gid:
        mode &= ~stat.S_IRWXG  # One group's permissions must not pass to another group.
    with suppress(OSError):  # Some file systems have no modes.
        destination.chmod(mode)
