"""Detects lookup columns that were computed from the target of the rows that they join.

A real attribute can at best know a group's expected target, so the group's observed mean differs from it by sampling
error. A column that was computed from those rows knows the sampling error too. That error is simulated by reweighting
each key's rows, as in a wild bootstrap with fixed weights. A column is a leak if it fits the observed means or sums
much better than the simulation allows, or if it copies an order statistic of each key's rows.

A lookup is a related table with one row per key, and the main rows hold the target. A draw is one simulated error.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl

from latewood.core.metrics.group_stats import subtract_group_means
from latewood.relational.columns import ColumnArray
from latewood.relational.label_separation import compute_separation_probability
from latewood.relational.screening import bin_column

_MIN_GROUPS = 5  # With fewer, no fit is significant.
_MAX_GROUPS = 3000  # More are subsampled, to bound the cost.
_MAX_ERROR_RATIO = 0.75  # Of a leaking column's residual to the simulated sampling error.
_SIGNIFICANCE_LEVEL = 1e-5
_MIN_DISCRETE_DEGREES = 12  # Of freedom. With fewer, counts may fit exactly by chance.
# A crossing is a group on the wrong side of a boundary between bins. A leak has far fewer than the simulation.
_MAX_CROSSING_RATIO = 0.3
_MIN_CROSSING_Z = 4.5
# For `compute_separation_probability`, which is conservative because its null hypothesis is the worst case.
_SEPARATION_SIGNIFICANCE = 1e-3
# The keys for which a column must equal an order statistic, as a fraction and as a count.
_MIN_MATCHED_FRACTION = 0.6
_MIN_MATCHED_KEYS = 20
_MIN_NESTED_FRACTION = 0.95  # Of the keys that agree with their group, in a column that is constant within groups.
_RECENT_FRACTIONS = (1.0, 0.5, 0.25)  # Of the rows. An aggregate may cover only a trailing window.
# In cycles per row. They are high and match no calendar cycle, so that trends and seasons cancel.
_WEIGHT_FREQUENCIES = (0.309, 0.363, 0.393, 0.447, 0.479)


class _KeySummary(NamedTuple):
    """The target's totals for each key that has main rows.

    Attributes:
        lookup_indices: Each key's row in the lookup.
        counts: The number of its main rows.
        sums: The sum of their target.
        errors: The simulated sampling error of `sums`. Shape (draw_count, key_count).
    """

    lookup_indices: np.ndarray
    counts: np.ndarray
    sums: np.ndarray
    errors: np.ndarray


@dataclass(frozen=True)
class _GroupStatistic:
    """A statistic of the target for each group of keys.

    Attributes:
        name: "mean" or "sum".
        lookup_indices: The lookup row of one key of each group.
        values: The observed statistic. Shape (group_count,).
        errors: Its simulated sampling error, with one row for each draw.
        sizes: A function of the row count that may explain `values` alone, as with one winner per race.
        draw_count: The effective number of independent draws in `errors`.
    """

    name: str
    lookup_indices: np.ndarray
    values: np.ndarray
    errors: np.ndarray
    sizes: np.ndarray
    draw_count: float

    @cached_property
    def orders(self) -> np.ndarray:
        """The order of the groups by `values`, then under each draw. Half an error stays in the range of the rows."""
        return np.argsort(np.vstack([self.values, self.values + self.errors / 2]), axis=1, kind="stable")


def find_target_aggregates(
    columns: Mapping[str, ColumnArray], names: Collection[str], lookup_indices: np.ndarray, target: np.ndarray
) -> dict[str, str]:
    """Return the name of the statistic of `target` that each leaking column follows.

    Args:
        columns: The lookup's columns. Each may also define groups of keys, as a region does of stores.
        names: The columns to check.
        lookup_indices: For each main row in time order, the lookup row that it joins, or -1. Shape (row_count,).
        target: The target of each main row, as floats. Rows where it is not finite are ignored.
    """
    is_valid = (lookup_indices >= 0) & np.isfinite(target)
    if not names or not is_valid.any():
        return {}
    rows = pl.DataFrame({"key": lookup_indices[is_valid], "value": target[is_valid]})
    statistic_by_name = _match_order_statistics({name: columns[name] for name in names}, rows)
    for recent_fraction in _RECENT_FRACTIONS:
        key_summary = _summarize_keys(rows.tail(int(np.ceil(recent_fraction * rows.height))))
        for groups, nested_names in _iter_groupings(columns, names, key_summary.lookup_indices):
            for statistic in _aggregate_groups(groups, key_summary):
                for name in nested_names:
                    if name not in statistic_by_name and _is_fitted_to_sampling_error(columns[name], statistic):
                        statistic_by_name[name] = statistic.name
    return statistic_by_name


def _summarize_keys(rows: pl.DataFrame) -> _KeySummary:
    """Sum the "value" column of `rows` by "key", and simulate the sampling error of each sum."""
    keys, indices, counts = np.unique(rows["key"].to_numpy(), return_inverse=True, return_counts=True)
    values = rows["value"].to_numpy()
    sums = np.bincount(indices, values)
    deviations = values - (sums / counts)[indices]
    positions = rows.select(pl.int_range(pl.len()).over("key")).to_series().to_numpy()
    taper = np.sin(np.pi * (positions + 0.5) / counts[indices])  # Without it, a truncated season would not cancel.
    errors = []
    for frequency in _WEIGHT_FREQUENCIES:
        weights = taper * np.cos(2 * np.pi * frequency * np.arange(counts.max()))[positions]
        variances = np.bincount(indices, weights**2) / counts - (np.bincount(indices, weights) / counts) ** 2
        errors.append(np.bincount(indices, weights * deviations) / np.sqrt(variances.clip(1e-12)))
    return _KeySummary(keys, counts, sums, np.array(errors))


def _iter_groupings(
    columns: Mapping[str, ColumnArray], names: Collection[str], keys: np.ndarray
) -> Iterator[tuple[np.ndarray, Collection[str]]]:
    """Yield a group index for each of `keys`, and those of `names` that are constant within the groups."""
    yield np.arange(len(keys)), names
    for column in columns.values():
        _, first_indices, groups = np.unique(column.values[keys], return_index=True, return_inverse=True)
        if not _MIN_GROUPS <= len(first_indices) < _MIN_NESTED_FRACTION * len(keys):
            continue
        other_indices = np.flatnonzero(first_indices[groups] != np.arange(len(keys)))[:_MAX_GROUPS]
        # Pair each key with the first key of its group.
        pairs = keys[[other_indices, first_indices[groups[other_indices]]]]
        nested_names = [
            name for name in names if _compute_equal_fraction(columns[name].values[pairs]) >= _MIN_NESTED_FRACTION
        ]
        yield groups, nested_names


def _compute_equal_fraction(pairs: np.ndarray) -> float:
    """Return the fraction of `pairs`, of shape (2, pair_count), that are equal or both missing."""
    return float(np.mean((pairs[0] == pairs[1]) | np.isnan(pairs).all(axis=0)))


def _aggregate_groups(groups: np.ndarray, key_summary: _KeySummary) -> list[_GroupStatistic]:
    """Return the mean and the sum for a sample of the groups with several rows. `groups` has an index per key."""
    counts = key_summary.counts
    sums = key_summary.sums
    errors = key_summary.errors
    rng = np.random.default_rng(0)
    group_counts = np.bincount(groups, counts)
    group_sums = np.bincount(groups, sums)
    means = group_sums / group_counts
    # A key with one row has no variance of its own, so it varies around its group's mean.
    errors = np.where(counts > 1, errors, rng.choice([-1, 1], errors.shape) * (sums - means[groups]))
    sample = rng.permutation(np.flatnonzero(group_counts > 1))[:_MAX_GROUPS]  # Which also breaks ties at random.
    if len(sample) < _MIN_GROUPS:
        return []
    group_errors = np.array([np.bincount(groups, draw)[sample] for draw in errors])
    lookup_indices = key_summary.lookup_indices[np.unique(groups, return_index=True)[1][sample]]
    sizes = group_counts[sample]
    key_counts = np.bincount(groups)[sample]
    draw_count = float(np.clip(np.median(sizes) / 3, 1, 3))
    return [
        _GroupStatistic("mean", lookup_indices, means[sample], group_errors / sizes, key_counts / sizes, draw_count),
        _GroupStatistic("sum", lookup_indices, group_sums[sample], group_errors, sizes, draw_count),
    ]


def _list_subsets(values: np.ndarray) -> list[np.ndarray]:
    """Return masks of all `values`, of those not null, and of those that are not a default such as 0 either."""
    is_valid = np.isfinite(values)
    distinct, counts = np.unique(values[is_valid], return_counts=True)
    subsets = [np.ones(len(values), bool)]
    if not is_valid.all():
        subsets.append(is_valid)
    if counts.max(initial=0) > 1:
        subsets.append(is_valid & (values != distinct[counts.argmax()]))
    return [subset for subset in subsets if subset.sum() >= _MIN_GROUPS]


def _is_fitted_to_sampling_error(column: ColumnArray, statistic: _GroupStatistic) -> bool:
    """Return whether a line or a step function of `column` fits `statistic` better than its expectation could."""
    group_column = column.take_rows(statistic.lookup_indices)
    for subset in _list_subsets(group_column.values):
        values = group_column.values[subset]
        observed = statistic.values[subset]
        responses = np.vstack([observed, statistic.errors[:, subset]])
        baseline_errors = _compute_linear_fit_errors(statistic.sizes[subset], responses)
        if baseline_errors.min() <= 1e-9 * np.abs(observed).mean():  # No sampling error, or nothing to explain.
            continue
        bins = np.unique(bin_column(msgspec.structs.replace(group_column, values=values)), return_inverse=True)[1]
        fits = [(_compute_binned_fit_errors(bins, responses), bins.max() + 1)]
        if group_column.logical_type == "number" and np.isfinite(values).all():
            fits.append((_compute_linear_fit_errors(values, responses), 2))
        # Where a few large groups hold most of the error, only those count. For normal errors this is all groups.
        absolute_errors = np.abs(responses[1:])
        effective_count = min(
            len(values), np.pi / 2 * absolute_errors.mean() ** 2 / np.square(absolute_errors).mean() * len(values)
        )
        min_degrees = _MIN_DISCRETE_DEGREES if len(np.unique(observed)) < len(observed) else 1
        for errors, parameter_count in fits:
            degrees_of_freedom = effective_count - parameter_count
            ratio = errors[0] / (min(np.median(errors[1:]), baseline_errors[0]) or np.nan)
            if degrees_of_freedom >= min_degrees and _is_error_too_low(ratio, degrees_of_freedom, statistic.draw_count):
                return True
        if baseline_errors[0] > 0.5 * np.median(baseline_errors[1:]) and (
            _has_sharp_boundaries(bins, subset, statistic)
            or compute_separation_probability(bins, observed, responses[1:]) < _SEPARATION_SIGNIFICANCE
        ):
            return True
    return False


def _compute_linear_fit_errors(predictor: np.ndarray, responses: np.ndarray) -> np.ndarray:
    """Return the mean absolute residual of each row of `responses` around its least-squares line on `predictor`."""
    predictor = predictor - predictor.mean()
    responses = responses - responses.mean(axis=1, keepdims=True)
    slopes = responses @ predictor / (predictor @ predictor or 1.0)
    return np.asarray(np.abs(responses - np.outer(slopes, predictor)).mean(axis=1))


def _compute_binned_fit_errors(bins: np.ndarray, responses: np.ndarray) -> np.ndarray:
    """Return the mean absolute residual of each row of `responses` around its means in `bins`."""
    return np.array([np.abs(subtract_group_means(bins, response)).mean() for response in responses])


def _is_error_too_low(ratio: float, degrees_of_freedom: float, draw_count: float) -> bool:
    """Return whether the `ratio` of an error to the simulated error is significantly below 1."""
    if not ratio < _MAX_ERROR_RATIO:
        return False
    # The Chernoff bound on the lower tail of the F distribution.
    base = ratio * ((1 + draw_count) / (ratio**2 + draw_count)) ** ((1 + draw_count) / 2)
    return bool(base**degrees_of_freedom < _SIGNIFICANCE_LEVEL)


def _has_sharp_boundaries(bins: np.ndarray, subset: np.ndarray, statistic: _GroupStatistic) -> bool:
    """Return whether the `bins` of the groups in `subset` are intervals of `statistic`, which its error would blur."""
    labels = np.full(len(subset), -1)
    labels[subset] = bins
    ordered = labels[statistic.orders]
    ordered = ordered[ordered >= 0].reshape(len(ordered), -1)
    # A group on the wrong side of a boundary adds two changes of label.
    crossings = (np.count_nonzero(np.diff(ordered), axis=1) - bins.max()) / 2
    expected = np.median(crossings[1:])
    z_score = 2 * (np.sqrt(expected) - np.sqrt(crossings[0]))  # For Poisson counts.
    return bool(crossings[0] < _MAX_CROSSING_RATIO * expected and z_score > _MIN_CROSSING_Z)


def _match_order_statistics(columns: Mapping[str, ColumnArray], rows: pl.DataFrame) -> dict[str, str]:
    """Return the statistic for each of `columns` that copies one value from each key's `rows`."""
    value = pl.col("value")
    summary = rows.group_by("key", maintain_order=True).agg(
        count=pl.len(),
        maximum=value.max(),
        minimum=value.min(),
        median=value.median(),
        last=value.last(),
        maximum_count=(value == value.max()).sum(),
        is_distinct=value.n_unique() == pl.len(),
    )
    summary = summary.filter(pl.col("count") > 1)
    statistic_by_name = {}
    for name, column in columns.items():
        if column.logical_type == "number" or len(column.labels) == 2:
            values = column.values[summary["key"].to_numpy()]
            for subset in _list_subsets(values):
                compared = summary.with_columns(lookup_value=values).filter(subset & np.isfinite(values))
                if statistic := _find_order_statistic(compared):
                    statistic_by_name[name] = statistic
    return statistic_by_name


