"""`predict` warns of numeric category codes and entities that training never saw.

An entity is the combination of values that identifies a series. The model's `profile` stores the codes and entities of
its training rows.
"""

from dataclasses import replace

import msgspec
import numpy as np
import polars as pl
import pytest

import latewood as lw


def test_predict_counts_unseen_codes_and_entities_among_many_seen_ones():
    frame = pl.DataFrame({"a": np.arange(400) % 20, "b": np.arange(400) % 7, "y": np.arange(400.0) % 20})
    model = lw.fit(frame, lw.Plan("y", trees=3, keep=("a",)))  # `y` equals `a`, so the leakage check is overruled.
    # Make the model record 200,000 seen codes (the even numbers) and as many entities (a, a % 7).
    seen_codes = np.arange(0.0, 400_000, 2)
    profile = msgspec.structs.replace(
        model.profile, numeric_categories={"a": seen_codes}, entity_keys=np.column_stack([seen_codes, seen_codes % 7])
    )
    feature_indices = tuple(model.pipeline.preprocessor.feature_index_by_name[name] for name in "ab")
    model = msgspec.structs.replace(
        model, profile=profile, plan=replace(model.plan, entity=("a", "b")), used_feature_indices=feature_indices
    )
    # The code 9 is unseen, as are the entities (8, 2) and (9, 2). A missing value is never unseen.
    new_rows = pl.DataFrame({"a": [8, 8, 9, None, 399_998], "b": [1, 2, 2, 1, None]})
    with pytest.warns(UserWarning, match=r'nothing: 2 in "a \+ b", 1 in "a"\.'):
        model.predict(new_rows)
    with pytest.warns(UserWarning, match=r'nothing: 1 in "a \+ b"\.'):
        model.predict(new_rows.row(1, named=True))
