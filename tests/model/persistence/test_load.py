"""Loading a model file restores the saved model, and rejects a corrupt file with a clear error.

A model file is a zip archive of model.json and the .npy arrays that it names. The fixtures are in tests/conftest.py:
`price_model` is a regressor fitted on `make_auctions`, and `class_model` a three-class classifier fitted on
`make_churn`. `NEW_AUCTIONS` has 300 other rows from `make_auctions`.
"""

import io
import json
import zipfile

import numpy as np
import pytest

import latewood as lw
from tests.datasets import make_churn
from tests.model.helpers import NEW_AUCTIONS


def test_load_restores_predictions_and_explanations(price_model, class_model, tmp_path):
    for model, rows, options in ((price_model, NEW_AUCTIONS, {"interval": 0.8}), (class_model, make_churn(50), {})):
        model.save(tmp_path / "m.lw")
        loaded = lw.load(tmp_path / "m.lw")
        assert loaded.predict(rows, **options).equals(model.predict(rows, **options))
        assert loaded.explain(rows).to_frame().equals(model.explain(rows).to_frame())


@pytest.fixture
def write_modified_copy(price_model, tmp_path):
    """Return a function that writes a model file after `modify(entries, document)` has edited its zip entries."""
    price_model.save(tmp_path / "valid.lw")
    with zipfile.ZipFile(tmp_path / "valid.lw") as zip_file:
        original_entries = {name: zip_file.read(name) for name in zip_file.namelist()}

    def write_copy(modify):
        entries = dict(original_entries)
        modify(entries, json.loads(entries["model.json"]))
        with zipfile.ZipFile(tmp_path / "modified.lw", "w") as zip_file:
            for name, content in entries.items():
                zip_file.writestr(name, content)
        return tmp_path / "modified.lw"

    return write_copy


def serialize_array(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def test_load_rejects_child_offset_outside_tree(write_modified_copy):
    def corrupt_child_offset(entries, document):
        name = document["model"]["members"][0]["predictor"]["forest"][0]
        nodes = np.load(io.BytesIO(entries[name]))
        nodes[0] |= 0xFFFFFF << 16  # These bits of a packed node hold the offset of its children.
        entries[name] = serialize_array(nodes)

    with pytest.raises(lw.LatewoodError, match="points outside its tree"):
        lw.load(write_modified_copy(corrupt_child_offset))


def test_load_rejects_pickled_array(write_modified_copy):
    def insert_object_array(entries, document):
        entries["0.npy"] = serialize_array(np.array([print], dtype=object))

    with pytest.raises(lw.LatewoodError, match="corrupt"):
        lw.load(write_modified_copy(insert_object_array))


def test_load_rejects_newer_format(write_modified_copy):
    def set_newer_format(entries, document):
        entries["model.json"] = json.dumps(document | {"format": 99})

    with pytest.raises(lw.LatewoodError, match="Upgrade latewood"):
        lw.load(write_modified_copy(set_newer_format))


def test_load_rejects_truncated_file(price_model, tmp_path):
    path = tmp_path / "model.lw"
    price_model.save(path)
    path.write_bytes(path.read_bytes()[:50_000])
    with pytest.raises(lw.LatewoodError, match="corrupt"):
        lw.load(path)


@pytest.mark.filterwarnings("ignore")
def test_load_with_random_corruption_raises_or_returns_usable_model(write_modified_copy):
    generator = np.random.default_rng(0)

    def overwrite_random_bytes(entries, document):
        name = "model.json" if generator.random() < 0.3 else generator.choice(list(entries))
        content = np.frombuffer(entries[name], np.uint8).copy()
        byte_value = generator.choice([0, ord("0"), ord("9"), 127, 255])  # Digits can leave the JSON valid.
        content[generator.integers(len(content), size=1 + len(content) // 20_000)] = byte_value
        entries[name] = content.tobytes()

    rejected_count = 0
    for _ in range(150):
        try:
            model = lw.load(write_modified_copy(overwrite_random_bytes))
            assert model.predict(NEW_AUCTIONS[:20]).height == len(model.explain(NEW_AUCTIONS[:20])) == 20
        except lw.LatewoodError:
            rejected_count += 1
    assert rejected_count > 30
