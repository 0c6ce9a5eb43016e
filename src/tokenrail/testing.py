"""The contract that every tokenizer must keep. Run it in a plugin's tests."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenrail.bitmask import allows, word_count
from tokenrail.cursor.backends import compile_constraint
from tokenrail.errors import TokenizerError, describe
from tokenrail.reply import Reply, recognizer_of_reply
from tokenrail.tokenizer.base import Tokenizer
from tokenrail.tokenizer.loader import as_tokenizer
from tokenrail.types.constraints import JsonSchema, Regex
from tokenrail.types.tools import ToolCall

__all__ = ["check_tokenizer"]

_TEXTS = (
    "Hello, world! It is 2031.",
    "naïve café",
    "你好，世界",
    "Привет 🙂",
    "a\nb\tc  d",
    '{"n": [1.5]}',
)
_SCHEMA = JsonSchema({"type": "array", "items": {"type": ["string", "number"]}})
_RECORDS = (["naïve 你好 🙂", 12], ["plain", 12], 0)


def check_tokenizer(tokenizer: Any) -> None:
    """Check a tokenizer. Raises TokenizerError, naming the token, if its masks would be wrong."""
    tokenizer = as_tokenizer(tokenizer)
    checks = (_stop_problems, _byte_problems, _encoding_problems, _round_trip_problems)
    for check in (_call_problems, *checks, _syntax_problems):
        for problem in check(tokenizer):
            raise TokenizerError(f"{tokenizer} breaks the tokenizer contract: {problem}.")


def _describe(tokenizer: Tokenizer, token: int) -> str:
    return f"token {token} ({tokenizer.spelling_of(token)!r})"


def _call_problems(tokenizer: Tokenizer) -> Iterator[str]:
    """Call each method just as the engine does."""
    question = [{"role": "user", "content": "Hello"}]
    chat = functools.partial(tokenizer.apply_chat_template, question, None, return_dict=False)
    calls = {
        "encode(text, add_special_tokens)": lambda: tokenizer.encode("Hello", True),
        "encode(text)": lambda: tokenizer.encode("Hello"),
        "encode_plain(text)": lambda: tokenizer.encode_plain("Hello"),
    }
    if tokenizer.has_chat_template:
        calls["render_chat(conversation, **options)"] = lambda: chat(add_generation_prompt=True)
    for name, call in calls.items():
        try:
            ids = call()
        except Exception as error:
            yield f"{name} raises {describe(error)}"
        else:
            if not isinstance(ids, list) or not all(type(token) is int for token in ids):
                yield f"{name} gives {ids!r:.60}, and not a list of ids"


def _syntax_problems(tokenizer: Tokenizer) -> Iterator[str]:
    if (syntax := tokenizer.family.syntax) is None:
        return
    calls = [
        ToolCall("find", {"town": "Zürich", "days": [1, 2]}),
        ToolCall("find", {"town": "Bern"}),
    ]
    calls = calls if syntax.is_parallel else calls[:1]
    text = syntax.render(calls)
    members = {"town": {"type": "string"}, "days": {"type": "array"}}
    schema = JsonSchema({"type": "object", "properties": members}, whitespace=syntax.whitespace)
    reply = Reply(tools=(("find", schema),), syntax=syntax, least_calls=1)
    if fault := recognizer_of_reply(reply).first_fault(text):
        yield f"its tool syntax writes {text!r}, of which the masks refuse position {fault[0]}"
    elif reply.split(text).calls != calls:
        yield f"its tool syntax writes {text!r}, which does not read back as the same calls"


def _stop_problems(tokenizer: Tokenizer) -> Iterator[str]:
    if not tokenizer.stop_ids:
        yield "it has no stop ids"
    for token in tokenizer.stop_ids:
        if not 0 <= token < len(tokenizer):
            yield f"stop token {token} is outside the vocabulary"
        elif tokenizer.token_bytes[token] and token not in tokenizer.added_tokens.values():
            yield f"stop {_describe(tokenizer, token)} is ordinary text"


def _byte_problems(tokenizer: Tokenizer) -> Iterator[str]:
    """Compare each token's bytes with what `decode` gives.

    It is decoded after a word, as some decoders drop a text's first space.
    """
    anchor = tokenizer.encode_plain("a")
    before = tokenizer.decode(anchor)
    for token, spelled in enumerate(tokenizer.token_bytes):
        if spelled is None:
            if tokenizer.decode([*anchor, token], skip_special_tokens=True) != before:
                yield f"{_describe(tokenizer, token)} has no bytes, but it decodes to text"
        elif not isinstance(spelled, bytes) or not spelled:
            yield f"token {token} has {spelled!r} for its bytes"
        else:
            decoded, expected = tokenizer.decode([*anchor, token]), spelled.decode(errors="replace")
            # Decoders differ in how many replacement characters a broken one gives.
            is_equal = decoded == before + expected or (
                "\ufffd" in expected
                and decoded.replace("\ufffd", "") == before + expected.replace("\ufffd", "")
                and "\ufffd" in decoded
            )
            if not is_equal:
                yield f"{_describe(tokenizer, token)} decodes to {decoded.removeprefix(before)!r}"


def _encoding_problems(tokenizer: Tokenizer) -> Iterator[str]:
    for text in _TEXTS:
        tokens = tokenizer.encode(text)
        spelled = b"".join(map(tokenizer.spelling_of, tokens)).decode(errors="replace")
        # A normaliser may change the text, and decoding shows how.
        if spelled.strip() != tokenizer.decode(tokens).strip():
            listed = ", ".join(_describe(tokenizer, token) for token in tokens)
            yield f"{text!r} encodes to {listed}, which do not spell it"
    if tokenizer.decode(tokenizer.encode("the cat")).strip() != "the cat":
        yield f"'the cat' encodes to tokens {tokenizer.encode('the cat')}, which decode otherwise"


def _round_trip_problems(tokenizer: Tokenizer) -> Iterator[str]:
    bitmask = np.zeros((1, word_count(len(tokenizer))), np.int32)
    for record in _RECORDS:
        text = json.dumps(record, ensure_ascii=False)
        tokens = tokenizer.encode(text)
        spelled = b"".join(map(tokenizer.spelling_of, tokens)).decode(errors="replace")
        if spelled not in (text, " " + text):
            continue
        matcher = compile_constraint(
            _SCHEMA if spelled == text and record else Regex(re.escape(spelled)), tokenizer
        ).matcher()
        for token in [*tokens, tokenizer.stop_ids[0]]:
            matcher.fill_bitmask(bitmask, 0)
            if not (allows(bitmask[0], token) and matcher.accept(token)):
                yield f"the constraint refuses {_describe(tokenizer, token)} of {text}"
