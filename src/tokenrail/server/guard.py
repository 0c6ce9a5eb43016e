"""Turn away a request without the key, or with too large a body, before anything parses it."""

import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenrail.server.errors import Refusal
from tokenrail.server.metrics import Metrics
from tokenrail.server.settings import ServerSettings

_OPEN_PATHS = ("/", "/health", "/health/", "/metrics")


class Guard:
    """ASGI middleware that checks the key and the body's size, and counts the responses."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, metrics: Metrics) -> None:
        self._app, self._settings, self._metrics = app, settings, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        try:
            self._require_key(scope)
            unread = [await self._read_body(receive)]
        except Refusal as refusal:
            return await refusal.response()(scope, receive, counted)

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, counted)

    def _require_key(self, scope: Scope) -> None:
        key = self._settings.api_key
        if key and scope["path"] not in _OPEN_PATHS:
            headers = Headers(scope=scope)
            given = [headers.get("authorization", ""), f"Bearer {headers.get('x-api-key', '')}"]
            wanted = f"Bearer {key}".encode()
            if not any(secrets.compare_digest(each.encode("latin-1"), wanted) for each in given):
                raise Refusal(
                    "The API key is missing or wrong. Send it as Authorization: Bearer KEY.",
                    status=401,
                )

    async def _read_body(self, receive: Receive) -> Message:
        body, limit = bytearray(), self._settings.max_body_bytes
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > limit:
                raise Refusal(
                    f"The body is larger than {limit} bytes (--max-body-bytes). Send less.",
                    status=413,
                )
            if not message.get("more_body"):
                return {"type": "http.request", "body": bytes(body)}
        return message
