"""The shapes of nulls, booleans, numbers and strings."""

import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from tokenrail.convert.keywords import QUOTE_KEYWORD, TYPE_KEYWORD
from tokenrail.grammar import limits
from tokenrail.grammar.core import encodings, lexemes
from tokenrail.grammar.core.lexemes import Lexeme
from tokenrail.grammar.core.words import Words
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.regex import derivatives, ecma, search, terms
from tokenrail.grammar.regex.terms import EVERYTHING, NOTHING, Term
from tokenrail.grammar.schema import atoms as keywords
from tokenrail.grammar.schema import formats, multiples, numbers, pydantic_types
from tokenrail.grammar.schema.atoms import BOOLEAN, FRACTION, INTEGER, NULL, Atoms, Extra
from tokenrail.grammar.schema.document import Check, Document
from tokenrail.pacing import cached_property, checkpoint

if TYPE_CHECKING:
    from tokenrail.grammar.schema.nodes import Normaliser

# Each combination of remainders is a state, and one token of digits can reach them all.
_LARGEST_MODULUS = 100
_MOST_LISTED_MULTIPLES = 500
_CONSTANTS = ((NULL, None), (BOOLEAN, True), (BOOLEAN, False))


class Shape:
    """One kind of value that a schema allows, with all its keywords merged."""

    checks: tuple[Check, ...] = ()
    # Whether it is a string that the schema marks as a quote, with a source or without.
    is_quote = False
    # The text that it is a quote from, or that an object's keys are.
    source: Source | None = None
    # With `multipleOf` in a check: the ways to end a numeral that has begun.
    solve: Callable[[str], Iterator[str]] | None = None

    def example(self) -> bytes | None:
        """A short value in compact JSON, or None if there is none."""
        raise NotImplementedError


def origin(atom: dict) -> dict:
    while Extra.UNDER_NOT in atom:
        atom = atom[Extra.UNDER_NOT]
    return atom


def check_of(document: Document, atom: dict, *names: str) -> Check:
    """A run-time check of some keywords of `atom`."""
    return Check(
        document, {name: atom[name] for name in names if name in atom}, origin(atom), names[0]
    )


def spellings(text: str, may_escape: bool = True) -> set[bytes]:
    """The rest of a JSON string after its opening quote, with and without `\\u` escapes."""
    if text.isascii() or not may_escape:
        return {json.dumps(text, ensure_ascii=False)[1:].encode()}
    try:
        return {json.dumps(text, ensure_ascii=escape)[1:].encode() for escape in (False, True)}
    except UnicodeEncodeError:
        return set()


def string_lexeme(
    term: Term, source: Source | None, encoding: encodings.Encoding = encodings.JSON
) -> Lexeme:
    """The rest of a JSON string that matches `term`, and stands in `source` if there is one."""
    if source is None:
        return lexemes.text(term, encoding)
    return source.lexeme(None if term is EVERYTHING else lexemes.text(term, encoding))


class Bare(Shape):
    """The shape of values that have no quotes or brackets: numbers, booleans and null."""

    def __init__(self, term: Term, known: bytes | None = None) -> None:
        self.term, self._known = term, known

    def example(self) -> bytes | None:
        text = None if self._known else search.shortest(self.term)
        return self._known if text is None else text.encode()


class Listed(Shape):
    """The shape of an enum's strings, or else of its numbers."""

    is_shared = False

    def __init__(self, values: list[Any], written: Iterable[bytes], is_quoted: bool) -> None:
        self.values, self.is_quoted, self.written = values, is_quoted, list(written)
        # What stands before each of `written`.
        self.opener = b'"' if is_quoted else b""

    @cached_property
    def lexeme(self) -> Lexeme:
        return Words(((word, 0) for word in self.written), self.is_shared).offering()

    def example(self) -> bytes | None:
        return self.opener + min(self.written, key=len) if self.written else None


