"""What the engine asks of a drafter.

A guess stands only if the target's own draw, with its own random number, is the same token. So
speculation changes no output.
"""

from collections.abc import Hashable
from typing import NamedTuple

from tokenrail.sampling.draws import DrawRow


class Question(NamedTuple):
    """Which token will be drawn for `row`? `likely` is the constraint's own guess, if it has
    one."""

    sequence: Hashable
    row: DrawRow
    likely: int | None


class Drafter:
    def __init__(self, most_guesses: int, most_sequences: int, longest: int) -> None:
        self.most_guesses, self.most_sequences, self.longest = most_guesses, most_sequences, longest

    def guess(self, questions: list[Question]) -> list[int | None]:
        """For each question a token that its mask allows, or None."""
        return [question.likely for question in questions]

    def forget(self, sequence: Hashable) -> None:
        """The sequence has ended."""

    def forget_prefixes(self) -> None:
        """The weights have changed."""

    def catch_up_with_model(self) -> None:
        """No sequence is under way, and the owner of a draft model may have changed it."""

    def reset(self) -> None:
        """Forget every sequence and prefix, whatever state a failure has left them in."""
