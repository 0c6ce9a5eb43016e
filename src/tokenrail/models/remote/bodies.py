"""A query as the body of a request to an OpenAI-compatible server."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenrail.chat.images import Illustrated, has_images
from tokenrail.chat.results import paired
from tokenrail.documents.images import data_urls
from tokenrail.errors import RequestError, Unsupported
from tokenrail.models.remote import wording
from tokenrail.models.remote.dialects import Dialect, Form
from tokenrail.models.remote.judge import Question
from tokenrail.models.remote.schemas import standard_schema
from tokenrail.models.tools import functions_of
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.query import Query
from tokenrail.types.sampling import DEFAULT_MAX_TOKENS, THINKING_MAX_TOKENS

# What tasks send, whatever the model.
_NO_THINKING = {"enable_thinking": False}
_LARGEST_BIAS = 100


@dataclass
class Body:
    path: str
    fields: dict[str, Any]
    # The fields that tokenrail added on its own, and can do without.
    optional: set[str] = field(default_factory=set)

    def add(self, fields: Mapping[str, Any], is_optional: bool) -> None:
        self.fields |= fields
        self.optional |= fields.keys() if is_optional else set()

    def json(self, question: Question, form: Form, omitted: set[str]) -> dict[str, Any]:
        """With the constraint in `form`, and without the optional fields in `omitted`."""
        omitted = omitted & self.optional
        omitted |= {"top_logprobs"} if "logprobs" in omitted else set()
        fields = {name: value for name, value in self.fields.items() if name not in omitted}
        if "max_completion_tokens" in omitted:
            fields["max_tokens"] = self.fields["max_completion_tokens"]
        constraint = question.rules.constraint
        if constraint and not form.is_enforced and "messages" in fields:
            fields["messages"] = _with_last_word(
                fields["messages"], wording.instruction(constraint)
            )
        return fields | dict(form.fields)


def body_of(model: str, dialect: Dialect, question: Question, top_logprobs: int | None) -> Body:
    """All but the constraint. `top_logprobs` is what tokenrail itself would like to have."""
    query = question.query
    if query.is_chat:
        body = Body("/chat/completions", {"model": model, "messages": _messages(query.prompt)})
        _add_template_options(body, dialect, query.chat_template_kwargs)
        _add_tools(body, dialect, question)
    else:
        body = Body("/completions", {"model": model, "prompt": query.prompt})
    _add_sampling(body, dialect, query)
    _add_budget(body, dialect, query)
    _add_logprobs(body, dialect, query, top_logprobs)
    require_json(body.fields)
    return body


def require_json(fields: Any) -> None:
    """Raise `RequestError` for what cannot be sent."""
    try:
        json.dumps(fields, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        raise RequestError(
            "The prompt holds a lone surrogate, which is not text. Remove it."
        ) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The request cannot be sent as JSON: {error}. Remove that.") from None


def _messages(conversation: Any) -> list[dict[str, Any]]:
    """The messages as OpenAI's API wants them: with text, and each result after its call."""
    chat = Illustrated(conversation) if has_images(conversation) else None
    messages: list[Any] = paired(chat.messages if chat else conversation)
    require_json(messages)
    for message in messages:
        if not isinstance(message.get("content"), str):
            message["content"] = json.dumps(message.get("content"), ensure_ascii=False)
        for function in (call["function"] for call in message.get("tool_calls", ())):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return chat.with_parts(messages, image_parts) if chat else messages


def image_parts(source: Any) -> list[dict[str, Any]]:
    """An image as OpenAI's parts. A URL is left to the server, and anything else is read here."""
    urls = [source] if isinstance(source, str) else data_urls(source)
    return [{"type": "image_url", "image_url": {"url": url}} for url in urls]


def _with_last_word(messages: list[dict[str, Any]], text: str) -> list[dict[str, Any]]:
    """The conversation with `text` at the end of the user's turn."""
    *earlier, last = messages
    if last["role"] != "user":
        return [*messages, {"role": "user", "content": text}]
    if isinstance(parts := last["content"], list):
        word = {"type": "text", "text": text}
        return messages if word in parts else [*earlier, last | {"content": [*parts, word]}]
    if last["content"].endswith(text):
        return messages
    return [*earlier, last | {"content": f"{last['content']}\n\n{text}"}]


