"""A structural tag's formats, as expressions."""

import functools
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tokenrail.errors import ConstraintError
from tokenrail.grammar import limits
from tokenrail.grammar.cfg import dispatch, gbnf, lark, rules
from tokenrail.grammar.cfg.context import Context, Reference
from tokenrail.grammar.cfg.expressions import Expression, options, repetition, sequence
from tokenrail.grammar.core.machine import Symbol
from tokenrail.grammar.regex import python, terms
from tokenrail.grammar.regex.terms import EMPTY, NOTHING
from tokenrail.grammar.structural import styled
from tokenrail.grammar.structural.fields import Fields, PlacedError
from tokenrail.grammar.structural.styles import STYLES
from tokenrail.pacing import checkpoint
from tokenrail.types.constraints import JsonSchema

_COUNTS = {"optional": (0, 1), "star": (0, None), "plus": (1, None)}


class _Ends(NamedTuple):
    """Those of the nearest tag around a format. Free text or tokens in it stop at them."""

    texts: tuple[str, ...] = ()
    tokens: tuple[Reference, ...] = ()


class _Tag(NamedTuple):
    # Its text, or else its token.
    begin: str | None
    token: Reference | None
    rest: Expression


def parse(source: str, context: Context) -> Symbol:
    spec = Fields(json.loads(source), "#")
    if spec.has("structures"):
        spec = Fields(_of_structures(spec), "#")
    kind = spec.take("type", str, default="structural_tag")
    if kind == "structural_tag":
        inner = spec.inner("format")
        spec.require_all_read()
    else:
        inner = Fields(json.loads(source), "#")
    return rules.build(_Formats(context).read(inner, _Ends()))


def _of_structures(spec: Fields) -> dict[str, Any]:
    """The older form, in which each tag holds JSON."""
    tags = []
    for each in spec.each("structures"):
        schema = each.take("schema", dict, bool, str, default=True)
        tag = {"begin": each.take("begin", str), "end": each.take("end", str)}
        tags.append(tag | {"content": {"type": "json_schema", "json_schema": schema}})
        each.require_all_read()
    own = {"triggers": spec.take("triggers", list), "at_least_one": spec.flag("at_least_one")}
    spec.take("type", str, default="")
    spec.require_all_read()
    return {"format": {"type": "triggered_tags", "tags": tags, **own}}


