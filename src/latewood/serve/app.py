"""The ASGI application that serves a model over HTTP, and reloads the model when its file changes."""

import os
import socket
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from latewood.api.model import Model, load
from latewood.core.arguments import format_argument, use_json_keys
from latewood.core.errors import LatewoodError, make_missing_extra_error
from latewood.core.fork_safety import ForkedProcessError
from latewood.core.output_checks import MODEL_FILENAME
from latewood.io.parsing.format_inference import AmbiguousFormatError
from latewood.serve.handlers import RequestBody, RequestTooLargeError, decode_body, handle_explain, handle_predict
from latewood.serve.openapi import build_openapi_schema
from latewood.serve.prediction_log import PredictionLog

try:
    import uvicorn
    from starlette.concurrency import run_in_threadpool
    from starlette.requests import ClientDisconnect
    from starlette.requests import Request as HttpRequest
    from starlette.responses import Response
    from starlette.routing import Route, Router
except ImportError:
    raise make_missing_extra_error("serve") from None

MAX_BODY_BYTES = 10 * 2**20
# An oversized body is read and discarded if its declared length is below this, because a client that is still sending
# would not receive the error response.
_MAX_DRAINED_BYTES = 10 * MAX_BODY_BYTES
# A smaller body is handled on the event loop, because dispatching it to a thread would take longer than handling it.
_MAX_INLINE_BYTES = 20_000

_METHOD_BY_PATH = {"/predict": "POST", "/explain": "POST", "/health": "GET", "/openapi.json": "GET"}
# Any other `LatewoodError` has status 422.
_STATUS_BY_ERROR_TYPE: dict[type[LatewoodError], int] = {RequestTooLargeError: 413, ForkedProcessError: 503}
# The default remedy for an ambiguous format names a read option, which a request cannot set.
_FORMAT_REMEDIES = {
    "date": 'Send dates in ISO 8601 form, such as "2024-01-31" or "2024-01-31T09:30:00".',
    "number": "Send numbers as JSON numbers, without quotes.",
}

_Endpoint = Callable[[HttpRequest], Awaitable[Response]]
_FileVersion = tuple[int, int, int]  # Inode, modification time in nanoseconds, and size in bytes.


def application(model: Model | str | os.PathLike[str], log: str | os.PathLike[str] | None = None) -> Router:
    """Return an ASGI application for `model`, to mount in another application or to run under any ASGI server.

    It serves POST /predict, POST /explain, GET /health and GET /openapi.json.

    Args:
        model: A model, or the path of a run directory or model file. A path is reloaded whenever the model changes.
        log: A .jsonl file to which each predicted row is appended, for `monitor` to read.

    Raises:
        LatewoodError: If `model` cannot be loaded, or `log` cannot be used as a prediction log.
    """
    dispatcher = _ReloadingDispatcher(model, None if log is None else PredictionLog(log))
    return Router(
        [Route(path, partial(dispatcher.dispatch, path), methods=[method]) for path, method in _METHOD_BY_PATH.items()]
    )


def run_server(
    model: Model | Path, host: str, port: int, announce_url: Callable[[str], None], log: Path | None = None
) -> None:
    """Serve `model` with uvicorn until the process is stopped.

    Args:
        model: As for `application`.
        host: The IPv4 address, IPv6 address or host name to listen on.
        port: The TCP port, or 0 for any free port.
        announce_url: Called with the server's base URL once the socket is listening.
        log: As for `application`.

    Raises:
        LatewoodError: If the socket cannot be bound, or `application` fails.
    """
    app = application(model, log)
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET, backlog=2048
        )
    except (OSError, OverflowError) as error:
        raise LatewoodError(
            f"cannot listen on {host}:{port} ({error}).",
            f"Choose another {format_argument('port')} or {format_argument('host')}.",
        ) from None
    # Connections inherit TCP_NODELAY. asyncio does not set it for such a socket, and without it each response would
    # wait 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url_host = f"[{host}]" if is_ipv6 else host
    announce_url(f"http://{url_host}:{listener.getsockname()[1]}")
    config = uvicorn.Config(app, access_log=False, log_level="warning", proxy_headers=False, server_header=False)
    uvicorn.Server(config).run([listener])


