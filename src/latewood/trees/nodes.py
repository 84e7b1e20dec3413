"""The 64-bit encoding of a tree node.

    bits  0-14  feature index + 1
    bit     15  1 if missing values go to the right child
    bits 16-39  child offset: index of the left child minus index of this node; the right child follows the left
    bits 40-63  threshold code: a row goes right if its feature code (see `ranks.py`) is greater

A leaf has feature index -1 and child offset 0, and its threshold field holds a row index into its tree's leaf values.
Every function here accepts a scalar inside a kernel, or an int64 array in NumPy code.
"""

from typing import Any

from latewood.core.jit import register_inline_jitable

_FIELD_BITMASK = 2**24 - 1
MAX_LEAVES = 2**23 - 2**12  # Per tree. A tree has twice as many nodes, and a child offset must fit in 24 bits.


@register_inline_jitable
def pack_node(feature_index: Any, missing_goes_right: Any, child_offset: Any, threshold_code: Any) -> Any:
    """Encode the four fields of a node as one int64.

    Args:
        feature_index: The split feature, below 2**15 - 1, or -1 for a leaf.
        missing_goes_right: 1 if missing values go to the right child, else 0.
        child_offset: Index of the left child minus that of this node, below 2**24, or 0 for a leaf.
        threshold_code: The highest feature code that goes left, below 2**24, or a leaf's row of values.
    """
    return feature_index + 1 | missing_goes_right << 15 | child_offset << 16 | threshold_code << 40


@register_inline_jitable
def pack_leaf(value_index: Any) -> Any:
    """Encode a leaf whose outputs are in row `value_index` of its tree's leaf values."""
    return pack_node(-1, 0, 0, value_index)


@register_inline_jitable
def get_feature_index(node: Any) -> Any:
    """Return the index of the feature that `node` splits on, or -1 for a leaf."""
    return (node & 0x7FFF) - 1


@register_inline_jitable
def get_missing_goes_right(node: Any) -> Any:
    """Return 1 if missing values go to the right child of `node`, else 0."""
    return node >> 15 & 1


@register_inline_jitable
def get_child_offset(node: Any) -> Any:
    """Return the left child's index relative to `node`, or 0 for a leaf."""
    return node >> 16 & _FIELD_BITMASK


@register_inline_jitable
def get_threshold_code(node: Any) -> Any:
    """Return the highest feature code that goes left at `node` or, for a leaf, the row index of its values."""
    return node >> 40 & _FIELD_BITMASK
