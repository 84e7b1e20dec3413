"""Store a large table's shards on disk, with their checksums and the rule that assigned rows to them.

A shard is a Parquet file, `<index>.parquet`, with a subset of the rows sorted by `SORT_KEY_COLUMN`. Rows of one entity,
such as a customer, are in one shard.
"""

import io
import re
import shutil
import tempfile
import uuid
import weakref
import zlib
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

from latewood.core.atomic_write import copy_permissions, open_atomic
from latewood.core.errors import LatewoodError
from latewood.data.sort_keys import hash_to_unit_interval

SORT_KEY_COLUMN = "latewood: place"  # Holds `Dataset.times`. Saved runs depend on this name.
_DIRECTORY_NAME_PATTERN = re.compile(r"shards-[0-9a-f]{32}(\.partial)?")


class Partitioner(msgspec.Struct, frozen=True):
    """Assigns rows to shards, by the hash of their entity or else at random.

    Attributes:
        shard_count: The number of shards.
        entity_column: The column to hash, if any.
        oversized_entity_hashes: The hashes of entities that are too large for one shard, and are assigned at random.
    """

    shard_count: int = msgspec.field(name="count")
    entity_column: str | None = msgspec.field(default=None, name="entity")
    oversized_entity_hashes: tuple[float, ...] = msgspec.field(default=(), name="common")

    def assign_shards(self, frame: pl.DataFrame, generator: np.random.Generator) -> np.ndarray:
        """Return the int16 shard index of each row of `frame`, shape (row_count,).

        `generator` assigns the rows that have no entity, or an oversized one.
        """
        keys = generator.random(frame.height)
        if self.entity_column and self.entity_column in frame.columns:
            entities = frame[self.entity_column]
            entity_hashes = hash_to_unit_interval(entities)
            is_hashed = entities.is_not_null().to_numpy() & ~np.isin(entity_hashes, self.oversized_entity_hashes)
            keys = np.where(is_hashed, entity_hashes, keys)
        return (keys * self.shard_count).astype(np.int16)


class ShardStoreRecord(msgspec.Struct, frozen=True):
    """The serialized form of a `ShardStore`. `directory_name` is relative to the run directory."""

    directory_name: str = msgspec.field(name="name")
    partitioner: Partitioner = msgspec.field(name="dealing")
    checksums: tuple[int, ...]
    sentinel_counts: tuple[tuple[float, int], ...] | None = None


class ShardDirectory:
    """A directory of shards. A temporary one is deleted when this object is garbage collected."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._finalizer: weakref.finalize | None = None

    @classmethod
    def create_temporary(cls, parent_directory: Path | None) -> "ShardDirectory":
        """Create a private directory with the suffix ".partial" in `parent_directory`.

        With None, it is created in the system's temporary directory.
        """
        parent_directory = (parent_directory or Path(tempfile.gettempdir())).absolute()
        parent_directory.mkdir(parents=True, exist_ok=True)
        directory = cls(parent_directory / f"shards-{uuid.uuid4().hex}.partial")
        directory.path.mkdir(mode=0o700)
        directory._finalizer = weakref.finalize(directory, shutil.rmtree, directory.path, ignore_errors=True)
        return directory

    def make_persistent(self) -> None:
        """Cancel the deletion of a temporary directory, give it its parent's permissions, and remove its suffix."""
        if self._finalizer and self._finalizer.detach():
            copy_permissions(self.path.parent, self.path)
            self.path = self.path.rename(self.path.with_suffix(""))

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return ShardDirectory, (self.path,)  # Omits the finalizer, so that a worker's copy deletes nothing.

    def get_shard_path(self, shard_index: int) -> Path:
        """Return the path of the file for shard `shard_index`, whether or not it exists."""
        return self.path / f"{shard_index}.parquet"

    def write_shard(self, shard_index: int, frame: pl.DataFrame) -> int:
        """Write `frame` atomically as shard `shard_index`, and return the file's CRC-32."""
        content = io.BytesIO()
        frame.write_parquet(content, compression="lz4", statistics=False)
        with open_atomic(self.get_shard_path(shard_index)) as file:
            file.write(content.getbuffer())
        return zlib.crc32(content.getbuffer())


@dataclass(frozen=True)
class ShardStore:
    """The written shards of one table.

    Attributes:
        directory: Holds the files.
        partitioner: The rule that assigned rows to shards.
        checksums: The CRC-32 of each shard's file.
        sentinel_counts: The target's sentinel values, such as -999, with their row counts in the entire table. If it
            is None, sentinels are detected in each shard separately.
    """

    directory: ShardDirectory
    partitioner: Partitioner
    checksums: tuple[int, ...]
    sentinel_counts: tuple[tuple[float, int], ...] | None = None

    @classmethod
    def from_record(cls, run_directory: Path, record: ShardStoreRecord) -> "ShardStore":
        """Return the store that `record` describes, without reading any shard.

        Raises:
            LatewoodError: If the record does not name a shard directory directly inside `run_directory`.
        """
        relative_path = Path(record.directory_name)
        if not is_shard_directory(relative_path) or relative_path.name != record.directory_name:
            raise _make_corruption_error(run_directory)
        directory = ShardDirectory(run_directory.absolute() / relative_path)
        return cls(directory, record.partitioner, record.checksums, record.sentinel_counts)

    @property
    def shard_count(self) -> int:
        return self.partitioner.shard_count

    def make_persistent(self) -> ShardStoreRecord:
        """Keep the shards after this process ends, and return the record with which to open them again."""
        self.directory.make_persistent()
        return ShardStoreRecord(self.directory.path.name, self.partitioner, self.checksums, self.sentinel_counts)

    def read_shard(self, shard_index: int, columns: list[str] | None = None) -> pl.DataFrame:
        """Read `columns` of shard `shard_index`, or all its columns with None.

        Raises:
            LatewoodError: If the file is missing, or does not match its checksum.
        """
        path = self.directory.get_shard_path(shard_index)
        if not path.is_file():
            raise _make_corruption_error(path)
        content = path.read_bytes()
        if zlib.crc32(content) != self.checksums[shard_index]:
            raise _make_corruption_error(path)
        return pl.read_parquet(content, columns=columns)


def is_shard_directory(path: Path) -> bool:
    """Return whether `path` is named like a shard directory, whether temporary or persistent."""
    return bool(_DIRECTORY_NAME_PATTERN.fullmatch(path.name))


def _make_corruption_error(path: Path) -> LatewoodError:
    return LatewoodError(
        f'"{path}" is missing, or has changed since it was saved.',
        "Copy the whole run directory again, or train again. With a cluster, every worker must see it at that path.",
    )
