"""The fixed texts around a reply's reasoning and its answer."""

from dataclasses import dataclass

BLANKS = " \n"
# Of a place where a template writes any blanks.
LONGEST_GAP = 3


@dataclass(frozen=True)
class ReplyFormat:
    """The markers of a family's reasoning and answer, and the gaps around them.

    A gap is the most blanks that may stand in a place. They are no part of what they adjoin.
    """

    think_open: str = ""
    think_close: str = ""
    # Whether the model may begin to reason where the prompt has not.
    may_open: bool = False
    # Around the markers of reasoning.
    think_gap: int = 0
    # Before the first call.
    call_gap: int = 0
    before_answer: str = ""
    # The model may write these before its stop token, or any first few of them.
    after_answer: tuple[str, ...] = ()
    after_calls: tuple[str, ...] = ()

    @property
    def markers(self) -> list[str]:
        endings = ["".join(self.after_answer), "".join(self.after_calls)]
        return [self.think_open, self.think_close, self.before_answer, *endings]

    @property
    def answer_end(self) -> str:
        """What `after_answer` begins with, up to its first marker."""
        marked = [at for at, piece in enumerate(self.after_answer, 1) if piece.strip()]
        return "".join(self.after_answer[: marked[0]]) if marked else ""
