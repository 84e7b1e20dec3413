"""Reading and writing the record, plan, model and report in a run directory."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan, RecordedScore, read_plan
from latewood.core.errors import LatewoodError
from latewood.core.output_checks import MODEL_FILENAME, PLAN_FILENAME, RECORD_FILENAME, REPORT_FILENAME
from latewood.model.persistence.archive import (
    FORMAT_VERSION,
    make_corrupt_file_error,
    save_archive,
    validate_format_version,
)
from latewood.model.state import FittedModel
from latewood.runs.directory import is_run_directory
from latewood.runs.load_model import load_saved_model
from latewood.runs.record import RunRecord

JsonObject = dict[str, Any]


class _RecordEnvelope(msgspec.Struct):
    """The top level of run.json. `run` is decoded only after `format` has been validated."""

    format: Any
    run: msgspec.Raw = msgspec.Raw(b"null")


class _RunRecordV1(msgspec.Struct, frozen=True, rename={"schema": "origin"}):
    """The record in format 1, which must not change. Its attribute names are the stored keys of `RunRecord`."""

    source: str
    command: str
    plan: JsonObject
    schema: JsonObject
    sets: list[JsonObject]
    findings: list[JsonObject]
    score: JsonObject | None
    study: JsonObject | None
    evidence: JsonObject | None
    tested: JsonObject | None
    test_errors: JsonObject | None


def read_record(run_directory: Path) -> RunRecord:
    """Read run.json from `run_directory`, in any supported format.

    Raises:
        LatewoodError: If the file is missing, corrupt or in a newer format.
    """
    path = run_directory / RECORD_FILENAME
    try:
        envelope = msgspec.json.decode(path.read_bytes(), type=_RecordEnvelope)
        if validate_format_version(envelope.format, path) == 1:
            record_v1 = msgspec.json.decode(envelope.run, type=_RunRecordV1)
            return msgspec.convert(msgspec.structs.asdict(record_v1), RunRecord)
        return msgspec.json.decode(envelope.run, type=RunRecord)
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise make_corrupt_file_error(path, error) from None


def render_report(record: RunRecord) -> str:
    """Return the HTML report of `record`. The template engine is imported on the first call."""
    from latewood.runs.report.render import render_report_page

    return render_report_page(record)


def write_run(staging_directory: Path, record: RunRecord, model: FittedModel | None = None) -> None:
    """Write a run's files, except for its rows.

    Args:
        staging_directory: The directory that `open_staging_directory` yields.
        record: Written as run.json, and rendered as report.html.
        model: Written as model.lw, with `record.plan` as plan.json. If None, the run keeps both of its files.
    """
    if model:
        save_archive(model, staging_directory / MODEL_FILENAME)
        (staging_directory / PLAN_FILENAME).write_text(record.plan.to_json(record.score), "utf-8")
    document = {"format": FORMAT_VERSION, "run": record}
    content = msgspec.json.encode(document, enc_hook=lambda numpy_scalar: numpy_scalar.item())
    (staging_directory / RECORD_FILENAME).write_bytes(content)
    (staging_directory / REPORT_FILENAME).write_text(render_report(record), "utf-8")


def read_saved_plan(path: str | os.PathLike[str]) -> tuple[Plan, RecordedScore | None]:
    """Read a plan from `path`, which is a plan file or a run directory.

    Returns:
        The plan and its recorded score. The score is None if there is none, or the plan was edited after scoring.
    """
    path = Path(path).expanduser()
    plan_path = path / PLAN_FILENAME if path.is_dir() else path
    plan, score = read_plan(plan_path)
    if plan.inputs or not is_run_directory(plan_path.parent):
        return plan, score
    # A plan file in format 1 has neither `inputs` nor the fingerprint of the scored plan. The record supplies both.
    record = read_record(plan_path.parent)
    inputs = tuple(name for name in record.schema.formats if name not in (plan.target, plan.group, *plan.time))
    score = record.score if plan == record.plan else None
    return replace(plan, inputs=inputs), score


def find_plan_run(plan_path: str | os.PathLike[str]) -> Path | None:
    """Return the run directory that `plan_path` is, or is a file in. Return None if there is none."""
    path = Path(plan_path).expanduser()
    directory = path if path.is_dir() else path.parent
    return directory if is_run_directory(directory) else None


def load_verified_model(run_directory: Path, record: RunRecord) -> FittedModel:
    """Load the model of `run_directory`, and verify it against the run's `record`.

    Raises:
        LatewoodError: If plan.json or the model's plan differs from `record.plan`.
    """
    model = load_saved_model(run_directory)
    plan_path = run_directory / PLAN_FILENAME
    saved_plan, _ = read_plan(plan_path)
    if saved_plan != record.plan or model.plan != record.plan:
        raise LatewoodError(
            f'the plan or model in "{run_directory}" was changed after training.',
            f"Train again first, with {format_argument('plan', str(plan_path))} and {format_argument('test', 0.15)}.",
        )
    return model
