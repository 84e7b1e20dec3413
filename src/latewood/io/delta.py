"""Delta Lake tables, which Polars reads through their transaction log."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from latewood.core.errors import LatewoodError, make_missing_extra_error
from latewood.io.parquet import ColumnarScan

if TYPE_CHECKING:
    import deltalake

DELTA_LOG_DIRECTORY = "_delta_log"


@dataclass(frozen=True)
class DeltaTable:
    """A reference to a Delta Lake table.

    Attributes:
        path: The table's root directory.
        version: The commit to read, or None for the latest.
    """

    path: Path
    version: int | None = None

    def __str__(self) -> str:
        return str(self.path)

    def pin_version(self) -> "DeltaTable":
        """Return a reference with an explicit version and an absolute path, so that later reads see no newer commit."""
        with self._open_log() as log:
            return DeltaTable(self.path.absolute(), log.version())

    @contextmanager
    def open_scan(self) -> Iterator[ColumnarScan]:
        """Open a lazy scan of the table.

        Raises:
            LatewoodError: If `deltalake` is not installed or cannot read the table.
        """
        with self._open_log() as log:
            yield ColumnarScan(pl.scan_delta(log))

    @contextmanager
    def _open_log(self) -> Iterator["deltalake.DeltaTable"]:
        try:
            import deltalake
        except ImportError:
            raise make_missing_extra_error("delta") from None
        try:
            yield deltalake.DeltaTable(self.path.resolve(), version=self.version)
        except deltalake.exceptions.DeltaError as error:
            reason = str(error).partition("\n")[0]
            raise LatewoodError(
                f'the Delta table "{self.path}" cannot be read ({reason}).',
                "Export its current version to Parquet outside that directory, and pass the export.",
            ) from None
