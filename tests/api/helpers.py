"""Data and plans shared by the tests of `update` and `Model.update`.

A plan is a model's configuration. `entity` identifies a time series, `history="baseline"` makes the trees correct a
base margin that is computed from lags, and `means` lists the column groups to target-encode.
"""

import latewood as lw
from tests.datasets import make_weekly_sales

SERIES_COUNT = 12
SALES = make_weekly_sales(3, 4, 90)  # 3 stores with 4 departments each, for 90 weeks.
ENTITY = ("store", "department")
# Uses lag features and target encoding, whose state an incremental update advances.
SALES_PLAN = lw.Plan(
    "sales", time=("week",), entity=ENTITY, history="baseline", means=(ENTITY,), horizon_days=28, trees=8, metric="rmse"
)
# For a `make_readings` table.
READINGS_PLAN = lw.Plan("y", time=("t",), trees=10, horizon_days=100)


def select_weeks(start, stop, sales=SALES):
    """Return the rows of every series for the weeks in `range(start, stop)`."""
    return sales[SERIES_COUNT * start : SERIES_COUNT * stop]


def predict_with_interval(model, rows):
    return model.predict(rows, interval=0.9).to_numpy()


def compute_mae(model, rows):
    return (model.predict(rows)["prediction"] - rows[model.plan.target]).abs().mean()
