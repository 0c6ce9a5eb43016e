"""What one output is asked for, besides its constraint."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenrail.cursor.jump import Jumper
from tokenrail.grammar.core.lexemes import ENDLESS
from tokenrail.grammar.core.recognizer import Recognizer

UNLIMITED = ENDLESS - 1
# A healed token may be reported as this many more.
HEALING_SURCHARGE = 5
_HEAD_BYTES = 128


@dataclass(frozen=True)
class CursorOptions:
    """One output's budget, its beginning, and the markers of its reasoning and tool calls."""

    max_tokens: int = UNLIMITED
    # If not, the output is cut off at `max_tokens`.
    must_finish: bool = True
    # The start of the output, which stands in the prompt and takes no tokens.
    begun: bytes = b""
    # How many of the first tokens' bytes write the prompt's last token again.
    healed_size: int = 0
    # None turns jump-forward off. `previous` is the bytes of the token before the output.
    jumper: Jumper | None = None
    previous: bytes = b""
    # The one to write where the model is not asked.
    stop_token: int | None = None
    # After `thinking_budget` tokens, the output is taken straight to `think_close`.
    thinking_budget: int | None = None
    think_close: bytes = b""
    # If the output has reasoning only when it begins with this.
    think_open: bytes = b""
    before_answer: bytes = b""
    is_json: bool = False
    # The same constraint with no whitespace, where the caller has left the layout open.
    compact: Callable[[], Recognizer] | None = None
    # What begins a tool call that is written as JSON.
    call_start: bytes = b""

    def _has_reasoning(self, text: bytearray) -> bool:
        return bool(self.think_close) and text[:_HEAD_BYTES].lstrip().startswith(
            self.think_open.lstrip()
        )

    def is_thinking(self, text: bytearray) -> bool:
        """Whether `text` has begun its reasoning and not yet closed it."""
        return self._has_reasoning(text) and self.think_close not in text

    def json_start(self, text: bytearray) -> int | None:
        """Where the last JSON value of an output begins, if it has one."""
        if self.is_thinking(text):
            return None
        start = self.healed_size
        if self._has_reasoning(text):
            start = text.find(self.think_close) + len(self.think_close)
            while text[start : start + 1].isspace():
                start += 1
        if text.startswith(self.before_answer, start):
            start += len(self.before_answer)
        if self.call_start and (call := text.rfind(self.call_start, start)) >= 0:
            return None if (start := text.find(b"{", call)) < 0 else start
        return start if self.is_json else None
