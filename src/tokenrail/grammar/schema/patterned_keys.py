"""One lexeme for the keys of an object with many `patternProperties`.

Ten patterns split the keys into a thousand classes, which cannot each have a term. Here the
patterns run side by side, and the label at the closing quote says which of them have matched.
"""

import json
from collections.abc import Callable, Iterable

from tokenrail.grammar.core import encodings
from tokenrail.grammar.core.lexemes import UNFINISHED, ByCharacter, Edges, Ending, Lexeme
from tokenrail.grammar.limits import LimitError
from tokenrail.grammar.regex import charsets, derivatives, search, terms
from tokenrail.grammar.regex.terms import EVERYTHING, NOTHING, Kind, Term
from tokenrail.pacing import checkpoint

# What the rest of a key must be: for the term that every key matches, which has number -1, and for
# each pattern that can still match. After a few characters, most no longer can.
_Rests = tuple[tuple[int, Term], ...]
_NAME = -1
Matched = tuple[bool, ...]


def _charsets_in(term: Term) -> Iterable[charsets.Charset]:
    pending, seen = [term], {term}
    for each in pending:
        if each.kind in (Kind.CHARS, Kind.BEHIND):
            yield each.args[0]
        fresh = {part: None for part in each.args if isinstance(part, Term) and part not in seen}
        seen.update(fresh)
        pending += fresh


class PatternedKeys:
    """Reads an undeclared key against many patterns at once.

    `is_usable` says whether a key that matches just those patterns can have a value. `examples` are
    some keys that can.
    """

    def __init__(
        self,
        name: Term,
        patterns: list[Term],
        examples: list[str],
        is_usable: Callable[[Matched], bool],
    ) -> None:
        self._is_usable, self._examples = is_usable, examples
        used = dict.fromkeys(each for term in (name, *patterns) for each in _charsets_in(term))
        # No pattern tells two characters of one class apart.
        self._classes = [charset for charset, _ in charsets.partition((charsets.ANY, *used))]
        self._samples = list(map(charsets.plainest, self._classes))
        self._count = len(patterns)
        self._class_of: dict[str, int] = {}
        self._rows: dict[Term, tuple[Term, ...]] = {}
        self._states: dict[_Rests, _Key | None] = {}
        self._closed: dict[Matched, Lexeme | None] = {}
        # By label.
        self.matched: list[Matched] = []
        self.start = self._state(tuple(enumerate((name, *patterns), _NAME)))

    def _row(self, term: Term) -> tuple[Term, ...]:
        """The term that each class of characters leads to from `term`."""
        if term not in self._rows:
            checkpoint(len(self._classes) // 4)
            edges = search.live_edges(term)
            self._rows[term] = tuple(
                next((to for chars, to in edges if charsets.contains(chars, ord(c))), NOTHING)
                for c in self._samples
            )
        return self._rows[term]

    def _after(self, rests: _Rests, at: int) -> _Rests:
        """What `rests` become after a character of class `at`."""
        moved = [(number, self._row(rest)[at]) for number, rest in rests]
        return tuple([pair for pair in moved if pair[1] is not NOTHING])

    def edges(self, rests: _Rests) -> Edges:
        checkpoint(len(self._classes) * (4 + len(rests)) // 32)
        # Most classes lead to the same terms as others do.
        alike: dict[tuple[Term, ...], list[int]] = {}
        for at, targets in enumerate(zip(*[self._row(rest) for _, rest in rests], strict=True)):
            alike.setdefault(targets, []).append(at)
        members: dict[_Key, list[int]] = {}
        for classes in alike.values():
            following, known = self._after(rests, classes[0]), self._states
            if state := known[following] if following in known else self._state(following):
                members[state] = classes
        return tuple(self._union(tuple(each)) for each in members.values()), list(members)

    def _union(self, members: tuple[int, ...]) -> charsets.Charset:
        if len(members) == 1:
            return self._classes[members[0]]
        return charsets.of(span for at in members for span in self._classes[at])

    def closed(self, rests: _Rests) -> Lexeme | None:
        """The lexeme after the key's closing quote, or None if the key cannot end here."""
        final = {number for number, rest in rests if derivatives.is_final(rest)}
        if _NAME not in final:
            return None
        key = tuple([number in final for number in range(self._count)])
        if key not in self._closed:
            is_usable = self._is_usable(key)
            self._closed[key] = Lexeme(len(self.matched), []) if is_usable else None
            if is_usable:
                self.matched.append(key)
        return self._closed[key]

    def _state(self, rests: _Rests) -> "_Key | None":
        """The state for `rests`, or None if no plain way to end is found.

        Some valid keys are then never written.
        """
        checkpoint()
        if not rests or rests[0][0] != _NAME:
            return None
        ending = next(filter(None, (self._ending(rests, text) for text in self._ways(rests))), None)
        return self._states.setdefault(rests, ending and _Key(self, rests, ending))

    def _ways(self, rests: _Rests) -> Iterable[str]:
        """Texts that may end the key: none, a match of each pattern, and ways to escape them."""
        yield ""
        try:
            wanted = [terms.both(rests[0][1], rest) for _, rest in rests if rest is not EVERYTHING]
            yield from sorted(filter(None, map(search.shortest, wanted)), key=len)
        except LimitError:
            return
        yield from self._examples
        yield from self._samples

    def _ending(self, rests: _Rests, text: str) -> Ending | None:
        checkpoint(len(text) * len(rests) // 32)
        for character in text:
            if character not in self._class_of:
                holding = (charsets.contains(chars, ord(character)) for chars in self._classes)
                self._class_of[character] = list(holding).index(True)
            rests = self._after(rests, self._class_of[character])
        closed = self.closed(rests)
        return (json.dumps(text, ensure_ascii=False)[1:].encode(), closed.label) if closed else None


class _Key(ByCharacter):
    __slots__ = ("_ending", "_keys", "_rests")
    encoding = encodings.JSON

    def __init__(self, keys: PatternedKeys, rests: _Rests, ending: Ending) -> None:
        super().__init__(UNFINISHED)
        self._keys, self._rests, self._ending = keys, rests, ending

    @property
    def is_in_string(self) -> bool:
        return True

    @property
    def some_label(self) -> int:
        return self._ending[1]

    def edges(self) -> Edges:
        return self._keys.edges(self._rests)

    def after_quote(self) -> Lexeme | None:
        return self._keys.closed(self._rests)

    def endings(self, at_least: int = 0) -> Iterable[Ending]:
        return [self._ending]
