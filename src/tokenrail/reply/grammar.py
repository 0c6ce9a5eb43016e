"""Compile a whole reply to one recognizer."""

import functools

from tokenrail.chat.call_reader import pattern_of, unwrapped_head
from tokenrail.chat.notations import Notation
from tokenrail.chat.pieces import pieces
from tokenrail.chat.tool_syntax import ToolSyntax
from tokenrail.errors import ConstraintError
from tokenrail.grammar import limits
from tokenrail.grammar.backends.escaped import escaped
from tokenrail.grammar.cfg import rules
from tokenrail.grammar.cfg.expressions import Expression, options, repetition, sequence
from tokenrail.grammar.core.machine import Symbol
from tokenrail.grammar.core.recognizer import Recognizer
from tokenrail.grammar.core.scope import Scope
from tokenrail.grammar.recognizer import recognizer_of
from tokenrail.grammar.regex import charsets, python, terms
from tokenrail.grammar.regex.terms import EMPTY, EVERYTHING, NOTHING, Term, literal
from tokenrail.grammar.schema import frames
from tokenrail.grammar.schema.containers import Object
from tokenrail.grammar.structural.styled import TagRules
from tokenrail.reply.description import Reply
from tokenrail.types.reply_format import BLANKS, ReplyFormat


def recognizer_of_reply(reply: Reply, prefix: str = "") -> Recognizer:
    """The recognizer of a whole reply. `prefix` is text of the prompt that it writes again."""
    if reply.source is not None:
        return reply.source.scope.cached(_compiled, reply, prefix, reply.source.scope)
    if any(each.is_one_off for each in reply.constraints):
        return _compiled(reply, prefix, Scope())
    return _shared_recognizer(reply, prefix)


@functools.lru_cache(maxsize=128)
def _shared_recognizer(reply: Reply, prefix: str) -> Recognizer:
    return _compiled(reply, prefix, None)


def _compiled(reply: Reply, prefix: str, scope: Scope | None) -> Recognizer:
    parts = [recognizer_of(reply.constraint, reply.source)] if reply.constraint else []
    if parts and not reply.has_markers and not prefix:
        return parts[0]

    def whole_symbol() -> Symbol:
        answer = _reply(reply, parts[0].symbol if parts else None)
        return rules.build(sequence(literal(prefix), answer))

    symbol = limits.within_work("to compile", limits.COMPILE_WORK, whole_symbol)
    parts += [recognizer_of(schema, reply.source) for _, schema in reply.tools]

    def run_time_checks() -> list[str]:
        return [place for part in parts for place in part.run_time_checks()]

    def needs_proof() -> bool:
        # The rules for tagged arguments leave some keywords to the final judge.
        is_tagged = bool(reply.tools and reply.syntax.arguments)
        return is_tagged or bool(reply.custom_tools) or any(part.needs_proof() for part in parts)

    return Recognizer(
        symbol,
        lambda text: reply.problem(text.removeprefix(prefix)),
        run_time_checks,
        any(part.is_judged_at_end for part in parts),
        needs_proof,
        parts[0].spans if reply.constraint else Recognizer.spans,
        bool(reply.constraint) and parts[0].has_tokens,
        parts[0].token_names if reply.constraint else None,
        scope=scope,
    )


def _gap(most: int | None) -> Term:
    return terms.repeat(terms.chars(charsets.of_text(BLANKS)), 0, most)


def _any_start_of(pieces: tuple[str, ...]) -> Term:
    ending = EMPTY
    for piece in reversed(pieces):
        ending = terms.optional(terms.pair(literal(piece), ending))
    return ending


def _reply(reply: Reply, constrained: Symbol | None) -> Expression:
    markers, calls = reply.format, _calls(reply) if reply.tools else NOTHING
    if not reply.may_think:
        return _answer_or_calls(reply, constrained, calls, after_reasoning=False)
    rest = _answer_or_calls(reply, constrained, calls, after_reasoning=True)
    thought = terms.pair(terms.without(markers.think_close), literal(markers.think_close))
    if reply.is_thinking:
        return sequence(thought, rest)
    unthought = _answer_or_calls(reply, constrained, calls, after_reasoning=False)
    return options(
        sequence(_gap(markers.think_gap), literal(markers.think_open), thought, rest), unthought
    )


