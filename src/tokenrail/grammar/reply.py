"""A whole reply as one recognizer: reasoning, and then an answer or tool calls."""

import dataclasses
import functools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenrail.errors import ConstraintError
from tokenrail.grammar.cfg import rules
from tokenrail.grammar.cfg.expressions import Expression, options, repetition, sequence
from tokenrail.grammar.recognizer import Recognizer, recognizer_of
from tokenrail.grammar.regex import terms
from tokenrail.grammar.regex.terms import EMPTY, EVERYTHING, NOTHING, Term, literal
from tokenrail.grammar.schema import frames
from tokenrail.grammar.schema.containers import Object
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.scalars import Listed, String
from tokenrail.types.constraints import Constraint, JsonSchema
from tokenrail.types.tools import TaggedArguments, ToolCall, ToolSyntax


class Parts(NamedTuple):
    reasoning: str | None
    content: str
    calls: list[ToolCall]


@dataclasses.dataclass(frozen=True)
class Reply:
    """What a request asks for. With `think_close`, the output begins as reasoning."""

    constraint: Constraint | None = None
    think_close: str | None = None
    tools: tuple[tuple[str, JsonSchema], ...] = ()
    syntax: ToolSyntax = dataclasses.field(default_factory=ToolSyntax)
    least_calls: int = 0
    most_calls: int | None = None

    @property
    def has_markers(self) -> bool:
        return bool(self.think_close or self.tools)

    @property
    def is_judged(self) -> bool:
        """Whether every output gets a verdict. With optional tools, only one that calls does."""
        return bool(self.constraint or self.least_calls)

    def for_generation(self) -> "Reply":
        tools = tuple((name, schema.for_generation()) for name, schema in self.tools)
        constraint = self.constraint and self.constraint.for_generation()
        return dataclasses.replace(self, constraint=constraint, tools=tools)

    @property
    def has_quotes(self) -> bool:
        constraints = [self.constraint, *(schema for _, schema in self.tools)]
        return any(constraint.has_quotes for constraint in constraints if constraint)

    def quoting(self, text: str) -> "Reply":
        tools = tuple((name, schema.quoting(text)) for name, schema in self.tools)
        constraint = self.constraint and self.constraint.quoting(text)
        return dataclasses.replace(self, constraint=constraint, tools=tools)

    def split(self, text: str) -> Parts:
        reasoning = None
        if self.think_close:
            reasoning, _, text = text.partition(self.think_close)
        # A constrained answer may spell the trigger, but it cannot begin as the calls do.
        is_answer = self.constraint and not text.startswith(self.syntax.lead + self.syntax.trigger)
        if not self.tools or is_answer:
            return Parts(reasoning, text, [])
        tests = {name: functools.partial(_satisfies, schema) for name, schema in self.tools}
        return Parts(reasoning, *self.syntax.parse(text, tests))

    def problem(self, text: str) -> str | None:
        _, content, calls = self.split(text)
        schemas = dict(self.tools)
        for call in calls:
            if not _satisfies(schemas[call.name], call.arguments):
                return f"the arguments of {call.name} do not satisfy its schema"
        if len(calls) < self.least_calls:
            return "the text has no tool call"
        return (
            recognizer_of(self.constraint).problem(content)
            if self.constraint and not calls
            else None
        )


def _satisfies(schema: JsonSchema, arguments: Any) -> bool:
    return recognizer_of(schema).problem(json.dumps(arguments)) is None


@functools.lru_cache(maxsize=128)
def recognizer_of_reply(reply: Reply, prefix: str = "") -> Recognizer:
    """`prefix` is text of the prompt that the output is to write again."""
    parts = [recognizer_of(reply.constraint)] if reply.constraint else []
    if parts and not reply.has_markers and not prefix:
        return parts[0]
    answer: Expression = parts[0].symbol if parts else EVERYTHING
    if reply.tools:
        syntax, calls = reply.syntax, _calls(reply)
        if parts or reply.least_calls:
            answer = options(
                NOTHING if reply.least_calls else answer, sequence(literal(syntax.lead), calls)
            )
        else:
            answer = sequence(_without(syntax.trigger), repetition(calls, 0, 1))
        parts += [recognizer_of(schema) for _, schema in reply.tools]
    if reply.think_close:
        answer = sequence(_without(reply.think_close), literal(reply.think_close), answer)

    def run_time_checks() -> list[str]:
        return [place for part in parts for place in part.run_time_checks()]

    def needs_proof() -> bool:
        # The rules for tagged arguments leave some keywords to the final judge.
        is_tagged = bool(reply.tools and reply.syntax.arguments)
        return is_tagged or any(part.needs_proof() for part in parts)

    return Recognizer(
        rules.build(sequence(literal(prefix), answer)),
        lambda text: reply.problem(text.removeprefix(prefix)),
        run_time_checks,
        any(part.is_judged_at_end for part in parts),
        needs_proof,
        parts[0].spans if reply.constraint else Recognizer.spans,
    )


def _without(marker: str) -> Term:
    return terms.negate(terms.containing(literal(marker)))


def _calls(reply: Reply) -> Expression:
    syntax = reply.syntax
    tools = []
    for name, schema in reply.tools:
        value = recognizer_of(schema).symbol
        assert isinstance(value, frames.Value)
        objects = [shape for shape in value.node.live_shapes if isinstance(shape, Object)]
        if not objects:
            raise ConstraintError(f"The parameters of tool {name!r} must describe an object.")
        arguments: Expression = value
        if tags := syntax.arguments:
            arguments = options(*[_tagged(shape, value, tags) for shape in objects])
        tools.append(sequence(literal(name + syntax.after_name), arguments))
    call = rules.build(
        sequence(literal(syntax.before_name), options(*tools), literal(syntax.after_call))
    )
    more = None if reply.most_calls is None else reply.most_calls - 1
    others = repetition(sequence(literal(syntax.separator), call), 0, more)
    return sequence(literal(syntax.before_calls), call, others, literal(syntax.after_calls))


def _tagged(shape: Object, value: frames.Value, tags: TaggedArguments) -> Expression:
    """The arguments that the schema names, in its order."""

    def spellings(node: Node) -> Iterator[Expression]:
        for each in node.live_shapes:
            if isinstance(each, String) and each.source:
                raise ConstraintError(
                    "This model writes a tool's string arguments outside JSON, where a Quote "
                    "cannot be enforced. Make the parameter a plain string."
                )
            if isinstance(each, String | Listed) and (isinstance(each, String) or each.is_quoted):
                text = (
                    each.whole_term
                    if isinstance(each, String)
                    else terms.either(*map(literal, each.values))
                )
                yield terms.pair(
                    literal(tags.before_string), terms.both(text, _without(tags.after_value))
                )
        if (others := node.without_strings()).example():
            yield sequence(literal(tags.before_json), frames.value(others, value.layout))

    first: Expression = NOTHING if shape.low else EMPTY
    later: Expression = EMPTY
    for index, name in reversed(list(enumerate(shape.names))):
        written = options(*spellings(shape.node(index)))
        if written is NOTHING:
            continue
        argument = rules.build(
            sequence(literal(tags.before_key + name), written, literal(tags.after_value))
        )
        is_required = index in shape.required
        first = rules.build(options(sequence(argument, later), NOTHING if is_required else first))
        later = rules.build(
            sequence(repetition(sequence(literal(tags.separator), argument), is_required, 1), later)
        )
    return first
