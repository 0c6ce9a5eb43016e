"""A loaded model that generates under constraints."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from tqdm import tqdm

from tokenrail.api.service import Service
from tokenrail.config import read_config
from tokenrail.engine.request import Request
from tokenrail.models.local.requests import ChatOptions
from tokenrail.tasks import generate as calls
from tokenrail.tasks.classify import classify
from tokenrail.tasks.extract import extract
from tokenrail.types.constraints import Choice
from tokenrail.types.results import Output, Piece, Result

_PROGRESS_DELAY_SECONDS = 2


class LoadedLLM:
    """How both `LLM` and `AsyncLLM` are made."""

    def __init__(
        self,
        model: Any,
        *,
        tokenizer: Any = None,
        custom_tokenizer: str | None = None,
        backend: str | None = None,
        grammar_backend: str = "auto",
        dtype: Any = None,
        max_batch_size: int = 32,
        max_seq_len: int | None = None,
        speculative: Any = None,
        jump_forward: bool = True,
        trust_remote_code: bool = False,
        model_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        quantization: str | None = None,
    ) -> None:
        service = Service(**{name: value for name, value in locals().items() if name != "self"})
        self._service, self._requests, self._engine = service, service.requests, service.engine
        self.tokenizer, self.backend = service.tokenizer, service.backend

    @classmethod
    def from_config(cls, path_or_mapping: str | os.PathLike[str] | Mapping[str, Any]) -> Self:
        """From a YAML or JSON file, or a mapping, with the constructor's arguments as keys."""
        settings = read_config(path_or_mapping)
        return cls(settings.pop("model", None), **settings)


class LLM(LoadedLLM):
    """`model` is a hub name, a folder, a GGUF file, or a loaded model whose weights are shared.

    docs/python.md describes every argument. Threads may share an `LLM`, and then share its batch.
    """

    def generate(self, prompts: Any, *, constraint: Any = None, **sampling: Any) -> list[Result]:
        """Continue texts or lists of token ids. `constraint` is one, or one (or None) for each."""
        return self._results(
            lambda: calls.to_generate(self._requests, prompts, constraint, sampling)
        )

    def chat(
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
        """Answer one conversation or a list of them, through the chat template."""
        options = ChatOptions(tools, tool_choice, parallel_tool_calls, chat_template_kwargs)
        return self._results(
            lambda: calls.to_chat(self._requests, conversations, constraint, options, sampling)
        )

    def stream(
        self,
        prompt_or_messages: Any,
        *,
        constraint: Any = None,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> Iterator[Piece]:
        """Yield the output in pieces. Closing the iterator cancels the request."""
        options = ChatOptions(tools, tool_choice, parallel_tool_calls, chat_template_kwargs)
        requests = self._service.prepare(
            lambda: calls.to_stream(
                self._requests, prompt_or_messages, constraint, options, sampling
            )
        )
        return self._service.pieces(requests, is_streamed=True)

    def extract(
        self,
        texts: Any,
        record: Any,
        *,
        examples: Any = None,
        instructions: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> list[Output]:
        """One record from each text, greedily by default. `record` is what `JsonSchema` takes.

        `examples` are pairs of a text and its record. A text that cannot be used fails alone.
        """
        arguments = (record, examples, instructions, chat_template_kwargs, sampling)
        return self._run(extract(self._requests, texts, *arguments))

    def classify(
        self,
        prompts_or_conversations: Any,
        labels: Any,
        *,
        calibrate: Any = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[dict[Any, float]]:
        """For each prompt, how likely each label is as the whole answer.

        `calibrate` corrects for the model's liking of some labels: True takes that from the mean
        over the prompts, and a prompt with no content takes it from that prompt.
        """
        arguments = (prompts_or_conversations, labels, calibrate, chat_template_kwargs)
        return self._run(classify(self._requests, *arguments))

    def score(
        self,
        prompt_or_messages: Any,
        labels: Any,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[Any, float]:
        """Each label's share of the labels' likelihood, which is that of all its tokens."""
        choice = Choice(labels)
        results = self._results(
            lambda: calls.to_score(self._requests, prompt_or_messages, choice, chat_template_kwargs)
        )
        return calls.shares_of(choice, results)

    def reset_prefix_cache(self) -> None:
        """Forget the cached prompts. With a loaded model, each call to an idle engine does."""
        self._engine.reset_prefix_cache()

    def _results(self, build: Callable[[], list[Request]]) -> list[Result]:
        return self._run(calls.in_one_step(build))

    def _run(self, steps: calls.Steps) -> Any:
        return self._service.run(steps, _with_progress)


def _with_progress(pieces: Iterable[Piece], total: int) -> Iterable[Piece]:
    delay = _PROGRESS_DELAY_SECONDS
    return tqdm(pieces, total=total, unit="output", delay=delay, disable=None, leave=False)
