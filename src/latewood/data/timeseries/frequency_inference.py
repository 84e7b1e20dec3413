"""Inference of the frequency, a calendar rule such as "every business day", that the times of a table's rows follow.

Candidate rules are proposed from the most frequent gap between times, and scored by the product of two statistics. The
*scheduled fraction* is the fraction of the rows that lie on one of the rule's times. The *regularity* is the fraction
of consecutive such times that are adjacent periods, weighted by their rows. If no rule fits, the times are rounded to
remove jitter and the search is repeated.

Times are epoch seconds in local time. A *slot* is an offset into a daily or weekly cycle, such as Monday at 09:00, and
it is *closed* if it rarely has rows. A *phase* is a rule's offset from the epoch, modulo its step.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_MEAN_MONTH, SECONDS_PER_WEEK
from latewood.data.timeseries.frequency import (
    BUSINESS_DAYS,
    SECONDS_BY_UNIT,
    AnyFrequency,
    CyclicFrequency,
    Frequency,
    MonthDay,
    MonthlyFrequency,
    YearWeekFrequency,
    to_month_indices,
    to_weekdays,
)

# The fraction of consecutive times that must be adjacent periods. It leaves room for holidays and outages.
MIN_REGULARITY = 0.7

_MIN_TIME_COUNT = 3  # Two gaps are the fewest that can repeat.
_MIN_SCHEDULED_FRACTION = 0.7  # Of the rows. The rest may be off schedule, as ad hoc corrections are.
_RECENT_SECONDS = 26 * SECONDS_PER_WEEK  # Older times are ignored, since the schedule may have changed.
_MIN_RECENT_TIMES = 60  # Extends the recent span for low frequencies, such as monthly.
_MAX_RECENT_TIMES = 200_000  # Bounds the cost for high frequencies.
_RARE_SLOT_FRACTION = 0.1  # A slot with under this fraction of the median slot's rows is off schedule.
_SIGNIFICANCE_LEVEL = 0.02  # Of the binomial test for closed slots.
_FISCAL_QUARTERS = ((4, 4, 5), (4, 5, 4), (5, 4, 4))  # Weeks in each period of a quarter.
_MAX_JITTER = 0.11  # As a fraction of the median gap. Above 3/28, so that months of any length count as equal.


def infer_frequency(
    local_times: np.ndarray, *, has_calendar: bool = True, min_regularity: float = MIN_REGULARITY
) -> AnyFrequency | None:
    """Infer the rule that most of the latest rows follow.

    Args:
        local_times: Epoch seconds in local time, shape (row_count,), in any order. NaN is ignored.
        has_calendar: False if the times only count periods, which then have no weeks or months.
        min_regularity: The minimum fraction of consecutive distinct times that must be adjacent periods.

    Returns:
        The rule, or None if the times are irregular.
    """
    times, row_counts = _select_recent_times(local_times[~np.isnan(local_times)], has_calendar)
    if len(times) < _MIN_TIME_COUNT:
        return None
    exact_rule = _select_best_rule(times, row_counts, has_calendar, min_regularity)
    if exact_rule is not None or not has_calendar:
        return exact_rule
    rounded_times, inverse = np.unique(_remove_jitter(times), return_inverse=True)
    if len(rounded_times) < _MIN_TIME_COUNT:
        return None
    return _select_best_rule(rounded_times, np.bincount(inverse, row_counts), has_calendar, min_regularity)


def _select_recent_times(local_times: np.ndarray, has_calendar: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the latest distinct times and their row counts: a schedule that changed continues under its new rule."""
    times, row_counts = np.unique(local_times, return_counts=True)
    if len(times) > _MIN_RECENT_TIMES and has_calendar:
        end = times[-1 - len(times) // 50 - _MIN_TIME_COUNT]  # Not the last time, which may be mistyped.
        start = min(int(np.searchsorted(times, end - _RECENT_SECONDS)), len(times) - _MIN_RECENT_TIMES)
    else:
        start = 0
    start = max(start, len(times) - _MAX_RECENT_TIMES)
    return times[start:], row_counts[start:]


def _select_best_rule(
    times: np.ndarray, row_counts: np.ndarray, has_calendar: bool, min_regularity: float
) -> AnyFrequency | None:
    """Return the candidate with the highest scheduled fraction × regularity. The earlier candidate wins a tie."""
    best_rule = None
    best_score = 0.0
    for rule in _propose_rules(times, row_counts, has_calendar):
        is_scheduled = rule.contains(times)
        scheduled_fraction = row_counts[is_scheduled].sum() / row_counts.sum()
        if scheduled_fraction < _MIN_SCHEDULED_FRACTION or is_scheduled.sum() < _MIN_TIME_COUNT:
            continue
        # An outage of any length counts as one irregular gap.
        is_adjacent = np.diff(rule.get_period_indices(times[is_scheduled])) == 1
        regularity = np.average(is_adjacent, weights=_compute_gap_weights(row_counts[is_scheduled]))
        if regularity >= min_regularity and scheduled_fraction * regularity > best_score:
            best_rule = rule
            best_score = scheduled_fraction * regularity
    return best_rule


def _propose_rules(times: np.ndarray, row_counts: np.ndarray, has_calendar: bool) -> Iterator[AnyFrequency]:
    """Yield the candidate rules that suit the most frequent gap between the distinct, sorted `times`."""
    gaps = np.diff(times)
    step = _compute_weighted_mode(gaps, _compute_gap_weights(row_counts))
    if step <= 0:
        return
    if has_calendar and np.quantile(gaps, 0.75) > SECONDS_PER_WEEK:
        yield from _propose_monthly_rules(times, row_counts, step)
    phase = _compute_weighted_mode(times % step, row_counts) % step
    uniform_rule = CyclicFrequency(step, (phase,))
    yield uniform_rule
    if not has_calendar:
        return
    if step == 4 * SECONDS_PER_WEEK:
        yield _fit_fiscal_rule(times, row_counts)
    if step == SECONDS_PER_WEEK and not uniform_rule.contains(times).all():
        yield YearWeekFrequency("ordinal")
    if step < SECONDS_PER_WEEK:
        span = np.quantile(times, 0.98, method="lower") - times[0]  # The last times may be mistyped.
        cycle_seconds = SECONDS_PER_WEEK if span >= 2 * SECONDS_PER_WEEK else SECONDS_PER_DAY
        if step < cycle_seconds <= np.ptp(times) / 2:
            offsets = _select_offsets(times, row_counts, cycle_seconds, uniform_rule)
            if offsets:
                yield CyclicFrequency(cycle_seconds, offsets)


def _select_offsets(
    times: np.ndarray, row_counts: np.ndarray, cycle_seconds: float, uniform_rule: CyclicFrequency
) -> tuple[float, ...]:
    """Return the slots (offsets into a cycle) that regularly have rows, or () if they are those of `uniform_rule`."""
    offsets = np.round(times % cycle_seconds, 3)
    step = uniform_rule.cycle_seconds
    uniform_slots = np.empty(0)
    if cycle_seconds % step == 0 and cycle_seconds / step <= len(times):
        uniform_slots = np.round(np.arange(uniform_rule.offset_seconds[0], cycle_seconds, step), 3)
    slots = np.union1d(offsets, uniform_slots)
    slot_indices = np.searchsorted(slots, offsets)
    occupied_counts = np.bincount(slot_indices, minlength=len(slots))
    # The first and last cycles are partial, so a slot's trials are the cycles in which it could have had rows.
    cycle_count = len(np.unique(times // cycle_seconds))
    trial_counts = np.maximum(cycle_count - (slots < offsets[0]) - (slots > offsets[-1]), 1)
    is_rare = _find_closed_slots(occupied_counts, trial_counts)
    mean_row_counts = np.bincount(slot_indices, row_counts, len(slots)) / np.maximum(occupied_counts, 1)
    min_row_count = _RARE_SLOT_FRACTION * np.median(mean_row_counts[slot_indices])
    is_rare |= (occupied_counts > 0) & (mean_row_counts < min_row_count)
    is_rare |= (occupied_counts < 2) & ~np.isin(slots, uniform_slots)
    selected_slots = slots[~is_rare]
    return () if np.array_equal(selected_slots, uniform_slots) else tuple(selected_slots.tolist())


def _find_closed_slots(occupied_counts: np.ndarray, trial_counts: np.ndarray) -> np.ndarray:
    """Return a mask of the slots that are occupied at under half the median rate, by a one-sided binomial test.

    Args:
        occupied_counts: For each slot, the number of cycles in which it has rows.
        trial_counts: For each slot, the number of cycles in which it could have had rows.
    """
    rates = occupied_counts / trial_counts
    is_low = rates < np.quantile(rates.repeat(occupied_counts), 0.5, method="lower") / 2
    null_rate = min(occupied_counts[~is_low].sum() / trial_counts[~is_low].sum(), 1 - 1e-9)
    low_rates = rates[is_low].clip(1e-12)
    # The Chernoff bound on the binomial tail, from the Kullback-Leibler divergence between the two rates.
    divergences = low_rates * np.log(low_rates / null_rate)
    divergences += (1 - low_rates) * np.log((1 - low_rates) / (1 - null_rate))
    p_values = np.ones(len(occupied_counts))
    p_values[is_low] = np.exp(-trial_counts[is_low] * divergences)
    # Among many slots one is improbable by chance, so at least one must pass the Bonferroni correction.
    has_closed_slot = p_values.min() * len(occupied_counts) < _SIGNIFICANCE_LEVEL
    return (p_values < _SIGNIFICANCE_LEVEL) & has_closed_slot


def _propose_monthly_rules(times: np.ndarray, row_counts: np.ndarray, step: float) -> Iterator[MonthlyFrequency]:
    """Yield a rule for each frequent phase of the month cycle. Its days are chosen by greedy maximum coverage."""
    interval = max(1, round(step / SECONDS_PER_MEAN_MONTH))
    time_of_day = _compute_weighted_mode(times % SECONDS_PER_DAY, row_counts)
    days, inverse = np.unique((times // SECONDS_PER_DAY).astype(np.int64), return_inverse=True)
    weights = np.bincount(inverse, row_counts)
    observed_months = to_month_indices(times)
    days_per_month = int(np.quantile(np.unique(observed_months, return_counts=True)[1], 0.5, method="lower"))
    months = np.unique([observed_months - 1, observed_months, observed_months + 1])
    candidates = list(_enumerate_month_days())
    scheduled = np.array([candidate.get_days(months) for candidate in candidates])
    # Shape (candidate_count, month_count): the index in `days` of the scheduled day, or -1 if it has no row.
    matches = np.where(np.isin(scheduled, days), np.searchsorted(days, scheduled), -1)
    month_counts = np.bincount(observed_months % interval, row_counts)
    for first_month in np.flatnonzero(month_counts > month_counts.max() / 4).tolist():
        phase_matches = matches[:, months % interval == first_month]
        uncovered_weights = np.append(weights, 0.0)  # Index -1 selects the appended 0.
        selected = []
        for _ in range(days_per_month):
            best_index = int(uncovered_weights[phase_matches].sum(axis=1).argmax())
            uncovered_weights[phase_matches[best_index]] = 0.0
            selected.append(best_index)
        selected.sort(key=lambda index: scheduled[index].sum())
        if (np.diff(scheduled[selected], axis=0) > 0).all():
            yield MonthlyFrequency(interval, first_month, tuple(candidates[index] for index in selected), time_of_day)


def _fit_fiscal_rule(times: np.ndarray, row_counts: np.ndarray) -> MonthlyFrequency:
    """Return the 52-53-week calendar, such as 4-4-5, that has the most rows. A year's last period takes a 53rd week."""
    weekmask = _build_weekday_mask(int(_compute_weighted_mode(to_weekdays(times), row_counts)))
    years = np.unique(to_month_indices(times) // 12)
    januaries = 12 * np.unique([years - 1, years, years + 1, years + 2])
    best_score = (-1, 0)
    for quarter, month, day in product(_FISCAL_QUARTERS, range(12), range(1, 32)):
        week_offsets = np.cumsum([0, *quarter * 4])[:-1]
        scheduled_days = MonthDay(day, weekmask).get_days(januaries + month)[:, None] + 7 * week_offsets
        matched_row_count = row_counts[np.isin(times // SECONDS_PER_DAY, scheduled_days)].sum()
        next_year_days = scheduled_days[scheduled_days > times[-1] // SECONDS_PER_DAY][:12]
        # Of the calendars that fit, the one whose next 53rd week comes last assumes the least.
        score = (matched_row_count, -next_year_days.sum())
        if score > best_score:
            best_score = score
            days = tuple(MonthDay(day, weekmask, shift=offset) for offset in week_offsets.tolist())
            rule = MonthlyFrequency(12, month, days, _compute_weighted_mode(times % SECONDS_PER_DAY, row_counts))
    return rule


def _enumerate_month_days() -> Iterator[MonthDay]:
    """Yield every candidate day of a monthly rule. The simpler ones come first, since the first wins a tie."""
    yield MonthDay(31, roll="preceding")
    yield from map(MonthDay, range(1, 31))
    # The first and last 10 business days, and the first and last 4 of each weekday.
    shift_counts = {BUSINESS_DAYS: 10} | {_build_weekday_mask(weekday): 4 for weekday in range(7)}
    for weekmask, shift_count in shift_counts.items():
        yield from (MonthDay(1, weekmask, "following", shift) for shift in range(shift_count))
        yield from (MonthDay(31, weekmask, "preceding", -shift) for shift in range(shift_count))
    # The 7 days before the last.
    yield from (MonthDay(31, roll="preceding", shift=-shift) for shift in range(1, 8))
    # A fixed day that moves when it is on a weekend.
    for day in range(1, 32):
        yield from (MonthDay(day, BUSINESS_DAYS, roll) for roll in ("following", "preceding", "modifiedfollowing"))


def _build_weekday_mask(weekday: int) -> str:
    """Return the NumPy weekmask that selects only `weekday`, where Monday is 0."""
    return "0" * weekday + "1" + "0" * (6 - weekday)


def select_typical_gaps(gaps: np.ndarray, tolerance: float) -> np.ndarray:
    """Return the `gaps` within a relative `tolerance` of their median, or an empty array unless most are."""
    median = np.quantile(gaps, 0.5, method="lower")
    typical = gaps[np.abs(gaps - median) < tolerance * median]
    return typical if len(typical) >= MIN_REGULARITY * len(gaps) else gaps[:0]


def _remove_jitter(times: np.ndarray) -> np.ndarray:
    """Round `times` to a schedule if most gaps are nearly equal, as those of a polled sensor are."""
    gaps = select_typical_gaps(np.diff(times), _MAX_JITTER)
    if not len(gaps):
        return times
    mean_gap = float(gaps.mean())
    interval_months = round(mean_gap / SECONDS_PER_MEAN_MONTH)
    rule: Frequency
    if interval_months and abs(mean_gap - interval_months * SECONDS_PER_MEAN_MONTH) < SECONDS_PER_DAY:
        rule = _fit_jittered_monthly_rule(times, interval_months)
    else:
        rule = _fit_jittered_uniform_rule(times, mean_gap)
    return rule.get_period_times(rule.get_nearest_indices(times))


def _fit_jittered_monthly_rule(times: np.ndarray, interval_months: int) -> MonthlyFrequency:
    """Return the rule on the median day of the month, in phase with the second last of `times`."""
    months = to_month_indices(times)
    is_same_phase = (months - months[-2]) % interval_months == 0
    seconds_into_month = times - months.astype("M8[M]").astype("M8[s]").astype(float)
    day = int(np.quantile(seconds_into_month[is_same_phase], 0.5) // SECONDS_PER_DAY) + 1
    return MonthlyFrequency(interval_months, int(months[-2] % interval_months), (MonthDay(day),))


def _fit_jittered_uniform_rule(times: np.ndarray, mean_gap: float) -> CyclicFrequency:
    """Return the rule with the median phase of the latest `times`, and `mean_gap` rounded by under 2% as its step."""
    units = (
        unit for unit in SECONDS_BY_UNIT.values() if abs(round(mean_gap / unit) * unit - mean_gap) < 0.02 * mean_gap
    )
    largest_unit = next(units, 1e-3)
    step = max(round(mean_gap / largest_unit), 1) * largest_unit
    deviations = (times[-_MIN_RECENT_TIMES:] - times[-2] + step / 2) % step - step / 2
    phase = float(times[-2] + np.quantile(deviations, 0.5, method="lower")) % step
    return CyclicFrequency(step, (phase,))


def _compute_gap_weights(row_counts: np.ndarray) -> np.ndarray:
    """Return the weight of each gap between consecutive times: the smaller of their two row counts."""
    return np.minimum(row_counts[1:], row_counts[:-1])


def _compute_weighted_mode(values: np.ndarray, weights: np.ndarray) -> float:
    """Return the value, rounded to 3 decimals, that has the largest total weight."""
    distinct, inverse = np.unique(np.round(values, 3), return_inverse=True)
    return float(distinct[np.bincount(inverse, weights).argmax()])
