"""Tests of fitting a table that is partitioned into shards, compared with the same table in memory.

Rows are hash-partitioned on disk by an entity column, such as "customer". Only a sample of about one shard is in
memory, but aggregate features, such as target encodings, are summed over all shards. A row's features use only the
records before its as-of time. The development set is the rows that precede the test set. A plan is a model's
configuration, and `Plan.but` returns a modified copy. A run is the result of `lw.train`, stored in the directory `out`.
"""

import gc
import json
import warnings

import numpy as np
import polars as pl
import pytest
from distributed import Client, LocalCluster

import latewood as lw
from latewood.core.executor import Executor
from latewood.data.read_counts import ReadCounts
from latewood.data.sharding import partitioner
from latewood.features import partitioned, random_intercept
from latewood.features.aggregate import AggregateTransformer
from latewood.features.cache import FeatureCache
from latewood.features.cumulative_table import CumulativeTable
from latewood.features.pipeline import resolve_transformer_specs
from latewood.io.options import ReadOptions
from latewood.targets.registry import fit_target
from latewood.training.prepare import resolve_plan

ROW_COUNT = 24_000
CUSTOMER_COUNT = 2400
SHARD_COUNT = 6
# `most_rounds` is the maximum number of boosting rounds, and `boosting_rate` is the learning rate.
FAST_BOOSTER = {"model": "boosting", "most_rounds": 60, "boosting_rate": 0.2}
pytestmark = pytest.mark.filterwarnings("ignore:Unseen")