class _Formats:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._readers: dict[str, Callable[[Fields, _Ends], Expression]] = {
            "const_string": lambda own, _: context.text(own.take("value", str)),
            "json_schema": self._json_schema,
            "qwen_xml_parameter": functools.partial(self._json_schema, style="qwen_xml"),
            "any_text": self._any_text,
            "regex": self._regex,
            "grammar": self._grammar,
            "token": lambda own, _: context.one_of([own.take("token", str, int)]),
            "exclude_token": self._other_token,
            "any_tokens": self._any_tokens,
            "sequence": lambda own, ends: sequence(*self._elements(own, ends)),
            "or": lambda own, ends: options(NOTHING, *self._elements(own, ends)),
            "tag": lambda own, _: self._whole(self._tag(own)),
            "triggered_tags": self._triggered_tags,
            "token_triggered_tags": self._token_triggered_tags,
            "tags_with_separator": self._tags_with_separator,
            "dispatch": self._dispatch,
            "token_dispatch": self._token_dispatch,
            "repeat": self._repeat,
        }
        for name, counts in _COUNTS.items():
            self._readers[name] = functools.partial(self._repeat, counts=counts)

    def read(self, own: Fields, ends: _Ends) -> Expression:
        checkpoint()
        kind = own.take("type", str, default="tag" if own.has("begin") else "")
        if kind not in self._readers:
            raise own.error(f"its type is {kind!r}; give one of {', '.join(self._readers)}")
        try:
            expression = self._readers[kind](own, ends)
        except PlacedError:
            raise
        except ConstraintError as error:
            raise PlacedError(f"In the structural tag at {own.place}: {error}") from None
        own.require_all_read()
        return expression

    def _elements(self, own: Fields, ends: _Ends) -> list[Expression]:
        return [self.read(each, ends) for each in own.each("elements")]

    def _json_schema(self, own: Fields, _: _Ends, style: str = "json") -> Expression:
        style, blanks = own.take("style", str, default=style), own.count("max_whitespace_cnt")
        if style != "json" and style not in STYLES:
            raise own.error(f"its style is {style!r}; give json or one of {', '.join(STYLES)}")
        schema = JsonSchema(own.take("json_schema", dict, bool, str)).replace(
            whitespace="flexible" if blanks is None else f"flexible {blanks}",
            undeclared_keys=False,
            key_order="any" if own.flag("any_order") else "strict",
            excludes=tuple(own.items("excludes", str, default=())),
        )
        if style == "json":
            return self._context.json(schema)
        return styled.arguments(schema, STYLES[style], self._context)

    def _any_text(self, own: Fields, ends: _Ends) -> Expression:
        if own.has("max_tokens"):
            raise own.error("max_tokens is not supported on text; use max_chars, or any_tokens")
        most = own.count("max_chars")
        lengths = terms.repeat(
            terms.ANY, 0, None if most is None or most > limits.REPETITION else most
        )
        excludes = own.items("excludes", str, default=())
        return terms.both(terms.without(*excludes, *ends.texts), lengths)

    def _regex(self, own: Fields, _: _Ends) -> Expression:
        return python.parse(own.take("pattern", str), re.ASCII | re.DOTALL)

    def _grammar(self, own: Fields, _: _Ends) -> Expression:
        syntax = own.take("syntax", str, default="ebnf")
        if syntax not in ("ebnf", "lark"):
            raise own.error(f"its syntax is {syntax!r}; give ebnf or lark")
        return (gbnf if syntax == "ebnf" else lark).parse(own.take("grammar", str), self._context)

    def _other_token(self, own: Fields, ends: _Ends) -> Expression:
        return self._context.other_than([*_excluded_tokens(own), *ends.tokens])

    def _any_tokens(self, own: Fields, ends: _Ends) -> Expression:
        return repetition(self._other_token(own, ends), 0, own.count("max_tokens"))

    def _repeat(
        self, own: Fields, ends: _Ends, counts: tuple[int, int | None] | None = None
    ) -> Expression:
        if counts is None:
            low, high = own.take("min", int), own.take("max", int)
            if low < 0 or (high < low and high != -1):
                raise own.error("min must be from 0 to max, and max is -1 for no limit")
            limits.require(max(low, high), "repetition", limits.REPETITION)
            counts = low, None if high == -1 else high
        return repetition(self.read(own.inner("content"), ends), *counts)

    def _tag(self, own: Fields) -> _Tag:
        if own.take("type", str, default="tag") != "tag":
            raise own.error("it must be a tag")
        begin, end = own.take("begin", str, dict), own.take("end", str, list, dict)
        if isinstance(end, dict):
            ends = _Ends(tokens=(_token(end, own),))
            ending = self._context.one_of(ends.tokens)
        else:
            texts = [end] if isinstance(end, str) else end
            if not texts or not all(isinstance(text, str) for text in texts):
                raise own.error("end must be a string, a token, or a list of one or more strings")
            ends = _Ends(texts=tuple(filter(None, texts)))
            ending = options(*map(self._context.text, texts))
        rest = sequence(self.read(own.inner("content"), ends), ending)
        own.require_all_read()
        return (
            _Tag(begin, None, rest)
            if isinstance(begin, str)
            else _Tag(None, _token(begin, own), rest)
        )

    def _whole(self, tag: _Tag) -> Expression:
        if tag.token is not None:
            return sequence(self._context.one_of([tag.token]), tag.rest)
        return sequence(self._context.text(tag.begin or ""), tag.rest)

    def _tags(self, own: Fields) -> list[_Tag]:
        return [self._tag(each) for each in own.each("tags")]

    def _with_first(
        self, own: Fields, tags: list[_Tag], free: Callable[[bool], Expression]
    ) -> Expression:
        """`free` is the tags among free text, told whether more than one may come."""
        is_required, is_single = own.flag("at_least_one"), own.flag("stop_after_first")
        if not is_required:
            return free(not is_single)
        first = options(NOTHING, *map(self._whole, tags))
        return first if is_single else sequence(first, free(True))

    def _triggered_tags(self, own: Fields, ends: _Ends) -> Expression:
        tags, triggers = self._tags(own), own.items("triggers", str)
        bodies: dict[str, list[Expression]] = {trigger: [] for trigger in triggers}
        for tag in tags:
            checkpoint(len(bodies) // 64)
            found = [trigger for trigger in bodies if (tag.begin or "").startswith(trigger)]
            if len(found) != 1:
                raise own.error(
                    f"the begin {tag.begin or tag.token!r} must be text that starts with exactly "
                    "one of the triggers"
                )
            rest = self._context.text((tag.begin or "").removeprefix(found[0]))
            bodies[found[0]].append(sequence(rest, tag.rest))
        pairs = [(trigger, options(NOTHING, *each)) for trigger, each in bodies.items()]
        excludes = [*own.items("excludes", str, default=()), *ends.texts]
        return self._with_first(
            own, tags, lambda loops: dispatch.on_text(pairs, excludes, loops, self._context)
        )

    def _token_triggered_tags(self, own: Fields, ends: _Ends) -> Expression:
        tags, triggers = self._tags(own), own.items("trigger_tokens", str, int)
        pairs = [(tag.token, tag.rest) for tag in tags if tag.token is not None]
        if len(pairs) < len(tags):
            raise own.error("the begin of each of its tags must be a token")
        excludes = [*triggers, *_excluded_tokens(own), *ends.tokens]
        return self._with_first(
            own, tags, lambda loops: dispatch.on_tokens(pairs, excludes, loops, self._context)
        )

    def _tags_with_separator(self, own: Fields, _: _Ends) -> Expression:
        tag = options(NOTHING, *map(self._whole, self._tags(own)))
        later = sequence(self._context.text(own.take("separator", str)), tag)
        more = EMPTY if own.flag("stop_after_first") or later is NOTHING else repetition(later)
        return options(sequence(tag, more), NOTHING if own.flag("at_least_one") else EMPTY)

    def _rules(self, own: Fields, ends: _Ends, *kinds: type) -> list[tuple[Any, Expression]]:
        pairs = own.items("rules", list)
        if any(len(pair) != 2 or type(pair[0]) not in kinds or pair[0] == "" for pair in pairs):
            raise own.error("each of rules must be a trigger and a format")
        return [
            (trigger, self.read(Fields(body, f"{own.place}/rules/{at}/1"), ends))
            for at, (trigger, body) in enumerate(pairs)
        ]

    def _dispatch(self, own: Fields, ends: _Ends) -> Expression:
        pairs, excludes = self._rules(own, ends, str), own.items("excludes", str, default=())
        return dispatch.on_text(pairs, excludes, own.flag("loop", True), self._context)

    def _token_dispatch(self, own: Fields, ends: _Ends) -> Expression:
        pairs = self._rules(own, ends, str, int)
        return dispatch.on_tokens(
            pairs, _excluded_tokens(own), own.flag("loop", True), self._context
        )


def _excluded_tokens(own: Fields) -> list[Reference]:
    return own.items("exclude_tokens", str, int, default=())


def _token(given: dict[str, Any], tag: Fields) -> Reference:
    own = Fields(given, tag.place)
    if own.take("type", str, default="token") != "token":
        raise own.error("a begin or an end that is an object must be a token")
    token = own.take("token", str, int)
    own.require_all_read()
    return token
