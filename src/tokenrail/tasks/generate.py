"""`generate`, `chat` and `stream`: the caller's own prompts, as queries."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from tokenrail.chat.messages import is_batch, is_chat
from tokenrail.errors import RequestError
from tokenrail.models.base import Abilities
from tokenrail.tasks.driver import Task
from tokenrail.tasks.inputs import listed
from tokenrail.types.constraints import Constraint, as_constraint
from tokenrail.types.query import Query
from tokenrail.types.results import Result
from tokenrail.types.sampling import SamplingParams


def generate(prompts: Any, constraint: Any, sampling: Mapping[str, Any]) -> Task[list[Result[Any]]]:
    """Continue raw prompts. They are one task, so that a bad one raises for the whole call."""
    params, prompts = SamplingParams(**sampling), listed(prompts, "prompts")
    if prompts and isinstance(prompts[0], int):
        prompts = [prompts]
    pairs = _paired(prompts, constraint)
    return (yield [Query(prompt, constraint=each, sampling=params) for prompt, each in pairs])


def chat(
    conversations: Any, constraint: Any, sampling: Mapping[str, Any], **chat_options: Any
) -> Task[list[Result[Any]]]:
    """Answer one conversation or a list of them. `chat_options` are fields of `Query`."""
    common = Query(None, is_chat=True, sampling=SamplingParams(**sampling), **chat_options)
    chats = listed(conversations, "conversations")
    if chats and not is_batch(chats):
        chats = [conversations]
    pairs = _paired(chats, constraint)
    return (yield [dataclasses.replace(common, prompt=m, constraint=each) for m, each in pairs])


def query_for(
    prompt: Any, constraint: Any, sampling: Mapping[str, Any], **chat_options: Any
) -> Query:
    """The query for one prompt, which is messages or raw."""
    params = SamplingParams(**sampling)
    query = Query(prompt, is_chat(prompt), _constraint(constraint), params, **chat_options)
    if not query.is_chat and (query.tools or query.tool_choice or query.chat_template_kwargs):
        raise RequestError(
            "tools, tool_choice and chat_template_kwargs need messages, not a raw prompt."
        )
    return query


def as_asked(abilities: Abilities, prompt: Any, raw: bool) -> Any:
    """Make a text a user's message, unless the model has no chat template or `raw` is set."""
    is_question = isinstance(prompt, str) and prompt and not raw and abilities.has_chat_template
    return [{"role": "user", "content": prompt}] if is_question else prompt


def _constraint(given: Any) -> Constraint | None:
    return None if given is None else as_constraint(given)


def _paired(prompts: Any, constraint: Any) -> Iterable[tuple[Any, Constraint | None]]:
    if not isinstance(constraint, list | tuple):
        shared = _constraint(constraint)
        return ((prompt, shared) for prompt in prompts)
    if len(constraint) != len(prompts):
        raise RequestError(
            f"constraint lists {len(constraint)} for {len(prompts)} prompts. Give one constraint, "
            "or one (or None) for each prompt. For a list of allowed strings, use Choice."
        )
    # A list mostly names a few classes or schemas many times, and each is read once.
    read = {key: _constraint(each) for key, each in {id(c): c for c in constraint}.items()}
    return zip(prompts, (read[id(each)] for each in constraint), strict=True)
