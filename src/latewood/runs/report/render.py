"""Rendering the record of a run as one self-contained HTML page, from the Jinja template page.html."""

from functools import cache
from importlib.resources import files

import jinja2
from markupsafe import Markup

from latewood.display.formatting import format_value
from latewood.display.stylesheet import load_stylesheet
from latewood.display.tables import TextTable
from latewood.model_selection.holdout import build_set_summary_table
from latewood.runs.record import RunRecord, build_updates_table
from latewood.runs.report import charts
from latewood.runs.report.summary import (
    ReportSummary,
    format_amount,
    format_baseline_name,
    format_error_reduction,
    format_percent,
)

# Rows in the table of columns, which bounds the size of the page for a very wide dataset.
_MAX_LISTED_COLUMNS = 300


def render_report_page(record: RunRecord) -> str:
    """Return the report of `record` as an HTML document with no scripts and no external resources."""
    return _load_template().render(
        record=record,
        summary=ReportSummary.from_record(record),
        charts=charts,
        chart_style=Markup(load_stylesheet()),
        set_table=build_set_summary_table(record.set_summaries),
        update_table=build_updates_table(record.update_scores, str(record.plan.metric)),
        member_table=_build_member_table(record),
        column_table=_build_column_table(record),
    )


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined, optimized=False
    )
    formatters = (format_value, format_amount, format_percent, format_baseline_name, format_error_reduction)
    environment.filters |= {formatter.__name__: formatter for formatter in formatters}
    environment.filters["render_table"] = _render_table
    return environment.from_string(files("latewood.runs.report").joinpath("page.html").read_text("utf-8"))


def _render_table(table: TextTable) -> Markup:
    """Return `table` as HTML without its title, or an empty string if it has no rows."""
    return Markup(TextTable("", table.header, table.rows).to_html() if table.rows else "")


def _build_column_table(record: RunRecord) -> TextTable:
    usages = record.report_data.column_usages[:_MAX_LISTED_COLUMNS] if record.report_data else []
    rows = [(usage.column_name, usage.type_description, usage.usage_description) for usage in usages]
    return TextTable("", ("column", "read as", "used as"), rows)


def _build_member_table(record: RunRecord) -> TextTable:
    """Return the ensemble's members by decreasing weight, each with the settings in which it differs from the plan."""
    rows = []
    for member in sorted(record.plan.resolve_members(), key=lambda member: -member.weight):
        overrides = [
            f"{name} = {value}"
            for name, value in member.settings.items()
            if value != getattr(record.plan, name) and name not in ("model", "drop_features")
        ]
        learner_name = "seasonal naive" if member.settings.get("history") == "naive" else member.learner_name
        rows.append((member.name, format_percent(member.weight), learner_name, ", ".join(overrides)))
    return TextTable("", ("member", "weight", "learner", "overridden settings"), rows)
