"""A symbol whose texts are a fixed list."""

from tokenrail.grammar.core.machine import Continuation, Step, Symbol
from tokenrail.grammar.core.words import Words


class OneOf(Symbol):
    __slots__ = ("_lexeme", "texts")

    def __init__(self, texts: tuple[str, ...]) -> None:
        self.texts = texts
        self._lexeme = Words((text.encode(), 0) for text in texts).offering()

    def start(self, then: Continuation) -> list[Step]:
        return [(self._lexeme, then)]

    def shortest(self) -> bytes:
        return min(self.texts, key=len).encode()
