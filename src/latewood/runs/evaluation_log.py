"""The log of test evaluations, which detects repeated scoring of the same test set.

The log is in the user's state directory, so that it outlives any one run. Each evaluation is stored as three files
of sorted 64-bit hashes: of the whole rows, of their times, and of their (time, target) pairs. A test set matches a
logged one by its whole rows, so that changing the time specification does not reset the count; or by its (time,
target) pairs, so that changing other columns does not reset it either.
"""

import hashlib
import os
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from platformdirs import user_state_path

from latewood.core.arguments import format_argument
from latewood.core.atomic_write import open_atomic
from latewood.core.config.plan import Plan
from latewood.core.errors import LatewoodError
from latewood.data.dataset import Dataset
from latewood.data.value_hashing import count_previous_duplicates, mix_bits
from latewood.preprocessing.hashing import compute_stable_row_hashes, hash_column, hash_floats

# A test set matches a logged one only if more than this fraction of its hashes are in the log entry.
_MIN_OVERLAP_FRACTION = 0.5
# Hashes per file. The smallest are stored (a bottom-k sketch): a uniform sample that is comparable between sets.
_SKETCH_SIZE = 20_000
# Permutations of the target that estimate the overlap expected by chance.
_PERMUTATION_COUNT = 20
# At most this many development rows, evenly spaced, are hashed into an evaluation's id.
_MAX_DEVELOPMENT_ROWS = 50_000

_ROWS_SUFFIX = ".hashes"
_TIMES_SUFFIX = ".times"
_PAIRS_SUFFIX = ".outcomes"


class RepeatedEvaluationError(LatewoodError):
    """The test set was scored before, and `again` is false."""


class _TestSetHashes(NamedTuple):
    """The uint64 hashes of a test set.

    Attributes:
        times: The hash of each row's time, in row order.
        targets: The hash of each row's target, in row order.
        sorted_rows: The distinct hashes of whole rows.
        sorted_times: The multiset of `times`.
        sorted_pairs: The multiset of (time, target) hashes.
    """

    times: np.ndarray
    targets: np.ndarray
    sorted_rows: np.ndarray
    sorted_times: np.ndarray
    sorted_pairs: np.ndarray


def register_test_evaluation(
    test_set: Dataset, development_set: Dataset, plan: Plan, allow_repeat: bool, should_persist: bool
) -> int:
    """Check an evaluation on `test_set` against the log, and optionally add it.

    Args:
        test_set: The rows to be scored.
        development_set: The rows that the evaluated model was fitted on.
        plan: The evaluated model's configuration.
        allow_repeat: Whether to accept a test set that a different evaluation has scored.
        should_persist: Whether to write the evaluation to the log.

    Returns:
        The number of evaluations on `test_set`, including this one. Repeating an evaluation with the same plan,
        development set and test set does not increase it.

    Raises:
        RepeatedEvaluationError: If a different evaluation scored `test_set` and `allow_repeat` is false.
        LatewoodError: If the log directory is not writable.
    """
    hashes = _hash_test_set(test_set, plan.target)
    evaluation_id = _compute_evaluation_id(hashes, development_set, plan)
    log_directory = Path(os.environ.get("LATEWOOD_HOME") or user_state_path("latewood")).expanduser() / "looks"
    try:
        log_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(log_directory / ".lock"):
            matches = [path for path in log_directory.glob(f"*{_ROWS_SUFFIX}") if _is_same_test_set(hashes, path)]
            if any(path.stem.endswith(evaluation_id) for path in matches):
                return len(matches)
            if matches and not allow_repeat:
                raise RepeatedEvaluationError(
                    "most of these test rows have been scored before, with another plan or by compare "
                    f"(test evaluations: {len(matches)}).",
                    "Compare plans by their validation scores. "
                    f"To test again anyway, pass {format_argument('again', True)}; the evaluation is counted.",
                )
            if should_persist:
                _write_log_entry(hashes, log_directory, evaluation_id)
    except OSError as error:
        raise LatewoodError(
            f'the test evaluation cannot be recorded in "{log_directory}" ({error.strerror}).',
            "Set LATEWOOD_HOME to a directory that you can write to.",
        ) from None
    return len(matches) + 1


