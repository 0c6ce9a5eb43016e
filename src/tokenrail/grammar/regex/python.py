"""Python's `re` dialect to a term. `re` does the parsing, so the syntax is exactly its own."""

import functools
import re
import warnings
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

from tokenrail.errors import ConstraintError
from tokenrail.grammar import limits
from tokenrail.grammar.regex import charsets, terms
from tokenrail.grammar.regex.charsets import Charset
from tokenrail.grammar.regex.terms import EMPTY, EVERYTHING, Term
from tokenrail.pacing import checkpoint

_CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT")
_MOST_ATOMIC_ROUNDS = 32
_UNITS_PER_CASE_FOLDING = 10
# Escapes and classes come first, so that what they hold is passed over.
_CONSTRUCTS = re.compile(
    r"\\[0-7]{3}|(?P<backreference>\\[1-9]|\(\?P=)|\\.|\[\^?\]?(?:\\.|[^\]])*\]"
    r"|(?P<conditional>\(\?\()|(?P<lookbehind>\(\?<[=!](?!(?:\\?.|\[[^\]]*\])\)))"
    r"|(?P<atomic>\(\?>|[*+?}]\+)",
    re.DOTALL,
)
_ESCAPE = re.compile(r"\\(?:[pPxu]\{[^}]{0,99}\}|[pP][A-Z]|.)", re.DOTALL)
# A class that is not closed runs to the end, or each later bracket would be read that far again.
_FOREIGN_PIECE = re.compile(
    rf"{_ESCAPE.pattern}|\[\^?\]?(?:\\.|[^\]\\])*+\]?|\(\?<(?![=!])", re.DOTALL
)
_REFUSALS = {
    "backreference": "a backreference",
    "conditional": "a conditional group",
    "lookbehind": "a lookbehind of more than one character",
    "atomic": "an atomic group or possessive quantifier whose loop is nested or can be empty",
}


class _Unsupported(Exception):
    """A construct that no automaton can enforce. Its argument is a key of `_REFUSALS`."""


class _Mode(NamedTuple):
    flags: int
    # Where a match forbids text, `\d` must mean every digit, or narrowing it would widen the whole.
    exact_digits: bool = False
    # If given, it collects each group's term, which then stands in for references to the group.
    groups: dict[int, Term] | None = None


def parse(
    pattern: str,
    flags: int = 0,
    *,
    search: bool = False,
    loose: bool = False,
    is_part: bool = False,
) -> Term:
    """The term for what `re.fullmatch` accepts, or with `search` for what `re.search` does.

    With `loose`, backreferences and long lookbehinds let more through in place of being refused.
    With `is_part` other text may stand around it, so an anchor at its end still says something.
    """
    limits.require(len(pattern), "characters of a regex", limits.PATTERN_CHARACTERS)
    try:
        tree = syntax_tree(pattern, flags)
        mode = _Mode(tree.state.flags, groups={} if loose else None)
        return (
            _sequence(tree, mode) if is_part else _top_level(list(tree), mode, search, True, True)
        )
    except re.error as error:
        raise ConstraintError(
            f"The regex is malformed at position {error.pos} (line {error.lineno}, column "
            f"{error.colno}): {error.msg}. Correct it so that Python's re.compile takes it."
        ) from None
    except OverflowError:
        raise limits.exceeded("repetition", limits.REPETITION) from None
    except RecursionError:
        raise limits.exceeded("nesting", limits.NESTING) from None
    except ValueError as error:
        raise ConstraintError(f"The regex is malformed: {error}.") from None
    except _Unsupported as refusal:
        name = refusal.args[0]
        found = (match.start() for match in _CONSTRUCTS.finditer(pattern) if match[name])
        raise ConstraintError(
            f"The regex has {_REFUSALS[name]} at position {next(found, 0)}, which masks cannot "
            "enforce. Write the pattern without it."
        ) from None


