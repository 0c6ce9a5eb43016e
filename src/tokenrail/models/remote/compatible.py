"""A model behind any server of OpenAI's protocol: vLLM, llama.cpp, or an API."""

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterable
from typing import Any

from tokenrail.config import EngineConfig
from tokenrail.cursor.outline import Outline
from tokenrail.cursor.parse import Parse
from tokenrail.errors import MustReason, RequestError
from tokenrail.grammar.recognizer import recognizer_of
from tokenrail.models.marking import MarkedCopy
from tokenrail.models.probes import ProbedField
from tokenrail.models.remote.bodies import body_of
from tokenrail.models.remote.confidence import masked_logprobs
from tokenrail.models.remote.connection import Connection
from tokenrail.models.remote.dialects import FREE, Dialect, Form
from tokenrail.models.remote.judge import Question
from tokenrail.models.remote.negotiation import Negotiator
from tokenrail.models.remote.probes import left_open, only_opened, opening_logprob, probe_output
from tokenrail.models.remote.responses import ChunkReader, read_answer
from tokenrail.models.remote.schemas import WRAPPER_KEY
from tokenrail.models.remote.text_model import OnText, TextModel, is_continued
from tokenrail.models.remote.written import Token, Written
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.query import Marking, Probe, Query
from tokenrail.types.results import Output

# Most probes end within this many tokens. One that is still likely then gets the whole budget.
_FIRST_PROBE_TOKENS = 16
# tokenrail's plugin for vLLM ends a string in time, so a budget's last tokens are not the model's.
_CLOSING_TOKENS = 3
_SOME_CONTEXT = 8192