def _find_order_statistic(summary: pl.DataFrame) -> str | None:
    """Return the name of a statistic in `summary` that its "lookup_value" column reproduces."""
    # A list price may equal the highest price paid, but it is then paid repeatedly.
    distinct = summary.filter("is_distinct")
    for name in ("maximum", "minimum", "median", "last"):
        matches = distinct.filter(
            (pl.col("lookup_value") - pl.col(name)).abs() <= 1e-3 * (pl.col("maximum") - pl.col("minimum"))
        )
        if (
            matches["lookup_value"].n_unique() >= _MIN_MATCHED_KEYS
            and len(matches) >= _MIN_MATCHED_FRACTION * summary.height
        ):
            return {"last": "last value"}.get(name, name)
    # A flag such as "ever defaulted" is set by a single row, which a real attribute could not foresee.
    if summary["lookup_value"].n_unique() == summary["maximum"].n_unique() == 2:
        is_set = pl.col("maximum") == pl.col("maximum").max()
        agreement = summary.select((is_set == (pl.col("lookup_value") == pl.col("lookup_value").max())).mean()).item()
        decided = summary.filter(is_set, pl.col("maximum_count") == 1)
        if not 0.02 < agreement < 0.98 and len(decided) >= _MIN_MATCHED_KEYS:
            return "maximum"
    return None
