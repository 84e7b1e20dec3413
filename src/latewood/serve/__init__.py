"""The HTTP server for a fitted model: an ASGI application with prediction and explanation endpoints."""

from latewood.serve.app import application

__all__ = ["application"]
