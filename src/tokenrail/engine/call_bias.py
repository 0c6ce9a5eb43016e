"""A logit bias that draws a tool call towards the words of the request.

A model that was not trained on tools takes the first one in the list, makes up values, and guesses
whether to give an optional argument. It is seldom sure of such a mistake, so the bias is small, and
settles only close choices. It depends on the output's bytes alone, and never changes a mask.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenrail.cursor.outline import Outline, Value
from tokenrail.engine.tool_match import name_biases, stems
from tokenrail.grammar.masks.vocabulary import Vocabulary

# For a token that keeps a string a copy of the request's words.
_COPY = 2.0
# Between closing the arguments and going on to an optional one.
_OPTIONAL = 2.5
# A longer request has most words somewhere. A longer call is not parsed again for each token.
_LONGEST = 2048
_WORD_START = re.compile(rb"(?<![0-9A-Za-z\x80-\xff])[^\s\"\\]")
_WORD_GOES_ON = re.compile(rb"[0-9A-Za-z]")
# A number, or a capitalised word inside a sentence.
_DETAIL = re.compile(r"\d+|(?<=[a-z,] )[A-Z][a-z]+")


@functools.lru_cache(maxsize=32)
def _tokens_matching(vocabulary: Vocabulary, pattern: bytes) -> list[int]:
    search = re.compile(pattern).search
    return [token for token, data in enumerate(vocabulary.token_bytes) if search(data)]


class CallBias:
    """The bias of each token in one reply's calls, which are JSON and begin with `opening`."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        opening: str,
        functions: Sequence[Mapping[str, Any]],
        request: str,
        is_first_turn: bool,
    ) -> None:
        """`is_first_turn` is whether nothing has been called for this request yet."""
        self._vocabulary, self._opening = vocabulary, opening.encode()
        self._matching = functools.partial(_tokens_matching, vocabulary)
        self._parameters = {each["name"].encode(): each.get("parameters") for each in functions}
        # After a call, the same words would only point at the same tool again.
        names = name_biases(functions, request) if is_first_turn else {}
        self._names = {name.encode() + b'"': bias for name, bias in names.items()}
        request = request if len(request) <= _LONGEST else ""
        self._request, self._stems = request.encode(), stems(request)
        self._details = {detail.lower() for detail in _DETAIL.findall(request)}
        self._word_starts = [word.start() for word in _WORD_START.finditer(self._request)]

    def after(self, output: bytes) -> dict[int, float]:
        """The bias of the token that follows `output`."""
        at = output.rfind(self._opening)
        if at < 0 or len(output) - at > _LONGEST:
            return {}
        values = Outline(output, output.index(b"{", at)).values
        call, last = values[0], values[-1]
        written = output[last.start + 1 :] if last.is_open and last.mark == b'"' else None
        if last.path == ("name",):
            is_first = at == output.find(self._opening)
            return self._of_name(written) if is_first and written is not None else {}
        if not (self._request and call.is_open and len(last.path) > 1):
            return {}
        bias = {} if written is None else self._of_string(written)
        for token, amount in self._of_ending(output, call).items():
            bias[token] = bias.get(token, 0.0) + amount
        return bias

    def _of_name(self, written: bytes) -> dict[int, float]:
        """Give each token the bias of the best tool that it may lead to."""
        bias: dict[int, float] = {}
        for name, amount in self._names.items():
            if name.startswith(written):
                rest = name[len(written) :]
                ends = self._matching(b'^"') if rest == b'"' else ()
                for token in (*self._vocabulary.tokens_that_begin(rest), *ends):
                    bias[token] = max(amount, bias.get(token, 0.0))
        return bias

    def _of_string(self, written: bytes) -> dict[int, float]:
        """Favour the tokens after which the string is still a run of the request's words."""
        request, tokens = self._request, set[int]()
        ends = [at + len(written) for at in self._word_starts if request.startswith(written, at)]
        for end in ends:
            tokens.update(self._vocabulary.tokens_that_begin(request[end:]))
        if written and not all(_WORD_GOES_ON.match(request, end) for end in ends):
            tokens.update(self._matching(b'^"'))
        return dict.fromkeys(tokens, _COPY)

    def _of_ending(self, output: bytes, call: Value) -> dict[int, float]:
        """Weigh the tokens that close the arguments against those that lead on to another."""
        name, arguments = call.children[0], call.children[-1]
        if not (arguments.is_open and arguments.children):
            return {}
        value = arguments.children[-1]
        closer = {b'"': b'"', b"[": rb"\]", b"{": None}.get(value.mark, b"^")
        closer = closer if value.is_open else b"^"
        parameters = self._parameters.get(output[name.start + 1 : name.end - 1])
        optional = _optional_after(str(value.path[-1]), parameters)
        if not (closer and optional):
            return {}
        # Half on each side, which least disturbs the choice of where the value ends.
        half = self._for_more(optional, output.decode(errors="replace")) / 2
        closing, going_on = (self._matching(closer + mark) for mark in (rb"\}", b","))
        return dict.fromkeys(going_on, half) | dict.fromkeys(closing, -half) if half else {}

    def _for_more(self, optional: list[str], output: str) -> float:
        """The bias for going on: positive if the request names one of the `optional` arguments,
        and negative if the output has already used all its numbers and names.
        """
        if stems(" ".join(optional)) & (self._stems - stems(output)):
            return _OPTIONAL
        lowered = output.lower()
        return -_OPTIONAL if all(detail in lowered for detail in self._details) else 0.0


def _optional_after(key: str, parameters: Any) -> list[str]:
    """The parameters that may follow `key`, if all of them are optional."""
    keys = list((parameters or {}).get("properties") or ())
    later = keys[keys.index(key) + 1 :] if key in keys else []
    return [] if later and set(later) & set(parameters.get("required") or ()) else later
