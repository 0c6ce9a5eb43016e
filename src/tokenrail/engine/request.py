"""A request that has been checked and compiled, and can no longer fail for being malformed."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenrail.cursor.compiler import CompiledConstraint
from tokenrail.cursor.jump import Jumper
from tokenrail.grammar.masks.vocabulary import Vocabulary
from tokenrail.grammar.recognizer import Recognizer
from tokenrail.grammar.reply import Reply
from tokenrail.types.sampling import SamplingParams


@dataclass(frozen=True)
class Rails:
    """What keeps a request's outputs to their constraint."""

    recognizer: Recognizer
    compiled: CompiledConstraint
    vocabulary: Vocabulary
    # None turns jump-forward off.
    jumper: Jumper | None


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    token_bytes: Sequence[bytes | None]
    stop_ids: frozenset[int]
    reply: Reply
    rails: Rails | None = None
    # The prompt's last token, if it was taken off for the output to write again.
    healed: tuple[int, ...] = ()
    # Tokens to score in place of drawing any.
    script: tuple[int, ...] = ()

    @property
    def given_prompt(self) -> list[int]:
        return [*self.prompt, *self.healed]

    @property
    def healed_size(self) -> int:
        """How many of the output's first bytes are the prompt's. They are ASCII."""
        return sum(len(self.token_bytes[token] or b"") for token in self.healed)
