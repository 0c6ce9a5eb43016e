"""Check the examples of `tune`, hold some out, and turn them into training sequences."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenrail.errors import PromptTooLong, RequestError, TokenrailError
from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.schema.spans import quotes_of
from tokenrail.grammar.schema.validator import pointer_of
from tokenrail.models.local.model import LocalModel
from tokenrail.tasks.example_quotes import misquote_warning
from tokenrail.tasks.examples import Example
from tokenrail.tasks.parts import SHORTEST_SPLIT, part_size
from tokenrail.tuning.answers import Answers
from tokenrail.tuning.sequences import TrainingSequence, sequence_of
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.tuning import Tuning, digest_of_text

_FEWEST_EXAMPLES = 10
_HELD_OUT, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 0.15, 3, 150
_MOST_NAMED = 10


class Split(NamedTuple):
    """The examples' indices."""

    trained: list[int]
    held_out: list[int]


def usable(schema: JsonSchema, examples: Sequence[Example]) -> list[int]:
    """The indices of the examples to learn from. A mistake in one raises, and names it."""
    root, faults, cut = root_of(schema), [], []
    for index, (text, record) in enumerate(examples):
        if not text.strip():
            faults.append(f"Example {index + 1} has an empty text.")
        elif misquote_warning(schema, text, record, index + 1):
            bare = "".join(text.split())
            absent = [
                f"Example {index + 1} has {quote!r:.80} at {pointer_of(path)}, which is not in "
                f"its text ({text!r:.40})."
                for path, quote in quotes_of(root, record).items()
                if not quote.strip() or "".join(quote.split()) not in bare
            ]
            faults += absent
            cut += [] if absent else [index]
    if faults:
        more = f" There are {len(faults) - _MOST_NAMED:,} more." if faults[_MOST_NAMED:] else ""
        raise RequestError(f"{' '.join(faults[:_MOST_NAMED])}{more} Correct or remove each.")
    if cut:
        warnings.warn(
            "These examples are left out, as a quote of each starts or ends within a word, where "
            f"the model could not write it: {', '.join(str(index + 1) for index in cut):.500}.",
            stacklevel=1,
        )
    return sorted(set(range(len(examples))) - set(cut))


def split(examples: Sequence[Example], indices: list[int]) -> Split:
    """Hold out by the texts' digests: copies stay together, and more examples move few of them."""
    digests = {index: digest_of_text(examples[index][0]) for index in indices}
    if len(distinct := sorted(set(digests.values()))) < _FEWEST_EXAMPLES:
        raise RequestError(
            f"tune needs at least {_FEWEST_EXAMPLES} different texts, and has {len(distinct)}. "
            "Give so few to extract as examples, or label more."
        )
    count = min(max(round(_HELD_OUT * len(distinct)), _FEWEST_HELD_OUT), _MOST_HELD_OUT)
    held_out = set(distinct[:count])
    return Split(
        [index for index in indices if digests[index] not in held_out],
        [index for index in indices if digests[index] in held_out],
    )


def sequences_of(
    model: LocalModel, schema: JsonSchema, tuning: Tuning, examples: dict[int, Example]
) -> list[TrainingSequence]:
    """The sequences of some examples, by their indices. One that offers no choice is left out."""
    answers, sequences = Answers(schema, tuning, model.abilities), []
    for index, (text, record) in examples.items():
        try:
            sequences += _of_example(model, answers, text, record)
        except TokenrailError as error:
            raise RequestError(
                f"Example {index + 1} ({text!r:.40}) cannot be learnt: {str(error).rstrip('.')}. "
                "Correct or remove it."
            ) from None
    if not (sequences := [sequence for sequence in sequences if sequence.masks]):
        raise RequestError("The record leaves the model no choice, so there is nothing to tune.")
    return sequences


def _of_example(
    model: LocalModel, answers: Answers, text: str, record: Any
) -> list[TrainingSequence]:
    """As in `extract`, a text that proves too long is split into ever smaller parts."""
    size = None
    while True:
        try:
            return [sequence_of(model, *each) for each in answers.to(text, record, size)]
        except PromptTooLong:
            size = size // 2 if size else part_size(model.abilities)
            if size < SHORTEST_SPLIT:
                raise
