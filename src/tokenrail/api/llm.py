"""A loaded model that generates under constraints."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from tqdm import tqdm

from tokenrail.api import calls
from tokenrail.api.requests import ChatOptions
from tokenrail.api.service import Service
from tokenrail.config import read_config
from tokenrail.engine.request import Request
from tokenrail.types.constraints import Choice
from tokenrail.types.results import Piece, Result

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
    """`model` is a hub name, a folder, or a loaded transformers model whose weights are shared.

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
        requests = self._service.prepare(build)
        total = sum(request.params.n for request in requests)
        options: dict[str, Any] = {
            "delay": _PROGRESS_DELAY_SECONDS,
            "disable": None,
            "leave": False,
        }
        with contextlib.closing(self._service.pieces(requests, is_streamed=False)) as pieces:
            return calls.results_of(requests, tqdm(pieces, total=total, unit="output", **options))
