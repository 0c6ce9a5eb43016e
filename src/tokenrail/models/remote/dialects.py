"""What each kind of server can enforce and honour, and under which names."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenrail.errors import ConstraintError
from tokenrail.grammar.backends.quoting import gbnf_with_quotes
from tokenrail.grammar.core.machine import Symbol
from tokenrail.grammar.recognizer import recognizer_of
from tokenrail.models.remote import schemas
from tokenrail.models.remote.judge import Question
from tokenrail.types.constraints import Choice, Constraint, JsonSchema, Regex, StructuralTag

_PENALTIES = ("presence_penalty", "frequency_penalty")
_COMMON_OPTIONS = ("temperature", "top_p", *_PENALTIES, "logit_bias", "stop", "seed")
_ENGINE_OPTIONS = (*_COMMON_OPTIONS, "top_k", "min_p")


@dataclass(frozen=True)
class Form:
    """One way to ask a server to obey a constraint."""

    name: str
    # What it adds to a request.
    fields: Mapping[str, Any] = field(default_factory=dict)
    # If not, the prompt has to say what is wanted.
    is_enforced: bool = True
    # Whether the answer comes as the one value of an object.
    is_wrapped: bool = False


FREE = Form("prompt", is_enforced=False)


class Dialect:
    """OpenAI's own API, and so what any compatible one may take."""

    # The sampling options that it honours, under the same names.
    options: tuple[str, ...] = _COMMON_OPTIONS
    # Whether it takes a grammar, continues a message, and passes options to the chat template.
    is_engine = False
    # The options of a chat template that are fields of the request itself.
    template_fields: tuple[str, ...] = ()
    # Whether `tool_choice` may name a tool.
    can_name_tool = True
    # How many of the likeliest tokens are asked for at each place, to weigh a field's tokens.
    top_logprobs = 5
    # Whether its logprobs are those that are left after a grammar's mask.
    has_masked_logprobs = False

    def forms(self, question: Question, constraint: Constraint, attempt: int) -> Iterator[Form]:
        """The ways to ask for `constraint`, the one that enforces most first."""
        if (root := _as_schema(constraint)) is None:
            return
        is_wrapped = not schemas.is_object(root)
        if is_wrapped and not question.query.is_chat:
            return
        root = schemas.wrapped(root) if is_wrapped else root
        if strict := schemas.strict_schema(root):
            yield Form("strict json_schema", _response_format(strict, True), is_wrapped=is_wrapped)
        yield Form("json_schema", _response_format(root, False), is_wrapped=is_wrapped)
        if not is_wrapped:
            fields = {"response_format": {"type": "json_object"}}
            yield Form("json_object", fields, is_enforced=False)

    def grammar_form(self, symbol: Symbol) -> Form | None:
        """None if the server takes no grammar, or this one cannot be written out."""
        return None

    def id_fields(self, top_logprobs: int) -> dict[str, Any]:
        """What a request needs for its logprobs to have token ids."""
        return {}


class _Engine(Dialect):
    """An inference engine's server. Any constraint can go there as a grammar."""

    is_engine = True
    template_fields: tuple[str, ...] = ("add_generation_prompt", "continue_final_message")
    top_logprobs = 10

    def forms(self, question: Question, constraint: Constraint, attempt: int) -> Iterator[Form]:
        if question.rules.tools:
            # Either engine would hold the whole reply to the constraint, and so forbid any call.
            return
        native = self._native_form(constraint, question.query.is_chat)
        # Only our grammar has quotes, a layout and most keywords. Only the server's own reading
        # lets some models reason first, and is whole with tokenrail's plugin.
        is_laid_out = isinstance(constraint, JsonSchema) and constraint.whitespace != "default"
        needs_grammar = constraint.has_quotes or is_laid_out or question.query.is_from_task
        prefers_grammar = needs_grammar or attempt > 0
        if native and not prefers_grammar:
            yield native
        if grammar := self.grammar_form(recognizer_of(constraint, question.source).symbol):
            yield grammar
        if native and prefers_grammar:
            yield native

    def grammar_form(self, symbol: Symbol) -> Form | None:
        try:
            return Form("grammar", self._grammar_fields(gbnf_with_quotes(symbol)))
        except (ConstraintError, RecursionError):
            return None

    def _grammar_fields(self, gbnf: str) -> dict[str, Any]:
        raise NotImplementedError

    def _native_form(self, constraint: Constraint, is_chat: bool) -> Form | None:
        """The constraint as it was given, in the server's own field for its kind."""
        raise NotImplementedError


class Vllm(_Engine):
    options = (*_ENGINE_OPTIONS, "repetition_penalty", "min_tokens")
    template_fields = (*_Engine.template_fields, "chat_template", "documents")
    has_masked_logprobs = True

    def _grammar_fields(self, gbnf: str) -> dict[str, Any]:
        return {"structured_outputs": {"grammar": gbnf}}

    def _native_form(self, constraint: Constraint, is_chat: bool) -> Form | None:
        if isinstance(constraint, JsonSchema):
            return Form("json_schema", _response_format(schemas.standard_schema(constraint), False))
        if isinstance(constraint, Choice):
            return Form("choice", {"structured_outputs": {"choice": list(constraint.values)}})
        if isinstance(constraint, Regex) and _has_no_flags(constraint):
            return Form("regex", {"structured_outputs": {"regex": constraint.pattern}})
        if isinstance(constraint, StructuralTag):
            return Form("tag", {"structured_outputs": {"structural_tag": constraint.source}})
        return None

    def id_fields(self, top_logprobs: int) -> dict[str, Any]:
        return {"return_token_ids": True, "return_tokens_as_token_ids": top_logprobs > 0}


class LlamaCpp(_Engine):
    # Its repetition penalty sees only a window of tokens, and so is another thing than ours.
    options = _ENGINE_OPTIONS
    can_name_tool = False

    def _grammar_fields(self, gbnf: str) -> dict[str, Any]:
        return {"grammar": gbnf}

    def _native_form(self, constraint: Constraint, is_chat: bool) -> Form | None:
        if not (isinstance(constraint, JsonSchema) and is_chat):
            return None
        return Form("json_schema", _response_format(schemas.standard_schema(constraint), False))


# By the `owned_by` of a server's model.
DIALECTS: dict[str, type[Dialect]] = {"openai": Dialect, "vllm": Vllm, "llamacpp": LlamaCpp}


def _response_format(schema: dict[str, Any], is_strict: bool) -> dict[str, Any]:
    described = {"name": "answer", "schema": schema} | ({"strict": True} if is_strict else {})
    return {"response_format": {"type": "json_schema", "json_schema": described}}


def _as_schema(constraint: Constraint) -> dict[str, Any] | None:
    """A schema for the constraint's value: its JSON, or its text as a string."""
    if isinstance(constraint, JsonSchema):
        return schemas.standard_schema(constraint)
    if isinstance(constraint, Choice):
        return {"type": "string", "enum": list(constraint.values)}
    if isinstance(constraint, Regex) and _has_no_flags(constraint):
        return {"type": "string", "pattern": f"^(?:{constraint.pattern})$"}
    return None


def _has_no_flags(regex: Regex) -> bool:
    return not regex.flags & ~re.UNICODE
