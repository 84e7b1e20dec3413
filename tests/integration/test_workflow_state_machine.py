"""Stateful property test: after any sequence of commands, a run stores the same rows as a reference list of rows.

A run is what `train` saves in a directory: a model with its configuration, rows and report. A scenario is a synthetic
table of shop sales with the target `units`, and its `key` is the columns that identify a row, if any. In a panel
scenario, each shop is one weekly time series.
"""

import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, Phase, reject, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from polars.testing import assert_frame_equal

import latewood as lw
from tests.scenarios import SCENARIOS, SMALL_MODEL, get_unused_columns, make_shop_lookup, make_visit_log, to_classes
from tests.seeds import IS_LONG_PROFILE

pytestmark = pytest.mark.filterwarnings("ignore")

TRAINING_PERIOD_COUNT = 85  # Of the 110 periods in a scenario. The rest are for updates and predictions.
LATE_ROW_COUNT = 6  # Rows that are withheld from training, to arrive in later updates.
KEYWORDS_BY_OPTION = {
    "classes": {},
    "quantile": {"quantile": [0.2, 0.8]},
    "weight": {"weight": "importance"},
    "decreasing": {"decreasing": "price"},
    "rmsle": {"metric": "rmsle"},
    "lookup": {"join": [make_shop_lookup()]},
    "events": {"tables": {"visits": {"file": make_visit_log(), "time": "visited"}}},
    "context": {"context": True},
    "holidays": {"holidays": "US"},
}
OPTIONS_REQUIRING_DATES = {"events", "context", "holidays"}
REGRESSION_OPTIONS = {"quantile", "rmsle"}
seeds = st.integers(0, 2**16)


def format_values(values):
    """Return `values` as a tuple of strings, in which a date equals the datetime of its midnight."""
    return tuple(str(value).removesuffix(" 00:00:00") for value in values)


def format_row(row):
    return format_values(row[name] for name in sorted(row))


def draw_option_names(rng, has_dates):
    """Return a random set of options that are compatible with each other and with the table."""
    option_names = {name for name in KEYWORDS_BY_OPTION if rng.random() < 0.35}
    if not has_dates:
        option_names -= OPTIONS_REQUIRING_DATES
    if "classes" in option_names:
        option_names -= REGRESSION_OPTIONS
    return option_names


def copy_directory(source, destination):
    shutil.rmtree(destination, ignore_errors=True)
    shutil.copytree(source, destination)


