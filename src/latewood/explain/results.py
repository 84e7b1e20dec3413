"""The results of explaining a model, which display themselves as tables and charts.

A contribution is an input column's part in the difference between a prediction and that for a typical row.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import polars as pl

from latewood.core.decorators import check_type, public_api
from latewood.core.frames import build_frame_from_rows, is_from_pandas, mark_from_pandas, match_frame_type
from latewood.display.formatting import format_contributions, format_prediction, format_rounded, truncate_text
from latewood.display.tables import Displayable, TextTable
from latewood.io.column_names import deduplicate_column_names, restore_column_name
from latewood.io.parsing.convert import format_parsed_value
from latewood.model.id_columns import prepend_ids

if TYPE_CHECKING:
    from latewood.display.plots.canvas import Chart

# The scale on which contributions add up: the target's units, its logarithm, or a probability.
OutputScale = Literal["units", "log", "probability"]
OptionalPath = str | os.PathLike[str] | None
# The names of the contributions of the model's trend, and of the clipping of predictions at zero.
TREND_LABEL = "(trend)"
FLOOR_LABEL = "(floor at zero)"
MISSING_LABEL = "(missing)"
_MAX_PRINTED_COLUMN_COUNT = 15
_MAX_PRINTED_VALUE_LENGTH = 40


@dataclass(frozen=True)
class Contribution:
    """One column's contribution to one prediction.

    Attributes:
        column: The column's name, `TREND_LABEL` or `FLOOR_LABEL`.
        value: Its value in the row, or None.
        amount: The contribution, on the explanation's scale.
        percent: On a log scale, the percentage change that `amount` makes. Otherwise None.
        in_row: Whether the row has the column. False for the trend, and for a column of a related table.
    """

    column: str
    value: Any
    amount: float
    percent: float | None = None
    in_row: bool = True


@dataclass(frozen=True, repr=False)
class Explanation(Displayable):
    """The contributions to one prediction. `base` plus their amounts equals `total`.

    Attributes:
        target: The target column's name.
        prediction: The predicted value or class.
        base: The value of `total` for a typical row.
        total: The prediction on `scale`, or the probability of `of_class`.
        contributions: In descending order of magnitude.
        scale: The scale of `base`, `total` and the amounts.
        of_class: For a classifier, the class whose probability is explained.
    """

    target: str
    prediction: Any
    base: float
    total: float
    contributions: tuple[Contribution, ...]
    scale: OutputScale
    of_class: Any = None

    @property
    def output_name(self) -> str:
        """The display name of what is explained."""
        return f"Probability that {self.target} is {self.of_class}" if self.scale == "probability" else self.target

    def list_waterfall_steps(self) -> list[tuple[str, float]]:
        """Return a label such as "color = red" and the amount, for each contribution."""
        steps = []
        for contribution in self.contributions:
            label = " = ".join(filter(None, (contribution.column, _format_value(contribution))))
            steps.append((label, contribution.amount))
        return steps

    def to_frame(self) -> Any:
        """Return a frame with each contribution's column, its value as text, and its amount."""
        rows = [
            (contribution.column, _format_value(contribution), contribution.amount)
            for contribution in self.contributions
        ]
        return build_frame_from_rows(self, ("column", "value", "amount"), rows)

    @public_api
    def waterfall(self, out: OptionalPath = None, *, most: int = 10, width: float = 7.6) -> "Chart":
        """Return a waterfall chart of the contributions.

        Args:
            out: A .png, .svg or .html file to save it to.
            most: The maximum number of contributions to draw separately. The rest are combined into one.
            width: The chart's width in inches.
        """
        from latewood.display.plots.waterfall import waterfall

        return waterfall(
            self.list_waterfall_steps(),
            self.base,
            out=out,
            title=self.output_name,
            scale=self.scale,
            most=most,
            width=width,
            ends=("Base value", "Prediction"),
        )

    def build_tables(self) -> list[TextTable]:
        """Return a table of the base value, the largest contributions, the sum of the others, and the prediction."""
        labels = []
        amounts = []
        for contribution in self.contributions[:_MAX_PRINTED_COLUMN_COUNT]:
            labels.append((contribution.column, truncate_text(_format_value(contribution), _MAX_PRINTED_VALUE_LENGTH)))
            amounts.append(contribution.amount)
        if remaining := self.contributions[_MAX_PRINTED_COLUMN_COUNT:]:
            labels.append((f"{len(remaining)} other columns", ""))
            amounts.append(sum(contribution.amount for contribution in remaining))
        effects = format_contributions(amounts, self.scale)
        rows = [
            ("base value", "", format_prediction(self.base, self.scale)),
            *((column, value, effect) for (column, value), effect in zip(labels, effects, strict=True)),
            ("prediction", "", format_prediction(self.total, self.scale)),
        ]
        title = self.output_name + (f" (predicted: {self.prediction})" if self.scale == "probability" else "")
        return [TextTable(title, ("column", "value", "contribution"), rows)]

    def render_charts(self) -> list[str]:
        """Return the waterfall chart as SVG."""
        return [self.waterfall().to_svg()]


