"""Every failure, as a status and OpenAI's error body."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tokenrail.errors import TokenrailError

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class Refusal(Exception):
    """A request that is turned away, with its status and the field that is at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.status = param, status

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(
            self.status, "invalid_request_error" if self.status < 500 else "server_error"
        )
        error = {"message": str(self), "type": kind, "param": self.param, "code": None}
        # Anthropic's clients look for the outer `type`.
        return {"type": "error", "error": error}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return json_response(self.body(), self.status, headers)


def json_response(body: Any, status: int = 200, headers: Any = None) -> Response:
    # In ASCII, as a message may quote a lone surrogate.
    return Response(json.dumps(body), status, headers, "application/json")


async def _respond(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        path = ".".join(map(str, first["loc"][1:])) if first["type"] != "json_invalid" else ""
        return Refusal(f"{path or 'The JSON body'}: {first['msg']}.", path or None).response()
    if isinstance(error, HTTPException):
        detail = error.detail
        if error.status_code in (404, 405):
            paths = request.app.openapi()["paths"]
            known = [f"{verb.upper()} {path}" for path, verbs in paths.items() for verb in verbs]
            detail = f"There is no {request.method} {request.url.path}. Use: {', '.join(known)}."
        body = Refusal(detail, status=error.status_code).body()
        return json_response(body, error.status_code, error.headers)
    return (error if isinstance(error, Refusal) else Refusal(str(error))).response()


def handle_errors(app: FastAPI) -> None:
    for error_type in (Refusal, TokenrailError, RequestValidationError, HTTPException):
        app.add_exception_handler(error_type, _respond)
