"""The container of a model file: a zip archive of `model.json`, NumPy arrays and a checksum.

In the JSON, each array is replaced by the name of its `.npy` entry. Nothing is pickled: decoding builds only the
requested types, so opening an untrusted file runs no code.
"""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeVar

import msgspec
import numpy as np

from latewood.core.atomic_write import open_atomic
from latewood.core.errors import LatewoodError

FORMAT_VERSION = 3

RecordT = TypeVar("RecordT")
UpgradeSteps = Mapping[str, Callable[[Any], None]]  # By field name, a function that edits its decoded JSON in place.
_ALLOWED_DTYPES = ("<f8", "<f4", "<i8", "<u8")
_DOCUMENT_NAME = "model.json"
_CHECKSUM_NAME = "checksum"
_MAX_COMPRESSION_RATIO = 50  # Rejects a zip bomb, but accepts a model file that was recompressed.
# What zipfile and NumPy's header parser raise for malformed bytes.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, KeyError, RuntimeError, ValueError)
_ARRAY_HEADER_ERRORS = (SyntaxError, TokenError, TypeError)


class _Document(msgspec.Struct):
    """The top level of `model.json`. The model is decoded only after the format version is checked."""

    format: Any
    model: msgspec.Raw = msgspec.Raw(b"null")


def save_archive(record: object, path: Path) -> None:
    """Atomically write `record`, which msgspec can encode except for NumPy values, as a model file at `path`."""
    arrays: dict[int, tuple[str, np.ndarray]] = {}  # By `id`, so that an array with two references is stored once.

    def encode_numpy_value(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        entry_name, _ = arrays.setdefault(id(value), (f"{len(arrays)}.npy", value))
        return entry_name

    document = msgspec.json.encode({"format": FORMAT_VERSION, "model": record}, enc_hook=encode_numpy_value)
    # Entries have a constant date, so that equal models have equal bytes, and are uncompressed, so that they load fast.
    with open_atomic(path) as file, zipfile.ZipFile(file, "w") as zip_file:
        zip_file.writestr(zipfile.ZipInfo(_DOCUMENT_NAME), document)
        for name, array in arrays.values():
            with zip_file.open(zipfile.ZipInfo(name), "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.ascontiguousarray(array), version=(1, 0), allow_pickle=False)
        zip_file.writestr(zipfile.ZipInfo(_CHECKSUM_NAME), _compute_checksum(zip_file))


def _compute_checksum(zip_file: zipfile.ZipFile) -> bytes:
    """Return a CRC-32 of the entries' names and CRCs. zipfile verifies each entry's CRC as it reads the entry."""
    entries = sorted((entry.filename, entry.CRC) for entry in zip_file.infolist() if entry.filename != _CHECKSUM_NAME)
    return b"%08x" % zlib.crc32(msgspec.json.encode(entries))


class ModelArchive:
    """A model file that is read into memory. Reading raises `LatewoodError` if it is corrupt or of a newer format.

    Attributes:
        path: The file's path.
        format_version: The version of the format in which it was saved.
        has_valid_checksum: Whether its entries are as they were saved. Always true in format 1, which has no checksum.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open_zip() as zip_file:
            uncompressed_size = sum(entry.file_size for entry in zip_file.infolist())
            if uncompressed_size > _MAX_COMPRESSION_RATIO * path.stat().st_size:
                raise ValueError(f"it decompresses to over {_MAX_COMPRESSION_RATIO} times its size")
            self._document = msgspec.json.decode(zip_file.read(_DOCUMENT_NAME), type=_Document)
        self.format_version = validate_format_version(self._document.format, path)
        with self._open_zip() as zip_file:
            self._arrays = {name: _read_array(zip_file, name) for name in zip_file.namelist() if name.endswith(".npy")}
            self.has_valid_checksum = True
            if self.format_version > 1:
                self.has_valid_checksum = zip_file.read(_CHECKSUM_NAME) == _compute_checksum(zip_file)

    def decode_record(self, record_type: type[RecordT], upgrade_steps: UpgradeSteps | None = None) -> RecordT:
        """Decode the model's JSON as `record_type`, after applying any `upgrade_steps`."""
        try:
            model_json = self._upgrade_json(upgrade_steps) if upgrade_steps else self._document.model
            return msgspec.json.decode(model_json, type=record_type, dec_hook=self._get_array)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise make_corrupt_file_error(self.path, error) from None

    def _upgrade_json(self, upgrade_steps: UpgradeSteps) -> bytes:
        # The other fields stay undecoded, since they may hold millions of labels.
        fields: dict[str, Any] = msgspec.json.decode(self._document.model, type=dict[str, msgspec.Raw])
        try:
            for name, upgrade_field in upgrade_steps.items():
                fields[name] = msgspec.json.decode(fields[name])
                upgrade_field(fields[name])
        except (AttributeError, LookupError, TypeError, ValueError) as error:  # The document is not validated yet.
            raise make_corrupt_file_error(self.path, f"its model.json has an unexpected shape: {error}") from None
        return msgspec.json.encode(fields)

    def _get_array(self, requested_type: type, name: Any) -> np.ndarray:
        if not isinstance(name, str) or name not in self._arrays:
            raise ValueError("an array is missing")
        return self._arrays[name]

    @contextmanager
    def _open_zip(self) -> Iterator[zipfile.ZipFile]:
        """Open the file, and report any failure to read it as corruption."""
        try:
            with zipfile.ZipFile(self.path) as zip_file:
                yield zip_file
        except _ZIP_ERRORS + _ARRAY_HEADER_ERRORS as error:
            raise make_corrupt_file_error(self.path, error) from None


def _read_array(zip_file: zipfile.ZipFile, name: str) -> np.ndarray:
    """Read an `.npy` entry. Its header is checked first, so that a false shape cannot exhaust memory."""
    with zip_file.open(name) as entry:
        np.lib.format.read_magic(entry)
        shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(entry)
        byte_count = zip_file.getinfo(name).file_size - entry.tell()
        if is_fortran_order or dtype.str not in _ALLOWED_DTYPES or math.prod(shape) * dtype.itemsize != byte_count:
            raise ValueError(f"{name} has an unsupported header, or one that does not match its size")
        entry.seek(0)
        return np.lib.format.read_array(entry, allow_pickle=False)


def validate_format_version(version: Any, path: Path) -> int:
    """Return the `version` that the file at `path` declares, or raise `LatewoodError` if it is not supported."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise LatewoodError(
            f'"{path}" has format {version!r}, and this latewood reads formats up to {FORMAT_VERSION}.',
            "Upgrade latewood.",
        )
    return int(version)


def make_corrupt_file_error(path: Path, cause: object) -> LatewoodError:
    """Return the error for a corrupt file at `path`, which quotes the first line of `cause`."""
    reason = str(cause).partition("\n")[0][:200]
    return LatewoodError(
        f'"{path}" is corrupt, or was not written by latewood ({reason}).', "Copy it again, or train it again."
    )