@dataclass(frozen=True, repr=False, eq=False)
class Explanations(Displayable):
    """The contributions to many predictions. Indexing gives one row's `Explanation`.

    Attributes:
        target_name: The target column's name.
        scale: The scale of the base values, the raw predictions and the contributions.
        columns: The name of each column of `contribution_matrix`.
        raw_frame: The explained rows' input values.
        predictions: Each row's predicted value or class.
        explained_classes: For a classifier, the class whose probability is explained in each row.
        base_values: The raw prediction for a typical row, of shape (row_count,).
        raw_predictions: Each row's base value plus its contributions.
        contribution_matrix: Shape (row_count, len(columns)).
        id_frame: A Polars or pandas frame of id columns, or None. A pandas frame also carries the input's index.
    """

    target_name: str
    scale: OutputScale
    columns: tuple[str, ...]
    raw_frame: pl.DataFrame
    predictions: np.ndarray
    explained_classes: np.ndarray | None
    base_values: np.ndarray
    raw_predictions: np.ndarray
    contribution_matrix: np.ndarray
    id_frame: Any = None

    def with_ids(self, ids: Any) -> "Explanations":
        """Return a copy whose `to_frame` starts with the columns of the frame `ids`."""
        return replace(self, id_frame=ids)

    def __len__(self) -> int:
        return len(self.raw_predictions)

    def __iter__(self) -> Iterator[Explanation]:
        return (self[row_index] for row_index in range(len(self)))

    def __getitem__(self, row_index: int) -> Explanation:
        check_type("the row", row_index, int)
        amounts = self.contribution_matrix[row_index].tolist()
        row = self.raw_frame.row(row_index, named=True)
        contributions = [
            Contribution(
                column=name,
                value=_to_display_value(row.get(name)),
                amount=amount,
                percent=100 * math.expm1(amount) if self.scale == "log" else None,
                in_row=name in row,
            )
            for name, amount in zip(self.columns, amounts, strict=True)
            if amount or name in row
        ]
        contributions.sort(key=lambda contribution: -abs(contribution.amount))
        explanation = Explanation(
            target=self.target_name,
            prediction=self.predictions[row_index].item(),
            base=float(self.base_values[row_index]),
            total=float(self.raw_predictions[row_index]),
            contributions=tuple(contributions),
            scale=self.scale,
            of_class=None if self.explained_classes is None else self.explained_classes[row_index].item(),
        )
        if is_from_pandas(self):
            mark_from_pandas(explanation)
        return explanation

    def to_frame(self) -> Any:
        """Return a frame with each row's ids, its prediction, base and total, and then each column's contribution.

        Ids are named as in `predict`. The contribution of a column that is also an id is `COLUMN (contribution)`.
        """
        summary_columns = {} if self.explained_classes is None else {"class": self.explained_classes}
        summary_columns |= {"base": self.base_values, "total": self.raw_predictions}
        id_names = [] if self.id_frame is None else list(self.id_frame.columns)
        contribution_names = [f"{name} (contribution)" if name in id_names else name for name in self.columns]
        # Where names collide, the earlier one in this order is unchanged.
        _, *unique_names = deduplicate_column_names(["prediction", *id_names, *summary_columns, *contribution_names])
        output_names = ["prediction", *unique_names[len(id_names) :]]
        output_values = [self.predictions, *summary_columns.values(), *self.contribution_matrix.T]
        outputs = pl.DataFrame(dict(zip(output_names, output_values, strict=True)))
        if self.id_frame is None:
            return match_frame_type(self, outputs)
        unique_id_names = [restore_column_name(name) for name in unique_names[: len(id_names)]]
        return prepend_ids(self.id_frame, unique_id_names, outputs)

    def build_tables(self) -> list[TextTable]:
        """Return a table of the columns with the largest mean absolute contributions."""
        magnitudes = np.abs(self.contribution_matrix).mean(axis=0) if len(self) else np.zeros(len(self.columns))
        largest_indices = np.argsort(-magnitudes, kind="stable")[:_MAX_PRINTED_COLUMN_COUNT]
        rows = [(self.columns[index], format_rounded(magnitudes[index], magnitudes.max())) for index in largest_indices]
        title = f"Contributions to {len(self):,} predictions of {self.target_name}"
        return [TextTable(title, ("column", "mean absolute contribution"), rows)]