class CompatibleModel(TextModel):
    """Asks in the way that the server's dialect can enforce best."""

    def __init__(
        self, config: EngineConfig, connection: Connection, dialect: Dialect, attempts: int
    ) -> None:
        super().__init__(config)
        self._connection, self._dialect, self.attempts = connection, dialect, attempts
        self._negotiator = Negotiator(connection, config.model)
        self.sampling_options = frozenset([*dialect.options, "max_tokens", "logprobs"])
        self.abilities = dataclasses.replace(self.abilities, can_probe=dialect.is_engine)

    def _write(self, question: Question, attempt: int, on_text: OnText | None) -> Written:
        if forced := _only_answer(question):
            return forced
        constraint = question.rules.constraint

        def forms() -> Iterable[Form]:
            own = self._dialect.forms(question, constraint, attempt) if constraint else ()
            return itertools.chain(own, [FREE])

        has_fields = isinstance(constraint, JsonSchema) and not question.rules.tools
        is_weighed = has_fields or (constraint and question.query.sampling.logprobs is not None)
        top_logprobs = self._dialect.top_logprobs if is_weighed else None
        return self._ask(question, forms, top_logprobs, on_text)

    def _ask(
        self,
        question: Question,
        forms: Callable[[], Iterable[Form]],
        top_logprobs: int | None,
        on_text: OnText | None = None,
    ) -> Written:
        body = body_of(self.config.model, self._dialect, question, top_logprobs)
        is_plain = not (question.rules.tools or is_continued(question.query))

        def post(fields: dict[str, Any], form: Form) -> Written:
            # What may well be asked for again, or needs unpacking, is passed on only when whole.
            is_final = (form.is_enforced and not form.is_wrapped) or not question.is_judged
            if on_text and is_plain and is_final:
                reader = ChunkReader(on_text)
                return self._connection.stream(body.path, fields, reader.add, reader.written)
            written = self._connection.post(body.path, fields, read_answer)
            if is_continued(question.query):
                # Some versions of llama.cpp repeat the message that they continue.
                text = written.text.removeprefix(fields["messages"][-1]["content"])
                return dataclasses.replace(written, text=text)
            return _unwrapped(written, question) if form.is_wrapped else written

        return self._negotiator.send(question, body, forms, post)

    def _probe(self, question: Question, goal: Probe) -> Output[Any]:
        """Have the server continue the record's beginning, under a grammar of that one string."""
        query = _without_reasoning(question.query)
        field = ProbedField(query, goal)
        if field.recognizer is None:
            return Output("", [], "stop", logprobs=[])
        grammar = self._dialect.grammar_form(field.recognizer.symbol)
        if grammar is None:
            return left_open()

        def ask(max_tokens: int | None, form: Form = grammar) -> Written:
            begun = _begun(question, max_tokens)
            return self._ask(begun, lambda: [form], self._dialect.top_logprobs)

        whole, opening = query.sampling.max_tokens, 0.0
        try:
            if self._dialect.has_masked_logprobs:
                # Under the grammar a string is certain, even where the model would write null.
                opening = opening_logprob(field, ask(1, Form("no grammar")))
                if math.exp(opening) < goal.least_likely:
                    return only_opened(opening)
            if whole is None or whole > _FIRST_PROBE_TOKENS:
                written = ask(_FIRST_PROBE_TOKENS)
                output = probe_output(
                    field, written, opening, _FIRST_PROBE_TOKENS - _CLOSING_TOKENS
                )
                if output.finish_reason == "stop":
                    return output
            return probe_output(field, ask(whole), opening)
        except RequestError:
            # If the text is at fault, the record's own request will say so.
            return left_open()

    def _mark(self, question: Question, goal: Marking) -> Output[Any]:
        """Have the server continue the beginning, under the grammar of the marked copy."""
        copy = MarkedCopy(_without_reasoning(question.query), goal)
        grammar = self._dialect.grammar_form(copy.recognizer.symbol)
        if grammar is None:
            return copy.output("", [])
        # The grammar ends the copy. A server refuses a budget that its context could not hold.
        most = min(copy.sampling.max_tokens or 0, (self.abilities.context or _SOME_CONTEXT) // 4)
        written = self._ask(_begun(question, most), lambda: [grammar], self._dialect.top_logprobs)
        tokens = written.tokens_of_text()
        entries = list(masked_logprobs(copy.recognizer.start, tokens))
        is_known = len(entries) == len(tokens) and not any(math.isnan(e.logprob) for e in entries)
        pairs = zip((token.data for token in tokens), entries, strict=False)
        return copy.output(written.text, list(pairs) if is_known else [])


def _without_reasoning(query: Query) -> Query:
    if (query.chat_template_kwargs or {}).get("enable_thinking") is not False:
        raise MustReason("The model may reason first, so no answer of its can be begun for it.")
    return query


def _begun(question: Question, max_tokens: int | None) -> Question:
    """A probe, with its `beginning` as a message to continue."""
    query = question.query
    changes = {"max_tokens": max_tokens, "stop": (), "min_tokens": 0, "logprobs": None}
    params = query.sampling.model_copy(update=changes)
    return question.changed(
        prompt=[*query.prompt, {"role": "assistant", "content": query.beginning}],
        chat_template_kwargs={**(query.chat_template_kwargs or {}), "continue_final_message": True},
        sampling=params,
    )


def _only_answer(question: Question) -> Written | None:
    """The record, if a task's probes have settled all of it. The server then need not write it."""
    schema, query = question.rules.constraint, question.query
    if not (schema and schema.is_one_off and query.sampling.logprobs is None):
        return None
    parse = Parse(recognizer_of(schema, question.source))
    while (forced := parse.forced_bytes()[0]) and parse.push(forced):
        pass
    text = bytes(parse.text)
    return Written(text.decode(), tokens=(Token(text, 0.0),)) if parse.is_whole else None


def _unwrapped(written: Written, question: Question) -> Written:
    """The value of the object that an answer came in. Any other text stays as it is."""
    text = written.unframed().text
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return written
    if not isinstance(record, dict) or list(record) != [WRAPPER_KEY]:
        return written
    if isinstance(question.rules.constraint, JsonSchema):
        value = Outline(data := text.encode()).values[1]
        text = data[value.start : value.end].decode()
    elif isinstance(record[WRAPPER_KEY], str):
        text = record[WRAPPER_KEY]
    else:
        return written
    inner = dataclasses.replace(written, text=text)
    return dataclasses.replace(inner, tokens=tuple(inner.tokens_of_text()))