class WorkflowMachine(RuleBasedStateMachine):
    """A state machine whose rules are latewood commands on one run directory.

    Attributes:
        scenario_name: A key of `SCENARIOS`, which a subclass sets.
        table: All rows of the scenario, including future ones.
        next_period: The first period that the run has not received.
        expected_rows: The reference implementation: the rows that the run must store, as dictionaries.
        late_rows: Rows of the training periods that the run has not received yet.
        rows_since_fit: The new and corrected rows that were passed to `update` since the last full fit.
        snapshot_directory: A copy of the run directory just after the last full fit.
        is_tested: Whether the run has been evaluated on its test set, which `update` requires.
    """

    scenario_name = None

    def __init__(self):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp())
        self.run_directory = self.directory / "run"
        self.snapshot_directory = self.directory / "fitted"
        self.monkeypatch = pytest.MonkeyPatch()
        self.monkeypatch.setenv("LATEWOOD_HOME", str(self.directory / "state"))

    def teardown(self):
        self.monkeypatch.undo()
        shutil.rmtree(self.directory)

    def get_key(self, row):
        return tuple(row[name] for name in self.scenario.key)

    def to_frame(self, rows):
        return pl.DataFrame(rows, schema=self.table.schema)

    def get_period_rows(self, first_period, period_count):
        periods = self.scenario.periods
        return self.table.filter((periods >= first_period) & (periods < first_period + period_count))

    @initialize(seed=seeds, is_tested=st.sampled_from([True, True, False]))
    def train(self, seed, is_tested):
        rng = np.random.default_rng(seed)
        self.scenario = SCENARIOS[self.scenario_name](seed)
        has_dates = "time" in self.scenario.options
        self.option_names = draw_option_names(rng, has_dates)
        self.table = self.scenario.rows
        if "classes" in self.option_names:
            self.table = to_classes(self.table)
        keywords = {key: value for name in self.option_names for key, value in KEYWORDS_BY_OPTION[name].items()}
        self.table = self.table.drop(get_unused_columns(self.table, keywords))

        self.next_period = TRAINING_PERIOD_COUNT
        self.expected_rows = self.get_period_rows(0, self.next_period).to_dicts()
        # A late row needs a key to identify it as new, and a date to put it in time order.
        withheld_count = LATE_ROW_COUNT if self.scenario.key and has_dates else 0
        self.late_rows = [self.expected_rows.pop(rng.integers(50, 350)) for _ in range(withheld_count)]
        rows = self.to_frame(self.expected_rows)
        lw.train(rows, "units", out=self.run_directory, **self.scenario.options, **keywords, **SMALL_MODEL)
        self.is_tested = False
        if is_tested:
            self.evaluate_test_set()

    def record_fit(self):
        """Take a snapshot of the run after a full fit, and check that the fit used every expected row."""
        copy_directory(self.run_directory, self.snapshot_directory)
        self.rows_since_fit = []
        assert lw.load(self.run_directory).profile.row_count == len(self.expected_rows)

    @precondition(lambda self: not self.is_tested)
    @rule()
    def evaluate_test_set(self):
        """Check that `update` is rejected before `test`, and then run `test`, which refits on all rows."""
        with pytest.raises(lw.LatewoodError, match="latewood test"):
            lw.update(self.run_directory, self.get_period_rows(self.next_period, 3))
        assert lw.test(self.run_directory, threads=1).looks == 1
        self.is_tested = True
        self.record_fit()

    def draw_corrections(self, rng):
        """Return up to three stored rows, each corrected, retracted (null target or zero weight) or unchanged."""
        corrections = []
        candidate_rows = self.expected_rows[-40:] if rng.random() < 0.6 else self.expected_rows
        for index in rng.choice(len(candidate_rows), rng.integers(4), replace=False):
            row = candidate_rows[index]
            if "classes" in self.option_names:
                other_label = "low" if row["units"] == "high" else "high"
            else:
                other_label = round(row["units"] + 2.5, 1)
            edits = [{"units": other_label}, {"price": round(row["price"] + 0.25, 2)}, {"units": None}, {}]
            if "weight" in self.option_names:
                edits += [{"importance": 0.0}, {"importance": 3.0}]
            corrections.append(row | edits[rng.integers(len(edits))])
        return corrections

    def apply_to_reference(self, batch):
        """Upsert `batch` into `expected_rows`, delete the retracted rows, and return the number of new rows."""
        if not self.scenario.key:
            new_rows = [row for row in batch if row not in self.expected_rows]
            self.expected_rows += new_rows
            return len(new_rows)
        rows_by_key = {self.get_key(row): row for row in self.expected_rows}
        new_count = sum(self.get_key(row) not in rows_by_key for row in batch)
        for row in batch:
            rows_by_key[self.get_key(row)] = row
            if row["units"] is None or row.get("importance") == 0:
                del rows_by_key[self.get_key(row)]
        self.expected_rows = list(rows_by_key.values())
        return new_count

    def has_dominant_recent_label(self):
        """Return whether at least 80% of the last 20 rows before `next_period` have the same label."""
        recent_labels = self.get_period_rows(0, self.next_period)["units"].tail(20)
        return recent_labels.unique_counts().max() >= 16

    def write_batch_files(self, batch, rng):
        """Write `batch` as one or two files, in CSV or Parquet, and return their paths."""
        frame = self.to_frame(batch)
        split_index = rng.integers(frame.height) if rng.random() < 0.4 else 0
        is_csv = rng.random() < 0.5
        paths = []
        for index, part in enumerate(filter(len, (frame[:split_index], frame[split_index:]))):
            if is_csv:
                path = self.directory / f"batch-{index}.csv"
                part.write_csv(path)
            else:
                path = self.directory / f"batch-{index}.parquet"
                part.write_parquet(path)
            paths.append(path)
        return paths

    @precondition(lambda self: self.is_tested and self.next_period < 100)
    @rule(seed=seeds, refit=st.sampled_from([False, False, False, True]), is_full_export=st.booleans())
    def update(self, seed, refit, is_full_export):
        """Update with new periods, corrections and late rows. A full export also repeats the stored rows."""
        rng = np.random.default_rng(seed)
        period_count = int(rng.integers(1, 4))
        batch = self.get_period_rows(self.next_period, period_count).to_dicts()
        self.next_period += period_count
        if self.scenario.key:
            batch += self.draw_corrections(rng)
        if self.late_rows and rng.random() < 0.6:
            batch.append(self.late_rows.pop())
        if "time_order" not in self.scenario.options:
            rng.shuffle(batch)
        self.rows_since_fit += batch
        if is_full_export:
            batch_keys = set(map(self.get_key, batch)) if self.scenario.key else ()
            batch = [row for row in self.expected_rows if self.get_key(row) not in batch_keys] + batch
        if not batch:
            return
        try:
            result = lw.update(self.run_directory, self.write_batch_files(batch, rng), refit=refit, threads=1)
        except lw.LatewoodError as error:
            # A chance run of one class is indistinguishable from censored labels, which `update` must reject.
            if "[labels-not-in]" in str(error) and self.has_dominant_recent_label():
                reject()
            raise
        assert result.rows == self.apply_to_reference(batch)
        if refit:
            self.record_fit()

    @precondition(lambda self: self.is_tested and self.rows_since_fit)
    @rule(seed=seeds)
    def update_in_other_batches(self, seed):
        """Check that the last version of each row, reordered and in different batches, gives the same predictions."""
        rng = np.random.default_rng(seed)
        rows = self.rows_since_fit
        if self.scenario.key:
            rows = list({self.get_key(row): row for row in rows}.values())
        batches = [rows]
        if self.scenario.key and "time_order" not in self.scenario.options and len(rows) > 1:
            rng.shuffle(rows)
            split_index = rng.integers(1, len(rows))
            batches = [rows[:split_index], rows[split_index:], rows[:split_index]]
        other_directory = self.directory / "other"
        copy_directory(self.snapshot_directory, other_directory)
        for batch in batches:
            lw.update(other_directory, self.to_frame(batch), threads=1)
        assert_frame_equal(
            self.predict_next_periods(other_directory), self.predict_next_periods(self.run_directory), rel_tol=1e-6
        )

    @precondition(lambda self: self.is_tested and self.rows_since_fit)
    @rule()
    def update_model_file(self):
        """Check that rows added since the fit update a standalone model file in the same way as a run directory."""
        fitted_rows = pl.read_parquet(self.snapshot_directory / "rows.parquet", columns=self.table.columns)
        fitted_keys = set(fitted_rows.cast(self.table.schema).select(self.scenario.key).rows())
        rows = self.to_frame([row for row in self.rows_since_fit if self.get_key(row) not in fitted_keys])
        other_directory = self.directory / "other"
        copy_directory(self.snapshot_directory, other_directory)
        model_path = shutil.copy(other_directory / "model.lw", self.directory / "standalone.lw")
        if not rows.is_empty():
            lw.update(other_directory, rows, threads=1)
            lw.update(model_path, rows, threads=1)
        assert_frame_equal(
            self.predict_next_periods(model_path), self.predict_next_periods(other_directory), rel_tol=1e-6
        )

    @precondition(lambda self: self.is_tested and not self.scenario.key)
    @rule(mode=st.sampled_from(["append", "replace"]), start_index=st.integers(50, 300))
    def update_with_mode(self, mode, start_index):
        """Check that keyless rows dated within the stored period require `mode`, and then append or replace."""
        batch = [
            row | {"price": round(row["price"] + 7, 2)} for row in self.expected_rows[start_index : start_index + 12]
        ]
        if any(row in self.expected_rows for row in batch):
            return
        with pytest.raises(lw.LatewoodError, match="mode="):
            lw.update(self.run_directory, self.to_frame(batch), threads=1)
        lw.update(self.run_directory, self.to_frame(batch), mode=mode, refit=True, threads=1)
        if mode == "replace":
            days = [row["day"] for row in batch]
            self.expected_rows = [row for row in self.expected_rows if not min(days) <= row["day"] <= max(days)]
        self.expected_rows = sorted(self.expected_rows + batch, key=lambda row: row["day"])
        self.record_fit()

    def predict_next_periods(self, path):
        interval = None if "classes" in self.option_names else 0.8
        return lw.load(path).predict(self.get_period_rows(self.next_period, 3).drop("units"), interval=interval)

    @rule()
    def predict_after_save_and_load(self):
        """Check that predictions are complete, and are the same after saving again and for a single record."""
        predicted = self.predict_next_periods(self.run_directory)
        rows = self.get_period_rows(self.next_period, 3).drop("units")
        assert predicted.height == rows.height
        assert predicted.fill_nan(None).null_count().sum_horizontal().item() == 0
        if "classes" not in self.option_names:
            assert predicted["prediction"].is_between(predicted["lower"], predicted["upper"]).all()
        lw.load(self.run_directory).save(self.directory / "copy.lw")
        assert_frame_equal(self.predict_next_periods(self.directory / "copy.lw"), predicted, check_exact=True)
        record_prediction = lw.load(self.directory / "copy.lw").predict(rows.row(0, named=True))
        assert record_prediction == pytest.approx(predicted.select(list(record_prediction)).row(0, named=True))

    @precondition(lambda self: self.scenario.is_panel and self.is_tested and "events" not in self.option_names)
    @rule()
    def forecast(self):
        """Check that the forecast has exactly one row per series for each of the 3 periods after the last one."""
        last_day = max(row["day"] for row in self.expected_rows)
        future = self.table.filter(pl.col("day") > last_day).head(15).drop("units")
        forecast = lw.load(self.run_directory).forecast(3, future=future)
        keys = forecast.select("shop", pl.col("day").cast(pl.Date)).rows()
        assert sorted(keys) == sorted(future.select("shop", "day").rows())

    @precondition(lambda self: self.scenario.key)
    @rule()
    def backtest(self):
        """Check that a backtest predicts stored rows once per repeat, with their latest labels, and saves no model."""
        model_bytes = (self.run_directory / "model.lw").read_bytes()
        predicted = lw.backtest(self.run_directory, windows=2, id=self.scenario.key, threads=1).to_frame()
        labels = {format_values(self.get_key(row)): row["units"] for row in self.expected_rows}
        keys = [format_values(key) for key in predicted.select(self.scenario.key).rows()]
        # Without a time order, k-fold cross-validation of fewer than 400 rows is repeated on a second shuffle.
        repeat_count = 2 if "no_time" in self.scenario.options and len(set(keys)) < 400 else 1
        assert set(Counter(keys).values()) == {repeat_count}
        assert [labels[key] for key in keys] == predicted["actual"].to_list()
        assert (self.run_directory / "model.lw").read_bytes() == model_bytes

    @invariant()
    def check_stored_rows_match_reference(self):
        stored_rows = pl.read_parquet(self.run_directory / "rows.parquet", columns=self.table.columns)
        assert sorted(map(format_row, stored_rows.to_dicts())) == sorted(map(format_row, self.expected_rows))


@pytest.mark.parametrize("scenario_name", SCENARIOS)
def test_command_sequences_match_reference_rows(scenario_name):
    machine_type = type("WorkflowMachine", (WorkflowMachine,), {"scenario_name": scenario_name})
    machine_settings = settings(
        max_examples=7 if IS_LONG_PROFILE else 3,
        stateful_step_count=16 if IS_LONG_PROFILE else 8,
        # Shrinking would train hundreds of times, and the sequences are already short.
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine_type, settings=machine_settings)
