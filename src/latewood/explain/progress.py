"""Progress reporting for contributions, which TreeSHAP can take minutes to compute."""

import sys
import time
from collections.abc import Callable

from latewood.display.progress import ProgressCallback

_MIN_ELAPSED_SECONDS = 1  # An earlier estimate would be unreliable.
_MIN_ANNOUNCED_SECONDS = 10  # A shorter job needs no estimate.


class ProgressEstimator:
    """Converts progress on one member of the ensemble to overall progress, and prints a slow job's duration once.

    Args:
        report_progress: Receives each increment of overall progress.
        row_count: The number of rows in the whole job.
        node_counts: The number of tree nodes in each member, to which its cost is taken to be proportional.
    """

    def __init__(self, report_progress: ProgressCallback, row_count: int, node_counts: list[int]) -> None:
        self._report_progress = report_progress
        self._row_count = row_count
        self._node_counts = node_counts
        self._start_time: float | None = None
        self._completed_fraction = 0.0
        self._has_printed_estimate = False

    def make_callback(self, batch_size: int, member_index: int) -> Callable[[float], None]:
        """Return a callback for the work of member `member_index` on `batch_size` rows.

        The callback takes each increment of progress, as a fraction of that work.
        """

        def report_batch_progress(batch_fraction: float) -> None:
            batch_weight = batch_size / self._row_count * self._node_counts[member_index] / sum(self._node_counts)
            self._add_progress(batch_fraction * batch_weight)

        return report_batch_progress

    def _add_progress(self, fraction: float) -> None:
        self._report_progress(None, fraction)
        self._completed_fraction += fraction
        if self._start_time is None:
            self._start_time = time.monotonic()
        elapsed_seconds = time.monotonic() - self._start_time
        if self._has_printed_estimate or elapsed_seconds <= _MIN_ELAPSED_SECONDS:
            return
        total_seconds = elapsed_seconds / self._completed_fraction
        if total_seconds > _MIN_ANNOUNCED_SECONDS:
            self._has_printed_estimate = True
            estimate = f"{total_seconds / 60:,.0f} minutes" if total_seconds > 100 else f"{total_seconds:.0f} seconds"
            print(f"SHAP takes about {estimate} for each {self._row_count:,} rows. Ctrl-C stops it.", file=sys.stderr)
