"""Short matches of a term. They show that a state is no dead end, and finish an output on time."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator

from tokenrail.grammar import limits
from tokenrail.grammar.regex import charsets
from tokenrail.grammar.regex.derivatives import Edges, edges, is_final, overlapping_edges
from tokenrail.grammar.regex.terms import Kind, Term
from tokenrail.pacing import checkpoint

# Copying text is quick, but it also takes memory.
_CHARACTERS_PER_UNIT = 512


def _too_hard() -> limits.LimitError:
    fix = "Use fewer lookaheads, or smaller counts beside them."
    return limits.exceeded("states searched for a match", limits.SEARCH_STATES, fix)


def is_live(term: Term) -> bool:
    """Whether `term` may match something. It is False only if that is known not to be so."""
    if term.is_basic:
        return True
    try:
        return shortest(term) is not None
    except limits.LimitError:
        return True


def live_edges(term: Term) -> Edges:
    if term.is_basic:
        return edges(term)
    if "live" not in term.memo:
        term.memo["live"] = [edge for edge in edges(term) if is_live(edge[1])]
    return term.memo["live"]


def shortest(term: Term, at_least: int = 0) -> str | None:
    """A shortest match with `at_least` characters or more, or None if there is none."""
    if "shortest" not in term.memo:
        if term.memo.get("too hard"):
            raise _too_hard()
        term.memo["shortest"] = _spell(term) if term.is_basic else _search(term)
    text = term.memo["shortest"]
    return text if text is None or len(text) >= at_least else _lengthen(term, at_least)


def has_match(term: Term, low: int, high: int | None) -> bool:
    """Whether a match of the live `term` can have a length in `[low, high]`."""
    if high is not None and high < max(low, term.least):
        return False
    if term.is_basic and (low <= term.least or _loop(term)):
        return True
    try:
        text = shortest(term, low)
    except limits.LimitError:
        return True
    return text is not None and (high is None or len(text) <= high)


def matches(term: Term) -> Iterator[str]:
    """Yield every match once. Those of plain characters come first, from the shortest up."""
    plain = set()
    for text in _matches_from(term, charsets.plain_members):
        plain.add(text)
        yield text
    yield from (text for text in _matches_from(term, charsets.members) if text not in plain)


def _matches_from(
    start: Term, members: Callable[[charsets.Charset], Iterable[str]]
) -> Iterator[str]:
    order = itertools.count()
    # An entry stands for `text` and then each of some characters, which all lead to `term`.
    queue: list[tuple] = [(0, 0, 0, "", iter([""]), start)]
    while queue:
        *_, text, characters, term = queue[0]
        if (character := next(characters, None)) is None:
            heapq.heappop(queue)
            continue
        text += character
        checkpoint(1 + len(text) // _CHARACTERS_PER_UNIT)
        if is_final(term):
            yield text
        for charset, target in live_edges(term):
            length = len(text) + 1 + len(shortest(target) or "")
            entry = (length, -len(text), next(order), text, iter(members(charset)), target)
            heapq.heappush(queue, entry)


def _spell(term: Term) -> str:
    limits.require(term.least, "bytes of the shortest output", limits.SHORTEST_OUTPUT_BYTES)
    pieces = []
    while term.least:
        head, rest = term.args if term.kind is Kind.CAT else (term, None)
        if head.kind is Kind.CHARS:
            pieces.append(charsets.plainest(head.args[0]))
        elif head.kind is Kind.ALT:
            options = [option for option in head.args if option.least == head.least]
            checkpoint(len(head.args) // 8)
            spelled = map(_spell_once, options)
            pieces.append(min(spelled, key=lambda text: (len(text.encode()), text)))
        elif head.kind is Kind.REPEAT:
            pieces.append(_spell_once(head.args[0]) * head.args[1])
        else:
            pieces.append(_spell_once(head))
        if rest is None:
            break
        term = rest
    text = "".join(pieces)
    checkpoint(len(pieces) // 16 + len(text) // _CHARACTERS_PER_UNIT)
    return text


def _spell_once(term: Term) -> str:
    """`_spell` for a part, which many others may share."""
    if "shortest" not in term.memo:
        term.memo["shortest"] = _spell(term)
    return term.memo["shortest"]


def _search(start: Term) -> str | None:
    """Find a shortest match by A*. Of equal estimates the deepest goes first.

    Any one path will do, so the automaton is left nondeterministic. Its states are then smaller,
    and many terms share them.
    """
    order = itertools.count()
    queue: list[tuple] = [(start.least, 0, 0, start, None, "")]
    reached: dict[Term, tuple[Term | None, str]] = {}
    while queue:
        checkpoint()
        _, depth, _, term, parent, character = heapq.heappop(queue)
        if term in reached:
            continue
        reached[term] = (parent, character)
        is_known = term.is_basic or term.memo.get("shortest") is not None
        is_fork = term.kind is Kind.ALT and not term.behind
        if is_known or (not is_fork and is_final(term)):
            text = (shortest(term) or "") if is_known else ""
            while parent is not None:
                text = reached[term][1] + text
                term, parent = parent, reached[parent][0]
                if len(text) < 256:
                    term.memo["shortest"] = text
            return text
        if len(reached) > limits.SEARCH_STATES:
            # Or each of these would be searched in turn, when a mask asks whether it is live.
            for hard in (*reached, *(entry[3] for entry in queue)):
                hard.memo["too hard"] = not hard.is_basic
            raise _too_hard()
        if is_fork:
            steps = [("", option) for option in term.args]
        else:
            steps = [(charsets.plainest(chars), to) for chars, to in overlapping_edges(term)]
        checkpoint(len(steps) // 8)
        for step, target in steps:
            known = target.memo.get("shortest", "")
            if known is not None and target not in reached:
                length = len(step) - depth
                estimate = length + max(target.least, len(known))
                heapq.heappush(queue, (estimate, -length, next(order), target, term, step))
    for term in reached:
        term.memo["shortest"] = None
    return None


def can_stretch(term: Term) -> bool:
    """Whether `term` is known to have a match of every length from `term.least` on."""
    return term.is_basic and bool(_loop(term))


def _loop(term: Term) -> str:
    """A character that leads from `term` back to it, if any does."""
    if "loop" not in term.memo:
        loops = [charsets.plainest(charset) for charset, to in edges(term) if to is term]
        term.memo["loop"] = loops[0] if loops else ""
    return term.memo["loop"]


def _lengthen(start: Term, at_least: int) -> str | None:
    """Read `at_least` characters in every way, and end as soon as possible after them."""
    key = ("at least", at_least)
    if key in start.memo:
        return start.memo[key]
    layer, work = {start: ""}, 0
    for length in range(at_least):
        checkpoint(1 + len(layer))
        following: dict[Term, str] = {}
        for term, text in layer.items():
            ending = shortest(term) or ""
            if length + len(ending) <= at_least and (filler := _loop(term)):
                return text + filler * (at_least - length - len(ending)) + ending
            for charset, target in live_edges(term):
                following.setdefault(target, text + charsets.plainest(charset))
        layer = following
        work += len(layer)
        if work > limits.SEARCH_STATES:
            raise _too_hard()
    texts = [text + (shortest(term) or "") for term, text in layer.items()]
    start.memo[key] = min(texts, key=len, default=None)
    return start.memo[key]
