"""What a reply is to be: reasoning, and then an answer or tool calls."""

import dataclasses
import functools
import json
from typing import Any, NamedTuple

from tokenrail.chat.call_ids import ID_FORMS
from tokenrail.chat.call_reader import unwrapped_head
from tokenrail.chat.pieces import PLACEHOLDER
from tokenrail.chat.reply_markers import call_markup
from tokenrail.chat.tool_syntax import ToolSyntax
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.recognizer import recognizer_of
from tokenrail.reply.calls import whole_calls
from tokenrail.reply.splitter import Splitter
from tokenrail.types.constraints import Constraint, JsonSchema
from tokenrail.types.reply_format import BLANKS, ReplyFormat
from tokenrail.types.token_names import TokenNames
from tokenrail.types.tools import ToolCall

_NO_SYNTAX, _NO_FORMAT = ToolSyntax(), ReplyFormat()


class Parts(NamedTuple):
    """A reply's text, split into its reasoning, its content and its tool calls."""

    reasoning: str | None
    content: str
    calls: list[ToolCall]
    # Whether a call was begun.
    has_calls: bool
    # Where the content begins, or 0 if the reasoning is not closed.
    start: int


class Starts(NamedTuple):
    """Where each part of an output begins in its bytes, or None if it has not begun."""

    # All that follows the reasoning.
    answer: int | None
    content: int | None
    calls: int | None


@dataclasses.dataclass(frozen=True)
class Reply:
    """What a request asks its reply to be: the constraint, the tools, and the family's markers."""

    constraint: Constraint | None = None
    tools: tuple[tuple[str, JsonSchema], ...] = ()
    syntax: ToolSyntax = _NO_SYNTAX
    # Those of `tools` whose one parameter, `input`, is free text or obeys a constraint.
    custom_tools: tuple[tuple[str, Constraint | None], ...] = ()
    # The vocabulary's added tokens that `syntax` has.
    markup: tuple[str, ...] = ()
    least_calls: int = 0
    most_calls: int | None = None
    # Its `may_open` is for this very reply.
    format: ReplyFormat = _NO_FORMAT
    # Whether the prompt has opened reasoning.
    is_thinking: bool = False
    id_form: str = ID_FORMS[0]
    # The text that its quotes come from. Until there is one, they are any strings.
    source: Source | None = None

    @property
    def may_think(self) -> bool:
        return self.is_thinking or self.format.may_open

    @property
    def has_markers(self) -> bool:
        markers = self.format
        return bool(self.may_think or self.tools or markers.before_answer or markers.after_answer)

    @property
    def has_json_calls(self) -> bool:
        """Whether it may have calls that are JSON after a marker."""
        return bool(self.tools) and not (self.syntax.arguments or self.syntax.is_at_start)

    @property
    def is_judged(self) -> bool:
        """Whether every output gets a verdict. With optional tools, only one that calls does."""
        return bool(self.constraint or self.least_calls)

    def for_generation(self, names: TokenNames) -> "Reply":
        tools = tuple((name, schema.for_generation()) for name, schema in self.tools)
        constraint = self.constraint and self.constraint.for_generation().for_tokens(names)
        markup = call_markup(self.syntax, names.added) if tools else ()
        return dataclasses.replace(self, constraint=constraint, tools=tools, markup=markup)

    @property
    def constraints(self) -> list[Constraint]:
        return list(filter(None, [self.constraint, *(schema for _, schema in self.tools)]))

    @property
    def has_quotes(self) -> bool:
        return any(constraint.has_quotes for constraint in self.constraints)

    @property
    def needs_source(self) -> bool:
        """Whether it has quotes or a one-off schema, and so is compiled for one text."""
        return any(constraint.needs_source for constraint in self.constraints)

    def quoting(self, source: Source) -> "Reply":
        """The reply with its quotes from `source`. One that needs no source stays as it is."""
        return dataclasses.replace(self, source=source) if self.needs_source else self

    @property
    def has_own_blanks(self) -> bool:
        """Whether the answer may begin with a blank, which then is no gap after the reasoning."""
        if self.constraint is None or isinstance(self.constraint, JsonSchema):
            return False
        first = recognizer_of(self.constraint).start.next_bytes
        return any(first >> ord(blank) & 1 for blank in BLANKS)

    @property
    def call_tokens(self) -> list[str]:
        """The markup that only calls have, and free content never does."""
        # Some families lay out their answers with the same tokens.
        shared = [*self.format.markers, self.syntax.trigger if self.syntax.is_at_start else ""]
        return [name for name in self.markup if not any(name in text for text in shared)]

    @functools.cached_property
    def triggers(self) -> tuple[str, ...]:
        """The texts at which free content ends and calls begin.

        There are none if calls can only stand in the content's place.
        """
        if not self.tools or self.constraint or self.syntax.is_at_start:
            return ()
        unwrapped = PLACEHOLDER.split(unwrapped_head(self.syntax))[0]
        return tuple(filter(None, [self.syntax.trigger, unwrapped, *self.call_tokens]))

    def split(self, text: str) -> Parts:
        """Split a whole text."""
        if not self.has_markers:
            return Parts(None, text, [], False, 0)
        splitter = Splitter.of_whole(self, text)
        reasoning, content = splitter.take()
        calls = whole_calls(self, splitter.calls) if splitter.calls else ()
        return Parts(
            reasoning if splitter.has_reasoning else None,
            content,
            [ToolCall(call.name, call.arguments) for call in calls],
            bool(splitter.calls),
            splitter.content_start or 0,
        )

    def starts_in(self, data: bytearray, first: int) -> Starts:
        """Find the parts in an output's bytes so far. The reply begins at `first`."""
        if not self.has_markers:
            return Starts(first, first, None)
        # The bytes may end inside a character.
        text = data[first:].decode(errors="surrogateescape")
        splitter = Splitter.of_whole(self, text)

        def in_bytes(at: int | None) -> int | None:
            return None if at is None else first + len(text[:at].encode(errors="surrogateescape"))

        starts = splitter.answer_start, splitter.content_start, splitter.calls_start
        return Starts(*map(in_bytes, starts))

    def problem(self, text: str) -> str | None:
        _, content, calls, *_ = self.split(text)
        schemas = dict(self.tools)
        for call in calls:
            if not self.satisfies(schemas[call.name], call.arguments):
                return f"the arguments of {call.name} do not satisfy its schema"
            rules_of_input = dict(self.custom_tools).get(call.name)
            if rules_of_input and recognizer_of(rules_of_input).problem(call.arguments["input"]):
                return f"the input of {call.name} does not obey its grammar"
        if len(calls) < self.least_calls:
            return "the text has no tool call"
        return (
            recognizer_of(self.constraint, self.source).problem(content)
            if self.constraint and not calls
            else None
        )

    def satisfies(self, schema: JsonSchema, arguments: Any) -> bool:
        return recognizer_of(schema, self.source).problem(json.dumps(arguments)) is None
