"""Every failure, as a status and an error body that OpenAI's and Anthropic's clients both read."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tokenrail.errors import PromptTooLong, TokenrailError

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded"}
# Agents compact their history on this code, and Anthropic's on the words of its message.
TOO_LONG = "context_length_exceeded"


class Refusal(Exception):
    """A request that is turned away, with its status and the field that is at fault."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code or _CODES.get(status)

    @classmethod
    def of(cls, error: TokenrailError) -> Self:
        if not isinstance(error, PromptTooLong):
            return cls(str(error))
        start = f"prompt is too long: {error.count} tokens > {error.context} maximum"
        return cls(f"{start}. {error}", code=TOO_LONG)

    @classmethod
    def of_validation(cls, error: Mapping[str, Any], body: Any) -> Self:
        """Word one of pydantic's errors in the names that `body` has."""
        path, context = _path_in(body, error["loc"]), error.get("ctx", {})
        if error["type"] == "union_tag_invalid":
            return cls(
                f"{path} has the type {context['tag']!r:.80}, which is not supported. Use one of: "
                f"{context['expected_tags']}.",
                path,
            )
        return cls(f"{path or 'The JSON body'}: {error['msg']}.", path or None)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(
            self.status, "invalid_request_error" if self.status < 500 else "server_error"
        )
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        # Anthropic's clients look for the outer `type`.
        return {"type": "error", "error": error}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return json_response(self.body(), self.status, headers)


def _path_in(data: Any, location: Sequence[Any]) -> str:
    """An error's place, without the names that pydantic adds for the members of a union."""
    steps = []
    for number, step in enumerate(location, 1):
        is_key = isinstance(data, dict) and step in data and step != data.get("type")
        if is_key or (isinstance(data, list) and isinstance(step, int)):
            data = data[step]
        elif number < len(location) or not isinstance(data, dict):
            continue
        steps.append(str(step))
    return ".".join(steps)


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
    if isinstance(error, TokenrailError):
        return Refusal.of(error).response()
    if isinstance(error, Refusal):
        return error.response()
    return Refusal(
        "tokenrail failed, and its log says why. Please report it.", status=500
    ).response()


def handle_errors(app: FastAPI) -> None:
    for error_type in (Refusal, TokenrailError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(error_type, _respond)
