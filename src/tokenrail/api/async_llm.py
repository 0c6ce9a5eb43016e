"""`LLM` for asyncio."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from typing import Any, Unpack, overload

from typing_extensions import TypeForm

from tokenrail.api.base import (
    BaseLLM,
    ConstraintLike,
    Conversation,
    Examples,
    Extractable,
    RawPrompt,
)
from tokenrail.api.progress import ProgressBar
from tokenrail.api.service import prepare_async
from tokenrail.tasks.classify import classify, score
from tokenrail.tasks.driver import Call, only
from tokenrail.tasks.evaluate import evaluate
from tokenrail.tasks.evaluation import Evaluation
from tokenrail.tasks.extract import extract
from tokenrail.tasks.generate import chat, generate, query_for
from tokenrail.types.messages import Tool, ToolChoice
from tokenrail.types.results import Output, Piece, Result, Shares, T
from tokenrail.types.sampling import SamplingOptions


class AsyncLLM(BaseLLM):
    """`LLM` for asyncio: the same arguments, and its methods as coroutines that never block.

    Tasks share one batch. Cancelling one stops its work and frees its place.
    """

    async def generate(
        self,
        prompts: RawPrompt | Iterable[RawPrompt],
        *,
        constraint: ConstraintLike[T] = None,
        progress: bool | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> list[Result[T]]:
        """As `LLM.generate`."""
        return await self._run(only(generate(prompts, constraint, sampling)), progress)

    async def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        *,
        constraint: ConstraintLike[T] = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> list[Result[T]]:
        """As `LLM.chat`."""
        task = chat(
            conversations,
            constraint,
            sampling,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
        )
        return await self._run(only(task), progress)

    async def stream(
        self,
        prompt_or_messages: RawPrompt | Conversation,
        *,
        constraint: ConstraintLike[T] = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> AsyncGenerator[Piece[T], None]:
        """As `LLM.stream`, for `async for`. Bad input raises when the first piece is awaited."""

        def build() -> Any:
            query = query_for(
                prompt_or_messages,
                constraint,
                sampling,
                tools=tools,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
                chat_template_kwargs=chat_template_kwargs,
            )
            return self._model.prepare(query)

        prepared = await prepare_async(build)
        async with contextlib.aclosing(self._service.pieces_async(prepared)) as pieces:
            async for piece in pieces:
                yield piece

    @overload
    async def extract(
        self,
        texts: Extractable | Iterable[Extractable],
        record: TypeForm[T],
        *,
        examples: Examples | None = None,
        instructions: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> list[Output[T]]: ...

    @overload
    async def extract(
        self,
        texts: Extractable | Iterable[Extractable],
        record: object,
        *,
        examples: Examples | None = None,
        instructions: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> list[Output[Any]]: ...

    async def extract(
        self,
        texts: Extractable | Iterable[Extractable],
        record: object,
        *,
        examples: Examples | None = None,
        instructions: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> list[Output[Any]]:
        """As `LLM.extract`."""
        call = extract(
            self._model.abilities,
            texts,
            record,
            examples=examples,
            instructions=instructions,
            chat_template_kwargs=chat_template_kwargs,
            sampling=sampling,
        )
        return await self._run(call, progress)

    async def evaluate(
        self,
        cases: Examples,
        record: object,
        *,
        examples: Examples | None = None,
        instructions: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> Evaluation:
        """As `LLM.evaluate`."""
        call = evaluate(
            self._model.abilities,
            cases,
            record,
            examples=examples,
            instructions=instructions,
            chat_template_kwargs=chat_template_kwargs,
            sampling=sampling,
        )
        return await self._run(call, progress)

    async def classify(
        self,
        prompts_or_conversations: RawPrompt | Conversation | Iterable[RawPrompt | Conversation],
        labels: Any,
        *,
        calibrate: bool | RawPrompt | Conversation | None = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool | None = None,
    ) -> list[Shares]:
        """As `LLM.classify`."""
        call = classify(prompts_or_conversations, labels, calibrate, chat_template_kwargs)
        return await self._run(call, progress)

    async def score(
        self,
        prompt_or_messages: RawPrompt | Conversation,
        labels: Any,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[Any, float]:
        """As `LLM.score`."""
        return await self._run(only(score(prompt_or_messages, labels, chat_template_kwargs)), False)

    async def reset_prefix_cache(self) -> None:
        """As `LLM.reset_prefix_cache`."""
        await asyncio.to_thread(self._model.reset_prefix_cache)

    async def _run(self, call: Call[T], progress: bool | None) -> T:
        # Calls that run side by side would draw over one another, so there is no bar by default.
        with contextlib.closing(ProgressBar(self._wants_progress(progress) or False)) as bar:
            return await self._service.run_async(call, bar)
