"""What one output is asked for, besides its constraint."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenrail.cursor.jump import Jumper
from tokenrail.grammar.core.lexemes import ENDLESS
from tokenrail.grammar.core.recognizer import Recognizer
from tokenrail.reply import Reply

UNLIMITED = ENDLESS - 1
# A healed token may be reported as this many more.
HEALING_SURCHARGE = 5
_PLAIN_REPLY = Reply()


@dataclass(frozen=True)
class CursorOptions:
    """One output's budget, its beginning, and the reply that it is."""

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
    # After this many tokens, the output is taken straight to the end of its reasoning.
    thinking_budget: int | None = None
    reply: Reply = _PLAIN_REPLY
    is_json: bool = False
    # The same constraint with no whitespace, where the caller has left the layout open.
    compact: Callable[[], Recognizer] | None = None

    def is_thinking(self, text: bytearray) -> bool:
        """Whether `text` has begun its reasoning and not yet closed it."""
        return self.reply.may_think and self.reply.starts_in(text, self.healed_size).answer is None

    def json_start(self, text: bytearray) -> int | None:
        """Where the last JSON value of an output begins, if it has one."""
        reply = self.reply
        _, content, calls = reply.starts_in(text, self.healed_size)
        if calls is None or not reply.has_json_calls:
            return content if self.is_json else None
        last_call = max(text.rfind(reply.syntax.trigger.encode()), calls)
        return None if (start := text.find(b"{", last_call)) < 0 else start
