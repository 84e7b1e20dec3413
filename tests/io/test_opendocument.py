"""Tests for merged cells in OpenDocument workbooks."""

import pytest

from tests.io.helpers import read_first_frame, write_zip

pytestmark = pytest.mark.filterwarnings("error")


def test_ods_merged_cell_value_fills_each_row(tmp_path):
    def encode_cell(text, span=1):
        return (
            f'<table:table-cell table:number-rows-spanned="{span}" office:value-type="string">'
            f"<text:p>{text}</text:p></table:table-cell>"
        )

    covered_cell = "<table:covered-table-cell/>"
    empty_cell = "<table:table-cell/>"
    margin = '<table:table-cell table:number-columns-repeated="2"/>'
    # The span of 9 is too long, as pandas writes it, and must end above "c".
    shop_cells = [
        encode_cell("shop"),
        encode_cell("a", 2),
        covered_cell,
        empty_cell,
        encode_cell("b", 9),
        empty_cell,
        encode_cell("c"),
    ]
    rows = f'<table:table-row table:number-rows-repeated="3">{empty_cell}</table:table-row>'
    for shop, label in zip(shop_cells, ["y", *range(6)], strict=True):
        rows += f"<table:table-row>{margin}{shop}{encode_cell(label)}</table:table-row>"
    other_sheet = (
        f'<table:table table:name="note"><table:table-row>{encode_cell("x", 3)}</table:table-row></table:table>'
    )
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    body = f'{other_sheet}<table:table table:name="sales">{rows}</table:table>'
    members = {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": "<manifest/>",
        "content.xml": f"<office:document-content {namespaces}>{body}</office:document-content>",
    }
    write_zip(tmp_path / "table.ods", members)
    assert read_first_frame(tmp_path / "table.ods")["shop"].to_list() == ["a", "a", None, "b", "b", "c"]
