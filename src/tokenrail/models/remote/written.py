"""What a model wrote, before it is judged."""

import dataclasses
import itertools
import math
import numbers
import re
from dataclasses import dataclass
from typing import NamedTuple, Self

from tokenrail.chat.family import THINK_MARKERS
from tokenrail.reply import Reply
from tokenrail.types.reply_format import ReplyFormat

# The id of a token whose server gives none.
UNKNOWN_ID = -1
_ROUNDING = 1e-3
_MAY_THINK = Reply(format=ReplyFormat(*THINK_MARKERS, may_open=True))
_FENCE = re.compile(r"```\w*[ \t]*\n(.*)```", re.DOTALL)


class Token(NamedTuple):
    data: bytes
    # NaN if the model gave none that can be used.
    logprob: float
    id: int = UNKNOWN_ID
    # The likeliest tokens at its place, which may include itself.
    top: tuple["Token", ...] = ()


class Call(NamedTuple):
    """A tool call, with its arguments still as text."""

    name: str
    arguments: str
    id: str = ""


@dataclass(frozen=True)
class Written:
    text: str
    # "stop", "length", or "error" with the reason in `error`.
    finish_reason: str = "stop"
    reasoning: str | None = None
    calls: tuple[Call, ...] = ()
    # All that the model wrote, so perhaps its reasoning and its stop token too.
    tokens: tuple[Token, ...] = ()
    error: str | None = None

    def tokens_of_text(self) -> list[Token]:
        """The tokens that spell `text`, cut to fit it. There are none if they spell another."""
        wanted = self.text.encode(errors="replace")
        start = b"".join(token.data for token in self.tokens).rfind(wanted) if wanted else -1
        if start < 0:
            return []
        end, kept = start + len(wanted), []
        offsets = itertools.accumulate((len(token.data) for token in self.tokens), initial=0)
        for offset, token in zip(offsets, self.tokens, strict=False):
            if offset < end and (offset >= start or offset + len(token.data) > start):
                data = token.data[max(start - offset, 0) : end - offset]
                # The alternatives to a token are none to a part of it.
                kept.append(token if data == token.data else Token(data, token.logprob, token.id))
        return kept

    def unframed(self) -> Self:
        """Without the reasoning, code fence and blanks that a free model puts around an answer."""
        text, reasoning = self.text, self.reasoning
        parts = _MAY_THINK.split(text.lstrip())
        # Reasoning that is never closed has no content after it, and stays as it is.
        if parts.reasoning is not None and parts.start:
            text, reasoning = parts.content, parts.reasoning.strip()
        fenced = _FENCE.fullmatch(text.strip())
        return dataclasses.replace(
            self, text=(fenced[1] if fenced else text).strip(), reasoning=reasoning
        )


def usable_logprob(given: object) -> float:
    """The log of a probability, or NaN for anything else."""
    if not isinstance(given, numbers.Real) or isinstance(given, bool):
        return math.nan
    # Rounding may leave a logprob just above 0.
    return min(float(given), 0.0) if given <= _ROUNDING else math.nan
