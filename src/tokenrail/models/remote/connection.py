"""Requests to one server, through the `openai` package. No error or log has the key.

The package does the time-outs and the back-off. The requests run on an event loop of their own, as
only there can one be dropped in mid-flight, which frees the server too.
"""

import asyncio
import contextlib
import copy
import functools
import json
import logging
import os
import re
import threading
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import openai

from tokenrail.errors import ConfigError, ModelUnavailable, describe
from tokenrail.models.remote.address import Address
from tokenrail.models.remote.workers import result_of

T = TypeVar("T")

_CONNECT_SECONDS = 10.0
# Any server lists its models at once.
_LISTING_SECONDS, _LISTING_RETRIES = 20.0, 2
_WAIT_AFTER_JUNK = 0.25
_SHOWN_CHARACTERS = 400
_NOT_IMPLEMENTED = 501
# llama.cpp answers 500 for some requests that it will never take.
_NEVER_TAKEN = re.compile(r"schema|grammar|response_format|--jinja", re.IGNORECASE)
# Some APIs answer 400 for these.
_BAD_KEY = re.compile(r"(invalid|incorrect) api.key|api.key (is )?(not valid|invalid)", re.I)
_BAD_MODEL = re.compile(
    r"(invalid|unknown|no such) model|not a valid model|model\b.{0,200}(not found|does not exist)",
    re.IGNORECASE,
)
_PLAIN_HEADERS = ("accept", "content-type", "user-agent")
# These log a request's URL or a response's headers.
_LOGGERS = ("httpx", "httpx2", "httpcore.http11", "httpcore2.http11", "openai._base_client")


class Rejected(Exception):
    """The server will not take this request, however often it is sent."""

    def __init__(self, status: int, message: str, details: Mapping[str, Any]) -> None:
        super().__init__(message)
        self.status, self.details = status, details


class Unreachable(ModelUnavailable):
    """No connection could be made."""


class _Junk(ModelUnavailable):
    """A response began well and held no answer. The package does not ask again for that."""


