"""A loaded model that generates under constraints."""

import collections
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from tqdm import tqdm

from tokenrail.api.assembly import assemble
from tokenrail.config import EngineConfig, read_config
from tokenrail.engine.outputs import output_of
from tokenrail.engine.request import Request
from tokenrail.engine.sequence import Sequence
from tokenrail.engine.streaming import Streamer
from tokenrail.errors import RequestError
from tokenrail.tokenizer.messages import is_batch, is_chat
from tokenrail.types.constraints import Choice
from tokenrail.types.results import Output, Piece, Result
from tokenrail.types.sampling import SamplingParams

_PROGRESS_DELAY_SECONDS = 2
# Sequences are made as the batch nears them, so that a long call's memory stays flat.
_BACKLOG = 64


class LLM:
    """`model` is a hub name, a folder, or a loaded transformers model whose weights are shared.

    docs/python.md describes every argument. Threads may share an `LLM`, and then share its batch.
    """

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
        config = EngineConfig(**{name: value for name, value in locals().items() if name != "self"})
        self.tokenizer, self.backend, self._requests, self._engine = assemble(config)

    @classmethod
    def from_config(cls, path_or_mapping: str | os.PathLike[str] | Mapping[str, Any]) -> Self:
        """From a YAML or JSON file, or a mapping, with the constructor's arguments as keys."""
        settings = read_config(path_or_mapping)
        return cls(settings.pop("model", None), **settings)

    def generate(self, prompts: Any, *, constraint: Any = None, **sampling: Any) -> list[Result]:
        """Continue texts or lists of token ids. `constraint` is one, or one (or None) for each."""
        params = SamplingParams(**sampling)
        if hasattr(prompts, "tolist"):
            prompts = prompts.tolist()
        prompts = (
            [prompts]
            if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable)
            else list(prompts)
        )
        if prompts and isinstance(prompts[0], int):
            prompts = [prompts]
        return self._results(
            [self._requests.of_prompt(*pair, params) for pair in _paired(prompts, constraint)]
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
        options = (
            SamplingParams(**sampling),
            tools,
            tool_choice,
            chat_template_kwargs,
            parallel_tool_calls,
        )
        chats = conversations if is_batch(conversations) or conversations == [] else [conversations]
        return self._results(
            [self._requests.of_chat(*pair, *options) for pair in _paired(chats, constraint)]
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
        params = SamplingParams(**sampling)
        if is_chat(prompt_or_messages):
            options = (tools, tool_choice, chat_template_kwargs, parallel_tool_calls)
            return self._pieces(
                self._requests.of_chat(prompt_or_messages, constraint, params, *options)
            )
        if tools or tool_choice or chat_template_kwargs:
            raise RequestError(
                "tools, tool_choice and chat_template_kwargs need messages, not a raw prompt."
            )
        return self._pieces(self._requests.of_prompt(prompt_or_messages, constraint, params))

    def score(
        self,
        prompt_or_messages: Any,
        labels: Any,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[Any, float]:
        """Each label's share of the labels' likelihood, which is that of its whole token
        sequence."""
        choice, requests = Choice(labels), self._requests
        if "" in choice.values:
            raise RequestError(
                "labels has an empty string, which has no tokens to score. Remove it."
            )
        if is_chat(prompt_or_messages):
            prompt = requests.encode_chat(prompt_or_messages, None, chat_template_kwargs)
        else:
            prompt = requests.encode(prompt_or_messages)
        scripts = [
            requests.of_label(prompt, self.tokenizer.encode_plain(text)) for text in choice.values
        ]
        entries = [result.outputs[0].logprobs or [] for result in self._results(scripts)]
        scores = [sum(entry.logprob for entry in own) for own in entries]
        weights = [math.exp(score - max(scores)) for score in scores]
        return {
            choice.value_of(text): weight / sum(weights)
            for text, weight in zip(choice.values, weights, strict=True)
        }

    def reset_prefix_cache(self) -> None:
        """Forget the cached prompts. With a loaded model this happens whenever the engine is
        idle."""
        self._engine.reset_prefix_cache()

    def _results(self, requests: list[Request]) -> list[Result]:
        total = sum(request.params.n for request in requests)
        outputs: list[list[Any]] = [[None] * request.params.n for request in requests]
        with tqdm(
            total=total, unit="output", delay=_PROGRESS_DELAY_SECONDS, disable=None, leave=False
        ) as bar:
            for number, index, output in self._outputs(requests):
                outputs[number][index] = output
                bar.update()
        return [
            Result(request.given_prompt, own)
            for request, own in zip(requests, outputs, strict=True)
        ]

    def _outputs(self, requests: Iterable[Request]) -> Iterator[tuple[int, int, Output]]:
        """Each output as it finishes, after the number of its request and its own index."""
        engine = self._engine
        upcoming = (
            (n, Sequence(r, index)) for n, r in enumerate(requests) for index in range(r.params.n)
        )
        active: dict[Sequence, int] = {}
        try:
            while True:
                while len(active) < engine.max_batch_size + _BACKLOG and (
                    item := next(upcoming, None)
                ):
                    active[item[1]] = item[0]
                    engine.add([item[1]])
                if not active:
                    return
                for sequence in engine.step_and_collect(active):
                    yield active.pop(sequence), sequence.index, output_of(sequence)
        finally:
            engine.cancel(active)

    def _pieces(self, request: Request) -> Iterator[Piece]:
        pieces: collections.deque[Piece] = collections.deque()
        sequences = [Sequence(request, index) for index in range(request.params.n)]
        for sequence in sequences:
            sequence.listener = Streamer(pieces.append, sequence.index)
        self._engine.add(sequences)
        try:
            is_done = False
            while not is_done:
                is_done = len(self._engine.step_and_collect(sequences)) == len(sequences)
                while pieces:
                    yield pieces.popleft()
        finally:
            self._engine.cancel(sequences)


def _paired(prompts: Any, constraint: Any) -> Iterable[tuple[Any, Any]]:
    if not isinstance(constraint, list | tuple):
        return ((prompt, constraint) for prompt in prompts)
    if len(constraint) != len(prompts):
        raise RequestError(
            f"constraint lists {len(constraint)} for {len(prompts)} prompts. Give one constraint, "
            "or one "
            "(or None) for each prompt. For a list of allowed strings, use Choice."
        )
    return zip(prompts, constraint, strict=True)
