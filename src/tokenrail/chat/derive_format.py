"""The markers of reasoning and of the answer, read from a chat template."""

from tokenrail.chat.dummy_chats import ANSWER, FIRST, KEYS, THOUGHT, DummyChats
from tokenrail.chat.pieces import common_end, is_marker, pieces, split_gap
from tokenrail.types.reply_format import LONGEST_GAP, ReplyFormat


def derive_format(dummies: DummyChats, known: tuple[str, str] | None, is_used: bool) -> ReplyFormat:
    """Find the fixed texts around a reply's reasoning and its answer.

    `known` are markers of reasoning from elsewhere, and `is_used` says that the template has them.
    """
    plain, thinking = dummies.reply(ANSWER) or "", dummies.reply(ANSWER, THOUGHT) or ""
    before, _, after = (plain if ANSWER in plain else thinking).partition(ANSWER)
    opening, closing = _around_thought(dummies, thinking, before if ANSWER in plain else "")
    think_open, think_close = known or (
        split_gap(opening)[1].rstrip(),
        split_gap(closing)[1].rstrip(),
    )
    if think_close and not think_open:
        think_open = _opened_by(dummies.prompt, think_close)
    if not (think_open and think_close):
        think_open = think_close = ""
    # Some templates write empty reasoning before each answer, or only open it.
    before = before.rpartition(think_close)[2].replace(think_open, "") if think_close else before
    before = split_gap(before)[1]
    has_gaps = bool(closing) and (opening not in ("", think_open) or closing != think_close)
    before_answer = before if any(map(is_marker, pieces(before))) else ""
    # Otherwise whatever follows an answer only ends the turn.
    is_enclosed = before_answer or sum(map(is_marker, pieces(think_close))) > 1
    return ReplyFormat(
        think_open,
        think_close,
        may_open=bool(think_open) and (bool(closing) or is_used),
        think_gap=LONGEST_GAP if has_gaps or (is_used and not closing) else 0,
        before_answer=before_answer,
        after_answer=_ending(dummies, after) if is_enclosed else (),
    )


def _around_thought(dummies: DummyChats, thinking: str, before_answer: str) -> tuple[str, str]:
    """The texts before and after reasoning.

    `before_answer` is what stands before the answer in a reply with no reasoning.
    """
    opening, thought, rest = thinking.partition(THOUGHT)
    closing, plain = rest.partition(ANSWER)[0], before_answer
    if not thought:
        # Some keep only the reasoning that led to a call.
        arguments = {KEYS[0]: ANSWER}
        opening, thought, rest = (dummies.reply("", THOUGHT, arguments) or "").partition(THOUGHT)
        closing = rest.partition(FIRST)[0]
        plain = (dummies.reply("", "", arguments) or "").partition(FIRST)[0]
        if thought and plain.startswith(opening):
            return opening, next(filter(is_marker, pieces(closing)), "")
    if not thought:
        return "", ""
    shared = common_end(closing, plain)
    is_the_answers = shared.strip() == plain.strip() and closing.removesuffix(shared).strip()
    return opening, closing.removesuffix(shared) if is_the_answers and shared.strip() else closing


def _opened_by(prompt: str, think_close: str) -> str:
    """The shortest end of a prompt that always opens reasoning, by which it can be known."""
    parts = pieces(prompt.rstrip())
    for start in reversed(range(len(parts))):
        text = "".join(parts[start:])
        if (
            is_marker(parts[start]) or not start or len(parts) - start > 4
        ) and not think_close.endswith(text):
            return text
    return ""


def _ending(dummies: DummyChats, after: str) -> tuple[str, ...]:
    """The pieces that follow an answer, up to the stop token."""
    ending = dummies.before_stop(after)
    if ending is None:
        # The last marker must be what ends the turn, although it is no stop token here.
        ending = "".join(pieces(after.rstrip())[:-1])
    return tuple(pieces(ending)) if any(map(is_marker, pieces(ending))) else ()
