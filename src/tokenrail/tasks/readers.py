"""Choose how a text is asked about: with a few examples, with the likest of many, or as tuned."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

from tokenrail.grammar.schema.options import default_of
from tokenrail.models.base import Abilities
from tokenrail.pacing import cached_property
from tokenrail.tasks.driver import Task
from tokenrail.tasks.examples import Example
from tokenrail.tasks.extract_choices import Choices, choices_in
from tokenrail.tasks.extract_prompt import ExtractPrompt
from tokenrail.tasks.many_examples import FEW_EXAMPLES, as_shown, picked
from tokenrail.tasks.neighbours import Neighbours, likest_first
from tokenrail.tasks.parts import part_size
from tokenrail.tasks.record import RecordReader, top_fields
from tokenrail.tasks.tuned import TunedReader, is_tuned_for, tuning_warning
from tokenrail.tasks.votes import Voters, Votes, voters_of
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.sampling import SamplingParams
from tokenrail.types.tuning import Tuning

# The examples that are picked for a text may have so many bytes for each byte of a part, and for
# each token of the context.
_ROOM_FOR_EXAMPLES = 1.5


class Readers:
    """The readers of one call."""

    def __init__(
        self,
        schema: JsonSchema,
        examples: list[Example],
        instructions: str | None,
        params: SamplingParams,
        template_options: Any,
    ) -> None:
        self._schema, self._instructions = schema, instructions
        self._params, self._template_options = params, template_options
        self._examples, self._fields = as_shown(schema, examples), top_fields(schema)
        # Texts are compared whole, although a prompt may show only excerpts.
        self._whole = examples
        self._has_many = len(examples) > FEW_EXAMPLES
        # With many examples, each text has a prompt of its own in place of this one.
        self.prompt = ExtractPrompt(schema, [] if self._has_many else self._examples, instructions)
        self._choices = self._choices_for(self.prompt, None)
        self._usual = RecordReader(schema, self.prompt, self._choices, instructions)
        self._tuned: tuple[Tuning, TunedReader | None] | None = None

    def for_text(self, abilities: Abilities, text: str) -> RecordReader | TunedReader:
        if tuned := self._tuned_reader(abilities):
            return tuned
        if not self._has_many:
            return self._usual
        room = int(min(part_size(abilities), abilities.context or math.inf) * _ROOM_FOR_EXAMPLES)
        votes = {name: voters.votes_on(text) for name, voters in self._voters.items()}
        if "" in votes:
            examples = picked(self._examples, votes[""].nearest, room)
        else:
            examples = picked(self._examples, likest_first(self._index.likeness_to(text)), room)
        prompt = ExtractPrompt(self._schema, examples, self._instructions)
        choices = self._choices_for(prompt, votes)
        return RecordReader(self._schema, prompt, choices, self._instructions)

    def has_priors(self, abilities: Abilities) -> bool:
        """Whether the texts have choices whose priors they can share."""
        return bool(self._choices.names) and not (self._has_many or self._tuned_reader(abilities))

    def measure_priors(self, abilities: Abilities, lengths: Iterable[int] = ()) -> Task[None]:
        """Ask the model once for what texts of these lengths would each have to. With none, any."""
        if self.has_priors(abilities):
            yield from self._choices.measure_priors(abilities, lengths)

    def _tuned_reader(self, abilities: Abilities) -> TunedReader | None:
        """None unless the model was tuned for this record."""
        if (tuning := abilities.tuning) is None:
            return None
        if self._tuned is None or self._tuned[0] is not tuning:
            is_told = bool(self._examples or self._instructions)
            if warning := tuning_warning(tuning, self._schema, is_told):
                warnings.warn(warning, stacklevel=1)
            is_own = is_tuned_for(tuning, self._schema)
            self._tuned = tuning, TunedReader(self._schema, tuning) if is_own else None
        return self._tuned[1]

    def _choices_for(self, prompt: ExtractPrompt, votes: dict[str, Votes] | None) -> Choices:
        options = self._instructions, self._params, self._template_options
        return Choices(self._schema, self._fields, prompt, *options, votes)

    @cached_property
    def _index(self) -> Neighbours:
        return Neighbours([text for text, _ in self._whole])

    @cached_property
    def _voters(self) -> dict[str, Voters]:
        """For each choice that is to be scored, by its field's name."""
        voters, defaults = {}, {field.name: default_of(field.node) for field in self._fields}
        for name, options in choices_in(self._schema).items():
            if name not in self._choices.names:
                continue
            labelled = tuple(
                (text, record.get(name, defaults[name]) if name else record)
                for text, record in self._whole
            )
            # A class may take an example's value in another spelling, such as "1" for 1.
            values = [option.value for option in options]
            if all(value in values for _, value in labelled):
                voters[name] = voters_of(tuple(options), labelled)
        return voters
