"""Rows that the tests of prediction, persistence and explanations share."""

import polars as pl

from tests.datasets import make_auctions

# Dated after the training rows of `price_model`.
NEW_AUCTIONS = make_auctions(300, seed=1).with_columns(pl.col("sold").dt.offset_by("2y"))
