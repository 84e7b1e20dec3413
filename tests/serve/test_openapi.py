"""Tests of the OpenAPI document of a served model.

`server` is a client of a `latewood serve` subprocess, which serves the model file `model_path`.
"""

import latewood as lw


def test_request_schema_requires_every_input_column(server, model_path):
    operation = server.fetch_json("/openapi.json")["paths"]["/predict"]["post"]
    request_schema = operation["requestBody"]["content"]["application/json"]["schema"]
    assert request_schema["properties"]["rows"]["items"]["required"] == list(lw.load(model_path).columns)
