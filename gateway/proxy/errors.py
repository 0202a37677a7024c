"""The gateway's own errors, in the shape of the API that the client speaks."""

import json
from urllib.parse import unquote

from aiohttp import web

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    431: "request_too_large",
    503: "overloaded_error",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class GatewayError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    def body(self, path: str = "") -> bytes:
        """Ollama's or Anthropic's shape on their routes, else OpenAI's. Each keeps the code."""
        path = unquote(path[:64]) + "/"
        if path.startswith("/api/"):
            return json.dumps({"error": str(self), "code": self.code}).encode()
        if path.startswith("/v1/messages/"):
            error = self._fields(_ANTHROPIC_TYPES, "api_error")
            return json.dumps({"type": "error", "error": error}).encode()
        return json.dumps({"error": self._fields(_OPENAI_TYPES, "server_error")}).encode()

    def response(self, path: str = "") -> web.Response:
        return web.Response(
            status=self.status,
            body=self.body(path),
            content_type="application/json",
            headers=_HEADERS.get(self.status),
        )

    def _fields(self, types: dict[int, str], server_type: str) -> dict[str, str | None]:
        kind = types.get(
            self.status, server_type if self.status >= 500 else "invalid_request_error"
        )
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}


def headers_too_large(limit: int) -> GatewayError:
    message = f"the request's headers are over the gateway's limit of {limit} bytes or 256 lines"
    return GatewayError(431, "headers_too_large", message)


def unknown_model(name: str) -> GatewayError:
    message = f"the model {name[:200]!r} does not exist; GET /v1/models lists those that do"
    return GatewayError(404, "model_not_found", message, "model")