def syntax_tree(pattern: str, flags: int = 0) -> Any:
    """What `re` parses `pattern` to. Raises what `re.compile` would."""
    spelled = portable(pattern)
    checkpoint(len(spelled) // 4)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return _parser.parse(spelled, flags)


def portable(pattern: str) -> str:
    """Respell in Python's syntax what other engines have: \\p{...}, \\x{...}, \\z and (?<name>."""

    def escape(text: str, is_in_class: bool) -> str:
        letter, argument = text[1:2], text[2:].strip("{}")
        if letter in ("p", "P") and argument:
            members = charsets.with_property(argument)
            spelled = charsets.spell(members if letter == "p" else charsets.complement(members))
            return spelled[1:-1] if is_in_class else spelled
        if letter in ("x", "u") and argument:
            return f"\\U{int(argument, 16):08x}"
        return r"\Z" if letter == "z" else text

    def piece(match: re.Match[str]) -> str:
        if match[0][0] == "[":
            return _ESCAPE.sub(lambda inner: escape(inner[0], True), match[0])
        return "(?P<" if match[0] == "(?<" else escape(match[0], False)

    return _FOREIGN_PIECE.sub(piece, pattern)


def _top_level(items: list, mode: _Mode, search: bool, at_start: bool, at_end: bool) -> Term:
    """The term of a whole pattern.

    Anchors at the two ends need no assertion, which keeps most patterns basic.
    """

    def is_anchor(item: tuple, names: tuple[str, ...]) -> bool:
        return str(item[0]) == "AT" and str(item[1]) in names

    single_line = not (search and mode.flags & re.MULTILINE)
    starts = ("AT_BEGINNING_STRING", "AT_BEGINNING" if single_line else "")
    ends = ("AT_END_STRING", "" if search else "AT_END")
    open_start, open_end = search and at_start, search and at_end
    first, last = 0, len(items)
    while first < last and is_anchor(items[first], starts):
        first, open_start = first + 1, False
    while first < last and is_anchor(items[last - 1], ends):
        last, open_end = last - 1, False
    items = items[first:last]
    if len(items) == 1:
        name, value = str(items[0][0]), items[0][1]
        if name == "BRANCH" or (name == "SUBPATTERN" and not value[1] and not value[2]):
            options = value[1] if name == "BRANCH" else [value[3]]
            return terms.either(
                *[_top_level(list(each), mode, search, open_start, open_end) for each in options]
            )
    before, after = (EVERYTHING if is_open else EMPTY for is_open in (open_start, open_end))
    return terms.cat(before, *[_item(operator, value, mode) for operator, value in items], after)


def _sequence(items: Any, mode: _Mode) -> Term:
    return terms.cat(*[_item(operator, value, mode) for operator, value in items])


def _scoped(mode: _Mode, added: int, removed: int) -> _Mode:
    replaced = re.ASCII | re.UNICODE if added & (re.ASCII | re.UNICODE) else 0
    return mode._replace(flags=(mode.flags & ~replaced | added) & ~removed)


def _counts(low: int, high: int) -> tuple[int, int | None]:
    most = None if high == _parser.MAXREPEAT else high
    limits.require(most or low, "repetition", limits.REPETITION)
    return low, most


def _item(operator: Any, value: Any, mode: _Mode) -> Term:
    checkpoint()
    match str(operator):
        case "LITERAL" | "NOT_LITERAL" | "IN" | "ANY":
            return terms.chars(_charset(operator, value, mode))
        case "BRANCH":
            return terms.either(*[_sequence(option, mode) for option in value[1]])
        case "SUBPATTERN":
            term = _sequence(value[3], _scoped(mode, value[1], value[2]))
            if mode.groups is not None and term.is_basic:
                mode.groups[value[0]] = term
            return term
        case "GROUPREF" if mode.groups is not None and not mode.exact_digits:
            return mode.groups.get(value, EVERYTHING)
        case "MAX_REPEAT" | "MIN_REPEAT":
            return terms.repeat(_sequence(value[2], mode), *_counts(*value[:2]))
        case "ATOMIC_GROUP":
            return _first_match(value, EMPTY, mode)
        case "POSSESSIVE_REPEAT":
            return _first_match([(_parser.MAX_REPEAT, value)], EMPTY, mode)
        case "AT":
            return _anchor(str(value), mode.flags)
        case "ASSERT" | "ASSERT_NOT":
            return _assertion(value[0], value[1], str(operator) == "ASSERT", mode)
        case "FAILURE":
            return terms.NOTHING
    raise _Unsupported("backreference" if str(operator) == "GROUPREF" else "conditional")


def _followed_by(term: Term, wanted: bool = True) -> Term:
    rest = terms.pair(term, EVERYTHING)
    return terms.ahead(rest if wanted else terms.negate(rest))


def _assertion(direction: int, items: Any, wanted: bool, mode: _Mode) -> Term:
    term = _sequence(items, mode if wanted else mode._replace(exact_digits=True))
    if direction > 0:
        return _followed_by(term, wanted)
    if term.kind is not terms.Kind.CHARS:
        if mode.groups is None or mode.exact_digits:
            raise _Unsupported("lookbehind")
        return EMPTY
    return terms.behind(term.args[0] if wanted else charsets.complement(term.args[0]), not wanted)


def _anchor(name: str, flags: int) -> Term:
    line_feed, multiline = terms.chars(charsets.LINE_FEED), flags & re.MULTILINE
    match name:
        case "AT_BEGINNING" | "AT_BEGINNING_STRING":
            after_lines = multiline and name == "AT_BEGINNING"
            return terms.behind(charsets.LINE_FEED if after_lines else (), True)
        case "AT_END_STRING":
            return terms.ahead(EMPTY)
        case "AT_END":
            ending = terms.pair(line_feed, EVERYTHING) if multiline else line_feed
            return terms.ahead(terms.optional(ending))
    word = _category("WORD", flags)
    after_word, after_other = (
        terms.behind(word, False),
        terms.behind(charsets.complement(word), True),
    )
    is_boundary = name == "AT_BOUNDARY"
    term = terms.either(
        terms.pair(after_word, _followed_by(terms.chars(word), not is_boundary)),
        terms.pair(after_other, _followed_by(terms.chars(word), is_boundary)),
    )
    if not is_boundary and not re.match(r"\B", ""):
        has_text = terms.either(terms.behind(charsets.ANY, False), _followed_by(terms.ANY))
        return terms.pair(has_text, term)
    return term


def _first_match(items: Any, then: Term, mode: _Mode) -> Term:
    """What a backtracking engine's first success reads of `items`, when `then` must follow."""
    exact = mode._replace(exact_digits=True)
    term = EMPTY
    for operator, value in reversed(list(items)):
        if str(operator) == "BRANCH":
            options, untried = [], EMPTY
            for option in value[1]:
                options.append(terms.pair(untried, _first_match(option, then, mode)))
                failed = _followed_by(terms.pair(_sequence(option, exact), then), False)
                untried = terms.pair(failed, untried)
            head = terms.either(*options)
        elif str(operator) == "SUBPATTERN":
            head = _first_match(value[3], then, _scoped(mode, value[1], value[2]))
        elif str(operator) in _REPEATS:
            head = _first_repeat(value, str(operator) == "MAX_REPEAT", then, mode)
        else:
            head = _item(operator, value, mode)
        term = terms.pair(head, term)
        then = terms.pair(_item(operator, value, exact), then)
    return term


def _first_repeat(value: Any, is_greedy: bool, then: Term, mode: _Mode) -> Term:
    (low, high), items = _counts(*value[:2]), value[2]
    body = _sequence(items, mode._replace(exact_digits=True))
    is_simple = body.kind is terms.Kind.CHARS
    if items.getwidth()[0] == 0 or (high or low) > _MOST_ATOMIC_ROUNDS * (4 if is_simple else 1):
        raise _Unsupported("atomic")

    def one_round(least: int, most: int | None) -> Term:
        return _first_match(items, terms.pair(terms.repeat(body, least, most), then), mode)

    def choice(most: int | None) -> tuple[Term, Term]:
        """An optional round that `most` more may follow, and what holds where it is left out."""
        if not is_greedy:
            return terms.pair(_followed_by(then, False), one_round(0, most)), EMPTY
        more = terms.cat(body, terms.repeat(body, 0, most), then)
        return one_round(0, most), _followed_by(more, False)

    if high is None:
        taken, left_out = choice(None)
        term = terms.pair(terms.repeat(taken), left_out)
    else:
        term = EMPTY
        for most in range(high - low):
            taken, left_out = choice(most)
            term = terms.either(terms.pair(taken, term), left_out)
    for owed in range(low):
        term = terms.pair(one_round(owed, None if high is None else high - low + owed), term)
    return term


def _category(name: str, flags: int) -> Charset:
    ascii_flag = "a" if flags & re.ASCII else "u"
    charset = charsets.matching(f"(?{ascii_flag}:{_CATEGORIES[name.rpartition('_')[2]]})")
    return charsets.complement(charset) if "NOT" in name else charset


def _charset(operator: Any, value: Any, mode: _Mode) -> Charset:
    name = str(operator)
    if name == "ANY":
        return charsets.ANY if mode.flags & re.DOTALL else charsets.complement(charsets.LINE_FEED)
    members = value if name == "IN" else [("LITERAL", value)]
    is_negated = name == "NOT_LITERAL" or str(members[0][0]) == "NEGATE"
    ranges: list[tuple[int, int]] = []
    for kind, member in members:
        if str(member) == "CATEGORY_DIGIT" and not (is_negated or mode.exact_digits):
            ranges += charsets.DIGITS
        elif str(kind) == "CATEGORY":
            ranges += (category := _category(str(member), mode.flags))
            checkpoint(len(category) // 256)
        elif str(kind) != "NEGATE":
            ranges.append(member if str(kind) == "RANGE" else (member, member))
    charset = charsets.complement(charsets.of(ranges)) if is_negated else charsets.of(ranges)
    if mode.flags & re.IGNORECASE:
        return _ignoring_case(
            charset, operator, tuple(value) if name == "IN" else value, mode.flags
        )
    return charset


@functools.cache
def _cased() -> tuple[str, Charset]:
    """The characters that case can matter to, and the set of all others."""
    text = "".join(c for c in charsets.every_character()[:0x20000] if c.lower() != c.upper())
    return text, charsets.complement(charsets.of_text(text))


@functools.lru_cache(maxsize=4096)
def _ignoring_case(charset: Charset, operator: Any, value: Any, flags: int) -> Charset:
    # Case folding has many exceptions, so `re` is asked about each cased character.
    checkpoint(_UNITS_PER_CASE_FOLDING + min(sum(b - a for a, b in charset), 0x10000) // 64)
    state = _parser.State()
    state.flags = flags
    cased, uncased = _cased()
    found = _compiler.compile(_parser.SubPattern(state, [(operator, value)])).findall(cased)
    return charsets.of(charsets.intersect(charset, uncased) + charsets.of_text(found))
