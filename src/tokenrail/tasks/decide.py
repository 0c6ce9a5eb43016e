"""Give a text one of some labels, with a prompt of tokenrail's own."""

import itertools

from tokenrail.tasks.classify import corrected, shares_of
from tokenrail.tasks.driver import Call, Task, only
from tokenrail.tasks.inputs import without_thinking
from tokenrail.types.constraints import Choice
from tokenrail.types.query import Query, Scoring

_NO_CONTENT = "N/A"


class Decision:
    """What is the same for all the texts of one call."""

    def __init__(
        self, labels: Choice, examples: list[tuple[str, str]], instructions: str | None
    ) -> None:
        self._labels, self._examples, self._instructions = labels, examples, instructions
        self._prior: dict[str, float] | None = None

    def measure_prior(self) -> Call[None]:
        """Find the model's liking of each label, which is divided out from then on."""
        self._prior = yield from only(shares_of(self._query(_NO_CONTENT)))

    def task(self, text: str) -> Task[dict[str, float]]:
        """Each label's probability."""
        shares = yield from shares_of(self._query(text))
        return corrected(shares, self._prior) if self._prior else shares

    def _query(self, text: str) -> Query:
        # A small model answers better when the question follows the text.
        labels = ", ".join(self._labels.values)
        ask = f"Which label fits this text best: {labels}? Answer with the label alone."
        turns = []
        for document, label in [*self._examples, (text, "")]:
            turns += [f"Text: {document}\n\n{ask}", label]
        turns[0] = "\n\n".join(filter(None, [self._instructions, turns[0]]))
        roles = itertools.cycle(["user", "assistant"])
        return Query(
            [{"role": next(roles), "content": turn} for turn in turns[:-1]],
            is_chat=True,
            chat_template_kwargs=without_thinking(None),
            is_from_task=True,
            goal=Scoring(self._labels.values),
        )
