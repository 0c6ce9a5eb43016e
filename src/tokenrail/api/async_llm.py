"""`LLM` for asyncio."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any

from tokenrail.api.llm import LoadedLLM
from tokenrail.engine.request import Request
from tokenrail.models.local.requests import ChatOptions
from tokenrail.tasks import generate as calls
from tokenrail.tasks.classify import classify
from tokenrail.tasks.extract import extract
from tokenrail.types.constraints import Choice
from tokenrail.types.results import Output, Piece, Result


class AsyncLLM(LoadedLLM):
    """The arguments and methods of `LLM`, as coroutines that never block the event loop.

    Tasks share one batch. Cancelling one stops its work and frees its place.
    """

    async def generate(
        self, prompts: Any, *, constraint: Any = None, **sampling: Any
    ) -> list[Result]:
        """As `LLM.generate`."""
        return await self._results(
            lambda: calls.to_generate(self._requests, prompts, constraint, sampling)
        )

    async def chat(
        self,
        conversations: Any,
        *,
        constraint: Any = None,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> list[Result]:
        """As `LLM.chat`."""
        options = ChatOptions(tools, tool_choice, parallel_tool_calls, chat_template_kwargs)
        return await self._results(
            lambda: calls.to_chat(self._requests, conversations, constraint, options, sampling)
        )

    async def stream(
        self,
        prompt_or_messages: Any,
        *,
        constraint: Any = None,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> AsyncGenerator[Piece, None]:
        """As `LLM.stream`, for `async for`. Bad input raises when the first piece is awaited."""
        options = ChatOptions(tools, tool_choice, parallel_tool_calls, chat_template_kwargs)
        requests = await self._service.prepare_async(
            lambda: calls.to_stream(
                self._requests, prompt_or_messages, constraint, options, sampling
            )
        )
        async with contextlib.aclosing(self._service.pieces_async(requests, True)) as pieces:
            async for piece in pieces:
                yield piece

    async def extract(
        self,
        texts: Any,
        record: Any,
        *,
        examples: Any = None,
        instructions: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> list[Output]:
        """As `LLM.extract`."""
        arguments = (record, examples, instructions, chat_template_kwargs, sampling)
        return await self._service.run_async(extract(self._requests, texts, *arguments))

    async def classify(
        self,
        prompts_or_conversations: Any,
        labels: Any,
        *,
        calibrate: Any = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[dict[Any, float]]:
        """As `LLM.classify`."""
        arguments = (prompts_or_conversations, labels, calibrate, chat_template_kwargs)
        return await self._service.run_async(classify(self._requests, *arguments))

    async def score(
        self,
        prompt_or_messages: Any,
        labels: Any,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[Any, float]:
        """As `LLM.score`."""
        choice = Choice(labels)
        results = await self._results(
            lambda: calls.to_score(self._requests, prompt_or_messages, choice, chat_template_kwargs)
        )
        return calls.shares_of(choice, results)

    async def reset_prefix_cache(self) -> None:
        """As `LLM.reset_prefix_cache`."""
        await asyncio.to_thread(self._engine.reset_prefix_cache)

    async def _results(self, build: Callable[[], list[Request]]) -> list[Result]:
        return await self._service.run_async(calls.in_one_step(build))
