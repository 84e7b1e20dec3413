"""Opening files as byte streams and text: decompression with a size limit, format signatures, and encodings."""

import bz2
import gzip
import io
import itertools
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import chardet

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.io.options import MAX_LINE_LENGTH, build_size_limit_error

ZIP_SIGNATURE = b"PK\3\4"
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, NotImplementedError, UnicodeError)
_ZIP_ENCRYPTED_FLAG = 1
_WORKBOOK_MEMBER_NAMES = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}  # Of xlsx, xlsb and ods.
_IGNORED_MEMBER_PREFIXES = (".", "readme", "license")
_CANDIDATE_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
# Keyed by a regular expression for the file's first bytes.
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_EXTRACT_REMEDY = "Extract it, and pass the extracted file."
_CONVERT_REMEDY = "Save it as Parquet or CSV."
# The signature, description and remedy of each format that would otherwise be mistaken for text in an unknown encoding.
_UNSUPPORTED_FORMATS = {
    rb"\x28\xb5\x2f\xfd": ("compressed with Zstandard", _EXTRACT_REMEDY),
    rb"\x04\x22\x4d\x18": ("compressed with LZ4", _EXTRACT_REMEDY),
    rb"7z\xbc\xaf": ("a 7z archive", _EXTRACT_REMEDY),
    rb"Rar!\x1a": ("a RAR archive", _EXTRACT_REMEDY),
    rb".{257}ustar(\x00|  \x00)": ("a tar archive", _EXTRACT_REMEDY),
    rb"ORC[\x00-\x08\x0a\x11]": ("in ORC format", _CONVERT_REMEDY),
    rb"\x89HDF": ("in HDF5 format", _CONVERT_REMEDY),
    rb"FEA1.*\x00": ("in Feather 1 format", _CONVERT_REMEDY),
    rb"\x80[\x02-\x05]": ("a Python pickle", _CONVERT_REMEDY),
    rb"(RDX[23]\n)?X\n\x00\x00": ("an R data file", _CONVERT_REMEDY),
    rb"\$FL[23]@": ("an SPSS file", _CONVERT_REMEDY),
    rb"<stata_dta>|[\x71-\x73][\x01\x02]\x01\x00": ("a Stata file", _CONVERT_REMEDY),
    rb"\x00{12}\xc2\xea\x81\x60": ("a SAS file", _CONVERT_REMEDY),
    rb"\x93NUMPY": ("a NumPy array", _CONVERT_REMEDY),
    rb"%PDF-": ("a PDF document", _CONVERT_REMEDY),
}

StreamOpener = Callable[[], IO[bytes]]  # Each call opens the same content again, at its start.


