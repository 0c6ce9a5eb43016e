"""Ask the model what a mention is, from the words around it alone.

Asked for a field that a text lacks, a small model points at any number. But asked what "Kaution:
900 €" gives, it finds "deposit" far likelier than it does for a bare number, and "rent" hardly so.
"""

import dataclasses
from collections.abc import Sequence

import regex

from tokenrail.mentions.mention import Kind, Mention
from tokenrail.tasks.classify import scores_in
from tokenrail.tasks.driver import Task
from tokenrail.tasks.findings import Place
from tokenrail.tasks.pointed_fields import PointedField
from tokenrail.types.query import Query, Scoring
from tokenrail.types.results import Span

_EXAMPLES = [
    ("The ticket costs $45.", "$45", "ticket price"),
    ("Geburtstag: 03.04.1988", "03.04.1988", "date of birth"),
    ("Le pont mesure 320 m de long.", "320", "length of the bridge in metres"),
    ("Seat: 14", "14", "seat number"),
    ("La tienda cerró el 5 de enero de 2011.", "5 de enero de 2011", "closing date of the shop"),
    ("Der Roman hat 412 Seiten.", "412", "number of pages"),
]
# A mention of each kind that has no words around it.
_BARE: dict[Kind, str] = {
    "number": "12",
    "date": "3 May 2014",
    "time": "14:30",
    "datetime": "3 May 2014 14:30",
}
# Words that even a bare mention calls up, such as "date", must still be able to gain. In the log.
_GREATEST_PRIOR = -6.0
# How much a field's name counts. The rest is for its description.
_SHARE_OF_NAME = 0.7
_WORDS_OF_NAME = regex.compile(r"\p{Lu}+(?!\p{Ll})|\p{Lu}?[^\W\p{Lu}_]+")
_OPENING_WORDS = regex.compile(r"[^\s.,;:(]+(?: [^\s.,;:(]+){0,11}")
# How many characters before and after a mention may be shown with it.
_BEFORE, _AFTER = 100, 60
_BOUNDARY = regex.compile(r"\n|[。！？]|[.!?](?=\s+[^\p{Ll}\d\s]|\s*\Z)")
_WORD = regex.compile(r"\p{L}{3}|[\p{Han}\p{Hangul}]")


def _question(context: str, words: str) -> str:
    return f'Text: {context}\n"{words}" is the'


_PROMPT = "\n\n".join(
    ["Say in English what each value is."]
    + [f"{_question(context, words)} {answer}." for context, words, answer in _EXAMPLES]
)


class Namer:
    """Finds how well mentions fit the fields of one group."""

    def __init__(self, fields: Sequence[PointedField]) -> None:
        self._labels = {field: _labels_of(field) for field in fields}
        # For each kind of mention, the log of each label's likelihood where the mention is bare.
        self._priors: dict[Kind, dict[str, float]] = {}

    def fits(
        self, place: Place, asked: dict[Mention, list[PointedField]]
    ) -> Task[dict[tuple[Mention, PointedField], float]]:
        """How much likelier each mention's context makes each field's words, in the log."""
        kinds = sorted({mention.kind for mention in asked} - self._priors.keys())
        questions = [(_question(_BARE[kind], _BARE[kind]), list(self._labels)) for kind in kinds]
        for mention, fields in asked.items():
            words = " ".join(place.source[slice(*mention.span)].split())
            questions.append((_question(context_of(place.source, mention.span), words), fields))
        goals = [(question, self._goal(fields)) for question, fields in questions]
        results = yield [_query(place, question, goal) for question, goal in goals]
        scores = [
            dict(zip(goal.labels, scores_in(result), strict=True))
            for (_, goal), result in zip(goals, results, strict=True)
        ]
        self._priors |= zip(kinds, scores, strict=False)
        return {
            (mention, field): sum(
                share * (own[label] - min(self._priors[mention.kind][label], _GREATEST_PRIOR))
                for label, share in self._labels[field]
            )
            for (mention, fields), own in zip(asked.items(), scores[len(kinds) :], strict=True)
            for field in fields
        }

    def _goal(self, fields: list[PointedField]) -> Scoring:
        labels = (label for field in fields for label, _ in self._labels[field])
        return Scoring(tuple(dict.fromkeys(labels)), is_whole_answer=False)


def _labels_of(field: PointedField) -> list[tuple[str, float]]:
    """The field's name and the start of its description, as words, each with its share."""
    name = " ".join(_WORDS_OF_NAME.findall(field.name)).lower() or "value"
    opening = _OPENING_WORDS.search(field.description)
    described = regex.sub(r"^(?:The|An?) ", "", opening[0]) if opening else name
    described = described if described[:2].isupper() else described[0].lower() + described[1:]
    return [(f" {name}", _SHARE_OF_NAME), (f" {described}", 1 - _SHARE_OF_NAME)]


def _query(place: Place, question: str, goal: Scoring) -> Query:
    # The question begins the answer, so that the prompt is the same for all and stays cached.
    prompt = [{"role": "user", "content": _PROMPT}]
    return dataclasses.replace(place.asking(goal, question), prompt=prompt, least_room=0)


def context_of(text: str, span: Span) -> str:
    """The mention's line or sentence. If that has no word, as in a form, the label above it too."""
    low, high = max(span[0] - _BEFORE, 0), min(span[1] + _AFTER, len(text))
    closing = _BOUNDARY.search(text, span[1], high)
    end = closing.start() if closing else high
    boundaries = _BOUNDARY.finditer(text, low, span[1])
    starts = [each.end() for each in boundaries if each.end() <= span[0]]
    for start in [*reversed(starts), low]:
        # A line that ends with a value of its own is no label.
        follows_value = text[low:start].rstrip()[-1:].isdecimal()
        if follows_value or _WORD.search(f"{text[start : span[0]]} {text[span[1] : end]}"):
            break
    return " ".join(text[start:end].split())
