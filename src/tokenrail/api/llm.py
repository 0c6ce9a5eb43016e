"""A model that generates under constraints."""

import contextlib
from collections.abc import Generator, Iterable, Mapping, Sequence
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
from tokenrail.api.service import prepare
from tokenrail.tasks.classify import classify, score
from tokenrail.tasks.driver import Call, only
from tokenrail.tasks.evaluate import evaluate
from tokenrail.tasks.evaluation import Evaluation
from tokenrail.tasks.extract import extract
from tokenrail.tasks.generate import chat, generate, query_for
from tokenrail.types.messages import Tool, ToolChoice
from tokenrail.types.results import Output, Piece, Result, Shares, T
from tokenrail.types.sampling import SamplingOptions


class LLM(BaseLLM):
    """A model that generates under constraints. docs/python.md describes every argument.

    `model` is a hub name, a folder, a GGUF file, a loaded model whose weights are shared, or with
    `base_url` the name that a server has for its model. Threads may share an `LLM`, and then share
    its batch.
    """

    def generate(
        self,
        prompts: RawPrompt | Iterable[RawPrompt],
        *,
        constraint: ConstraintLike[T] = None,
        progress: bool | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> list[Result[T]]:
        """Continue texts or lists of token ids. `constraint` is one, or one (or None) for each."""
        return self._run(only(generate(prompts, constraint, sampling)), progress)

    def chat(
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
        """Answer one conversation or a list of them, through the chat template."""
        task = chat(
            conversations,
            constraint,
            sampling,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self._run(only(task), progress)

    def stream(
        self,
        prompt_or_messages: RawPrompt | Conversation,
        *,
        constraint: ConstraintLike[T] = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> Generator[Piece[T], None, None]:
        """Yield the output in pieces. Closing the iterator cancels the request."""
        query = query_for(
            prompt_or_messages,
            constraint,
            sampling,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self._service.pieces(prepare(lambda: self._model.prepare(query)))

    @overload
    def extract(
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
    def extract(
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

    def extract(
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
        """Give one record for each text, greedily by default.

        `record` is what `JsonSchema` takes: with a `Literal` or an Enum, this classifies.
        `examples` are pairs of a text and its record. A text that cannot be used fails alone.
        """
        call = extract(
            self._model.abilities,
            texts,
            record,
            examples=examples,
            instructions=instructions,
            chat_template_kwargs=chat_template_kwargs,
            sampling=sampling,
        )
        return self._run(call, progress)

    def evaluate(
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
        """Extract from texts whose records are known, and report how right that was.

        `cases` are pairs of a text and its record, as `examples` are. The other arguments are those
        of `extract`.
        """
        call = evaluate(
            self._model.abilities,
            cases,
            record,
            examples=examples,
            instructions=instructions,
            chat_template_kwargs=chat_template_kwargs,
            sampling=sampling,
        )
        return self._run(call, progress)

    def classify(
        self,
        prompts_or_conversations: RawPrompt | Conversation | Iterable[RawPrompt | Conversation],
        labels: Any,
        *,
        calibrate: bool | RawPrompt | Conversation | None = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool | None = None,
    ) -> list[Shares]:
        """For each prompt, give how likely each label is as the whole answer.

        `calibrate` corrects for the model's liking of some labels: True takes that from the mean
        over the prompts, and a prompt with no content takes it from that prompt. A prompt that
        cannot be scored gets an empty result, with the reason as its `error`.
        """
        call = classify(prompts_or_conversations, labels, calibrate, chat_template_kwargs)
        return self._run(call, progress)

    def score(
        self,
        prompt_or_messages: RawPrompt | Conversation,
        labels: Any,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[Any, float]:
        """Give each label's share of the labels' likelihood, which is that of all its tokens."""
        return self._run(only(score(prompt_or_messages, labels, chat_template_kwargs)), False)

    def reset_prefix_cache(self) -> None:
        """Forget the cached prompts. With a loaded model, each call to an idle engine does."""
        self._model.reset_prefix_cache()

    def _run(self, call: Call[T], progress: bool | None) -> T:
        with contextlib.closing(ProgressBar(self._wants_progress(progress))) as bar:
            return self._service.run(call, bar)
