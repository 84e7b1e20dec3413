"""Builders that the tests of related tables share.

The main table has the target, and a related table is joined to it to add features. A `Plan` is a model's configuration,
and a `Join` is the part of it that describes one related table: its key, its time and when its rows become available.
"""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd

import latewood as lw
from tests import planted_leaks

START_DATE = datetime(2020, 1, 1)
SPEND_PLAN = lw.Plan("spend", time=("day",), trees=8)


def to_dates(day_offsets):
    """Return the datetimes that lie `day_offsets` days after `START_DATE`."""
    return [START_DATE + timedelta(float(offset)) for offset in day_offsets]


def infer_join(related_rows, **settings):
    """Return the `Join` that is inferred for `related_rows`, keyed by "shop", against 60 daily main rows."""
    times = planted_leaks.START + planted_leaks.DAY * np.arange(60)
    main_rows = pd.DataFrame({"shop": related_rows["shop"].to_numpy()[:60], "time": times})
    main_rows["target"] = np.random.default_rng(0).normal(size=60)
    tables = {"side": {"file": related_rows, "key": "shop", **settings}}
    return lw.split(main_rows, "target", time="time", tables=tables).fold.plan.tables[0]
