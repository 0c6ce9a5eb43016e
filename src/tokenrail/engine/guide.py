"""One output under its constraint: what it may write, what it must, and how it can still end."""

from tokenrail.cursor.jump import NO_JUMP, Jump
from tokenrail.engine.request import Rails

_MOST_TRIED_COMPLETIONS = 8


class Guide:
    def __init__(self, rails: Rails) -> None:
        self._rails = rails
        self.matcher = rails.compiled.matcher()
        self.jumps = rails.jumper is not None

    def jump(self, previous: bytes) -> Jump:
        """`previous` is the bytes of the last token."""
        matcher, jumper = self.matcher, self._rails.jumper
        if jumper is None:
            return NO_JUMP
        forced, next_bytes = matcher.forced_bytes()
        return jumper.jump(previous, forced, next_bytes) if forced else NO_JUMP

    def plan(self, room: int | None = None) -> list[int] | None:
        """Few tokens, and at most `room`, that make the output whole and valid."""
        best = None
        for _, text in zip(
            range(_MOST_TRIED_COMPLETIONS), self.matcher.completions(), strict=False
        ):
            if room is not None and len(text) > room * self._rails.vocabulary.longest:
                break
            tokens = self._rails.vocabulary.fewest_tokens(text)
            is_better = tokens is not None and (best is None or len(tokens) < len(best))
            if (
                is_better
                and (room is None or len(tokens or ()) <= room)
                and self.matcher.is_completed_by(text)
            ):
                best = tokens
                if room is not None:
                    break
        return best

    def tokens_through(self, marker: bytes, written: bytes) -> tuple[int, ...]:
        """The fewest tokens after which the output, so far `written`, ends with `marker`."""
        tail = written[-len(marker) :]
        for text in self.matcher.completions():
            if (place := (tail + text).find(marker)) >= 0:
                return tuple(
                    self._rails.vocabulary.fewest_tokens(
                        (tail + text)[len(tail) : place + len(marker)]
                    )
                    or ()
                )
        return ()