class _ReloadingDispatcher:
    """Dispatches requests to a model's endpoints, and replaces the endpoints when the model's file changes."""

    def __init__(self, model: Model | str | os.PathLike[str], log: PredictionLog | None) -> None:
        self._log = log
        self._is_reloading = False
        self._model_path: Path | None = None
        if not isinstance(model, Model):
            path = Path(model).expanduser().absolute()
            self._model_path = path / MODEL_FILENAME if path.is_dir() else path
        self._version = self._read_file_version()
        self._reported_version = self._version  # Limits warnings to one per version of the file.
        self._endpoints = _build_endpoints(model if isinstance(model, Model) else load(model), log)

    async def dispatch(self, path: str, request: HttpRequest) -> Response:
        """Respond to `request` with the endpoint for the URL `path`.

        The request that detects a changed file waits for the reload. Concurrent requests use the previous model.
        """
        if not self._is_reloading:
            version = self._read_file_version()
            if version != self._version:
                self._is_reloading = True
                try:
                    await run_in_threadpool(self._reload_model, version)
                finally:
                    self._is_reloading = False
        return await self._endpoints[path](request)

    def _read_file_version(self) -> _FileVersion | None:
        if self._model_path is None:
            return None
        try:
            file_stat = self._model_path.stat()
        except OSError:
            return None
        return file_stat.st_ino, file_stat.st_mtime_ns, file_stat.st_size

    def _reload_model(self, version: _FileVersion | None) -> None:
        """Load the model file, or print a warning and keep the previous model if that fails."""
        previous_version = self._version
        self._version = version
        try:
            self._endpoints = _build_endpoints(load(str(self._model_path)), self._log)
        except (LatewoodError, OSError) as error:
            cause = error if isinstance(error, OSError) else error.__context__
            if isinstance(cause, OSError):
                # An I/O error, such as a denied permission, can clear with no change to the file, so it is retried.
                self._version = previous_version
            if version != self._reported_version:
                self._reported_version = version
                problem = error.problem if isinstance(error, LatewoodError) else f"{error}."
                print(f"warning: {problem} The earlier model is still served.", file=sys.stderr)


def _build_endpoints(model: Model, log: PredictionLog | None) -> dict[str, _Endpoint]:
    health = {"status": "ok", "target": model.target.name, "score": model.recorded_score}
    return {
        "/predict": _make_post_endpoint(partial(handle_predict, model, log), allow_inline=True),
        "/explain": _make_post_endpoint(partial(handle_explain, model), allow_inline=False),
        "/health": _make_constant_endpoint(health),
        "/openapi.json": _make_constant_endpoint(build_openapi_schema(model)),
    }


def _make_constant_endpoint(content: Any) -> _Endpoint:
    async def handle_request(request: HttpRequest) -> Response:
        return _make_json_response(content)

    return handle_request


def _make_post_endpoint(handle_body: Callable[[RequestBody], Any], allow_inline: bool) -> _Endpoint:
    """Return an endpoint that calls `handle_body` on a worker thread, or inline for a small body if `allow_inline`."""

    def build_response(content: bytearray) -> Response:
        with use_json_keys():  # Errors name options by their JSON keys.
            return _make_json_response(handle_body(decode_body(content)))

    async def handle_request(request: HttpRequest) -> Response:
        try:
            content = await _read_body(request)
            if allow_inline and len(content) < _MAX_INLINE_BYTES:
                return build_response(content)
            return await run_in_threadpool(build_response, content)
        except ClientDisconnect:
            return Response(status_code=400)  # Never delivered, but it keeps a traceback out of the server's log.
        except LatewoodError as error:
            status_code = _STATUS_BY_ERROR_TYPE.get(type(error), 422)
            remedy = _FORMAT_REMEDIES[error.logical_type] if isinstance(error, AmbiguousFormatError) else error.remedy
            return _make_json_response({"error": error.problem, "remedy": remedy}, status_code)

    return handle_request


async def _read_body(request: HttpRequest) -> bytearray:
    """Return the body of `request`, or raise `RequestTooLargeError` without buffering more than `MAX_BODY_BYTES`."""
    declared_bytes = int(request.headers.get("content-length", 0))
    content = bytearray()
    received_bytes = 0
    async for chunk in request.stream():
        received_bytes += len(chunk)
        if received_bytes <= MAX_BODY_BYTES:
            content += chunk
        elif not 0 < declared_bytes < _MAX_DRAINED_BYTES:
            break
    if received_bytes > MAX_BODY_BYTES:
        raise RequestTooLargeError(f"the body is over {MAX_BODY_BYTES >> 20} MB.", "Send the rows in several requests.")
    return content


def _make_json_response(content: Any, status_code: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status_code, media_type="application/json")
