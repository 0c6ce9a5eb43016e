"""A terminal is one regex, however many parts it is written in."""

import functools
import re
from collections.abc import Callable
from typing import Any

from tokenrail.errors import ConstraintError
from tokenrail.grammar import limits
from tokenrail.grammar.cfg import expressions
from tokenrail.grammar.cfg.lark.syntax import Node, Syntax
from tokenrail.grammar.regex import automata, python, rust, terms
from tokenrail.grammar.regex.terms import Term
from tokenrail.pacing import checkpoint

_LAZY = re.compile(r"(?:\\.|\[\^?\]?(?:\\.|[^\]])*+\]?|\(\?|(?![*+?}]\?).)*+[*+?}]\?", re.DOTALL)
_GLOBAL_FLAGS = re.compile(r"\(\?([aimsux]+)\)")
_POSIX_CLASS = re.compile(r"(?:^|\])[^][]*+\[[^\]]*\[:\^?[a-z]+:\]")
_WORD = re.compile(r"\s+|\w+|[^\w\s]+")


class Patterns:
    """Compiles terminals through their regexes.

    `body_of` gives what a name stands for, or None if that is no terminal.
    """

    def __init__(
        self, syntax: Syntax, body_of: Callable[[str], Node | None], is_rust: bool
    ) -> None:
        self._syntax, self._body_of, self._is_rust = syntax, body_of, is_rust
        self._is_lazy: dict[str, bool] = {}

    def term(self, node: Node) -> Term:
        """The term of an atom or of a lazy terminal. A lazy one reads what `re.match` would."""
        pattern, read = (
            self._pattern(node),
            functools.partial(python.parse, is_part=not self._is_rust),
        )
        try:
            contained = automata.self_contained(term := read(pattern))
            if not self.is_lazy(node):
                return contained or term
            first_match = read(f"(?>{pattern})")
            if contained is None:
                return first_match
            # The double complement keeps it from looking at what follows it.
            first_match = terms.negate(terms.negate(first_match))
            return automata.self_contained(first_match) or first_match
        except ConstraintError as error:
            problem = re.sub(r" at position \d+( \([^)]*\))?", "", str(error).rstrip("."))
            if self.is_lazy(node) and "atomic" in problem:
                problem = "a lazy terminal cannot have a loop that may be empty, or a high count"
            raise self._syntax.error(node.token, problem) from None

    def is_lazy(self, node: Node) -> bool:
        """Whether `node` has a lazy quantifier. In llguidance's dialect it never has."""
        checkpoint()
        if node.kind in ("regex", "pattern"):
            return not self._is_rust and bool(_LAZY.match(node.value or node.token.text))
        if node.kind == "name" and (name := node.token.text) not in self._is_lazy:
            self._is_lazy[name] = False
            self._is_lazy[name] = (body := self._body_of(name)) is not None and self.is_lazy(body)
        if node.kind == "name":
            return self._is_lazy[node.token.text]
        return node.kind in ("sequence", "options", "repeat") and any(map(self.is_lazy, node.parts))

    def _pattern(self, node: Node) -> str:
        token, parts = node.token, [self._pattern(part) for part in node.parts]
        size = sum(map(len, parts)) + len(token.text)
        limits.require(size, "characters of a regex", limits.PATTERN_CHARACTERS)
        checkpoint(1 + size // 256)
        match node.kind:
            case "pattern":
                return f"(?:{node.value})"
            case "literal":
                flags = "i" if token.text.endswith("i") else ""
                return f"(?{flags}:{re.escape(self._syntax.text_of(token))})"
            case "regex":
                return self._of_regex(token.text)
            case "sequence":
                return "".join(parts)
            case "options":
                return f"(?:{'|'.join(sorted(parts, key=_longest_first))})"
            case "repeat":
                low, high = node.value
                return f"(?:{parts[0]}){{{low},{'' if high is None else high}}}"
            case "name" if body := self._body_of(token.text):
                return self._pattern(body)
        raise self._syntax.error(
            token, "a terminal with a lazy part can hold only text and regexes"
        )

    def _of_regex(self, written: str) -> str:
        body, _, flags = written[1:].rpartition("/")
        if leading_flags := _GLOBAL_FLAGS.match(body):
            body, flags = body[leading_flags.end() :], flags + leading_flags[1]
        flags = "".join(sorted(set(flags) - {"l", "u"}))
        # A verbose pattern may end in a comment, which would swallow the bracket.
        pattern = f"(?{flags}:{body}\n)" if "x" in flags else f"(?{flags}:{body})"
        is_rust = _POSIX_CLASS.search(body) or (self._is_rust and re.search("&&|--|~~", body))
        return rust.in_pythons_syntax(pattern) if is_rust else pattern


def _longest_first(pattern: str) -> tuple[int, int]:
    """The order in which Lark tries a terminal's options."""
    try:
        least, most = python.syntax_tree(pattern).getwidth()
    except (re.error, ValueError, OverflowError):
        return 0, 0
    return -most, -least


def structured(spec: Any) -> Term | None:
    """What `%regex` describes, if it is known."""
    kind, given = (
        next(iter(spec.items())) if isinstance(spec, dict) and len(spec) == 1 else ("", None)
    )
    if kind == "substring_chunks" and isinstance(given, list):
        return (
            expressions.substring(given) if all(isinstance(each, str) for each in given) else None
        )
    if kind in ("substring_words", "substring_chars") and isinstance(given, str):
        return expressions.substring(_WORD.findall(given) if kind == "substring_words" else given)
    return None