def _hash_test_set(test_set: Dataset, target_name: str) -> _TestSetHashes:
    time_hashes = hash_floats(test_set.times, 0)
    target_hashes = hash_column(test_set.frame[target_name], 1)
    return _TestSetHashes(
        times=time_hashes,
        targets=target_hashes,
        sorted_rows=np.unique(compute_stable_row_hashes(test_set.frame)),
        sorted_times=_encode_multiset(time_hashes),
        sorted_pairs=_encode_multiset(time_hashes + target_hashes),
    )


def _encode_multiset(hashes: np.ndarray) -> np.ndarray:
    """Return one distinct hash per occurrence in `hashes`, sorted, so that set overlap counts duplicates."""
    return np.sort(mix_bits(hashes + count_previous_duplicates(hashes).astype(np.uint64)))


def _compute_evaluation_id(hashes: _TestSetHashes, development_set: Dataset, plan: Plan) -> str:
    stride = len(development_set) // _MAX_DEVELOPMENT_ROWS + 1
    development_hash = compute_stable_row_hashes(development_set.frame[::stride]).sum(keepdims=True)
    content = plan.compute_fingerprint().encode() + hashes.sorted_rows.tobytes() + development_hash.tobytes()
    return hashlib.sha256(content).hexdigest()[:24]


def _write_log_entry(hashes: _TestSetHashes, log_directory: Path, evaluation_id: str) -> None:
    # Entries are listed by their file of row hashes, so that file is written last.
    for suffix, sorted_hashes in (
        (_PAIRS_SUFFIX, hashes.sorted_pairs),
        (_TIMES_SUFFIX, hashes.sorted_times),
        (_ROWS_SUFFIX, hashes.sorted_rows),
    ):
        with open_atomic(log_directory / f"{time.strftime('%Y%m%d')}-{evaluation_id}{suffix}") as file:
            file.write(sorted_hashes[:_SKETCH_SIZE].astype("<u8").tobytes())


def _is_same_test_set(hashes: _TestSetHashes, rows_path: Path) -> bool:
    """Return whether `hashes` mostly overlap the log entry whose row hashes are in `rows_path`."""
    if _compute_overlap(hashes.sorted_rows, rows_path) > _MIN_OVERLAP_FRACTION:
        return True
    pairs_path = rows_path.with_suffix(_PAIRS_SUFFIX)
    if not pairs_path.exists():
        return False
    time_overlap = _compute_overlap(hashes.sorted_times, rows_path.with_suffix(_TIMES_SUFFIX))
    pair_overlap = _compute_overlap(hashes.sorted_pairs, pairs_path)
    if pair_overlap <= _MIN_OVERLAP_FRACTION:
        return False
    # A permutation test: an unrelated binary target over the same days matches many pairs by chance.
    generator = np.random.default_rng(0)
    chance_overlaps = [
        _compute_overlap(_encode_multiset(hashes.times + generator.permutation(hashes.targets)), pairs_path)
        for _ in range(_PERMUTATION_COUNT)
    ]
    midpoint = (time_overlap + np.mean(chance_overlaps)) / 2
    required_overlap = min(midpoint + np.std(chance_overlaps), time_overlap)
    return bool(pair_overlap >= required_overlap - 1e-9)


def _compute_overlap(hashes: np.ndarray, sketch_path: Path) -> float:
    """Estimate the fraction of `hashes` that are in the set whose sketch is stored in `sketch_path`."""
    sketch = np.fromfile(sketch_path, "<u8")
    comparable_hashes = hashes[hashes <= sketch[-1]] if len(sketch) == _SKETCH_SIZE else hashes
    return float(np.isin(comparable_hashes, sketch).mean()) if len(comparable_hashes) else 0.0
