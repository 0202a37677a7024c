"""The gateway's own errors, in OpenAI's shape."""

import json

from aiohttp import web

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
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

    def body(self) -> bytes:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return json.dumps({"error": error}).encode()

    def response(self) -> web.Response:
        return web.Response(
            status=self.status,
            body=self.body(),
            content_type="application/json",
            headers=_HEADERS.get(self.status),
        )


def headers_too_large(limit: int) -> GatewayError:
    message = f"the request's headers are over the gateway's limit of {limit} bytes or 256 lines"
    return GatewayError(431, "headers_too_large", message)


def unknown_model(name: str) -> GatewayError:
    message = f"the model {name[:200]!r} does not exist; GET /v1/models lists those that do"
    return GatewayError(404, "model_not_found", message, "model")
