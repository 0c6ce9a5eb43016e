"""What the methods of `LLM` and `AsyncLLM` ask of the engine, and what they make of its outputs."""

import itertools
import math
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, NamedTuple

from tokenrail.chat.messages import is_batch, is_chat
from tokenrail.engine.request import Request
from tokenrail.errors import RequestError
from tokenrail.models.local.requests import ChatOptions, RequestBuilder
from tokenrail.types.constraints import Choice
from tokenrail.types.results import Piece, Result
from tokenrail.types.sampling import SamplingParams

# A call that needs the engine more than once. It yields requests, and is sent their results.
Steps = Generator[list[Request], list[Result], Any]


class Finished(NamedTuple):
    value: Any


def next_step(steps: Steps, results: list[Result] | None) -> list[Request] | Finished:
    try:
        return next(steps) if results is None else steps.send(results)
    except StopIteration as end:
        return Finished(end.value)


def in_one_step(build: Callable[[], list[Request]]) -> Steps:
    return (yield build())


def without_thinking(template_options: Any) -> Any:
    """Unless the caller says otherwise. What is no mapping is refused later."""
    is_mapping = isinstance(template_options, Mapping | None)
    return (
        {"enable_thinking": False, **(template_options or {})} if is_mapping else template_options
    )


def to_generate(
    requests: RequestBuilder, prompts: Any, constraint: Any, sampling: dict[str, Any]
) -> list[Request]:
    params = SamplingParams(**sampling)
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    is_one = isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable)
    prompts = [prompts] if is_one else list(prompts)
    if prompts and isinstance(prompts[0], int):
        prompts = [prompts]
    return [requests.of_prompt(*pair, params) for pair in _paired(prompts, constraint)]


def to_chat(
    requests: RequestBuilder,
    conversations: Any,
    constraint: Any,
    options: ChatOptions,
    sampling: dict[str, Any],
) -> list[Request]:
    params = SamplingParams(**sampling)
    chats = conversations if is_batch(conversations) or conversations == [] else [conversations]
    return [requests.of_chat(*pair, params, options) for pair in _paired(chats, constraint)]


def to_stream(
    requests: RequestBuilder,
    prompt: Any,
    constraint: Any,
    options: ChatOptions,
    sampling: dict[str, Any],
) -> list[Request]:
    params = SamplingParams(**sampling)
    if is_chat(prompt):
        return [requests.of_chat(prompt, constraint, params, options)]
    if options.tools or options.tool_choice or options.template_options:
        raise RequestError(
            "tools, tool_choice and chat_template_kwargs need messages, not a raw prompt."
        )
    return [requests.of_prompt(prompt, constraint, params)]


def to_score(
    requests: RequestBuilder, prompt: Any, labels: Choice, template_options: Any
) -> list[Request]:
    if "" in labels.values:
        raise RequestError("labels has an empty string, which has no tokens to score. Remove it.")
    is_raw = not is_chat(prompt)
    ids = (
        requests.encode(prompt) if is_raw else requests.encode_chat(prompt, None, template_options)
    )
    return [requests.of_label(ids, text) for text in labels.values]


def results_of(requests: list[Request], last_pieces: Iterable[Piece]) -> list[Result]:
    in_order = sorted(last_pieces, key=lambda piece: piece.index)
    outputs = (piece.output for piece in in_order if piece.output)
    return [
        Result(request.given_prompt, list(itertools.islice(outputs, request.params.n)))
        for request in requests
    ]


def shares_of(labels: Choice, results: list[Result]) -> dict[Any, float]:
    outputs = [result.outputs[0] for result in results]
    if error := next((output.error for output in outputs if output.error), None):
        raise RequestError(f"A label could not be scored: {error}.")
    scores = [sum(entry.logprob for entry in output.logprobs or ()) for output in outputs]
    weights = [math.exp(score - max(scores)) for score in scores]
    return {
        labels.value_of(text): weight / sum(weights)
        for text, weight in zip(labels.values, weights, strict=True)
    }


def _paired(prompts: Any, constraint: Any) -> Iterable[tuple[Any, Any]]:
    if not isinstance(constraint, list | tuple):
        return ((prompt, constraint) for prompt in prompts)
    if len(constraint) != len(prompts):
        raise RequestError(
            f"constraint lists {len(constraint)} for {len(prompts)} prompts. Give one constraint, "
            "or one (or None) for each prompt. For a list of allowed strings, use Choice."
        )
    return zip(prompts, constraint, strict=True)
