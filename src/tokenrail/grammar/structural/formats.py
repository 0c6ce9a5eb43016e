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
from tokenrail.grammar.structural.fields import Fields, PlacedError
from tokenrail.grammar.structural.styles import STYLES, in_style
from tokenrail.pacing import checkpoint
from tokenrail.types.constraints import JsonSchema

_COUNTS = {"optional": (0, 1), "star": (0, None), "plus": (1, None)}


class _Ends(NamedTuple):
    """The end markers of the nearest tag around a format. Free text or tokens stop at them."""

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
    """Read the older form of a structural tag, in which each tag holds JSON."""
    tags = []
    for each in spec.each("structures"):
        schema = each.take("schema", dict, bool, str, default=True)
        tag = {"begin": each.take("begin", str), "end": each.take("end", str)}
        tags.append(tag | {"content": {"type": "json_schema", "json_schema": schema}})
        each.require_all_read()
    options_given = {
        "triggers": spec.take("triggers", list),
        "at_least_one": spec.flag("at_least_one"),
    }
    spec.take("type", str, default="")
    spec.require_all_read()
    return {"format": {"type": "triggered_tags", "tags": tags, **options_given}}


class _Formats:
    """Turns each kind of format into an expression."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._readers: dict[str, Callable[[Fields, _Ends], Expression]] = {
            "const_string": lambda spec, _: context.text(spec.take("value", str)),
            "json_schema": self._json_schema,
            "qwen_xml_parameter": functools.partial(self._json_schema, style="qwen_xml"),
            "any_text": self._any_text,
            "regex": self._regex,
            "grammar": self._grammar,
            "token": lambda spec, _: context.one_of([spec.take("token", str, int)]),
            "exclude_token": self._other_token,
            "any_tokens": self._any_tokens,
            "sequence": lambda spec, ends: sequence(*self._elements(spec, ends)),
            "or": lambda spec, ends: options(NOTHING, *self._elements(spec, ends)),
            "tag": lambda spec, _: self._whole(self._tag(spec)),
            "triggered_tags": self._triggered_tags,
            "token_triggered_tags": self._token_triggered_tags,
            "tags_with_separator": self._tags_with_separator,
            "dispatch": self._dispatch,
            "token_dispatch": self._token_dispatch,
            "repeat": self._repeat,
        }
        for name, counts in _COUNTS.items():
            self._readers[name] = functools.partial(self._repeat, counts=counts)

    def read(self, spec: Fields, ends: _Ends) -> Expression:
        checkpoint()
        kind = spec.take("type", str, default="tag" if spec.has("begin") else "")
        if kind not in self._readers:
            raise spec.error(f"its type is {kind!r}; give one of {', '.join(self._readers)}")
        try:
            expression = self._readers[kind](spec, ends)
        except PlacedError:
            raise
        except ConstraintError as error:
            raise PlacedError(f"In the structural tag at {spec.place}: {error}") from None
        spec.require_all_read()
        return expression

    def _elements(self, spec: Fields, ends: _Ends) -> list[Expression]:
        return [self.read(each, ends) for each in spec.each("elements")]

    def _json_schema(self, spec: Fields, _: _Ends, style: str = "json") -> Expression:
        style, blanks = spec.take("style", str, default=style), spec.count("max_whitespace_cnt")
        if style != "json" and style not in STYLES:
            raise spec.error(f"its style is {style!r}; give json or one of {', '.join(STYLES)}")
        schema = JsonSchema(spec.take("json_schema", dict, bool, str)).replace(
            whitespace="flexible" if blanks is None else f"flexible {blanks}",
            undeclared_keys=False,
            key_order="any" if spec.flag("any_order") else "strict",
            excludes=tuple(spec.items("excludes", str, default=())),
        )
        if style == "json":
            return self._context.json(schema)
        return in_style(schema, STYLES[style], self._context)

    def _any_text(self, spec: Fields, ends: _Ends) -> Expression:
        if spec.has("max_tokens"):
            raise spec.error("max_tokens is not supported on text; use max_chars, or any_tokens")
        most = spec.count("max_chars")
        lengths = terms.repeat(
            terms.ANY, 0, None if most is None or most > limits.REPETITION else most
        )
        excludes = spec.items("excludes", str, default=())
        return terms.both(terms.without(*excludes, *ends.texts), lengths)

    def _regex(self, spec: Fields, _: _Ends) -> Expression:
        return python.parse(spec.take("pattern", str), re.ASCII | re.DOTALL)

    def _grammar(self, spec: Fields, _: _Ends) -> Expression:
        syntax = spec.take("syntax", str, default="ebnf")
        if syntax not in ("ebnf", "lark"):
            raise spec.error(f"its syntax is {syntax!r}; give ebnf or lark")
        return (gbnf if syntax == "ebnf" else lark).parse(spec.take("grammar", str), self._context)

    def _other_token(self, spec: Fields, ends: _Ends) -> Expression:
        return self._context.other_than([*_excluded_tokens(spec), *ends.tokens])

    def _any_tokens(self, spec: Fields, ends: _Ends) -> Expression:
        return repetition(self._other_token(spec, ends), 0, spec.count("max_tokens"))

    def _repeat(
        self, spec: Fields, ends: _Ends, counts: tuple[int, int | None] | None = None
    ) -> Expression:
        if counts is None:
            low, high = spec.take("min", int), spec.take("max", int)
            if low < 0 or (high < low and high != -1):
                raise spec.error("min must be from 0 to max, and max is -1 for no limit")
            limits.require(max(low, high), "repetition", limits.REPETITION)
            counts = low, None if high == -1 else high
        return repetition(self.read(spec.inner("content"), ends), *counts)

    def _tag(self, spec: Fields) -> _Tag:
        if spec.take("type", str, default="tag") != "tag":
            raise spec.error("it must be a tag")
        begin, end = spec.take("begin", str, dict), spec.take("end", str, list, dict)
        if isinstance(end, dict):
            ends = _Ends(tokens=(_token(end, spec),))
            ending = self._context.one_of(ends.tokens)
        else:
            texts = [end] if isinstance(end, str) else end
            if not texts or not all(isinstance(text, str) for text in texts):
                raise spec.error("end must be a string, a token, or a list of one or more strings")
            ends = _Ends(texts=tuple(filter(None, texts)))
            ending = options(*map(self._context.text, texts))
        rest = sequence(self.read(spec.inner("content"), ends), ending)
        spec.require_all_read()
        return (
            _Tag(begin, None, rest)
            if isinstance(begin, str)
            else _Tag(None, _token(begin, spec), rest)
        )

    def _whole(self, tag: _Tag) -> Expression:
        if tag.token is not None:
            return sequence(self._context.one_of([tag.token]), tag.rest)
        return sequence(self._context.text(tag.begin or ""), tag.rest)

    def _tags(self, spec: Fields) -> list[_Tag]:
        return [self._tag(each) for each in spec.each("tags")]

    def _with_first(
        self, spec: Fields, tags: list[_Tag], free: Callable[[bool], Expression]
    ) -> Expression:
        """Tags among free text, under `at_least_one` and `stop_after_first`.

        `free` makes that text, and is told whether more than one tag may come.
        """
        is_required, is_single = spec.flag("at_least_one"), spec.flag("stop_after_first")
        if not is_required:
            return free(not is_single)
        first = options(NOTHING, *map(self._whole, tags))
        return first if is_single else sequence(first, free(True))

    def _triggered_tags(self, spec: Fields, ends: _Ends) -> Expression:
        tags, triggers = self._tags(spec), spec.items("triggers", str)
        bodies: dict[str, list[Expression]] = {trigger: [] for trigger in triggers}
        for tag in tags:
            checkpoint(len(bodies) // 64)
            found = [trigger for trigger in bodies if (tag.begin or "").startswith(trigger)]
            if len(found) != 1:
                raise spec.error(
                    f"the begin {tag.begin or tag.token!r} must be text that starts with exactly "
                    "one of the triggers"
                )
            rest = self._context.text((tag.begin or "").removeprefix(found[0]))
            bodies[found[0]].append(sequence(rest, tag.rest))
        pairs = [(trigger, options(NOTHING, *each)) for trigger, each in bodies.items()]
        excludes = [*spec.items("excludes", str, default=()), *ends.texts]
        return self._with_first(
            spec, tags, lambda loops: dispatch.on_text(pairs, excludes, loops, self._context)
        )

    def _token_triggered_tags(self, spec: Fields, ends: _Ends) -> Expression:
        tags, triggers = self._tags(spec), spec.items("trigger_tokens", str, int)
        pairs = [(tag.token, tag.rest) for tag in tags if tag.token is not None]
        if len(pairs) < len(tags):
            raise spec.error("the begin of each of its tags must be a token")
        excludes = [*triggers, *_excluded_tokens(spec), *ends.tokens]
        return self._with_first(
            spec, tags, lambda loops: dispatch.on_tokens(pairs, excludes, loops, self._context)
        )

    def _tags_with_separator(self, spec: Fields, _: _Ends) -> Expression:
        tag = options(NOTHING, *map(self._whole, self._tags(spec)))
        later = sequence(self._context.text(spec.take("separator", str)), tag)
        more = EMPTY if spec.flag("stop_after_first") or later is NOTHING else repetition(later)
        return options(sequence(tag, more), NOTHING if spec.flag("at_least_one") else EMPTY)

    def _rules(self, spec: Fields, ends: _Ends, *kinds: type) -> list[tuple[Any, Expression]]:
        pairs = spec.items("rules", list)
        if any(len(pair) != 2 or type(pair[0]) not in kinds or pair[0] == "" for pair in pairs):
            raise spec.error("each of rules must be a trigger and a format")
        return [
            (trigger, self.read(Fields(body, f"{spec.place}/rules/{at}/1"), ends))
            for at, (trigger, body) in enumerate(pairs)
        ]

    def _dispatch(self, spec: Fields, ends: _Ends) -> Expression:
        pairs, excludes = self._rules(spec, ends, str), spec.items("excludes", str, default=())
        return dispatch.on_text(pairs, excludes, spec.flag("loop", True), self._context)

    def _token_dispatch(self, spec: Fields, ends: _Ends) -> Expression:
        pairs = self._rules(spec, ends, str, int)
        return dispatch.on_tokens(
            pairs, _excluded_tokens(spec), spec.flag("loop", True), self._context
        )


def _excluded_tokens(spec: Fields) -> list[Reference]:
    return spec.items("exclude_tokens", str, int, default=())


def _token(given: dict[str, Any], tag: Fields) -> Reference:
    spec = Fields(given, tag.place)
    if spec.take("type", str, default="token") != "token":
        raise spec.error("a begin or an end that is an object must be a token")
    token = spec.take("token", str, int)
    spec.require_all_read()
    return token
