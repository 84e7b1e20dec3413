"""Loading a fitted model from its file or from a run directory."""

import os
from pathlib import Path

from latewood.core.errors import LatewoodError
from latewood.core.output_checks import MODEL_FILENAME
from latewood.model.persistence.load import load_model
from latewood.model.state import FittedModel
from latewood.runs.directory import recover_directory


def load_saved_model(path: str | os.PathLike[str]) -> FittedModel:
    """Load the model file at `path`, or the model of the run directory at `path`.

    Raises:
        LatewoodError: If there is no model at `path`, or it is corrupt.
    """
    model_path = Path(path).expanduser()
    if model_path.is_dir():
        recover_directory(model_path)
        model_path = model_path / MODEL_FILENAME
    if not model_path.is_file():
        raise LatewoodError(
            f'there is no model at "{model_path}".', "Give a run directory that latewood train wrote, or a .lw file."
        )
    return load_model(model_path)