class Connection:
    """Threads may share one. `timeout` is how many seconds the server may be silent.

    A request raises `Rejected`, or `ModelUnavailable` when its retries are used up.
    """

    def __init__(self, address: Address, timeout: float, max_retries: int) -> None:
        self.address, self._timeout, self._max_retries = address, timeout, max_retries
        self._open()
        # The package adds headers from the environment, whatever the host.
        unwanted = () if address.is_usual else self._client.default_headers
        headers: dict[str, Any] = {
            **{name: openai.Omit() for name in unwanted if name.lower() not in _PLAIN_HEADERS},
            "Authorization": address.authorization or openai.Omit(),
        }
        self._options: openai.RequestOptions = {"headers": headers}
        for name in _LOGGERS:
            logging.getLogger(name).addFilter(self._hide_keys_in_log)

    def _open(self) -> None:
        self._client = openai.AsyncOpenAI(
            # The key goes in each request's headers. Without one here, it would take the ambient.
            api_key="unused",
            base_url=self.address.url,
            default_query=self.address.query,
            timeout=openai.Timeout(self._timeout, connect=min(self._timeout, _CONNECT_SECONDS)),
            max_retries=self._max_retries,
        )
        self._loop, self._process = _event_loop(os.getpid()), os.getpid()

    def close(self) -> None:
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(self._hide_keys_in_log)
        if self._process == os.getpid():
            asyncio.run_coroutine_threadsafe(self._client.close(), self._loop)

    def list_models(self) -> Any:
        """The JSON at /models, or None if something else is there."""
        options = self._options | {
            "timeout": min(_LISTING_SECONDS, self._timeout),
            "max_retries": min(_LISTING_RETRIES, self._max_retries),
        }
        text = self._run(lambda: self._client.get("/models", cast_to=str, options=options))
        try:
            return self._read(lambda listing: listing, text, None)
        except _Junk:
            return None

    def post(self, path: str, body: Mapping[str, Any], read: Callable[[Any], T]) -> T:
        """Send `body`, and `read` the JSON that comes back. `read` raises ValueError for junk."""

        def request() -> Awaitable[str]:
            return self._client.post(path, cast_to=str, body=body, options=self._options)

        return self._outlast_junk(lambda: self._read(read, self._run(request), body))

    def stream(
        self,
        path: str,
        body: Mapping[str, Any],
        on_event: Callable[[Any], object],
        finish: Callable[[], T],
    ) -> T:
        """As `post`, for a stream of events. Once one has been taken, nothing is tried again.

        `on_event` must not wait. `finish` raises ValueError if the stream ended too early.
        """
        has_begun = False

        def take(text: str) -> None:
            nonlocal has_begun
            self._read(on_event, text, body)
            has_begun = True

        async def read_events() -> None:
            events = await self._client.post(
                path,
                cast_to=object,
                body={**body, "stream": True},
                options=self._options,
                stream=True,
                stream_cls=openai.AsyncStream[object],
            )
            async with events:
                if "event-stream" not in events.response.headers.get("content-type", ""):
                    return take((await events.response.aread()).decode(errors="replace"))
                async for event in events:
                    take(json.dumps(event))

        def once() -> T:
            self._run(read_events)
            with contextlib.suppress(ValueError):
                return finish()
            raise _Junk(f"{self.address.url} ended its stream too early.")

        return self._outlast_junk(once, lambda: not has_begun)

    def _outlast_junk(
        self, once: Callable[[], T], may_repeat: Callable[[], bool] = lambda: True
    ) -> T:
        for _ in range(self._max_retries):
            try:
                return once()
            except _Junk:
                if not may_repeat():
                    raise
            self._run(lambda: asyncio.sleep(_WAIT_AFTER_JUNK))
        return once()

    def _read(self, read: Callable[[Any], T], text: str, request: object) -> T:
        with contextlib.suppress(ValueError, RecursionError):
            return read(json.loads(self.address.hide_echoes(text, request)))
        raise _Junk(f"{self.address.url} answered with junk ({self._shown(text) or 'nothing'}).")

    def _run(self, request: Callable[[], Awaitable[T]]) -> T:
        """Do one request on the event loop, and wait for it."""
        if self._process != os.getpid():
            # A forked child has no loop, and must not share its parent's sockets.
            self._open()

        async def attempt() -> T | Exception:
            try:
                return await request()
            except _Junk as junk:
                return junk
            except Exception as error:
                # The package's errors hold the request, and so the key. They go no further.
                return self._fault_of(error)

        outcome = result_of(asyncio.run_coroutine_threadsafe(attempt(), self._loop))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _fault_of(self, error: Exception) -> Exception:
        url, cause = self.address.url, error.__cause__ or error
        if isinstance(error, openai.APIConnectionError):
            if type(cause).__name__.startswith("Connect"):
                return Unreachable(f"{url} cannot be reached ({self._shown(describe(cause))}).")
            if isinstance(error, openai.APITimeoutError):
                return ModelUnavailable(
                    f"{url} timed out. If it is only slow, raise timeout in model_kwargs."
                )
            return ModelUnavailable(
                f"{url} dropped the connection ({self._shown(describe(cause))})."
            )
        if not isinstance(error, openai.APIError):
            return _Junk(f"{url} broke off its answer ({self._shown(describe(error))}).")
        details = error.body if isinstance(error.body, dict) else {"message": error.body}
        details = json.loads(self.address.hide_keys(json.dumps(details, default=str)))
        said = details.get("message") or details.get("detail") or details
        message = self._shown(said if isinstance(said, str) else json.dumps(said))
        has_status = isinstance(error, openai.APIStatusError)
        # An error in a stream has its status, if any, as its code.
        code = details["code"] if type(details.get("code")) is int else 500
        status = getattr(error, "status_code", code)
        is_lasting = status == _NOT_IMPLEMENTED or (status == 500 and _NEVER_TAKEN.search(message))
        if status in (408, 409, 429) or (status >= 500 and not is_lasting):
            kind = ModelUnavailable if has_status else _Junk
            return kind(f"{url} answered {status} ({message}).")
        return Rejected(status, message, details)

    def _shown(self, text: str) -> str:
        return " ".join(self.address.hide_keys(text)[:_SHOWN_CHARACTERS].split()).rstrip(".")

    def _hide_keys_in_log(self, record: logging.LogRecord) -> bool:
        # With its traceback, in which `openai` 2 logs the URL.
        message = logging.Formatter().format(copy.copy(record))
        if (hidden := self.address.hide_keys(message)) != message:
            record.msg, record.args, record.exc_info, record.exc_text = hidden, (), None, None
        return True

    def setup_error(self, rejected: Rejected, model: str, path: str) -> ConfigError | None:
        """The error for a rejection that is about the key, the address or the model's name."""
        said, url = f"{rejected.status} ({rejected})", self.address.url
        if rejected.status in (401, 402, 403) or _BAD_KEY.search(str(rejected)):
            fix = "Check api_key" if self.address.authorization else "It got no key: give api_key"
            return ConfigError(f"{url} refused access with {said}. {fix}.")
        if rejected.status in (404, 405, _NOT_IMPLEMENTED) or _BAD_MODEL.search(str(rejected)):
            return ConfigError(
                f"{url}{path} answered {said}. Check the model's name, {model!r}, and base_url, "
                "which usually ends in /v1."
            )
        return None


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """The loop that all connections of a process share."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tokenrail-http", daemon=True).start()
    return loop
