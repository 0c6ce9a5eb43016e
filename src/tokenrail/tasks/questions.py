"""The wording of the questions that `decide` asks: which label fits, and yes or no."""

import collections
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

from tokenrail.grammar.schema.options import Option
from tokenrail.tasks.decide import Question
from tokenrail.tasks.findings import as_json

# Pairs of a text and its right value.
Examples = Sequence[tuple[str, Any]]

# Given a longer list, a small model copies from it with little regard for the text.
_MOST_LISTED = 30
# In words.
_LONGEST_STEM = 16
_PASCAL_CASE = re.compile("(?:[A-Z][a-z]+){2,}")
# A record's prompt lists the options, and what a model makes of that with no text overstates its
# liking. Dividing all of it out turns clear answers round.
_CORRECTION_IN_A_RECORD = 0.6


def which_label(
    options: Sequence[Option],
    instructions: str,
    examples: Examples = (),
    *,
    is_text_first: bool = False,
    field: str = "label",
) -> Question:
    """A question whose values are those of the options.

    What comes first stays cached. So the text is last, unless it is to be asked many questions.
    """
    values, names = [option.value for option in options], _names_of(options)
    shown = [f"Text: {text}\nLabel: {names[values.index(value)]}" for text, value in examples]
    listing, noun = _paragraphs(_listed(options, names), *shown), as_words(field)
    # Left to begin by itself, a small model writes a sentence and no label.
    ask, beginning = f"Which {noun} fits this text best?", f'The {noun} that fits best is "'

    def worded(before: str = "", after: str = "") -> Callable[[str], str]:
        before = _paragraphs(instructions, before)
        if is_text_first:
            before, after = "", _paragraphs(before, after)
        return lambda text: _paragraphs(before, f"Text: {text}", after, ask)

    # Only the prompt can say what such labels mean.
    if examples or any(option.description or option.value is None for option in options):
        return Question(values, names, worded(before=listing), beginning)
    if len(options) > _MOST_LISTED:
        return Question(values, names, worded(), beginning, stems=_stems(names))
    # A large model does better with the list, and a small one without.
    return Question(values, names, worded(after=listing), beginning, unlisted=worded())


def yes_or_no(question: str, examples: Examples = ()) -> Question:
    """A question whose values are True and False. It may be given as a statement."""
    if "?" not in question and "？" not in question:
        question = f"{question}\nIs this true?".lstrip()
    shown = [f"Text: {text}\n{question} {'Yes' if value else 'No'}." for text, value in examples]

    def prompt_about(text: str) -> str:
        return _paragraphs(*shown, f"Text: {text}", f"{question} Answer yes or no.")

    return Question((True, False), ("yes", "no"), prompt_about)


def has_label(prompt_about: Callable[[str], str], field: str | None, label: Any) -> Question:
    """Whether one label of a set fits, as the beginning of JSON in which each label is a key."""
    keys = [_as_text(label)] if field is None else [field, _as_text(label)]
    beginning = " ".join(f"{{{as_json(key)}:" for key in keys)
    return Question((True, False), (" true", " false"), prompt_about, beginning)


def field_value(prompt_about: Callable[[str], str], field: str, values: Sequence[Any]) -> Question:
    """The value of one field, as the beginning of a record's JSON."""
    # A tokenizer joins a string's closing quote to what follows it, so that counts as its end.
    spellings = tuple(f" {as_json(value)}".removesuffix('"') for value in values)
    beginning = f"{{{as_json(field)}:"
    return Question(values, spellings, prompt_about, beginning, correction=_CORRECTION_IN_A_RECORD)


def _names_of(options: Sequence[Option]) -> tuple[str, ...]:
    """How the options are shown: as plain words, unless two would then look the same."""
    values = [option.value for option in options]
    for spell in (as_words, _as_text):
        names = tuple(map(spell, values))
        if len(set(names)) == len(names) and all(name and name == name.strip() for name in names):
            return names
    return tuple(map(as_json, values))


def _stems(names: Sequence[str]) -> tuple[str, ...]:
    """Each name's fewest first words that begin no other, or else all of it."""
    starts = [
        [name[: word.end()] for word in itertools.islice(re.finditer(r"\S+", name), _LONGEST_STEM)]
        for name in names
    ]
    counts = collections.Counter(itertools.chain(*starts))
    return tuple(
        next((start for start in own if counts[start] == 1), name)
        for name, own in zip(names, starts, strict=True)
    )


def as_words(value: Any) -> str:
    if value is None:
        return "none of these"
    text = _as_text(value)
    if _PASCAL_CASE.fullmatch(text):
        text = re.sub("(?=[A-Z])", " ", text).lower()
    return " ".join(text.replace("_", " ").split())


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def _listed(options: Sequence[Option], names: Sequence[str]) -> str:
    lines = [
        f'- "{name}": {option.description}' if option.description else f'- "{name}"'
        for option, name in zip(options, names, strict=True)
    ]
    return "\n".join(["Classify the text with one of these labels:", *lines])


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
