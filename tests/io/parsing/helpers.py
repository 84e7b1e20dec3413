"""A Hypothesis strategy for fuzzing the parsers of single values."""

from hypothesis import strategies as st

# Strings of the characters that numbers and dates use, including non-ASCII digits, or else arbitrary strings.
FUZZED_TEXT = st.text("0123456789.,-+/:() eE%$€TZWQjanmarp'\"٣²", max_size=30) | st.text(max_size=80)