def _answer_or_calls(
    reply: Reply, constrained: Symbol | None, calls: Expression, after_reasoning: bool
) -> Expression:
    markers, syntax = reply.format, reply.syntax
    gap = _gap(markers.think_gap if after_reasoning else 0)
    ending = _any_start_of(markers.after_answer)
    lead = terms.pair(_gap(markers.call_gap), literal(syntax.lead))
    alone = sequence(EMPTY if markers.call_gap or reply.has_own_blanks else gap, lead, calls)
    if reply.least_calls:
        return alone
    if constrained:
        if markers.answer_end:
            ending = terms.optional(
                terms.pair(literal(markers.answer_end), _ending_after_marker(markers))
            )
        gap = EMPTY if reply.has_own_blanks else gap
        return options(sequence(gap, literal(markers.before_answer), constrained, ending), alone)
    # Free text must not be mistaken for the start of reasoning, or of a call.
    starts = [
        markers.think_open if markers.may_open and not after_reasoning else "",
        syntax.trigger if reply.tools else "",
    ]
    marker = terms.either(*map(literal, filter(None, starts)))
    text = terms.negate(terms.cat(_gap(None), marker, EVERYTHING))
    if markers.before_answer:
        text = terms.cat(gap, literal(markers.before_answer), EVERYTHING)
    if markup := [*reply.triggers, *reply.call_tokens]:
        text = terms.both(text, terms.without(*markup))
    return options(sequence(text, options(calls, EMPTY) if reply.triggers else EMPTY), alone)


def _ending_after_marker(markers: ReplyFormat) -> Term:
    return _any_start_of(markers.after_answer[len(pieces(markers.answer_end)) :])


def _fixed(text: str, name: str = "") -> Term:
    return python.parse(pattern_of(text, name))


def _custom_input(symbol: Symbol, syntax: ToolSyntax) -> Expression:
    notation = syntax.tags or Notation(is_compact=syntax.whitespace == "compact")
    before, after = notation.write({"input": "Qxinput"}).split("Qxinput")
    is_bare = syntax.arguments and syntax.arguments.has_bare_strings
    return sequence(literal(before), symbol if is_bare else escaped(symbol), literal(after))


def _calls(reply: Reply) -> Expression:
    syntax = reply.syntax
    # What follows each tool's name.
    bodies = {}
    for name, schema in reply.tools:
        with limits.charged():
            value = recognizer_of(schema, reply.source).symbol
        assert isinstance(value, frames.Value)
        if not any(isinstance(shape, Object) for shape in value.node.live_shapes):
            raise ConstraintError(f"The parameters of tool {name!r} must describe an object.")
        arguments: Expression = value
        if rules_of_input := dict(reply.custom_tools).get(name):
            with limits.charged():
                recognizer = recognizer_of(rules_of_input)
            if recognizer.has_tokens:
                raise ConstraintError(
                    f"The grammar of tool {name!r} names tokens, but a tool's input is text. "
                    "Quote their texts."
                )
            arguments = _custom_input(recognizer.symbol, syntax)
        elif tags := syntax.tags:
            arguments = TagRules(tags, value.layout).body(value.node)
        body = sequence(_fixed(syntax.after_name, name), arguments)
        if syntax.without_arguments is not None and reply.satisfies(schema, {}):
            body = options(body, _fixed(syntax.without_arguments, name))
        bodies[name] = sequence(body, _fixed(syntax.after_call, name))

    def call_after(head: str) -> Symbol:
        calls = [sequence(_fixed(head + "{name}", name), body) for name, body in bodies.items()]
        return rules.build(options(*calls))

    call = call_after(syntax.before_name)
    first = sequence(_fixed(syntax.before_calls), call)
    # Where a call is required, the model has no choice of how to begin.
    if reply.triggers and not reply.least_calls and (head := unwrapped_head(syntax)):
        first = options(first, call_after(head))
    most = reply.most_calls if syntax.is_parallel else 1
    others = repetition(sequence(_fixed(syntax.separator), call), 0, most and most - 1)
    ending = _any_start_of(reply.format.after_calls)
    return sequence(first, others, _fixed(syntax.after_calls), ending)
