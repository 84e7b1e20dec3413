"""Building the OpenAPI 3.1 document that describes the endpoints of a served model."""

from typing import Any

from latewood import __version__
from latewood.api.model import Model
from latewood.ensemble.conformal import format_quantile_name
from latewood.targets.classification import ClassificationTarget
from latewood.targets.regression import RegressionTarget

_JsonObject = dict[str, Any]

_NUMBER = {"type": "number"}
_STRING = {"type": "string"}
_JSON_TYPES_BY_LOGICAL_TYPE = {
    "number": ["number", "null"],
    "date": ["string", "null"],
    "category": ["string", "number", "boolean", "null"],
}
# Optional counts of rows: with an unseen category, by column; and past the end of a related table, by table.
_WARNING_COUNTS = {key: {"type": "object", "additionalProperties": {"type": "integer"}} for key in ("unseen", "stale")}


def build_openapi_schema(model: Model) -> dict[str, Any]:
    """Return the OpenAPI document for `model`, with its input columns and outputs, as a JSON-serializable dict."""
    health_response = _build_json_content(_build_object_schema({"status": _STRING}), "Ready")
    return {
        "openapi": "3.1.0",
        "info": {"title": f"latewood model of {model.target.name}", "version": __version__},
        "paths": {
            "/predict": _build_predict_path(model),
            "/explain": _build_explain_path(model),
            "/health": {"get": {"summary": "Health", "responses": {"200": health_response}}},
        },
    }


def _build_predict_path(model: Model) -> _JsonObject:
    options: _JsonObject = {"id": _build_array_schema(_STRING)}
    outputs = {"prediction": _build_label_schema(model)}
    outputs |= {name: _NUMBER for name in model.target.output_columns if name != "prediction"}
    if isinstance(model.target, ClassificationTarget):
        options["threshold"] = _NUMBER
    elif isinstance(model.target, RegressionTarget):
        options["interval"] = {"oneOf": [_NUMBER, _build_array_schema(_NUMBER)]}
        outputs |= {"lower": _NUMBER, "upper": _NUMBER}
    outputs |= {format_quantile_name(quantile): _NUMBER for quantile in model.plan.quantiles}
    prediction = _build_object_schema(outputs, required=["prediction"])
    return _build_post_path(model, "Predict", options, "predictions", prediction)


def _build_explain_path(model: Model) -> _JsonObject:
    label = _build_label_schema(model)
    options: _JsonObject = {"shap": {"type": "boolean"}}
    if isinstance(model.target, ClassificationTarget):
        options["class"] = label
    contribution = _build_object_schema({"column": _STRING, "value": {}, "amount": _NUMBER})
    explanation = _build_object_schema(
        {"prediction": label, "base": _NUMBER, "total": _NUMBER, "contributions": _build_array_schema(contribution)}
    )
    return _build_post_path(model, "Explain", options, "explanations", explanation)


def _build_post_path(
    model: Model, summary: str, options: _JsonObject, result_key: str, result_schema: _JsonObject
) -> _JsonObject:
    """Describe an endpoint that takes rows and `options`, and returns one `result_schema` per row in `result_key`."""
    columns = {
        name: {"type": _JSON_TYPES_BY_LOGICAL_TYPE[logical_type], "description": logical_type}
        for name, logical_type in model.encoder.logical_types.items()
    }
    rows = _build_array_schema(_build_object_schema(columns))
    request = _build_object_schema({"rows": rows, **options}, required=["rows"])
    results = _build_array_schema(result_schema)
    response = _build_object_schema({result_key: results, **_WARNING_COUNTS}, required=[result_key])
    error = _build_object_schema({"error": _STRING, "remedy": _STRING})
    return {
        "post": {
            "summary": summary,
            "requestBody": _build_json_content(request, "Raw rows"),
            "responses": {
                "200": _build_json_content(response, "One for each row"),
                "413": _build_json_content(error, "Too large"),
                "422": _build_json_content(error, "Bad rows"),
            },
        }
    }


def _build_label_schema(model: Model) -> _JsonObject:
    return {"enum": list(model.target.classes)} if isinstance(model.target, ClassificationTarget) else _NUMBER


def _build_object_schema(properties: _JsonObject, required: list[str] | None = None) -> _JsonObject:
    """Return the JSON Schema of an object. By default all of its `properties` are required."""
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


def _build_array_schema(item_schema: _JsonObject) -> _JsonObject:
    return {"type": "array", "items": item_schema}


def _build_json_content(schema: _JsonObject, description: str) -> _JsonObject:
    return {"description": description, "content": {"application/json": {"schema": schema}}}