def _add_template_options(body: Body, dialect: Dialect, given: Any) -> None:
    if not isinstance(given, Mapping | None):
        raise RequestError("chat_template_kwargs must be a mapping.")
    options = dict(given or {})
    own = {name: options.pop(name) for name in dialect.template_fields if name in options}
    if own.get("continue_final_message"):
        own.setdefault("add_generation_prompt", False)
    body.add(own, is_optional=False)
    is_ours = options == _NO_THINKING
    if options and not is_ours and (not dialect.is_engine or "chat_template" in options):
        names = ", ".join(options.keys() - _NO_THINKING.keys() or options)
        raise Unsupported(f"This server cannot honour {names} in chat_template_kwargs. Remove it.")
    if options:
        body.add({"chat_template_kwargs": options}, is_optional=is_ours)


def _add_tools(body: Body, dialect: Dialect, question: Question) -> None:
    """Only the tools that may be called are shown, as few servers take a list of allowed ones."""
    rules, functions = question.rules, functions_of(question.query.tools)
    allowed = dict(rules.tools)
    tools = []
    for function in map(dict, functions):
        if function.get("parameters"):
            function["parameters"] = standard_schema(JsonSchema(function["parameters"]))
        if function["name"] in allowed or not allowed:
            tools.append({"type": "function", "function": function})
    if not tools:
        return
    choice: Any = "required" if rules.least_calls else "auto" if allowed else "none"
    if choice == "required" and rules.most_calls == len(allowed) == 1 and dialect.can_name_tool:
        choice = {"type": "function", "function": {"name": next(iter(allowed))}}
    body.add({"tools": tools, "tool_choice": choice}, is_optional=False)
    if allowed and (rules.most_calls or dialect.is_engine):
        # The judge counts the calls too.
        body.add({"parallel_tool_calls": not rules.most_calls}, is_optional=True)


def _add_sampling(body: Body, dialect: Dialect, query: Query) -> None:
    params = query.sampling
    # An engine has defaults of its own, which are not ours.
    options = params.model_dump(
        include=set(dialect.options), exclude_defaults=not dialect.is_engine
    )
    options = {name: value for name, value in options.items() if value not in (None, (), {})}
    if bias := params.logit_bias:
        options["logit_bias"] = {str(token): max(bias[token], -_LARGEST_BIAS) for token in bias}
    body.add(options, is_optional=False)
    # Some models take no temperature and some APIs no seed, and a task sets both by itself.
    is_usual = params.temperature == (0 if query.is_from_task else 1)
    body.add({"temperature": params.temperature}, is_optional=is_usual)
    if params.seed is not None and (query.is_from_task or not params.temperature):
        body.optional.add("seed")


def _add_budget(body: Body, dialect: Dialect, query: Query) -> None:
    most, options = query.sampling.max_tokens, query.chat_template_kwargs or {}
    if query.is_chat and not dialect.is_engine:
        # If the new name is rejected, the old one takes its place.
        body.add({"max_completion_tokens": most} if most else {}, is_optional=True)
        return
    may_think = query.is_chat and options.get("enable_thinking") is not False
    usual = THINKING_MAX_TOKENS if may_think else DEFAULT_MAX_TOKENS
    body.add({"max_tokens": most or usual}, is_optional=most is None)


def _add_logprobs(body: Body, dialect: Dialect, query: Query, wanted: int | None) -> None:
    asked = query.sampling.logprobs
    if asked and not dialect.is_engine:
        raise Unsupported(
            f"This server cannot honour logprobs={asked}, as it gives no token ids. Use 0."
        )
    if asked is not None:
        body.add(dialect.id_fields(asked), is_optional=False)
    if asked is None and wanted is None:
        return
    # llama.cpp may give no logprobs at all for a count of 0.
    count = max(asked or 0, wanted or 0, int(dialect.is_engine))
    fields = {"logprobs": True, "top_logprobs": count} if query.is_chat else {"logprobs": count}
    # A task asks for them only to give a confidence.
    body.add(fields, is_optional=asked is None or (asked == 0 and query.is_from_task))
