"""Judge what a model wrote with no mask of ours, against all that its query asked for."""

import dataclasses
import json
import operator
from dataclasses import dataclass
from typing import Any, Self

from tokenrail.chat.family import Family
from tokenrail.chat.images import Illustrated
from tokenrail.chat.messages import checked, last_user_text
from tokenrail.chat.tool_syntax import ToolSyntax
from tokenrail.errors import RequestError, describe
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.recognizer import recognizer_of
from tokenrail.grammar.verdict import problem_with
from tokenrail.models.remote.written import Call
from tokenrail.models.tools import with_tools
from tokenrail.reply import Reply
from tokenrail.types.constraints import Constraint
from tokenrail.types.query import Query
from tokenrail.types.results import Output

# The other end writes and parses the calls, so any syntax serves here.
_ANY_FAMILY = Family(ToolSyntax())


@dataclass(frozen=True)
class Question:
    """A checked query, with what its answer must obey."""

    query: Query
    # The constraint, and the tools that may or must be called.
    rules: Reply
    # None unless something is quoted, or the schema was made for this text.
    source: Source | None

    @classmethod
    def of(cls, query: Query) -> Self:
        """Bad input raises a `TokenrailError`, before any model is asked."""
        query = dataclasses.replace(query, prompt=_checked_prompt(query))
        constraint = query.constraint and query.constraint.for_generation()
        rules = with_tools(
            Reply(constraint),
            query.tools,
            query.tool_choice,
            query.parallel_tool_calls,
            _ANY_FAMILY,
        )
        source = None
        if rules.needs_source:
            query = dataclasses.replace(query, source=_source_of(query))
            source = Source.of(query.source or "")
        for each in rules.constraints:
            recognizer_of(each.for_generation(), source)
        return cls(query, rules, source)

    @property
    def is_judged(self) -> bool:
        return self.rules.is_judged

    def changed(self, **changes: Any) -> Self:
        """The same rules, with some fields of the query changed."""
        return dataclasses.replace(self, query=dataclasses.replace(self.query, **changes))

    def judge(self, output: Output[Any], calls: list[Call], begun: str = "") -> None:
        """Set `valid`, `value` and `error`. `begun` is what the prompt has of the answer."""
        if not (self.is_judged or calls):
            output.value = None if output.error else output.text
            return
        constraint, value = self.rules.constraint, output.text
        problem = output.error or self._problem_with_calls(calls)
        if constraint and not calls and not problem:
            problem, value = self._verdict(constraint, begun + output.text)
        output.valid, output.error = problem is None, problem
        output.value = None if problem else value

    def _verdict(self, constraint: Constraint, text: str) -> tuple[str | None, Any]:
        """What is wrong with a text, or else None and what the text means."""
        try:
            problem = problem_with(constraint, text, self.source)
            return problem, None if problem else constraint.value_of(text)
        except Exception as error:
            # pydantic lets through whatever a validator raises.
            return f"a validator raised {describe(error)}", None

    def _problem_with_calls(self, calls: list[Call]) -> str | None:
        rules, schemas = self.rules, dict(self.rules.tools)
        for name, arguments, _ in calls:
            if name not in schemas:
                allowed = ", ".join(schemas) or "none"
                return f"there is a call of {name!r:.80}, and the allowed tools are: {allowed}"
            if problem := self._verdict(schemas[name], arguments)[0]:
                return f"the arguments of {name} do not satisfy its schema: {problem}"
            grammar = dict(rules.custom_tools).get(name)
            if grammar and (problem := self._verdict(grammar, json.loads(arguments)["input"])[0]):
                return f"the input of {name} does not obey its grammar: {problem}"
        if len(calls) < rules.least_calls:
            return f"there is no tool call, and one of these must be called: {', '.join(schemas)}"
        if rules.most_calls and len(calls) > rules.most_calls:
            return f"there are {len(calls)} tool calls, and only one is allowed"
        return None


def _checked_prompt(query: Query) -> Any:
    """Messages, a text or a list of token ids."""
    prompt = query.prompt
    if query.is_chat:
        return checked(prompt)
    if not isinstance(prompt, str):
        try:
            prompt = list(map(operator.index, prompt))
        except TypeError:
            raise RequestError(
                f"A prompt must be a text or a list of token ids, not {prompt!r:.60}. For "
                "messages, use chat."
            ) from None
    if not prompt:
        raise RequestError("The prompt is empty. Give it at least one token.")
    return prompt


def _source_of(query: Query) -> str:
    if query.source is not None:
        return query.source
    if query.is_chat:
        return last_user_text(Illustrated(query.prompt).without_images())
    if not isinstance(query.prompt, str):
        raise RequestError("A Quote needs a text, and the prompt is token ids. Give it as a text.")
    return query.prompt