class String(Shape):
    """The shape of strings that are not listed."""

    def __init__(self, atoms: Atoms, normaliser: "Normaliser") -> None:
        document = normaliser.document
        self.low, self.high = keywords.counts(atoms, "Length")
        self.is_quote = any(atom.get(QUOTE_KEYWORD) is True for atom in atoms)
        self.source = normaliser.source if self.is_quote else None
        self.encoding = encodings.JSON
        parts = []
        for atom in atoms:
            if "pattern" in atom:
                parts.append(ecma.parse(atom["pattern"]))
                if parts[-1] is None:
                    parts.append(ecma.parse(atom["pattern"], loose=True))
                    self.checks += (check_of(document, atom, "pattern"),)
            if "format" in atom and (known := formats.format_named(atom["format"])):
                parts.append(known.term)
                self._shorten_to(known.longest)
                self.encoding = encodings.MINIMAL_JSON
                if known.is_loose:
                    self.checks += (check_of(document, atom, "format"),)
            if facts := document.facts_of(atom):
                rule = normaliser.string_rule(atom, facts)
                parts.append(rule.term)
                self._shorten_to(rule.longest)
                self.encoding = self.encoding if facts["type"] == "str" else encodings.MINIMAL_JSON
                if rule.is_loose:
                    self.checks += (check_of(document, atom, TYPE_KEYWORD),)
            if Extra.NOT_PATTERN in atom:
                parts.append(terms.negate(atom[Extra.NOT_PATTERN]))
            if excluded := [v for v in atom.get(Extra.EXCLUDED, ()) if isinstance(v, str)]:
                parts.append(terms.negate(terms.either(*map(terms.literal, excluded))))
        self.is_plain = not parts and not self.low and self.high is None
        self.term = terms.both(*filter(None, parts)) if parts else normaliser.any_text

    def _shorten_to(self, longest: int | None) -> None:
        self.high = min((most for most in (self.high, longest) if most is not None), default=None)

    @cached_property
    def lexeme(self) -> Lexeme:
        inner = string_lexeme(self.term, self.source, self.encoding)
        return lexemes.counted(inner, self.low + 1, None if self.high is None else self.high + 1)

    @property
    def whole_term(self) -> Term:
        """The term, with the lengths in it. It knows nothing of the source."""
        lengths = terms.repeat(terms.ANY, self.low, self.high)
        return terms.both(self.term, lengths) if self.low <= (self.high or self.low) else NOTHING

    def admits(self, text: str) -> bool:
        fits = self.low <= len(text) and (self.high is None or len(text) <= self.high)
        if self.source and not self.source.has(text):
            return False
        return fits and (self.term is EVERYTHING or derivatives.matches(self.term, text))

    def example(self) -> bytes | None:
        limits.require(self.low, "bytes of the shortest output", limits.SHORTEST_OUTPUT_BYTES)
        if self.source:
            endings = self.lexeme.endings()
            text = next((json.loads(b'"' + ending) for ending, _ in endings), None)
        else:
            text = search.shortest(self.term, self.low)
        if text is None or (self.high is not None and len(text) > self.high):
            return None
        return json.dumps(text, ensure_ascii=False).encode()