def _format_value(contribution: Contribution) -> str:
    value = contribution.value
    if isinstance(value, float) and value % 1 > 0:
        return format_rounded(value, value, 7)
    if not contribution.in_row:
        return ""
    return format_parsed_value(value, "text") or MISSING_LABEL


def _to_display_value(value: Any) -> Any:
    """Return a number unchanged, text without surrounding spaces or None if it is empty, and a date as text."""
    if isinstance(value, str):
        return value.strip() or None
    return value if isinstance(value, int | float | None) else format_parsed_value(value, "date")


@dataclass(frozen=True, repr=False)
class PartialDependence(Displayable):
    """How predictions change as one column takes each value of a grid.

    Attributes:
        column: The column that is varied.
        subject: The display name of the prediction.
        values: The grid.
        curves: The predictions for each sampled row, of shape (row_count, len(values)).
        own: For the curve of a single row, that row's value in `column`.
    """

    column: str
    subject: str
    values: tuple[str | float, ...]
    curves: tuple[tuple[float, ...], ...]
    own: str | float | None = None

    @property
    def mean_curve(self) -> list[float]:
        """The partial dependence: the mean prediction at each of `values`."""
        return np.mean(self.curves, axis=0).tolist()

    @public_api
    def plot(self, out: OptionalPath = None) -> "Chart":
        """Return a chart of the curves, and save it to `out` if that is a .png, .svg or .html path."""
        from latewood.display.plots.diagnostics import plot_partial_dependence

        chart = plot_partial_dependence(self.column, self.subject, self.values, self.curves, self.own)
        return chart.save_if_requested(out)

    def build_tables(self) -> list[TextTable]:
        """Return a table of the mean prediction at each value."""
        title = "If only this column were different" if len(self.curves) == 1 else "Partial dependence"
        markers = ["this row" if value == self.own else "" for value in self.values]
        rows = list(zip(self.values, self.mean_curve, markers, strict=True))
        return [TextTable(title, (self.column, self.subject, ""), rows)]

    def render_charts(self) -> list[str]:
        """Return the chart of the curves as SVG."""
        return [self.plot().to_svg()]


@dataclass(frozen=True, repr=False)
class TreeSummary(Displayable):
    """The top levels of one decision tree.

    Attributes:
        subject: The display name of what the tree predicts.
        nodes: Maps each node's path from the root, a string of "y" (left) and "n" (right), to its split as a question
            and a caption. The question is empty for a node whose children are not included.
    """

    subject: str
    nodes: dict[str, tuple[str, str]]

    @public_api
    def plot(self, out: OptionalPath = None) -> "Chart":
        """Return a diagram of the tree, and save it to `out` if that is a .png, .svg or .html path."""
        from latewood.display.plots.tree import plot_tree

        return plot_tree(self.subject, self.nodes).save_if_requested(out)

    def build_tables(self) -> list[TextTable]:
        """Return a table of the nodes, indented by depth."""
        answers = {"": "", "y": "yes: ", "n": "no: "}
        rows = [
            ("  " * len(path) + answers[path[-1:]] + question, caption)
            for path, (question, caption) in self.nodes.items()
        ]
        return [TextTable("The top of one tree", ("question", self.subject), rows)]

    def render_charts(self) -> list[str]:
        """Return the diagram of the tree as SVG."""
        return [self.plot().to_svg()]
