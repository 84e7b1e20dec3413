"""Tables as text or HTML, and `Displayable`, the base class of results that display themselves."""

import html
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from latewood.display.formatting import format_value

_FORMATTED_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?%?")
_WRAP_WIDTH = 110  # Characters per line of a paragraph.


@dataclass(frozen=True)
class TextTable:
    """A table, or a list of paragraphs, that renders as plain text or HTML.

    Attributes:
        title: The heading, which may be empty.
        header: The column names. If empty, each row is one paragraph.
        rows: The unformatted values.
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    @classmethod
    def from_lines(cls, lines: Iterable[object], title: str = "") -> "TextTable":
        """Build a list of paragraphs under the heading `title`, one for each of `lines` that is not falsy."""
        return cls(title, (), [(line,) for line in lines if line])

    def format_cells(self) -> list[list[str]]:
        """Return `rows` with each value formatted as text."""
        return [[format_value(cell) for cell in row] for row in self.rows]

    def detect_numeric_columns(self) -> list[bool]:
        """Return, for each column, whether all its non-empty cells are numbers. Such columns are right-aligned."""
        return [
            all(not cell or _FORMATTED_NUMBER.fullmatch(cell) for cell in column)
            for column in zip(*self.format_cells(), strict=True)
        ]

    def to_text(self) -> str:
        """Render aligned columns or wrapped paragraphs for a terminal."""
        title_lines = [format_value(self.title)] if self.title else []
        indent = "  " if self.title else ""
        if self.header:
            return "\n".join(title_lines + [(indent + line).rstrip() for line in self._format_aligned_lines()])
        wrapper = textwrap.TextWrapper(
            _WRAP_WIDTH,
            initial_indent=indent,
            subsequent_indent=indent + "  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        return "\n".join(title_lines + [wrapper.fill(row[0]) for row in self.format_cells()])

    def _format_aligned_lines(self) -> list[str]:
        columns = zip(map(format_value, self.header), *self.format_cells(), strict=True)
        padded_columns = [
            _pad_column(column, is_numeric)
            for column, is_numeric in zip(columns, self.detect_numeric_columns(), strict=True)
        ]
        return ["  ".join(row) for row in zip(*padded_columns, strict=True)]

    def to_html(self) -> str:
        """Render an HTML table or paragraphs, with all text escaped."""
        heading = f"<h4>{html.escape(self.title)}</h4>" if self.title else ""
        if not self.header:
            return heading + "".join(f"<p>{html.escape(row[0])}</p>" for row in self.format_cells())
        alignments = ["right" if is_numeric else "left" for is_numeric in self.detect_numeric_columns()]
        header_row = _render_html_row("th", self.header, alignments)
        body_rows = "".join(_render_html_row("td", row, alignments) for row in self.format_cells())
        return f'{heading}<div style="overflow-x:auto"><table>{header_row}{body_rows}</table></div>'


def _render_html_row(tag: str, cells: Sequence[str], alignments: Sequence[str]) -> str:
    content = "".join(
        f'<{tag} style="text-align:{alignment}">{html.escape(cell)}</{tag}>'
        for cell, alignment in zip(cells, alignments, strict=True)
    )
    return f"<tr>{content}</tr>"


def _pad_column(cells: Sequence[str], is_right_aligned: bool) -> list[str]:
    """Pad `cells` to the same terminal width, in which an East Asian character counts twice."""
    from rich.cells import cell_len

    width = max(map(cell_len, cells))
    padded_cells = []
    for cell in cells:
        padding = " " * (width - cell_len(cell))
        padded_cells.append(padding + cell if is_right_aligned else cell + padding)
    return padded_cells


class Displayable:
    """A result that prints as text tables, and displays in a notebook as HTML tables and charts.

    Subclasses implement `build_tables`, and optionally `render_charts`.
    """

    def build_tables(self) -> list[TextTable]:
        """Return the tables to show, in order. Those without rows are not shown."""
        raise NotImplementedError

    def render_charts(self) -> list[str]:
        """Return the HTML of each chart to show in a notebook."""
        return []

    def to_frame(self) -> Any:
        """Return the main table with unrounded numbers: a pandas frame if the input was pandas, else a Polars frame."""
        from latewood.core.frames import build_frame_from_tables

        return build_frame_from_tables(self, self.build_tables())

    def __repr__(self) -> str:
        return "\n\n".join(table.to_text() for table in self.build_tables() if table.rows)

    def _repr_html_(self) -> str:
        from latewood.display.stylesheet import load_stylesheet  # `importlib.resources` is slow to import.

        tables = "".join(table.to_html() for table in self.build_tables() if table.rows)
        charts = "".join(self.render_charts())
        return f"{tables}<style>{load_stylesheet()}</style>{charts}" if charts else tables
