"""The prompt that has a model mark the mentions in a passage. All but its end is cached."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tokenrail.grammar.quotes import Source
from tokenrail.models.marking import Copy
from tokenrail.tasks.findings import overlaps
from tokenrail.tasks.splitting import size_of, split
from tokenrail.types.results import Span

# The label of a name that no field asks for.
OTHER = "other"
_TASK = "Copy the text, and mark every mention of these types as [mention](type)."
# Of the caller's examples, passages of this size are shown, up to so many bytes in all.
_PASSAGE, _MOST_SHOWN = 500, 3000
# With fewer mentions in the examples than this, a small model would mark nothing.
_FEWEST_SHOWN = 4
# Names need not be marked if the examples have this many, and leave most of them out.
_ENOUGH_NAMES = 4

# Some types with their descriptions, and a text as it is marked for them.
_DEMONSTRATIONS = [
    (
        {"employee": "Name of an employee", "company": "Name of a company", "product": "A product"},
        "[Marta Okafor](employee) left [Siemens Energy](company) in [March](other) for the [Bank "
        "of New Zealand](company), where she and [Li Wei](employee) built [PayLink 2](product).",
    ),
    (
        {"ingredient": "An ingredient", "dish": "Name of a dish", "tool": "Kitchen tool"},
        "For a quick [mushroom risotto](dish), fry the [rice](ingredient) with [olive oil]"
        "(ingredient) until it smells sweet, and then leave it to stand for a while.",
    ),
    (
        {"animal": "Kind of animal", "river": "Name of a river"},
        "honestly I can't wait for the weekend",
    ),
    (
        {"film": "Title of a film", "actor": "Name of an actor", "prize": "Name of a prize"},
        "The [German](other) drama [The Lives of Others](film), with [Ulrich Mühe](actor), won the "
        "[2006 European Film Award for Best Film](prize) ([EFA](prize)) later that year.",
    ),
]


class Example(NamedTuple):
    """A text, and each label's values in it."""

    text: str
    values: dict[str, list[str]]


class _Passage(NamedTuple):
    copy: Copy
    mentions: list[tuple[Span, str]]


class MarkingPrompt:
    """The types and examples stand in the answer, whose pattern a small model then goes on with.

    `types` has each label's description.
    """

    def __init__(self, types: dict[str, str], examples: list[Example], instructions: str) -> None:
        passages = _chosen(examples)
        self.marks_names = _are_names_marked(passages)
        self.labels = tuple(dict.fromkeys([*types, OTHER]))
        self.message = "\n\n".join(
            filter(None, [f'{_TASK} Any other name has the type "{OTHER}".', instructions])
        )
        parts = []
        if sum(len(passage.mentions) for passage in passages) < _FEWEST_SHOWN:
            for theirs, marked in _DEMONSTRATIONS:
                parts += [_listed(theirs), _question(Copy.unmarked(marked)) + marked]
        parts.append(_listed(types))
        parts += [_question(copy.marked()) + copy.marked(mentions) for copy, mentions in passages]
        self._prefix = "\n\n".join(parts)

    def beginning(self, passage: str) -> str:
        """The answer, up to the place of the passage's marked copy."""
        return f"{self._prefix}\n\n{_question(Copy(passage).marked())}"


def _listed(types: dict[str, str]) -> str:
    lines = [f"- {label}: {text}" if text else f"- {label}" for label, text in types.items()]
    return "\n".join(["Types:", *lines])


def _question(text: str) -> str:
    return f"Text: {text}\nMarked:\n"


def _chosen(examples: list[Example]) -> list[_Passage]:
    """The passages to show: each example's fullest in turn, and then the fullest of all last."""
    each = [sorted(_passages(example), key=lambda p: -len(p.mentions)) for example in examples]
    chosen, size = [], 0
    for passage in filter(None, itertools.chain(*itertools.zip_longest(*each))):
        size += size_of(passage.copy.marked())
        if size > _MOST_SHOWN:
            break
        chosen.append(passage)
    return sorted(chosen, key=lambda passage: bool(passage.mentions))


def _passages(example: Example) -> Iterator[_Passage]:
    for start, end in split(example.text, _PASSAGE, 0):
        if (text := example.text[start:end]).strip():
            yield _Passage(Copy(text), mentions_of(Example(text, example.values)))


def mentions_of(example: Example) -> list[tuple[Span, str]]:
    """Each mention of a value, with its label. Where two overlap, the longer value has it."""
    pairs = [(value, label) for label, values in example.values.items() for value in values]
    source = Source.of(example.text)
    mentions: list[tuple[Span, str]] = []
    for value, label in sorted(pairs, key=lambda pair: -len(pair[0])):
        for span in source.spans(value):
            if not any(overlaps(span, taken) for taken, _ in mentions):
                mentions.append((span, label))
    return mentions


def _are_names_marked(passages: list[_Passage]) -> bool:
    marked = [
        any(overlaps(unit, span) for span, _ in mentions)
        for copy, mentions in passages
        for index, unit in enumerate(copy.units)
        if index in copy.names
    ]
    return len(marked) < _ENOUGH_NAMES or 2 * sum(marked) >= len(marked)
