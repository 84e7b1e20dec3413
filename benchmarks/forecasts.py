"""Forecast from entity, time and target alone: python benchmarks/forecasts.py DATA [TABLE ...]

The first 85% of the rows are the training set, and the rest are forecast. `christmas` is Walmart's stores 1 to 6, for
eight weeks from 2011-11-10. `--autogluon` replaces latewood with the AutoGluon-TimeSeries models that need no download.
"""

import argparse
import math
import os
import tempfile
import time
import warnings
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
from tasks import TRAIN_FRACTION, load_tasks

ENTITY_COLUMNS = {"walmart": ["Store", "Dept"], "avocado": ["geography", "type"], "favorita": ["store_nbr"]}
FREQUENCIES = {"walmart": "W-FRI", "avocado": "W-SUN", "favorita": "D"}
# Recursive LightGBM with short and seasonal lags, rolling means and calendar features, on the same split.
MLFORECAST_ERRORS = {"walmart": 3625, "avocado": 0.1850, "favorita": 0.1403}
CHRISTMAS_START = date(2011, 11, 10)


def read_series(data_directory: Path, name: str) -> pl.DataFrame:
    """Return the task's entity columns, `day` and the target `y`, in time order."""
    task = load_tasks(data_directory)[name]
    table = pl.read_csv(data_directory / task["file"], columns=[*ENTITY_COLUMNS[name], *task["time"], task["target"]])
    day = pl.col(task["time"][0]).str.to_date(task["time_format"])
    return table.select(*ENTITY_COLUMNS[name], day=day, y=task["target"]).sort("day", maintain_order=True)


def forecast_with_autogluon(train_rows: pl.DataFrame, horizon_days: int, name: str, metric: str) -> pl.DataFrame:
    """Return the entity columns, `day` and `prediction` for every training series."""
    import autogluon.timeseries.models  # noqa: F401  (A later import would count against the time limit.)
    from autogluon.timeseries import TimeSeriesDataFrame, TimeSeriesPredictor

    train_rows = train_rows.with_columns(item_id=pl.concat_str(ENTITY_COLUMNS[name], separator="|"))
    target = pl.col("y").log1p() if metric == "rmsle" else pl.col("y")
    series = train_rows.select("item_id", timestamp=pl.col("day").cast(pl.Datetime("ns")), target=target)
    is_daily = FREQUENCIES[name] == "D"
    period = 7 if is_daily else 52
    models = {"SeasonalNaive": {"seasonal_period": period}, "Theta": {"seasonal_period": period}}
    models |= {"RecursiveTabular": {}, "DirectTabular": {}, "ETS": {}}
    with tempfile.TemporaryDirectory() as output_directory:
        predictor = TimeSeriesPredictor(
            prediction_length=horizon_days if is_daily else math.ceil(horizon_days / 7),
            freq=FREQUENCIES[name],
            eval_metric="RMSE",
            path=output_directory,
            verbosity=0,
        )
        frame = TimeSeriesDataFrame(series.to_pandas())
        predictor.fit(frame, hyperparameters=models, time_limit=60)
        print("  " + ", ".join(predictor.model_names()), "; best:", predictor.model_best)
        forecast = pl.from_pandas(predictor.predict(frame)["mean"].reset_index())
    forecast = forecast.join(train_rows.select("item_id", *ENTITY_COLUMNS[name]).unique(), on="item_id")
    prediction = pl.col("mean").exp() - 1 if metric == "rmsle" else pl.col("mean")
    return forecast.select(*ENTITY_COLUMNS[name], day=pl.col("timestamp").dt.date(), prediction=prediction)


def forecast_test_rows(
    train_rows: pl.DataFrame, test_rows: pl.DataFrame, name: str, metric: str, use_autogluon: bool
) -> pl.DataFrame:
    """Return `test_rows` with a `prediction` column, which is 0 where AutoGluon makes no forecast."""
    horizon_days = (test_rows["day"].max() - train_rows["day"].max()).days
    keys = [*ENTITY_COLUMNS[name], "day"]
    if use_autogluon:
        forecast = forecast_with_autogluon(train_rows, horizon_days, name, metric)
        return test_rows.join(forecast, on=keys, how="left").fill_null(0)

    import latewood as lw  # AutoGluon's environment need not have it.

    model = lw.train(train_rows, "y", time="day", metric=metric, horizon=f"{horizon_days}d", test=0).model
    print("  " + ", ".join(f"{member.name} {member.weight:.0%}" for member in model.members))
    # `future` holds only the keys of the series to forecast, including new series.
    results = test_rows.join(model.forecast(f"{horizon_days}d", future=test_rows.select(keys)), on=keys, how="left")
    if missing_count := results["prediction"].null_count():
        print(f"  {missing_count} rows are off the regular frequency, and are predicted directly")
    return results.with_columns(pl.col("prediction").fill_null(model.predict(results.select(keys))["prediction"]))


def report_christmas(data_directory: Path, use_autogluon: bool) -> None:
    """Print the MAE over the holiday peak, and that of the seasonal naive forecast."""
    table = read_series(data_directory, "walmart").filter(pl.col("Store") <= 6)
    train_rows = table.filter(pl.col("day") < CHRISTMAS_START)
    test_rows = table.filter(pl.col("day").is_between(CHRISTMAS_START, CHRISTMAS_START + timedelta(weeks=8), "left"))
    naive_forecast = train_rows.select("Store", "Dept", pl.col("day") + timedelta(weeks=52), naive="y")
    results = forecast_test_rows(train_rows, test_rows, "walmart", "mae", use_autogluon)
    results = results.join(naive_forecast, on=["Store", "Dept", "day"])
    mae = (results["prediction"] - results["y"]).abs().mean()
    naive_mae = (results["naive"] - results["y"]).abs().mean()
    print(f"christmas: mae {mae:.0f}, and {naive_mae:.0f} for the same week a year before, on {len(results):,} rows")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tables", nargs="*", default=[*ENTITY_COLUMNS, "christmas"])
    parser.add_argument("--autogluon", action="store_true")
    arguments = parser.parse_args()
    error_ratios = []
    for name in arguments.tables:
        if name == "christmas":
            report_christmas(arguments.data, arguments.autogluon)
            continue
        start_time = time.perf_counter()
        table = read_series(arguments.data, name)
        metric = load_tasks(arguments.data)[name]["metric"]
        is_train = pl.col("day") < table["day"][int(TRAIN_FRACTION * table.height)]
        results = forecast_test_rows(table.filter(is_train), table.filter(~is_train), name, metric, arguments.autogluon)
        pairs = results.select("y", "prediction").to_numpy()
        residuals = np.diff(np.log1p(pairs) if metric == "rmsle" else pairs)
        error = np.sqrt(np.mean(residuals**2))
        error_ratios.append(error / MLFORECAST_ERRORS[name])
        seconds = time.perf_counter() - start_time
        print(f"{name}: {metric} {error:.4g}, {error_ratios[-1]:.3f} of mlforecast's, {seconds:.0f} s")
    if error_ratios:
        print(f"Geometric mean against mlforecast: {np.exp(np.log(error_ratios).mean()):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as state_directory, warnings.catch_warnings(action="ignore"):
        os.environ["LATEWOOD_HOME"] = state_directory
        main()