class NumberRules:
    """All that some atoms ask of a number."""

    def __init__(self, atoms: Atoms, types: int, document: Document) -> None:
        self._types, self._document = types, document
        self._interval = numbers.Interval()
        self._steps = [(atom["multipleOf"], atom) for atom in atoms if "multipleOf" in atom]
        self._not_steps = [atom[Extra.NOT_MULTIPLE] for atom in atoms if Extra.NOT_MULTIPLE in atom]
        excluded = [value for atom in atoms for value in atom.get(Extra.EXCLUDED, ())]
        self._excluded = [value for value in excluded if type(value) in (int, float)]
        facts = filter(None, map(document.facts_of, atoms))
        self._digits = terms.both(
            *[pydantic_types.numeral_term(f, bool(self._steps)) for f in facts]
        )
        for atom in atoms:
            for is_lower, value, is_exclusive in keywords.bounds(atom):
                narrow = self._interval.above if is_lower else self._interval.below
                self._interval = narrow((value, is_exclusive))

    def admits(self, value: int | float) -> bool:
        def is_multiple(step: int | float) -> bool:
            return numbers.exact(value) % numbers.exact(step) == 0

        checkpoint(len(self._steps) + len(self._not_steps) + len(self._excluded) // 512)
        return (
            self._interval.holds(value)
            and value not in self._excluded
            and all(is_multiple(step) for step, _ in self._steps)
            and not any(is_multiple(step) for step, _ in self._not_steps)
        )

    def listed(self, values: list[int | float]) -> Listed:
        checkpoint(len(values) // 2)
        written = {json.dumps(value) for value in values}
        # 1 and 1.0 are equal, but only a schema that asks for numbers expects to get the second.
        is_float = self._types & FRACTION and self._types != keywords.ALL_TYPES
        for value in values:
            if value == int(value) and abs(value) <= 2**53:
                written |= {f"{int(value)}", f"{int(value)}.0" if is_float else ""}
        words = (word for word in written if word and derivatives.matches(self._digits, word))
        return Listed(values, sorted(map(str.encode, words)), False)

    def shapes(self) -> Iterator[Shape]:
        steps = [(step, atom, True) for step, atom in self._steps]
        steps += [(step, atom, False) for step, atom in self._not_steps]
        parts, checks, places, remainders = [], [], None, 1
        for step, atom, is_wanted in steps:
            modulus, own_places = numbers.multiples_of(numbers.exact(step))
            places = max(places or 0, own_places)
            if remainders * modulus <= _LARGEST_MODULUS:
                remainders *= modulus
                term = terms.multiple(modulus, own_places)
                parts.append(term if is_wanted else terms.negate(term))
            else:
                rule = {"multipleOf": step} if is_wanted else {"not": {"multipleOf": step}}
                checks.append(Check(self._document, rule, origin(atom), "multipleOf"))
        pieces = [self._numerals(piece, places) for piece in self._interval.without(self._excluded)]
        term = terms.both(terms.either(*pieces), self._digits, *parts)
        known = None
        if checks and self._steps:
            nearest = self._multiples()
            if None not in self._interval and len(nearest) < _MOST_LISTED_MULTIPLES:
                kinds = [value for value in nearest if keywords.type_of(value) & self._types]
                yield self.listed(list(filter(self.admits, kinds)))
                return
            fitting = (json.dumps(value) for value in nearest if self.admits(value))
            known = next(
                (text.encode() for text in fitting if derivatives.matches(term, text)), None
            )
        shape = Bare(term, known)
        shape.checks = tuple(checks)
        if checks and self._steps:
            step = self._common_step()
            shape.solve = functools.partial(multiples.endings, step=step, interval=self._interval)
        yield shape

    def _numerals(self, interval: numbers.Interval, places: int | None) -> Term:
        if not self._types & FRACTION:
            return numbers.integers(interval)
        if not self._types & INTEGER:
            return numbers.fractions(interval)
        if places is None:
            return numbers.numbers(interval)
        return terms.either(numbers.integers(interval), numbers.precise_decimals(interval, places))

    def _common_step(self) -> Fraction:
        steps = [numbers.exact(step) for step, _ in self._steps]
        steps += [] if self._types & FRACTION else [Fraction(1)]
        numerator = math.lcm(*[step.numerator for step in steps])
        return Fraction(numerator, math.gcd(*[step.denominator for step in steps]))

    def _multiples(self) -> list[int | float]:
        """The first common multiples of the steps, from the range's end that is nearest to zero."""
        step = self._common_step()
        low, high = (bound and numbers.exact(bound[0]) / step for bound in self._interval)
        first = -math.inf if low is None else math.ceil(low)
        last = math.inf if high is None else math.floor(high)
        start, reach = int(min(max(first, 0), last)), _MOST_LISTED_MULTIPLES
        counts = range(int(max(first, start - reach)), int(min(last, start + reach)) + 1)
        checkpoint(len(counts) // 2)
        values = (count * step for count in sorted(counts, key=abs))
        return [int(value) if value.denominator == 1 else float(value) for value in values]


def constants(types: int, is_allowed: Any) -> Iterator[Shape]:
    """null, true and false, as far as `types` and `is_allowed(value)` let them."""
    words = [json.dumps(value) for kind, value in _CONSTANTS if types & kind and is_allowed(value)]
    if words:
        yield Bare(_one_of(*words))


@functools.cache
def _one_of(*words: str) -> Term:
    return terms.either(*map(terms.literal, words))
