"""How sure a model was of each field, from the logprobs of a text that it wrote elsewhere.

Most servers report the model's own logprobs, and not what a mask left of them. So the text is
parsed again here, to see which tokens were forced and which of the likeliest others were allowed.
"""

import dataclasses
import json
import math
from collections.abc import Iterator

from tokenrail.cursor.outline import Outline
from tokenrail.grammar.core.lexemes import BLANKS
from tokenrail.grammar.core.machine import Position
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.recognizer import recognizer_of
from tokenrail.grammar.verdict import spans_in
from tokenrail.models.remote.judge import Question
from tokenrail.models.remote.written import Token, Written
from tokenrail.types.constraints import Constraint, JsonSchema
from tokenrail.types.results import FieldReport, Logprob

# Another token that is less likely than the written one by this many nats changes no figure.
_NEGLIGIBLE = 6.0


def field_reports(
    schema: JsonSchema, source: Source | None, text: str, tokens: list[Token]
) -> dict[str, FieldReport]:
    """A report on each value of a valid `text`. `tokens` spell it, or there are none."""
    document = text.encode()
    outline = Outline(document)
    logprobs = dict.fromkeys(outline.values, 0.0 if tokens else math.nan)
    offset = 0
    for token, entry in zip(tokens, _entries(schema, source, tokens), strict=True):
        place = offset + len(token.data) - len(token.data.lstrip(BLANKS))
        offset += len(token.data)
        if not entry.forced:
            value = outline.owner_of(place)
            # As for a local model, what the constraint took from a value counts half.
            is_inside = value.start <= place < value.end and not value.is_container
            halfway = (entry.logprob + entry.constrained_logprob) / 2
            logprobs[value] += halfway if is_inside else entry.constrained_logprob
    for value in reversed(outline.values):
        logprobs[value] += sum(logprobs[child] for child in value.children)
    spans = spans_in(schema, json.loads(text), source) if source else {}
    return {
        value.pointer: FieldReport(
            None if math.isnan(logprobs[value]) else math.exp(logprobs[value]),
            spans.get(value.pointer),
            spans=source.mentions(spans[value.pointer])
            if source and value.pointer in spans
            else (),
        )
        for value in outline.values
        # The record as a whole is no field.
        if value.path or value.mark != b"{"
    }


def token_logprobs(question: Question, written: Written, is_valid: bool) -> list[Logprob]:
    """An entry for each token, with as many alternatives as were asked for.

    `constrained_logprob` is estimated where the tokens are a valid answer and then its end.
    """
    tokens, constraint = written.tokens, question.rules.constraint
    entries = [_unmasked(token) for token in tokens]
    spelling = written.tokens_of_text()
    if constraint and is_valid and spelling and spelling == list(tokens[: len(spelling)]):
        # A stop token adds nothing to the text, whatever its name.
        ends = [
            end._replace(data=b"", top=tuple(each for each in end.top if each.data != end.data))
            for end in tokens[len(spelling) :]
        ]
        entries = _entries(constraint, question.source, spelling + ends)
    count = question.query.sampling.logprobs
    tops = (sorted(token.top, key=lambda other: -other.logprob)[:count] for token in tokens)
    return [
        dataclasses.replace(entry, top=tuple(map(_unmasked, top)))
        for entry, top in zip(entries, tops, strict=True)
    ]


def _unmasked(token: Token) -> Logprob:
    return Logprob(token.id, token.logprob, token.logprob)


def _entries(constraint: Constraint, source: Source | None, tokens: list[Token]) -> list[Logprob]:
    """The tokens under a constraint. JSON that lacks the schema's own layout is read under any."""
    if not tokens:
        return []
    layouts = [constraint]
    if isinstance(constraint, JsonSchema):
        layouts.append(constraint.replace(whitespace="flexible", key_order="any"))
    for laid_out in layouts:
        entries = list(masked_logprobs(recognizer_of(laid_out, source).start, tokens))
        if len(entries) == len(tokens):
            return entries
    return list(map(_unmasked, tokens))


def masked_logprobs(position: Position, tokens: list[Token]) -> Iterator[Logprob]:
    """Each token's logprobs under a constraint, for as long as the tokens obey it."""
    text = bytearray()
    for token in tokens:
        share, is_forced = _log_of_allowed_share(position, text, token), bool(token.data)
        for byte in token.data:
            is_forced &= position.next_bytes == 1 << byte and not position.is_final
            if (following := position.after(bytes([byte]), text)) is None:
                return
            position = following
        yield Logprob(token.id, token.logprob, min(token.logprob - share, 0.0), forced=is_forced)


def _log_of_allowed_share(position: Position, text: bytearray, token: Token) -> float:
    """Of the mass at a token's place. What is not listed is taken to be split as the rest is."""
    # llama.cpp joins the tokens of one character, and lists the alternatives to the last alone.
    is_joined = any(other.id == token.id >= 0 and other.data != token.data for other in token.top)
    if is_joined or not math.isfinite(token.logprob):
        return 0.0
    others = [
        other
        for other in token.top
        if other.data not in (token.data, b"") and other.logprob > token.logprob - _NEGLIGIBLE
    ]
    allowed = [each for each in others if position.after(each.data, text.copy())]
    return _log_of_sum([token, *allowed]) - _log_of_sum([token, *others])


def _log_of_sum(tokens: list[Token]) -> float:
    best = max(token.logprob for token in tokens)
    return best + math.log(sum(math.exp(token.logprob - best) for token in tokens))
