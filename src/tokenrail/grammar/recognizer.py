"""Compiles a constraint of any kind to its recognizer."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable
from typing import TypeVar

from tokenrail.errors import ConstraintError
from tokenrail.grammar import limits
from tokenrail.grammar.cfg import gbnf, lark, rules
from tokenrail.grammar.cfg.context import Context
from tokenrail.grammar.core import machine
from tokenrail.grammar.core.choices import OneOf
from tokenrail.grammar.core.machine import Symbol
from tokenrail.grammar.core.recognizer import Recognizer
from tokenrail.grammar.core.scope import Scope
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.regex import judge, python, terms
from tokenrail.grammar.schema import frames
from tokenrail.grammar.schema.document import Document
from tokenrail.grammar.schema.nodes import Node, Normaliser, SourceNormaliser
from tokenrail.grammar.schema.spans import spans_of
from tokenrail.grammar.schema.validator import read_json
from tokenrail.grammar.structural import formats
from tokenrail.types.constraints import (
    Choice,
    Constraint,
    Grammar,
    JsonSchema,
    Regex,
    StructuralTag,
)

_STRINGS = re.compile(r'"(?:[^"\\]+|\\.)*+"')
_Kind = TypeVar("_Kind", bound=Constraint)


def recognizer_of(constraint: Constraint, source: Source | None = None) -> Recognizer:
    """The recognizer of `constraint`, whose quotes come from `source`, or else are any strings.

    One that rests on the source is cached there, and any other for all requests. A one-off schema
    with no source is not cached.
    """
    if not (isinstance(constraint, JsonSchema) and constraint.needs_source):
        return _shared_recognizer(constraint)
    if source is not None:
        return source.scope.cached(_with_source, constraint, source)
    if constraint.is_one_off:
        return dataclasses.replace(_within_limits(_compiled, constraint), scope=Scope())
    return _shared_recognizer(constraint)


def root_of(schema: JsonSchema, source: Source | None = None) -> Node:
    """The node of a schema's whole value."""
    symbol = recognizer_of(schema, source).symbol
    assert isinstance(symbol, frames.Value)
    return symbol.node


def quoting(node: Node, source: Source) -> Node:
    """A node of `root_of(schema)`, with its quotes from `source`."""
    return source.scope.cached(SourceNormaliser, node.normaliser, source).node(node.schemas)


@functools.lru_cache(maxsize=128)
def _shared_recognizer(constraint: Constraint) -> Recognizer:
    return _within_limits(_compiled, constraint)


def _with_source(schema: JsonSchema, source: Source) -> Recognizer:
    return _within_limits(functools.partial(_of_schema_and_source, source=source), schema)


def _within_limits(compile_it: Callable[[_Kind], Recognizer], constraint: _Kind) -> Recognizer:
    terms.forget_old_terms()
    try:
        # Reading a long grammar is work too, which the limit on its length already bounds.
        size = len(constraint.text) if isinstance(constraint, Grammar) else 0
        most = limits.COMPILE_WORK + limits.WORK_PER_CHARACTER * size
        return limits.within_work("to compile", most, compile_it, constraint)
    except UnicodeEncodeError:
        raise ConstraintError("The constraint holds a lone surrogate. Remove it.") from None


def _compiled(constraint: Constraint) -> Recognizer:
    if isinstance(constraint, JsonSchema):
        return _of_nodes(_normaliser_of(constraint), constraint.whitespace)
    if isinstance(constraint, Regex):
        return _of_regex(constraint)
    if isinstance(constraint, Choice):
        return _of_choice(constraint)
    assert isinstance(constraint, Grammar | StructuralTag)
    return _of_grammar(constraint)


def _require_shallow(source: str) -> None:
    if source.count("{") + source.count("[") > limits.NESTING:
        steps = (1 if c in "[{" else -1 for c in re.findall(r"[][{}]", _STRINGS.sub("", source)))
        limits.require(max(itertools.accumulate(steps), default=0), "nesting", limits.NESTING)


