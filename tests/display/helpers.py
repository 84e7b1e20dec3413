"""Helpers for tests of charts and HTML output."""

from xml.etree import ElementTree

# Labels that must be displayed literally: HTML markup, invalid math text, and non-Latin characters.
SPECIAL_LABELS = ["<script>alert(1)</script>", "$x^$", "東京"]


def list_svg_texts(svg):
    """Return the content of each text element of the SVG document `svg`."""
    return [element.text for element in ElementTree.fromstring(svg).iter() if element.tag.endswith("text")]
