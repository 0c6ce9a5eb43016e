"""What the engine asks of a drafter.

A guess stands only if the target's own draw, with its own random number, is the same token. So
speculation changes no output.
"""

from collections.abc import Hashable
from typing import NamedTuple

from tokenrail.sampling.draws import DrawRow


class Question(NamedTuple):
    """Asks which token will be drawn for `row`. `likely` is the constraint's guess, if any."""

    sequence: Hashable
    row: DrawRow
    likely: int | None


class Drafter:
    """Guesses the next tokens. This one only passes on the constraint's own guesses."""

    def __init__(self, most_guesses: int, most_sequences: int, longest: int) -> None:
        self.most_guesses, self.most_sequences, self.longest = most_guesses, most_sequences, longest

    def guess(self, questions: list[Question]) -> list[int | None]:
        """Answer each question with a token that its mask allows, or None."""
        return [question.likely for question in questions]

    def forget(self, sequence: Hashable) -> None:
        """Drop what is kept for a sequence that has ended."""

    def forget_prefixes(self) -> None:
        """Drop the cached prefixes, as the weights may have changed."""

    def catch_up_with_model(self) -> None:
        """Take in what the owner of a draft model has changed. No sequence may be under way."""

    def reset(self) -> None:
        """Forget every sequence and prefix, whatever state a failure has left them in."""
