"""`HolidayCalendar` gives a holiday one id, with or without a suffix such as "(observed)" on its name."""

from datetime import date

import holidays
import polars as pl
import pytest

import latewood as lw
from latewood.features.holidays import HolidayCalendar


@pytest.mark.parametrize(
    ("country", "name"),
    [("SG", "Chinese New Year"), ("US", "Christmas Day"), ("TR", "Eid al-Fitr"), ("CN", "Day off (substituted")],
)
def test_from_country_code_gives_name_variants_one_id(country, name):
    days = pl.date_range(date(2020, 1, 1), date(2020, 12, 31), eager=True)
    # With `test=0` no rows are held out, so the development set is the whole table.
    dataset = lw.split(pl.DataFrame({"day": days, "y": range(len(days))}), "y", time="day", test=0).development_set
    calendar = HolidayCalendar.from_country_code(country, dataset)
    holiday_dates = calendar.start_timestamps.astype("M8[s]").astype("M8[D]").tolist()
    id_by_date = dict(zip(holiday_dates, calendar.holiday_ids, strict=True))
    reference = holidays.country_holidays(country, years=range(2016, 2050), language="en_US")
    # A semicolon separates two holidays on the same date.
    variant_by_date = {day: text for day, text in reference.items() if text.startswith(name) and ";" not in text}
    assert len(set(variant_by_date.values())) > 1
    assert len({id_by_date[day] for day in variant_by_date}) == 1
