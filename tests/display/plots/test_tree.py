"""Tests of decision tree plots.

`price_model` is a fitted ensemble, and `small_tree(depth)` returns the top levels of its first tree.
"""

from latewood.display.plots.tree import plot_tree
from tests.display.helpers import list_svg_texts


def test_tree_plot_labels_one_yes_branch_per_split(price_model):
    texts = list_svg_texts(price_model.small_tree(2).plot().to_svg())
    assert texts.count("yes") == 3  # A full tree of depth 2 has three splits.


def test_tree_plot_keeps_threshold_of_long_split_label():
    # Each key is a node's path from the root: "y" for the yes branch, and "n" for the no branch.
    # Each value is a split condition ("" for a leaf) and a caption.
    nodes = {"": ("a very long name " * 9 + "≤ 13.71?", "all"), "y": ("", "some"), "n": ("", "others")}
    assert "13.71?" in plot_tree("price", nodes).to_svg()