def _normaliser_of(schema: JsonSchema) -> Normaliser:
    """Read a schema, and make sure that some value satisfies it."""
    limits.require(len(schema.source), "characters of a schema", limits.SOURCE_CHARACTERS)
    _require_shallow(schema.source)
    document = Document(schema.source, schema.is_of_type)
    options = schema.key_order, schema.excludes, not schema.is_one_off
    is_closed = schema.undeclared_keys is False
    normaliser = Normaliser(document, is_closed, *options)
    if is_closed and not normaliser.has_valid_example():
        # Perhaps only an undeclared key can satisfy it.
        opened = Normaliser(document, False, *options)
        if opened.has_valid_example() or not normaliser.root.example():
            normaliser = opened
    if normaliser.root.example() is None:
        raise ConstraintError(
            normaliser.passed_limit
            or f"No JSON value can satisfy the schema at {normaliser.contradiction()}. "
            "Remove what contradicts itself."
        )
    return normaliser


def _of_schema_and_source(schema: JsonSchema, source: Source) -> Recognizer:
    normaliser = _normaliser_of(schema) if schema.is_one_off else root_of(schema).normaliser
    if schema.has_quotes:
        normaliser = SourceNormaliser(normaliser, source)
    if normaliser.root.example() is None:
        raise ConstraintError(
            normaliser.passed_limit
            or f"The source has no text for the quote at {normaliser.contradiction()}. Give "
            "another source, or make that field optional."
        )
    return _of_nodes(normaliser, schema.whitespace, source.scope)


def _of_nodes(normaliser: Normaliser, whitespace: str, scope: Scope | None = None) -> Recognizer:
    normaliser.start()

    def problem(text: str) -> str | None:
        try:
            return normaliser.document.problem(read_json(text), normaliser.source)
        except ValueError as error:
            return f"the text is not JSON: {error}"

    return Recognizer(
        frames.document(normaliser.root, whitespace),
        problem,
        normaliser.run_time_checks,
        is_judged_at_end=True,
        needs_proof=normaliser.needs_proof,
        never_written=normaliser.never_written,
        spans=functools.partial(spans_of, normaliser.root, normaliser.source),
        scope=scope,
    )


def _of_regex(constraint: Regex) -> Recognizer:
    symbol = rules.build(python.parse(constraint.pattern, constraint.flags))

    def problem(text: str) -> str | None:
        matches = judge.fullmatch(constraint.pattern, constraint.flags, text)
        if matches is None:
            matches = _derives(symbol, text)
        return None if matches else "the text does not match the regex"

    return Recognizer(_warmed(symbol), problem)


def _derives(symbol: Symbol, text: str) -> bool:
    """Whether the parser reads `text` whole."""
    data = text.encode(errors="surrogatepass")
    end = limits.to_judge(text, lambda: machine.Position.start(symbol).after(data, bytearray()))
    return end is not None and end.is_final


def _of_choice(constraint: Choice) -> Recognizer:
    values = frozenset(constraint.values)
    limits.require(sum(map(len, values)), "characters of all choices", limits.SOURCE_CHARACTERS)
    symbol = OneOf(constraint.values)
    return Recognizer(symbol, lambda text: None if text in values else "the text is not a choice")


def _of_grammar(constraint: Grammar | StructuralTag) -> Recognizer:
    context = Context(constraint.token_names, recognizer_of)
    if isinstance(constraint, StructuralTag):
        limits.require(len(constraint.source), "characters of a schema", limits.SOURCE_CHARACTERS)
        _require_shallow(constraint.source)
        symbol = formats.parse(constraint.source, context)
    else:
        symbol = (gbnf if gbnf.is_gbnf(constraint.text) else lark).parse(constraint.text, context)

    def problem(text: str) -> str | None:
        is_valid = context.has_tokens or _derives(symbol, text)
        return None if is_valid else "the grammar does not derive the text"

    return Recognizer(
        _warmed(symbol),
        problem,
        lambda: [place for each in context.schemas for place in each.run_time_checks()],
        needs_proof=lambda: context.has_judges or any(s.needs_proof() for s in context.schemas),
        never_written=lambda: {k: v for s in context.schemas for k, v in s.never_written().items()},
        has_tokens=context.has_tokens,
        token_names=constraint.token_names if context.has_tokens else None,
    )


def _warmed(symbol: Symbol) -> Symbol:
    """Take the first step, so that a constraint too deep for it is refused when it compiles."""
    for lexeme in machine.Position.start(symbol).threads:
        lexeme.step(0)
    return symbol