@contextmanager
def wrap_corruption_errors(*error_types: type[BaseException]) -> Iterator[None]:
    """Convert `error_types` to a `LatewoodError` that reports a corrupt file.

    Wrap only the call to a third-party reader, so that a bug in latewood is not blamed on the file.
    """
    try:
        yield
    except error_types as error:
        reason = str(error).partition("\n")[0]
        raise LatewoodError(f"the content is corrupt or truncated ({reason}).", "Save or copy it again.") from None


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Prefix the message of any `LatewoodError` with `path`."""
    try:
        yield
    except LatewoodError as error:
        raise LatewoodError(f'in "{path}", {error.problem}', error.remedy) from None


def open_binary_file(path: Path) -> IO[bytes]:
    """Open `path` for reading bytes, and raise `LatewoodError` if the operating system refuses."""
    try:
        return path.open("rb")
    except OSError as error:
        raise LatewoodError(f"nothing can be read ({error.strerror}).", "Check the file's permissions.") from None


def build_decompressing_opener(path: Path, max_bytes: float) -> StreamOpener | None:
    """Build an opener for the decompressed content of a gzip, bzip2, xz or zip file.

    Args:
        path: The file. Its format is detected from its first bytes.
        max_bytes: Limit on the decompressed size. Reading past it raises `LatewoodError`.

    Returns:
        The opener, or None if the file is a workbook or is not compressed.

    Raises:
        LatewoodError: If a zip archive is corrupt, encrypted or too large, or does not hold exactly one data file.
    """
    with open_binary_file(path) as stream:
        first_bytes = stream.read(16)
    decompressors = (function for signature, function in _DECOMPRESSORS.items() if re.match(signature, first_bytes))
    if open_compressed := next(decompressors, None):
        return lambda: io.BufferedReader(_SizeLimitedStream(open_compressed(path), max_bytes))
    if first_bytes.startswith(ZIP_SIGNATURE):
        return _build_zip_member_opener(path, max_bytes)
    return None


def _build_zip_member_opener(path: Path, max_bytes: float) -> StreamOpener | None:
    """Build an opener for the only data file in a zip archive, or return None if the archive is a workbook."""
    with wrap_corruption_errors(*ZIP_ERRORS), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if any(member.flag_bits & _ZIP_ENCRYPTED_FLAG for member in members):
        raise LatewoodError("the content is locked with a password.", _EXTRACT_REMEDY)
    if any(member.filename in _WORKBOOK_MEMBER_NAMES for member in members):
        return None
    data_members = [
        member
        for member in members
        if not member.is_dir() and not Path(member.filename).name.casefold().startswith(_IGNORED_MEMBER_PREFIXES)
    ]
    if len(data_members) != 1:
        names = format_quoted_names(member.filename for member in data_members)
        raise LatewoodError(
            f"there are {len(data_members)} files ({names}).", "Extract the archive, and pass the files to read."
        )
    [data_member] = data_members
    if data_member.file_size > max_bytes:
        raise build_size_limit_error("the content")

    def open_member() -> IO[bytes]:
        with wrap_corruption_errors(*ZIP_ERRORS), zipfile.ZipFile(path) as archive:
            stream = archive.open(data_member)
        return io.BufferedReader(_SizeLimitedStream(stream, max_bytes))

    return open_member


class _SizeLimitedStream(io.RawIOBase):
    """A wrapper for a decompressing stream that raises `LatewoodError` on corrupt data or after `max_bytes`."""

    def __init__(self, stream: Any, max_bytes: float) -> None:
        self._stream = stream
        self._remaining_bytes = max_bytes

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with wrap_corruption_errors(*ZIP_ERRORS):
            byte_count = self._stream.readinto(buffer)
        self._remaining_bytes -= byte_count
        if self._remaining_bytes < 0:
            raise build_size_limit_error("the content")
        return int(byte_count)

    def close(self) -> None:
        self._stream.close()
        super().close()


def check_supported_format(first_bytes: bytes) -> None:
    """Raise `LatewoodError` if a file's `first_bytes` have the signature of an unsupported binary format."""
    for signature, (description, remedy) in _UNSUPPORTED_FORMATS.items():
        if re.match(signature, first_bytes, re.DOTALL):
            raise LatewoodError(f"the content is {description}, which latewood does not read.", remedy)


def detect_encoding(open_stream: StreamOpener) -> str:
    """Return the name of the codec for the text file that `open_stream` opens.

    Detection uses the first block that is not ASCII, since ASCII does not distinguish the candidate encodings.
    """
    with open_stream() as stream:
        blocks = iter(partial(stream.read, 2**17), b"")
        sample = next(blocks, b"")
        for block in itertools.chain([sample], blocks):
            if not block.isascii():
                sample = block + stream.read(2**12)  # The block may end inside a multi-byte character.
                break
    return chardet.detect(sample, include_encodings=_CANDIDATE_ENCODINGS)["encoding"] or "utf-8"


def read_text_blocks(open_stream: StreamOpener, encoding: str, block_length: int | None) -> Iterator[str]:
    """Yield a file's text in blocks of complete lines, without a byte order mark. Every line ends in a line feed.

    Args:
        open_stream: Opens the file's bytes.
        encoding: The name of a Python text codec.
        block_length: Approximate number of characters per block, or None for a single block.

    Raises:
        LatewoodError: If `encoding` is unknown or does not match the bytes, or a line is too long.
    """
    with open_stream() as stream:
        try:
            text_stream = io.TextIOWrapper(stream, encoding)
        except LookupError:
            raise LatewoodError(f'"{encoding}" is not an encoding.', _format_encoding_remedy()) from None
        block = _read_block(text_stream, block_length).removeprefix("\ufeff")
        while block:
            yield block if block.endswith("\n") else block + "\n"
            block = _read_block(text_stream, block_length)


def _read_block(text_stream: io.TextIOWrapper, block_length: int | None) -> str:
    """Read `block_length` characters and the remainder of the last line."""
    try:
        block = text_stream.read(block_length)
        line_remainder = text_stream.readline(MAX_LINE_LENGTH)
    except UnicodeError as error:
        raise LatewoodError(f"the bytes cannot be read as text ({error}).", _format_encoding_remedy()) from None
    if len(line_remainder) == MAX_LINE_LENGTH:
        raise LatewoodError(
            f"a line is longer than {MAX_LINE_LENGTH >> 20} MB.",
            "Check that this is a table, with one row on each line.",
        )
    return block + line_remainder


def _format_encoding_remedy() -> str:
    return f"Name the file's encoding, such as {format_argument('encoding', 'cp1250')}."
