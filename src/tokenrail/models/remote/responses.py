"""Read what an OpenAI-compatible server answers. Junk raises ValueError."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import pydantic
from pydantic import AliasChoices, Field

from tokenrail.models.remote.written import UNKNOWN_ID, Call, Token, Written, usable_logprob

_ID_PREFIX = "token_id:"


class _Function(pydantic.BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(pydantic.BaseModel):
    id: str | None = None
    function: _Function


class _Part(pydantic.BaseModel):
    text: str = ""


class _Message(pydantic.BaseModel):
    content: str | list[_Part] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(pydantic.BaseModel):
    # A chat has a message, a piece of one has a delta, and a raw completion has a text.
    message: _Message | None = Field(None, validation_alias=AliasChoices("message", "delta"))
    text: str | None = None
    finish_reason: str | None = None
    logprobs: Any = None
    token_ids: list[int] | None = None


class _Response(pydantic.BaseModel):
    choices: list[_Choice]


def read_answer(body: Any) -> Written:
    """A whole response."""
    reader = ChunkReader(lambda *_: None)
    reader.add(body)
    if not any(choice.get("message") or "text" in choice for choice in body["choices"][:1]):
        raise ValueError("it has no answer")
    return reader.written("stop")


class ChunkReader:
    """Joins the chunks of a stream. `on_text` hears each one's text and reasoning."""

    def __init__(self, on_text: Callable[[str, str], object]) -> None:
        self._on_text = on_text
        self._texts: list[str] = []
        self._reasoning: list[str] = []
        self._refusal: list[str] = []
        self._tokens: list[Token] = []
        self._calls: list[Call] = []
        self._finish_reason: str | None = None

    def add(self, chunk: Any) -> None:
        for choice in _Response.model_validate(chunk).choices[:1]:
            if choice.finish_reason in ("error", "abort"):
                raise ValueError("the server gave up")
            message = choice.message or _Message(content=choice.text)
            parts = message.content or ""
            self._texts.append(parts if isinstance(parts, str) else "".join(p.text for p in parts))
            self._reasoning.append(message.reasoning or message.reasoning_content or "")
            self._refusal.append(message.refusal or "")
            self._tokens += _tokens_of(choice)
            self._calls += map(_call_of, message.tool_calls or ())
            self._finish_reason = choice.finish_reason or self._finish_reason
            self._on_text(self._texts[-1], self._reasoning[-1])

    def written(self, usual_reason: str | None = None) -> Written:
        """All that has come. With no `usual_reason`, the server must have said why it ended."""
        reason, error = self._finish_reason or usual_reason, None
        if reason is None:
            raise ValueError("it has not ended")
        if refusal := "".join(self._refusal):
            error = f"the model declined to answer: {refusal}"
        elif reason == "content_filter":
            error = "the server's content filter stopped the answer"
        return Written(
            "".join(self._texts),
            "error" if error else "length" if reason == "length" else "stop",
            "".join(self._reasoning) or None,
            tuple(self._calls),
            tuple(self._tokens),
            error,
        )


def _call_of(call: _Call) -> Call:
    arguments = call.function.arguments or {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return Call(call.function.name, text, call.id or "")


def _tokens_of(choice: _Choice) -> list[Token]:
    """An answer is of use without its logprobs, so junk there gives none."""
    try:
        tokens = list(map(_token_of, _entries(choice.logprobs or {})))
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        return []
    if len(choice.token_ids or ()) != len(tokens):
        return tokens
    pairs = zip(tokens, choice.token_ids or (), strict=True)
    return [token._replace(id=number) for token, number in pairs]


def _entries(logprobs: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """In the form of a chat, whichever route they came from."""
    yield from logprobs.get("content") or ()
    tops = logprobs.get("top_logprobs") or itertools.repeat(None)
    columns = logprobs.get("tokens") or (), logprobs.get("token_logprobs") or (), tops
    for text, logprob, top in zip(*columns, strict=False):
        others = [{"token": other, "logprob": value} for other, value in (top or {}).items()]
        yield {"token": text, "logprob": logprob, "top_logprobs": others}


def _token_of(entry: dict[str, Any]) -> Token:
    text, listed, number = entry["token"], entry.get("bytes"), entry.get("id", UNKNOWN_ID)
    data = bytes(listed) if isinstance(listed, list) else text.encode()
    if re.fullmatch(f"{_ID_PREFIX}[0-9]+", text):
        # vLLM then gives the true bytes only of a chat's own tokens.
        number, data = text.removeprefix(_ID_PREFIX), b"" if data == text.encode() else data
    top = tuple(map(_token_of, entry.get("top_logprobs") or ()))
    return Token(data, usable_logprob(entry.get("logprob")), int(number), top)
