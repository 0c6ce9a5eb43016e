"""What a tuned folder says of itself, beside its adapter."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any, Literal

# They change when a key of the file changes its meaning, and when a tuned model is asked otherwise.
FORMAT = 1
PROMPT_VERSION = 1
_NEAREST_TO_CERTAIN = 1e-6

# The model writes the record as JSON, or copies the text and marks the mentions in it.
AnswerForm = Literal["json", "marks"]


@dataclass(frozen=True)
class Calibration:
    """A straight line from the log of a confidence's odds to that of being right."""

    slope: float = 1.0
    offset: float = 0.0

    def chance(self, confidence: float) -> float:
        """The chance that a value of this confidence is right."""
        return 0.5 + math.tanh((self.slope * log_odds(confidence) + self.offset) / 2) / 2


def log_odds(chance: float) -> float:
    chance = min(max(chance, _NEAREST_TO_CERTAIN), 1 - _NEAREST_TO_CERTAIN)
    return math.log(chance / (1 - chance))


@dataclass(frozen=True)
class Tuning:
    # The record's JSON Schema.
    schema: dict[str, Any] | bool
    form: AnswerForm
    calibration: Calibration = Calibration()
    # The F1 on the examples that were held out: of the model before, and of the tuned one.
    f1_before: float | None = None
    f1_after: float | None = None
    # The digest of each example's text.
    texts: tuple[str, ...] = ()
    format: int = FORMAT
    prompt_version: int = PROMPT_VERSION


def digest_of_text(text: str) -> str:
    """It is the same for texts that differ only in case and white space."""
    plain = "".join(text.casefold().split()).encode(errors="replace")
    return hashlib.blake2b(plain, digest_size=8).hexdigest()