@pytest.fixture(autouse=True)
def lower_size_limits(monkeypatch):
    """Shard the small test table, whose rows count as 30 columns wide, and allow random intercepts on it."""
    monkeypatch.setattr(partitioner, "MAX_IN_MEMORY_ELEMENTS", 30 * ROW_COUNT // 2)
    monkeypatch.setattr(partitioner, "ELEMENTS_PER_SHARD", 30 * ROW_COUNT // SHARD_COUNT)
    monkeypatch.setattr(random_intercept, "_MIN_ROW_COUNT", 1000)
    monkeypatch.setattr(random_intercept, "_MIN_ENTITY_COUNT", 100)


def make_orders(row_count=ROW_COUNT, first_day=0, day_count=600, seed=0):
    """Return orders whose noise has a standard deviation of 1. The customer effects have one of 2, for any seed."""
    rng = np.random.default_rng(seed)
    customer_effects = 2 * np.random.default_rng(99).normal(size=CUSTOMER_COUNT)
    customers = rng.integers(CUSTOMER_COUNT, size=row_count)
    shops = rng.integers(20, size=row_count)
    sizes = rng.random(row_count)
    day_offsets = np.sort(rng.integers(day_count, size=row_count)) + first_day
    return pl.DataFrame(
        {
            "day": np.datetime64("2022-01-01") + day_offsets.astype("m8[D]"),
            "customer": [f"C{customer}" for customer in customers],
            "shop": shops,
            "size": sizes,
            "cents": rng.integers(5000, size=row_count),
            "spend": customer_effects[customers] + np.sin(shops) + 4 * sizes**2 + rng.normal(size=row_count),
        }
    )


def write_parquet_files(frame, directory, file_count=3):
    """Write `frame` in several files, and return their glob pattern."""
    directory.mkdir(exist_ok=True)
    for index, part in enumerate(frame.iter_slices(frame.height // file_count + 1)):
        part.write_parquet(directory / f"{index}.parquet")
    return str(directory / "*.parquet")


def disable_sharding(monkeypatch):
    monkeypatch.setattr(partitioner, "MAX_IN_MEMORY_ELEMENTS", 10**9)


def read_stored_rows(run_directory):
    [shard_directory] = run_directory.glob("shards-*")
    return pl.read_parquet(shard_directory / "*.parquet")


def get_feature_columns(pipeline, inputs):
    return dict(zip((feature.name for feature in pipeline.features), inputs.feature_matrix.T, strict=True))


def compute_feature_columns(model, frame):
    batch = next(model.encoder.reader.iter_batches(frame, ReadOptions(), ReadCounts()))
    return get_feature_columns(model.pipeline, model.encoder.encode_frame(batch.parse_columns()))


def test_merged_and_truncated_cumulative_tables_match_brute_force():
    rng = np.random.default_rng(0)
    # A cumulative table holds running sums by key and time. These 900 records have 40 distinct keys.
    keys = rng.integers(2**63, size=40, dtype=np.uint64)[rng.integers(40, size=900)]
    times = rng.integers(30, size=900) * 1.0
    values = rng.normal(size=(900, 2))
    shard_ids = np.where(keys % 2, keys % 3, rng.integers(3, size=900))  # Only the even keys span several shards.
    shard_masks = [shard_ids == shard_id for shard_id in range(3)]
    merged = CumulativeTable.from_overlapping_tables(
        [CumulativeTable.from_records(keys[mask], times[mask], values[mask]) for mask in shard_masks]
    )
    for as_of in (0.0, 7.5, 20.0, 31.0):
        expected = [values[(keys == key) & (times < as_of)].sum(axis=0) for key in keys]
        truncated = merged.drop_records_before(as_of, 1)
        for table in (merged, truncated):
            sums = table.get_sums_as_of(keys[:, None], np.full(900, as_of))[:, 0]
            np.testing.assert_allclose(sums, expected, atol=1e-12)
    # The last `as_of` is after every record, so one record per key remains.
    assert len(truncated.timestamps) == 40


@pytest.mark.parametrize("as_files", [True, False])
def test_split_shards_by_customer_and_counts_all_rows(as_files, tmp_path):
    frame = make_orders().sample(fraction=1.0, shuffle=True, seed=1)
    source = write_parquet_files(frame, tmp_path / "t") if as_files else frame
    split = lw.split(source, "spend", time="day", test="2023-06-01", valid="2023-03-01")
    store = split.development_set.partitions.store
    stored_rows = pl.concat(store.read_shard(index).with_columns(shard=index) for index in range(SHARD_COUNT))
    assert sorted(stored_rows["spend"]) == sorted(frame["spend"])
    # Each customer is in exactly one shard.
    assert stored_rows.select("customer", "shard").n_unique() == frame["customer"].n_unique()
    start_indices = [(frame["day"].to_numpy() < np.datetime64(day)).sum() for day in ("2023-03-01", "2023-06-01")]
    assert [summary.rows for summary in split.sets] == np.diff([0, *start_indices, ROW_COUNT]).tolist()
    shard_directory = store.directory.path
    del split, store
    gc.collect()
    assert not shard_directory.exists()


def test_sharded_aggregate_features_match_in_memory_fit(tmp_path, monkeypatch):
    # `means` lists the column groups to target-encode, and `features` those of other transformers, by name.
    # `history="features"` adds lag features for each `entity`.
    features = {"within group": [["size", "customer"], ["size", "shop"]], "shared means": [["shop", "cents"]]}
    plan = lw.Plan("spend", time="day").but(
        means=[["customer"], ["shop"], ["customer", "shop"]],
        features=features,
        entity=["customer"],
        history="features",
        trees=5,
    )
    source = write_parquet_files(make_orders(), tmp_path / "t")
    new_rows = make_orders(500, 600, 30, seed=1)
    sharded = lw.fit(source, plan)
    disable_sharding(monkeypatch)
    in_memory = lw.fit(source, plan)
    assert sharded.profile.row_count == ROW_COUNT
    # Only a sharded fit sets `min_as_of`, the earliest as-of time for which it keeps state.
    assert sharded.pipeline.min_as_of
    assert not in_memory.pipeline.min_as_of
    actual = compute_feature_columns(sharded, new_rows)
    expected = compute_feature_columns(in_memory, new_rows)
    names = [
        feature.name
        for transformer in in_memory.pipeline.transformers
        if isinstance(transformer, AggregateTransformer)
        for feature in transformer.features
    ]
    assert len(names) > 25
    for name in names:
        if "target mean" in name:  # The target is centered on its rolling mean, which each shard computes separately.
            assert np.corrcoef(actual[name], expected[name])[0, 1] > 0.98, name
        else:
            np.testing.assert_allclose(actual[name], expected[name], atol=1e-9, err_msg=name)


def test_shard_training_features_use_only_earlier_rows(tmp_path):
    frame = make_orders()
    sample = lw.split(write_parquet_files(frame, tmp_path / "t"), "spend", time="day", test=0).development_set
    plan = resolve_plan(lw.Plan("spend").but(entity=["shop"], history="features", means=[["customer"]]), sample)
    cache = FeatureCache(sample, fit_target(sample, plan), plan, Executor(1), len(sample))
    sample_state = partitioned.SharedFitState.from_cache(cache, resolve_transformer_specs(plan), plan)
    shared_state = partitioned.aggregate_all_shards(sample_state, [], Executor(1)).shared_state
    shard_cache = partitioned.ShardFeatureCache(shared_state, 3)
    pipeline, inputs = shard_cache.get_pipeline_and_inputs(shared_state.transformer_specs, plan)
    columns = get_feature_columns(pipeline, inputs)
    timestamps = frame["day"].cast(pl.Int64).to_numpy() * 86_400.0
    period_ends = shared_state.period_end_timestamps
    for index in range(1000, len(shard_cache.dataset), 300):
        row = shard_cache.dataset.frame.row(index, named=True)
        as_of = inputs.as_of[index]
        shop_history = frame.filter(pl.col("shop") == row["shop"], timestamps < as_of)
        last_day_rows = shop_history.filter(pl.col("day") == pl.col("day").max())
        # The feature "last value" is relative to "long-run level".
        last_value = columns["shop: last value"][index] + columns["shop: long-run level"][index]
        assert last_value == pytest.approx(last_day_rows["spend"].mean())
        # The frequency encoding, "share of rows", is updated only at the end of each period.
        is_in_finished_period = timestamps <= period_ends[period_ends < as_of].max()
        expected_frequency = (frame["customer"] == row["customer"]).filter(is_in_finished_period).mean()
        assert columns["customer: share of rows"][index] == pytest.approx(expected_frequency)


def test_sharded_train_test_and_update_approach_noise_level(run_cli, tmp_path):
    frame = make_orders()
    run_directory = tmp_path / "run"
    run = lw.train(write_parquet_files(frame, tmp_path / "t"), "spend", time="day", out=run_directory, **FAST_BOOSTER)
    [message] = [finding.message for finding in run.findings if finding.code == "rows-sampled"]
    development_count = ROW_COUNT - run.record.set_summaries[-1].rows
    assert f"all {development_count:,}" in message
    assert f"trees: {development_count:,}" in message
    assert '"customer"' in message
    # The scores are RMSE, for which the noise sets a floor of 1.
    assert lw.backtest(run_directory, windows=1).score < 1.3
    test_rows = frame[development_count:]
    y_pred = lw.load(run_directory).predict(test_rows)["prediction"]
    test_result = json.loads(run_cli("test", "run", "--json").stdout)
    assert test_result["rows"] == ROW_COUNT - development_count
    assert test_result["score"] == pytest.approx(((y_pred - test_rows["spend"]) ** 2).mean() ** 0.5)
    assert test_result["score"] < 1.17 < 1.5 < min(test_result["baselines"].values())

    new_rows = make_orders(2000, 600, 50, seed=1)
    # `rows` counts only new rows, not the 500 that are already stored.
    assert lw.update(run_directory, pl.concat([frame.tail(500), new_rows])).rows == 2000
    is_last_day = new_rows["day"] == new_rows["day"].max()
    corrected = new_rows.filter(is_last_day).with_columns(pl.col("spend") + 1)
    # `mode="replace"` replaces the stored rows in the time span of `corrected`.
    result = lw.update(run_directory, corrected, refit=True, mode="replace")
    assert (result.corrected, result.model.profile.row_count) == (corrected.height, ROW_COUNT + 2000)
    expected = pl.concat([frame, new_rows.filter(~is_last_day), corrected])
    assert sorted(read_stored_rows(run_directory)["spend"]) == sorted(expected["spend"])
    future_rows = make_orders(1000, 650, 30, seed=2)
    with warnings.catch_warnings(action="error"):  # No customer is unseen, though the sample had a sixth of them.
        errors = lw.load(run_directory).predict(future_rows)["prediction"] - future_rows["spend"]
    assert errors.std() < 1.15


def test_sharded_model_exports_and_explains(tmp_path):
    plan = lw.Plan("spend", time="day").but(
        features={"levels": [["customer", "size", "shop"]]},
        portable=True,  # Use only what can be exported to ONNX.
        **FAST_BOOSTER,
    )
    model = lw.fit(write_parquet_files(make_orders(), tmp_path / "t"), plan)
    new_rows = make_orders(200, 590, 30, seed=1)
    model.export(tmp_path / "m.onnx")  # It refuses a graph that disagrees with predict.
    explanations = model.explain(new_rows)
    np.testing.assert_allclose(
        explanations.base_values + explanations.contribution_matrix.sum(axis=1), model.predict(new_rows)["prediction"]
    )


def test_sharded_split_handles_rare_classes_outlier_dates_and_missing_targets(tmp_path, monkeypatch):
    # Of the rows, 3 get a rare class, 240 get no target, and 2 get an outlier date. Those 242 are excluded.
    row = pl.int_range(pl.len())
    frame = make_orders().with_columns(
        spend=pl.when(row.is_between(777, 779))
        .then(pl.lit("rare"))
        .when(row % 100 != 5)
        .then((pl.col("spend") > 1).cast(pl.String) + " kind"),
        day=pl.when(row.is_in([3, 20_000])).then(pl.date(1900, 1, 1)).otherwise("day"),
    )
    source = write_parquet_files(frame, tmp_path / "t")
    sharded = lw.split(source, "spend", time="day")
    model = lw.fit(sharded.development_set, lw.Plan("spend").but(**FAST_BOOSTER))
    assert "rare" in model.target.classes
    new_rows = make_orders(2000, 600, 30, seed=1)
    assert ((model.predict(new_rows)["prediction"] == "true kind") == (new_rows["spend"] > 1)).mean() > 0.6
    disable_sharding(monkeypatch)
    in_memory = lw.split(source, "spend", time="day")
    assert (
        sum(summary.rows for summary in sharded.sets)
        == sum(summary.rows for summary in in_memory.sets)
        == ROW_COUNT - 242
    )
    assert all(
        "240 rows with no target" in str(split.findings[0]) and "2 rows dated far" in str(split.findings[0])
        for split in (sharded, in_memory)
    )


@pytest.mark.parametrize("options", [{"time_order": True}, {"no_time": True}, {"no_time": True, "group": "customer"}])
def test_sharded_split_without_time_column(options, tmp_path):
    frame = make_orders().drop("day")
    split = lw.split(write_parquet_files(frame, tmp_path / "t"), "spend", **options)
    reader = split.development_set.open_reader(split.fold.plan)
    development_rows = pl.concat(reader.read_partition(index).frame for index in range(SHARD_COUNT))
    # The test set is 15% of the rows by default.
    assert development_rows.height == pytest.approx(0.85 * ROW_COUNT, rel=0.05)
    if "time_order" in options:
        assert sorted(development_rows["spend"]) == sorted(frame["spend"][: development_rows.height])
    if "group" in options:
        assert development_rows.height == frame["customer"].is_in(development_rows["customer"].implode()).sum()


def test_sharded_update_without_time_column_finds_new_rows(tmp_path):
    frame = make_orders().drop("day")
    new_rows = make_orders(300, seed=1).drop("day")
    run = lw.train(write_parquet_files(frame, tmp_path / "t"), plan=lw.Plan("spend", time_order=True, trees=3))
    assert lw.update(run, pl.concat([frame, new_rows])).rows == 300
    assert lw.update(run, new_rows, refit=True).model.profile.row_count == ROW_COUNT + 300


def test_label_delay_and_related_tables_apply_to_every_shard(tmp_path):
    # Each label becomes available on the date "paid" (`known_at`), up to 39 days after its row.
    frame = make_orders().with_columns(paid=pl.col("day") + pl.duration(days=pl.col("cents") % 40))
    shops = pl.DataFrame({"shop": range(20), "pull": np.sin(np.arange(20))})
    shops.write_csv(tmp_path / "shops.csv")
    run = lw.train(
        write_parquet_files(frame, tmp_path / "t"),
        "spend",
        time="day",
        known_at="paid",
        join=[tmp_path / "shops.csv"],
        drop="cents",
        # Use this joined column even if a check would exclude it.
        keep="shops: pull",
        out=tmp_path / "run",
        **FAST_BOOSTER,
    )
    reader = run.datasets.development_set.open_reader(run.plan)
    # The start of the test set.
    origin = np.datetime64(int(run.record.set_summaries[-1].first), "s")
    training_rows = pl.concat(reader.read_partition(index).frame for index in range(SHARD_COUNT))
    assert training_rows.height == run.model.profile.row_count
    assert training_rows["paid"].to_numpy().max() < origin
    np.testing.assert_allclose(training_rows["shops: pull"], np.sin(training_rows["shop"]))
    assert lw.test(tmp_path / "run").score < 1.25


def test_sharded_panel_forecasts_every_series(tmp_path):
    rng = np.random.default_rng(0)
    # A panel is a set of time series with a common frequency: here 200 items, each with a constant level.
    weeks = np.datetime64("2021-01-04") + np.arange(120).astype("m8[W]")
    levels = rng.uniform(50, 500, 200)
    frame = pl.DataFrame(
        {
            "week": weeks.repeat(200),
            "item": np.tile(np.arange(200), 120),
            "sold": np.tile(levels, 120) * rng.normal(1, 0.05, ROW_COUNT),
        }
    )
    run = lw.train(
        write_parquet_files(frame, tmp_path / "t"), "sold", time="week", horizon="4w", test=0, **FAST_BOOSTER
    )
    forecast = run.model.forecast("2w").sort("item")
    assert run.datasets.development_set.partitions.entity_column == "item"
    np.testing.assert_allclose(forecast["prediction"], levels.repeat(2), rtol=0.1)


def test_corrupt_shard_and_exceeded_limits_raise_errors(tmp_path, monkeypatch):
    source = write_parquet_files(make_orders(), tmp_path / "t")
    plan = lw.Plan("spend", time="day", trees=3)
    lw.train(source, plan=plan, test=0.1, out=tmp_path / "run")
    lw.train(source, plan=plan, test=0.1, out=tmp_path / "run")
    # The second run has replaced the shards of the first.
    [shard_directory] = (tmp_path / "run").glob("shards-*")
    (shard_directory / "2.parquet").write_bytes((shard_directory / "3.parquet").read_bytes())
    with pytest.raises(lw.LatewoodError, match=r"2\.parquet\" is missing, or has changed"):
        lw.test(tmp_path / "run")
    monkeypatch.setattr(partitioned, "MAX_AGGREGATE_BYTES", 10_000)
    with pytest.raises(lw.LatewoodError, match='aggregate features of "customer" would take more'):
        lw.fit(source, plan.but(means=[["customer"]]))
    # A shard holds 4,000 rows.
    monkeypatch.setattr(partitioner, "MAX_SHARD_COUNT", 5)
    with pytest.raises(lw.LatewoodError, match=r"there are 24,000 rows, .* at most 20,000"):
        lw.split(source, "spend", time="day")


def test_cluster_fit_matches_local_fit(tmp_path):
    source = write_parquet_files(make_orders(), tmp_path / "t")
    plan = lw.Plan("spend", time="day").but(
        means=[["customer"], ["shop"]], trees=12, **{**FAST_BOOSTER, "model": "blend"}
    )
    lw.fit(source, plan).save(tmp_path / "local.lw")
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        model = lw.fit(source, plan, cluster=client)
        assert model.predict(source, id="cents", cluster=client).equals(model.predict(source, id="cents"))
    model.save(tmp_path / "cluster.lw")
    assert (tmp_path / "local.lw").read_bytes() == (tmp_path / "cluster.lw").read_bytes()
